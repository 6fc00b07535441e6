"""Sends a call on a large tensor as several chunk calls, with a bounded number in flight.

Planes are pooled independently, so the output is unchanged. Chunks are pipelined, fit in the CPU
cache, and do not cause head-of-line blocking for other calls.
"""

import dataclasses
import functools
import threading
from collections.abc import Iterator

from ..core.descriptor import Descriptor, IndexSpace, Layout
from ..core.dtypes import Array
from ..job import Job, Operation, create_job
from ..splitting import split_shape
from .call import Call, ChunkGroup
from .connection_pool import ConnectionPool

MAX_CHUNKS_IN_FLIGHT = 4


def is_splittable(job: Job) -> bool:
    """Return whether `job` has several planes, and no indices whose index space spans planes."""
    spans_planes = job.pooling.index_space not in (IndexSpace.PLANE, IndexSpace.WINDOW)
    return (
        job.is_nonempty
        and _count_planes(job) > 1
        and not (job.operation.has_indices and spans_planes)
    )


class ChunkedCall:
    """Runs `parent_call` on `pool` in chunks. It completes on the last chunk or the first error."""

    def __init__(self, parent_call: Call, pool: ConnectionPool) -> None:
        self._parent_call, self._pool = parent_call, pool
        self._unsent_chunks = _split_job(
            parent_call.job, [*parent_call.inputs, *parent_call.outputs], pool.get_chunk_bytes()
        )
        self._in_flight: dict[int, Call] = {}
        self._lock = threading.Lock()
        self._group = ChunkGroup()
        self._chunk_count = 0
        self._is_done = False

    def start(self) -> None:
        """Submit the first MAX_CHUNKS_IN_FLIGHT chunks. Each completion submits another."""
        initial_calls = [self._create_next_call() for _ in range(MAX_CHUNKS_IN_FLIGHT)]
        for call in filter(None, initial_calls):
            self._submit_chunk(call)

    def cancel(self) -> bool:
        """Cancel every chunk. Return False if the call was already completed or cancelled."""
        with self._lock:
            was_done, self._is_done = self._is_done, True
            calls = list(self._in_flight.values())
        for call in calls:
            self._pool.cancel_call(call)
        return not was_done

    def _create_next_call(self) -> Call | None:
        with self._lock:
            chunk = None if self._is_done else next(self._unsent_chunks, None)
            if chunk is None:
                return None
            job, arrays, is_last = chunk
            inputs, outputs = arrays[: len(job.inputs)], arrays[len(job.inputs) :]
            self._chunk_count += 1
            on_complete = functools.partial(self._on_chunk_complete, self._chunk_count)
            call = self._in_flight[self._chunk_count] = Call(
                job, inputs, outputs, self._parent_call.deadline, on_complete
            )
            call.chunk_group, call.is_last_chunk = self._group, is_last
            return call

    def _submit_chunk(self, call: Call) -> None:
        self._pool.submit_call(call)
        if self._is_done:
            self._pool.cancel_call(call)

    def _on_chunk_complete(self, chunk_id: int, error: BaseException | None) -> None:
        next_call = None if error else self._create_next_call()
        with self._lock:
            del self._in_flight[chunk_id]
            is_last = not self._in_flight
        if next_call:
            self._submit_chunk(next_call)
        elif (error or is_last) and self.cancel():
            if not error:
                self._pool.stats.add_chunk_group(self._group)
            self._parent_call.on_complete(error)


def _count_planes(job: Job) -> int:
    return job.batch_size * (job.geometry.channels if _has_separate_planes(job) else 1)


def _has_separate_planes(job: Job) -> bool:
    """Return whether a sample's channels share no memory. A mask is common to all of them."""
    return not job.geometry.channels_last and job.operation is not Operation.POOL_MASKED


@functools.lru_cache(maxsize=64)
def _use_batched_layout(pooling: Descriptor, channels_last: bool) -> Descriptor:
    layout = Layout.CHANNELS_LAST if channels_last else Layout.CHANNELS_FIRST
    return dataclasses.replace(pooling, layout=layout)


def _split_job(
    job: Job, arrays: list[Array], chunk_bytes: int
) -> Iterator[tuple[Job, list[Array], bool]]:
    """Yield each chunk's job and views of `arrays`, and whether it is the last chunk."""
    plane_count = _count_planes(job)
    channel_axis = max(array.ndim for array in arrays) - len(job.geometry.axes) - 1
    arrays = [
        array.reshape(plane_count, 1, *array.shape[channel_axis + 1 :])
        if _has_separate_planes(job)
        else array.reshape(plane_count, *array.shape[1:])  # Several samples imply a batch axis.
        for array in arrays
    ]
    total_bytes = max(
        sum(tensor.nbytes for tensor in tensors) for tensors in (job.inputs, job.outputs)
    )
    pooling = _use_batched_layout(job.pooling, job.geometry.channels_last)
    for (plane_slice,) in split_shape((plane_count,), [0], total_bytes, chunk_bytes):
        views = [array[plane_slice] for array in arrays]
        other_shape = views[-1].shape if job.operation.reads_indices else None
        chunk_job = create_job(
            job.operation, pooling, views[0].shape, job.dtype, other_shape, job.device
        )
        yield chunk_job, views, plane_slice.stop == plane_count
