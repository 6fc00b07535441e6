"""Prometheus metrics. They are write-only: no server logic reads them. Label values are fixed.

Each worker updates its own row of doubles in memory shared with the supervisor. Aggregation
therefore needs no temporary files, and recording a batch takes a few additions.
"""

import bisect
import ctypes
import dataclasses
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from poolserve_client.core.descriptor import EXTREMUM_REDUCTIONS, Reduction
from poolserve_client.core.errors import ERROR_CLASSES
from poolserve_client.job import Operation

from ..engine.device_router import FATAL, OUT_OF_MEMORY
from .models import ModelNotFoundError

LATENCY_BUCKETS = tuple(
    float(f"{mantissa}e{exponent}") for exponent in range(-5, 2) for mantissa in (1, 2.5, 5)
)
BATCH_SIZE_BUCKETS = tuple(2**exponent for exponent in range(11))
_CODE_NAMES = (
    "OK",
    "CANCELLED",
    *dict.fromkeys(error.status_code for error in ERROR_CLASSES.values()),
    ModelNotFoundError.status_code,
)
_DEVICE_NAMES = ("cpu", "cuda")
_OPERATION_LABELS = [
    (operation, reduction)
    for operation, reduction in itertools.product(Operation, Reduction)
    if reduction in EXTREMUM_REDUCTIONS or not operation.has_indices
]

Label = str | tuple[str, ...]  # A tuple if the family has several labels.


@dataclasses.dataclass
class MetricFamily:
    """The definition of one metric, and the offsets of its values in a row."""

    name: str
    kind: str
    help: str
    label_name: Label = ()
    label_values: Sequence[Label] = ("",)
    buckets: Sequence[float] = ()

    def __post_init__(self) -> None:
        self.offset = sum(family.value_count for family in FAMILIES)
        # A histogram stores its buckets, then the +Inf bucket, then the sum.
        self.series_length = len(self.buckets) + 2 if self.buckets else 1
        self.value_count: int = self.series_length * len(self.label_values)
        offsets = itertools.count(self.offset, self.series_length)
        self.label_offsets = dict(zip(self.label_values, offsets, strict=False))
        FAMILIES.append(self)


FAMILIES: list[MetricFamily] = []
REQUEST_SECONDS = MetricFamily(
    "request_seconds", "histogram", "Time from arrival to response.", buckets=LATENCY_BUCKETS
)
OPERATION_SECONDS = MetricFamily(
    "operation_seconds",
    "histogram",
    "Time from arrival to response, by operation and reduction.",
    ("operation", "reduction"),
    _OPERATION_LABELS,
    LATENCY_BUCKETS,
)
QUEUE_SECONDS = MetricFamily(
    "queue_seconds", "histogram", "Time from arrival to execution.", buckets=LATENCY_BUCKETS
)
COMPUTE_SECONDS = MetricFamily(
    "compute_seconds", "histogram", "Execution time per batch.", buckets=LATENCY_BUCKETS
)
BATCH_SIZE = MetricFamily(
    "batch_size", "histogram", "Requests per batch.", buckets=BATCH_SIZE_BUCKETS
)
REQUESTS = MetricFamily("requests", "counter", "Requests, by status code.", "code", _CODE_NAMES)
DEVICE_REQUESTS = MetricFamily(
    "device_requests", "counter", "Requests computed.", "device", _DEVICE_NAMES
)
TENSOR_BYTES = MetricFamily(
    "tensor_bytes", "counter", "Tensor bytes read and written.", "direction", ("in", "out")
)
KERNEL_COMPILES = MetricFamily(
    "kernel_compiles", "counter", "Kernels compiled.", "device", _DEVICE_NAMES
)
GPU_FALLBACKS = MetricFamily(
    "gpu_fallbacks", "counter", "Batches rerun on the CPU.", "reason", (OUT_OF_MEMORY, FATAL)
)
WORKER_RESTARTS = MetricFamily("worker_restarts", "counter", "Workers restarted after an exit.")
QUEUE_DEPTH = MetricFamily("queue_depth", "gauge", "Requests waiting for execution.")
QUEUED_BYTES = MetricFamily("queued_bytes", "gauge", "Bytes reserved by pending requests.")
STREAMS = MetricFamily("streams", "gauge", "Open streams.")
SHARED_BYTES = MetricFamily("shared_bytes", "gauge", "Shared memory allocated to clients.")
WORKERS_READY = MetricFamily("workers_ready", "gauge", "Workers that are serving.")
GPU_WORKERS = MetricFamily("gpu_workers", "gauge", "Workers that have a usable GPU.")
ROW_LENGTH = sum(family.value_count for family in FAMILIES)

_METRIC_CLASSES: dict[str, Any] = {
    "counter": CounterMetricFamily,
    "gauge": GaugeMetricFamily,
    "histogram": HistogramMetricFamily,
}
Row = ctypes.Array[ctypes.c_double]


class Recorder:
    """Updates one worker's `row`. Hold `lock` to update a family that has concurrent writers."""

    def __init__(self, row: Row | None = None) -> None:
        self.lock = threading.Lock()
        self._row = memoryview(row or (ctypes.c_double * ROW_LENGTH)()).cast("B").cast("d")

    def add(self, family: MetricFamily, amount: float = 1, label: str = "") -> None:
        """Add `amount` to the series of `family` with label value `label`."""
        self._row[family.label_offsets[label]] += amount

    def set(self, family: MetricFamily, value: float, label: str = "") -> None:
        """Set the series of `family` with label value `label` to `value`."""
        self._row[family.label_offsets[label]] = value

    def get(self, family: MetricFamily, label: str = "") -> float:
        """Return the series of `family` with label value `label`. For tests only."""
        return self._row[family.label_offsets[label]]

    def observe(
        self, family: MetricFamily, value: float, count: int = 1, label: Label = ""
    ) -> None:
        """Record `count` observations of `value` in the histogram `family`."""
        offset = family.label_offsets[label]
        self._row[offset + bisect.bisect_left(family.buckets, value)] += count
        self._row[offset + family.series_length - 1] += value * count

    def reset_gauges(self) -> None:
        """Set every gauge to 0."""
        for family in FAMILIES:
            if family.kind == "gauge":
                self.set(family, 0)


class WorkerMetricsCollector(Collector):
    """Exports the element-wise sum of the workers' `rows`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows

    def collect(self) -> Iterator[Metric]:
        totals = [sum(column) for column in zip(*self._rows, strict=True)]
        for family in FAMILIES:
            label_names = _as_list(family.label_name)
            metric = _METRIC_CLASSES[family.kind](
                f"poolserve_{family.name}", family.help, labels=label_names
            )
            bounds = [*map(str, map(float, family.buckets)), "+Inf"]
            for label, offset in family.label_offsets.items():
                *counts, total = totals[offset : offset + family.series_length]
                buckets = (
                    [list(zip(bounds, itertools.accumulate(counts), strict=True))] if counts else []
                )
                metric.add_metric(_as_list(label) if label_names else [], *buckets, total)
            yield metric


def _as_list(label: Label) -> list[str]:
    return [label] if isinstance(label, str) else list(map(str, label))
