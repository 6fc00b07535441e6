"""The symbolic sizes of an exported program, which it stores as the text of SymPy expressions."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from poolserve_client.core.errors import make_invalid_argument_error
from poolserve_client.core.geometry import ceil_div

from ..common import Dimension

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "CeilDiv": ceil_div,
    "CeilToInt": math.ceil,
    "CleanDiv": operator.floordiv,
    "Float": float,
    "FloatTrueDiv": operator.truediv,
    "FloorDiv": operator.floordiv,
    "FloorToInt": math.floor,
    "IntTrueDiv": operator.truediv,
    "Integer": int,
    "Max": max,
    "Min": min,
    "Mod": operator.mod,
    "Mul": lambda *factors: math.prod(map(Fraction, factors)),
    "Pow": math.pow,
    "PythonMod": operator.mod,
    "Rational": lambda numerator, denominator: Fraction(int(numerator), int(denominator)),
    "ToFloat": float,
    "TruncToInt": math.trunc,
}


def get_symbol_name(size: Mapping[str, Any]) -> str | None:
    """Return the name of `size` if it is a single symbol."""
    text = size.get("as_expr", {}).get("expr_str", "")
    return text.split("'")[1] if text.startswith("Symbol('") else None


def get_example_size(size: Mapping[str, Any]) -> Dimension:
    """Return the value of `size` for the example input, or "?" if it depends on data."""
    value = size if "as_int" in size else size["as_expr"].get("hint") or {}
    example_size: Dimension = value.get("as_int", "?")
    return example_size


def evaluate_size(size: Mapping[str, Any], symbols: Mapping[str, Dimension]) -> Dimension:
    """Return the value of `size` for `symbols`. The expression is parsed, and never executed."""
    if "as_int" in size:
        return get_example_size(size)
    try:
        return int(_evaluate(ast.parse(size["as_expr"]["expr_str"], mode="eval").body, symbols))
    except (KeyError, SyntaxError):  # A symbol or a function is unknown.
        return "?"


def bind_symbols(
    name: str, sizes: list[dict[str, Any]], shape: tuple[Dimension, ...]
) -> dict[str, Dimension]:
    """Return the symbols in the `sizes` of tensor `name`, with their values in `shape`."""
    symbols = {}
    for axis, (size, value) in enumerate(zip(sizes, shape, strict=True)):
        if symbol_name := get_symbol_name(size):
            symbols[symbol_name] = value
        elif value != (exported_size := get_example_size(size)) != "?":
            reason = f"axis {axis} has size {exported_size} in the file: export it as dynamic"
            raise make_invalid_argument_error(name, shape, reason)
    return symbols


def _evaluate(expression: ast.expr, symbols: Mapping[str, Dimension]) -> Any:
    match expression:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]) if symbols[name] != "?":
            return symbols[name]
        case ast.Call(ast.Name(function_name), arguments):
            return _FUNCTIONS[function_name](*(_evaluate(item, symbols) for item in arguments))
    return float(ast.literal_eval(expression))
