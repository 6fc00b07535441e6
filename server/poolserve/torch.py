"""Differentiable pooling of PyTorch tensors, in this process or through a client.

The functions are those of `poolserve_client.torch`. Importing this module makes `client` optional.
"""

from poolserve_client.torch import executors, pool, register_client, replace_pooling, unpool

from . import _local
from .local import Local

__all__ = ["pool", "register_client", "replace_pooling", "unpool"]


def get_local_api() -> Local:
    """Return the object behind `poolserve.pool`, so that both share their kernels and threads."""
    return _local


executors.local_provider = get_local_api
