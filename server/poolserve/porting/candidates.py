"""Equivalent parameterizations of the same windows. `search` verifies each candidate."""

import itertools
from collections.abc import Iterator

from poolserve_client.core.geometry import Axis

from .window_analysis import (
    compute_required_end_padding,
    find_mismatching_window,
    get_in_bounds_taps,
)

Axes = tuple[Axis, ...]


def generate_equivalent_axes(axes: Axes) -> Iterator[Axes]:
    """Yield sliding axes with the windows of `axes`, starting with `axes` if those are sliding.

    An adaptive axis with no sliding equivalent is replaced by an approximation.
    """
    return itertools.product(*map(_get_axis_variants, axes))


def _get_axis_variants(axis: Axis) -> list[Axis]:
    if axis.output_size == 0:
        return [axis, Axis(axis.input_size, 0, axis.input_size + 1)]
    variants = _approximate_adaptive(axis) if axis.is_adaptive else [axis, *_trim_padding(axis)]
    equivalent = [other for other in variants if find_mismatching_window(axis, other) is None]
    # Either ceil mode or additional end padding produces a partial last window.
    padded_variants = [
        variant._replace(pad_end=pad_end)
        for variant in equivalent or variants[:1]
        for pad_end in (variant.pad_end, max(compute_required_end_padding(variant), 0))
    ]
    return list(dict.fromkeys(padded_variants))


def _approximate_adaptive(axis: Axis) -> list[Axis]:
    """Return sliding axes that may equal `axis`: adaptive 5 -> 3 is window 3, stride 2, pad 1."""
    input_size, output_size = axis.input_size, axis.output_size
    min_stride, first_size = input_size // output_size, len(axis.get_taps(0))
    return [
        Axis(input_size, output_size, window, stride, 1, window - first_size, window - first_size)
        for stride in (max(min_stride, 1), min_stride + 1)
        for window in dict.fromkeys(
            (first_size, axis.window, first_size + (output_size - 1) * stride)
        )
    ]


def _trim_padding(axis: Axis) -> list[Axis]:
    """Return variants of `axis` without the taps that are out of bounds in every window."""
    size = axis.input_size
    if axis.output_size == 1 and (taps := get_in_bounds_taps(axis, 0)):
        dilation = taps.step if len(taps) > 1 else 1
        # Any stride is valid for one window. Ceil mode needs 1, and unread input needs a large one.
        return [Axis(size, 1, len(taps), stride, dilation, -taps[0]) for stride in (1, size)]
    if axis.span > axis.window:
        return []
    pad_begin = min(axis.pad_begin, (axis.output_size - 1) * axis.stride)
    window = pad_begin + min(axis.window - axis.pad_begin, size)
    return [Axis(size, axis.output_size, window, axis.stride, 1, pad_begin)] if window > 0 else []
