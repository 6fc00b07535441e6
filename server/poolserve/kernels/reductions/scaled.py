"""Sums and gradients that stay in range wherever the result does, one element at a time.

A window is divided by its largest magnitude before the powers are taken, as in LAPACK's norms.
That is slow, so it normally runs only after a plain kernel has overflowed or underflowed. It then
replaces only the outputs that are wrong, and the others keep their bits whatever the batch holds.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from ..axes import Taps
from ..buffer import TensorBuffer
from ..context import CodegenContext, Coordinates, OutputSlice, State
from ..ir import Value, Variable, as_value, if_then, loop, maximum, minimum, select
from ..power import raise_to_power
from .float_sum import FloatSum
from .gradients import compute_slope
from .masked import Mask

# Relative differences below these are the plain kernel's rounding errors.
_TOLERANCES = {"float16": 2**-9, "bfloat16": 2**-6, "float32": 2**-18, "float64": 2**-47}


class ScaledSum(FloatSum):
    def __init__(self, context: CodegenContext) -> None:
        super().__init__(context)
        self._mask = Mask(self) if self.compute.is_masked else None

    def emit_element(self, output_slice: OutputSlice) -> None:
        """Compute and store the element at `output_slice`."""
        if not self.compute.repairs:
            output_slice = self._exclude_absent_elements(output_slice)
            self.store(self._compute_result(output_slice), output_slice)
            return
        plain = self.output.load(output_slice.offset).cast(self.accumulator_type)
        is_suspect = ~self.is_in_trusted_range(plain)
        if self.compute.has_clamp:  # The clamp hides an infinity.
            for bound in ("clamp_min", "clamp_max"):
                limit = self.context.load_scalar_param(bound, self.accumulator_type)
                is_suspect |= (
                    abs(plain - limit) <= abs(limit) * _TOLERANCES[self.compute.output_dtype]
                )
        with if_then(is_suspect):
            output_slice = self._exclude_absent_elements(output_slice)
            value = self._compute_result(output_slice)
            self._replace_if_wrong(plain, value, abs(value), output_slice)

    def _exclude_absent_elements(self, output_slice: OutputSlice) -> OutputSlice:
        if not (self._mask and self.compute.counts_absent_elements):
            return output_slice
        zero = as_value(0, self._mask.count_type)
        count = Variable([zero])
        for coordinates in _iterate_taps(self._get_taps(output_slice)):
            count.set([count.get()[0] + self._select_present(output_slice, coordinates, zero, 1)])
        return self._mask.exclude_elements(output_slice, count.get()[0])

    def _select_present(
        self, output_slice: OutputSlice, coordinates: Coordinates, value: Value, absent_value: float
    ) -> Value:
        """Return `value`, or `absent_value` if the element at `coordinates` is masked."""
        if self._mask is None:
            return value
        position = self.context.get_input_position(coordinates)
        return select(self._mask.load(output_slice.plane, position, 1), value, absent_value)

    def _compute_result(self, output_slice: OutputSlice) -> Value:
        scale, total = self._sum_scaled_powers(output_slice)
        return raise_to_power(self.apply_divisor_and_gain(total, output_slice), self.root) * scale

    def _sum_scaled_powers(self, output_slice: OutputSlice) -> tuple[Value, Value]:
        def load(coordinates: Coordinates) -> Value:
            value = self._load_at(self.input, output_slice, coordinates)
            has_quantization = self.compute.has_scales or self.compute.has_zero_points
            return (
                self.dequantize(value, self.accumulator_type) if has_quantization else value
            ).cast(self.accumulator_type)

        def read(coordinates: Coordinates) -> State:
            value = load(coordinates) / scale
            term = raise_to_power(
                value if self.compute.has_signed_powers else abs(value), self.power
            )
            return (self._select_present(output_slice, coordinates, term, -0.0),)

        scale = self._find_scale(output_slice, load)
        return scale, self.fold_window(self._get_taps(output_slice), 1, read)[0]

    def _find_scale(self, output_slice: OutputSlice, load: Callable[[Coordinates], Value]) -> Value:
        if (
            self.compute.power == 1
        ):  # A power of two changes no digit, so terms still cancel exactly.
            return as_value(2.0**64, self.accumulator_type)
        is_positive = self.compute.power > 0
        identity = 0 if is_positive else math.inf
        extreme = Variable([as_value(identity, self.accumulator_type)])
        for coordinates in _iterate_taps(self._get_taps(output_slice)):
            select_extreme = maximum if is_positive else minimum
            magnitude = self._select_present(
                output_slice, coordinates, abs(load(coordinates)), identity
            )
            extreme.set([select_extreme(extreme.get()[0], magnitude)])
        (scale,) = extreme.get()
        return select((scale > 0) & (scale < math.inf), scale, 1)

    def _replace_if_wrong(
        self, plain: Value, value: Value, magnitude: Value, output_slice: OutputSlice
    ) -> None:
        is_close = abs(plain - value) <= magnitude * _TOLERANCES[self.compute.output_dtype]
        with if_then(~(is_close & (magnitude < math.inf))):
            self.store(value, output_slice)

    def _get_taps(self, output_slice: OutputSlice) -> list[Taps]:
        pairs = zip(self.context.axes, output_slice.coordinates, strict=True)
        return [axis.get_taps(index)._replace(max_unroll=0) for axis, index in pairs]

    def _load_at(
        self, buffer: TensorBuffer, output_slice: OutputSlice, coordinates: Coordinates
    ) -> Value:
        return buffer.load(
            self.context.get_input_offset(output_slice.plane, coordinates, output_slice.channel)
        )


class ScaledSumGradScale(ScaledSum):
    """Backward pass 1: each window's scale, and grad_y times its factor of the derivative."""

    def emit_element(self, output_slice: OutputSlice) -> None:
        context, (scale, total) = self.context, self._sum_scaled_powers(output_slice)
        grad_y = (
            context.get_buffer(2, self.compute.input_dtype, read_only=True)
            .load(output_slice.offset)
            .cast(self.accumulator_type)
        )
        gradient = self.apply_divisor_and_gain(grad_y, output_slice) * raise_to_power(
            self.apply_divisor_and_gain(total, output_slice), self.root - 1
        )
        self.store(
            select(total.equals(0), 0, gradient) if self.compute.guards_zero else gradient,
            output_slice,
        )
        context.get_buffer(3, self.compute.output_dtype).store(output_slice.offset, scale)


