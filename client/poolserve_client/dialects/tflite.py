"""TensorFlow Lite's pooling operators, as LiteRT's reference kernels compute them."""

import functools
import math

import numpy as np

from ..core import validation
from ..core.descriptor import Descriptor, Layout
from ..core.dtypes import FLOAT32_LOWEST, INTEGER_RANGES
from ..core.errors import make_invalid_argument_error
from ..core.geometry import Axis, compute_same_padding
from .common import (
    Fields,
    InputSpec,
    make_axis,
    make_window_fields,
    parse_int_params,
)
from .spec import OpSpec

UNBOUNDED = (-math.inf, math.inf)
PADDINGS = ("SAME", "VALID")
ACTIVATIONS = {
    "NONE": UNBOUNDED,
    "RELU": (0, math.inf),
    "RELU_N1_TO_1": (-1, 1),
    "RELU6": (0, 6),
    "TANH": UNBOUNDED,  # TFLite accepts these two and applies neither.
    "SIGN_BIT": UNBOUNDED,
}


def convert_pool_2d(
    reduction: str,
    x: InputSpec,
    *,
    stride_w: object,
    stride_h: object,
    filter_width: object,
    filter_height: object,
    padding: object = "SAME",
    fused_activation_function: object = "NONE",
    scale: object = 1.0,
    zero_point: object = 0,
) -> Descriptor:
    """Return the descriptor of `Pool2DOptions` with `reduction` for the input `x`."""
    x.check_dtype(("float32",) if reduction == "l2" else ("float32", "int8", "uint8", "int16"))
    is_same = validation.parse_choice("padding", padding, PADDINGS) == "SAME"
    axis_params = zip(
        x.get_spatial_sizes(Layout.NHWC),
        parse_int_params(0, filter_height=filter_height, filter_width=filter_width),
        parse_int_params(1, stride_h=stride_h, stride_w=stride_w),
        strict=True,
    )
    axes = [_make_padded_axis(*params, is_same=is_same) for params in axis_params]
    window_fields = make_window_fields(axes, "filter_width", min_output_size=0)

    low, high = validation.lookup_choice(
        "fused_activation_function", fused_activation_function, ACTIVATIONS
    )
    reduction_fields: Fields = {}
    if x.is_integer:
        scale = validation.parse_scale("scale", scale)
        zero_point = validation.parse_int("zero_point", zero_point)
        clamp = [_quantize_bound(bound, scale, zero_point, x.dtype) for bound in (low, high)]
    else:  # The range is finite even without an activation.
        clamp = [max(low, FLOAT32_LOWEST), min(high, -FLOAT32_LOWEST)]
        if reduction == "max":
            reduction_fields = {"nan": "ignore", "initial": FLOAT32_LOWEST}
    return Descriptor(
        reduction=reduction, layout=Layout.NHWC, clamp=clamp, **reduction_fields, **window_fields
    )


def convert_mean(x: InputSpec, *, axis: object, keep_dims: object = False) -> Descriptor:
    """Return the descriptor of MEAN over the spatial axes of the channels-last input `x`."""
    x.check_dtype(("float32",))
    axis_count = len(x.get_spatial_sizes(Layout.CHANNELS_LAST)) + 2
    spatial_axes = range(1, axis_count - 1)
    reduced_axes = {
        index + axis_count * (index < 0) for index in validation.parse_ints("axis", axis)
    }
    if reduced_axes != set(spatial_axes):
        reason = f"must be the spatial axes, {list(spatial_axes)}"
        raise make_invalid_argument_error("axis", axis, reason)
    keeps_dims = validation.parse_bool("keep_dims", keep_dims)
    return Descriptor(reduction="average", layout=Layout.CHANNELS_LAST, keep_dims=keeps_dims)


def _make_padded_axis(size: int, window: int, stride: int, *, is_same: bool) -> Axis:
    padding = compute_same_padding(size, window, stride) if is_same else (0, 0)
    axis = make_axis(size, window, stride, *padding, ceil=False)
    return axis._replace(output_size=max(axis.output_size, 0) if window else 0)


def _quantize_bound(bound: float, scale: float, zero_point: int, dtype: str) -> float:
    """Quantize an activation's `bound`: divide in float32, and round half away from zero."""
    with np.errstate(over="ignore"):
        scaled_bound = float(np.float32(bound) / np.float32(scale))
    if math.isfinite(scaled_bound):
        scaled_bound = math.copysign(math.floor(abs(scaled_bound) + 0.5), scaled_bound)
    dtype_min, dtype_max = INTEGER_RANGES[dtype]
    return int(min(max(zero_point + scaled_bound, dtype_min), dtype_max))


_POOL_REDUCTIONS = {"MAX_POOL_2D": "max", "AVERAGE_POOL_2D": "average", "L2_POOL_2D": "l2"}
_ENUMS = {"padding": PADDINGS, "fused_activation_function": tuple(ACTIVATIONS)}
OPS = {
    op: OpSpec(functools.partial(convert_pool_2d, reduction), Layout.NHWC, enums=_ENUMS)
    for op, reduction in _POOL_REDUCTIONS.items()
} | {
    "MEAN": OpSpec(convert_mean, Layout.CHANNELS_LAST, ranks=(1, 2, 3), keep_dims_param="keep_dims")
}
