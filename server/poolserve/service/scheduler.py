"""Batches requests and runs them. Every submitted request completes, on every path.

Requests that are submitted together and share a key form a batch. A short batch runs on the
submitting thread, which saves a wake-up. Any other waits in a fair queue, where later requests can
join it. A long kernel returns to its queue after each time slice, and a batch that needs a kernel
waits in the compile queue, whose thread does nothing else.
"""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence

from poolserve_client.core.errors import (
    DeadlineExceededError,
    InternalError,
    OverloadedError,
    PoolError,
)
from poolserve_client.job import Device

from ..engine.backend import Suspension
from ..engine.cpu import SLICE_SECONDS
from ..engine.device_router import DeviceRouter
from ..engine.gpu_pipeline import STREAM_COUNT
from .fair_queue import Batch, BatchLimits, FairQueue, OpenBatches, add_to_open_batch
from .request import BatchStats, Request, count_calls
from .settings import Settings

CPU, GPU, COMPILE = "cpu", "gpu", "compile"  # The names of the queues.
CPU_THREAD_COUNT = 2  # One encodes its responses while the other runs a kernel.
MAX_CPU_BATCH_SECONDS = SLICE_SECONDS / 2  # So a batch of several requests is never sliced.
MAX_GPU_BATCH_SECONDS = 0.1  # Of estimated CPU time.
MAX_INLINE_SECONDS = 1e-3  # Per client and submission. Its further batches are queued.


