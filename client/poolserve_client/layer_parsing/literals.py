"""Reads a parameter value from its source code, without evaluating it."""

import ast
import warnings

from .common import Expression

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def parse_python(text: str) -> ast.Module | None:
    """Return the syntax tree of `text`, or None if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):  # An invalid escape sequence only warns.
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def parse_value(text: str) -> object:
    """Return `text` as a Python or JSON literal, or else as a string."""
    match parse_python(text):
        case ast.Module(body=[ast.Expr(value=node)]):
            return read_literal(node, text)
    return text


def read_literal(node: ast.expr, source: str) -> object:
    """Return the value of `node`, a part of `source`. Any other code becomes an `Expression`."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=ast.Constant(value=int() | float())):
            return ast.literal_eval(node)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(read_literal(item, source) for item in items)
        case ast.Name(id=name) if name in _JSON_CONSTANTS:
            return _JSON_CONSTANTS[name]
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str(text))]):
            return parse_value(text)
        case ast.Call(func=ast.Attribute(attr="Size"), args=[ast.List() as sizes]):  # torch.Size
            return read_literal(sizes, source)
        case ast.Attribute(attr=name):  # A named constant, such as math.inf or tf.int64.
            return Expression(name)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Attribute(attr="inf")):
            return "-inf"
    return Expression(ast.get_source_segment(source, node))
