"""The padding, cropping and slicing that align the windows of a layer with those of a source.

Axes that are proposed for a layer take the padded or cropped input. `align_axis` maps the axes that
the layer really has back to the source's input, where they can be compared with the source's.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from poolserve_client.core.geometry import Axis, ceil_div

from ..candidates import Axes, generate_equivalent_axes
from ..window_analysis import compute_required_end_padding

_MAX_PARAMETERIZATIONS = 8


class AxisFrame(NamedTuple):
    """One spatial axis of a proposal."""

    expected: Axis  # The windows of the source.
    proposed: Axis  # The windows to request from the layer.
    begin: int = 0  # The padding before the layer. A negative amount crops the input.
    end: int = 0


Frame = tuple[AxisFrame, ...]


def generate_frames(axes: Axes) -> Iterator[Frame]:
    """Yield distinct proposals for the windows of `axes`, those that compute the least first."""
    variants = list(itertools.islice(generate_equivalent_axes(axes), _MAX_PARAMETERIZATIONS))
    frames = (tuple(map(strategy, variant)) for strategy in _STRATEGIES for variant in variants)
    return (
        frame for frame in dict.fromkeys(frames) if all(f.proposed.input_size > 0 for f in frame)
    )


def _keep_axis(axis: Axis) -> AxisFrame:
    return AxisFrame(axis, axis)


def _pad_axis(axis: Axis, end: int) -> AxisFrame:
    size = axis.pad_begin + axis.input_size + end
    proposed = axis._replace(input_size=size, pad_begin=0, pad_end=0)
    return AxisFrame(axis, proposed, axis.pad_begin, end)


def _pad_as_source(axis: Axis) -> AxisFrame:
    return _pad_axis(axis, max(axis.pad_end, 0))


def _pad_to_last_window(axis: Axis) -> AxisFrame:
    return _pad_axis(axis, compute_required_end_padding(axis))


def _crop_unread_input(axis: Axis) -> AxisFrame:
    begin, required_end = min(axis.pad_begin, 0), compute_required_end_padding(axis)
    end = min(required_end, 0)
    proposed = axis._replace(
        input_size=begin + axis.input_size + end,
        pad_begin=axis.pad_begin - begin,
        pad_end=required_end - end,
    )
    return AxisFrame(axis, proposed, begin, end)


def _pad_symmetrically(axis: Axis) -> AxisFrame:
    """Add whole strides to the begin padding, until it also suffices as the end padding."""
    shortfall = max(compute_required_end_padding(axis), 0) - axis.pad_begin
    pad = axis.pad_begin + max(ceil_div(shortfall, axis.stride), 0) * axis.stride
    return AxisFrame(axis, axis._replace(pad_begin=pad, pad_end=pad))


def _use_unit_stride(axis: Axis) -> AxisFrame:
    dense_axis = axis._replace(stride=1, output_size=(axis.output_size - 1) * axis.stride + 1)
    return AxisFrame(axis, _pad_symmetrically(dense_axis).proposed)


_STRATEGIES: tuple[Callable[[Axis], AxisFrame], ...] = (
    _keep_axis,
    _pad_as_source,
    _crop_unread_input,
    _pad_to_last_window,
    _pad_symmetrically,
    _use_unit_stride,
)


def align_axis(frame: AxisFrame, actual: Axis) -> tuple[Axis, range] | None:
    """Return the windows of `actual` that start where those of `frame.expected` do, or None.

    Returns:
        Those windows as an axis over the source's input, and their indices in `actual`.
    """
    expected, count = frame.expected, frame.expected.output_size
    if actual.is_adaptive:
        return None
    offset = actual.pad_begin + frame.begin - expected.pad_begin
    first, remainder = divmod(offset, actual.stride)
    step, step_remainder = divmod(expected.stride, actual.stride) if count > 1 else (1, 0)
    if remainder or step_remainder:
        return None
    indices = range(first, first + (count - 1) * step + 1, step)
    if first < 0 or indices[-1] >= actual.output_size:
        return None
    reads_before = actual.get_taps(first).start < 0
    reads_after = actual.get_taps(indices[-1]).stop > actual.input_size
    # On such a side, one axis could not tell the layer's padding from the elements next to it.
    if (frame.begin and reads_before) or (frame.end < 0 and reads_after):
        return None
    if frame.end > 0 and reads_after and actual.pad_end:
        return None
    aligned = actual._replace(
        input_size=expected.input_size,
        output_size=count,
        stride=actual.stride * step,
        pad_begin=expected.pad_begin,
        pad_end=actual.pad_end + frame.end,
    )
    return aligned, indices
