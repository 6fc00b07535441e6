"""Windows that are contiguous in memory, as in global pooling. The lanes are adjacent taps.

Several short planes are reduced together, so that they share one shuffle tree.
"""

from ...axes import Taps
from ...context import CodegenContext, State, unravel
from ...ir import (
    I32,
    Int,
    Value,
    are_equal,
    as_value,
    ceil_div,
    concatenate,
    iota,
    minimum,
    vectorized_loop,
)
from ...reductions import Reduction, create_reduction
from ...schedule_config import (
    VECTOR_UNROLL,
    BroadcastSchedule,
    ContiguousReduceSchedule,
)
from ..common import create_reader, mask_lanes, reduce_lanes

WINDOWS_PER_ITEM = 64


def emit_contiguous_reduce(context: CodegenContext, schedule: ContiguousReduceSchedule) -> None:
    reduction, window_count = create_reduction(context), schedule.windows_per_vector
    windows = context.planes * context.axes[-1].output_size
    item_size = WINDOWS_PER_ITEM if window_count > 1 else 1
    for item in context.abi.parallel_for(ceil_div(windows, item_size)):
        first = item * item_size
        count = minimum(windows - first, item_size) if window_count > 1 else 1
        for offset, size in vectorized_loop(count, window_count):
            _emit_windows(reduction, first + offset, size)


def emit_broadcast(context: CodegenContext, schedule: BroadcastSchedule) -> None:
    """Emit the gradient of a global sum, where one window covers every element of a plane."""
    reduction = create_reduction(context)
    for plane in context.abi.parallel_for(context.planes):
        (gradient,) = create_reader(reduction, plane, 0, 1)((0, 0, 0))
        for offset, lanes in vectorized_loop(
            context.axes[-1].input_size, schedule.lanes, VECTOR_UNROLL
        ):
            reduction.write(
                (gradient.broadcast(lanes),),
                context.get_output_slice(plane, (0, 0, offset), 0, lanes),
            )


def _emit_windows(reduction: Reduction, first: Int, window_count: int) -> None:
    context = reduction.context
    width, channels, taps_per_load = context.axes[-1], context.channels, context.schedule.lanes
    assert isinstance(channels, int)
    plane, window = unravel(first, [0, width.output_size])
    taps, lanes = width.get_taps(window), taps_per_load * channels

    def read(tap: Int, mask: Value | None = None) -> State:
        states = [
            mask_lanes(
                reduction, create_reader(reduction, plane + index, 0, lanes)((0, 0, tap)), mask
            )
            for index in range(window_count)
        ]
        return tuple(concatenate(parts) for parts in zip(*states, strict=True))

    load_count = taps.length // taps_per_load
    state = reduction.fold(Taps(taps.first, load_count, taps_per_load), window_count * lanes, read)
    remainder = taps.length % taps_per_load
    if are_equal(remainder, 0) is not True:
        # The last load may start earlier to stay in the plane. Its other lanes are masked.
        remainder_start = taps.first + load_count * taps_per_load
        start = minimum(remainder_start, width.input_size - taps_per_load)
        tap = iota(lanes, I32, channels) - as_value(remainder_start - start, I32)
        is_remainder = (tap >= 0) & (tap < as_value(remainder, I32))
        state = reduction.merge(state, read(start, is_remainder))

    output_slice = context.get_output_slice(plane, (0, 0, window), 0, window_count * channels)
    planes: Value = as_value(plane, context.index_type) + iota(window_count, context.index_type)
    reduction.write(
        reduce_lanes(reduction, state, lanes, channels), output_slice._replace(plane=planes)
    )
