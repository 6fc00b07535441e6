"""Properties of the windows along one axis, computed without enumerating the windows."""

from poolserve_client.core.geometry import Axis, ceil_div

_MAX_EXHAUSTIVE_WINDOWS = 16  # An axis with more windows is sampled around its breakpoints.


def get_in_bounds_taps(axis: Axis, index: int) -> range:
    """Return the input indices that window `index` of `axis` reads."""
    taps = axis.get_taps(index)
    first, stop = (max(0, ceil_div(edge - taps.start, taps.step)) for edge in (0, axis.input_size))
    return taps[first:stop]


def count_padded_taps(axis: Axis, index: int) -> int:
    """Return the number of taps of window `index` that lie within the padded input.

    As in Caffe, the count is negative for an undilated window that starts past the padding.
    """
    taps = axis.get_taps(index)
    count = min(len(taps), ceil_div(axis.input_size + axis.pad_end - taps.start, taps.step))
    return count if taps.step == 1 else max(count, 0)


def compute_required_end_padding(axis: Axis) -> int:
    """Return the `pad_end` at which the last window ends: negative if it ends inside the input."""
    return axis.get_taps(axis.output_size - 1)[-1] + 1 - axis.input_size


def get_representative_windows(*axes: Axis) -> list[int]:
    """Return the window indices that represent all windows of `axes`, which have one output size.

    The bounds of a window are linear in its index, except at the breakpoints where one crosses an
    edge of the input or the padding. Axes that agree around every breakpoint agree everywhere.
    """
    output_size = axes[0].output_size
    if output_size <= _MAX_EXHAUSTIVE_WINDOWS:
        return list(range(output_size))
    breakpoints = {0, output_size - 1}
    for axis in axes:
        if axis.is_adaptive:  # The first window of the larger size.
            breakpoints.add(output_size // (axis.input_size % output_size))
            continue
        for edge in (0, axis.input_size, axis.input_size + axis.pad_end):
            breakpoints |= {(edge + axis.pad_begin - end) // axis.stride for end in (0, axis.span)}
    neighborhoods = (range(max(index - 2, 0), min(index + 3, output_size)) for index in breakpoints)
    return sorted({index for neighborhood in neighborhoods for index in neighborhood})


def find_mismatching_window(lhs: Axis, rhs: Axis) -> int | None:
    """Return the index of a window that reads different elements in `lhs` and `rhs`, or None."""
    if lhs[:-1] == rhs[:-1]:  # The last field, pad_end, does not affect the taps.
        return None
    for index in get_representative_windows(lhs, rhs):
        if get_in_bounds_taps(lhs, index) != get_in_bounds_taps(rhs, index):
            return index
    return None