class Scheduler:
    """`on_complete` receives a computed batch, or requests that have all failed.

    Queued batches run only after `start`, or through `run_next_batch`.
    """

    def __init__(
        self,
        settings: Settings,
        router: DeviceRouter,
        on_complete: Callable[[list[Request]], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._router, self._on_complete, self._clock = router, on_complete, clock
        self._max_wait_seconds = settings.max_wait_ms / 1000
        self._cpu_limits = BatchLimits(settings.max_batch_bytes, MAX_CPU_BATCH_SECONDS)
        gpu_limits = BatchLimits(settings.max_batch_bytes, MAX_GPU_BATCH_SECONDS)
        self._queues = {
            name: FairQueue(gpu_limits if name == GPU else self._cpu_limits, self._max_wait_seconds)
            for name in (CPU, GPU, COMPILE)
        }
        self._lock = threading.Lock()
        self._conditions = {name: threading.Condition(self._lock) for name in self._queues}
        self._is_closed = False

    @property
    def queue_depth(self) -> int:
        """The number of calls that are waiting for a thread."""
        with self._lock:
            queues = self._queues.values()
            return count_calls([request for queue in queues for request in queue.get_requests()])

    def start(self) -> None:
        """Start the executor threads."""
        gpu_thread_count = STREAM_COUNT if self._router.gpu else 0
        for name in [CPU] * CPU_THREAD_COUNT + [GPU] * gpu_thread_count + [COMPILE]:
            threading.Thread(
                target=self._run_executor_loop, args=(name,), name=f"poolserve-{name}", daemon=True
            ).start()

    def close(self) -> None:
        """Stop the executor threads after their current slices."""
        with self._lock:
            self._is_closed = True
            for condition in self._conditions.values():
                condition.notify_all()

    def submit_requests(self, requests: Sequence[Request]) -> None:
        """Schedule `requests`. Small ones may complete on this thread, before this returns."""
        router = self._router
        inline_seconds: dict[str, float] = {}
        for batch in self._form_batches(requests):
            first_request = batch.requests[0]
            client_id, job = first_request.caller.client_id, first_request.prepared.job
            if router.gpu and router.select_device(job.device, batch.nbytes) is Device.CUDA:
                self._enqueue_requests(GPU, batch.requests)
            elif (
                first_request.prepared.is_small
                and not self._max_wait_seconds
                and (seconds := inline_seconds.get(client_id, 0.0)) < MAX_INLINE_SECONDS
            ):
                start_time = self._clock()
                self._run_batch(batch, CPU, start_time)
                inline_seconds[client_id] = seconds + self._clock() - start_time
            else:
                self._enqueue_requests(CPU, batch.requests)

    def run_next_batch(self, queue_name: str, *, block: bool = False) -> bool:
        """Give one turn to the next batch in `queue_name`. Return False if none is ready.

        With `block`, wait for one until the scheduler is closed.
        """
        queue = self._queues[queue_name]
        with self._lock:
            while not (batch := queue.take_batch(now := self._clock())):
                if self._is_closed or not block:
                    return False
                timeout = queue.get_next_close_time() - now
                self._conditions[queue_name].wait(None if timeout == math.inf else timeout)
        self._run_batch(batch, queue_name, now)
        return True

    def _run_executor_loop(self, queue_name: str) -> None:
        while not self._is_closed:
            self.run_next_batch(queue_name, block=True)

    def _form_batches(self, requests: Sequence[Request]) -> Iterable[Batch]:
        open_batches: OpenBatches = {}
        return dict.fromkeys(
            [add_to_open_batch(open_batches, request, self._cpu_limits) for request in requests]
        )

    def _enqueue_requests(self, queue_name: str, requests: Sequence[Request]) -> None:
        with self._lock:
            for request in requests:
                self._queues[queue_name].put_request(request)
            self._conditions[queue_name].notify(len(requests))

    def _enqueue_batch(self, queue_name: str, batch: Batch) -> None:
        with self._lock:
            self._queues[queue_name].put_batch(batch, at_front=queue_name != COMPILE)
            self._conditions[queue_name].notify()

    def _run_batch(self, batch: Batch, queue_name: str, now: float) -> None:
        """Advance `batch` by one compilation or one slice, then complete it or queue it again."""
        if not self._expire_requests(batch, now):
            return
        if batch.execution is None:
            batch.start_time, batch.execution = now, self._execute_batch(batch, queue_name == GPU)
        try:
            if batch.suspension:
                batch.suspension()
                batch.suspension = None
            else:
                batch.suspension = next(batch.execution)
        except StopIteration as result:
            seconds = batch.compute_seconds + self._clock() - now
            stats = BatchStats(result.value, count_calls(batch.requests), batch.start_time, seconds)
            for request in batch.requests:
                request.stats = stats
        except Exception as error:
            batch.execution = None
            if len(batch.requests) > 1:  # Retry individually, so that only the invalid one fails.
                self._split_batch(batch)
                return
            batch.requests[0].error = convert_to_pool_error(error)
        else:
            batch.compute_seconds += self._clock() - now
            is_slow = queue_name != COMPILE and not batch.suspension
            if is_slow and len(batch.requests) > 1:  # One request's values needed a slow kernel.
                batch.execution = None
                self._split_batch(batch)
            else:
                self._enqueue_batch(COMPILE if batch.suspension else CPU, batch)
            return
        batch.execution = None
        self._on_complete(batch.requests)

    def _expire_requests(self, batch: Batch, now: float) -> bool:
        """Fail the requests that are no longer live. Return whether any request remains.

        A batch that has started has the addresses of all its tensors, so it expires as a whole.
        """
        expired = [request for request in batch.requests if not request.is_live(now)]
        if not expired or (batch.execution and len(expired) < len(batch.requests)):
            return True
        batch.execution = None
        batch.requests = [request for request in batch.requests if request not in expired]
        for request in expired:
            request.error = DeadlineExceededError(
                "the call expired or was cancelled before it was computed"
            )
        self._on_complete(expired)
        return bool(batch.requests)

    def _split_batch(self, batch: Batch) -> None:
        for request in batch.requests:
            self._enqueue_batch(CPU, Batch(request))

    def _execute_batch(self, batch: Batch, use_gpu: bool) -> Generator[Suspension, None, Device]:
        requests = [(request.prepared.job, request.tensors) for request in batch.requests]
        if (use_gpu or batch.key is None) and (
            device := self._router.run_without_cpu_kernel(requests, batch.nbytes)
        ):
            return device
        yield from self._router.cpu.run_in_slices(requests, batch.nbytes)
        return Device.CPU


def convert_to_pool_error(error: Exception) -> PoolError:
    """Return the error to send to the caller for `error`. An InternalError has it as its cause."""
    if isinstance(error, PoolError):
        return error.with_traceback(None)  # The frames would keep the batch's tensors alive.
    if isinstance(error, MemoryError):
        return OverloadedError("the server is out of memory")
    internal_error = InternalError("internal server error: see request_failed in the server log")
    internal_error.__cause__ = error
    return internal_error
