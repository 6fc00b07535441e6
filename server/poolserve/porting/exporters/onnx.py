"""Export to ONNX's pooling operators, for systems `onnx` and `onnxruntime`."""

import json
import math
from collections.abc import Iterable, Iterator

from poolserve_client import Layer

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import common
from .common import Candidate, Names, Params, ReductionFamily
from .onnx_versions import format_version_comment

OPS = {
    ReductionFamily.MAX: "MaxPool",
    ReductionFamily.AVERAGE: "AveragePool",
    ReductionFamily.NORM: "LpPool",
}


def generate_sliding_candidates(
    source: ResolvedPooling, family: ReductionFamily, axes: Axes
) -> Iterator[Candidate]:
    required_params = _make_exponent_params(source, family) | {
        "kernel_shape": [axis.window for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": _omit_default(1, (axis.dilation for axis in axes)),
    }
    for padding, ceil_mode in _generate_paddings(axes):
        yield Candidate(OPS[family], required_params | padding, {"ceil_mode": ceil_mode})
        if family is ReductionFamily.AVERAGE:
            optional_params = {"ceil_mode": ceil_mode, "count_include_pad": 1}
            yield Candidate(OPS[family], required_params | padding, optional_params)


def _generate_paddings(axes: Axes) -> Iterator[tuple[Params, int]]:
    """Yield the padding attributes of each candidate, with its `ceil_mode`."""
    begins, ends = [axis.pad_begin for axis in axes], [axis.pad_end for axis in axes]
    for ceil_mode in (0, 1):
        yield {"pads": _omit_default(0, begins + ends)}, ceil_mode
    # ONNX Runtime needs pads < kernel_shape, and ceil_mode can replace the excess.
    clipped_ends = [min(axis.pad_end, axis.window - 1) for axis in axes]
    if clipped_ends != ends:
        yield {"pads": _omit_default(0, begins + clipped_ends)}, 1
    for auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        if common.has_same_padding(axes, lower=auto_pad == "SAME_LOWER"):
            yield {"auto_pad": auto_pad}, 0


def generate_global_candidates(
    source: ResolvedPooling, family: ReductionFamily
) -> Iterator[Candidate]:
    if set(source.output_sizes) == {1} and source.is_batched:
        yield Candidate(f"Global{OPS[family]}", _make_exponent_params(source, family), {})


def _make_exponent_params(source: ResolvedPooling, family: ReductionFamily) -> Params:
    if family is not ReductionFamily.NORM:
        return {}
    return {"p": max(1, round(source.power)) if math.isfinite(source.power) else 2}


def _omit_default(default: int, values: Iterable[int]) -> list[int] | None:
    axis_values = list(values)
    return None if set(axis_values) == {default} else axis_values


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    params = common.get_ordered_params(layer)
    inputs = [names.input, "indices"] if layer.is_unpooling else [names.input]
    if params.pop("output_shape", None) is not None:
        inputs.append("output_shape")
    attributes = common.format_keyword_arguments(params)
    comment = format_version_comment(layer.op, dict(layer.params), dtype)
    operands = f"{json.dumps(inputs)}, {json.dumps([names.output])}"
    return f'onnx.helper.make_node("{layer.op}", {operands}{attributes})\n{comment}'
