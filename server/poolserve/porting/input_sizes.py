"""Whether a pooling that is equivalent on one input shape stays so on other spatial sizes.

Once the input is as large as the window, the borders repeat with the period of the stride. A few
sizes per axis therefore represent all of them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from poolserve_client import PoolError
from poolserve_client.core.dtypes import Shape
from poolserve_client.core.geometry import Axis
from poolserve_client.job import Pooling

from .candidates import Axes
from .differences import Difference, find_difference
from .runtime_differences import get_counterpart
from .semantics import ResolvedPooling, format_shape
from .window_analysis import compute_required_end_padding

_MAX_EXHAUSTIVE_SIZES = 8  # A longer range of sizes is sampled around its breakpoints.


class SizeMismatch(NamedTuple):
    shape: Shape
    difference: Difference
    is_below_window: bool  # Whether only inputs smaller than the window differ.

    def __str__(self) -> str:
        scope = "inputs at least as large as the window" if self.is_below_window else "this shape"
        return f"holds only for {scope}; on {format_shape(self.shape)}, {self.difference}"


class SizeProbe:
    """`source`, resolved on the representative input sizes that it accepts."""

    def __init__(self, source: ResolvedPooling) -> None:
        self._source = source
        self._regular_samples: list[ResolvedPooling] = []
        self._small_samples: list[ResolvedPooling] = []
        for axis_index, axis in enumerate(source.axes):
            self._regular_samples += self._resolve_sizes(axis_index, _get_regular_sizes(axis))
            small_sizes = _sample_sizes(axis, range(1, axis.span))
            self._small_samples += self._resolve_sizes(axis_index, small_sizes)

    def find_mismatch(self, pooling: Pooling) -> SizeMismatch | None:
        """Return an input on which `source` has a result, and `pooling` has another or none."""
        poolings = [pooling]
        counterpart = get_counterpart(pooling)
        # If ONNX Runtime computes an `onnx` node correctly on `source`, check it on the samples.
        is_onnx = counterpart is not None and counterpart.system == "onnxruntime"
        if counterpart and is_onnx and not find_difference(self._source, counterpart):
            poolings.append(counterpart)
        for sample in self._regular_samples:
            for candidate in poolings:
                if difference := find_difference(sample, candidate):
                    return SizeMismatch(sample.shape, difference, is_below_window=False)
        for sample in self._small_samples:
            if difference := find_difference(sample, pooling):
                return SizeMismatch(sample.shape, difference, is_below_window=True)
        return None

    def get_max_padded_axes(self) -> Axes | None:
        """Return the sliding axes with the end padding that rounding down needs at every size."""
        if self._source.descriptor.window is None:
            return None
        samples = [self._source, *self._regular_samples]
        padded_axes = []
        for axis_index, axis in enumerate(self._source.axes):
            pads = [compute_required_end_padding(sample.axes[axis_index]) for sample in samples]
            padded_axes.append(axis._replace(pad_end=max(0, *pads)))
        return tuple(padded_axes)

    def _resolve_sizes(self, axis_index: int, sizes: list[int]) -> Iterator[ResolvedPooling]:
        source = self._source
        first_axis, rank = source.first_spatial_axis, len(source.axes)
        for size in sizes:
            # Resize one axis, or all of them for a layer that accepts only square inputs.
            for resized in ([first_axis + axis_index], range(first_axis, first_axis + rank)):
                shape = tuple(size if i in resized else n for i, n in enumerate(source.shape))
                try:
                    sample = ResolvedPooling(source.pooling, shape, source.dtype)
                except PoolError:
                    continue
                if 0 not in sample.output_sizes and len(sample.axes) == rank:
                    yield sample
                break


def _get_regular_sizes(axis: Axis) -> list[int]:
    """Return sizes of at least one window span, starting with those next to the actual size."""
    period = max(axis.stride, 1)
    multi_window_size = axis.input_size + period * (axis.span // period + 2)
    sizes = [axis.input_size - 1, axis.input_size + 1, multi_window_size]
    sizes += _sample_sizes(axis, range(axis.span, axis.span + period))
    return [size for size in dict.fromkeys(sizes) if size >= axis.span and size != axis.input_size]


def _sample_sizes(axis: Axis, sizes: range) -> list[int]:
    """Return all of a short range, or its ends and the sizes at which the windows can change."""
    if len(sizes) <= _MAX_EXHAUSTIVE_SIZES:
        return list(sizes)
    unpadded_span = axis.span - axis.pad_begin
    breakpoints = 0, -axis.pad_begin, axis.span, unpadded_span, unpadded_span - axis.pad_end
    period = max(axis.stride, 1)
    candidates = {sizes[0], sizes[-1]}
    for size in (point + offset for point in breakpoints for offset in (-1, 0, 1)):
        candidates |= {size, size - period, sizes[0] + (size - sizes[0]) % period}
    return sorted(size for size in candidates if size in sizes)
