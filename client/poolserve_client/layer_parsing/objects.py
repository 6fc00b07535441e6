"""Reads the parameters of a framework's layer object. This never imports a framework."""

import sys
from typing import Any

from ..core import validation
from ..core.errors import make_invalid_argument_error
from ..dialects import SYSTEMS, find_op
from .common import LAYER_FIELD, ParsedLayer

# By package: its system, and the method that computes a layer's output.
_FRAMEWORKS = {"torch": ("torch", "forward"), "keras": ("keras", "call")}
_FRAMEWORKS["tf_keras"] = _FRAMEWORKS["keras"]


def read_object(value: Any) -> ParsedLayer | None:
    """Return the layer of a PyTorch module, a Keras layer or an ONNX node, and otherwise None.

    Raises:
        InvalidArgumentError: If `value` is one of those, but may compute something else.
    """
    if "onnx" in sys.modules and isinstance(value, sys.modules["onnx"].NodeProto):
        return _read_onnx_node(value)
    for base in type(value).__mro__:
        system, method = _FRAMEWORKS.get(base.__module__.partition(".")[0], ("", ""))
        if not (system and (op := find_op(system, base.__name__))):
            continue
        if getattr(type(value), method) is not getattr(base, method):
            reason = f"overrides {base.__name__}.{method}, so it may compute another result"
            raise make_invalid_argument_error(LAYER_FIELD, type(value).__name__, reason)
        names = SYSTEMS[system][op].defaults
        params = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return ParsedLayer(op, params, system)
    return None


def _read_onnx_node(node: Any) -> ParsedLayer:
    if node.domain not in ("", "ai.onnx"):
        raise make_invalid_argument_error("domain", node.domain, "must be ONNX's default domain")
    attributes = {}
    for attribute in node.attribute:
        if attribute.ref_attr_name:
            reason = "refers to an attribute of the enclosing function"
            raise make_invalid_argument_error(attribute.name, attribute.ref_attr_name, reason)
        attributes[attribute.name] = sys.modules["onnx"].helper.get_attribute_value(attribute)
    return ParsedLayer(node.op_type, attributes, "onnx")


def convert_value(value: object) -> object:
    """Like `freeze_value`, and also for a framework's dtypes and string enums."""
    if type(value).__name__ == "DType":  # TensorFlow's, such as the `output_dtype` tf.int64.
        value = value.name  # type: ignore[attr-defined]
    return str(value) if isinstance(value, str) else validation.freeze_value(value)
