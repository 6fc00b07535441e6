"""Export to `tf.nn`. Layers are channels last, the only layout of its default CPU kernels."""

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
    name = "max" if family is ReductionFamily.MAX else "avg"
    window = [axis.window for axis in axes]
    if any(axis.dilation > 1 for axis in axes):
        dilations = [axis.dilation for axis in axes]
        params = {"window_shape": window, "pooling_type": name.upper(), "dilations": dilations}
        yield Candidate("pool", params, {})
    window_params: Params = {"ksize": window, "strides": [axis.stride for axis in axes]}
    paddings: list[object] = [*common.order_named_paddings(axes)]
    if family is ReductionFamily.MAX and len(axes) < 3:
        paddings.append([(0, 0), *((axis.pad_begin, axis.pad_end) for axis in axes), (0, 0)])
    for padding in paddings:
        yield Candidate(f"{name}_pool{len(axes)}d", window_params | {"padding": padding}, {})


def format_source(layer: Layer, dtype: str, names: Names) -> str:
    arguments = common.format_keyword_arguments(common.get_ordered_params(layer))
    return f"tf.nn.{layer.op}({names.input}{arguments})"
