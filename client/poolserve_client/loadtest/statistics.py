"""The counters of one stage, which can be merged across processes."""

import collections
import dataclasses
from collections.abc import Sequence

from .histogram import LatencyHistogram

BACKLOG_FULL = "BACKLOG_FULL"


@dataclasses.dataclass
class StageStats:
    """The calls of one stage. `ok_count` calls passed verification, and `mismatch_count` failed."""

    elapsed_seconds: float = 0.0
    in_flight_seconds: float = 0.0  # Summed over all calls, up to the end of the stage.
    ok_count: int = 0
    mismatch_count: int = 0
    errors: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    latencies: LatencyHistogram = dataclasses.field(default_factory=LatencyHistogram)
    # The increase in each field of the client's `Stats` during the stage.
    client_stats: dict[str, float] = dataclasses.field(default_factory=dict)

    def record_success(self, latency_seconds: float) -> None:
        """Count a call that took `latency_seconds` and passed verification."""
        self.ok_count += 1
        self.latencies.record_latency(latency_seconds)


def merge_stats(worker_stats: Sequence[StageStats]) -> StageStats:
    """Return the totals of `worker_stats`, which come from processes that ran concurrently."""
    total = StageStats(elapsed_seconds=max(stats.elapsed_seconds for stats in worker_stats))
    for stats in worker_stats:
        total.in_flight_seconds += stats.in_flight_seconds
        total.ok_count += stats.ok_count
        total.mismatch_count += stats.mismatch_count
        total.errors += stats.errors
        total.latencies.add_histogram(stats.latencies)
        for name, increase in stats.client_stats.items():
            total.client_stats[name] = total.client_stats.get(name, 0) + increase
    return total
