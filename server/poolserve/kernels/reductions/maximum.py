"""The maximum of a window, with or without its index. A minimum reverses the order first."""

import math

from poolserve_client.core.dtypes import INTEGER_RANGES

from .. import indexing
from ..axes import SymbolicAxis
from ..buffer import TensorBuffer
from ..context import CodegenContext, OutputSlice, State, product, ravel
from ..ir import (
    BF16,
    F16,
    F32,
    I32,
    I64,
    U16,
    U32,
    U64,
    Int,
    Value,
    are_equal,
    as_value,
    call_overloaded_intrinsic,
    concatenate,
    iota,
    maximum,
    minimum,
    select,
)
from ..schedule_config import ColumnStripsSchedule, DirectSchedule, GpuDirectSchedule
from ..spec import OpKind
from .base import InputSlice, Reduction, is_nonempty

_SEQUENTIAL_SCHEDULES = (ColumnStripsSchedule, DirectSchedule, GpuDirectSchedule)


class Max(Reduction):
    def __init__(self, context: CodegenContext) -> None:
        super().__init__(context)
        self.initial = self._reverse_order(
            context.load_scalar_param("initial", self.accumulator_type)
        )
        is_nan_safe = self.accumulator_type.is_float and not self.compute.assume_no_nan
        self.propagates_nan = is_nan_safe and not self.compute.ignores_nan
        # With an initial value, a NaN that is to be ignored is replaced as it is read.
        self.skips_nan = is_nan_safe and self.compute.ignores_nan and not self.compute.has_initial
        if self.compute.kind is OpKind.MAX and not (
            self.accumulator_type.is_float or self.compute.has_initial
        ):
            self.stored_identity = INTEGER_RANGES[self.compute.input_dtype][self.compute.is_minimum]
        if self.skips_nan:
            self.axis_factors[is_nonempty] = self.accumulator_type
        if self.compute.padding_is_zero:
            self.axis_factors[_has_no_padding] = self.accumulator_type

    def get_identity(self, lanes: int) -> State:
        if self.compute.has_initial:
            return (self.initial.broadcast(lanes),)
        if not self.accumulator_type.is_float:
            return (
                as_value(
                    INTEGER_RANGES[self.compute.accumulator_dtype][0], self.accumulator_type, lanes
                ),
            )
        return (as_value(math.nan if self.skips_nan else -math.inf, self.accumulator_type, lanes),)

    def read(self, input_slice: InputSlice) -> State:
        value = self._load(input_slice)
        if self.compute.has_initial and not self.compute.assume_no_nan:
            value = select(self._is_greater(value, self.initial), value, self.initial)
        return (value,)

    def merge(self, earlier: State, later: State) -> State:
        if (
            self.accumulator_type.is_float and self.context.target.uses_gpu_schedules
        ):  # One instruction, not four.
            name = "maximumnum" if self.compute.ignores_nan else "maximum"
            return (call_overloaded_intrinsic(name, earlier[0], later[0]),)
        return (select(self._is_greater(later[0], earlier[0]), later[0], earlier[0]),)

    def write(self, state: State, output_slice: OutputSlice) -> None:
        value, compute = state[0], self.compute
        if compute.assume_no_nan:  # Even a one-element window needs a comparison.
            value = maximum(self.initial, value)
        if self.skips_nan:  # The identity is NaN, but an empty window's maximum is not.
            value = select(
                self.context.multiply_axis_factors(is_nonempty, output_slice, self.accumulator_type)
                > 0,
                value,
                -math.inf,
            )
        if compute.magnitude_sign < 0:
            value = -value
        value = self._reverse_order(value)
        if compute.has_scales:  # Dequantization is monotonic, so it can come last.
            value = self.dequantize(value, F32)
        if compute.padding_is_zero:
            has_no_padding = (
                self.context.multiply_axis_factors(
                    _has_no_padding, output_slice, self.accumulator_type
                )
                > 0
            )
            is_beyond_zero = value > 0 if compute.is_minimum else value < 0
            if self.skips_nan:
                is_beyond_zero |= value.is_nan()
            value = select(~has_no_padding & is_beyond_zero, 0, value)
        self.store(value, output_slice)

    def _load(self, input_slice: InputSlice) -> Value:
        value = self.load_input(input_slice)
        if self.compute.magnitude_sign:
            return abs(value) if self.compute.magnitude_sign > 0 else -abs(value)
        return self._reverse_order(value)

    def _reverse_order(self, value: Value) -> Value:
        """For a minimum, map the dtype onto itself in reverse order. The map is its own inverse."""
        if not self.compute.is_minimum:
            return value
        if value.type.is_float:
            return -value
        lowest, highest = INTEGER_RANGES[self.compute.accumulator_dtype]
        return value ^ (lowest ^ highest)

    def _is_greater(self, candidate: Value, current_max: Value) -> Value:
        greater = candidate > current_max
        if self.propagates_nan:
            return greater | candidate.is_nan()
        return greater | current_max.is_nan() if self.skips_nan else greater


