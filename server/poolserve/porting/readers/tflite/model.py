"""The graph of a TFLite flatbuffer."""

import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from poolserve_client.core.dtypes import DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, INTEGER_RANGES
from poolserve_client.dialects import tflite

from .. import shapes
from ..common import MAX_CONSTANT_ELEMENTS, Model, Overrides, Quantization, SymbolicShape
from ..dataflow import Graph, Operation, Tensor
from . import ops

_OP_NAMES, _TYPE_NAMES = (
    {number: name for name, number in vars(enum).items() if name.isupper()}
    for enum in (schema.BuiltinOperator, schema.TensorType)
)


def read_model(path: Path, overrides: Overrides) -> Model:
    """Return the pooling operators of every subgraph of a `.tflite` file."""
    data = path.read_bytes()
    if data[4:8] != b"TFL3":
        raise ValueError("it lacks the identifier TFL3")
    try:
        model = schema.ModelT.InitFromPackedBuf(data, 0)  # type: ignore[no-untyped-call]
    except (struct.error, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"it is truncated or corrupt after {len(data)} bytes") from error
    if any(buffer.offset + buffer.size > len(data) for buffer in model.buffers or ()):
        raise ValueError(f"it is truncated after {len(data)} bytes")
    graph = Graph()
    for index, subgraph in enumerate(model.subgraphs):
        operands = [_read_operand(tensor, model, data) for tensor in subgraph.tensors or ()]
        inputs = [operands[tensor_index].tensor for tensor_index in _to_list(subgraph.inputs)]
        uses_stored_shapes = True  # False once an override contradicts an input's shape.
        for tensor in inputs:
            shape = overrides.get_shape(tensor.name, tensor.shape)
            uses_stored_shapes &= shapes.are_compatible(shape, tensor.shape)
            tensor.shape = shape
        graph.inputs += inputs if index == 0 else []
        for tensor_index in _to_list(subgraph.outputs):
            operands[tensor_index].tensor.is_output = True
        for operator in subgraph.operators or ():
            call, output_indices = _read_call(operator, model, operands), _to_list(operator.outputs)
            if not call.operands or not output_indices:
                continue
            effect, value = ops.read_effect(call), ops.fold_constant(call)
            inferred_shape = ops.infer_shape(call, effect) if value is None else value.shape
            operands[output_indices[0]] = operands[output_indices[0]]._replace(value=value)
            outputs = [operands[tensor_index].tensor for tensor_index in output_indices]
            for tensor in outputs:
                stored_shape = tensor.shape if uses_stored_shapes else None
                shape = shapes.merge_shapes(inferred_shape, stored_shape)
                tensor.shape = overrides.get_shape(tensor.name, shape)
                tensor.is_non_negative |= _has_non_negative_activation(call)
            tensors = [operand.tensor for operand in call.operands]
            graph.add_operation(Operation(call.name, call.op, tensors, outputs, effect))
    return graph.build_model()


def _to_list(vector: Any) -> list[Any]:
    """Return a flatbuffer vector, which is None if it is absent."""
    values: list[Any] = [] if vector is None else vector.tolist()
    return values


def _has_non_negative_activation(call: ops.Call) -> bool:
    bounds = list(tflite.ACTIVATIONS.values())[call.options.get("fused_activation_function", 0)]
    return bool(bounds[0] >= 0)


def _read_call(operator: Any, model: Any, operands: list[ops.Operand]) -> ops.Call:
    code = model.operatorCodes[operator.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    op = code.customCode.decode(errors="replace") if code.customCode else _OP_NAMES.get(number)
    fields = vars(operator.builtinOptions) if operator.builtinOptions else {}
    options = {re.sub("(?=[A-Z])", "_", name).lower(): value for name, value in fields.items()}
    inputs = [operands[index] for index in _to_list(operator.inputs) if index >= 0]
    if op == "MUL" and inputs[0].value is not None:
        inputs.reverse()
    # An operator has no name of its own.
    name = next((operands[index].tensor.name for index in _to_list(operator.outputs)), "")
    return ops.Call(name, op or f"operator {number}", options, inputs)


def _read_shape(tensor: Any) -> SymbolicShape:
    """Return the shape with its dynamic sizes unknown, except for the default batch size."""
    sizes = _to_list(tensor.shape)
    sizes[1:] = _to_list(tensor.shapeSignature)[1:] or sizes[1:]
    return tuple("?" if size < 0 else size for size in sizes)


def _read_operand(tensor: Any, model: Any, data: bytes) -> ops.Operand:
    dtype, shape = _TYPE_NAMES.get(tensor.type, "unsupported").lower(), _read_shape(tensor)
    params = tensor.quantization
    scales = _to_list(params.scale) if params and dtype in INTEGER_RANGES else []
    result = Tensor((tensor.name or b"").decode(errors="replace"), shape, dtype)
    if len(scales) == 1:
        zero_point = (_to_list(params.zeroPoint) or [0])[0]
        result.quantization = Quantization(scales[0], zero_point, dtype)
        result.is_non_negative = zero_point == INTEGER_RANGES[dtype][0]
    buffer, element_count = model.buffers[tensor.buffer], math.prod(_to_list(tensor.shape))
    content = (
        buffer.data if buffer.data is not None else memoryview(data)[buffer.offset :][: buffer.size]
    )
    is_readable = dtype in FLOAT_DTYPES + INTEGER_DTYPES and element_count <= MAX_CONSTANT_ELEMENTS
    if not is_readable or len(content) != max(element_count, 1) * DTYPES[dtype].itemsize:
        return ops.Operand(result, None)
    value = np.frombuffer(content, DTYPES[dtype]).reshape(_to_list(tensor.shape))
    if result.quantization:
        value = np.asarray((value.astype(np.float32) - zero_point) * scales[0])
    return ops.Operand(result, value)
