"""Integer sums and averages, exact for any window."""

from poolserve_client.core.descriptor import IntegerRounding

from ..context import CodegenContext, OutputSlice, State
from ..gpu_arithmetic import divide_to_nearest_integer
from ..ir import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U64,
    Value,
    as_value,
    call_overloaded_intrinsic,
    maximum,
    minimum,
    select,
)
from ..spec import Divisor
from .base import InputSlice, Reduction


class IntegerSum(Reduction):
    """`compute.accumulator_dtype` is wide enough for the largest sum."""

    def __init__(self, context: CodegenContext) -> None:
        super().__init__(context)
        self.stored_identity = None if self.compute.has_zero_points else 0

    def get_identity(self, lanes: int) -> State:
        return (as_value(0, self.accumulator_type, lanes),)

    def read(self, input_slice: InputSlice) -> State:
        value = self.load_input(input_slice)
        if self.compute.has_zero_points:
            value = value - self.context.load_scalar_param(
                "input_zero_point", self.accumulator_type
            )
        return (value,)

    def merge(self, earlier: State, later: State) -> State:
        return tuple(a + b for a, b in zip(earlier, later, strict=True))

    def write(self, state: State, output_slice: OutputSlice) -> None:
        if self.compute.divisor is Divisor.NONE:
            self.store(state[0].cast(I64), output_slice)
            return
        (total,), divisor = state, self.get_divisor(output_slice)
        count = maximum(abs(divisor), 1)
        is_nearest = self.compute.rounding == IntegerRounding.NEAREST
        if self.compute.rounding == IntegerRounding.FIXED_POINT:
            mean = _compute_fixed_point_mean(total.cast(I64), count.cast(I64)).cast(
                self.accumulator_type
            )
        elif self.context.target.uses_gpu_schedules and self.compute.has_small_sums and is_nearest:
            mean = divide_to_nearest_integer(
                total, self._get_nonzero_divisor(output_slice), self.context.target
            )
        else:
            magnitude = self._divide(abs(total) + self._get_rounding_bias(count), count)
            mean = select((total < 0) ^ (divisor < 0), -magnitude, magnitude)
        if self.compute.has_zero_points:
            mean = mean + self.context.load_scalar_param("output_zero_point", self.accumulator_type)
        self.store(mean, output_slice)

    def _get_nonzero_divisor(self, output_slice: OutputSlice) -> Value:
        """Return the divisor as a float32. An empty window sums to 0, so any divisor will do."""
        if (counter := self.count_taps) is None:
            return as_value(self.context.divisor, F32)
        return self.context.multiply_axis_factors(
            lambda axis, index: maximum(counter(axis, index), 1), output_slice, F32
        )

    def _get_rounding_bias(self, count: Value) -> Value | int:
        return count >> 1 if self.compute.rounding == IntegerRounding.NEAREST else 0

    def _divide(self, total: Value, count: Value) -> Value:
        is_constant = self.compute.divisor is Divisor.FIXED and isinstance(
            self.context.divisor, int
        )
        if is_constant or self.accumulator_type == I64:
            return total // count
        # No CPU divides integer vectors. A float quotient of such small integers is exact.
        float_type = F32 if self.compute.fits_float32 else F64
        return (
            (total.cast(float_type) / count.cast(float_type)).cast(I32).cast(self.accumulator_type)
        )


class Int64Sum(IntegerSum):
    """A sum of int64 needs more than 64 bits, so the high and low words are summed separately."""

    LOW_WORD_MASK = 2**32 - 1

    def get_identity(self, lanes: int) -> State:
        return super().get_identity(lanes) * 2

    def read(self, input_slice: InputSlice) -> State:
        (value,) = super().read(input_slice)
        return value >> 32, value & self.LOW_WORD_MASK

    def write(self, state: State, output_slice: OutputSlice) -> None:
        divisor = self.get_divisor(output_slice)
        high, low = state[0] + (state[1] >> 32), state[1] & self.LOW_WORD_MASK
        is_below_zero = high < 0
        high = select(is_below_zero, ~high, high).cast(U64)
        low = select(is_below_zero, 2**32 - low, low).cast(U64)
        count = maximum(abs(divisor), 1).cast(U64)
        remainder = ((high % count) << 32) + low + self._get_rounding_bias(count)
        magnitude = (minimum(high // count, 2**31) << 32) + remainder // count
        is_negative = is_below_zero ^ (divisor < 0)
        magnitude = minimum(magnitude, is_negative.cast(U64) + (2**63 - 1)).cast(I64)
        self.store(select(is_negative, -magnitude, magnitude), output_slice)


def _compute_fixed_point_mean(total: Value, count: Value) -> Value:
    exponent = 64 - call_overloaded_intrinsic("ctlz", count - 1, as_value(0, BOOL))
    multiplier = (as_value(2**30 + 1, I64) << exponent) // count
    shift = exponent + 30
    return (total * multiplier + (1 << (shift - 1))) >> shift
