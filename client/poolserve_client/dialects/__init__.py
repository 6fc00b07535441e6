"""One module per system. Each registers an `OpSpec` per op in its `OPS` table."""

from ..core import validation
from . import (
    acl,
    armnn,
    caffe,
    keras,
    onnx,
    onnxruntime,
    paddle,
    paddle_legacy,
    tensorflow,
    tflite,
    torch,
    tosa,
    tosa_2021,
)
from .spec import OpSpec

SYSTEMS: dict[str, dict[str, OpSpec]] = {
    "acl": acl.OPS,
    "armnn": armnn.OPS,
    "caffe": caffe.OPS,
    "keras": keras.OPS,
    "onnx": onnx.OPS,
    "onnxruntime": onnxruntime.OPS,
    "paddle": paddle.OPS,
    "paddle_legacy": paddle_legacy.OPS,
    "tensorflow": tensorflow.OPS,
    "tflite": tflite.OPS,
    "torch": torch.OPS,
    "tosa": tosa.OPS,
    "tosa_2021": tosa_2021.OPS,
}


def find_op(system: str, name: str) -> str | None:
    """Return the op of `system` that has `name` as its name or as an alias, in any letter case."""
    return _OPS_BY_LOWERCASE_NAME[system].get(name.lower())


def parse_op_name(system: str, name: object) -> str:
    """Like `find_op`, but raise InvalidArgumentError with the closest names if there is none."""
    op = find_op(system, name) if isinstance(name, str) else None
    return op or validation.parse_choice("op", name, SYSTEMS[system])


_OPS_BY_LOWERCASE_NAME = {
    system: {name.lower(): op for op, spec in specs.items() for name in (op, *spec.aliases)}
    for system, specs in SYSTEMS.items()
}
