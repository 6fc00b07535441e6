"""Runs host requests on a GPU, through pinned staging buffers.

Requests are merged or divided into chunks that fit one buffer. A chunk is one copy in, one launch
per kernel and one copy out. Chunks run on separate streams, so their copies and kernels overlap.
"""

import concurrent.futures
import dataclasses
import functools
import itertools
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from poolserve_client.arrays import get_data_pointer, view_as_bytes
from poolserve_client.core.descriptor import IndexSpace
from poolserve_client.core.dtypes import Array
from poolserve_client.core.geometry import ceil_div
from poolserve_client.job import Job, Operation

from ..kernels.abi import STATUS_BYTES
from .backend import Request, make_bad_index_error
from .cuda import CudaDriver
from .gpu_program import GpuProgram, Launcher

STREAM_COUNT = 4
STAGING_BYTES = 8 << 20  # For each stream, on the host and on the device.
ALIGNMENT = 256
MAX_BUFFER_COUNT = 6  # Three tensors, two temporaries and the status word.

Task = TypeVar("Task")


class StagingBuffer(NamedTuple):
    stream: Any
    host_bytes: Array
    device_memory: Any


class Chunk(NamedTuple):
    """Samples that run together. Device memory has the inputs, status, outputs and temporaries."""

    launcher: Launcher
    inputs: Sequence[Sequence[Array]]  # For each tensor, the arrays that are concatenated in it.
    outputs: Sequence[Sequence[Array]]
    offsets: Sequence[int]  # Of each buffer, and of the end.

    def launch(self, base_address: int, stream: Any) -> None:
        addresses = [base_address + offset for offset in self.offsets[:-1]]
        status_address = addresses.pop(len(self.inputs))
        self.launcher.launch(addresses, status_address, stream.ptr)


