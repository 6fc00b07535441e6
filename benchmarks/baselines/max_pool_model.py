"""The baseline servers' model: ONNX Runtime's MaxPool. Triton loads a copy of this file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

# ONNX Runtime reports usage unless this is set before it loads. The servers inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Array = npt.NDArray[np.float32]
MODEL_NAME = "maxpool"
CONCATENATION_THRESHOLD_BYTES = 64 << 10  # Concatenating larger tensors costs more than it saves.


class MaxPoolModel:
    """ONNX Runtime's MaxPool on one thread."""

    def __init__(self) -> None:
        import onnxruntime as ort
        from onnx import TensorProto, helper

        node = helper.make_node(
            "MaxPool", ["x"], ["y"], kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]
        )
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in "xy")
        model = helper.make_model(
            helper.make_graph([node], MODEL_NAME, [x], [y]),
            opset_imports=[helper.make_opsetid("", 17)],
            ir_version=8,
        )
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = ort.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def run_single(self, x: Array) -> Array:
        y: Array = self._session.run(["y"], {"x": x})[0]
        return y

    def run_batch(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Pool a batch of requests, in one run if they are small and have the same shape."""
        first = inputs[0]
        if len(inputs) == 1 or first.nbytes >= CONCATENATION_THRESHOLD_BYTES:
            return [self.run_single(x) for x in inputs]
        if any(x.shape != first.shape for x in inputs):
            return [self.run_single(x) for x in inputs]
        y, batch_size = self.run_single(np.concatenate(inputs)), len(first)
        return [y[start : start + batch_size] for start in range(0, len(y), batch_size)]


class TritonPythonModel:
    """The class that Triton's Python backend looks for in model.py."""

    def initialize(self, args: dict[str, str]) -> None:
        import triton_python_backend_utils

        self._utils = triton_python_backend_utils
        self._model = MaxPoolModel()

    def execute(self, requests: list[Any]) -> list[Any]:
        outputs = self._model.run_batch([request.inputs()[0].as_numpy() for request in requests])
        return [self._utils.InferenceResponse([self._utils.Tensor("y", y)]) for y in outputs]
