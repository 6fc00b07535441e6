"""Constant folding of the nodes with which exporters compute pads, sizes and scales."""

import contextlib
import math

import numpy as np
import onnx

from poolserve_client.core.dtypes import Array

from .graph import STANDARD_DOMAINS, Scope, read_attributes, read_shape, walk_graph

_MAX_FOLDED_ELEMENTS = 256
_FOLDED_OPS = {
    "Add", "Cast", "CastLike", "Ceil", "Concat", "ConstantOfShape", "Div", "Equal", "Floor",
    "Gather", "Identity", "Max", "Min", "Mod", "Mul", "Neg", "Reshape", "Slice", "Squeeze", "Sub",
    "Transpose", "Unsqueeze", "Where",
}  # fmt: skip


def fold_constants(model: onnx.ModelProto) -> bool:
    """Replace each node with a small constant output by a Constant. Return whether any was."""
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    is_changed = False
    for proto, scope in walk_graph(model.graph):
        if proto.domain not in STANDARD_DOMAINS or len(proto.output) != 1:
            continue
        value = (
            _read_static_shape(proto, scope)
            if proto.op_type == "Shape"
            else _evaluate(proto, scope, opsets)
        )
        if value is not None:
            tensor = onnx.numpy_helper.from_array(value)
            proto.CopyFrom(onnx.helper.make_node("Constant", [], list(proto.output), value=tensor))
            is_changed = True
    return is_changed


def _read_static_shape(proto: onnx.NodeProto, scope: Scope) -> Array | None:
    shape, attributes = read_shape(scope.get_value(proto.input)), read_attributes(proto)
    sizes = (shape or ())[attributes.get("start") : attributes.get("end")]
    is_static = shape is not None and all(isinstance(size, int) for size in sizes)
    return np.array(sizes, np.int64) if is_static else None


def _evaluate(proto: onnx.NodeProto, scope: Scope, opsets: dict[str, int]) -> Array | None:
    if proto.op_type not in _FOLDED_OPS:
        return None
    inputs = {}
    for name in filter(None, proto.input):
        if (value := scope.read_constant(name, _MAX_FOLDED_ELEMENTS)) is None:
            return None
        inputs[name] = value
    is_fill = proto.op_type == "ConstantOfShape"
    if is_fill and math.prod(inputs[proto.input[0]].tolist()) > _MAX_FOLDED_ELEMENTS:
        return None
    from onnx.reference import ReferenceEvaluator  # Imported lazily: it takes half a second.

    # The evaluator raises these for an op version that it lacks, or for invalid inputs.
    with (
        contextlib.suppress(LookupError, RuntimeError, TypeError, ValueError),
        np.errstate(all="ignore"),
    ):
        (output,) = ReferenceEvaluator(proto, opsets=opsets).run(None, inputs)
        return np.asarray(output)
    return None
