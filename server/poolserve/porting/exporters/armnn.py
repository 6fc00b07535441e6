"""Export to Arm NN's `Pooling2dDescriptor`."""

from collections.abc import Iterator

from poolserve_client import Layer

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import common
from .common import Candidate, Names, ReductionFamily

POOL_TYPES = {
    ReductionFamily.MAX: "Max",
    ReductionFamily.AVERAGE: "Average",
    ReductionFamily.NORM: "L2",
}
_ENUM_TYPES = {
    "pool_type": "PoolingAlgorithm",
    "output_shape_rounding": "OutputShapeRounding",
    "padding_method": "PaddingMethod",
    "data_layout": "DataLayout",
}

generate_global_candidates = common.generate_no_candidates


def generate_sliding_candidates(
    source: ResolvedPooling, family: ReductionFamily, axes: Axes
) -> Iterator[Candidate]:
    height_axis, width_axis = common.get_plane_axes(axes)
    required_params = {
        "pool_type": POOL_TYPES[family],
        "pool_width": width_axis.window,
        "pool_height": height_axis.window,
        "data_layout": common.get_layout_name(source),
        **common.make_arm_window_params(height_axis, width_axis),
        **common.make_arm_quantization_params(source),
    }
    for rounding in ("Floor", "Ceiling"):
        for method in ("Exclude",) if family is ReductionFamily.MAX else ("Exclude", "IgnoreValue"):
            optional_params = {"output_shape_rounding": rounding, "padding_method": method}
            yield Candidate("Pooling2d", required_params, optional_params)


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    params = common.get_ordered_params(layer)
    comments = common.pop_quantization_comments(params)
    lines = ["armnn::Pooling2dDescriptor descriptor;"]
    for name, value in params.items():
        scope = f"armnn::{_ENUM_TYPES[name]}::" if name in _ENUM_TYPES else ""
        lines.append(f"descriptor.m_{name.title().replace('_', '')} = {scope}{value};")
    return "\n".join(lines + comments)
