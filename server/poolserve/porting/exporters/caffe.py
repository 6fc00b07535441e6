"""Export to Caffe's `pooling_param`."""

from collections.abc import Iterator

from poolserve_client import Layer

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import common
from .common import Candidate, Names, Params, ReductionFamily


def generate_sliding_candidates(
    source: ResolvedPooling, family: ReductionFamily, axes: Axes
) -> Iterator[Candidate]:
    height, width = common.get_plane_axes(axes)
    params = _make_method_params(family)
    params |= _make_height_width_params("kernel_size", "kernel", height.window, width.window)
    params |= _make_height_width_params("stride", "stride", height.stride, width.stride)
    if height.pad_begin or width.pad_begin:
        params |= _make_height_width_params("pad", "pad", height.pad_begin, width.pad_begin)
    for rounding in ("CEIL", "FLOOR"):  # Release 1.0 has no `round_mode`, so FLOOR is last.
        yield Candidate("Pooling", params, {"round_mode": rounding})


def generate_global_candidates(
    source: ResolvedPooling, family: ReductionFamily
) -> Iterator[Candidate]:
    if set(source.output_sizes) == {1}:
        yield Candidate("Pooling", _make_method_params(family) | {"global_pooling": True}, {})


def _make_method_params(family: ReductionFamily) -> Params:
    return {"pool": "MAX" if family is ReductionFamily.MAX else "AVE"}


def _make_height_width_params(shared_name: str, prefix: str, height: int, width: int) -> Params:
    if height == width:
        return {shared_name: height}
    return {f"{prefix}_h": height, f"{prefix}_w": width}


def _format_value(value: object) -> str:
    return value.upper() if isinstance(value, str) else common.format_cpp_literal(value)


def format_layer(
    layer_type: str, names: Names, fields: list[str], inputs: list[str] | None = None
) -> str:
    """Return a `layer` message with the lines in `fields`. `inputs` overrides `names.input`."""
    bottoms = [f'bottom: "{name}"' for name in ([names.input] if inputs is None else inputs)]
    header = [f'name: "{names.op}"', f'type: "{layer_type}"', *bottoms, f'top: "{names.output}"']
    return "\n".join(["layer {", *(f"  {line}" for line in header + fields), "}"])


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    params = common.get_ordered_params(layer)
    fields = [f"  {name}: {_format_value(value)}" for name, value in params.items()]
    code = format_layer("Pooling", names, ["pooling_param {", *fields, "}"])
    comment = "# Requires BVLC Caffe master of August 2018 or later: 1.0 has no round_mode."
    return f"{code}\n{comment}" if "round_mode" in params else code
