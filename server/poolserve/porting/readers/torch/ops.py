"""The effects of ATen ops."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolserve_client.dialects import SYSTEMS

from ..common import Node, SymbolicShape, has_pooling_name, read_reduction
from ..dataflow import Clamp, Effect, Merge, Tensor, Transpose
from ..steps import Gather, Pad, Scale, Slice

IDENTITY_OPS = {
    "_to_copy", "alias", "clone", "contiguous", "detach", "dropout", "feature_dropout",
    "lift_fresh_copy", "to",
}  # fmt: skip
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
# The adaptive pooling that each reduction equals when it covers exactly the spatial axes.
_REDUCTION_PREFIXES = {
    "mean": "adaptive_avg_pool",
    "amax": "adaptive_max_pool",
    "max": "adaptive_max_pool",
    "amin": None,
    "sum": None,
}


class Call(NamedTuple):
    """A node of an exported graph."""

    name: str
    op: str  # Without its namespace, its overload and the underscore of an in-place op.
    arguments: dict[str, Any]  # A constant `other` or `index` is an array.
    inputs: list[Tensor]
    module_class: str  # The qualified class of the innermost module.


def read_effect(call: Call) -> Effect:
    """Return the effect of `call` on its first input."""
    op, arguments, x = call.op, call.arguments, call.inputs[0]
    node = Node(call.name, op, x.shape, x.dtype, "torch")
    if has_pooling_name(op):
        return _read_pooling(node, call)
    if op in _REDUCTION_PREFIXES:
        return _read_reduction(node, arguments)
    if op in IDENTITY_OPS:
        return Transpose()
    if op in ("relu", "relu6"):
        return Clamp(0, 6 if op == "relu6" else math.inf)
    if op in ("hardtanh", "clamp"):
        return _read_clamp(op, arguments)
    if op in ("cat", "concat"):
        return Merge()
    return None if x.shape is None else _read_shape_dependent_effect(op, arguments, x.shape)


def fuse_lp_pool(node: Node, op: str, calls: Sequence[Call]) -> Node:
    """Return the pooling `node` among the `calls` of a decomposed `lp_pool`, as the whole `op`."""
    infinity = -math.inf if any(call.op == "neg" for call in calls) else math.inf
    params = {"norm_type": calls[0].arguments.get("exponent", infinity)}
    names = SYSTEMS["torch"][op].defaults
    params |= {name: value for name, value in (node.layer_params or {}).items() if name in names}
    return node._replace(op=op, layer_op=op, layer_params=params, has_indices_output=False)


def _read_pooling(node: Node, call: Call) -> Node:
    op = call.op.removeprefix("_").removesuffix("_with_indices")
    rank = re.search(r"(\d)d$", op)
    node = node._replace(op=op, spatial_rank=int(rank[1]) if rank else None)
    if op not in SYSTEMS["torch"]:
        return node.mark_unsupported(op)
    if op.startswith("max_unpool"):
        return node._replace(unchecked_reason="torch.export does not record its kernel_size")
    params = {
        name: _collapse_list(value)
        for name, value in call.arguments.items()
        if name != "self" and value not in ([], None)
    }
    defaults = SYSTEMS["torch"][op].defaults
    return node._replace(
        layer_op=op,
        layer_params={name: value for name, value in params.items() if value != defaults.get(name)},
        is_module=call.module_class.startswith("torch.nn.modules.pooling."),
    )


def _collapse_list(value: object) -> object:
    """Return a list of equal sizes as one size, as in the source of the model."""
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def _read_reduction(node: Node, arguments: Mapping[str, Any]) -> Node | None:
    dim, prefix = arguments.get("dim"), _REDUCTION_PREFIXES[node.op]
    axes = [dim] if isinstance(dim, int) else dim or []
    node = node._replace(keeps_spatial_axes=arguments.get("keepdim", False))
    return read_reduction(
        node, axes, (f"{prefix}{len(axes)}d", {"output_size": 1}) if prefix else None
    )


def _read_clamp(op: str, arguments: Mapping[str, Any]) -> Clamp | None:
    defaults = (
        {"min_val": -1, "max_val": 1} if op == "hardtanh" else {"min": -math.inf, "max": math.inf}
    )
    bounds = [
        default if arguments.get(name) is None else arguments[name]
        for name, default in defaults.items()
    ]
    return Clamp(*bounds) if all(isinstance(bound, int | float) for bound in bounds) else None


def _read_shape_dependent_effect(
    op: str, arguments: Mapping[str, Any], shape: SymbolicShape
) -> Effect:
    rank = len(shape)
    if op == "permute":
        return Transpose(tuple(axis % rank for axis in arguments["dims"]))
    if op == "transpose" and rank:
        order, first, second = list(range(rank)), arguments["dim0"], arguments["dim1"]
        order[first], order[second] = order[second], order[first]
        return Transpose(tuple(order))
    if op in ("pad", "constant_pad_nd") and "?" not in (widths := arguments["pad"]):
        pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * rank][:rank]
        mode = _PAD_MODES[arguments.get("mode", "constant")]
        return Pad(tuple(reversed(pairs)), arguments.get("value") or 0, mode)
    bounds = [arguments.get(name) for name in ("start", "end", "step")]
    if op == "slice" and "?" not in bounds:
        return Slice.from_axes({arguments.get("dim", 0): slice(*bounds)}, shape)
    if op == "index_select":
        return Gather.from_constant(arguments["index"], arguments["dim"], rank)
    other = arguments.get("other")
    is_constant = isinstance(other, int | float | np.ndarray)
    if op in ("mul", "div") and is_constant and not arguments.get("rounding_mode"):
        return Scale.from_constant(other, rank, divides=op == "div")
    return None
