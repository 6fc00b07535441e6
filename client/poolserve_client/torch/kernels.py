"""The real and the fake kernel of an operation. Both give outputs of the same shape and strides.

`pooling` and `executor` are the text of `serialize_pooling` and of `get_executor_name`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ..arrays import view_torch_tensor
from ..core import validation
from ..core.dtypes import Array, get_dtype_name
from ..core.errors import make_invalid_argument_error
from ..job import SIGNATURES, Device, Operation
from .executors import LOCAL_NAME, get_executor
from .serialization import parse_pooling
from .shapes import SymbolicShape, infer_output

Kernel = Callable[..., Any]  # Takes an operation's input tensors. Returns its output, or a tuple.

RESIDENT_DEVICE_TYPES = ("cuda",)  # A tensor on any other device is pooled in host memory.


@functools.cache
def get_torch_dtype_name(dtype: torch.dtype) -> str:
    """Return poolserve's name of `dtype`. Raise InvalidArgumentError if it is unsupported."""
    return get_dtype_name(str(dtype).removeprefix("torch."))


def is_resident(x: Tensor, executor: str) -> bool:
    """Return whether `executor` pools `x` on its GPU."""
    return executor == LOCAL_NAME and x.device.type in RESIDENT_DEVICE_TYPES


def run_kernel(
    operation: Operation,
    inputs: Sequence[Tensor],
    pooling: str,
    executor: str,
    shape: Sequence[int] | None = None,
) -> Any:
    """Run `operation`, and return its output, or a tuple if it has two.

    `shape` is the output shape of an operation that scatters. Raises PoolError as `executor` does.
    """
    x = _get_reference_input(operation, inputs)
    return create_kernel(operation, x, inputs[0].dtype, pooling, executor, shape)(*inputs)


def allocate_outputs(
    operation: Operation,
    inputs: Sequence[Tensor],
    pooling: str,
    executor: str,
    shape: SymbolicShape | None = None,
) -> Any:
    """The fake kernel: like `run_kernel`, but the outputs are uninitialized."""
    x, dtype = _get_reference_input(operation, inputs), inputs[0].dtype
    if operation in (Operation.POOL_BACKWARD, Operation.UNPOOL_BACKWARD):
        shape = x.shape
    elif shape is None:
        dtype_name = get_torch_dtype_name(dtype)
        shape, dtype_name = infer_output(operation, parse_pooling(pooling), x.shape, dtype_name)
        dtype = getattr(torch, dtype_name)
    memory_format = _get_memory_format(x) if len(shape) == x.ndim else torch.contiguous_format
    output = torch.empty(shape, dtype=dtype, device=x.device, memory_format=memory_format)
    if operation is Operation.POOL_WITH_INDICES:
        return output, torch.empty_like(output, dtype=torch.int64)
    return output


def create_kernel(
    operation: Operation,
    x: Tensor,
    dtype: torch.dtype,
    pooling: str,
    executor: str,
    shape: Sequence[int] | None = None,
) -> Kernel:
    """Return `run_kernel` for data of `dtype`, as a function of the inputs only.

    Its outputs have the device and the memory format of `x`, to which it keeps no reference.
    """
    get_torch_dtype_name(dtype)
    if shape is not None:
        shape = validation.parse_ints("shape", tuple(shape), minimum=0)
    options = operation, parse_pooling(pooling), shape, Device.AUTO
    device, rank, memory_format = x.device, x.ndim, _get_memory_format(x)
    is_local, is_on_cpu = executor == LOCAL_NAME, x.is_cpu

    def to_dense(tensor: Tensor) -> Tensor:
        if tensor.ndim == rank:
            return tensor.contiguous(memory_format=memory_format)
        return tensor.contiguous()

    def run_on_gpu(*tensors: Tensor) -> Any:
        inputs = tuple([to_dense(tensor.detach().resolve_neg()) for tensor in tensors])
        outputs = allocate_outputs(operation, inputs, pooling, executor, shape)
        if type(outputs) is not tuple:
            return get_executor(executor)._run(options, inputs, outputs)
        arrays = get_executor(executor)._run(options, inputs, None)  # `out` takes only one array.
        for output, array in zip(outputs, arrays, strict=True):
            output.copy_(torch.from_dlpack(array.view(f"i{array.itemsize}")).view(output.dtype))
        return outputs

    def run_on_host(first: Tensor, second: Tensor | None = None) -> Any:
        arrays = (to_array(first),) if second is None else (to_array(first), to_array(second))
        result = get_executor(executor)._run(options, arrays, None)
        if type(result) is tuple:
            return to_tensor(result[0]), to_tensor(result[1])
        return to_tensor(result)

    def to_array(tensor: Tensor) -> Any:
        tensor = to_dense(tensor) if is_local else tensor.contiguous()  # A client sends C order.
        return view_torch_tensor((tensor if is_on_cpu else tensor.cpu()).resolve_neg())

    def to_tensor(array: Array) -> Tensor:
        if dtype is torch.bfloat16 and array.dtype != np.int64:
            tensor = torch.from_numpy(array.view(np.int16)).view(dtype)
        else:
            tensor = torch.from_numpy(array)
        return to_dense(tensor if is_on_cpu else tensor.to(device))

    return run_on_gpu if is_resident(x, executor) else run_on_host


def _get_reference_input(operation: Operation, inputs: Sequence[Tensor]) -> Tensor:
    """Return the input whose memory format the outputs have: the first that is not a gradient."""
    names = SIGNATURES[operation][0]
    if inputs[-1].device != inputs[0].device:
        reason = f"must be on the same device as {names[0]}, which is {inputs[0].device}"
        raise make_invalid_argument_error(names[-1], str(inputs[-1].device), reason)
    return inputs[names[0].startswith("grad_")]


def _get_memory_format(x: Tensor) -> torch.memory_format:
    """Return the format that PyTorch's own pooling of `x` has, so that the same views are valid."""
    return torch.contiguous_format if x.is_contiguous() else suggest_memory_format(x)
