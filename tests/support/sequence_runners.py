"""Runs the printed source code of a sequence in its real framework.

Each function takes the code and the input in the layout of the sequence, and returns `y`.
"""

import re

import numpy as np
import pytest


def run_statements(code, x, **modules):
    namespace = {"x": x, **modules}
    exec(code, namespace)
    return namespace["y"]


def run_in_torch(code, x):
    import torch

    return run_statements(code, torch.from_numpy(x.copy()), torch=torch).numpy()


def run_in_tensorflow(code, x):
    import tensorflow as tf

    return run_statements(code, tf.constant(x), tf=tf).numpy()


def run_in_keras(code, x):
    import keras

    tensor = keras.ops.convert_to_tensor(x.copy())
    return keras.ops.convert_to_numpy(run_statements(code, tensor, keras=keras))


def run_in_paddle(code, x):
    paddle = pytest.importorskip("paddle")
    return run_statements(code, paddle.to_tensor(x), paddle=paddle).numpy()


def run_in_onnx_runtime(code, x):
    """Run the nodes at the oldest opset that the comments in `code` permit."""
    import onnx
    import onnxruntime

    namespace = {"onnx": onnx}
    exec(code, namespace)
    element_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    value_infos = [[onnx.helper.make_tensor_value_info(name, element_type, None)] for name in "xy"]
    graph = onnx.helper.make_graph(namespace["nodes"], "sequence", *value_infos)
    opset = max(map(int, re.findall(r"opset (\d+) or later", code)))
    opsets = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return session.run(None, {"x": np.ascontiguousarray(x)})[0]


def run_in_litert(code, x):
    from . import tflite_models

    operators = tflite_models.parse_operators(code, x.dtype)
    content = tflite_models.build_model(operators, x.shape, dtype=x.dtype)
    return tflite_models.run_model(content, x)[0]


RUNNERS = {
    "torch": run_in_torch,
    "onnx": run_in_onnx_runtime,
    "onnxruntime": run_in_onnx_runtime,
    "tflite": run_in_litert,
    "tensorflow": run_in_tensorflow,
    "keras": run_in_keras,
    "paddle": run_in_paddle,
}
