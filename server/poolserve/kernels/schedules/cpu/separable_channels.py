"""A vertical and a horizontal pass, with lanes along the channels.

It is for large overlapping windows, and for the adaptive windows and long strides that
`separable_width` cannot vectorize.
"""

from collections.abc import Iterator

from ...axes import branch_on_interior
from ...context import CodegenContext, State
from ...ir import Int, are_equal, loop, maximum, minimum, vectorized_loop
from ...reductions import Reduction, create_reduction
from ...schedule_config import (
    VECTOR_UNROLL,
    SeparableChannelsSchedule,
)
from ...spec import MAX_SLIDING_WINDOWS
from .tiles import ScratchBuffer, Tile, iterate_tiles, reduce_sliding_windows
from .vertical_pass import reduce_columns


def emit_separable_channels(context: CodegenContext, schedule: SeparableChannelsSchedule) -> None:
    reduction = create_reduction(context)
    lines = ScratchBuffer(reduction)
    for tile in iterate_tiles(context):
        if isinstance(context.channels, int) and context.channels < schedule.lanes:
            _emit_channel_block(reduction, schedule, lines, tile, 0, context.channels)
        else:
            for channel, lanes in vectorized_loop(context.channels, schedule.lanes, VECTOR_UNROLL):
                _emit_channel_block(reduction, schedule, lines, tile, channel, lanes)


def _emit_channel_block(
    reduction: Reduction,
    schedule: SeparableChannelsSchedule,
    lines: ScratchBuffer,
    tile: Tile,
    channel: Int,
    lanes: int,
) -> None:
    """Pool `lanes` channels of one tile."""
    context = reduction.context
    width = context.axes[-1]
    first = maximum(width.get_start(tile.left), 0)
    count = maximum(
        minimum(width.get_stop(tile.left + tile.column_count - 1), width.input_size) - first, 0
    )

    def iterate_vectors() -> Iterator[tuple[Int, Int, int]]:
        has_every_channel = are_equal(context.channels, lanes) is True
        if not has_every_channel or (context.compute.reads_positions and lanes > 1):
            for column in loop(0, count):
                yield first + column, channel, lanes
            return
        # With every channel, the line is contiguous.
        for offset, vector_lanes in vectorized_loop(count * lanes, schedule.lanes, VECTOR_UNROLL):
            yield (first + offset, 0, vector_lanes) if lanes == 1 else (first, offset, vector_lanes)

    for row, column, offset, state in reduce_columns(reduction, schedule, tile, iterate_vectors):
        lines.store(
            row * context.scratch_pitch + (column - first) * lanes + (offset - channel), state
        )

    for row in loop(0, tile.row_count):
        line = row * context.scratch_pitch - first * lanes
        for column, state in _reduce_horizontally(reduction, schedule, lines, line, tile, lanes):
            output_slice = context.get_output_slice(
                tile.plane, (tile.depth_index, tile.top + row, column), channel, lanes
            )
            reduction.write(state, output_slice)


def _reduce_horizontally(
    reduction: Reduction,
    schedule: SeparableChannelsSchedule,
    lines: ScratchBuffer,
    line: Int,
    tile: Tile,
    lanes: int,
) -> Iterator[tuple[Int, State]]:
    width, stop = reduction.context.axes[-1], tile.left + tile.column_count

    def read(column: Int) -> State:
        return lines.load(line + column * lanes, lanes)

    if schedule.use_horizontal_sliding:
        step = minimum(width.window, MAX_SLIDING_WINDOWS)
        for first in loop(tile.left, stop, step):
            count = minimum(stop - first, step)
            for window, state in reduce_sliding_windows(
                reduction, width, first, count, lanes, read
            ):
                yield first + window, state
        return
    for column in loop(tile.left, stop):
        for (taps,) in branch_on_interior((width,), [width.get_taps(column)]):
            yield column, reduction.fold(taps, lanes, read)
