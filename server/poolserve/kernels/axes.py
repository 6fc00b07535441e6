"""The elements that a window reads along one axis, as expressions inside the kernel."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .ir import (
    I64,
    Condition,
    Int,
    Value,
    Variable,
    are_equal,
    as_value,
    ceil_div,
    if_else,
    maximum,
    minimum,
    while_loop,
)

MAX_UNROLLED_TAPS = 8


class Taps(NamedTuple):
    """`length` indices that start at `first` and are `step` apart."""

    first: Int
    length: Int
    step: Int = 1
    max_unroll: int = MAX_UNROLLED_TAPS


@dataclasses.dataclass(frozen=True)
class SymbolicAxis:
    """A `geometry.Axis` whose fields may be run-time values."""

    input_size: Int
    output_size: Int
    window: Int
    stride: Int
    dilation: Int
    pad_begin: Int
    pad_end: Int

    @property
    def input_extent(self) -> Int:
        return self.input_size

    @property
    def output_extent(self) -> Int:
        return self.output_size

    @property
    def span(self) -> Int:
        return (self.window - 1) * self.dilation + 1

    @property
    def is_adaptive(self) -> bool:
        return are_equal(self.stride, 0) is True

    @property
    def is_dense(self) -> bool:
        return are_equal(self.dilation, 1) is True

    def get_start(self, index: Int) -> Int:
        """Return the first index of a window. It may be in the padding."""
        if self.is_adaptive:
            return index * self.input_size // self.output_size
        return index * self.stride - self.pad_begin

    def get_stop(self, index: Int) -> Int:
        if self.is_adaptive:
            return ceil_div((index + 1) * self.input_size, self.output_size)
        return self.get_start(index) + self.span

    def get_taps(self, index: Int) -> Taps:
        """Return the in-bounds taps of a window."""
        start = self.get_start(index)
        if self._is_always_in_bounds():
            return Taps(start, self.window, self.dilation)
        if self.is_dense:
            return Taps(maximum(start, 0), maximum(self.count_in_bounds_taps(index), 0))
        skipped = self._count_taps_below(0, start)
        count = self._count_taps_below(self.input_size, start) - skipped
        return Taps(start + skipped * self.dilation, count, self.dilation)

    def count_in_bounds_taps(self, index: Int) -> Int:
        """Return the in-bounds tap count. It is negative for a window far outside the input."""
        if not self.is_dense:
            return self.get_taps(index).length
        return minimum(self.get_stop(index), self.input_size) - maximum(self.get_start(index), 0)

    def count_padded_taps(self, index: Int) -> Int:
        """Return the tap count including the padding, but not any overhang beyond it."""
        if not self.is_dense:
            return self._count_taps_below(self.input_size + self.pad_end, self.get_start(index))
        return minimum(self.get_stop(index), self.input_size + self.pad_end) - self.get_start(index)

    def get_input_range(self, first: Int, last: Int) -> tuple[Int, Int]:
        """Return the start and stop of the inputs that outputs `first` to `last` read."""
        return maximum(self.get_start(first), 0), minimum(self.get_stop(last), self.input_size)

    def count_inputs(self, output_count: Int) -> Int:
        """Return an upper bound on the input range of `output_count` adjacent outputs."""
        if self.is_adaptive:
            return minimum(
                ceil_div(output_count * self.input_extent, self.output_extent) + 1,
                self.input_extent,
            )
        return minimum((output_count - 1) * self.stride + self.span, self.input_size)

    def _count_taps_below(self, limit: Int, start: Int) -> Int:
        return minimum(ceil_div(maximum(limit - start, 0), self.dilation), self.window)

    def _is_always_in_bounds(self) -> bool:
        fields = (
            self.input_size,
            self.output_size,
            self.window,
            self.stride,
            self.dilation,
            self.pad_begin,
        )
        if self.is_adaptive or not all(isinstance(field, int) for field in fields):
            return False
        return bool(self.pad_begin <= 0) and bool(
            self.get_stop(self.output_size - 1) <= self.input_size
        )


class TransposedAxis(SymbolicAxis):
    """The axis of a gradient kernel: each element of x reads the windows that cover it."""

    def __post_init__(self) -> None:
        _ = self._dilation_period  # Emitted here, outside every loop.

    @functools.cached_property
    def _dilation_period(self) -> tuple[Int, Int]:
        return (1, 0) if self.is_dense else _invert_stride(self.stride, self.dilation)

    @property
    def input_extent(self) -> Int:
        return self.output_size

    @property
    def output_extent(self) -> Int:
        return self.input_size

    def get_taps(self, index: Int) -> Taps:
        """Return the windows that have a tap at `index`.

        With dilation, these are the solutions of `window * stride = index + pad_begin` modulo
        `dilation`. They are `period` apart, and exist if the gcd divides the right-hand side.
        """
        first, stop = self._get_window_range(index)
        if self.is_dense:
            return Taps(first, maximum(stop - first, 0))
        period, inverse = self._dilation_period
        gcd, padded_index = self.dilation // period, maximum(index + self.pad_begin, 0)
        offset = padded_index % self.stride  # Within the last window that starts by `index`.
        solution = padded_index // self.stride + _multiply_modulo(offset // gcd, inverse, period)
        first += maximum(solution - first, 0) % period
        has_solution = 1 - minimum(offset % gcd, 1)
        return Taps(first, has_solution * ceil_div(maximum(stop - first, 0), period), period)

    def get_input_range(self, first: Int, last: Int) -> tuple[Int, Int]:
        last_first, last_stop = self._get_window_range(last)
        stop = minimum(maximum(last_first, last_stop), self.output_size)
        return self._get_window_range(first)[0], stop

    def _get_window_range(self, index: Int) -> tuple[Int, Int]:
        """Return the start and stop of the windows whose span contains `index`."""
        if self.is_adaptive:
            first = index * self.output_size // self.input_size
            return first, ceil_div((index + 1) * self.output_size, self.input_size)
        padded_index = index + self.pad_begin
        first = ceil_div(maximum(padded_index - self.span + 1, 0), self.stride)
        return first, minimum(
            maximum(padded_index + self.stride, 0) // self.stride, self.output_size
        )

    def count_inputs(self, output_count: Int) -> Int:
        if self.is_adaptive:
            return super().count_inputs(output_count)
        return minimum((output_count + self.span - 2) // self.stride + 1, self.output_size)


def _invert_stride(stride: Int, dilation: Int) -> tuple[Int, Int]:
    """Return `dilation / gcd`, and the inverse of `stride / gcd` modulo that."""
    if isinstance(stride, int) and isinstance(dilation, int):
        gcd = math.gcd(stride, dilation)
        return dilation // gcd, pow(stride // gcd, -1, dilation // gcd)
    type = next(size.type for size in (stride, dilation) if isinstance(size, Value))
    # The extended Euclidean algorithm: two remainders, and the coefficient of `stride` in each.
    state = Variable([as_value(number, type) for number in (stride, dilation, 1, 0)])
    with while_loop(lambda: state.get()[1] > 0):
        previous, current, previous_coefficient, coefficient = state.get()
        next_coefficient = previous_coefficient - previous // current * coefficient
        state.set([current, previous % current, coefficient, next_coefficient])
    gcd_value, _, coefficient, _ = state.get()
    period = dilation // gcd_value
    return period, (coefficient + period) % period


def _multiply_modulo(lhs: Int, rhs: Int, modulus: Int) -> Int:
    """Return `lhs * rhs % modulus`. `create_job` keeps the product within 64 bits."""
    if not isinstance(lhs, Value):
        return lhs * rhs % modulus
    return (lhs.cast(I64) * as_value(rhs, I64) % as_value(modulus, I64)).cast(lhs.type)


def branch_on_interior(axes: tuple[SymbolicAxis, ...], taps: list[Taps]) -> Iterator[list[Taps]]:
    """Emit the loop body twice: for interior windows, with constant tap counts, and for others."""
    full_taps, conditions = [], []
    for axis, axis_taps in zip(axes, taps, strict=True):
        is_small = isinstance(axis.window, int) and axis.window <= MAX_UNROLLED_TAPS
        if is_small and not (axis.is_adaptive or isinstance(axis, TransposedAxis)):
            conditions.append(are_equal(axis_taps.length, axis.window))
            full_taps.append(axis_taps._replace(length=axis.window))
        else:
            full_taps.append(axis_taps)
    is_interior: Condition = True
    for condition in conditions:
        is_interior = condition if is_interior is True else is_interior & condition
    for outcome in if_else(is_interior):
        yield full_taps if outcome else taps
