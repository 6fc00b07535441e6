"""x ** p, in plain arithmetic: neither a JIT nor NVPTX has a vector `pow`."""

import functools
import math
from typing import cast

from .ir import (
    F64,
    I32,
    I64,
    Condition,
    Type,
    Value,
    Variable,
    as_value,
    call_overloaded_intrinsic,
    if_else,
    maximum,
    minimum,
    select,
)

MAX_SQUARING_EXPONENT = 16

Exponent = float | Value  # A Value is a float64 that is known only at run time.


def raise_to_power(x: Value, p: Exponent) -> Value:
    """Return `x ** p` as C's `pow` does: NaN for a negative `x` unless `p` is an integer.

    The result has the same bits whether `p` is a constant or not.
    """
    if not isinstance(p, Value) and p == 1:
        return x
    result, magnitude = Variable([x]), _get_magnitude(p)
    for is_logarithmic in if_else(is_raised_by_logarithm(p)):
        if is_logarithmic:
            result.set([_apply_sign(x, p, _raise_by_logarithm(abs(x), as_value(p, F64)))])
            continue
        for is_root in if_else((magnitude > 0) & (magnitude < 1)):
            result.set(
                [
                    call_overloaded_intrinsic("sqrt", x)
                    if is_root
                    else _raise_by_squaring(x, magnitude)
                ]
            )
        for is_negative in if_else(p < 0):
            if is_negative:
                result.set([1 / result.get()[0]])
    return result.get()[0]


def is_raised_by_logarithm(p: Exponent) -> Condition:
    """Return whether `raise_to_power` needs its slow method for the exponent `p`."""
    magnitude = _get_magnitude(p)
    is_half = (magnitude >= 0.5) & (magnitude <= 0.5)
    return (is_half | (_is_multiple(p, 1) & (magnitude <= MAX_SQUARING_EXPONENT))) ^ True


def _get_magnitude(p: Exponent) -> Exponent:
    return cast(Exponent, abs(p))


def _is_multiple(p: Exponent, divisor: int) -> Condition:
    if not isinstance(p, Value):
        return p % divisor == 0
    quotient = minimum(abs(p) / divisor, 2.0**53)  # Every larger float64 is an integer.
    return quotient.cast(I64).cast(F64).equals(quotient)


def _apply_sign(x: Value, p: Exponent, magnitude: Value) -> Value:
    """Return `x ** p`, given its `magnitude`."""
    result = Variable([magnitude])
    for is_integer in if_else(_is_multiple(p, 1)):
        if not is_integer:
            result.set([select((x < 0) & (x > -math.inf), math.nan, magnitude)])
            continue
        for is_even in if_else(_is_multiple(p, 2)):
            if not is_even:
                result.set([call_overloaded_intrinsic("copysign", magnitude, x)])
    return result.get()[0]


def _raise_by_squaring(x: Value, p: Exponent) -> Value:
    """Square and multiply, from the highest bit of the integer `p`."""
    bits = p.cast(I32) if isinstance(p, Value) else int(p)
    result, bit_count = Variable([as_value(1, x.type, x.lanes)]), MAX_SQUARING_EXPONENT.bit_length()
    for shift in reversed(range(bit_count)):
        (square,) = result.get()
        square = square * square
        is_set = ((bits >> shift) & 1) > 0
        factor = select(is_set, x, 1) if isinstance(is_set, Value) else x if is_set else 1
        result.set([square * factor])
    return result.get()[0]


def _raise_by_logarithm(x: Value, p: Value) -> Value:
    """Return 2 ** (p * log2(x)). The exponent's integer part is handled apart, for precision."""
    is_double = x.type.bits == 64
    fraction_bits, bias = (52, 1023) if is_double else (23, 127)
    integer = Type("s", x.type.bits)

    is_subnormal = x < 2.0 ** (1 - bias)
    bits = select(is_subnormal, x * 2.0**fraction_bits, x).bitcast(integer)
    integer_exponent = (bits - as_value(math.sqrt(0.5), x.type).bitcast(integer)) >> fraction_bits
    mantissa = (bits - (integer_exponent << fraction_bits)).bitcast(
        x.type
    )  # From sqrt(1/2) to sqrt(2).
    exponent = integer_exponent.cast(I32).cast(x.type)
    exponent = select(is_subnormal, exponent - fraction_bits, exponent)
    exponent = select(x.equals(0), 0, exponent)  # Zero must not raise the underflow flag.
    ratio = (mantissa - 1) / (mantissa + 1)
    series = [2 / math.log(2) / (2 * k + 1) for k in range(11 if is_double else 5)]
    log_mantissa = ratio * _evaluate_polynomial(ratio * ratio, series)

    # With so few bits, the product of `p_high` and the exponent is exact.
    low_bit = 1 << (53 - (fraction_bits - 12))
    p_high = ((p.bitcast(I64) + low_bit // 2) & -low_bit).bitcast(F64)
    high = exponent * p_high.cast(x.type)
    low = exponent * (p - p_high).cast(x.type) + log_mantissa * p.cast(x.type)
    rounding_constant = 1.5 * 2.0**fraction_bits
    nearest = (_clamp_magnitude(high + low, 2 * bias - 4) + rounding_constant) - rounding_constant
    series = [math.log(2) ** k / math.factorial(k) for k in range(14 if is_double else 8)]
    result = _evaluate_polynomial(_clamp_magnitude((high - nearest) + low, 1), series)
    shift = nearest.cast(I32).cast(integer)
    for part in (shift >> 1, shift - (shift >> 1)):  # Two steps reach subnormals and infinity.
        result = result * ((part + bias) << fraction_bits).bitcast(x.type)

    at_zero, at_infinity = (
        select(p > 0, as_value(limit, x.type), other)
        for limit, other in ((0, math.inf), (math.inf, 0))
    )
    result = select(x.equals(0), at_zero, select(x.equals(math.inf), at_infinity, result))
    return select(x.is_nan(), x, result)


def _clamp_magnitude(x: Value, bound: float) -> Value:
    return minimum(maximum(as_value(-bound, x.type), x), bound)


def _evaluate_polynomial(x: Value, coefficients: list[float]) -> Value:
    *lower, highest = coefficients
    start = as_value(highest, x.type)
    return functools.reduce(lambda total, c: total * x + c, reversed(lower), start)
