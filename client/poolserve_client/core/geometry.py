"""Window geometry: output sizes, padding and tap positions, in integer arithmetic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .descriptor import AutoPadding, Descriptor, Layout, Rounding
from .dtypes import Shape
from .errors import make_invalid_argument_error
from .validation import MAX_SIZE


class Axis(NamedTuple):
    """The windows along one spatial axis.

    Tap `j` of window `i` reads input index `i * stride - pad_begin + j * dilation`. A stride of 0
    marks an adaptive axis, whose `window` is only an upper bound.
    """

    input_size: int
    output_size: int
    window: int
    stride: int = 1
    dilation: int = 1
    pad_begin: int = 0
    pad_end: int = 0

    @property
    def span(self) -> int:
        return compute_span(self.window, self.dilation)

    @property
    def is_adaptive(self) -> bool:
        return self.stride == 0

    @property
    def is_global(self) -> bool:
        """Whether one window covers exactly the whole axis."""
        return (
            self.output_size == self.dilation == 1
            and self.window == self.input_size
            and not self.pad_begin
        )

    @property
    def overhang(self) -> int:
        """How far the last sliding window reaches past the input. It may be negative."""
        return (self.output_size - 1) * self.stride + self.span - self.pad_begin - self.input_size

    @property
    def may_be_empty(self) -> bool:
        """Whether a window may contain no in-bounds element."""
        return not self.is_adaptive and (
            self.pad_begin >= self.span
            or (self.output_size - 1) * self.stride - self.pad_begin >= self.input_size
            or self.dilation > self.input_size
        )

    def get_taps(self, index: int) -> range:
        """Return the input indices of window `index`, including out-of-bounds ones."""
        if self.is_adaptive:
            stop = ceil_div((index + 1) * self.input_size, self.output_size)
            return range(index * self.input_size // self.output_size, stop)
        start = index * self.stride - self.pad_begin
        return range(start, start + self.span, self.dilation)


class Geometry(NamedTuple):
    """The window geometry of one sample."""

    axes: tuple[Axis, ...]
    channels: int
    channels_last: bool

    def get_sample_shape(self, spatial_shape: Sequence[int]) -> Shape:
        return (
            (*spatial_shape, self.channels)
            if self.channels_last
            else (self.channels, *spatial_shape)
        )


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def compute_span(window: int, dilation: int) -> int:
    """Return the effective window size: the extent of `window` taps at `dilation`."""
    return (window - 1) * dilation + 1


def count_windows(padded_size: int, span: int, stride: int, *, ceil: bool) -> int:
    """Return the output size before `drop_out_of_bounds_window`. It is below 1 if none fits."""
    return (padded_size - span + (stride - 1 if ceil else 0)) // stride + 1


def drop_out_of_bounds_window(
    window_count: int, stride: int, input_size: int, pad_begin: int
) -> int:
    """Return `window_count`, less one if the last window starts past the input."""
    last_start = (window_count - 1) * stride - pad_begin
    return window_count - 1 if last_start >= input_size else window_count


def compute_same_padding(
    input_size: int, span: int, stride: int, *, lower: bool = False
) -> tuple[int, int]:
    """Return (pad_begin, pad_end) for SAME. With `lower`, an odd element goes to pad_begin."""
    total_padding = max(0, (ceil_div(input_size, stride) - 1) * stride + span - input_size)
    pad_begin = (total_padding + lower) // 2
    return pad_begin, total_padding - pad_begin


def is_channels_last(layout: Layout | str) -> bool:
    return layout == Layout.CHANNELS_LAST or layout[-1] == "C"


def split_shape(shape: Shape, layout: Layout | str) -> tuple[Shape, int, Shape, bool]:
    """Return (batch_shape, channels, spatial_shape, channels_last). `batch_shape` may be ().

    Raises InvalidArgumentError if the rank of `shape` does not match `layout`.
    """
    if layout in (Layout.CHANNELS_FIRST, Layout.CHANNELS_LAST):
        if not 3 <= len(shape) <= 5:
            raise make_invalid_argument_error(
                "shape", shape, "must have a batch, channels and 1 to 3 spatial axes"
            )
        has_batch_axis = True
    elif len(shape) != len(layout):
        raise make_invalid_argument_error(
            "shape", shape, f"must have {len(layout)} axes for layout {layout}"
        )
    else:
        has_batch_axis = layout[0] == "N"
    channels_last = is_channels_last(layout)
    batch_shape, sample_shape = shape[:has_batch_axis], shape[has_batch_axis:]
    if channels_last:
        return batch_shape, sample_shape[-1], sample_shape[:-1], True
    return batch_shape, sample_shape[0], sample_shape[1:], False


def compute_geometry(pooling: Descriptor, shape: Shape) -> tuple[Shape, Geometry]:
    """Return the batch shape, () or (N,), and the geometry of `pooling` on an input of `shape`.

    Raises InvalidArgumentError if the window parameters are invalid for `shape`.
    """
    batch_shape, channels, input_sizes, channels_last = split_shape(shape, pooling.layout)
    if 0 in input_sizes:
        raise make_invalid_argument_error("shape", shape, "must not have an empty spatial axis")
    output_sizes = _broadcast_to_axes("output_size", pooling.output_size, len(input_sizes))
    if pooling.window is not None:
        window_params = _broadcast_window_params(pooling, len(input_sizes))
        axes = [
            _make_sliding_axis(pooling, *params)
            for params in zip(input_sizes, output_sizes, *window_params, strict=True)
        ]
    elif pooling.output_size is None:
        axes = [Axis(input_size, 1, input_size) for input_size in input_sizes]
    else:
        axes = [
            _make_adaptive_axis(input_size, output_size)
            for input_size, output_size in zip(input_sizes, output_sizes, strict=True)
        ]
    return batch_shape, Geometry(tuple(axes), channels, channels_last)


def compute_unpooled_shape(pooling: Descriptor, pooled_shape: Shape) -> Shape:
    """Return the input shape that pools to `pooled_shape` with no partial or unused window.

    Raises InvalidArgumentError if `pooling` has no sliding window or that shape is empty.
    """
    batch_shape, channels, output_sizes, channels_last = split_shape(pooled_shape, pooling.layout)
    if pooling.window is None:
        raise make_invalid_argument_error(
            "shape", None, "is required to unpool a global or adaptive pooling"
        )
    input_sizes = []
    for output_size, window, stride, dilation, padding in zip(
        output_sizes, *_broadcast_window_params(pooling, len(output_sizes)), strict=True
    ):
        if isinstance(padding, AutoPadding):
            input_sizes.append(output_size * stride)
        else:
            padded_size = (output_size - 1) * stride + compute_span(window, dilation)
            input_sizes.append(padded_size - sum(_get_padding_pair(padding)))
    if min(input_sizes) < 1:
        raise make_invalid_argument_error(
            "padding", pooling.padding, f"leaves an empty output when unpooling {pooled_shape}"
        )
    return batch_shape + Geometry((), channels, channels_last).get_sample_shape(input_sizes)


def _broadcast_to_axes(field: str, value: object, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise make_invalid_argument_error(
            field, value, f"must have {rank} entries, one per spatial axis"
        )
    return value


def _broadcast_window_params(pooling: Descriptor, rank: int) -> list[tuple[Any, ...]]:
    return [
        _broadcast_to_axes("window", pooling.window, rank),
        _broadcast_to_axes("stride", pooling.stride or pooling.window, rank),
        _broadcast_to_axes("dilation", pooling.dilation, rank),
        _broadcast_to_axes("padding", pooling.padding, rank),
    ]


def _get_padding_pair(padding: int | tuple[int, int]) -> tuple[int, int]:
    return padding if isinstance(padding, tuple) else (padding, padding)


def _make_sliding_axis(
    pooling: Descriptor,
    input_size: int,
    output_size: int | None,
    window: int,
    stride: int,
    dilation: int,
    padding: AutoPadding | int | tuple[int, int],
) -> Axis:
    span = compute_span(window, dilation)
    if isinstance(padding, AutoPadding):
        pad_begin, pad_end = compute_same_padding(
            input_size, span, stride, lower=padding == AutoPadding.SAME_LOWER
        )
    else:
        pad_begin, pad_end = _get_padding_pair(padding)
    if output_size is None:
        if pad_begin < 0 or pad_end < 0:
            raise make_invalid_argument_error("padding", pooling.padding, "must not be negative")
        ceil = pooling.rounding == Rounding.CEIL
        padded_size = input_size + pad_begin + pad_end
        output_size = count_windows(padded_size, span, stride, ceil=ceil)
        if ceil:
            output_size = drop_out_of_bounds_window(output_size, stride, input_size, pad_begin)
        if output_size < 1:
            reason = f"spans {span} elements, but the padded input has only {padded_size}"
            raise make_invalid_argument_error("window", pooling.window, reason)
    padded_extent = input_size + abs(pad_begin) + abs(pad_end)
    if (output_size + 1) * stride + span + dilation + padded_extent > MAX_SIZE:
        raise make_invalid_argument_error(
            "window", pooling.window, "has indices above 2**62 with this stride and padding"
        )
    return Axis(input_size, output_size, window, stride, dilation, pad_begin, pad_end)


def _make_adaptive_axis(input_size: int, output_size: int | None) -> Axis:
    output_size = input_size if output_size is None else output_size
    if output_size == 0 or input_size % output_size == 0:  # Equivalent to sliding windows.
        window = input_size // max(output_size, 1)
        return Axis(input_size, output_size, window, stride=window)
    if input_size * (output_size + 1) > MAX_SIZE:
        raise make_invalid_argument_error("output_size", output_size, "is too large")
    # A window has two partial elements only if the remainder does not divide `output_size`.
    max_window = input_size // output_size + (2 if output_size % (input_size % output_size) else 1)
    return Axis(input_size, output_size, min(input_size, max_window), stride=0)
