"""Pooling with exactly the rules of the framework that you name, in this process.

>>> import numpy as np, poolserve
>>> poolserve.max_pool(np.arange(4.0).reshape(1, 1, 4), 2)
array([[[1., 3.]]])
"""

import importlib
from typing import TYPE_CHECKING, Any

from poolserve_client import (
    DeadlineExceededError,
    Descriptor,
    DeviceError,
    InternalError,
    InvalidArgumentError,
    Layer,
    LimitExceededError,
    OverloadedError,
    PoolError,
    Quantization,
    UnauthenticatedError,
    UnavailableError,
    __version__,
    layer,
)

from .local import Local

if TYPE_CHECKING:
    from .porting import (
        NotPortableError,
        compare,
        convert,
        convert_to_sequence,
        diff_models,
        inspect_model,
    )

_local = Local()
max_pool = _local.max_pool
min_pool = _local.min_pool
avg_pool = _local.avg_pool
sum_pool = _local.sum_pool
l2_pool = _local.l2_pool
lp_pool = _local.lp_pool
pool = _local.pool
pool_many = _local.pool_many
pool_masked = _local.pool_masked
pool_with_indices = _local.pool_with_indices
pool_backward = _local.pool_backward
pool_backward_with_indices = _local.pool_backward_with_indices
unpool = _local.unpool
unpool_backward = _local.unpool_backward
output_shape = _local.output_shape

__all__ = [
    "DeadlineExceededError",
    "Descriptor",
    "DeviceError",
    "InternalError",
    "InvalidArgumentError",
    "Layer",
    "LimitExceededError",
    "NotPortableError",
    "OverloadedError",
    "PoolError",
    "Quantization",
    "UnauthenticatedError",
    "UnavailableError",
    "__version__",
    "avg_pool",
    "compare",
    "convert",
    "convert_to_sequence",
    "diff_models",
    "inspect_model",
    "l2_pool",
    "layer",
    "lp_pool",
    "max_pool",
    "min_pool",
    "output_shape",
    "pool",
    "pool_backward",
    "pool_backward_with_indices",
    "pool_many",
    "pool_masked",
    "pool_with_indices",
    "sum_pool",
    "unpool",
    "unpool_backward",
]


def __getattr__(name: str) -> Any:
    """Import the porting tools on first use, since they would delay a process's first result."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".porting", __name__), name)
