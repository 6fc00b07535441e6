"""The framework-neutral specification of a pooling operation.

A `Descriptor` validates and normalizes its fields on construction. Checks that depend on the
input shape are in `geometry`, and those that depend on the dtype are in `job`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from enum import StrEnum, auto
from typing import Any, TypeVar

from . import validation
from .errors import make_invalid_argument_error


class Reduction(StrEnum):
    MAX = auto()
    AVERAGE = auto()
    L2 = auto()  # The root mean square.
    LP = auto()  # The p-th root of the sum of p-th powers.
    POWER_MEAN = auto()  # The p-th root of the mean of p-th powers.
    MIN = auto()
    SUM = auto()  # An integer sum is int64.


EXTREMUM_REDUCTIONS = frozenset({Reduction.MAX, Reduction.MIN})  # They select one element.
LINEAR_REDUCTIONS = frozenset({Reduction.AVERAGE, Reduction.SUM})  # Their gradient ignores x.


class Layout(StrEnum):
    """The axis order. CHANNELS_FIRST and CHANNELS_LAST take their rank from the input."""

    CHANNELS_FIRST = auto()
    CHANNELS_LAST = auto()
    NCW = "NCW"
    NCHW = "NCHW"
    NCDHW = "NCDHW"
    NWC = "NWC"
    NHWC = "NHWC"
    NDHWC = "NDHWC"
    CW = "CW"
    CHW = "CHW"
    CDHW = "CDHW"
    WC = "WC"
    HWC = "HWC"
    DHWC = "DHWC"


class AutoPadding(StrEnum):
    """Padding for ceil(size / stride) outputs. SAME_LOWER puts an odd element first, SAME last."""

    SAME = auto()
    SAME_LOWER = auto()


class Rounding(StrEnum):
    FLOOR = auto()
    CEIL = auto()  # Adds a partial last window, unless it would start past the input.


class NanRule(StrEnum):
    PROPAGATE = auto()
    IGNORE = auto()  # An all-NaN window yields `initial`, or NaN if `initial` is None.


class Accumulator(StrEnum):
    ACCURATE = auto()
    FLOAT16_SUM = auto()  # Row-major order, rounded to float16 after each addition.
    FLOAT16 = auto()  # As FLOAT16_SUM, with the divisor also rounded to float16.


class IntegerRounding(StrEnum):
    NEAREST = auto()  # Rounds half away from zero.
    TOWARD_ZERO = auto()
    FIXED_POINT = auto()  # Multiplies by a 31-bit reciprocal, then shifts.


class IndexSpace(StrEnum):
    """The origin and ordering of the indices of a max pool."""

    PLANE = auto()
    SAMPLE = auto()
    TENSOR = auto()
    TENSOR_COLUMN_MAJOR = auto()  # The first spatial axis varies fastest within a plane.
    WINDOW = auto()


class Gradient(StrEnum):
    STANDARD = auto()  # Flows to the first maximum. A zero norm has a zero gradient.
    ALL_TIES = auto()  # Flows undivided to every element that equals the maximum.
    UNGUARDED = auto()  # Divides by a zero norm, which yields NaN.


Sizes = int | Sequence[int]
OutputSize = int | Sequence[int | None]
Padding = str | int | Sequence[int | Sequence[int]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantization:
    """Affine quantization parameters: real = (stored - zero_point) * scale.

    With scales, elements are dequantized to float32, pooled in row-major order and requantized.
    Without scales, an average uses integer arithmetic. Each output parameter defaults to the
    input's. The constructor raises InvalidArgumentError for an invalid scale or zero point.
    """

    input_scale: float | None = None
    input_zero_point: int = 0
    output_scale: float | None = None
    output_zero_point: int | None = None

    def __post_init__(self) -> None:
        if self.input_scale is None and self.output_scale is not None:
            raise make_invalid_argument_error(
                "output_scale", self.output_scale, "requires an input_scale"
            )
        for name, parse in (("scale", validation.parse_scale), ("zero_point", _parse_zero_point)):
            value = None
            for field in (f"input_{name}", f"output_{name}"):
                if (argument := getattr(self, field)) is not None:
                    value = parse(field, argument)
                object.__setattr__(self, field, value)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Descriptor:
    """An immutable, hashable pooling specification. docs/descriptor.md defines each field.

    `window` selects sliding windows. Without it, `output_size` selects adaptive pooling, and
    with neither the pooling is global. A scalar size applies to every spatial axis. The
    constructor raises InvalidArgumentError for a field that is invalid or does not apply.
    """

    reduction: Reduction | str
    layout: Layout | str = Layout.CHANNELS_FIRST

    window: Sizes | None = None
    stride: Sizes | None = None
    dilation: Sizes = 1
    padding: Padding = 0
    rounding: Rounding | str = Rounding.FLOOR
    output_size: OutputSize | None = None
    keep_dims: bool = True

    count_padding: bool = False
    divisor: int | None = None
    gain: float = 1.0
    p: float = 2.0
    signed_powers: bool = False

    nan: NanRule | str = NanRule.PROPAGATE
    initial: float | None = None
    empty: float | None = None

    accumulator: Accumulator | str = Accumulator.ACCURATE
    integer_rounding: IntegerRounding | str = IntegerRounding.NEAREST
    quantization: Quantization | None = None
    clamp: Sequence[float] | None = None

    index_space: IndexSpace | str = IndexSpace.PLANE
    missing_index: int = -1
    gradient: Gradient | str = Gradient.STANDARD

    def __post_init__(self) -> None:
        fields = vars(self)
        for field, value in fields.items():
            if value is not FIELD_DEFAULTS[field]:
                fields[field] = _FIELD_VALIDATORS[field](field, validation.freeze_value(value))
        for field, value in self.get_changed_fields().items():
            if self.reduction not in _REDUCTIONS_BY_FIELD.get(field, _ALL_REDUCTIONS):
                raise make_invalid_argument_error(
                    field, value, f"does not apply to reduction '{self.reduction}'"
                )
            if self.window is None and field in _SLIDING_WINDOW_FIELDS:
                raise make_invalid_argument_error(field, value, "does not apply without a window")
            if field == "keep_dims" and not (self.window is self.output_size is None):
                raise make_invalid_argument_error(field, value, "applies only to global pooling")
            if math.isinf(self.p) and field in _FINITE_P_FIELDS:
                raise make_invalid_argument_error(field, value, "does not apply to an infinite p")

    def get_changed_fields(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        fields = vars(self)
        return {
            name: fields[name]
            for name, default in FIELD_DEFAULTS.items()
            if fields[name] != default
        }

    @functools.cached_property
    def without_windows(self) -> "Descriptor":
        """The fields that define values. A layer has the same ones for every input shape."""
        descriptor = object.__new__(Descriptor)
        vars(descriptor).update(self.__getstate__(), **_WINDOW_DEFAULTS)
        return descriptor

    def __repr__(self) -> str:
        fields = {
            name: str(value) if isinstance(value, str) else value
            for name, value in self.get_changed_fields().items()
        }
        return f"Descriptor({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        """The equality key. It includes the sign of each zero, because 0.0 == -0.0."""
        numbers = self.gain, self.initial, self.empty, *(self.clamp or ())
        zero_signs = [math.copysign(1, number) for number in numbers if number == 0]
        return *self.get_changed_fields().items(), *zero_signs

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Descriptor) else NotImplemented

    def __hash__(self) -> int:
        return self._hash  # Cached: every call uses the descriptor as a cache key.

    def __getstate__(self) -> dict[str, Any]:
        # Omit the cached hash, which differs between processes.
        return {name: getattr(self, name) for name in FIELD_DEFAULTS}


FIELD_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Descriptor)}

Validator = Callable[[str, Any], object]
EnumMember = TypeVar("EnumMember", bound=StrEnum)


def make_enum_parser(
    enum: type[EnumMember], **aliases: EnumMember
) -> Callable[[str, object], EnumMember]:
    """Return a parser that looks up a member of `enum` by its value or by one of `aliases`."""
    table = {str(item): item for item in enum} | aliases
    return lambda field, value: (
        value if isinstance(value, enum) else validation.lookup_choice(field, value, table)
    )


def _parse_zero_point(field: str, value: object) -> int:
    return validation.parse_int(field, value, -(2**31), 2**31 - 1)


def _make_per_axis_parser(parse: Validator) -> Validator:
    def parse_per_axis(field: str, value: object) -> object:
        if not isinstance(value, tuple):
            return parse(field, value)
        if not 1 <= len(value) <= 3:
            raise make_invalid_argument_error(
                field, value, "must have 1, 2 or 3 entries, one per spatial axis"
            )
        return tuple([parse(field, item) for item in value])

    return parse_per_axis


def _parse_padding(field: str, value: object) -> object:
    if isinstance(value, str):
        return validation.lookup_choice(field, value, _NAMED_PADDINGS)
    if not isinstance(value, tuple):
        return validation.parse_int(field, value)
    return _make_per_axis_parser(lambda field, pair: validation.parse_ints(field, pair, 2))(
        field, value
    )


def _parse_divisor(field: str, value: object) -> int:
    divisor = validation.parse_int(field, value, -(2**31), 2**31)
    if divisor == 0:
        raise make_invalid_argument_error(field, value, "must not be zero")
    return divisor


def _parse_non_nan(field: str, value: object) -> float:
    bound = validation.parse_number(field, value)
    if math.isnan(bound):
        raise make_invalid_argument_error(field, value, "must not be NaN")
    return bound


def _parse_clamp(field: str, value: object) -> tuple[float, float]:
    if not isinstance(value, tuple) or len(value) != 2:
        raise make_invalid_argument_error(field, value, "must be (low, high)")
    low, high = (
        unbounded if bound is None else _parse_non_nan(field, bound)
        for bound, unbounded in zip(value, (-math.inf, math.inf), strict=True)
    )
    if low > high:
        raise make_invalid_argument_error(field, value, "low must not exceed high")
    return low, high


def _parse_quantization(field: str, value: object) -> Quantization:
    if not isinstance(value, Quantization):
        raise make_invalid_argument_error(field, value, "must be a Quantization")
    return value


_NAMED_PADDINGS: dict[str, AutoPadding | int] = {
    "valid": 0,
    "same": AutoPadding.SAME,
    "same_upper": AutoPadding.SAME,
    "same_lower": AutoPadding.SAME_LOWER,
}
_parse_sizes = _make_per_axis_parser(lambda field, size: validation.parse_int(field, size, 1))
_FIELD_VALIDATORS: dict[str, Validator] = {
    "reduction": make_enum_parser(Reduction, avg=Reduction.AVERAGE),
    "layout": make_enum_parser(Layout, NCL=Layout.NCW, NLC=Layout.NWC),
    "window": _parse_sizes,
    "stride": _parse_sizes,
    "dilation": _parse_sizes,
    "padding": _parse_padding,
    "rounding": make_enum_parser(Rounding),
    "output_size": _make_per_axis_parser(
        lambda field, size: None if size is None else validation.parse_int(field, size, 0)
    ),
    "keep_dims": validation.parse_bool,
    "count_padding": validation.parse_bool,
    "divisor": _parse_divisor,
    "gain": lambda field, value: float(_parse_non_nan(field, value)),
    "p": validation.parse_exponent,
    "signed_powers": validation.parse_bool,
    "nan": make_enum_parser(NanRule),
    "initial": _parse_non_nan,
    "empty": validation.parse_number,
    "accumulator": make_enum_parser(Accumulator),
    "integer_rounding": make_enum_parser(IntegerRounding),
    "quantization": _parse_quantization,
    "clamp": _parse_clamp,
    "index_space": make_enum_parser(IndexSpace),
    "missing_index": validation.parse_int,
    "gradient": make_enum_parser(Gradient),
}

_ALL_REDUCTIONS = frozenset(Reduction)
_POWER_REDUCTIONS = {Reduction.LP, Reduction.POWER_MEAN}
_MEAN_REDUCTIONS = {Reduction.AVERAGE, Reduction.L2, Reduction.POWER_MEAN}
_REDUCTIONS_BY_FIELD: dict[str, Collection[Reduction]] = {
    "count_padding": _MEAN_REDUCTIONS | EXTREMUM_REDUCTIONS,
    "divisor": _MEAN_REDUCTIONS,
    "gain": _ALL_REDUCTIONS - EXTREMUM_REDUCTIONS,
    "p": _POWER_REDUCTIONS,
    "signed_powers": _POWER_REDUCTIONS,
    "nan": EXTREMUM_REDUCTIONS,
    "initial": EXTREMUM_REDUCTIONS,
    "accumulator": {Reduction.AVERAGE, Reduction.L2},
    "integer_rounding": {Reduction.AVERAGE},
    "quantization": _ALL_REDUCTIONS - {Reduction.SUM},
    "index_space": EXTREMUM_REDUCTIONS,
    "missing_index": EXTREMUM_REDUCTIONS,
}
_SLIDING_WINDOW_FIELDS = {"stride", "dilation", "padding", "rounding"}
_WINDOW_DEFAULTS = {
    name: FIELD_DEFAULTS[name] for name in (*_SLIDING_WINDOW_FIELDS, "window", "output_size")
}
_FINITE_P_FIELDS = {"count_padding", "divisor", "gain", "signed_powers", "quantization"}
