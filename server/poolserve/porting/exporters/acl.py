"""Export to Arm Compute Library's `PoolingLayerInfo`."""

from collections.abc import Iterator

from poolserve_client import Layer
from poolserve_client.core import validation

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import common
from .common import Candidate, Names, Params, ReductionFamily

POOL_TYPES = {
    ReductionFamily.MAX: "MAX",
    ReductionFamily.AVERAGE: "AVG",
    ReductionFamily.NORM: "L2",
}
_PAD_STRIDE_PARAMS = ("stride_x", "stride_y", "pad_left", "pad_right", "pad_top", "pad_bottom")
_ENUM_TYPES = {"pool_type": "PoolingType", "data_layout": "DataLayout"}


def generate_sliding_candidates(
    source: ResolvedPooling, family: ReductionFamily, axes: Axes
) -> Iterator[Candidate]:
    height_axis, width_axis = common.get_plane_axes(axes)
    required_params = _make_base_params(source, family)
    required_params |= common.make_arm_window_params(height_axis, width_axis)
    required_params["pool_size"] = width_axis.window, height_axis.window
    for rounding in ("FLOOR", "CEIL"):
        for exclude_padding in (False,) if family is ReductionFamily.MAX else (False, True):
            optional_params = {"round": rounding, "exclude_padding": exclude_padding}
            yield Candidate(
                "PoolingLayer",
                required_params,
                optional_params | _make_precision_params(source, family),
            )


def generate_global_candidates(
    source: ResolvedPooling, family: ReductionFamily
) -> Iterator[Candidate]:
    if set(source.output_sizes) == {1}:
        required_params = _make_base_params(source, family) | {"is_global_pooling": True}
        yield Candidate("PoolingLayer", required_params, _make_precision_params(source, family))


def _make_base_params(source: ResolvedPooling, family: ReductionFamily) -> Params:
    params = {"pool_type": POOL_TYPES[family], "data_layout": common.get_layout_name(source)}
    return params | common.make_arm_quantization_params(source)


def _make_precision_params(source: ResolvedPooling, family: ReductionFamily) -> Params:
    if family is ReductionFamily.MAX:
        return {"use_inf_as_limit": source.descriptor.initial is None or source.dtype != "float32"}
    is_mixed_precision = source.dtype == "float16" and source.descriptor.accumulator == "accurate"
    return {"fp_mixed_precision": is_mixed_precision}


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    params, defaults = common.get_ordered_params(layer), layer.spec.defaults
    comments = common.pop_quantization_comments(params)
    if params.keys() & {"use_inf_as_limit", "use_kernel_indices"}:
        comments.append("// Requires Compute Library 23.05 or later.")
    pad_stride_arguments = ", ".join(
        str(params.pop(name, defaults[name])) for name in _PAD_STRIDE_PARAMS
    )
    rounding = f"DimensionRoundingType::{params.pop('round', defaults['round']).upper()}"
    params["pad_stride_info"] = f"PadStrideInfo({pad_stride_arguments}, {rounding})"
    if params.get("pool_size") is not None:
        params["pool_size"] = f"Size2D{validation.parse_ints('pool_size', params['pool_size'], 2)}"
    for name in _ENUM_TYPES.keys() & params.keys():
        params[name] = f"{_ENUM_TYPES[name]}::{params[name].upper()}"
    lines = [f"info.{name} = {common.format_cpp_literal(value)};" for name, value in params.items()]
    return "\n".join(["PoolingLayerInfo info;", *lines, *comments])
