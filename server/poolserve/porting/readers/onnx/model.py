"""Loading of an ONNX file, and its graph."""

import graphlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from poolserve_client.core.errors import make_invalid_argument_error

from ..common import Model, Node, Overrides
from ..dataflow import Graph, Operation, Tensor
from .functions import FunctionKey, get_callee_key, index_functions, inline_functions
from .graph import decode_text, get_node_name, read_dtype, read_shape, walk_graph, walk_nodes
from .inference import clear_shapes, infer_shapes, set_shape
from .neighbors import read_effect, set_quantization
from .nodes import read_pooling_node

# onnx raises the built-in exceptions for malformed tensors, names and function calls.
_MALFORMED_MODEL_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    TypeError,
    ValueError,
)


def read_model(path: Path, overrides: Overrides) -> Model:
    """Return the pooling nodes of an ONNX file, whose external data is not loaded."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError("it is truncated, or has another format") from error
    if not model.HasField("graph"):
        raise ValueError("it has no graph")
    if not model.opset_import:  # The field follows the graph.
        raise ValueError("it is truncated, or has no opset_import")
    weights = {weight.name for weight in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    dims = [dim for value in inputs for dim in value.type.tensor_type.shape.dim]
    dimension_names = {decode_text(dim.dim_param) for dim in dims} - {""}
    if _override_input_shapes(inputs, overrides):  # Stored shapes would override inferred ones.
        clear_shapes(model.graph)
    try:
        model = inline_functions(model)
        graph = _build_graph(model, infer_shapes(model, overrides.shapes), inputs)
    except graphlib.CycleError as error:
        raise make_invalid_argument_error(
            "model", str(path), "is not valid: a function is recursive"
        ) from error
    except _MALFORMED_MODEL_ERRORS as error:
        raise make_invalid_argument_error("model", str(path), f"is not valid: {error}") from error
    return graph.build_model()._replace(dimension_names=dimension_names)


def _override_input_shapes(inputs: list[onnx.ValueInfoProto], overrides: Overrides) -> bool:
    """Apply `overrides` to `inputs`, and return whether any shape changed."""
    declared_shapes = list(map(read_shape, inputs))
    for value in inputs:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in overrides.sizes:
                dim.dim_value = overrides.sizes[dim.dim_param]
        if value.name in overrides.shapes:
            set_shape(value, overrides.get_shape(value.name, read_shape(value)) or ())
    return declared_shapes != list(map(read_shape, inputs))


def _build_graph(
    model: onnx.ModelProto, inferred: onnx.ModelProto, inputs: list[onnx.ValueInfoProto]
) -> Graph:
    """Return the graph of `model`, with the shapes and the constants in its copy `inferred`."""
    graph, functions = Graph(), index_functions(model)
    output_names = {value.name for value in model.graph.output}

    def make_tensor(name: str, value: onnx.ValueInfoProto) -> Tensor:
        is_output = name in output_names
        return Tensor(decode_text(name), read_shape(value), read_dtype(value), is_output=is_output)

    tensors = {value.name: make_tensor(value.name, value) for value in inputs}
    graph.inputs += tensors.values()
    pairs = list(zip(walk_graph(model.graph), walk_graph(inferred.graph), strict=True))
    for (proto, _), (_, scope) in pairs:
        name, op = get_node_name(proto), decode_text(proto.op_type)
        operands = [
            tensors.get(key) or make_tensor(key, scope.get_value([key]))
            for key in proto.input
            if key
        ]
        outputs = {key: make_tensor(key, scope.get_value([key])) for key in proto.output if key}
        tensors |= outputs
        if op == "Shape":  # It does not read the values, so it does not separate two steps.
            operands = [Tensor(tensor.name, tensor.shape) for tensor in operands]
        if op == "Mul" and proto.input[0] in scope.constants:
            operands.reverse()
        effect = None
        if get_callee_key(proto) in functions:
            for node in _expand_call(proto, functions):
                graph.add_operation(Operation(node.name, node.op, [], [], node))
        elif operands:
            effect = read_pooling_node(proto, scope) or read_effect(proto, scope, operands[0].shape)
            for output in outputs.values():
                set_quantization(proto, scope, operands[0], output)
        graph.add_operation(Operation(name, op, operands, list(outputs.values()), effect))
    return graph


def _expand_call(
    call: onnx.NodeProto, functions: Mapping[FunctionKey, onnx.FunctionProto]
) -> Iterator[Node]:
    """Yield the poolings of a function that could not be inlined."""
    function = functions[get_callee_key(call)]
    reason = f"it is in function {function.name}, whose opset differs from the model's"
    for proto, scope in walk_nodes(function.node):
        is_call = get_callee_key(proto) in functions
        nodes = _expand_call(proto, functions) if is_call else [read_pooling_node(proto, scope)]
        for node in filter(None, nodes):
            yield node._replace(name=f"{get_node_name(call)}/{node.name}", unchecked_reason=reason)
