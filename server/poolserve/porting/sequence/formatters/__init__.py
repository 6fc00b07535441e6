"""One module per language: which steps a system has an op for, and those steps as source code."""

from collections.abc import Sequence

from poolserve_client.core.dtypes import Shape

from ...exporters.common import Names
from ...semantics import format_shape
from ..steps import Pool, Step, compute_shapes
from . import arm, caffe, onnx, python, tflite, tosa
from .common import Formatter, Operands

FORMATTERS: dict[str, Formatter] = {
    "acl": arm.AclFormatter(),
    "armnn": arm.ArmnnFormatter(),
    "caffe": caffe.CaffeFormatter(),
    "keras": python.KerasFormatter(),
    "onnx": onnx.OnnxFormatter(),
    "onnxruntime": onnx.OnnxFormatter(),
    "paddle": python.PaddleFormatter(),
    "paddle_legacy": Formatter(),
    "tensorflow": python.TensorflowFormatter(),
    "tflite": tflite.TfliteFormatter(),
    "torch": python.TorchFormatter(),
    "tosa": tosa.TosaFormatter(),
    "tosa_2021": tosa.Tosa2021Formatter(),
}


def supports_steps(system: str, steps: Sequence[Step], dtype: str) -> bool:
    """Return whether `system` has an op for each of `steps` on a tensor of `dtype`."""
    formatter = FORMATTERS[system]
    return all(isinstance(step, Pool) or formatter.supports_step(step, dtype) for step in steps)


def format_steps(system: str, steps: Sequence[Step], shape: Shape, dtype: str) -> str:
    """Return source code in which `steps` compute `y` from an input `x` of `shape` and `dtype`."""
    formatter, shapes = FORMATTERS[system], compute_shapes(steps, shape)
    op_names = [f"{type(step).__name__.lower()}_{index}" for index, step in enumerate(steps, 1)]
    tensor_names = [
        "x",
        *(["y"] * (len(steps) - 1) if formatter.reuses_names else op_names[:-1]),
        "y",
    ]
    fragments = []
    for index, step in enumerate(steps):
        names = Names(tensor_names[index], tensor_names[index + 1], op_names[index])
        fragments.append(formatter.format_step(step, Operands(names, shapes[index], dtype)))
    (layer,) = (step.layer for step in steps if isinstance(step, Pool))
    layout = f"channels {'last' if layer.spec.is_channels_last(layer.params) else 'first'}"
    header = f"x is {dtype} {format_shape(shape)}, {layout}, and y is {format_shape(shapes[-1])}."
    return f"{formatter.comment_prefix} {header}\n{formatter.join_steps(fragments, dtype)}"