class HostPipeline:
    def __init__(
        self, driver: CudaDriver, get_program: Callable[[Job], GpuProgram], staging_bytes: int
    ) -> None:
        self._driver, self._get_program, self._capacity = driver, get_program, staging_bytes
        self._buffer_bytes = staging_bytes + MAX_BUFFER_COUNT * ALIGNMENT
        self._threads = concurrent.futures.ThreadPoolExecutor(STREAM_COUNT, "poolserve-staging")
        self._buffers: queue.LifoQueue[StagingBuffer | None] = queue.LifoQueue()
        for _ in range(STREAM_COUNT):
            self._buffers.put(None)  # Each is allocated when it is first needed.

    def run_batch(self, requests: Sequence[Request]) -> None:
        """Run requests that share a program, and fill their outputs."""
        staged = []
        for chunk in self._generate_chunks(requests):
            if chunk.offsets[-1] <= self._buffer_bytes:
                staged.append(chunk)
            else:
                self._run_oversized(chunk)
        self._run_tasks(self._run_staged, staged)

    def _generate_chunks(self, requests: Sequence[Request]) -> Iterator[Chunk]:
        job = requests[0][0]
        index_space = job.pooling.index_space if job.operation.has_indices else IndexSpace.PLANE
        if index_space in (IndexSpace.TENSOR, IndexSpace.TENSOR_COLUMN_MAJOR):
            for job, tensors in requests:  # Indices count from each request's first sample.
                yield self._create_chunk(job, job.batch_size, [tensors])
            return
        units_per_sample = 1
        is_planar = not job.geometry.channels_last and index_space != IndexSpace.SAMPLE
        is_planar &= job.operation is not Operation.POOL_MASKED  # A sample's planes share its mask.
        if is_planar and self._get_sample_bytes(job) > self._capacity // 2:
            job, units_per_sample = _treat_planes_as_samples(job), job.geometry.channels
        max_units = max(self._capacity // self._get_sample_bytes(job), 1)

        rows: list[Sequence[Array]] = []
        row_units = 0
        for request_job, tensors in requests:
            units = request_job.batch_size * units_per_sample
            if rows and row_units + units > max_units:
                yield self._create_chunk(job, row_units, rows)
                rows, row_units = [], 0
            if units <= max_units:
                rows.append(tensors)
                row_units += units
                continue
            step = ceil_div(units, ceil_div(units, max_units))
            for start in range(0, units, step):
                slices = [tensor.reshape(units, -1)[start : start + step] for tensor in tensors]
                yield self._create_chunk(job, len(slices[0]), [slices])
        if rows:
            yield self._create_chunk(job, row_units, rows)

    def _get_sample_bytes(self, job: Job) -> int:
        return job.nbytes // job.batch_size + sum(self._get_program(job).temporary_sizes)

    def _create_chunk(self, job: Job, batch_size: int, rows: Sequence[Sequence[Array]]) -> Chunk:
        sizes = [
            tensor.nbytes // job.batch_size * batch_size for tensor in job.inputs + job.outputs
        ]
        launcher = self._get_program(job).get_launcher(batch_size, sum(sizes))
        input_count, columns = len(job.inputs), list(zip(*rows, strict=True))
        sizes.insert(input_count, STATUS_BYTES)
        aligned_sizes = [size + -size % ALIGNMENT for size in sizes + launcher.temporary_sizes]
        offsets = list(itertools.accumulate(aligned_sizes, initial=0))
        return Chunk(launcher, columns[:input_count], columns[input_count:], offsets)

    def _run_staged(self, chunk: Chunk, buffer: StagingBuffer) -> None:
        driver, stream, host_bytes = self._driver, buffer.stream, buffer.host_bytes
        host_address, device_address = get_data_pointer(host_bytes), buffer.device_memory.ptr
        staging, input_count = host_bytes.data, len(chunk.inputs)
        for arrays, offset in zip(chunk.inputs, chunk.offsets, strict=False):
            for array in arrays:
                np.ndarray(array.shape, array.dtype, staging, offset)[...] = array
                offset += array.nbytes
        status_offset, end = (
            chunk.offsets[input_count],
            chunk.offsets[input_count + 1 + len(chunk.outputs)],
        )
        staging[status_offset] = 0  # A status fits its lowest byte.
        driver.copy_to_device(
            device_address, host_address, status_offset + STATUS_BYTES, stream.ptr
        )
        chunk.launch(device_address, stream)
        driver.copy_to_host(
            host_address + status_offset,
            device_address + status_offset,
            end - status_offset,
            stream.ptr,
        )
        driver.synchronize(stream.ptr)
        if staging[status_offset]:
            raise make_bad_index_error()
        for arrays, offset in zip(chunk.outputs, chunk.offsets[input_count + 1 :], strict=False):
            for array in arrays:
                array[...] = np.ndarray(array.shape, array.dtype, staging, offset)
                offset += array.nbytes

    def _run_oversized(self, chunk: Chunk) -> None:
        """Run a chunk that cannot be divided. Its tensors pass through the buffers in slices."""
        with self._driver.activate():
            memory = self._driver.allocate(chunk.offsets[-1])
        status, input_count = np.zeros(1, np.int64), len(chunk.inputs)
        arrays = [*(a for (a,) in chunk.inputs), status, *(a for (a,) in chunk.outputs)]
        slices = [
            [
                (view_as_bytes(array)[start : start + self._capacity], memory.ptr + offset + start)
                for start in range(0, array.nbytes, self._capacity)
            ]
            for array, offset in zip(arrays, chunk.offsets, strict=False)
        ]

        def launch(chunk: Chunk, buffer: StagingBuffer) -> None:
            chunk.launch(memory.ptr, buffer.stream)
            self._driver.synchronize(buffer.stream.ptr)

        self._run_tasks(self._upload, list(itertools.chain(*slices[: input_count + 1])))
        self._run_tasks(launch, [chunk])
        self._run_tasks(self._download, list(itertools.chain(*slices[input_count:])))
        if status[0]:
            raise make_bad_index_error()

    def _upload(self, task: tuple[Array, int], buffer: StagingBuffer) -> None:
        (data, device_address), stream = task, buffer.stream.ptr
        buffer.host_bytes[: len(data)] = data
        self._driver.copy_to_device(
            device_address, get_data_pointer(buffer.host_bytes), len(data), stream
        )
        self._driver.synchronize(stream)

    def _download(self, task: tuple[Array, int], buffer: StagingBuffer) -> None:
        (data, device_address), stream = task, buffer.stream.ptr
        self._driver.copy_to_host(
            get_data_pointer(buffer.host_bytes), device_address, len(data), stream
        )
        self._driver.synchronize(stream)
        data[:] = buffer.host_bytes[: len(data)]

    def _run_tasks(self, run: Callable[[Task, StagingBuffer], None], tasks: Sequence[Task]) -> None:
        """Run the tasks in parallel. None is still running when an error of one is raised."""
        if len(tasks) == 1:
            self._run_with_buffer(run, tasks[0])
            return
        futures = [self._threads.submit(self._run_with_buffer, run, task) for task in tasks]
        try:
            for future in futures:
                future.result()
        finally:
            concurrent.futures.wait([future for future in futures if not future.cancel()])

    def _run_with_buffer(self, run: Callable[[Task, StagingBuffer], None], task: Task) -> None:
        driver, size, buffer = self._driver, self._buffer_bytes, self._buffers.get()
        try:
            with driver.activate():
                if buffer is None:
                    buffer = StagingBuffer(
                        driver.create_stream(), driver.allocate_pinned(size), driver.allocate(size)
                    )
                run(task, buffer)
        finally:
            self._buffers.put(buffer)


@functools.lru_cache(maxsize=256)
def _treat_planes_as_samples(job: Job) -> Job:
    """Return a channels-first job as one with a single channel. Its results have the same bits."""
    geometry = job.geometry._replace(channels=1)
    return dataclasses.replace(
        job, geometry=geometry, batch_size=job.batch_size * job.geometry.channels
    )
