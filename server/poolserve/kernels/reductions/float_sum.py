"""root(gain * sum(x ** power) / divisor): averages and norms."""

import math
from collections.abc import Callable

from poolserve_client.core.descriptor import Accumulator

from ..axes import Taps
from ..buffer import round_to_float16
from ..context import CodegenContext, OutputSlice, State
from ..gpu_arithmetic import divide_by_count
from ..ir import BOOL, F32, F64, U16, Int, Value, Variable, as_value, loop, minimum, select
from ..power import Exponent, raise_to_power
from ..spec import Divisor, OpKind
from .base import InputSlice, Reduction

BLOCK_TERMS, SPLIT_BLOCK_TERMS = 32, 8


class FloatSum(Reduction):
    def __init__(self, context: CodegenContext) -> None:
        super().__init__(context)
        compute = self.compute
        self.power = self._get_exponent("power", compute.power)
        self.root = self._get_exponent("root", compute.root)
        if (
            compute.kind is OpKind.FLOAT_SUM
            and compute.power == 1
            and self.input.memory.type == U16
        ):
            self.stored_identity = 0x8000 if compute.has_signed_powers else None  # -0.0

    def _get_exponent(self, name: str, value: float) -> Exponent:
        return self.context.load_scalar_param(name, F64) if math.isinf(value) else value

    def get_identity(self, lanes: int) -> State:
        return (
            as_value(-0.0, self.accumulator_type, lanes),
        )  # Unlike +0.0, it changes no bit of any sum.

    def read(self, input_slice: InputSlice) -> State:
        value = self.input.decode(self.load_stored(input_slice))
        if self.compute.has_scales or self.compute.has_zero_points:
            value = self.dequantize(value, self.accumulator_type)
        value = value.cast(self.accumulator_type)
        return (
            raise_to_power(value if self.compute.has_signed_powers else abs(value), self.power),
        )

    def merge(self, earlier: State, later: State) -> State:
        total = earlier[0] + later[0]
        if self.compute.accumulator != Accumulator.ACCURATE:
            total = round_to_float16(total, self.context.target)
        return (total,)

    def write(self, state: State, output_slice: OutputSlice) -> None:
        value = raise_to_power(self.apply_divisor_and_gain(state[0], output_slice), self.root)
        if self.is_in_range:
            is_trusted = self.is_in_trusted_range(value) | ~as_value(
                output_slice.is_in_bounds, BOOL
            )
            for lane in range(value.lanes):
                self.is_in_range.set([self.is_in_range.get()[0] & is_trusted.shuffle([lane])])
        self.store(value, output_slice)

    def is_in_trusted_range(self, value: Value) -> Value:
        """Return whether no intermediate result of `value` can have overflowed or underflowed."""
        if self.compute.power == 1:
            return abs(value) < math.inf
        low, high = (
            self.context.load_scalar_param(name, self.accumulator_type)
            for name in ("min_trusted", "max_trusted")
        )
        return (abs(value) >= low) & (abs(value) < high)

    def apply_divisor_and_gain(self, total: Value, output_slice: OutputSlice) -> Value:
        if self.compute.divisor is not Divisor.NONE:
            divisor = self.get_divisor(output_slice)
            if self.compute.accumulator == Accumulator.FLOAT16:
                divisor = round_to_float16(divisor, self.context.target)
            total = self._divide(total, divisor)
        return (
            total * self.context.load_scalar_param("gain", self.accumulator_type)
            if self.compute.has_gain
            else total
        )

    def _divide(self, total: Value, divisor: Value) -> Value:
        context = self.context
        fixed = context.divisor if self.compute.divisor is Divisor.FIXED else None
        is_power_of_two = isinstance(fixed, int) and fixed.bit_count() == 1  # LLVM multiplies.
        if (
            context.target.uses_gpu_schedules
            and self.accumulator_type == F32
            and not is_power_of_two
        ):
            return divide_by_count(total, divisor, context.target)
        return total / divisor

    def fold(
        self, taps: Taps, lanes: int, read: Callable[[Int], State], start: State | None = None
    ) -> State:
        """Add a long sum in blocks, with Kahan compensation of the rounding between blocks."""
        block_terms = SPLIT_BLOCK_TERMS if self.compute.is_compensated else BLOCK_TERMS
        is_short = isinstance(taps.length, int) and taps.length <= block_terms
        if is_short or not self.context.schedule.use_compensated_sum:
            return super().fold(taps, lanes, read, start)
        accumulator = Variable((*(start or self.get_identity(lanes)), self.get_identity(lanes)[0]))
        for block_start in loop(0, taps.length, block_terms):
            first, count = (
                taps.first + block_start * taps.step,
                minimum(taps.length - block_start, block_terms),
            )
            block, *block_counts = super().fold(
                taps._replace(first=first, length=count), lanes, read
            )
            total, *counts, compensation = accumulator.get()  # A masked sum has a count.
            block = block + compensation
            new_total, *counts = self.merge((total, *counts), (block, *block_counts))
            added = new_total - total
            compensation = (total - (new_total - added)) + (block - added)
            compensation = select(abs(compensation) > 0, compensation, -0.0)  # NaN after infinity.
            accumulator.set((new_total, *counts, compensation))
        return accumulator.get()[:-1]
