"""Records the outcome of each call in the metrics, and failures in the log too."""

import time
from collections.abc import Sequence

import cachetools
import structlog

from poolserve_client.core.errors import InternalError, PoolError

from . import metrics
from .request import Caller, Request

MAX_FAILED_CHUNK_GROUPS = 4096
MAX_LOG_LINES_PER_SECOND = 10  # For each kind of error, so that one kind cannot hide another.


class LogRateLimiter:
    """Allows MAX_LOG_LINES_PER_SECOND lines in each one-second window."""

    def __init__(self) -> None:
        self._window_end_time, self._line_count, self._suppressed_count = 0.0, 0, 0

    def try_acquire(self, now: float) -> int | None:
        """Return the count of lines suppressed since the last one, or None to suppress this one."""
        if now >= self._window_end_time:
            self._window_end_time, self._line_count = now + 1, 0
        if self._line_count == MAX_LOG_LINES_PER_SECOND:
            self._suppressed_count += 1
            return None
        self._line_count += 1
        suppressed_count, self._suppressed_count = self._suppressed_count, 0
        return suppressed_count


class OutcomeRecorder:
    """Counts a call once, however many chunks it has."""

    def __init__(self, recorder: metrics.Recorder) -> None:
        self._recorder = recorder
        # Keyed by a group's ID and whether its error was retryable.
        self._failed_groups = cachetools.LRUCache[tuple[int, bool], bool](MAX_FAILED_CHUNK_GROUPS)
        self._rate_limiters: dict[str, LogRateLimiter] = {}

    def record_batch(self, batch: Sequence[Request]) -> None:
        """Record the computed requests of `batch`, which have the same `stats`."""
        recorder, now, stats = self._recorder, time.monotonic(), batch[0].stats
        # Counts by time. The requests of one message have the same one.
        computed_counts: dict[float, int] = {}
        success_counts: dict[float, int] = {}
        input_bytes = total_bytes = 0
        cancelled_requests = []
        with recorder.lock:
            for request in batch:
                input_bytes += request.prepared.input_bytes
                total_bytes += request.prepared.job.nbytes
                arrival_time, call_age = request.arrival_time, request.group_elapsed_seconds
                if request.is_cancelled:
                    cancelled_requests.append(request)
                if call_age is None:  # A call is counted at its last chunk.
                    continue
                computed_counts[arrival_time] = computed_counts.get(arrival_time, 0) + 1
                group_id = request.chunk_group_id
                if not (
                    request.is_cancelled or (group_id and (group_id, False) in self._failed_groups)
                ):
                    start_time = arrival_time - call_age
                    success_counts[start_time] = success_counts.get(start_time, 0) + 1
            for arrival_time, count in computed_counts.items():
                recorder.observe(metrics.QUEUE_SECONDS, stats.start_time - arrival_time, count)
            labels = batch[0].prepared.metric_labels
            for start_time, count in success_counts.items():
                recorder.observe(metrics.REQUEST_SECONDS, now - start_time, count)
                recorder.observe(metrics.OPERATION_SECONDS, now - start_time, count, labels)
            recorder.add(metrics.REQUESTS, sum(success_counts.values()), "OK")
            recorder.add(metrics.DEVICE_REQUESTS, sum(computed_counts.values()), stats.device)
            recorder.observe(metrics.COMPUTE_SECONDS, stats.compute_seconds)
            recorder.observe(metrics.BATCH_SIZE, stats.call_count)
            recorder.add(metrics.TENSOR_BYTES, input_bytes, "in")
            recorder.add(metrics.TENSOR_BYTES, total_bytes - input_bytes, "out")
        for request in cancelled_requests:
            self.record_failure(None, request.caller, request.chunk_group_id)

    def record_failure(self, error: PoolError | None, caller: Caller, chunk_group_id: int) -> None:
        """Record a call that failed with `error`, or was cancelled if that is None.

        A chunk group counts at most one retryable and one non-retryable failure.
        """
        code, kind = (error.status_code, error.kind) if error else ("CANCELLED", "cancelled")
        with self._recorder.lock:
            if chunk_group_id:
                key = chunk_group_id, bool(error and error.retryable)
                if key in self._failed_groups:
                    return
                self._failed_groups[key] = True
            self._recorder.add(metrics.REQUESTS, 1, code)
            rate_limiter = self._rate_limiters.setdefault(kind, LogRateLimiter())
            suppressed_count = rate_limiter.try_acquire(time.monotonic())
        if suppressed_count is None:
            return
        logger = structlog.get_logger(
            code=code,
            peer=caller.client_id,
            request_id=caller.request_id,
            suppressed=suppressed_count,
        )
        if error is None:
            logger.debug("request_cancelled")
        elif isinstance(error, InternalError):
            logger.error("request_failed", exc_info=error.__cause__)
        else:
            logger.warning("request_rejected", field=error.field, error=str(error))