class ScaledSumGradAccumulate(ScaledSum):
    """Backward pass 2: sums each covering window's gradient times the slope at x over its scale."""

    def __init__(self, context: CodegenContext) -> None:
        super().__init__(context)
        self._x = context.get_buffer(2, self.compute.output_dtype, read_only=True)
        self._scales = context.get_buffer(3, self.compute.input_dtype, read_only=True)

    def get_identity(self, lanes: int) -> State:
        return (
            as_value(0, self.accumulator_type, lanes),
        ) * 2  # The sum, and the sum of magnitudes.

    def merge(self, earlier: State, later: State) -> State:
        return tuple(a + b for a, b in zip(earlier, later, strict=True))

    def emit_element(self, output_slice: OutputSlice) -> None:
        x = self._x.load(output_slice.offset).cast(self.accumulator_type)

        def read(coordinates: Coordinates) -> State:
            slope = compute_slope(x / self._load_at(self._scales, output_slice, coordinates), self)
            term = self._load_at(self.input, output_slice, coordinates) * slope
            return term, abs(term)

        total, magnitude = self.fold_window(self._get_taps(output_slice), 1, read)
        if self.compute.guards_zero:  # As in the plain kernel, a NaN slope survives a zero sum.
            is_ordinary = (abs(x) > 0) & (abs(x) < math.inf)
            total = total + 0 * compute_slope(select(is_ordinary, x / abs(x), x), self)
        if self.compute.repairs:
            plain = self.output.load(output_slice.offset).cast(self.accumulator_type)
            self._replace_if_wrong(plain, total, magnitude, output_slice)
        else:
            self.store(total, output_slice)


def _iterate_taps(taps: Sequence[Taps], outer: Coordinates = ()) -> Iterator[Coordinates]:
    if len(outer) == len(taps):
        yield outer
        return
    first, length, step, *_ = taps[len(outer)]
    for index in loop(0, length):
        yield from _iterate_taps(taps, (*outer, first + index * step))
