"""The interface between schedules and reductions, and the epilogue that reductions share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from poolserve_client.core.dtypes import INTEGER_RANGES

from ..axes import SymbolicAxis, Taps
from ..buffer import COMPUTE_TYPES, TensorBuffer
from ..context import AxisFactor, CodegenContext, Coordinates, OutputSlice, State
from ..gpu_arithmetic import prevent_folding
from ..ir import (
    I32,
    I64,
    Int,
    Type,
    Value,
    Variable,
    as_value,
    call_overloaded_intrinsic,
    if_else,
    loop,
    maximum,
    minimum,
    select,
)
from ..spec import Divisor


class InputSlice(NamedTuple):
    """Adjacent elements of the input."""

    offset: Int
    lanes: int
    position: Int  # Within its plane: of each lane, or else of the first.
    output_slice: OutputSlice | None = None  # The output that reads them, if there is only one.
    coordinates: Coordinates = ()  # Of the first lane, where the schedule has them.
    stored: Value | None = None  # Their bits, if the schedule has loaded them already.
    plane: Int | None = None  # Where the schedule has it.


class Reduction(ABC):
    """An initial state (`get_identity`), a step (`read`, then `merge`) and an epilogue (`write`).

    `merge` is associative, so a schedule may group the elements in any way unless
    `compute.is_ordered`. Padding reads as the identity.
    """

    # The bits of an input element that reads as the identity, if it is cheaper to pad with those.
    stored_identity: int | None = None
    is_in_range: Variable | None = None  # If it is set, `write` clears it on a range error.

    def __init__(self, context: CodegenContext) -> None:
        self.context, self.compute = context, context.compute
        self.accumulator_type = COMPUTE_TYPES[self.compute.accumulator_dtype]
        if context.target.uses_gpu_schedules and self.accumulator_type.bits < 32:
            self.accumulator_type = I32  # A GPU has no narrower integer arithmetic.
        self.input = context.get_buffer(0, self.compute.input_dtype, read_only=True)
        self.output = context.get_buffer(1, self.compute.output_dtype)
        self.axis_factors: dict[
            AxisFactor, Type
        ] = {}  # The per-window quantities that `write` uses.
        if self.compute.has_empty:
            self.axis_factors[is_nonempty] = self.accumulator_type
        self.count_taps: AxisFactor | None = _TAP_COUNTERS.get(self.compute.divisor)
        if self.count_taps:
            self.axis_factors[self.count_taps] = self.accumulator_type

    @abstractmethod
    def get_identity(self, lanes: int) -> State: ...

    @abstractmethod
    def read(self, input_slice: InputSlice) -> State: ...

    @abstractmethod
    def merge(self, earlier: State, later: State) -> State: ...

    @abstractmethod
    def write(self, state: State, output_slice: OutputSlice) -> None: ...

    def get_outputs(self) -> list[TensorBuffer]:
        """Return the buffers that `write` stores to."""
        return [self.output]

    def fold(
        self, taps: Taps, lanes: int, read: Callable[[Int], State], start: State | None = None
    ) -> State:
        """Merge `read(index)` over the taps, in order."""
        return self._fold(
            taps,
            lanes,
            lambda tap_index, accumulator: self._accumulate(accumulator, read(tap_index)),
            start,
        )

    def fold_window(
        self, taps: Sequence[Taps], lanes: int, read: Callable[[Coordinates], State]
    ) -> State:
        """Merge over several axes: row by row, or element by element if `is_ordered`."""

        def fold_axis(outer: Coordinates, accumulator: State | None) -> State:
            if len(outer) == len(taps):
                return self._accumulate(accumulator, read(outer))
            axis_taps = taps[len(outer)]
            if self.compute.is_ordered:
                return self._fold(
                    axis_taps, lanes, lambda i, state: fold_axis((*outer, i), state), accumulator
                )
            return self.fold(axis_taps, lanes, lambda i: fold_axis((*outer, i), None))

        return fold_axis((), self.get_identity(lanes) if self.compute.is_ordered else None)

    def _accumulate(self, accumulator: State | None, state: State) -> State:
        return state if accumulator is None else self.merge(accumulator, state)

    def _fold(
        self,
        taps: Taps,
        lanes: int,
        step: Callable[[Int, State | None], State],
        start: State | None,
    ) -> State:
        if isinstance(taps.length, int) and taps.length <= taps.max_unroll:
            for tap in range(taps.length):
                start = step(taps.first + tap * taps.step, start)
            return self.get_identity(lanes) if start is None else start
        total = Variable(self.get_identity(lanes) if start is None else start)
        for index in loop(0, taps.length):
            total.set(step(taps.first + index * taps.step, total.get()))
        return total.get()

    def load_stored(self, input_slice: InputSlice) -> Value:
        """Load elements as the storage type."""
        if input_slice.stored is not None:
            return input_slice.stored
        return self.input.memory.load(input_slice.offset, input_slice.lanes)

    def load_input(self, input_slice: InputSlice) -> Value:
        """Load elements as the accumulator type."""
        value = self.input.decode(self.load_stored(input_slice))
        if (
            self.accumulator_type == I32 != value.type
        ):  # LLVM would otherwise narrow the arithmetic again.
            return prevent_folding(value.cast(I32), self.context.target)
        return value.cast(self.accumulator_type)

    def get_divisor(self, output_slice: OutputSlice) -> Value:
        if self.count_taps:
            return self.context.multiply_axis_factors(
                self.count_taps, output_slice, self.accumulator_type
            )
        return as_value(self.context.divisor, self.accumulator_type)

    def dequantize(self, stored: Value, type: Type) -> Value:
        quantized = stored.cast(I32) - self.context.load_scalar_param("input_zero_point", I32)
        return quantized.cast(type) * self.context.load_scalar_param("input_scale", type)

    def store(self, value: Value, output_slice: OutputSlice) -> None:
        """Apply the empty-window value, the output rounding and the clamp, and store the result."""
        context, compute = self.context, self.compute
        if compute.has_empty:
            has_elements = (
                context.multiply_axis_factors(is_nonempty, output_slice, self.accumulator_type) > 0
            )
            value = select(has_elements, value, context.load_scalar_param("empty", value.type))
        if value.type.is_float and compute.output_dtype in INTEGER_RANGES:
            value = self._quantize(value)
        if compute.has_clamp:
            value = maximum(value, context.load_scalar_param("clamp_min", value.type))
            value = minimum(value, context.load_scalar_param("clamp_max", value.type))
        if value.type.is_float and not (compute.assume_no_nan or compute.has_canonical_nan):
            # Which NaN survives depends on the order of operands, which LLVM may swap.
            value = select(value.is_nan(), math.nan, value)
        for is_in_bounds in if_else(output_slice.is_in_bounds):
            if is_in_bounds:
                self.output.store(output_slice.offset, value.broadcast(output_slice.lanes))

    def _quantize(self, value_to_round: Value) -> Value:
        """Round halves away from zero, add the zero point and saturate. NaN counts as 0."""
        context, compute = self.context, self.compute
        if compute.has_scales:
            value_to_round = value_to_round / context.load_scalar_param(
                "output_scale", value_to_round.type
            )
        float_type = np.dtype(f"f{value_to_round.type.byte_size}").type
        integer_type = I64 if COMPUTE_TYPES[compute.output_dtype].bits > 16 else I32
        bound = float(np.nextafter(float_type(2.0**63), 0)) if integer_type == I64 else 2.0**20
        value_to_round = minimum(
            maximum(select(value_to_round.is_nan(), 0, value_to_round), -bound), bound
        )
        largest_below_half = as_value(
            float(np.nextafter(float_type(0.5), 0)), value_to_round.type, value_to_round.lanes
        )
        quantized = (
            value_to_round
            + call_overloaded_intrinsic("copysign", largest_below_half, value_to_round)
        ).cast(integer_type)
        lowest, highest = INTEGER_RANGES[compute.output_dtype]
        return minimum(
            maximum(
                quantized + context.load_scalar_param("output_zero_point", integer_type), lowest
            ),
            highest,
        )


def count_elements(axis: SymbolicAxis, index: Int) -> Int:
    return axis.get_taps(index).length


def is_nonempty(axis: SymbolicAxis, index: Int) -> Int:
    return minimum(count_elements(axis, index), 1)


_TAP_COUNTERS: dict[Divisor, AxisFactor] = {
    Divisor.IN_BOUNDS: SymbolicAxis.count_in_bounds_taps,
    Divisor.PADDED: SymbolicAxis.count_padded_taps,
}
