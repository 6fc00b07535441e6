"""The behavior of a resolved pooling at the borders of its input."""

import itertools
from typing import NamedTuple

from poolserve_client.core.geometry import Axis, count_windows

from .semantics import SPATIAL_AXIS_NAMES, ResolvedPooling
from .window_analysis import (
    compute_required_end_padding,
    get_in_bounds_taps,
    get_representative_windows,
)


class AxisReport(NamedTuple):
    """The border behavior of one spatial axis."""

    name: str
    axis: Axis
    overhang: int  # The distance by which the last window extends past the padding.
    unread_count: int  # The number of input elements after the last window.
    drop_reason: str | None  # Why the additional window that rounding up would give is absent.
    empty_ranges: list[tuple[int, int]]  # The first and last index of each run of empty windows.


def build_axis_reports(resolved: ResolvedPooling) -> list[AxisReport]:
    """Return a report for each spatial axis of `resolved`."""
    names = SPATIAL_AXIS_NAMES[-len(resolved.axes) :]
    return [_build_axis_report(name, axis) for name, axis in zip(names, resolved.axes, strict=True)]


def _build_axis_report(name: str, axis: Axis) -> AxisReport:
    if axis.output_size == 0 or axis.is_adaptive:
        return AxisReport(name, axis, 0, 0, None, [])
    drop_reason = None
    padded_size = axis.pad_begin + axis.input_size + axis.pad_end
    if count_windows(padded_size, axis.span, axis.stride, ceil=True) > axis.output_size:
        starts_outside = axis.get_taps(axis.output_size).start >= axis.input_size
        drop_reason = "it would start past the input" if starts_outside else "the size rounds down"
    required_padding = compute_required_end_padding(axis)
    overhang, unread_count = max(required_padding - axis.pad_end, 0), max(-required_padding, 0)
    return AxisReport(name, axis, overhang, unread_count, drop_reason, _find_empty_ranges(axis))


def _find_empty_ranges(axis: Axis) -> list[tuple[int, int]]:
    windows = get_representative_windows(axis)
    groups = itertools.groupby(windows, lambda index: not get_in_bounds_taps(axis, index))
    runs = [list(indices) for is_empty, indices in groups if is_empty]
    return [(run[0], run[-1]) for run in runs]


def get_border_indices(resolved: ResolvedPooling) -> list[list[int]]:
    """Return the first, middle and last output index of each spatial axis of `resolved`."""
    return [sorted({0, size // 2, size - 1}) for size in resolved.output_sizes]


def compute_border_divisors(resolved: ResolvedPooling) -> dict[tuple[int, ...], float]:
    """Return the divisor at each of `get_border_indices`: empty if `resolved` has no divisor."""
    if not resolved.is_mean or 0 in resolved.output_sizes:
        return {}
    return {
        output_index: resolved.compute_divisor(resolved.count_taps(output_index))
        for output_index in itertools.product(*get_border_indices(resolved))
    }


def compute_first_empty_result(resolved: ResolvedPooling) -> float | None:
    """Return the output of the first empty window of `resolved`, or None if it has none."""
    if 0 in resolved.output_sizes:
        return None
    for axis_index, axis in enumerate(resolved.axes):
        if empty_ranges := _find_empty_ranges(axis):
            output_index = [0] * len(resolved.axes)
            output_index[axis_index] = empty_ranges[0][0]
            return resolved.compute_empty_result(resolved.count_taps(output_index))
    return None
