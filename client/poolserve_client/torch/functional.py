"""`pool` and `unpool`: they select the dtype to compute in, and the operator."""

import functools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core import validation
from ..core.dtypes import Shape
from ..core.errors import InvalidArgumentError, make_invalid_argument_error
from ..job import Device, Operation, Pooling, create_job
from ..layers import Layer
from . import fast_path, operators
from .executors import get_executor_name
from .kernels import get_torch_dtype_name
from .registration import Function, define_composite_operator
from .serialization import parse_pooling, serialize_pooling
from .shapes import get_shape_hint

if TYPE_CHECKING:
    from ..client import Client

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_INDICES_PARAMS = ("return_indices", "return_mask")
# The ops of the system "torch" that autocast runs in float32, by device type.
_AUTOCAST_FLOAT32_OPS = {"cpu": re.compile(r".*3d|max_unpool.*"), "cuda": re.compile(r"lp_pool.*")}


def pool(
    x: Tensor, pooling: Pooling, client: "Client | None" = None, *, return_indices: bool = False
) -> Any:
    """Pool `x` as `pooling` specifies, with support for autograd, `torch.compile` and export.

    Args:
        x: The input, in the layout of `pooling`.
        pooling: A `Descriptor` or a `Layer`.
        client: The `Client` to pool through. None, which requires `poolserve.torch`, pools locally.
        return_indices: Whether to return the indices of the maxima or minima too. A layer's own
            `return_indices` or `return_mask` parameter has the same effect.

    Returns:
        y or (y, indices), on the device of `x`. They are in a channels-last format if `x` is.

    Raises:
        InvalidArgumentError: An argument is invalid.
        PoolError: A limit is exceeded, or the device or the server fails.
    """
    _check_tensor_type("x", x)
    text, executor = serialize_pooling(pooling), get_executor_name(client)
    return pool_serialized(x, text, executor, return_indices or _requests_indices(text))


def unpool(
    y: Tensor,
    indices: Tensor,
    pooling: Pooling,
    client: "Client | None" = None,
    *,
    shape: Sequence[int] | None = None,
) -> Any:
    """Scatter each element of `y` to its index in a zero-filled tensor, with support for autograd.

    Args:
        y: The pooled values.
        indices: The indices from `pool`.
        pooling: An unpooling `Layer`, or the pooling that produced `indices`.
        client: As for `pool`.
        shape: The output shape. Defaults to the shape that the windows cover exactly.

    Raises:
        InvalidArgumentError: An argument is invalid, or an index is out of range.
        PoolError: A limit is exceeded, or the device or the server fails.
    """
    _check_tensor_type("y", y)
    _check_tensor_type("indices", indices)
    text, executor = serialize_pooling(pooling), get_executor_name(client)
    return unpool_serialized(y, indices, text, executor, shape)


def pool_serialized(x: Tensor, pooling: str, executor: str, return_indices: bool) -> Any:
    """Like `pool`, with the text of `serialize_pooling` and of `get_executor_name`."""
    if fast_path.is_plain_call(x):
        return _pool_with(fast_path.pool, x, pooling, executor, return_indices)
    return (_pool_with_indices_operator if return_indices else _pool_operator)(x, pooling, executor)


def _check_tensor_type(field: str, value: object) -> None:
    if not isinstance(value, (Tensor, torch.fx.Proxy)):
        raise make_invalid_argument_error(field, type(value).__name__, "must be a torch.Tensor")


def _requests_indices(text: str) -> bool:
    pooling = parse_pooling(text)
    for name, value in pooling.params if isinstance(pooling, Layer) else ():
        if name in _INDICES_PARAMS:
            return validation.parse_bool(name, value)
    return False


torch.compiler.assume_constant_result(_requests_indices)  # Dynamo calls it instead of tracing it.


def _pool_with(run: Function, x: Tensor, pooling: str, executor: str, return_indices: bool) -> Any:
    """Call `run` with the other arguments, and convert the dtypes of its input and output."""
    if x.dtype not in _HALF_DTYPES:
        return run(x, pooling, executor, return_indices)
    operation = Operation.POOL_WITH_INDICES if return_indices else Operation.POOL
    x, result_dtype = _convert_input(operation, x, pooling)
    result = run(x, pooling, executor, return_indices)
    return (result[0].to(result_dtype), result[1]) if return_indices else result.to(result_dtype)


def _unpool(
    y: Tensor, indices: Tensor, pooling: str, executor: str, shape: Sequence[int] | None
) -> Any:
    y, result_dtype = _convert_input(Operation.UNPOOL, y, pooling)
    return operators.unpool_forward(y, indices, pooling, executor, shape).to(result_dtype)


def _convert_input(operation: Operation, x: Tensor, pooling: str) -> tuple[Tensor, torch.dtype]:
    """Return `x` in the dtype to compute in, and the dtype of the result."""
    dtype = x.dtype
    if dtype not in _HALF_DTYPES:
        return x, dtype
    device_type = x.device.type
    is_promoted = _is_autocast_to_float32(operation, pooling, device_type)
    if is_promoted and torch.is_autocast_enabled(device_type):
        return x.float(), torch.float32
    is_supported = _supports_dtype(operation, pooling, get_shape_hint(x.shape), dtype)
    return x if is_supported else x.float(), dtype


@functools.lru_cache(maxsize=1024)
def _is_autocast_to_float32(operation: Operation, text: str, device_type: str) -> bool:
    pooling, pattern = parse_pooling(text), _AUTOCAST_FLOAT32_OPS.get(device_type)
    if not (pattern and isinstance(pooling, Layer) and pooling.system == "torch"):
        return False
    if pooling.op == "max_pool3d" and operation is Operation.POOL_WITH_INDICES:
        return False
    if device_type == "cuda" and dict(pooling.params).get("norm_type") in (math.inf, -math.inf):
        return False  # PyTorch computes no power for it.
    return bool(pattern.fullmatch(pooling.op))


@functools.lru_cache(maxsize=1024)
def _supports_dtype(operation: Operation, text: str, shape: Shape, dtype: torch.dtype) -> bool:
    dtype_name = get_torch_dtype_name(dtype)
    try:
        create_job(operation, parse_pooling(text), shape, dtype_name, None, Device.AUTO)
    except InvalidArgumentError as error:  # The operator raises any other error itself.
        return error.field != "dtype"
    return True


_ARGUMENTS = "str pooling, str executor"
_pool_operator = define_composite_operator(
    "pool",
    f"(Tensor x, {_ARGUMENTS}) -> Tensor",
    functools.partial(_pool_with, operators.pool, return_indices=False),
)
_pool_with_indices_operator = define_composite_operator(
    "pool_with_indices",
    f"(Tensor x, {_ARGUMENTS}) -> (Tensor, Tensor)",
    functools.partial(_pool_with, operators.pool, return_indices=True),
)
unpool_serialized = define_composite_operator(
    "unpool", f"(Tensor y, Tensor indices, {_ARGUMENTS}, SymInt[]? shape) -> Tensor", _unpool
)
