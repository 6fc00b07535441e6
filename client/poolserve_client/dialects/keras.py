"""Keras 3's pooling layers, as its default backend, TensorFlow, computes them."""

import functools

from ..core import validation
from ..core.descriptor import Descriptor, Layout
from ..core.dtypes import FLOAT_DTYPES
from ..core.errors import InvalidArgumentError
from . import tensorflow
from .common import Fields, InputSpec
from .spec import OpSpec

_DATA_FORMATS = ("channels_last", "channels_first")
_BASE_LAYER_PARAMS = ("name", "trainable", "dtype", "autocast")


def convert_pooling(
    reduction: str,
    rank: int,
    x: InputSpec,
    *,
    pool_size: object,
    strides: object = None,
    padding: object = "valid",
    data_format: object = None,
) -> Descriptor:
    """Return the descriptor of a sliding pooling layer over `rank` spatial axes of `x`."""
    layout = _parse_layout(data_format, rank)
    kernel_sizes = validation.parse_ints("pool_size", pool_size, rank, 1)
    steps = kernel_sizes if strides is None else validation.parse_ints("strides", strides, rank, 1)
    named_padding = validation.parse_choice("padding", padding, ("valid", "same")).upper()
    axes = tensorflow.make_axes(x, layout, kernel_sizes, steps, named_padding)
    return tensorflow.make_descriptor(reduction, x, layout, axes, "pool_size")


def convert_global_pooling(
    reduction: str, rank: int, x: InputSpec, *, data_format: object = None, keepdims: object = False
) -> Descriptor:
    """Return the descriptor of a global pooling layer over `rank` spatial axes of `x`."""
    if reduction == "average":  # The mean of integers is a float.
        x.check_dtype(FLOAT_DTYPES)
    else:
        _reject_indices(x, "divides it evenly among tied maxima")
    layout = _parse_layout(data_format, rank)
    return Descriptor(
        reduction=reduction, layout=layout, keep_dims=validation.parse_bool("keepdims", keepdims)
    )


def convert_adaptive_pooling(
    reduction: str, rank: int, x: InputSpec, *, output_size: object, data_format: object = None
) -> Descriptor:
    """Return the descriptor of an adaptive pooling layer over `rank` spatial axes of `x`."""
    if reduction == "max" and rank > 1:
        _reject_indices(x, "selects among tied maxima one axis at a time")
    return Descriptor(
        **tensorflow.make_kernel_fields(reduction, x, rank),
        layout=_parse_layout(data_format, rank),
        output_size=validation.parse_ints("output_size", output_size, rank, 1),
    )


def _reject_indices(x: InputSpec, gradient_rule: str) -> None:
    if x.needs_indices:
        reason = f"has no indices, and its gradient is not supported: Keras {gradient_rule}"
        raise InvalidArgumentError(f"this op {reason}", "op")


def _parse_layout(data_format: object, rank: int) -> str:
    layouts = dict(zip(_DATA_FORMATS, tensorflow.DATA_FORMATS[rank], strict=True))
    name = _DATA_FORMATS[0] if data_format is None else data_format
    return validation.lookup_choice("data_format", name, layouts)


def _make_op_specs(reduction: str, short_name: str, rank: int) -> dict[str, OpSpec]:
    make_spec = functools.partial(
        OpSpec,
        layout=Layout(_parse_layout(None, rank)),
        layout_param="data_format",
        ranks=(rank,),
        ignored_params=_BASE_LAYER_PARAMS,
    )
    name, alias = f"{reduction.title()}Pooling{rank}D", f"{short_name}Pool{rank}D"
    defaults: Fields = {"pool_size": 2} if reduction == "max" else {}
    return {
        name: make_spec(
            functools.partial(convert_pooling, reduction, rank, **defaults), aliases=(alias,)
        ),
        f"Global{name}": make_spec(
            functools.partial(convert_global_pooling, reduction, rank),
            aliases=(f"Global{alias}",),
            keep_dims_param="keepdims",
        ),
        f"Adaptive{name}": make_spec(functools.partial(convert_adaptive_pooling, reduction, rank)),
    }


OPS = {
    op: spec
    for reduction, short_name in {"max": "Max", "average": "Avg"}.items()
    for rank in (1, 2, 3)
    for op, spec in _make_op_specs(reduction, short_name, rank).items()
}
