"""Small planes whose output has the input's size, with several rows and planes in one vector.

A group of planes is one run of elements, in which each tap is a constant distance away. Tables of
each element's row and column mask the taps that would leave its plane.
"""

from ...axes import SymbolicAxis, Taps
from ...context import CodegenContext, OutputSlice, State
from ...ir import (
    Int,
    Pointer,
    Type,
    allocate_stack_array,
    as_value,
    ceil_div,
    loop,
    minimum,
    vectorized_loop,
)
from ...reductions import InputSlice, create_reduction
from ...schedule_config import VECTOR_UNROLL, PackedPlanesSchedule
from ...spec import TABLE_LENGTH
from ..common import mask_lanes
from .tiles import ScratchBuffer


def emit_packed_planes(context: CodegenContext, schedule: PackedPlanesSchedule) -> None:
    emitter = _GroupEmitter(context, schedule.lanes)
    for group in context.abi.parallel_for(ceil_div(context.planes, context.tile_planes)):
        first_plane = group * context.tile_planes
        emitter.emit_group(first_plane, minimum(context.planes - first_plane, context.tile_planes))


class _GroupEmitter:
    def __init__(self, context: CodegenContext, lanes: int) -> None:
        self.context, self.lanes, self.reduction = context, lanes, create_reduction(context)
        _, self.height, self.width = context.axes
        self.plane_size = self.height.input_size * self.width.input_size
        # The masked taps of a group's first and last elements read a margin.
        self.margin = (
            ceil_div(self.height.window * self.width.input_size + self.width.window, lanes) * lanes
        )
        self.elements, self.columns = (
            ScratchBuffer(self.reduction, skew=self.margin) for _ in range(2)
        )
        index_type = Type("s", self.reduction.accumulator_type.bits)
        self.row_indices, self.column_indices = (
            allocate_stack_array(index_type, TABLE_LENGTH) for _ in range(2)
        )
        self.factor_tables = {
            factor: allocate_stack_array(type, TABLE_LENGTH)
            for factor, type in self.reduction.axis_factors.items()
        }
        self._fill_tables()

    def emit_group(self, first_plane: Int, plane_count: Int) -> None:
        reduction, start, length = (
            self.reduction,
            first_plane * self.plane_size,
            plane_count * self.plane_size,
        )
        for offset in loop(0, self.margin, self.lanes):  # Leftover bits could raise a float flag.
            for scratch in (self.elements, self.columns):
                for margin_start in (0 - self.margin, length):
                    scratch.store(margin_start + offset, reduction.get_identity(self.lanes))
        for offset, lanes in vectorized_loop(length, self.lanes, VECTOR_UNROLL):
            reduction.input.prefetch_ahead(start + offset, lanes)
            self.elements.store(offset, reduction.read(InputSlice(start + offset, lanes, 0)))
        for offset, lanes in vectorized_loop(length, self.lanes, VECTOR_UNROLL):
            arguments = self.height, self.row_indices, self.width.input_size
            self.columns.store(offset, self._reduce_axis(self.elements, offset, lanes, *arguments))
        for offset, lanes in vectorized_loop(length, self.lanes, VECTOR_UNROLL):
            state = self._reduce_axis(
                self.columns, offset, lanes, self.width, self.column_indices, 1
            )
            position = offset % self.plane_size
            factors = {
                factor: table.load(position, lanes) for factor, table in self.factor_tables.items()
            }
            reduction.output.prefetch_ahead(start + offset, lanes)
            reduction.write(
                state, OutputSlice(start + offset, lanes, 0, (), window_factors=factors)
            )

    def _fill_tables(self) -> None:
        """Tabulate one plane, and enough of the next for a vector that starts at its end."""
        context, height, width = self.context, self.height.input_size, self.width.input_size
        for table_row in loop(0, height + ceil_div(self.lanes * VECTOR_UNROLL, width)):
            row = table_row % height
            for column in loop(0, width):
                position, window = (
                    table_row * width + column,
                    OutputSlice(0, 1, 0, (0, row, column)),
                )
                for table, index in ((self.row_indices, row), (self.column_indices, column)):
                    table.store(position, as_value(index, table.type))
                for factor, table in self.factor_tables.items():
                    table.store(position, context.multiply_axis_factors(factor, window, table.type))

    def _reduce_axis(
        self,
        scratch: ScratchBuffer,
        offset: Int,
        lanes: int,
        axis: SymbolicAxis,
        index_table: Pointer,
        step: Int,
    ) -> State:
        """Reduce along `axis`, whose elements are `step` apart in `scratch`."""
        indices = index_table.load(offset % self.plane_size, lanes)

        def read(distance: Int) -> State:
            state = scratch.load(offset + distance * step, lanes)
            is_after_start = indices >= as_value(0 - distance, indices.type)
            is_before_end = indices < as_value(axis.input_size - distance, indices.type)
            if not isinstance(distance, int):
                is_in_bounds = is_after_start & is_before_end
            elif distance:
                is_in_bounds = is_after_start if distance < 0 else is_before_end
            else:
                return state
            return mask_lanes(self.reduction, state, is_in_bounds)

        return self.reduction.fold(Taps(0 - axis.pad_begin, axis.window), lanes, read)
