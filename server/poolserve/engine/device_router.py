"""Selects the device for each batch, and falls back to the CPU when the GPU fails."""

import math
import timeit
from collections.abc import Callable, Sequence

import numpy as np

from poolserve_client.arrays import allocate_array
from poolserve_client.core.descriptor import Descriptor
from poolserve_client.core.errors import DeviceError
from poolserve_client.job import Device, Operation, create_job

from .backend import Backend, Request
from .cpu import CpuBackend
from .gpu import GpuBackend

OUT_OF_MEMORY, FATAL = "out_of_memory", "fatal"  # The reasons for a fallback.

_MAX_POOLING = Descriptor(reduction="max", window=3, stride=2, padding=1)
_SELF_TESTS = [
    (Operation.POOL_WITH_INDICES, _MAX_POOLING, (2, 8, 32, 32)),
    (Operation.POOL, Descriptor(reduction="average", layout="NHWC", window=3), (2, 15, 15, 8)),
    (Operation.POOL, Descriptor(reduction="average", window=3, stride=1), (2, 8, 15, 15)),
    (Operation.POOL, Descriptor(reduction="average"), (2, 8, 32, 32)),
]
_CALIBRATION_PLANES = (1, 16, 256, 2048)  # Of 64x64 float32: from 16 KiB to 32 MiB.


class DeviceRouter:
    """`on_fallback` gets a reason and a message. Without it, a GPU's error is raised instead."""

    def __init__(
        self,
        cpu: CpuBackend,
        on_fallback: Callable[[str, str], None] | None = None,
        gpu: GpuBackend | None = None,
    ) -> None:
        self.cpu, self.gpu, self._on_fallback = cpu, gpu, on_fallback
        self.gpu_threshold_bytes = math.inf  # With device "auto", larger batches go to the GPU.
        self.detail = f"{cpu.target.cpu}, {cpu.thread_count} threads"

    def start_gpu(self, requested_device: Device, open_gpu: Callable[[], GpuBackend]) -> None:
        """Check a GPU's results against the CPU's, and measure from what size it is faster.

        Raises DeviceError if `requested_device` is CUDA and no GPU is usable.
        """
        is_required = requested_device is Device.CUDA
        try:
            gpu = open_gpu()
            self._run_self_tests(gpu)
            self.gpu_threshold_bytes = 0 if is_required else self._measure_break_even(gpu)
        except (DeviceError, MemoryError) as error:
            if is_required:
                raise DeviceError(f"--device cuda: {error}", "device") from error
            self.detail += f"; no GPU: {error}"
        else:
            self.gpu = gpu
            self.detail += f"; {gpu.driver.name} for batches from {self.gpu_threshold_bytes} bytes"

    @property
    def active_device(self) -> Device:
        if self.gpu is None or self.gpu_threshold_bytes == math.inf:
            return Device.CPU
        return Device.AUTO if self.gpu_threshold_bytes else Device.CUDA

    def select_device(self, requested_device: Device, nbytes: int) -> Device:
        is_faster = requested_device is Device.AUTO and nbytes >= self.gpu_threshold_bytes
        return (
            Device.CUDA
            if self.gpu and (is_faster or requested_device is Device.CUDA)
            else Device.CPU
        )

    def run(self, requests: Sequence[Request], nbytes: int) -> Device:
        """Run requests that share a program and have `nbytes` in all. Return where they ran."""
        if device := self.run_without_cpu_kernel(requests, nbytes):
            return device
        self.cpu.run_batch(requests)
        return Device.CPU

    def run_without_cpu_kernel(self, requests: Sequence[Request], nbytes: int) -> Device | None:
        """Like `run`, but return None if the requests remain to be run on `cpu`."""
        job, gpu = requests[0][0], self.gpu
        if not job.is_nonempty:
            for _, tensors in requests:
                tensors[-1][...] = 0  # Only the gradient through no windows has elements.
            return Device.CPU
        if gpu and self.select_device(job.device, nbytes) is Device.CUDA:
            try:
                gpu.run_batch(requests)
                return Device.CUDA
            except (MemoryError, DeviceError) as error:
                if self._on_fallback is None:
                    raise
                is_fatal = isinstance(error, DeviceError)  # CUDA's errors persist in a process.
                if is_fatal and self.gpu:
                    self.gpu, self.detail = None, f"{self.cpu.target.cpu}; the GPU failed: {error}"
                self._on_fallback(FATAL if is_fatal else OUT_OF_MEMORY, str(error))
        return None

    def _run_self_tests(self, gpu: Backend) -> None:
        for test in _SELF_TESTS:
            cpu_request, gpu_request = _create_request(*test), _create_request(*test)
            self.cpu.run_batch([cpu_request])
            gpu.run_batch([gpu_request])
            pairs = zip(cpu_request[1], gpu_request[1], strict=True)
            if not all(np.allclose(lhs, rhs, rtol=0, atol=1e-5) for lhs, rhs in pairs):
                raise DeviceError(f"the GPU and the CPU disagree on {test[1]}", "device")

    def _measure_break_even(self, gpu: Backend) -> float:
        """Return the smallest size from which the GPU, copies included, is always faster."""
        break_even = math.inf
        for planes in reversed(_CALIBRATION_PLANES):
            request = _create_request(Operation.POOL, _MAX_POOLING, (1, planes, 64, 64))
            if _measure_seconds(gpu, request) >= _measure_seconds(self.cpu, request):
                break
            break_even = request[0].nbytes
        return break_even


def _create_request(operation: Operation, pooling: Descriptor, shape: tuple[int, ...]) -> Request:
    job = create_job(operation, pooling, shape, "float32")
    x = np.random.default_rng(0).random(shape, np.float32)
    return job, [x, *map(allocate_array, job.outputs)]


def _measure_seconds(backend: Backend, request: Request) -> float:
    return min(timeit.repeat(lambda: backend.run_batch([request]), number=1, repeat=5))
