"""Reductions over the elements whose mask is true. An absent element reads as the identity."""

from ..context import CodegenContext, OutputSlice, State, product
from ..ir import I32, I64, Int, Type, Value, Variable, are_equal, as_value, if_then, select
from .base import InputSlice, Reduction, count_elements, is_nonempty
from .float_sum import FloatSum
from .integer_sum import Int64Sum, IntegerSum
from .maximum import Max


class Mask:
    """The mask's buffer, and its effect on the per-window factors of `reduction`."""

    def __init__(self, reduction: Reduction) -> None:
        self._context, self._count_taps = reduction.context, reduction.count_taps
        self._bytes = self._context.get_buffer(2, "uint8", read_only=True)
        self.count_type: Type = I64 if reduction.compute.has_wide_positions else I32
        self._factor_types = dict(reduction.axis_factors)
        if reduction.compute.counts_absent_elements:  # Float counts would lose their difference.
            for factor in filter(None, [count_elements, self._count_taps]):
                reduction.axis_factors[factor] = self.count_type

    def load(self, plane: Int, position: Int, lanes: int) -> Value:
        """Return whether each lane is present. In a plane the lanes are pixels, else channels."""
        context = self._context
        is_planar = are_equal(context.channels, 1) is True
        sample = plane // context.planes_per_sample if is_planar else plane
        offset = sample * product([axis.input_size for axis in context.axes]) + position
        return self._bytes.load(offset, lanes if is_planar else 1) > 0

    def exclude_elements(self, output_slice: OutputSlice, absent_count: Value) -> OutputSlice:
        """Return `output_slice` with the factors of windows that lack `absent_count` elements."""
        factors = {}
        for factor, type in self._factor_types.items():
            if factor is is_nonempty or factor is self._count_taps:
                counter = count_elements if factor is is_nonempty else factor
                count = self._context.multiply_axis_factors(counter, output_slice, self.count_type)
                value = count > absent_count if factor is is_nonempty else count - absent_count
            else:
                value = self._context.multiply_axis_factors(factor, output_slice, type)
            factors[factor] = value.cast(type)
        return output_slice._replace(window_factors=factors)


class _Masked(Reduction):
    """A mixin. If the result needs it, the state ends with the number of absent elements."""

    def __init__(self, context: CodegenContext) -> None:
        super().__init__(context)
        self._mask, self._has_count = Mask(self), self.compute.counts_absent_elements

    def get_identity(self, lanes: int) -> State:
        count = [as_value(0, self._mask.count_type, lanes)] * self._has_count
        return (*super().get_identity(lanes), *count)  # type: ignore[safe-super]

    def read(self, input_slice: InputSlice) -> State:
        assert input_slice.plane is not None
        lanes = input_slice.lanes
        is_present = self._mask.load(input_slice.plane, input_slice.position, lanes)
        count = [as_value(~is_present, self._mask.count_type, lanes)] * self._has_count
        identity = super().get_identity(lanes)  # type: ignore[safe-super]
        if is_present.lanes == lanes:
            pairs = zip(super().read(input_slice), identity, strict=True)  # type: ignore[safe-super]
            return (*(select(is_present, *pair) for pair in pairs), *count)
        state = Variable(identity)
        with if_then(is_present):  # An absent pixel's channels are not loaded.
            state.set(super().read(input_slice))  # type: ignore[safe-super]
        return (*state.get(), *count)

    def merge(self, earlier: State, later: State) -> State:
        if not self._has_count:
            return super().merge(earlier, later)  # type: ignore[safe-super]
        return (*super().merge(earlier[:-1], later[:-1]), earlier[-1] + later[-1])  # type: ignore[safe-super]

    def write(self, state: State, output_slice: OutputSlice) -> None:
        if self._has_count:
            state, output_slice = state[:-1], self._mask.exclude_elements(output_slice, state[-1])
        super().write(state, output_slice)  # type: ignore[safe-super]


MASKED_REDUCTIONS: dict[type[Reduction], type[Reduction]] = {
    base: type(f"Masked{base.__name__}", (_Masked, base), {})
    for base in (Max, FloatSum, IntegerSum, Int64Sum)
}
