"""The CPU baselines, each with its fastest settings.

Each `create_*_call` returns a function that pools `x`, or None if the framework has no such op.
LiteRT is timed without copying its input or output tensor.
"""

# ruff: noqa: E402  (telemetry must be disabled before the frameworks are imported)

import functools
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub that reports nothing.

import flatbuffers
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from . import pytorch

onnxruntime.set_default_logger_severity(4)
_openvino_core = openvino.Core()


def create_pytorch_call(case, x, thread_count):
    torch.set_num_threads(thread_count)
    return pytorch.create_call(case, torch.from_numpy(x.view(np.uint8)))


def build_onnx_model(case, shape, dtype):
    """Return a serialized model or None. Channels last adds transposes, which runtimes fold."""
    if case.output_size or case.operation == "pool_backward" or case.reduction == "l2":
        return None
    rank, make_node = len(case.shape) - 2, onnx.helper.make_node
    op = {"max": "MaxPool", "average": "AveragePool", "lp": "LpPool"}[case.reduction]
    attributes = {"p": int(case.p)} if case.reduction == "lp" else {}
    if case.window:
        attributes |= {"kernel_shape": [case.window] * rank, "strides": [case.stride] * rank}
        attributes |= {"pads": [case.padding] * 2 * rank, "ceil_mode": int(case.ceil)}
        attributes |= {"dilations": [case.dilation] * rank} if case.dilation > 1 else {}
    indices = ["indices"] * (case.operation == "pool_with_indices")
    input_name, output_name = (
        ("x_channels_first", "y_channels_first") if case.channels_last else ("x", "y")
    )
    nodes = [
        make_node(
            op if case.window else f"Global{op}",
            [input_name],
            [output_name, *indices],
            **attributes,
        )
    ]
    if case.channels_last:
        nodes.insert(
            0, make_node("Transpose", ["x"], [input_name], perm=[0, rank + 1, *range(1, rank + 1)])
        )
        nodes.append(make_node("Transpose", [output_name], ["y"], perm=[0, *range(2, rank + 2), 1]))
    make_value_info, element_type = (
        onnx.helper.make_tensor_value_info,
        onnx.helper.np_dtype_to_tensor_dtype(dtype),
    )
    outputs = [
        make_value_info("y", element_type, None),
        *(make_value_info(name, onnx.TensorProto.INT64, None) for name in indices),
    ]
    graph = onnx.helper.make_graph(
        nodes, "pool", [make_value_info("x", element_type, shape)], outputs
    )
    opsets = [onnx.helper.make_opsetid("", 18)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def create_onnx_session(model, thread_count):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = thread_count, 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def create_onnxruntime_call(case, x, thread_count):
    model = build_onnx_model(case, x.shape, x.dtype)
    return model and functools.partial(create_onnx_session(model, thread_count).run, None, {"x": x})


def create_openvino_call(case, x, thread_count):
    model = build_onnx_model(case, x.shape, x.dtype)
    if not model or case.dtype not in ("float32", "float16", "int8", "uint8"):
        return None  # OpenVINO narrows 64-bit dtypes, so its outputs would differ.
    settings = {"INFERENCE_NUM_THREADS": thread_count, "INFERENCE_PRECISION_HINT": "f32"}
    request = _openvino_core.compile_model(
        _openvino_core.read_model(model), "CPU", settings
    ).create_infer_request()
    request.set_input_tensor(openvino.Tensor(x, shared_memory=True))
    return functools.partial(request.infer, share_outputs=True)


def create_litert_call(case, x, thread_count):
    """Use XNNPACK, the default delegate. SAME replaces explicit padding, at the same cost."""
    is_undilated_pool = case.operation == "pool" and case.dilation == 1 and not case.output_size
    if not (
        case.channels_last and is_undilated_pool and x.ndim in (3, 4) and case.reduction != "lp"
    ):
        return None
    x = x if x.ndim == 4 else x[:, None]
    height, width = (min(case.window or size, size) for size in x.shape[1:3])
    quantization = schema.QuantizationParametersT(scale=[0.1], zeroPoint=[0])
    tensor = schema.TensorT(
        shape=list(x.shape),
        type=getattr(schema.TensorType, case.dtype.upper()),
        quantization=quantization if "int" in case.dtype else None,
    )
    options = schema.Pool2DOptionsT(
        padding=schema.Padding.SAME
        if case.window and (case.padding or case.ceil)
        else schema.Padding.VALID,
        strideW=case.stride,
        strideH=case.stride,
        filterWidth=width,
        filterHeight=height,
    )
    options_type = schema.BuiltinOptions.Pool2DOptions
    operator = schema.OperatorT(
        inputs=[0], outputs=[1], builtinOptionsType=options_type, builtinOptions=options
    )
    code = getattr(schema.BuiltinOperator, f"{case.reduction.upper()}_POOL_2D")
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
        subgraphs=[
            schema.SubGraphT(tensors=[tensor] * 2, inputs=[0], outputs=[1], operators=[operator])
        ],
        buffers=[schema.BufferT()],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = Interpreter(model_content=bytes(builder.Output()), num_threads=thread_count)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    return interpreter.invoke


CALL_FACTORIES = {
    "PyTorch": create_pytorch_call,
    "ONNX Runtime": create_onnxruntime_call,
    "OpenVINO": create_openvino_call,
    "LiteRT": create_litert_call,
}
