"""One window at a time, with lanes along the channels. It supports any reduction and geometry."""

from ...axes import branch_on_interior
from ...context import CodegenContext
from ...ir import loop, vectorized_loop
from ...reductions import create_reduction
from ...schedule_config import DirectSchedule
from ..common import emit_window
from .tiles import iterate_tiles


def emit_direct(context: CodegenContext, schedule: DirectSchedule) -> None:
    reduction, (depth, height, width) = create_reduction(context), context.axes
    for tile in iterate_tiles(context):
        depth_taps = depth.get_taps(tile.depth_index)
        for row in loop(tile.top, tile.top + tile.row_count):
            rows = height.get_taps(row)
            for column in loop(tile.left, tile.left + tile.column_count):
                coordinates, clipped = (
                    (tile.depth_index, row, column),
                    [depth_taps, rows, width.get_taps(column)],
                )
                for taps in branch_on_interior(context.axes, clipped):
                    for channel, lanes in vectorized_loop(
                        context.channels, schedule.lanes, schedule.vector_unroll, may_be_short=False
                    ):
                        output_slice = context.get_output_slice(
                            tile.plane, coordinates, channel, lanes
                        )
                        emit_window(reduction, output_slice, taps)
