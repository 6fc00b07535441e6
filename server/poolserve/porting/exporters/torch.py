"""Export to `torch.nn.functional`."""

import math
from collections.abc import Iterator

from poolserve_client import Layer
from poolserve_client.core import validation

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import common
from .common import Candidate, Names, Params, ReductionFamily


def generate_sliding_candidates(
    source: ResolvedPooling, family: ReductionFamily, axes: Axes
) -> Iterator[Candidate]:
    rank = len(axes)
    required_params: Params = {
        "kernel_size": common.collapse_uniform(axis.window for axis in axes),
        "stride": common.collapse_uniform(axis.stride for axis in axes),
    }
    padded_params = required_params | {
        "padding": common.collapse_uniform(axis.pad_begin for axis in axes) or None
    }
    for ceil in (False, True):
        optional_params: Params = {"ceil_mode": ceil}
        if family is ReductionFamily.MAX:
            dilation = common.collapse_uniform(axis.dilation for axis in axes)
            max_params = {
                "dilation": None if dilation == 1 else dilation,
                # PyTorch's only 1-D kernel for integers is the one that also returns indices.
                "return_indices": (rank == 1 and source.is_integer) or None,
            }
            yield Candidate(f"max_pool{rank}d", padded_params | max_params, optional_params)
        elif family is ReductionFamily.NORM:
            exponent = common.round_if_integral(source.power)
            yield Candidate(
                f"lp_pool{rank}d", required_params | {"norm_type": exponent}, optional_params
            )
        else:
            for divisor_params in (
                {"count_include_pad": True},
                {"count_include_pad": False},
                {"divisor_override": common.compute_fixed_divisor(source)},
            ):
                yield Candidate(f"avg_pool{rank}d", padded_params, optional_params | divisor_params)


def generate_global_candidates(
    source: ResolvedPooling, family: ReductionFamily
) -> Iterator[Candidate]:
    if family is not ReductionFamily.NORM:
        op = f"adaptive_{'max' if family is ReductionFamily.MAX else 'avg'}_pool{len(source.axes)}d"
        yield Candidate(op, {"output_size": common.get_adaptive_size(source)}, {})


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    inputs = f"{names.input}, indices" if layer.is_unpooling else names.input
    params = common.get_ordered_params(layer)
    code = f"torch.nn.functional.{layer.op}({inputs}{common.format_keyword_arguments(params)})"
    if math.isinf(validation.parse_number("norm_type", params.get("norm_type", 1))):
        return f"{code}\n# Requires PyTorch 2.13 or later."
    return f"{code}\n# Requires PyTorch 2.3 or later." if layer.op == "lp_pool3d" else code
