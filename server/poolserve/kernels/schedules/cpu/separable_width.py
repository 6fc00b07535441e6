"""A vertical and a horizontal pass, with lanes along the row. It is the channels-first schedule.

The vertical pass writes scratch lines, whose padding holds the identity. The horizontal pass then
reduces them with shifted loads, and has no border cases.
"""

from collections.abc import Iterator

from ...axes import Taps, TransposedAxis
from ...context import CodegenContext, State
from ...ir import (
    Int,
    Variable,
    allocate_stack_array,
    are_equal,
    as_value,
    ceil_div,
    if_then,
    iota,
    loop,
    maximum,
    minimum,
    vectorized_loop,
)
from ...reductions import InputSlice, create_reduction
from ...schedule_config import (
    VECTOR_UNROLL,
    SeparableWidthSchedule,
)
from ...spec import TABLE_LENGTH
from ..common import shuffle_state
from .tiles import ScratchBuffer, Tile, iterate_tiles
from .vertical_pass import reduce_columns


def emit_separable_width(context: CodegenContext, schedule: SeparableWidthSchedule) -> None:
    emitter = _TileEmitter(context, schedule)
    prepared_left = Variable([as_value(-1, context.index_type)])
    for tile in iterate_tiles(context):
        with if_then(~prepared_left.get()[0].equals(tile.left)):
            prepared_left.set([as_value(tile.left, context.index_type)])
            emitter.prepare_tile(tile)
        if context.compute.is_ordered:
            emitter.copy_input_rows(tile)
        else:
            emitter.reduce_vertically(tile)
        if schedule.use_grouped_reduction:
            emitter.reduce_groups(tile)
        emitter.reduce_horizontally(tile)


