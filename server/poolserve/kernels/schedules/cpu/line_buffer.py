"""Overlapping windows with lanes along the channels, and every access sequential.

For each output pixel, one loop over the channels reduces the new input columns vertically, and
merges them with the earlier columns' results from a small ring buffer.
"""

import functools
from collections.abc import Iterator

from ...axes import Taps, branch_on_interior
from ...context import CodegenContext, State
from ...ir import Condition, Int, if_else, loop, vectorized_loop
from ...reductions import create_reduction
from ...schedule_config import LineBufferSchedule
from ..common import create_reader, load_predicated
from .tiles import ScratchBuffer, Tile, iterate_tiles


def emit_line_buffer(context: CodegenContext, schedule: LineBufferSchedule) -> None:
    emitter = _RowEmitter(context, schedule)
    depth, height, _ = context.axes
    for tile in iterate_tiles(context):
        for row in loop(tile.top, tile.top + tile.row_count):
            outer_taps = [depth.get_taps(tile.depth_index), height.get_taps(row)]
            for taps in branch_on_interior((depth, height), outer_taps):
                emitter.emit_row(tile, row, taps)


class _RowEmitter:
    def __init__(self, context: CodegenContext, schedule: LineBufferSchedule) -> None:
        self.context, self.schedule, self.reduction = context, schedule, create_reduction(context)
        self.width = context.axes[-1]
        assert isinstance(self.width.window, int) and isinstance(self.width.stride, int)
        self.window, self.stride = self.width.window, self.width.stride
        self.overlap = self.window - self.stride  # The columns that a window takes from the ring.
        self.ring = ScratchBuffer(self.reduction)
        # Vectors may overlap, so a pixel never stores to a slot that it also loads.
        self.slot_mask = (1 << (self.window - 1).bit_length()) - 1

    def emit_row(self, tile: Tile, row: Int, taps: list[Taps]) -> None:
        start = self.width.get_start(tile.left)
        for column in loop(start, start + self.overlap):
            for channel, lanes in self._iterate_channels(1):
                state = self._reduce_column(
                    tile, taps, column, channel, lanes, self._is_in_bounds(column, 1)
                )
                self.ring.store(self._get_slot(column) + channel, state)
        for column in loop(tile.left, tile.left + tile.column_count):
            first_new = self.width.get_start(column) + self.overlap
            for is_interior in if_else(self._is_in_bounds(first_new, self.stride)):
                self._emit_pixel(tile, row, column, taps, is_interior)

    def _emit_pixel(
        self, tile: Tile, row: Int, column: Int, taps: list[Taps], is_interior: bool
    ) -> None:
        context, reduction, start = self.context, self.reduction, self.width.get_start(column)
        slots = [self._get_slot(start + tap) for tap in range(self.window)]
        unroll = self.schedule.vector_unroll if is_interior else 1
        for channel, lanes in self._iterate_channels(unroll):
            states = [self.ring.load(slot + channel, lanes) for slot in slots[: self.overlap]]
            for tap in range(self.overlap, self.window):
                is_in_bounds = is_interior or self._is_in_bounds(start + tap, 1)
                states.append(
                    self._reduce_column(tile, taps, start + tap, channel, lanes, is_in_bounds)
                )
                if tap >= self.stride:
                    self.ring.store(slots[tap] + channel, states[-1])
            output_slice = context.get_output_slice(
                tile.plane, (tile.depth_index, row, column), channel, lanes
            )
            reduction.write(functools.reduce(reduction.merge, states), output_slice)

    def _reduce_column(
        self,
        tile: Tile,
        taps: list[Taps],
        column: Int,
        channel: Int,
        lanes: int,
        is_in_bounds: Condition,
    ) -> State:
        reduction = self.reduction
        read = create_reader(reduction, tile.plane, channel, lanes)
        return load_predicated(
            reduction,
            is_in_bounds,
            lanes,
            lambda: reduction.fold_window(taps, lanes, lambda outer: read((*outer, column))),
        )

    def _iterate_channels(self, unroll: int) -> Iterator[tuple[Int, int]]:
        return vectorized_loop(
            self.context.channels, self.schedule.lanes, unroll, may_be_short=False
        )

    def _is_in_bounds(self, first_column: Int, count: int) -> Condition:
        return (first_column >= 0) & (first_column + count <= self.width.input_size)

    def _get_slot(self, column: Int) -> Int:
        return (column & self.slot_mask) * self.context.scratch_pitch
