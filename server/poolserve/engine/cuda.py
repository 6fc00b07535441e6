"""Everything that poolserve asks of CuPy, and the only module that imports it."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from poolserve_client.arrays import check_export, is_torch_type
from poolserve_client.core.dtypes import DTYPES, Array, Shape, get_dtype_name
from poolserve_client.core.errors import DeviceError

from ..kernels.spec import KernelSpec
from .compiler import CUDA_TARGETS, compile_to_assembly

POOL_BYTES = 4 << 30
INSTALL_HINT = "install poolserve[cuda12] or poolserve[cuda13], whichever nvidia-smi reports"

Stream = int  # A cudaStream_t. 0 is the legacy default stream.


class ArrayAdapter(NamedTuple):
    """Access to the CUDA arrays of one library, which is cheap enough for every call."""

    # Everything that validation reads from an array. Equal signatures give the same job.
    get_signature: Callable[[Any], Hashable]
    get_address: Callable[[Any], int]
    get_current_stream: Callable[[int], Stream]  # The library's, on the GPU with this ordinal.
    mark_written: Callable[[Any], object]
    uses_cupy_stream: bool


@functools.cache
def _import_cupy() -> Any:
    try:
        import cupy
    except (ImportError, OSError) as error:  # It makes a cache directory as it loads.
        reason = str(error).strip("=\n ").splitlines()[0]
        raise DeviceError(f"CuPy cannot be loaded ({reason}): {INSTALL_HINT}", "device") from error
    return cupy


class _DeviceContext:
    """Makes a GPU current. Lack of memory is a MemoryError; any other failure, a DeviceError."""

    __slots__ = ("_ordinal", "_previous_ordinal", "_runtime")

    def __init__(self, ordinal: int, runtime: Any) -> None:
        self._ordinal, self._runtime = ordinal, runtime

    def __enter__(self) -> None:
        try:
            self._previous_ordinal = self._runtime.getDevice()
            self._runtime.setDevice(self._ordinal)  # On a new thread, this binds the context.
        except RuntimeError as error:
            raise _translate_error(error) from error

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._previous_ordinal != self._ordinal:
            self._runtime.setDevice(self._previous_ordinal)
        if kind and isinstance(error, RuntimeError):  # The base of CuPy's CUDA errors.
            raise _translate_error(error) from error


def _translate_error(error: RuntimeError) -> Exception:
    if getattr(error, "status", None) == 2:  # The code for out of memory in both.
        return MemoryError(str(error))
    return DeviceError(f"CUDA failed: {error}", "device")


def count_gpus() -> int:
    """How many GPUs CUDA_VISIBLE_DEVICES leaves, or a DeviceError that says why there are none."""
    runtime = _import_cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except RuntimeError as error:
        hint = "check nvidia-smi, CUDA_VISIBLE_DEVICES and, in a container, its access to the GPU"
        raise DeviceError(f"no GPU can be used ({error}): {hint}", "device") from error


def get_current_gpu() -> int:
    count_gpus()
    return int(_import_cupy().cuda.runtime.getDevice())


class _ExternalStream(NamedTuple):
    """A stream handle as an object of the CUDA stream protocol."""

    handle: Stream

    def __cuda_stream__(self) -> tuple[int, Stream]:
        return 0, self.handle


class CudaDriver:
    """One GPU. Methods that call CUDA must run inside `activate`."""

    def __init__(self, ordinal: int, pool_bytes: int = POOL_BYTES) -> None:
        count_gpus()  # It raises the reason if none can be used.
        self.ordinal, self._cupy = ordinal, _import_cupy()
        self._cuda, self._runtime = self._cupy.cuda, self._cupy.cuda.runtime
        self.activate = functools.partial(_DeviceContext, self.ordinal, self._runtime)
        with self.activate():
            properties = self._runtime.getDeviceProperties(self.ordinal)
            self._pool = self._cuda.MemoryPool()  # Private, so that its limit affects no caller.
            self._pool.set_limit(size=pool_bytes)
        capability = 10 * properties["major"] + properties["minor"]
        self.name = f"GPU {ordinal}, {properties['name'].decode()}, sm_{capability}"
        if capability < min(CUDA_TARGETS):
            raise DeviceError(f"{self.name} is older than sm_{min(CUDA_TARGETS)}", "device")
        self.target = CUDA_TARGETS[max(each for each in CUDA_TARGETS if each <= capability)]

        # These are on the path of every resident call, so they have no Python wrapper.
        self.launch_kernel: Callable[..., None] = self._cuda.driver.launchKernel  # cuLaunchKernel
        self.is_capturing: Callable[[Stream], bool] = self._runtime.streamIsCapturing
        self.get_address: Callable[[Any], int] = operator.attrgetter("data.ptr")
        self.create_array: Callable[[Shape, np.dtype[Any]], Any] = self._cupy.ndarray

    def compile(self, kernel: KernelSpec) -> Any:
        """Return a function whose `ptr` is valid for as long as the function is referenced."""
        with self.activate():  # The background compile thread calls this too.
            module = self._cuda.Module()
            module.load(compile_to_assembly(kernel).encode())
            return module.get_function(kernel.name)

    def create_stream(self) -> Any:
        """Return a stream, whose handle is its `ptr`."""
        return self._cuda.Stream(non_blocking=True)

    def get_current_stream(self, ordinal: int) -> Stream:
        return self._cuda.get_current_stream(ordinal).ptr  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def use_stream(self, stream: Stream, is_capturing: bool) -> Iterator[None]:
        """Order array allocations and copies on `stream`.

        A graph outlives a block of CuPy's pool, so during capture the graph owns the allocations.
        """
        allocator = self._cuda.malloc_async if is_capturing else self._cuda.get_allocator()
        with (
            self._cuda.Stream.from_external(_ExternalStream(stream)),
            self._cuda.using_allocator(allocator),
        ):
            yield

    def wait_for_stream(self, waiting_stream: Stream, stream: Stream) -> None:
        """Order later work on `waiting_stream` after the work that is now queued on `stream`."""
        event = self._cuda.Event(disable_timing=True)
        self._runtime.eventRecord(event.ptr, stream)
        self._runtime.streamWaitEvent(waiting_stream, event.ptr)

    def synchronize(self, stream: Stream) -> None:
        self._runtime.streamSynchronize(stream)

    def allocate_pinned(self, size: int) -> Array:
        """Return page-locked bytes that belong to no pool, so they are freed with the array."""
        memory = self._cuda.PinnedMemoryPointer(self._cuda.PinnedMemory(size), 0)
        return np.frombuffer(memory, np.uint8, size)

    def allocate(self, size: int) -> Any:
        """Return device memory from the capped pool, whose address is its `ptr`."""
        return self._pool.malloc(size)

    def copy_to_device(self, target: int, source: int, size: int, stream: Stream) -> None:
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyHostToDevice, stream)

    def copy_to_host(self, target: int, source: int, size: int, stream: Stream) -> None:
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDeviceToHost, stream)

    def clear(self, address: int, size: int, stream: Stream) -> None:
        self._runtime.memsetAsync(address, 0, size, stream)

    def copy_array(self, target: Any, source: Any) -> None:
        """Copy between arrays of any strides, on the current stream."""
        if target.dtype == source.dtype:  # As integers, since a bfloat16 kernel needs CUDA headers.
            target, source = (array.view(f"u{array.itemsize}") for array in (target, source))
        target[...] = source

    def import_array(self, field: str, value: Any) -> Any:
        """Return a CuPy view of a CUDA array. Only an import through DLPack orders streams."""
        cupy = self._cupy
        if isinstance(value, cupy.ndarray):
            return value
        if not is_torch_type(type(value)):
            return cupy.from_dlpack(value)
        check_export(field, value)
        tensor = value.detach()
        name = str(tensor.dtype).removeprefix("torch.")
        is_selector = field in ("indices", "mask") and ("int" in name or name == "bool")
        dtype = DTYPES[name if is_selector else get_dtype_name(name)]
        strides = [stride * dtype.itemsize for stride in tensor.stride()]
        size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * dtype.itemsize
        memory = self._cuda.UnownedMemory(tensor.data_ptr(), size, tensor, self.ordinal)
        return cupy.ndarray(
            tuple(tensor.shape), dtype, self._cuda.MemoryPointer(memory, 0), strides
        )

    def find_adapter(self, array_type: type) -> ArrayAdapter | None:
        """Return the adapter for CuPy's or PyTorch's arrays, or None for any other library's."""
        if issubclass(array_type, self._cupy.ndarray):
            get_signature = operator.attrgetter("shape", "strides", "dtype", "data.device_id")
            return ArrayAdapter(get_signature, self.get_address, self.get_current_stream, id, True)
        return _create_torch_adapter(sys.modules["torch"]) if is_torch_type(array_type) else None


def _create_torch_adapter(torch: Any) -> ArrayAdapter:
    def get_signature(tensor: Any) -> Hashable:
        is_rejected = tensor.is_neg() or (tensor.requires_grad and torch.is_grad_enabled())
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, is_rejected

    # torch.cuda.current_stream takes as long as a launch. This is what torch.compile calls.
    get_stream = torch._C._cuda_getCurrentRawStream
    mark_written = torch.autograd.graph.increment_version
    return ArrayAdapter(get_signature, torch.Tensor.data_ptr, get_stream, mark_written, False)
