"""Export to TOSA 1.0's AVG_POOL2D and MAX_POOL2D."""

from collections.abc import Iterator

from poolserve_client import Layer

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import common
from .common import Candidate, Names, Params, ReductionFamily

generate_global_candidates = common.generate_no_candidates


def generate_sliding_candidates(
    source: ResolvedPooling, family: ReductionFamily, axes: Axes
) -> Iterator[Candidate]:
    candidate = make_base_candidate(source, family, axes)
    optional_params: Params = {}
    if family is ReductionFamily.MAX and not source.is_integer:
        optional_params["nan_mode"] = source.descriptor.nan.upper()
    elif source.descriptor.accumulator != "accurate":
        optional_params["acc_type"] = "FP16"
    yield candidate._replace(optional_params=optional_params)


def make_base_candidate(source: ResolvedPooling, family: ReductionFamily, axes: Axes) -> Candidate:
    """Return the candidate for `axes` with only the attributes that every TOSA version has."""
    height, width = common.get_plane_axes(axes)
    required_params: Params = {
        "kernel": (height.window, width.window),
        "stride": (height.stride, width.stride),
        "pad": (height.pad_begin, height.pad_end, width.pad_begin, width.pad_end),
    }
    if family is ReductionFamily.MAX:
        return Candidate("MAX_POOL2D", required_params, {})
    if source.dtype == "int8":
        _, input_zp, output_zp = source.quantization
        required_params |= {"input_zp": input_zp or None, "output_zp": output_zp or None}
    return Candidate("AVG_POOL2D", required_params, {})


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    return f"{format_call(layer, names)}\n# Requires TOSA 1.0 or later."


def format_call(layer: Layer, names: Names) -> str:
    """Return the operator and the arguments of `layer`, with the names in the specification."""
    input_name = "input" if names == Names() else names.input
    arguments = common.format_keyword_arguments(common.get_ordered_params(layer))
    return f"{layer.op}({input_name}{arguments})"
