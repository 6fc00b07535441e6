"""Small TFLite models, built with LiteRT's schema and run by its interpreter."""

import json
import re

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

ENUMS = {"padding": schema.Padding, "fused_activation_function": schema.ActivationFunctionType}


def make_operator(op, options_type=None, constants=(), **options):
    """Return an operator for `build_model`. `constants` are its inputs after the first."""
    return op, options_type, list(map(_make_constant, constants)), options


def _make_constant(value):
    """Return an array as it is, and Python numbers as int32 or float32."""
    if isinstance(value, np.ndarray):
        return value
    return np.array(value, np.int32 if np.asarray(value).dtype.kind == "i" else np.float32)


def parse_operators(code, dtype=np.float32):
    """Return the operators in printed `code`, whose input has `dtype`."""
    operators = []
    pattern = r"^// ([A-Z0-9_]+)(?:, with the constant inputs (.*))?\n(\{\n(?:.*\n)*?\})"
    for op, constants_text, text in re.findall(pattern, code, re.MULTILINE):
        constants, operator = json.loads(constants_text or "{}"), json.loads(text)
        if factors := constants.get("factors"):
            constants["factors"] = np.reshape(factors["data"], factors["shape"])
        for name in constants.keys() & {"factors", "constant_values"}:
            constants[name] = np.array(constants[name], dtype)
        options_type, options = operator["builtin_options_type"], operator["builtin_options"]
        operators.append(make_operator(op, options_type, constants.values(), **options))
    return operators


def make_pool(op, window, stride, padding, **options):
    sizes = {"filter_width": window, "filter_height": window, "stride_w": stride}
    return make_operator(op, "Pool2DOptions", stride_h=stride, padding=padding, **sizes, **options)


def build_model(operators, shape, signature=None, dtype=np.float32, quantization=(1.0, 0)):
    """Return the flatbuffer of a chain of `operators`, whose outputs are named t0, t1 and so on.

    `quantization` is the scale and the zero point of every tensor of an integer `dtype`.
    """
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs, model.operatorCodes = 3, [graph], []
    model.buffers, graph.tensors, graph.operators = [schema.BufferT()], [], []

    def add_tensor(name, shape, value=None):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = name, list(shape)
        tensor_dtype = np.dtype(dtype if value is None else value.dtype)
        tensor.type = getattr(schema.TensorType, tensor_dtype.name.upper())
        if tensor_dtype == dtype and tensor_dtype.kind in "iu":
            tensor.quantization = schema.QuantizationParametersT(
                scale=quantization[:1], zeroPoint=quantization[1:]
            )
        if value is not None:
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.frombuffer(value.tobytes(), np.uint8)
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    graph.inputs = graph.outputs = [add_tensor("x", shape)]
    graph.tensors[0].shapeSignature = signature
    for index, (op, options_type, constants, options) in enumerate(operators):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, op, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = None if hasattr(schema.BuiltinOperator, op) else op
        operator.opcodeIndex = index
        operator.inputs = graph.outputs + [add_tensor("c", c.shape, c) for c in constants]
        # The interpreter computes the sizes, so the file has only the rank.
        operator.outputs = graph.outputs = [add_tensor(f"t{index}", [1] * len(shape))]
        graph.tensors[-1].shapeSignature = [-1] * len(shape)
        if options_type:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options_type)
            operator.builtinOptions = getattr(schema, f"{options_type}T")()
        for name, value in options.items():
            first_word, *words = name.split("_")
            value = getattr(ENUMS[name], value) if name in ENUMS else value
            setattr(operator.builtinOptions, first_word + "".join(map(str.title, words)), value)
        model.operatorCodes.append(code)
        graph.operators.append(operator)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def run_model(content, x):
    """Return the output for `x`, and the shape of every tensor by name."""
    interpreter = Interpreter(
        model_content=content,
        num_threads=1,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    )
    input_index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(input_index, x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(input_index, np.ascontiguousarray(x))
    interpreter.invoke()
    shapes = {item["name"]: tuple(item["shape"]) for item in interpreter.get_tensor_details()}
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"]), shapes
