"""A group of threads reads each long window interleaved, and merges through warp shuffles."""

from ...axes import Taps
from ...context import Coordinates, State
from ...ir import Int, are_equal, if_then
from ...reductions import create_reduction
from ...schedule_config import GpuWarpReduceSchedule
from ..common import create_reader, load_predicated, reduce_lanes
from .block import GpuContext
from .repair import repair_range_errors

MAX_UNROLLED_LOADS = 64


def emit_warp_reduce(context: GpuContext, schedule: GpuWarpReduceSchedule) -> None:
    reduction, lanes = create_reduction(context), schedule.lanes
    group_size = schedule.threads_per_window

    def reduce_thread(thread_index: Int) -> State:
        item = context.get_work_item(thread_index // group_size, context.channels)
        *outer, row = (
            axis.get_taps(i) for axis, i in zip(context.axes, item.coordinates, strict=True)
        )
        read = create_reader(reduction, item.plane, item.vector_index, lanes)
        first_tap, taps_per_round = thread_index % group_size * lanes, group_size * lanes
        round_count, remainder = row.length // taps_per_round, row.length % taps_per_round
        first, step = row.first + first_tap * row.step, taps_per_round * row.step

        def reduce_row(outer_coordinates: Coordinates) -> State:
            full_rounds = Taps(first, round_count, step, max_unroll=MAX_UNROLLED_LOADS)
            state = reduction.fold(full_rounds, lanes, lambda i: read((*outer_coordinates, i)))
            if are_equal(remainder, 0) is True:
                return state
            last = (*outer_coordinates, first + round_count * step)
            partial_round = load_predicated(
                reduction, first_tap < remainder, lanes, lambda: read(last)
            )
            return reduction.merge(state, partial_round)

        def reduce_window() -> State:
            return reduce_lanes(reduction, reduction.fold_window(outer, lanes, reduce_row), lanes)

        return load_predicated(
            reduction, item.is_valid, 1, reduce_window
        )  # A shuffle needs every thread.

    results = context.abi.reduce_in_groups(
        context.block_threads, group_size, reduce_thread, reduction.merge
    )
    for group_index, state in results:
        item = context.get_work_item(group_index, context.channels)
        with if_then(item.is_valid), repair_range_errors(context, reduction, item, 1):
            reduction.write(
                state, context.get_output_slice(item.plane, item.coordinates, item.vector_index, 1)
            )
