"""Arm Compute Library's `PoolingLayer`, as its validation reference computes it."""

import math

from ..core import validation
from ..core.descriptor import Descriptor, Layout
from ..core.dtypes import get_lowest_finite
from ..core.errors import make_invalid_argument_error
from .common import (
    Fields,
    InputSpec,
    make_axis,
    make_window_fields,
    parse_int_params,
    parse_quantization,
)
from .spec import OpSpec

POOL_TYPES = {"MAX": "max", "AVG": "average", "L2": "l2"}
LAYOUTS = {"NCHW": "NCHW", "NHWC": "NHWC", "UNKNOWN": "NCHW"}  # ACL tensors default to NCHW.


def convert_pooling_layer(
    x: InputSpec,
    *,
    pool_type: object = "MAX",
    pool_size: object = None,
    stride_x: object = 1,
    stride_y: object = 1,
    pad_left: object = 0,
    pad_right: object = 0,
    pad_top: object = 0,
    pad_bottom: object = 0,
    round: object = "FLOOR",
    data_layout: object = "UNKNOWN",
    exclude_padding: object = False,
    is_global_pooling: object = False,
    fp_mixed_precision: object = False,
    use_inf_as_limit: object = True,
    use_kernel_indices: object = False,
    input_scale: object = None,
    input_zero_point: object = None,
    output_scale: object = None,
    output_zero_point: object = None,
) -> Descriptor:
    """Return the descriptor of a `PoolingLayerInfo` for the input `x`."""
    x.check_dtype(("float16", "float32", "int8", "uint8"))
    layout = validation.lookup_choice("data_layout", data_layout, LAYOUTS)
    kernel_sizes = sizes = x.get_spatial_sizes(layout)
    if not validation.parse_bool("is_global_pooling", is_global_pooling):
        if pool_size is None:
            raise make_invalid_argument_error(
                "pool_size", None, "is required unless is_global_pooling is set"
            )
        width, height = validation.parse_ints("pool_size", pool_size, 2, 1)
        kernel_sizes = height, width
    ceil = validation.parse_choice("round", round, ("FLOOR", "CEIL")) == "CEIL"
    axis_params = zip(
        sizes,
        kernel_sizes,
        parse_int_params(1, stride_y=stride_y, stride_x=stride_x),
        parse_int_params(0, pad_top=pad_top, pad_left=pad_left),
        parse_int_params(0, pad_bottom=pad_bottom, pad_right=pad_right),
        strict=True,
    )
    axes = [make_axis(*params, ceil=ceil) for params in axis_params]

    reduction = validation.lookup_choice("pool_type", pool_type, POOL_TYPES)
    is_mixed_precision = validation.parse_bool("fp_mixed_precision", fp_mixed_precision)
    accumulator = "float16" if x.dtype == "float16" and not is_mixed_precision else "float32"
    is_initial_infinite = validation.parse_bool("use_inf_as_limit", use_inf_as_limit)
    has_window_indices = validation.parse_bool("use_kernel_indices", use_kernel_indices)
    reduction_fields: Fields = {
        "count_padding": not validation.parse_bool("exclude_padding", exclude_padding),
        "accumulator": "float16_sum" if accumulator == "float16" else "accurate",
    }
    if reduction == "max":
        initial = -math.inf if is_initial_infinite else get_lowest_finite(accumulator)
        reduction_fields = {
            "nan": "ignore",
            "initial": None if x.is_integer else initial,
            "index_space": "window" if has_window_indices else "sample",
            "missing_index": 0,
        }
    quantization = parse_quantization(
        x,
        input_scale=input_scale,
        input_zero_point=input_zero_point,
        output_scale=output_scale,
        output_zero_point=output_zero_point,
    )
    window_fields = make_window_fields(axes, "pool_size")
    return Descriptor(
        reduction=reduction,
        layout=layout,
        quantization=quantization,
        **reduction_fields,
        **window_fields,
    )


OPS = {"PoolingLayer": OpSpec(convert_pooling_layer, Layout.NCHW, layout_param="data_layout")}
