"""Executors, which are the local API and clients, by name: a graph cannot hold an object.

A client's name is its address and a serial number. It contains no credentials, and no connection
is ever opened from a name alone.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..core.errors import make_invalid_argument_error
from ..operations import Operations

if TYPE_CHECKING:
    from ..client import Client

Executor = Operations[Any, Any]
LOCAL_NAME = "local"

# `poolserve.torch` sets this to a function that returns the local API.
local_provider: Callable[[], Executor] | None = None

_names_by_client: "weakref.WeakKeyDictionary[Client, str]" = weakref.WeakKeyDictionary()
_clients_by_name: "weakref.WeakValueDictionary[str, Client]" = weakref.WeakValueDictionary()
_registered_clients_by_address: "dict[str, Client]" = {}
_serial_numbers = itertools.count()


def register_client(client: "Client") -> None:
    """Use `client` for the exported programs that were traced with a client of the same address.

    Raises InvalidArgumentError if `client` is not a `Client`.
    """
    _registered_clients_by_address[_get_address(client)] = client


def get_executor_name(client: "Client | None") -> str:
    """Return the name of `client`, or of the local API for None.

    Raises InvalidArgumentError if `client` is not a `Client`, or is None with no local API.
    """
    if client is None:
        get_executor(LOCAL_NAME)
        return LOCAL_NAME
    address = _get_address(client)
    if client not in _names_by_client:
        name = f"{address}#{next(_serial_numbers)}"
        _clients_by_name[name] = client
        _names_by_client[client] = name
    return _names_by_client[client]


torch.compiler.assume_constant_result(get_executor_name)


def get_executor(name: str) -> Executor:
    """Return the executor called `name`. Raise InvalidArgumentError if this process has none."""
    if name == LOCAL_NAME:
        if local_provider is None:
            reason = "pass a Client, or import poolserve.torch to pool in this process"
            raise make_invalid_argument_error("client", None, reason)
        return local_provider()
    address = name.rpartition("#")[0]
    client = _clients_by_name.get(name) or _registered_clients_by_address.get(address)
    if client is None:
        reason = "this process has no such client: pass one with this address to register_client"
        raise make_invalid_argument_error("client", address, reason)
    return client


def _get_address(client: object) -> str:
    from ..client import Client  # Imported lazily, so that local pooling does not load gRPC.

    if not isinstance(client, Client):
        raise make_invalid_argument_error("client", client, "must be a poolserve_client.Client")
    return client._pools.endpoint.address
