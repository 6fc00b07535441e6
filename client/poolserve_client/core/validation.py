"""Parsers that validate and normalize argument values.

Each `parse_*` function takes the argument's name (`field`) and its `value`. It returns the
normalized value, or raises an InvalidArgumentError that names both.
"""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from .errors import make_invalid_argument_error

MAX_SIZE = 2**62  # The sum of two validated sizes fits the kernels' 64-bit arithmetic.

T = TypeVar("T")


def freeze_value(value: object) -> object:
    """Convert sequences to nested tuples, tensors to Python values, and bytes to str."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bytes):  # ONNX stores string attributes as bytes.
        return value.decode(errors="replace")
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(freeze_value(item) for item in value)
    return value


def parse_int(field: str, value: object, minimum: int = -MAX_SIZE, maximum: int = MAX_SIZE) -> int:
    """Parse an integer from `minimum` to `maximum` inclusive."""
    if value.__class__ is not int:  # Unlike `type`, this lets a traced size through.
        # JSON and protobuf's Struct deliver every number as a float.
        is_integral_float = isinstance(value, float) and value.is_integer()
        if isinstance(value, bool) or not (
            is_integral_float or isinstance(value, numbers.Integral)
        ):
            raise make_invalid_argument_error(field, value, "must be an integer")
        value = int(value)  # type: ignore[call-overload]
    assert isinstance(value, int)
    if value < minimum:
        raise make_invalid_argument_error(field, value, f"must be at least {minimum}")
    if value > maximum:
        raise make_invalid_argument_error(field, value, f"must be at most {maximum}")
    return value


def parse_ints(
    field: str, value: object, count: int | None = None, minimum: int = -MAX_SIZE
) -> tuple[int, ...]:
    """Parse a tuple of `count` integers. A scalar is broadcast to `count` entries."""
    if not isinstance(value, tuple):
        return (parse_int(field, value, minimum),) * (count or 1)
    if count is not None and len(value) != count:
        raise make_invalid_argument_error(field, value, f"must have {count} entries")
    return tuple([parse_int(field, item, minimum) for item in value])


def parse_input_shape(shape: object) -> tuple[int, ...]:
    """Parse the `shape` of an input that has no data. A batch size of -1 or None becomes 1."""
    sizes = freeze_value(shape)
    if isinstance(sizes, tuple) and sizes[:1] in ((-1,), (None,)):
        sizes = 1, *sizes[1:]
    return parse_ints("shape", sizes, minimum=0)


def parse_number(field: str, value: object) -> float:
    """Parse a real number. "inf" and "-inf" are accepted, since JSON has no infinity."""
    if isinstance(value, str) and value.lower().lstrip("+-") in ("inf", "infinity"):
        return float(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise make_invalid_argument_error(field, value, "must be a number")
    if isinstance(value, numbers.Integral):
        return parse_int(field, value, -(2**63), 2**63 - 1)  # float() would lose precision.
    return float(value)


def parse_scale(field: str, value: object) -> float:
    """Parse a positive quantization scale, rounded to float32 as the frameworks store it."""
    scale = parse_number(field, value)
    limits = np.finfo(np.float32)
    if not float(limits.tiny) <= scale <= float(limits.max):
        raise make_invalid_argument_error(field, value, "must be a positive float32")
    return float(np.float32(scale))


def parse_exponent(field: str, value: object) -> float:
    """Parse the exponent of an Lp norm or a power mean."""
    exponent = float(parse_number(field, value))
    if math.isnan(exponent) or not (1e-6 <= abs(exponent) <= 1e6 or math.isinf(exponent)):
        raise make_invalid_argument_error(
            field, value, "must be infinite, or of a magnitude from 1e-6 to 1e6"
        )
    return exponent


def parse_bool(field: str, value: object) -> bool:
    """Parse a boolean, 0 or 1."""
    if not isinstance(value, bool | int | float | np.bool_) or value not in (0, 1):
        raise make_invalid_argument_error(field, value, "must be true or false")
    return bool(value)


def parse_choice(field: str, value: object, names: Collection[str]) -> str:
    """Return the member of `names` that equals `value`, ignoring case."""
    if type(value) is str and value in names:
        return value
    if isinstance(value, str):
        for name in names:
            if name.lower() == value.lower():
                return name
    raise make_invalid_argument_error(field, value, format_suggestions(str(value), names))


def lookup_choice(field: str, value: object, table: Mapping[str, T]) -> T:
    """Return the entry of `table` whose key equals `value`, ignoring case."""
    return table[parse_choice(field, value, table)]


def format_suggestions(value: str, names: Iterable[str]) -> str:
    """Return an error reason: the closest matches to `value`, then all `names`."""
    names_by_lowercase = {name.lower(): str(name) for name in names}
    close_matches = difflib.get_close_matches(value[:64].lower(), names_by_lowercase, n=3)
    expected = f"expected one of {', '.join(names_by_lowercase.values())}"
    if not close_matches:
        return expected
    suggestions = " or ".join(names_by_lowercase[name] for name in close_matches)
    return f"did you mean {suggestions}? ({expected})"
