"""The load generator of one process: schedules calls, verifies outputs and records statistics."""

import contextlib
import functools
import itertools
import math
import queue
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..core.dtypes import Array
from ..core.errors import PoolError
from .plan import Plan, Stage
from .statistics import BACKLOG_FULL, StageStats
from .verification import Sample

PROGRESS_INTERVAL_SECONDS = 0.25
# A closed loop stops sending while the unverified outputs exceed either limit.
MAX_UNVERIFIED_BYTES, MAX_UNVERIFIED_CALLS = 256 << 20, 10_000
_REQUEST_SEQUENCE_LENGTH = 10_000
_CLIENT_STATS_FIELDS = (
    "requests",
    "retries",
    "through_shared_memory",
    "batched_with",
    "queue_seconds",
    "compute_seconds",
)


class _Completion(NamedTuple):
    sample: Sample
    future: Future[Array]
    start_time: float
    end_time: float
    is_resubmitted: bool  # Whether its completion submitted the next call.


class Driver:
    """Generates the load of one worker process."""

    def __init__(
        self, plan: Plan, worker_index: int, report_progress: Callable[[StageStats], None]
    ) -> None:
        """Generate the samples of `plan`, seeded by `worker_index`.

        `report_progress` receives the running counts every PROGRESS_INTERVAL_SECONDS.
        """
        self._client, self._report_progress = plan.client, report_progress
        self._rng = np.random.default_rng([plan.seed, worker_index])
        workloads = [
            workload for workload in plan.workloads for _ in range(plan.inputs_per_workload)
        ]
        self._samples = [Sample(workload, self._rng) for workload in workloads]
        weights = np.array([workload.weight for workload in workloads], float)
        sample_indices = self._rng.choice(
            len(workloads), _REQUEST_SEQUENCE_LENGTH, p=weights / weights.sum()
        )
        self._request_sequence = itertools.cycle([self._samples[index] for index in sample_indices])
        self._completions = queue.SimpleQueue[_Completion]()
        output_bytes = max(sample.output_bytes for sample in self._samples)
        self._max_unverified_calls = min(
            MAX_UNVERIFIED_BYTES // output_bytes + 1, MAX_UNVERIFIED_CALLS
        )
        self._stage_start_time = self._stage_end_time = self._resubmit_deadline = 0.0
        self._stats, self._in_flight_count, self._next_report_time = StageStats(), 0, 0.0

    def verify_samples(self) -> StageStats:
        """Send each sample once, and return the count of incorrect outputs.

        Raise PoolError if a call fails, because every call under load would fail in the same way.
        """
        mismatch_count = sum(
            not sample.matches_output(self._client.pool(sample.x, sample.pooling))
            for sample in self._samples
        )
        return StageStats(mismatch_count=mismatch_count)

    def run_stage(self, stage: Stage) -> StageStats:
        """Generate the load of `stage`, wait for its calls, and return their statistics."""
        self._stats = stats = StageStats()
        client_stats = self._client.stats
        initial_values = {name: getattr(client_stats, name) for name in _CLIENT_STATS_FIELDS}
        stats.elapsed_seconds = stage.seconds
        self._stage_start_time = perf_counter()
        self._stage_end_time = self._stage_start_time + stage.seconds
        self._resubmit_deadline = -math.inf if stage.rate else self._stage_end_time
        if stage.rate:
            self._run_open_loop(stage.rate, stage.in_flight, self._stage_end_time)
        else:
            self._run_closed_loop(stage.in_flight, self._stage_end_time)
        while self._in_flight_count:
            self._poll_completion(PROGRESS_INTERVAL_SECONDS)
        stats.client_stats = {
            name: getattr(client_stats, name) - initial_values[name]
            for name in _CLIENT_STATS_FIELDS
        }
        return stats

    def _run_closed_loop(self, concurrency: int, end_time: float) -> None:
        """Start `concurrency` calls. Each completion submits the next call.

        This loop verifies outputs, and restarts the calls that paused for the verification backlog.
        """
        for _ in range(concurrency):
            self._start_call(self._stage_start_time)
        while (now := perf_counter()) < end_time:
            if (
                self._in_flight_count < concurrency
                and self._completions.qsize() < self._max_unverified_calls
            ):
                self._start_call(now)
            else:
                self._poll_completion(PROGRESS_INTERVAL_SECONDS)

    def _run_open_loop(self, rate: float, max_backlog: int, end_time: float) -> None:
        """Send calls as a Poisson process of `rate` per second.

        Latency is measured from the scheduled time, which avoids coordinated omission.
        """
        scheduled_time = perf_counter()
        while (scheduled_time := scheduled_time + self._rng.exponential(1 / rate)) < end_time:
            while (delay := scheduled_time - perf_counter()) > 0 or not self._completions.empty():
                self._poll_completion(min(max(delay, 0), PROGRESS_INTERVAL_SECONDS))
            # Count overdue unsent calls as backlog, so that a slow sender still ends on time.
            overdue_count = int((min(perf_counter(), end_time) - scheduled_time) * rate)
            if (dropped_count := self._in_flight_count + overdue_count + 1 - max_backlog) > 0:
                self._stats.errors[BACKLOG_FULL] += dropped_count
                scheduled_time += (dropped_count - 1) / rate
            else:
                self._start_call(scheduled_time)

    def _start_call(self, start_time: float) -> None:
        self._in_flight_count += 1
        self._submit_call(start_time)

    def _submit_call(self, start_time: float | None) -> None:
        while start_time is not None:
            sample = next(self._request_sequence)
            try:
                future = self._client.submit(sample.x, sample.pooling)
            except PoolError as error:
                future = Future()
                future.set_exception(error)
            if not future.done():  # Otherwise the callback would run here, and recurse.
                future.add_done_callback(functools.partial(self._on_done, sample, start_time))
                return
            start_time = self._queue_completion(sample, start_time, future)

    def _on_done(self, sample: Sample, start_time: float, future: Future[Array]) -> None:
        """Runs on the client's thread, so the next call does not wait for verification."""
        self._submit_call(self._queue_completion(sample, start_time, future))

    def _queue_completion(
        self, sample: Sample, start_time: float, future: Future[Array]
    ) -> float | None:
        """Queue a call for verification. Return the next call's start time, or None to stop."""
        end_time = perf_counter()
        is_resubmitted = (
            end_time < self._resubmit_deadline
            and self._completions.qsize() < self._max_unverified_calls
        )
        self._completions.put(_Completion(sample, future, start_time, end_time, is_resubmitted))
        return end_time if is_resubmitted else None

    def _poll_completion(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for one completion and record it, then report progress."""
        with contextlib.suppress(queue.Empty):
            self._record_completion(self._completions.get(timeout=timeout))
        if (now := perf_counter()) >= self._next_report_time:
            self._next_report_time, stats = now + PROGRESS_INTERVAL_SECONDS, self._stats
            self._report_progress(
                StageStats(
                    ok_count=stats.ok_count,
                    mismatch_count=stats.mismatch_count,
                    errors=stats.errors,
                )
            )

    def _record_completion(self, completion: _Completion) -> None:
        sample, future, start_time, end_time, is_resubmitted = completion
        self._in_flight_count -= not is_resubmitted
        self._stats.elapsed_seconds = max(
            self._stats.elapsed_seconds, end_time - self._stage_start_time
        )
        self._stats.in_flight_seconds += max(min(end_time, self._stage_end_time) - start_time, 0)
        try:
            y = future.result()
        except PoolError as error:
            self._stats.errors[error.status_code] += 1
            return
        if sample.matches_output(y):
            self._stats.record_success(end_time - start_time)
        else:
            self._stats.mismatch_count += 1
