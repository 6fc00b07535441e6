"""Export to TensorFlow Lite's `Pool2DOptions`."""

import json
from collections.abc import Iterator

from poolserve_client import Layer

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import common
from .common import Candidate, Names, Params, ReductionFamily

OPS = {
    ReductionFamily.MAX: "MAX_POOL_2D",
    ReductionFamily.AVERAGE: "AVERAGE_POOL_2D",
    ReductionFamily.NORM: "L2_POOL_2D",
}
_TENSOR_PARAMS = ("scale", "zero_point", "axis")  # Stored in tensors, not in the options.
_OPERATOR_VERSIONS = {"int8": 2, "int16": 3}  # By dtype.


def generate_sliding_candidates(
    source: ResolvedPooling, family: ReductionFamily, axes: Axes
) -> Iterator[Candidate]:
    height_axis, width_axis = common.get_plane_axes(axes)
    required_params = {
        "filter_width": width_axis.window,
        "filter_height": height_axis.window,
        "stride_w": width_axis.stride,
        "stride_h": height_axis.stride,
    }
    is_clamped = source.descriptor.clamp is not None or source.has_zero_padding
    for activation in ("NONE", "RELU", "RELU6", "RELU_N1_TO_1") if is_clamped else ("NONE",):
        for padding in common.order_named_paddings(axes):
            optional_params = {"fused_activation_function": activation}
            yield Candidate(OPS[family], required_params | {"padding": padding}, optional_params)


def generate_global_candidates(
    source: ResolvedPooling, family: ReductionFamily
) -> Iterator[Candidate]:
    if family is ReductionFamily.AVERAGE and set(source.output_sizes) == {1}:
        params = {"axis": range(1, len(source.axes) + 1), "keep_dims": source.keeps_spatial_axes}
        yield Candidate("MEAN", params, {})


def format_operator(op: str, options_type: str, options: Params, constants: Params) -> str:
    """Return an operator's options in the JSON format of `flatc`, under a comment with its name.

    The comment also lists `constants`, the operator's inputs after the first.
    """
    title = f"{op}, with the constant inputs {json.dumps(constants)}" if constants else op
    operator = {"builtin_options_type": options_type, "builtin_options": options}
    return f"// {title}\n{json.dumps(operator, indent=2)}"


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    params = common.get_ordered_params(layer)
    options = {name: params[name] for name in params if name not in _TENSOR_PARAMS}
    if layer.op == "MEAN":
        return format_operator(layer.op, "ReducerOptions", options, {"axis": params["axis"]})
    code = format_operator(layer.op, "Pool2DOptions", options, {})
    version = _OPERATOR_VERSIONS.get(dtype)
    return f"{code}\n// Requires operator version {version} or later." if version else code
