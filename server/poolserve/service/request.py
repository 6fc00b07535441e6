"""The server-side state of a request, from admission to response."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from poolserve_client.core.descriptor import Descriptor
from poolserve_client.core.dtypes import Array
from poolserve_client.core.errors import PoolError
from poolserve_client.core.geometry import Geometry
from poolserve_client.job import Device, Job, Operation

JOB_CACHE_SIZE = 2048


class BatchKey(tuple[Operation, Descriptor, Geometry, str, Device]):
    """The job fields that requests must share to run in one batch, on any device.

    `get_batch_key` interns instances, so they are hashed and compared by identity: hashing the
    fields would call `Descriptor.__hash__` for every request.
    """

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    __ne__ = object.__ne__


_intern_batch_key = functools.lru_cache(maxsize=JOB_CACHE_SIZE)(BatchKey)


def get_batch_key(job: Job) -> BatchKey:
    """Return the interned key of `job`. Jobs that differ only in batch size share it."""
    return _intern_batch_key((job.operation, job.pooling, job.geometry, job.dtype, job.device))


class PreparedJob(NamedTuple):
    """A job within the server's limits, with everything that its requests have in common."""

    job: Job
    batch_key: BatchKey | None  # None if a tensor is empty, so that no kernel runs.
    input_bytes: int
    reserved_bytes: int  # The tensors, the scratch space and the bookkeeping.
    estimated_seconds: float  # On one CPU thread.
    is_small: bool  # Whether it is short enough for an event loop's thread.
    metric_labels: tuple[str, str]  # The operation and the reduction.


class Caller(NamedTuple):
    client_id: str  # The peer address of the connection. Resources are shared fairly by this.
    request_id: str = ""  # The x-request-id header.


class BatchStats(NamedTuple):
    device: Device
    call_count: int
    start_time: float
    compute_seconds: float


class Request:
    """One execution of `prepared`. A front end subclasses it to add the state of its call.

    `on_done` is called once, on any thread, with all requests of the batch that have the same
    callback. Each then has either `error` or `stats`.
    """

    __slots__ = (
        "arrival_time",
        "caller",
        "chunk_group_id",
        "deadline",
        "error",
        "group_elapsed_seconds",
        "is_cancelled",
        "on_done",
        "prepared",
        "reserved_bytes",
        "stats",
        "tensors",
    )
    stats: BatchStats

    def __init__(
        self,
        prepared: PreparedJob,
        caller: Caller,
        arrival_time: float,
        deadline: float,
        on_done: Callable[[list[Any]], None],
    ) -> None:
        self.prepared, self.caller, self.on_done = prepared, caller, on_done
        self.arrival_time, self.deadline = arrival_time, deadline
        self.reserved_bytes = prepared.reserved_bytes  # A front end adds its own buffers.
        self.tensors: Sequence[Array] = ()  # The inputs, then the outputs.
        self.chunk_group_id = 0  # Non-zero if this request is a chunk of a call.
        # The age of the call at `arrival_time`. None for every chunk of a call except the last.
        self.group_elapsed_seconds: float | None = 0.0
        self.is_cancelled = False
        self.error: PoolError | None = None

    def is_live(self, now: float) -> bool:
        """Return whether the request is neither cancelled nor expired at time `now`."""
        return now < self.deadline and not self.is_cancelled

    @property
    def outputs(self) -> Sequence[Array]:
        return self.tensors[len(self.prepared.job.inputs) :]


def count_calls(requests: Sequence[Request]) -> int:
    """Return the number of calls in `requests`, counting the chunks of one call once."""
    return len({request.chunk_group_id or request for request in requests})
