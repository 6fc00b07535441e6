"""A `CudaDriver` whose device is this CPU. It runs the GPU's schedules, and defers all work.

Each stream is a queue that runs only when something waits for it. So a missing dependency between
streams gives a wrong result every time, where a real GPU would give one rarely.
"""

import collections
import contextlib
import ctypes
import itertools
import mmap
import threading
import types

import numpy as np

from poolserve.engine.compiler import compile_to_function, get_host_target
from poolserve.engine.cuda import ArrayAdapter
from poolserve.kernels.abi import ARGUMENT_WORDS, GPU_CALL_WORDS, STATUS, create_control_block
from poolserve_client.arrays import get_data_pointer

DLPACK_CUDA = 2
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def allocate_guarded(shape, dtype, *, at_end):
    """Return an array next to an inaccessible page, so that a stray access ends the process."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xA5
    for offset in (0, page + inner):
        assert _mprotect(get_data_pointer(memory) + offset, page, 0) == 0
    start = page + inner - size if at_end else page
    return memory[start : start + size].view(dtype).reshape(shape)


class FakeCupyArray(np.ndarray):
    def __dlpack_device__(self):
        return DLPACK_CUDA, 0


class FakeForeignArray:
    """A CUDA array of a library whose stream poolserve cannot find."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return DLPACK_CUDA, 0


class FakeTorchTensor(FakeForeignArray):
    version = 0

    def increment_version(self):
        self.version += 1


class FakeCudaDriver:
    name, ordinal = "GPU schedules on the host", 0
    target = get_host_target()._replace(uses_gpu_schedules=True)

    def __init__(self):
        self.calls = []  # (name, stream) for each copy and launch.
        self.failure = None  # The exception that launches raise.
        self.pinned_bytes = 0
        self.cupy_stream = self.torch_stream = 0
        self.allocations = []  # (stream, is owned by a graph) for each array.
        self._queues = collections.defaultdict(collections.deque)
        self._graphs = {}
        self._is_graph_allocator = False
        self._functions = {}
        self._pending_memory = []  # Queued work holds only addresses.
        self._stream_handles = itertools.count(100)
        self._lock = threading.RLock()
        self._adapters = {
            FakeCupyArray: ArrayAdapter(
                _get_signature, get_data_pointer, self.get_current_stream, id, True
            ),
            FakeTorchTensor: ArrayAdapter(
                lambda tensor: _get_signature(tensor.array),
                lambda tensor: get_data_pointer(tensor.array),
                lambda ordinal: self.torch_stream,
                FakeTorchTensor.increment_version,
                False,
            ),
        }

    def enqueue(self, stream, operation):
        with self._lock:
            self._graphs.get(stream, self._queues[stream]).append(operation)

    def synchronize(self, stream):
        assert stream not in self._graphs, "a capturing stream cannot be synchronized"
        with self._lock:
            while self._queues[stream]:
                self._queues[stream].popleft()()
            if not (self._graphs or any(self._queues.values())):
                self._pending_memory.clear()

    def wait_for_stream(self, waiting_stream, stream):
        assert not {waiting_stream, stream} & set(self._graphs), "this would end the capture"
        event = []
        self.enqueue(stream, lambda: event.append("recorded"))

        def wait():
            while not event:
                self._queues[stream].popleft()()

        self.enqueue(waiting_stream, wait)

    @contextlib.contextmanager
    def capture(self, stream):
        """Record the work on `stream` without running it. Yield a function that replays it."""
        graph = self._graphs[stream] = []
        memory = self._pending_memory = [*self._pending_memory]
        try:
            yield lambda memory=memory: [operation() for operation in graph]
        finally:
            del self._graphs[stream]
            self._pending_memory = [*memory]

    def is_capturing(self, stream):
        return stream in self._graphs

    def activate(self):
        return contextlib.nullcontext()

    def compile(self, kernel):
        function = compile_to_function(kernel)
        function.ptr = id(function)
        self._functions[function.ptr] = function
        return function

    def launch_kernel(self, function_pointer, blocks, *launch_arguments):
        *_, shared_bytes, stream, parameters, _ = launch_arguments
        if self.failure:
            raise self.failure
        self.calls.append(("launch", stream))
        arguments_address, call_address = (ctypes.c_uint64 * 2).from_address(parameters)
        arguments = ctypes.string_at(arguments_address, 8 * ARGUMENT_WORDS)
        *row, status_address = (ctypes.c_int64 * GPU_CALL_WORDS).from_address(call_address)

        def run():
            shared_memory = allocate_guarded(shared_bytes, np.uint8, at_end=True)
            control = create_control_block(1, blocks, [*row, get_data_pointer(shared_memory)])
            self._functions[function_pointer](arguments, control.buffer_info()[0])
            if control[STATUS]:
                assert status_address, "the kernel trapped"
                ctypes.c_int64.from_address(status_address).value = control[STATUS]

        self.enqueue(stream, run)

    def create_stream(self):
        return types.SimpleNamespace(ptr=next(self._stream_handles))

    def get_current_stream(self, ordinal):
        return self.cupy_stream

    @contextlib.contextmanager
    def use_stream(self, stream, is_capturing):
        previous_stream = self.cupy_stream
        self.cupy_stream, self._is_graph_allocator = stream, is_capturing
        try:
            yield
        finally:
            self.cupy_stream, self._is_graph_allocator = previous_stream, False

    def allocate_pinned(self, size):
        self.pinned_bytes += size
        return np.empty(size, np.uint8)

    def allocate(self, size):
        memory = allocate_guarded(size, np.uint8, at_end=False)
        return types.SimpleNamespace(ptr=get_data_pointer(memory), memory=memory)

    def create_array(self, shape, dtype):
        self.allocations.append((self.cupy_stream, self._is_graph_allocator))
        memory = allocate_guarded(shape, dtype, at_end=False)
        self._pending_memory.append(memory)
        return memory.view(FakeCupyArray)

    def upload(self, host_array):
        """Return a device array that holds a copy of `host_array`."""
        device_array = allocate_guarded(host_array.shape, host_array.dtype, at_end=False)
        device_array[...] = host_array
        return device_array.view(FakeCupyArray)

    def copy_to_device(self, target, source, size, stream):
        self.calls.append(("copy_to_device", stream))
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def copy_to_host(self, target, source, size, stream):
        self.calls.append(("copy_to_host", stream))
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def clear(self, target, size, stream):
        self.enqueue(stream, lambda: ctypes.memset(target, 0, size))

    def copy_array(self, target, source):
        self.calls.append(("copy_array", self.cupy_stream))
        self.enqueue(self.cupy_stream, lambda: np.copyto(target, source, casting="unsafe"))

    def import_array(self, field, value):
        if field == "out" and isinstance(value, FakeTorchTensor):
            value.increment_version()
        return value.array if isinstance(value, FakeForeignArray) else value

    def find_adapter(self, array_type):
        return self._adapters.get(array_type)

    def get_address(self, device_array):
        return get_data_pointer(device_array)


def _get_signature(device_array):
    return device_array.shape, device_array.strides, device_array.dtype
