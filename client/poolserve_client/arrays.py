"""Conversion of the caller's arrays to the kernels' format: C order and native byte order."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .core.dtypes import DTYPES, Array
from .core.errors import InvalidArgumentError, LimitExceededError, make_invalid_argument_error
from .job import Job, TensorSpec

GIL_RELEASE_BYTES = 256 << 10
GIL_RELEASE_JOIN_BYTES = 32 << 20  # Such a buffer is freshly mapped, so it needs no zeroing pass.


def as_host_array(field: str, value: Any) -> Array:
    """Return `value` as a NumPy array with the same strides. Only a nested list is copied.

    Raises InvalidArgumentError, naming `field`, if `value` is masked or is not a host array.
    """
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidArgumentError(f"{field} is a masked array: call filled() on it first", field)
    if is_torch := is_torch_type(type(value)):
        check_export(field, value)
    try:
        if is_torch:
            return view_torch_tensor(value, is_writable=field == "out")
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
            return np.asarray(value)
        return np.from_dlpack(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise InvalidArgumentError(f"{field} is not an array on the CPU: {error}", field) from error


def is_torch_type(value_type: type) -> bool:
    """Return whether `value_type` is a PyTorch tensor type. This never imports PyTorch."""
    return "torch" in sys.modules and issubclass(value_type, sys.modules["torch"].Tensor)


class _DlpackCapsule:
    """An exported tensor, with the method that `np.from_dlpack` calls."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: object) -> Any:
        return self._capsule


def view_torch_tensor(tensor: Any, *, is_writable: bool = False) -> Array:
    """Return a NumPy view of a PyTorch CPU tensor. `Tensor.numpy` would forbid resizing it.

    Raises BufferError if it has no memory, which PyTorch's DLPack export does not check.
    """
    torch = sys.modules["torch"]
    if tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize:  # The storage is null.
        if tensor.numel() and (is_writable or not tensor._is_zerotensor()):
            raise BufferError(f"this {type(tensor).__name__} has no memory of its own")
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.dtype is torch.bfloat16:  # NumPy's DLPack import lacks the dtype.
        bits = view_torch_tensor(tensor.view(torch.int16), is_writable=is_writable)
        return bits.view(DTYPES["bfloat16"])
    if is_writable or type(tensor) is not torch.Tensor:
        return np.from_dlpack(tensor.detach())
    # `Tensor.__dlpack__` takes as long as a small kernel.
    return np.from_dlpack(_DlpackCapsule(torch.utils.dlpack.to_dlpack(tensor)))


def check_export(field: str, value: Any) -> None:
    """Check that the memory of the PyTorch tensor `value` may be accessed outside PyTorch.

    Raises InvalidArgumentError if its gradient or pending negation would be lost. For `out`,
    increments the version counter, so that autograd detects the write.
    """
    torch = sys.modules["torch"]
    if value.is_neg():
        raise InvalidArgumentError(f"{field} is a negated view: call resolve_neg() on it", field)
    if value.requires_grad and torch.is_grad_enabled():
        hint = f"use poolserve.torch, pass {field}.detach(), or call under torch.no_grad()"
        message = f"{field} has requires_grad=True, but autograd cannot trace this call: {hint}"
        raise InvalidArgumentError(message, field)
    if field == "out":
        torch.autograd.graph.increment_version(value)


def check_tensor(tensor: TensorSpec, array: Any) -> None:
    """Raise InvalidArgumentError unless `array` has the shape and dtype of `tensor`.

    An input may have either byte order, and indices or a mask may have any integer dtype.
    """
    if array.shape != tensor.shape:
        raise make_invalid_argument_error(
            tensor.name, array.shape, f"must have the shape {tensor.shape}"
        )
    dtype, expected = array.dtype, DTYPES[tensor.dtype]
    if dtype == expected or (tensor.name in ("indices", "mask") and dtype.kind in "iu"):
        return
    if tensor.name == "out" or dtype.newbyteorder() != expected:
        raise make_invalid_argument_error(
            tensor.name, str(dtype), f"must have the dtype {tensor.dtype}"
        )


def as_dense_array(tensor: TensorSpec, array: Array) -> Array:
    """Return `array` in C order with the dtype of `tensor`, copying only if necessary."""
    return np.asarray(array, DTYPES[tensor.dtype], order="C")


def as_output_array(job: Job, out: Any) -> Array:
    """Return a NumPy view of `out`, possibly strided. Raise InvalidArgumentError if invalid."""
    is_array = isinstance(out, np.ndarray) or hasattr(out, "__dlpack__")
    array = as_host_array("out", out) if is_array else None
    if array is None or not array.flags.writeable:
        raise InvalidArgumentError("out must be a writable array", "out")
    check_tensor(job.outputs[0]._replace(name="out"), array)
    return array


def allocate_array(tensor: TensorSpec) -> Array:
    """Return an uninitialized array for `tensor`. Raise LimitExceededError if out of memory."""
    try:
        return np.empty(tensor.shape, DTYPES[tensor.dtype])
    except MemoryError as error:
        message = f"cannot allocate {tensor.nbytes} bytes for {tensor.name}"
        raise LimitExceededError(message, "shape") from error


def prepare_outputs(
    job: Job, inputs: Sequence[Array], out: Any
) -> tuple[list[Array], Callable[[], Any]]:
    """Return dense output arrays for `job`, and a function that returns the caller's result.

    If `out` is strided or may overlap `inputs`, that function copies a temporary array into it.
    """
    if out is None:
        outputs = [allocate_array(tensor) for tensor in job.outputs]
        return outputs, lambda: outputs[0] if len(outputs) == 1 else tuple(outputs)
    array = as_output_array(job, out)
    if array.flags.c_contiguous and not any(np.may_share_memory(array, x) for x in inputs):
        return [array], lambda: out
    temporary_output = allocate_array(job.outputs[0])

    def copy_out() -> Any:
        array[...] = temporary_output
        return out

    return [temporary_output], copy_out


def get_data_pointer(array: Array) -> int:
    """Return the address of the data: the first field after the object header in NumPy's C ABI.

    It equals `array.ctypes.data`, which takes as long as a small kernel.
    """
    return _read_pointer(id(array) + _OBJECT_HEADER_BYTES).value


_read_pointer, _OBJECT_HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__


def view_as_bytes(array: Array) -> Array:
    """Return a uint8 view of a dense array."""
    return np.frombuffer(array, np.uint8)


def write_bytes(array: Array, data: memoryview) -> None:
    """Copy `data` into a dense array, releasing the GIL from GIL_RELEASE_BYTES upward."""
    if len(data) < GIL_RELEASE_BYTES:
        view_as_bytes(array).data[:] = data
    else:
        view_as_bytes(array)[:] = np.frombuffer(data, np.uint8)


def join_buffers(parts: Sequence[Any]) -> bytes:
    """Like `b"".join` for bytes and dense arrays, but a very large copy releases the GIL."""
    sizes = [len(part) if type(part) is bytes else part.nbytes for part in parts]
    if sum(sizes) < GIL_RELEASE_JOIN_BYTES:
        return b"".join(parts)
    result = bytes(sum(sizes))  # It can still be filled, since nothing else references it.
    address = get_data_pointer(np.frombuffer(result, np.uint8))
    for part, size in zip(parts, sizes, strict=True):
        ctypes.memmove(address, part if type(part) is bytes else get_data_pointer(part), size)
        address += size
    return result
