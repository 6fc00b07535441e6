"""Shape inference for an ONNX model, with the steps that `onnx.shape_inference` lacks."""

import contextlib
import copy
import math
from collections.abc import Mapping

import onnx

from poolserve_client.core.dtypes import Shape
from poolserve_client.core.errors import PoolError
from poolserve_client.core.geometry import compute_geometry

from ..common import MAX_CONSTANT_ELEMENTS, SymbolicShape
from .folding import fold_constants
from .graph import Scope, get_subgraphs, read_attributes, read_shape, walk_graph
from .nodes import is_standard_pooling, read_pooling_node

# For an op of ONNX Runtime: a standard op with the same output shape, and the inputs to pass to it.
_SHAPE_EQUIVALENTS = {
    "DequantizeLinear": ("DequantizeLinear", slice(None)),
    "FastGelu": ("Identity", slice(1)),
    "FusedConv": ("Conv", slice(2)),
    "Gelu": ("Identity", slice(1)),
    "QLinearAdd": ("Add", slice(0, 4, 3)),
    "QLinearAveragePool": ("MaxPool", slice(1)),
    "QLinearConcat": ("Concat", slice(2, None, 3)),
    "QLinearGlobalAveragePool": ("GlobalMaxPool", slice(1)),
    "QLinearLeakyRelu": ("Identity", slice(1)),
    "QLinearMul": ("Mul", slice(0, 4, 3)),
    "QLinearSigmoid": ("Identity", slice(1)),
    "QLinearSoftmax": ("Identity", slice(1)),
    "QuantizeLinear": ("QuantizeLinear", slice(None)),
    "QuickGelu": ("Identity", slice(1)),
}


def infer_shapes(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> onnx.ModelProto:
    """Return a copy of `model` with inferred shapes, given the `shapes` of some node outputs.

    Each node keeps its index, but may be replaced by another with the same output shape.
    """
    for weight in model.graph.initializer:  # Every inference pass copies the model.
        if math.prod(weight.dims) > MAX_CONSTANT_ELEMENTS:
            weight.ClearField("raw_data")
    model = copy.deepcopy(model)
    for proto, _ in walk_graph(model.graph):
        _replace_runtime_op(proto)
    inferred = _infer_until_stable(model, shapes)
    batch_dims = [
        dim
        for value in model.graph.input
        for dim in value.type.tensor_type.shape.dim[:1]
        if dim.dim_value <= 0
    ]
    if batch_dims and any("?" in (read_shape(value) or "?") for value in inferred.graph.value_info):
        # A size that is computed from a shape is a constant only if the batch size is one.
        for dim in batch_dims:
            dim.dim_value = 1
        _copy_missing_sizes(_infer_until_stable(model, shapes), inferred)
    return inferred


def clear_shapes(graph: onnx.GraphProto) -> None:
    """Remove the shapes of all tensors of `graph` except its inputs."""
    del graph.value_info[:]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    for node in graph.node:
        for body in get_subgraphs(node):
            clear_shapes(body)


def set_shape(value: onnx.ValueInfoProto, shape: SymbolicShape) -> None:
    """Replace the shape of `value`, and keep its dtype."""
    sizes = [None if size == "?" else size for size in shape]
    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, sizes))


def _replace_runtime_op(proto: onnx.NodeProto) -> None:
    equivalent = _SHAPE_EQUIVALENTS.get(proto.op_type) if proto.domain == "com.microsoft" else None
    if equivalent and not read_attributes(proto).get("channels_last"):
        proto.domain, proto.op_type = "", equivalent[0]
        proto.input[:] = proto.input[equivalent[1]]


def _infer_until_stable(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> onnx.ModelProto:
    """Return a copy of `model`, after repeating the inference until no correction applies."""
    while True:
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        if any(_fix_output_size(proto, scope) for proto, scope in walk_graph(model.graph)):
            clear_shapes(model.graph)
        elif not (_supply_shapes(model.graph, shapes) or fold_constants(model)):
            return model


def _supply_shapes(graph: onnx.GraphProto, shapes: Mapping[str, Shape]) -> bool:
    """Set the first node output in `shapes` with an unknown size. Return whether there is one."""
    for proto, scope in walk_graph(graph):
        for name in shapes.keys() & set(proto.output):
            if all(isinstance(size, int) for size in read_shape(scope.get_value([name])) or "?"):
                continue
            value = scope.values.get(name) or graph.value_info.add(name=name)
            set_shape(value, shapes[name])
            input_type = scope.get_value(proto.input).type.tensor_type.elem_type
            tensor_type = value.type.tensor_type
            tensor_type.elem_type = tensor_type.elem_type or input_type or onnx.TensorProto.FLOAT
            return True
    return False


def _copy_missing_sizes(source: onnx.ModelProto, target: onnx.ModelProto) -> None:
    """Complete the shapes in `target` from `source`, except their batch sizes."""
    values = {value.name: value for value in (*target.graph.value_info, *target.graph.output)}
    for source_value in (*source.graph.value_info, *source.graph.output):
        if source_shape := read_shape(source_value):
            name = source_value.name
            value = values.get(name) or target.graph.value_info.add(
                name=name, type=source_value.type
            )
            batch_size = (read_shape(value) or "?")[0] if name in values else "?"
            set_shape(value, (batch_size, *source_shape[1:]))


def _fix_output_size(proto: onnx.NodeProto, scope: Scope) -> bool:
    """Rewrite `proto` with explicit pads if its inferred size is wrong. Return whether it was."""
    implicit_names = {"auto_pad", "ceil_mode"}
    if not is_standard_pooling(proto) or implicit_names.isdisjoint(a.name for a in proto.attribute):
        return False
    node, inferred = read_pooling_node(proto, scope), read_shape(scope.get_value(proto.output))
    if node is None or inferred is None:
        return False
    with contextlib.suppress(PoolError):
        shape = node.get_static_shape()
        axes = compute_geometry(node.make_layer().resolve(shape), shape)[1].axes
        if inferred[2:] != tuple(axis.output_size for axis in axes):
            pads = [axis.pad_begin for axis in axes]
            pads += [
                max(axis.get_taps(axis.output_size - 1).stop - axis.input_size, 0) for axis in axes
            ]
            other_attributes = [
                a for a in proto.attribute if a.name not in {*implicit_names, "pads"}
            ]
            del proto.attribute[:]
            proto.attribute.extend([*other_attributes, onnx.helper.make_attribute("pads", pads)])
            return True
    return False