class _TileEmitter:
    def __init__(self, context: CodegenContext, schedule: SeparableWidthSchedule) -> None:
        self.schedule = schedule
        self.context, self.reduction = context, create_reduction(context)
        self.lanes, self.channels = schedule.lanes, context.channels
        _, self.height, self.width = context.axes
        assert isinstance(self.width.stride, int)
        # A gradient's line has its values `spacing` apart, and is then pooled at stride 1.
        if isinstance(self.width, TransposedAxis):
            self.spacing, self.stride = self.width.stride, 1
            self.pad_begin = self.width.span - 1 - self.width.pad_begin
        else:
            self.spacing, self.stride, self.pad_begin = 1, self.width.stride, self.width.pad_begin
        # The skew aligns the first element after the padding, since misaligned stores are slow.
        skew = (0 - self.pad_begin * self.channels) & (self.lanes - 1)
        self.lines = ScratchBuffer(self.reduction, skew=skew)
        self.groups = (
            ScratchBuffer(self.reduction) if schedule.use_grouped_reduction else self.lines
        )
        self.tables = {
            axis_factor: allocate_stack_array(type, TABLE_LENGTH)
            for axis_factor, type in self.reduction.axis_factors.items()
        }

    def prepare_tile(self, tile: Tile) -> None:
        """Fill the lines with the identity, and tabulate the width factors of each column."""
        context = self.context
        lines = context.tile_height
        if context.compute.is_ordered:
            lines = (context.tile_height - 1) * self.height.stride + self.height.span
        for offset in loop(0, lines * context.scratch_pitch, self.lanes):
            self.lines.store(offset, self.reduction.get_identity(self.lanes))
        for axis_factor, table in self.tables.items():
            for column in loop(0, tile.column_count):
                factor = as_value(axis_factor(self.width, tile.left + column), table.type)
                for channel in loop(0, self.channels):
                    table.store(column * self.channels + channel, factor)

    def reduce_vertically(self, tile: Tile) -> None:
        first, length, line_offset = self._get_in_bounds_range(tile)

        def iterate_vectors() -> Iterator[tuple[Int, Int, int]]:
            for index, lanes in vectorized_loop(length, self.lanes, VECTOR_UNROLL):
                yield (first + index, 0, lanes) if self._is_planar else (first, index, lanes)

        for row, column, channel, state in reduce_columns(
            self.reduction, self.schedule, tile, iterate_vectors
        ):
            index = (column - first) * self.spacing + channel
            self.lines.store(
                row * self.context.scratch_pitch + line_offset + index, self._insert_spacing(state)
            )

    def copy_input_rows(self, tile: Tile) -> None:
        """Copy the input rows to the lines, since an ordered sum is not separable."""
        context, top = self.context, self.height.get_start(tile.top)
        first, length, line_offset = self._get_in_bounds_range(tile)
        bottom = minimum(
            self.height.get_stop(tile.top + tile.row_count - 1), self.height.input_size
        )
        for row in loop(maximum(top, 0), bottom):
            for index, lanes in vectorized_loop(length, self.lanes):
                offset = context.get_position_offset(
                    tile.plane, context.get_input_position((0, row, first)), index
                )
                state = self.reduction.read(InputSlice(offset, lanes, 0))
                self.lines.store((row - top) * context.scratch_pitch + line_offset + index, state)

    def reduce_groups(self, tile: Tile) -> None:
        """Reduce every `tap_group_size` adjacent taps, so that a window of k takes 2√k loads."""
        length = (self._get_line_length(tile) - self.context.tap_group_size + 1) * self.channels
        for row in loop(0, tile.row_count):
            for index, lanes in vectorized_loop(length, self.lanes, VECTOR_UNROLL):
                start = row * self.context.scratch_pitch + index
                group_taps = Taps(start, self.context.tap_group_size, self.channels)
                self.groups.store(start, self._fold(self.lines, group_taps, lanes, stride=1))

    def reduce_horizontally(self, tile: Tile) -> None:
        context = self.context
        taps = Taps(0, self.width.window, self.width.dilation * self.channels)
        for row in loop(0, tile.row_count):
            for index, lanes in self._iterate_outputs(tile):
                state = self._reduce_window(
                    tile, row, taps._replace(first=index * self.stride), lanes
                )
                output_slice = context.get_output_slice(
                    tile.plane, (tile.depth_index, tile.top + row, tile.left), index, lanes
                )
                column = as_value(tile.left + index, context.index_type) + iota(
                    lanes, context.index_type
                )
                output_slice = output_slice._replace(
                    coordinates=(*output_slice.coordinates[:2], column),
                    channel=0,
                    width_factors={
                        factor: table.load(index, lanes) for factor, table in self.tables.items()
                    },
                )
                self.reduction.output.prefetch_ahead(output_slice.offset, lanes)
                self.reduction.write(state, output_slice)

    def _iterate_outputs(self, tile: Tile) -> Iterator[tuple[Int, int]]:
        """Yield the offset and lanes of each vector of a row. A strided one has whole pixels."""
        if self.stride == 1:
            yield from vectorized_loop(tile.column_count * self.channels, self.lanes, VECTOR_UNROLL)
            return
        assert isinstance(self.channels, int)
        pixels_per_vector = max(self.lanes >> (self.channels.bit_length() - 1), 1)
        for column, count in vectorized_loop(
            tile.column_count, pixels_per_vector, VECTOR_UNROLL // 2
        ):
            yield column * self.channels, count * self.channels

    def _reduce_window(self, tile: Tile, row: Int, taps: Taps, lanes: int) -> State:
        context, reduction = self.context, self.reduction
        if context.compute.is_ordered:
            rows = self.height.get_taps(tile.top + row)
            line = (rows.first - self.height.get_start(tile.top)) * context.scratch_pitch
            return reduction.fold_window(
                [Taps(line, rows.length, rows.step * context.scratch_pitch), taps],
                lanes,
                lambda offsets: self._load(self.lines, offsets[0] + offsets[1], lanes, self.stride),
            )
        taps = taps._replace(first=taps.first + row * context.scratch_pitch)
        if not self.schedule.use_grouped_reduction:
            return self._fold(self.lines, taps, lanes, self.stride)
        group_count, step = (
            taps.length // context.tap_group_size,
            context.tap_group_size * self.channels,
        )
        grouped = self._fold(self.groups, Taps(taps.first, group_count, step), lanes, self.stride)
        remaining_taps = Taps(
            taps.first + group_count * step, taps.length % context.tap_group_size, self.channels
        )
        return reduction.merge(grouped, self._fold(self.lines, remaining_taps, lanes, self.stride))

    def _fold(self, scratch: ScratchBuffer, taps: Taps, lanes: int, stride: int) -> State:
        if stride <= 2 or not self._is_planar:
            return self.reduction.fold(
                taps, lanes, lambda index: self._load(scratch, index, lanes, stride)
            )
        # One shuffle after the reduction costs less than a shuffle of every load.
        return shuffle_state(
            self._fold(scratch, taps, lanes * stride, 1), range(0, lanes * stride, stride)
        )

    def _load(self, scratch: ScratchBuffer, offset: Int, lanes: int, stride: int) -> State:
        if stride == 1:
            return scratch.load(offset, lanes)
        assert isinstance(self.channels, int)
        gap = (stride - 1) * self.channels
        shuffle_mask = [lane + lane // self.channels * gap for lane in range(lanes)]
        return shuffle_state(scratch.load(offset, lanes * stride), shuffle_mask)

    def _insert_spacing(self, state: State) -> State:
        if self.spacing == 1:
            return state
        lanes = state[0].lanes
        shuffle_mask = [
            lanes if i % self.spacing else i // self.spacing for i in range(lanes * self.spacing)
        ]
        identity = self.reduction.get_identity(lanes)
        return tuple(
            part.shuffle(shuffle_mask, identity_part)
            for part, identity_part in zip(state, identity, strict=True)
        )

    @property
    def _is_planar(self) -> bool:
        return are_equal(self.channels, 1) is True

    def _get_line_length(self, tile: Tile) -> Int:
        return (tile.column_count - 1) * self.stride + self.width.span

    def _get_in_bounds_range(self, tile: Tile) -> tuple[Int, Int, Int]:
        """Return a line's first input column, its in-bounds length, and its offset in the line."""
        start = tile.left * self.stride - self.pad_begin
        first = ceil_div(maximum(start, 0), self.spacing)
        stop = ceil_div(maximum(start + self._get_line_length(tile), 0), self.spacing)
        count = maximum(minimum(stop, self.width.input_extent) - first, 0)
        return first, count * self.channels, (first * self.spacing - start) * self.channels
