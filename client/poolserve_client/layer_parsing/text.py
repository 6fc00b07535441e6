"""Parses the text of a layer: a Python call, NAME=VALUE words, or Caffe's protobuf text."""

import ast
import re

from ..dialects import SYSTEMS
from .common import ParsedLayer, collect_params, make_syntax_error
from .literals import parse_python, parse_value, read_literal

MAX_TEXT_LENGTH = 2**14

# The modules that can qualify a call, the most specific first: `tf.keras` is Keras.
_SYSTEMS_BY_MODULE = {
    "keras": "keras",
    "torch": "torch",
    "paddle": "paddle",
    "tensorflow": "tensorflow",
    "tf": "tensorflow",
    "layers": "keras",
}
_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|#.*""")
_MODULE_LABEL = re.compile(r"^\(\w+\):")  # print(model) writes "(maxpool): MaxPool2d(...)".
_OP_NAME = re.compile(r"[A-Za-z_]\w*+(?!\s*[=:])")
_PARAMETER_NAME = re.compile(r"\b([A-Za-z_]\w*)\s*[=:]")
_ONE_VALUE = re.compile(r"[^\s,]+(?:(?:\s*,\s*|(?<=[\[(])\s+|\s+(?=[\])]))[^\s,]+)*")


def split_system(text: str) -> tuple[str | None, str]:
    """Return the system that is the first word of `text`, or None, and the rest of `text`."""
    first_word, rest = [*text.removeprefix("\ufeff").split(maxsplit=1), "", ""][:2]
    precedes_op = first_word.isidentifier() and _OP_NAME.match(rest)  # It may be misspelt.
    return (first_word, rest) if precedes_op or first_word.lower() in SYSTEMS else (None, text)


def parse_text(text: str) -> ParsedLayer:
    """Parse `text` as a layer. Its `op` is empty if `text` has only parameters.

    Raises:
        InvalidArgumentError: If `text` is malformed or longer than `MAX_TEXT_LENGTH`.
    """
    if len(text) > MAX_TEXT_LENGTH:
        raise make_syntax_error(f"a layer of {len(text)} characters exceeds {MAX_TEXT_LENGTH}")
    text = _COMMENT.sub(lambda match: match[1] or "", text.removeprefix("\ufeff"))
    text = _MODULE_LABEL.sub("", text.strip()).strip().rstrip(",")
    if re.search(r"\bpooling_param\b", text):
        return _parse_caffe_layer(text)
    match parse_python(text):
        case ast.Module(body=[ast.Expr(value=ast.Call() as call)]):
            return _read_call(call, text)
        case ast.Module(body=[ast.Assign(value=ast.Call() as call)]) if _is_op_call(call):
            return _read_call(call, text)
    if call_start := re.match(r"[\w.]+\s*\(", text):
        raise make_syntax_error(f"{call_start[0][:60]!r} does not start one complete Python call")
    op = match[0] if (match := _OP_NAME.match(text)) else ""
    return ParsedLayer(op, _parse_assignments(text.removeprefix(op)))


def _is_op_call(call: ast.Call) -> bool:
    """Tell `y = max_pool2d(...)` from a lone parameter, such as `output_size=torch.Size([1])`."""
    return _get_dotted_name(call.func)[-1:] not in (["Size"], ["float"])


def _parse_assignments(text: str) -> dict[str, object]:
    """Parse `name=value` or `name: value` items, separated by spaces, commas or semicolons."""
    prefix, *parts = _PARAMETER_NAME.split(text)
    if words := prefix.split():
        raise make_syntax_error(f"{words[0][:60]!r} is not NAME=VALUE")
    items = []
    for name, value_text in zip(parts[::2], parts[1::2], strict=True):
        value_text = value_text.strip().rstrip(",;").rstrip()
        value = _ONE_VALUE.match(value_text)
        if value is None or value.end() < len(value_text):
            word = value_text[value.end() :].split()[0] if value else f"{name}="
            raise make_syntax_error(f"{word[:60]!r} is not NAME=VALUE")
        items.append((name, parse_value(value_text)))
    return collect_params(items)


def _parse_caffe_layer(text: str) -> ParsedLayer:
    messages = re.findall(r"\bpooling_param\s*:?\s*\{([^{}]*)\}", text)
    if len(messages) != 1:
        raise make_syntax_error(f"expected one complete pooling_param, but found {len(messages)}")
    return ParsedLayer("Pooling", _parse_assignments(messages[0]), "caffe")


def _read_call(call: ast.Call, source: str) -> ParsedLayer:
    match call:
        case ast.Call(func=ast.Call() as layer_call):  # A layer that is applied to its input.
            call = layer_call
        case ast.Call(func=ast.Attribute(attr="add"), args=[ast.Call() as layer_call]):
            call = layer_call  # model.add(MaxPooling2D())
    *modules, name = _get_dotted_name(call.func) or [""]
    positional = tuple(read_literal(argument, source) for argument in call.args)
    params = collect_params(
        (keyword.arg or "**", read_literal(keyword.value, source)) for keyword in call.keywords
    )
    if name == "make_node":
        arguments = dict(zip(("op_type", "inputs", "outputs"), positional, strict=False)) | params
        node_fields = "op_type", "inputs", "outputs", "name", "doc_string"
        attributes = {key: value for key, value in arguments.items() if key not in node_fields}
        return ParsedLayer(str(arguments.get("op_type")), attributes, "onnx")
    systems = [system for module, system in _SYSTEMS_BY_MODULE.items() if module in modules]
    return ParsedLayer(name, params, systems[0] if systems else None, positional)


def _get_dotted_name(node: ast.expr) -> list[str]:
    """Return the parts of a name such as `torch.nn.MaxPool2d`, or none for another expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return [node.id, *reversed(parts)] if isinstance(node, ast.Name) else []
