"""Arithmetic for GPU kernels, where the direct form would take too many instructions."""

from .ir import (
    F32,
    I32,
    Value,
    as_value,
    call_intrinsic,
    call_overloaded_intrinsic,
    emit_instruction,
    map_lanes,
    select,
)
from .spec import Target

# Adding this to a float32 of magnitude below 2**21 rounds it to an integer in the low bits.
_ROUNDING_CONSTANT = 1.5 * 2.0**23


def divide_by_count(total: Value, count: Value, target: Target) -> Value:
    """Return `total / count` from one reciprocal and one Markstein correction step.

    For an integer `count` below 2**18, no normal quotient is near enough to a rounding boundary
    for the reciprocal's error to matter, so the result is correctly rounded.
    """
    reciprocal = _approximate_reciprocal(count, target).broadcast(total.lanes)
    quotient = total * reciprocal
    remainder = call_overloaded_intrinsic("fma", -quotient, count.broadcast(total.lanes), total)
    corrected = call_overloaded_intrinsic("fma", remainder, reciprocal, quotient)
    return select(abs(remainder) > 0, corrected, quotient)  # Keeps infinities and -0.0.


def divide_to_nearest_integer(total: Value, count: Value, target: Target) -> Value:
    """Return the int32 `total` over the float32 `count`, with halves rounded away from zero.

    The reciprocal is enlarged just enough to break ties. While `abs(total) < MAX_SMALL_SUM`, that
    moves no other quotient across a rounding boundary.
    """
    reciprocal = _approximate_reciprocal(count, target) * (1 + 2.0**-21)
    # If a narrow store takes a float32 result directly, ptxas converts its value instead of
    # truncating its bits. With nonzero low bits in the constant, the subtraction cannot be dropped.
    constant = as_value(_ROUNDING_CONSTANT + 2 * (total.lanes < 4), F32, total.lanes)
    rounded = call_overloaded_intrinsic(
        "fma", total.cast(F32), reciprocal.broadcast(total.lanes), constant
    )
    return rounded.bitcast(I32) - constant.bitcast(I32)


def prevent_folding(value: Value, target: Target) -> Value:
    """Pass whole 32-bit words through a move that LLVM cannot analyze, and that ptxas removes."""
    if not target.is_ptx or value.lanes * value.type.bits % 32:
        return value

    def move(word: Value) -> Value:
        text = f'call i32 asm "mov.b32 $0, $1;", "=r,r"({word.typed_name}) memory(none)'
        return Value(emit_instruction(text), I32)

    return map_lanes(move, value.bitcast(I32)).bitcast(value.type)


def _approximate_reciprocal(value: Value, target: Target) -> Value:
    """Return `1 / value` to within one unit in the last place."""
    if not target.is_ptx:
        return 1 / value
    return map_lanes(lambda lane: call_intrinsic("nvvm.rcp.approx.ftz.f", F32, lane), value)
