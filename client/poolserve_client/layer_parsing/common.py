"""`ParsedLayer`, and the error for text that is not a layer."""

from collections.abc import Iterable
from typing import NamedTuple

from ..core.errors import InvalidArgumentError

LAYER_FIELD = "layer"  # The `field` of a syntax error.


class ParsedLayer(NamedTuple):
    """An op and its arguments as they were written, not yet checked against a system."""

    op: str
    params: dict[str, object]
    system: str | None = None  # Set if the syntax or the type implies one.
    positional: tuple[object, ...] = ()  # An argument that is not a literal is an `Expression`.


class Expression(str):
    """The source code of an argument that is not a literal, such as the name of a variable."""


def make_syntax_error(reason: str) -> InvalidArgumentError:
    """Return the error for malformed layer text."""
    return InvalidArgumentError(reason, LAYER_FIELD)


def collect_params(items: Iterable[tuple[str, object]]) -> dict[str, object]:
    """Return (name, value) `items` as a dict. Raise InvalidArgumentError if a name repeats."""
    params: dict[str, object] = {}
    for name, value in items:
        if name in params:
            raise make_syntax_error(f"{name[:60]!r} is given twice")
        params[name] = value
    return params
