"""Export to `keras.layers`."""

from collections.abc import Iterator

from poolserve_client import Layer

from ..candidates import Axes
from ..semantics import ResolvedPooling
from . import common
from .common import Candidate, Names, Params, ReductionFamily


def generate_sliding_candidates(
    source: ResolvedPooling, family: ReductionFamily, axes: Axes
) -> Iterator[Candidate]:
    required_params = _make_layout_params(source) | {
        "pool_size": common.collapse_uniform(axis.window for axis in axes),
        "strides": common.collapse_uniform(axis.stride for axis in axes),
    }
    for padding in common.order_named_paddings(axes):
        yield Candidate(_get_op(source, family), required_params | {"padding": padding.lower()}, {})


def generate_global_candidates(
    source: ResolvedPooling, family: ReductionFamily
) -> Iterator[Candidate]:
    op, params = _get_op(source, family), _make_layout_params(source)
    if set(source.output_sizes) == {1}:
        yield Candidate(f"Global{op}", params, {"keepdims": source.keeps_spatial_axes})
    elif source.descriptor.window is None:
        output_size = common.collapse_uniform(source.output_sizes)
        yield Candidate(f"Adaptive{op}", params | {"output_size": output_size}, {})


def _get_op(source: ResolvedPooling, family: ReductionFamily) -> str:
    return f"{'Max' if family is ReductionFamily.MAX else 'Average'}Pooling{len(source.axes)}D"


def _make_layout_params(source: ResolvedPooling) -> Params:
    return {} if source.channels_last else {"data_format": "channels_first"}


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    params = common.get_ordered_params(layer)
    if dtype in ("float16", "bfloat16", "float64"):  # A layer casts its input to its own dtype.
        params["dtype"] = dtype
    code = f"keras.layers.{layer.op}({common.format_keyword_arguments(params).removeprefix(', ')})"
    return f"{code}\n# Requires Keras 3.13 or later." if layer.op.startswith("Adaptive") else code
