"""The vertical pass of a separable reduction, from the input to scratch space."""

from collections.abc import Callable, Iterator

from ...axes import Taps, branch_on_interior
from ...context import State
from ...ir import Int, loop
from ...reductions import Reduction
from ...schedule_config import (
    SeparableSchedule,
)
from ..common import create_reader
from .tiles import Tile, prefetch_input, reduce_sliding_windows

VectorRanges = Callable[
    [], Iterator[tuple[Int, Int, int]]
]  # (column, channel, lanes) along a line.


def reduce_columns(
    reduction: Reduction, schedule: SeparableSchedule, tile: Tile, iterate_vectors: VectorRanges
) -> Iterator[tuple[Int, Int, Int, State]]:
    """Yield (row of the tile, column, channel, state), reduced over depth and height."""
    context = reduction.context
    depth, height, _ = context.axes
    depth_taps = depth.get_taps(tile.depth_index)

    def reduce_column(column: Int, channel: Int, lanes: int, *taps: Taps) -> State:
        read = create_reader(reduction, tile.plane, channel, lanes)
        return reduction.fold_window(taps, lanes, lambda coordinates: read((*coordinates, column)))

    def slide_column(column: Int, channel: Int, lanes: int) -> Iterator[tuple[Int, State]]:
        def read(row: Int) -> State:
            return reduce_column(column, channel, lanes, depth_taps, Taps(row, 1))

        return reduce_sliding_windows(reduction, height, tile.top, tile.row_count, lanes, read)

    if schedule.use_vertical_sliding:
        for column, channel, lanes in iterate_vectors():
            for row, state in slide_column(column, channel, lanes):
                yield row, column, channel, state
        return
    # Prefetching each window's new rows keeps the memory busy during the horizontal pass.
    new_rows = min(height.stride, 2) if isinstance(height.stride, int) else 0
    for row in loop(0, tile.row_count):
        for taps in branch_on_interior(
            (depth, height), [depth_taps, height.get_taps(tile.top + row)]
        ):
            for column, channel, lanes in iterate_vectors():
                for distance in range(1, new_rows + 1):
                    coordinates = (
                        depth_taps.first,
                        height.get_stop(tile.top + row) - distance,
                        column,
                    )
                    prefetch_input(reduction, tile.plane, coordinates, channel, lanes)
                yield row, column, channel, reduce_column(column, channel, lanes, *taps)
