"""Arm NN's `Pooling2d`, as its reference backend computes it."""

from ..core import validation
from ..core.descriptor import Descriptor, Layout
from ..core.dtypes import FLOAT32_LOWEST
from ..core.errors import make_invalid_argument_error
from ..core.geometry import Axis
from .common import (
    Fields,
    InputSpec,
    make_axis,
    make_window_fields,
    parse_int_params,
    parse_quantization,
)
from .spec import OpSpec

POOL_TYPES = {"Max": "max", "Average": "average", "L2": "l2"}


def convert_pooling2d(
    x: InputSpec,
    *,
    pool_type: object = "Max",
    pool_width: object = 0,
    pool_height: object = 0,
    stride_x: object = 0,
    stride_y: object = 0,
    pad_left: object = 0,
    pad_right: object = 0,
    pad_top: object = 0,
    pad_bottom: object = 0,
    output_shape_rounding: object = "Floor",
    padding_method: object = "Exclude",
    data_layout: object = "NCHW",
    input_scale: object = None,
    input_zero_point: object = None,
    output_scale: object = None,
    output_zero_point: object = None,
) -> Descriptor:
    """Return the descriptor of a `Pooling2dDescriptor` for the input `x`."""
    x.check_dtype(("float16", "float32", "int8", "uint8", "int16"))
    layout = validation.parse_choice("data_layout", data_layout, ("NCHW", "NHWC"))
    rounding = validation.parse_choice(
        "output_shape_rounding", output_shape_rounding, ("Floor", "Ceiling")
    )
    method = validation.parse_choice("padding_method", padding_method, ("Exclude", "IgnoreValue"))
    strides = parse_int_params(0, stride_y=stride_y, stride_x=stride_x)
    if strides.count(0) == 1:
        field = "stride_x" if strides[0] else "stride_y"
        raise make_invalid_argument_error(
            field, 0, "may be 0 only if both strides are 0, which selects global pooling"
        )
    axis_params = zip(
        x.get_spatial_sizes(layout),
        parse_int_params(0, pool_height=pool_height, pool_width=pool_width),
        strides,
        parse_int_params(0, pad_top=pad_top, pad_left=pad_left),
        parse_int_params(0, pad_bottom=pad_bottom, pad_right=pad_right),
        strict=True,
    )
    axes = [
        _make_checked_axis(field, *params, ceil=rounding == "Ceiling")
        for field, params in zip(("pool_height", "pool_width"), axis_params, strict=True)
    ]

    reduction = validation.lookup_choice("pool_type", pool_type, POOL_TYPES)
    # IgnoreValue ignores the values of the padding, but counts them in the divisor.
    reduction_fields: Fields = {"count_padding": method == "IgnoreValue"}
    if reduction == "max":
        reduction_fields = {"nan": "ignore", "initial": None if x.is_integer else FLOAT32_LOWEST}
    quantization = parse_quantization(
        x,
        input_scale=input_scale,
        input_zero_point=input_zero_point,
        output_scale=output_scale,
        output_zero_point=output_zero_point,
    )
    return Descriptor(
        reduction=reduction,
        layout=layout,
        empty=0,
        quantization=quantization,
        **reduction_fields,
        **make_window_fields(axes, "pool_width"),
    )


def _make_checked_axis(
    field: str, size: int, window: int, stride: int, pad_begin: int, pad_end: int, *, ceil: bool
) -> Axis:
    if stride == 0:  # Global pooling: one window at the origin, or the whole axis if window is 0.
        return Axis(size, 1, window, 1, 1, pad_begin, pad_end) if window else Axis(size, 1, size)
    if window > size + pad_begin + pad_end:
        reason = f"exceeds the padded input of {size + pad_begin + pad_end}"
        raise make_invalid_argument_error(field, window, reason)
    return make_axis(size, window, stride, pad_begin, pad_end, ceil=ceil, drop_out_of_bounds=True)


OPS = {"Pooling2d": OpSpec(convert_pooling2d, Layout.NCHW, layout_param="data_layout")}
