"""Types, parameter parsing and output sizing that the dialects share."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ..core import validation
from ..core.descriptor import Descriptor, Layout, Quantization
from ..core.dtypes import INTEGER_DTYPES, Shape
from ..core.errors import make_invalid_argument_error
from ..core.geometry import (
    Axis,
    ceil_div,
    compute_span,
    count_windows,
    drop_out_of_bounds_window,
    split_shape,
)

Fields = dict[str, Any]  # Keyword arguments of Descriptor.


class InputSpec(NamedTuple):
    """The input tensor for which a converter resolves an op."""

    shape: Shape
    dtype: str
    needs_indices: bool = False  # Whether the operation uses the indices of the maxima.

    @property
    def is_integer(self) -> bool:
        return self.dtype in INTEGER_DTYPES

    def get_spatial_sizes(self, layout: Layout | str) -> Shape:
        """Return the spatial sizes in `layout`. Raise InvalidArgumentError on a rank mismatch."""
        return split_shape(self.shape, layout)[2]

    def check_dtype(self, dtypes: Collection[str]) -> None:
        """Raise InvalidArgumentError unless `dtype` is one of `dtypes`."""
        if self.dtype not in dtypes:
            reason = f"this op supports only {', '.join(dtypes)}"
            raise make_invalid_argument_error("dtype", self.dtype, reason)


class Unpooling(NamedTuple):
    """A resolved unpooling op: the pooling that it inverts, and that pooling's input shape."""

    pooling: Descriptor
    shape: Shape


def make_axis(
    input_size: int,
    window: int,
    stride: int,
    pad_begin: int,
    pad_end: int,
    dilation: int = 1,
    *,
    ceil: bool,
    drop_out_of_bounds: bool = False,
    truncate: bool = False,
) -> Axis:
    """Return an `Axis` with its output size, which is below 1 if no window fits.

    The positional parameters are the fields of `Axis`. The others select a system's size rule.

    Args:
        ceil: Count a partial last window.
        drop_out_of_bounds: Drop the last window if it starts past the input.
        truncate: Divide toward zero, as C++ does. A window that exceeds the padded input by less
            than the stride then has one output.
    """
    padded_size, span = input_size + pad_begin + pad_end, compute_span(window, dilation)
    output_size = count_windows(padded_size, span, stride, ceil=ceil)
    if truncate and output_size < 1:  # The dividend is negative, so truncation rounds it up.
        output_size = count_windows(padded_size + stride - 1, span, stride, ceil=ceil)
    if drop_out_of_bounds:
        output_size = drop_out_of_bounds_window(output_size, stride, input_size, pad_begin)
    return Axis(input_size, output_size, window, stride, dilation, pad_begin, pad_end)


def compute_unclamped_same_padding(
    input_size: int, window: int, stride: int, *, lower: bool = False
) -> tuple[int, int]:
    """Like `compute_same_padding`, but negative where the windows end before the input does."""
    total = (ceil_div(input_size, stride) - 1) * stride + window - input_size
    dividend = total + lower
    pad_begin = dividend // 2 if dividend >= 0 else ceil_div(dividend, 2)  # C++ truncates.
    return pad_begin, total - pad_begin


def make_window_fields(axes: Sequence[Axis], field: str, *, min_output_size: int = 1) -> Fields:
    """Return the descriptor fields that specify `axes`, with an explicit `output_size`.

    Raises:
        InvalidArgumentError: For `field`, if an output size is below `min_output_size`.
    """
    if any(axis.output_size < min_output_size for axis in axes):
        padded_sizes = tuple(axis.input_size + axis.pad_begin + axis.pad_end for axis in axes)
        window = tuple(axis.window for axis in axes)
        reason = f"does not fit the padded input of {padded_sizes}"
        raise make_invalid_argument_error(field, window, reason)
    # A descriptor has no window of size 0. One that lies entirely in the padding is equivalent.
    axes = [
        axis if axis.window else axis._replace(window=1, pad_begin=axis.output_size * axis.stride)
        for axis in axes
    ]
    return {
        "window": tuple(axis.window for axis in axes),
        "stride": tuple(axis.stride for axis in axes),
        "dilation": tuple(axis.dilation for axis in axes),
        "padding": tuple((axis.pad_begin, axis.pad_end) for axis in axes),
        "output_size": tuple(axis.output_size for axis in axes),
    }


def parse_int_params(minimum: int, **params: object) -> list[int]:
    """Return the values of `params` as integers, in order.

    Raises:
        InvalidArgumentError: For the first parameter that is not an integer of at least `minimum`.
    """
    return [validation.parse_int(name, value, minimum) for name, value in params.items()]


def parse_adaptive_size(output_size: object, rank: int) -> tuple[int | None, ...]:
    """Return `output_size` as `rank` entries, where None selects the input size.

    Raises:
        InvalidArgumentError: If the length differs from `rank` or an entry is not a size.
    """
    sizes = output_size if isinstance(output_size, tuple) else (output_size,) * rank
    if len(sizes) != rank:
        raise make_invalid_argument_error("output_size", output_size, f"must have {rank} entries")
    return tuple(
        None if size is None else validation.parse_int("output_size", size, 0) for size in sizes
    )


def parse_padding_pairs(
    padding: tuple[object, ...], layout: str, minimum: int = -validation.MAX_SIZE
) -> list[tuple[int, ...]]:
    """Return the spatial entries of `padding`, which has a (begin, end) pair per axis of `layout`.

    Raises:
        InvalidArgumentError: If an entry is not a pair, or pads the batch or the channel axis.
    """
    if len(padding) != len(layout) or not all(isinstance(pair, tuple) for pair in padding):
        reason = f"must have one (begin, end) pair per axis of {layout}"
        raise make_invalid_argument_error("padding", padding, reason)
    pairs = {
        name: validation.parse_ints("padding", pair, 2, minimum)
        for name, pair in zip(layout, padding, strict=True)
    }
    if any(pairs.pop("N") + pairs.pop("C")):
        raise make_invalid_argument_error(
            "padding", padding, "must be zero on the batch and channel axes"
        )
    return list(pairs.values())


def parse_quantization(x: InputSpec, **params: Any) -> Quantization | None:
    """Return the scales and zero points in `params` for an integer `x`, or None for a float `x`.

    Raises:
        InvalidArgumentError: If a parameter is invalid, or is set for a float `x`.
    """
    fields = {name: value for name, value in params.items() if value is not None}
    if x.is_integer:
        fields.setdefault("input_scale", 1.0)
        return Quantization(**fields)
    for name, value in fields.items():
        reason = f"applies only to quantized tensors, not to {x.dtype}"
        raise make_invalid_argument_error(name, value, reason)
    return None
