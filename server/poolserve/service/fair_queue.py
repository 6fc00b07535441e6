"""The order in which waiting batches run. It has no threads, locks or clock.

A *flow* is the small requests or the large requests of one client. Flows take turns, and each turn
is at most one time slice. Within a flow, a batch that has started comes first, and the rest are in
adaptive LIFO order.
"""

import collections
import math
from collections.abc import Generator, Iterable
from typing import NamedTuple

from poolserve_client.job import Device
from poolserve_client.limits import should_use_lifo

from ..engine.backend import Suspension
from .request import BatchKey, Request

Flow = tuple[str, bool]
OpenBatches = dict[BatchKey | None, "Batch"]  # Those that accept more requests.


class BatchLimits(NamedTuple):
    max_bytes: int
    max_seconds: float  # Of estimated CPU time.


class Batch:
    """Requests with one batch key, and the state of their execution. It is not empty."""

    __slots__ = (
        "close_time",
        "compute_seconds",
        "estimated_seconds",
        "execution",
        "key",
        "nbytes",
        "requests",
        "start_time",
        "suspension",
    )

    def __init__(self, request: Request, close_time: float = -math.inf) -> None:
        prepared = request.prepared
        self.requests, self.key, self.close_time = [request], prepared.batch_key, close_time
        self.nbytes, self.estimated_seconds = prepared.job.nbytes, prepared.estimated_seconds
        self.execution: Generator[Suspension, None, Device] | None = None
        self.suspension: Suspension = None
        self.start_time = self.compute_seconds = 0.0

    def try_add(self, request: Request, limits: BatchLimits) -> bool:
        """Add `request` and return True, unless the batch would exceed `limits`."""
        nbytes = self.nbytes + request.prepared.job.nbytes
        seconds = self.estimated_seconds + request.prepared.estimated_seconds
        if nbytes > limits.max_bytes or seconds > limits.max_seconds:
            return False
        self.nbytes, self.estimated_seconds = nbytes, seconds
        self.requests.append(request)
        return True

    def get_flows(self) -> set[Flow]:
        return set(map(get_flow, self.requests))


def add_to_open_batch(
    open_batches: OpenBatches, request: Request, limits: BatchLimits, close_time: float = -math.inf
) -> Batch:
    """Add `request` to the batch with its key in `open_batches`, and return that batch.

    A missing or full batch is replaced by a new one with `close_time`. A full one closes at once.
    """
    key = request.prepared.batch_key
    batch = open_batches.get(key)
    if batch is None or not batch.try_add(request, limits):
        if batch:
            batch.close_time = -math.inf
        batch = open_batches[key] = Batch(request, close_time)
    return batch


def get_flow(request: Request) -> Flow:
    return request.caller.client_id, request.prepared.is_small


class FairQueue:
    """Waiting batches. One with requests of several flows runs at the first turn of any of them."""

    def __init__(self, limits: BatchLimits, max_wait_seconds: float) -> None:
        self._limits, self._max_wait_seconds = limits, max_wait_seconds
        # In the order of their turns. The inner dictionaries are ordered sets.
        self._flows: dict[Flow, collections.OrderedDict[Batch, None]] = {}
        self._open_batches: OpenBatches = {}

    def put_request(self, request: Request) -> None:
        """Add `request` to the open batch with its key, or to a new one."""
        close_time = request.arrival_time + self._max_wait_seconds
        batch = add_to_open_batch(self._open_batches, request, self._limits, close_time)
        if batch.nbytes >= self._limits.max_bytes:
            batch.close_time = -math.inf
        self._get_batches(get_flow(request))[batch] = None

    def put_batch(self, batch: Batch, *, at_front: bool) -> None:
        """Add `batch`, which takes no more requests, at the front or the back of its flows."""
        for flow in batch.get_flows():
            batches = self._get_batches(flow)
            batches[batch] = None
            batches.move_to_end(batch, last=not at_front)

    def take_batch(self, now: float) -> Batch | None:
        """Remove and return the next batch that is closed at time `now`, if there is one."""
        for flow, batches in self._flows.items():
            for batch in _get_dequeue_order(batches, now):
                if batch.close_time <= now:
                    self._flows[flow] = self._flows.pop(flow)
                    self._remove_batch(batch)
                    return batch
        return None

    def get_next_close_time(self) -> float:
        """Return when the first open batch closes, or infinity if there is none."""
        return min([batch.close_time for batch in self._open_batches.values()], default=math.inf)

    def get_requests(self) -> list[Request]:
        batches = {batch for batches in self._flows.values() for batch in batches}
        return [request for batch in batches for request in batch.requests]

    def _get_batches(self, flow: Flow) -> collections.OrderedDict[Batch, None]:
        if flow not in self._flows:
            self._flows[flow] = collections.OrderedDict()
        return self._flows[flow]

    def _remove_batch(self, batch: Batch) -> None:
        if self._open_batches.get(batch.key) is batch:
            del self._open_batches[batch.key]
        for flow in batch.get_flows():
            del self._flows[flow][batch]
            if not self._flows[flow]:
                del self._flows[flow]


def _get_dequeue_order(
    batches: collections.OrderedDict[Batch, None], now: float
) -> Iterable[Batch]:
    """An oldest batch with no live request stays first: it needs no compute."""
    oldest_batch = next(iter(batches))
    live_requests = [request for request in oldest_batch.requests if request.is_live(now)]
    use_lifo = (
        live_requests
        and oldest_batch.execution is None
        and all(
            should_use_lifo(request.arrival_time, request.deadline, now)
            for request in live_requests
        )
    )
    return reversed(batches) if use_lifo else batches
