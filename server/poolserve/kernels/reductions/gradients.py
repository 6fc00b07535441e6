"""Gradients.

Each element of x gathers from the windows that cover it. No two threads add to one address, so the
result is deterministic.
"""

from collections.abc import Callable

from ..axes import Taps
from ..context import CodegenContext, OutputSlice, State, ravel
from ..indexing import encode_index
from ..ir import I64, Int, Type, Value, as_value, select
from ..power import raise_to_power
from .base import InputSlice
from .float_sum import FloatSum


class SumGradScale(FloatSum):
    """Backward pass 1: multiply grad_y by each window's factor of the derivative."""

    def __init__(self, context: CodegenContext) -> None:
        super().__init__(context)
        self.grad_y = context.get_buffer(2, self.compute.input_dtype, read_only=True)

    def read(self, input_slice: InputSlice) -> State:
        return (
            self.get_identity(input_slice.lanes)
            if self.compute.is_linear
            else super().read(input_slice)
        )

    def fold(
        self, taps: Taps, lanes: int, read: Callable[[Int], State], start: State | None = None
    ) -> State:
        if self.compute.is_linear:
            return self.get_identity(lanes)
        return super().fold(taps, lanes, read, start)

    def write(self, state: State, output_slice: OutputSlice) -> None:
        gradient = self.apply_divisor_and_gain(
            self.grad_y.load(output_slice.offset, output_slice.lanes).cast(self.accumulator_type),
            output_slice,
        )
        if not self.compute.is_linear:
            gradient = gradient * raise_to_power(
                self.apply_divisor_and_gain(state[0], output_slice), self.root - 1
            )
            if self.compute.guards_zero:
                is_guarded = state[0].equals(0)
                if self.compute.power == 1 and self.compute.has_signed_powers:
                    is_guarded |= state[0].is_nan()  # PyTorch multiplies by sign(NaN), which is 0.
                gradient = select(is_guarded, 0, gradient)
        self.store(gradient + 0.0, output_slice)  # Pass 2 reads -0.0 as "not covered".


class SumGradAccumulate(FloatSum):
    """Backward pass 2: sum the covering windows' gradients, times the element's own factor."""

    def __init__(self, context: CodegenContext) -> None:
        super().__init__(context)
        self.x = context.get_buffer(2, self.compute.output_dtype, read_only=True)

    def read(self, input_slice: InputSlice) -> State:
        # With a divisor or a gain, this reads grad_y itself and there is no pass 1.
        window = OutputSlice(input_slice.offset, input_slice.lanes, 0, input_slice.coordinates)
        return (
            self.apply_divisor_and_gain(
                self.input.load(input_slice.offset, input_slice.lanes), window
            ),
        )

    def write(self, state: State, output_slice: OutputSlice) -> None:
        total = state[0] + 0.0
        if not self.compute.is_linear:
            x = self.x.load(output_slice.offset, output_slice.lanes).cast(self.accumulator_type)
            total = total * compute_slope(x, self)
            if not self.compute.guards_zero:  # An uncovered element ignores its slope.
                bits = Type("u", self.accumulator_type.bits)
                is_uncovered = state[0].bitcast(bits).equals(self.get_identity(1)[0].bitcast(bits))
                total = select(is_uncovered, 0, total)
        self.store(total, output_slice)


class MaxGrad(FloatSum):
    """The gradient of a maximum: the sum of grad_y over the windows that selected the element."""

    def __init__(self, context: CodegenContext) -> None:
        super().__init__(context)
        dtype = self.compute.input_dtype if self.compute.all_ties else "int64"
        self.maxima_or_indices = context.get_buffer(2, dtype, read_only=True)
        self.x = context.get_buffer(3, self.compute.input_dtype, read_only=True)

    def read(self, input_slice: InputSlice) -> State:
        output_slice = input_slice.output_slice
        assert output_slice is not None
        if self.compute.all_ties:
            own_value = self.x.load(output_slice.offset, output_slice.lanes)
        else:
            sizes = [axis.input_size for axis in self.context.axes]
            position = as_value(ravel(output_slice.coordinates, sizes), I64)
            window = output_slice._replace(coordinates=input_slice.coordinates)
            own_value = encode_index(self.context, position, window)
        is_selected = self.maxima_or_indices.load(input_slice.offset, input_slice.lanes).equals(
            own_value
        )
        return (select(is_selected, self.input.load(input_slice.offset, input_slice.lanes), 0),)

    def write(self, state: State, output_slice: OutputSlice) -> None:
        total = state[0] + 0.0
        if self.compute.magnitude_sign:
            total = total * _get_sign(self.x.load(output_slice.offset, output_slice.lanes))
        self.store(total, output_slice)


def compute_slope(x: Value, reduction: FloatSum) -> Value:
    """Return the derivative of `x ** reduction.power`, divided by the exponent."""
    exponent = reduction.power - 1
    return (
        raise_to_power(x, exponent)
        if reduction.compute.has_signed_powers
        else _get_sign(x) * raise_to_power(abs(x), exponent)
    )


def _get_sign(x: Value) -> Value:
    return (x > 0).cast(x.type) - (x < 0).cast(x.type)
