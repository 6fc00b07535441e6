"""The public API of the poolserve client."""

import importlib
from typing import TYPE_CHECKING, Any

from .core.descriptor import Descriptor, Quantization
from .core.errors import (
    DeadlineExceededError,
    DeviceError,
    InternalError,
    InvalidArgumentError,
    LimitExceededError,
    OverloadedError,
    PoolError,
    UnauthenticatedError,
    UnavailableError,
)
from .layers import Layer, layer

if TYPE_CHECKING:
    from .client import AsyncClient, Client
    from .transport.channel import Tls

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "Client",
    "DeadlineExceededError",
    "Descriptor",
    "DeviceError",
    "InternalError",
    "InvalidArgumentError",
    "Layer",
    "LimitExceededError",
    "OverloadedError",
    "PoolError",
    "Quantization",
    "Tls",
    "UnauthenticatedError",
    "UnavailableError",
    "layer",
]

_LAZY_EXPORTS = {"AsyncClient": ".client", "Client": ".client", "Tls": ".transport.channel"}


def __getattr__(name: str) -> Any:
    """Import a gRPC-dependent name on first use, so that the local API does not load gRPC."""
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_EXPORTS[name], __name__), name)
