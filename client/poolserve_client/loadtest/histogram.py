"""A latency histogram with logarithmic buckets, which can be merged across processes."""

import collections
import math

_BUCKET_RATIO = 1.001
_BUCKETS_PER_LOG = 1 / math.log(_BUCKET_RATIO)


class LatencyHistogram:
    """Seconds, rounded up by at most 0.1%. Its size does not grow with the number of samples."""

    def __init__(self) -> None:
        self._counts = collections.Counter[int]()

    def record_latency(self, seconds: float) -> None:
        self._counts[math.ceil(math.log(max(seconds, 1e-9)) * _BUCKETS_PER_LOG)] += 1

    def add_histogram(self, other: "LatencyHistogram") -> None:
        self._counts += other._counts

    def get_percentile_seconds(self, percentile: float) -> float | None:
        """Return the nearest-rank `percentile` (0 to 100), or None if there are no samples."""
        remaining_count = math.ceil(self._counts.total() * percentile / 100)
        for bucket, count in sorted(self._counts.items()):
            remaining_count -= count
            if remaining_count <= 0:
                return _BUCKET_RATIO**bucket
        return None

    def get_mean_seconds(self) -> float | None:
        """Return the mean latency, or None if there are no samples."""
        total = sum(_BUCKET_RATIO**bucket * count for bucket, count in self._counts.items())
        return total / self._counts.total() if self._counts else None