class PackedMax(Max):
    """A GPU's maximum of 8-bit or 16-bit elements, as 16-bit floats that pair up in a register.

    The state holds the bits. An integer is stored as its distance from the lowest value, which as
    a float16 is a subnormal number in the same order. A vector of bytes holds its even lanes first.
    """

    def __init__(self, context: CodegenContext) -> None:
        super().__init__(context)
        self._sign_bit = 0x80 if self.compute.input_dtype == "int8" else 0

    def get_identity(self, lanes: int) -> State:
        lowest = {"float16": 0xFC00, "bfloat16": 0xFF80}.get(self.compute.input_dtype, 0)
        return (as_value(0x7FFF if self.skips_nan else lowest, U16, lanes),)

    def read(self, input_slice: InputSlice) -> State:
        stored = self.load_stored(input_slice)
        if stored.type == U16:
            return (stored,)
        if stored.lanes == 2:
            pair = stored.bitcast(U16).cast(U32)
            parts = [pair | pair << 8]
        else:
            words = stored.bitcast(U32)
            parts = [words, words >> 8]
        return ((concatenate(parts) & 0x00FF00FF ^ self._sign_bit * 0x00010001).bitcast(U16),)

    def merge(self, earlier: State, later: State) -> State:
        (lhs,), (rhs,) = earlier, later
        if self.context.target.has_packed_16_bit_floats:
            type = BF16 if self.compute.input_dtype == "bfloat16" else F16
            name = "maximumnum" if self.compute.ignores_nan else "maximum"
            return (
                call_overloaded_intrinsic(name, lhs.bitcast(type), rhs.bitcast(type)).bitcast(U16),
            )
        return (select(self._is_greater(self.input.decode(rhs), self.input.decode(lhs)), rhs, lhs),)

    def write(self, state: State, output_slice: OutputSlice) -> None:
        (bits,), type = state, self.input.memory.type
        if type == U16:
            stored = bits
        elif bits.lanes == 2:
            word = bits.bitcast(U32)
            stored = ((word | word >> 8).cast(U16) ^ self._sign_bit * 0x0101).bitcast(type)
        else:
            words, count = bits.bitcast(U32), bits.lanes // 4
            even, odd = words.shuffle(range(count)), words.shuffle(range(count, 2 * count))
            stored = ((even | odd << 8) ^ self._sign_bit * 0x01010101).bitcast(type)
        super().write((self.input.decode(stored).cast(self.accumulator_type),), output_slice)


class ArgMax(Max):
    """Selects the first of equal elements, or the last NaN. Positions are unsigned: -1 is last."""

    def __init__(self, context: CodegenContext) -> None:
        super().__init__(context)
        self.indices = context.get_buffer(2, "int64")
        self.position_type = U64 if self.compute.has_wide_positions else U32
        # Elements that arrive in order need no tie-break, unless one may be NaN.
        is_nan_safe = self.propagates_nan or self.skips_nan
        self.is_in_order = isinstance(context.schedule, _SEQUENTIAL_SCHEDULES) and not is_nan_safe

    def get_outputs(self) -> list[TensorBuffer]:
        return [self.output, self.indices]

    def get_identity(self, lanes: int) -> State:
        return (*super().get_identity(lanes), as_value(-1, self.position_type, lanes))

    def read(self, input_slice: InputSlice) -> State:
        value = self._load(input_slice)
        position = as_value(input_slice.position, self.position_type)
        if position.lanes == 1 and are_equal(self.context.channels, 1) is True:  # Adjacent columns.
            position = position + iota(input_slice.lanes, self.position_type)
        position = position.broadcast(input_slice.lanes)
        if not self.compute.has_initial:
            return value, position
        is_selected = self._is_greater(value, self.initial)
        return select(is_selected, value, self.initial), select(is_selected, position, -1)

    def merge(self, earlier: State, later: State) -> State:
        (current_max, current_position), (value, position) = earlier, later
        if self.is_in_order:
            return maximum(current_max, value), select(
                value > current_max, position, current_position
            )
        comes_first = position < current_position
        is_selected = (value > current_max) | (value.equals(current_max) & comes_first)
        if self.propagates_nan:
            is_selected = is_selected | (value.is_nan() & ~(current_max.is_nan() & comes_first))
        elif self.skips_nan:
            is_selected = is_selected | (current_max.is_nan() & (~value.is_nan() | comes_first))
        return select(is_selected, value, current_max), select(
            is_selected, position, current_position
        )

    def write(self, state: State, output_slice: OutputSlice) -> None:
        super().write(state[:1], output_slice)
        position = state[1].cast(I64 if self.compute.has_wide_positions else I32)
        if self.is_in_order and not self.compute.has_initial:  # For a tie with the identity.
            position = select(
                position < 0, self._get_first_position(output_slice, position), position
            )
        index = indexing.encode_index(self.context, position, output_slice)
        missing = self.context.load_scalar_param("missing_index", I64)
        self.indices.store(output_slice.offset, select(position < 0, missing, index))

    def _get_first_position(self, output_slice: OutputSlice, reference: Value) -> Value:
        """Return the position of the window's first in-bounds element, or -1."""
        axes, type = self.context.axes, reference.type
        taps = [axis.get_taps(i) for axis, i in zip(axes, output_slice.coordinates, strict=True)]
        sizes = [as_value(axis.input_size, type) for axis in axes]
        first = as_value(ravel([as_value(each.first, type) for each in taps], sizes), type)
        if isinstance(self.context.schedule, ColumnStripsSchedule):  # It has no empty window.
            return first
        element_count = product([minimum(axis_taps.length, 1) for axis_taps in taps])
        return select(as_value(element_count, type) > 0, first, -1)


def _has_no_padding(axis: SymbolicAxis, index: Int) -> Int:
    return as_value(axis.get_taps(index).length >= axis.count_padded_taps(index), I32)
