"""Sample inputs and reference outputs. No arithmetic or shape logic is shared with the server."""

import functools

import numpy as np

from ..core.dtypes import DTYPES, INTEGER_RANGES, Array
from ..job import get_output_dtype
from .workloads import Workload

_SUM_TOLERANCES = {"float16": 2e-3, "bfloat16": 1e-2, "float32": 1e-5, "float64": 1e-12}


class Sample:
    """A random input `x` for `workload`, with its expected output computed in advance."""

    def __init__(self, workload: Workload, rng: np.random.Generator) -> None:
        self.pooling, self.x = workload.pooling, _create_random_input(workload, rng)
        self._expected = compute_expected_output(self.x, workload)
        output_dtype = DTYPES[get_output_dtype(self.pooling, workload.dtype)]
        self.output_bytes = self._expected.size * output_dtype.itemsize
        is_exact = workload.op in ("max", "min")
        self._tolerance = 0 if is_exact else _SUM_TOLERANCES.get(workload.dtype, 0)
        # The rounding error of a sum does not shrink with a result whose terms cancel.
        self._scale = np.abs(self._expected).max(initial=1) if workload.op == "sum" else 1
        self._verified_output: Array | None = None

    def matches_output(self, y: Array) -> bool:
        """Return whether `y` matches the expected output, within the tolerance of the dtype."""
        # The server is deterministic, so most outputs equal the last verified one exactly.
        if self._verified_output is not None and np.array_equal(y, self._verified_output):
            return True
        is_correct = y.shape == self._expected.shape and np.allclose(
            y.astype(np.float64), self._expected, self._tolerance, self._tolerance * self._scale
        )
        if is_correct:
            self._verified_output = y
        return is_correct


def compute_expected_output(x: Array, workload: Workload) -> Array:
    """Return `workload` applied to `x`, in float64. Integer dtypes round half away from zero."""
    channel_axis = -1 if workload.layout == "channels_last" else 1
    planes = np.moveaxis(x, channel_axis, 1).astype(np.float64)
    if workload.op == "max":
        y = _reduce_windows(planes, np.maximum, -np.inf, workload)
    elif workload.op == "min":
        y = _reduce_windows(planes, np.minimum, np.inf, workload)
    elif workload.op == "sum":
        y = _reduce_windows(planes, np.add, 0, workload)
    else:
        sums = _reduce_windows(planes**2 if workload.op == "l2" else planes, np.add, 0, workload)
        means = sums / _reduce_windows(np.ones_like(planes[:1, :1]), np.add, 0, workload)
        y = np.sqrt(means) if workload.op == "l2" else means
    if workload.dtype in INTEGER_RANGES and workload.op != "sum":
        y = np.trunc(y + np.copysign(0.5, y)).clip(*INTEGER_RANGES[workload.dtype])
    return np.moveaxis(y, 1, channel_axis)


def _reduce_windows(planes: Array, combine: np.ufunc, identity: float, workload: Workload) -> Array:
    """Reduce each window with `combine`, as a separable filter: one pass per spatial axis."""
    for axis in range(2, planes.ndim):
        size = planes.shape[axis]
        window = workload.window or size
        starts = np.array(_get_window_starts(size, window, workload))
        pad_widths = [(window, window) if index == axis else (0, 0) for index in range(planes.ndim)]
        padded = np.pad(planes, pad_widths, constant_values=identity)
        taps = (padded.take(starts + window + tap, axis) for tap in range(window))
        planes = functools.reduce(combine, taps)
    return planes


def _get_window_starts(size: int, window: int, workload: Workload) -> range:
    stride = workload.stride or window
    ceil_mode_padding = stride - 1 if workload.rounding == "ceil" else 0
    last_start = min(size + workload.padding + ceil_mode_padding - window, size - 1)
    return range(-workload.padding, last_start + 1, stride)


def _create_random_input(workload: Workload, rng: np.random.Generator) -> Array:
    if workload.dtype in INTEGER_RANGES:
        low, high = INTEGER_RANGES[workload.dtype]
        # Small enough for float64 to sum exactly.
        values: Array = rng.integers(max(low, -1000), min(high, 1000), workload.shape)
    else:
        values = rng.standard_normal(workload.shape, np.float32)
    return values.astype(DTYPES[workload.dtype])
