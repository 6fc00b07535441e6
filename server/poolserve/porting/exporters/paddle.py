"""Export to `paddle.nn.functional`."""

from collections.abc import Iterator

from poolserve_client import Layer
from poolserve_client.dialects.paddle import DATA_FORMATS, OPS

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import common
from .common import Candidate, Names, Params, ReductionFamily


def generate_sliding_candidates(
    source: ResolvedPooling, family: ReductionFamily, axes: Axes
) -> Iterator[Candidate]:
    pads = [pad for axis in axes for pad in (axis.pad_begin, axis.pad_end)]
    window_params = {
        "kernel_size": common.collapse_uniform(axis.window for axis in axes),
        "stride": common.collapse_uniform(axis.stride for axis in axes),
    }
    padding = common.collapse_uniform(pads[::2] if pads[::2] == pads[1::2] else pads) or None
    yield from _generate_variants(source, family, window_params | {"padding": padding})
    if common.has_same_padding(axes):
        yield from _generate_variants(source, family, window_params | {"padding": "SAME"})


def _generate_variants(
    source: ResolvedPooling, family: ReductionFamily, required_params: Params
) -> Iterator[Candidate]:
    for ceil in (False, True):
        optional_params: Params = {"ceil_mode": ceil}
        if family is ReductionFamily.MAX:
            yield _make_candidate(source, "max_pool", required_params, optional_params)
        elif family is ReductionFamily.NORM and len(source.axes) < 3:
            norm_params = required_params | {"norm_type": common.round_if_integral(source.power)}
            yield _make_candidate(source, "lp_pool", norm_params, optional_params)
        else:
            for divisor in (None, common.compute_fixed_divisor(source)):
                for exclusive in (True, False):
                    optional_params |= {"exclusive": exclusive, "divisor_override": divisor}
                    yield _make_candidate(source, "avg_pool", required_params, optional_params)


def generate_global_candidates(
    source: ResolvedPooling, family: ReductionFamily
) -> Iterator[Candidate]:
    size_params = {"output_size": common.get_adaptive_size(source)}
    if family is ReductionFamily.AVERAGE:
        yield _make_candidate(source, "adaptive_avg_pool", size_params, {})
    elif family is ReductionFamily.MAX:
        yield _make_candidate(source, "adaptive_max_pool", size_params, {})


def _make_candidate(
    source: ResolvedPooling, name: str, required_params: Params, optional_params: Params
) -> Candidate:
    """Return the op `name` for the rank and layout of `source`, with the parameters that it has."""
    rank = len(source.axes)
    op = f"{name}{rank}d"
    if source.channels_last and OPS[op].layout_param:
        required_params = required_params | {"data_format": DATA_FORMATS[rank][1]}
    names = optional_params.keys() & OPS[op].defaults.keys()
    return Candidate(op, required_params, {name: optional_params[name] for name in names})


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    arguments = common.format_keyword_arguments(common.get_ordered_params(layer))
    code = f"paddle.nn.functional.{layer.op}({names.input}{arguments})"
    return f"{code}\n# Requires Paddle 3.0 or later." if "lp_pool" in layer.op else code
