"""Small windows on planes. A vector of adjacent outputs moves down the rows, all in registers.

Each input row is reduced horizontally once, and kept until the last window that needs it. Taps in
the padding load their neighbors in memory and are then masked, so every row runs the same code. A
tile whose accesses would leave the tensor uses a copy in scratch space.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

from ...buffer import CACHE_LINE_BYTES
from ...context import AxisFactor, CodegenContext, OutputSlice, State, unravel
from ...ir import (
    I32,
    Int,
    Pointer,
    Type,
    Value,
    Variable,
    allocate_stack_array,
    as_value,
    ceil_div,
    if_then,
    iota,
    loop,
    maximum,
    minimum,
    select,
    vectorized_loop,
)
from ...reductions import InputSlice, create_reduction
from ...schedule_config import ColumnStripsSchedule
from ...spec import SCRATCH_BYTES, TABLE_LENGTH
from ..common import load_predicated, mask_lanes, shuffle_state

SHUFFLE_BYTES = 16  # A shuffle is cheapest if no element leaves its group of this size.


class _Strip(NamedTuple):
    """The output columns in one vector."""

    column: Int  # Of the first lane.
    columns: Value
    starts: Value  # The input column of each lane's first tap.
    masks: Mapping[int, Value]  # The in-bounds lanes of each tap that can be out of bounds.
    factors: Mapping[AxisFactor, Value]


def emit_column_strips(context: CodegenContext, schedule: ColumnStripsSchedule) -> None:
    emitter, height = _TileEmitter(context, schedule), context.axes[1]
    counts = [
        ceil_div(context.planes, context.tile_planes),
        ceil_div(height.output_size, context.tile_height),
    ]
    for item in context.abi.parallel_for(counts[0] * counts[1]):
        group, band = unravel(item, counts)
        plane, top = group * context.tile_planes, band * context.tile_height
        plane_count = minimum(context.planes - plane, context.tile_planes)
        emitter.emit_tile(
            plane, plane_count, top, minimum(top + context.tile_height, height.output_size)
        )


class _TileEmitter:
    def __init__(self, context: CodegenContext, schedule: ColumnStripsSchedule) -> None:
        self.context, self.schedule, self.reduction = context, schedule, create_reduction(context)
        _, self.height, self.width = context.axes
        sizes = self.height.window, self.height.stride, self.width.window, self.width.stride
        self.row_window, self.row_stride, self.window, self.stride = cast(tuple[int, ...], sizes)
        self.lanes = schedule.lanes
        self.input = self.reduction.input.memory
        self.row_factors = {
            factor: allocate_stack_array(type, TABLE_LENGTH)
            for factor, type in self.reduction.axis_factors.items()
        }
        self.tabulated_top, self.prefetch_offset = (
            Variable([as_value(-1, context.index_type)]) for _ in range(2)
        )
        # The column of each lane until the store: the order in which shuffles are cheapest.
        self.lane_order = list(range(self.lanes))
        vector_lanes = min(context.target.vector_bytes // self.input.type.byte_size, self.lanes)
        if self.stride == 2 and vector_lanes * self.input.type.byte_size > SHUFFLE_BYTES:
            run = SHUFFLE_BYTES // 2 // self.input.type.byte_size
            self.lane_order.sort(key=lambda i: (i // vector_lanes, i % (vector_lanes // 2) // run))
        self.inverse_lane_order = list(map(self.lane_order.index, range(self.lanes)))

    def _tabulate_row_factors(self, top: Int, bottom: Int) -> None:
        with if_then(~self.tabulated_top.get()[0].equals(top)):
            self.tabulated_top.set([as_value(top, self.context.index_type)])
            for factor, table in self.row_factors.items():
                for row in loop(top, bottom):
                    table.store(row - top, as_value(factor(self.height, row), table.type))

    def emit_tile(self, plane: Int, plane_count: Int, top: Int, bottom: Int) -> None:
        height, width, lanes = self.height, self.width, self.lanes
        last_plane = plane + plane_count - 1
        first_row, stop_row = height.get_input_range(top, bottom - 1)
        input_start = (plane * height.input_size + first_row) * width.input_size
        input_stop = (last_plane * height.input_size + stop_row) * width.input_size
        input = self._get_readable_input(input_start, input_stop)
        output_start = (plane * height.output_size + top) * width.output_size
        output_stop = (last_plane * height.output_size + bottom) * width.output_size
        self.prefetch_offset.set([as_value(input_stop, self.context.index_type)])
        self._tabulate_row_factors(top, bottom)
        for _ in self._redirect_narrow_output(output_start, output_stop):
            for unclamped_column in loop(0, width.output_size, lanes):
                column = maximum(minimum(unclamped_column, width.output_size - lanes), 0)
                strip = self._create_strip(column)
                for each_plane in loop(plane, plane + plane_count):
                    self._emit_strip(input, strip, each_plane, top, bottom)

    def _get_readable_input(self, start: Int, stop: Int) -> Pointer:
        """Return a base address from which elements `start` to `stop` have readable margins."""
        context, input = self.context, self.input
        margin = (self.lanes + 2) * self.stride + 2 * self.window
        total = context.get_position_offset(context.planes, 0)
        is_at_edge = (as_value(start, context.index_type) < margin) | (total - stop < margin)
        copy = _allocate_scratch(input.type).add_offset(margin - start)
        with if_then(is_at_edge):
            for margin_start in (start - margin, stop):  # Leftover bits could raise a float flag.
                for offset, lanes in vectorized_loop(margin, self.lanes):
                    copy.store(margin_start + offset, as_value(0, input.type, lanes))
            self._copy(copy, input, start, stop)
        return copy.select(is_at_edge, input)

    def _redirect_narrow_output(self, start: Int, stop: Int) -> Iterator[None]:
        """Run the loop body. If a store can pass the end of its row, it goes to scratch space."""
        is_narrow = as_value(self.width.output_size, I32) < self.lanes
        pairs = []
        for buffer in self.reduction.get_outputs():
            copy = _allocate_scratch(buffer.memory.type).add_offset(0 - start)
            pairs.append((buffer.memory, copy))
            buffer.memory = copy.select(is_narrow, buffer.memory)
        yield
        with if_then(is_narrow):
            for output, copy in pairs:
                self._copy(output, copy, start, stop)

    def _copy(self, target: Pointer, source: Pointer, start: Int, stop: Int) -> None:
        for offset, lanes in vectorized_loop(stop - start, self.lanes):
            target.store(start + offset, source.load(start + offset, lanes))

    def _create_strip(self, column: Int) -> _Strip:
        width, pad_begin = self.width, cast(int, self.width.pad_begin)
        # The tap at `pad_begin` is always in bounds. With constant sizes, later ones may be too.
        stop = width.input_size - width.get_start(width.output_size - 1)
        in_bounds_taps = range(pad_begin, stop if isinstance(stop, int) else pad_begin + 1)
        lane_offsets = iota(self.lanes, I32).shuffle(self.lane_order) * self.stride
        starts = lane_offsets + as_value(width.get_start(column), I32)
        size = as_value(width.input_size, I32)
        masks = {
            tap: (starts + tap >= 0) & (starts + tap < size)
            for tap in range(self.window)
            if tap not in in_bounds_taps
        }
        columns = minimum(iota(self.lanes, self.context.index_type) + column, width.output_size - 1)
        factors = {
            factor: as_value(factor(width, columns), I32).cast(type)
            for factor, type in self.reduction.axis_factors.items()
        }
        return _Strip(column, columns, starts, masks, factors)

    def _emit_strip(self, input: Pointer, strip: _Strip, plane: Int, top: Int, bottom: Int) -> None:
        context, height, width, reduction = self.context, self.height, self.width, self.reduction
        kept_count = max(self.row_window - self.row_stride, 0)
        corner = 0, height.get_start(top), width.get_start(strip.column)
        # Running offsets: the baseline pipeline would not derive them from the row index.
        first_offsets = (
            context.get_input_offset(plane, corner, 0),
            context.get_output_slice(plane, (0, top, strip.column), 0, self.lanes).offset,
        )
        offsets = Variable([as_value(offset, context.index_type) for offset in first_offsets])

        def reduce_row(row: Int, tap: int, is_interior: bool) -> State:
            index = height.get_start(row) + tap
            memory = input.add_offset(tap * width.input_size).add_offset(offsets.get()[0])
            is_in_bounds = is_interior or (index >= 0) & (index < height.input_size)
            return load_predicated(
                reduction, is_in_bounds, self.lanes, lambda: self._reduce_row(memory, strip, index)
            )

        kept = [Variable(reduce_row(top, tap, False)) for tap in range(kept_count)]
        for is_interior, start, stop in self._split_rows(top, bottom, kept_count):
            for row in loop(start, stop):
                states = [variable.get() for variable in kept]
                states += [
                    reduce_row(row, tap, is_interior) for tap in range(kept_count, self.row_window)
                ]
                for variable, state in zip(kept, states[self.row_stride :], strict=True):
                    variable.set(state)
                input_offset, output_offset = offsets.get()
                self._prefetch_next_tile()
                factors = {
                    factor: table.load(row - top) * strip.factors[factor]
                    for factor, table in self.row_factors.items()
                }
                output_slice = OutputSlice(
                    output_offset,
                    self.lanes,
                    plane,
                    (0, row, strip.columns),
                    window_factors=factors,
                )
                state = functools.reduce(reduction.merge, states)
                reduction.write(shuffle_state(state, self.inverse_lane_order), output_slice)
                input_step = self.row_stride * width.input_size
                offsets.set([input_offset + input_step, output_offset + width.output_size])

    def _split_rows(self, top: Int, bottom: Int, kept_count: int) -> list[tuple[bool, Int, Int]]:
        """Return the first output rows, whose new input rows are all in bounds, and the others."""
        height = self.height
        last_start = height.input_size + height.pad_begin - self.row_window
        stop = minimum(
            maximum(maximum(last_start + self.row_stride, 0) // self.row_stride, top), bottom
        )
        first_new_row = as_value(height.get_start(top) + kept_count, self.context.index_type)
        middle = select(first_new_row >= 0, as_value(stop, first_new_row.type), top)
        return [(True, top, middle), (False, middle, bottom)]

    def _reduce_row(self, memory: Pointer, strip: _Strip, row: Int) -> State:
        positions = strip.starts + as_value(row * self.width.input_size, I32)
        reduction, stride, lanes, states = self.reduction, self.stride, self.lanes, []
        for tap in range(self.window):
            if tap % stride == 0:
                block = memory.load(tap, lanes * stride)
            stored = block.shuffle([lane * stride + tap % stride for lane in self.lane_order])
            state = reduction.read(InputSlice(0, lanes, positions + tap, stored=stored))
            states.append(mask_lanes(reduction, state, strip.masks.get(tap)))
        return functools.reduce(reduction.merge, states)

    def _prefetch_next_tile(self) -> None:
        """Advance through the next tile in memory order, as fast as the strips cover this one."""
        (offset,), step = self.prefetch_offset.get(), self.lanes * self.stride * self.row_stride
        for distance in range(0, step, CACHE_LINE_BYTES // self.input.type.byte_size):
            self.input.prefetch(offset + distance)
        self.prefetch_offset.set([offset + step])


def _allocate_scratch(type: Type) -> Pointer:
    return allocate_stack_array(type, SCRATCH_BYTES // type.byte_size)
