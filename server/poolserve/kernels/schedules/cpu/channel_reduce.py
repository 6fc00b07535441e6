"""Long windows along one axis, as in global pooling, with lanes along the channels.

Each group of adjacent pixels is merged into a row of scratch space, so the input is read nearly in
order. A long window has several rows, which bounds its rounding error, and which a last pass
reduces. Blocks of channels are separate work items.
"""

import functools
from collections.abc import Iterator

from ...axes import Taps
from ...context import CodegenContext, product, unravel
from ...ir import Int, are_equal, ceil_div, if_else, if_then, loop, minimum, vectorized_loop
from ...reductions import create_reduction
from ...schedule_config import VECTOR_UNROLL, ChannelReduceSchedule
from ...spec import GROUPS_PER_ROW
from ..common import create_reader
from .tiles import ScratchBuffer


def emit_channel_reduce(context: CodegenContext, schedule: ChannelReduceSchedule) -> None:
    emitter, block_channels = _BlockEmitter(context), context.scratch_pitch
    counts = [
        context.planes,
        context.axes[-1].output_size,
        ceil_div(context.channels, block_channels),
    ]
    for item in context.abi.parallel_for(product(counts)):
        plane, window, block = unravel(item, counts)
        first_channel = block * block_channels
        channel_count = minimum(context.channels - first_channel, block_channels)
        if are_equal(context.channels % block_channels, 0) is True:
            channel_count = block_channels
        emitter.emit_block(plane, window, first_channel, channel_count)


class _BlockEmitter:
    def __init__(self, context: CodegenContext) -> None:
        self.context, self.reduction = context, create_reduction(context)
        self.rows, self.lanes = ScratchBuffer(self.reduction), context.schedule.lanes
        self.row_pitch = ceil_div(context.scratch_pitch, self.lanes) * self.lanes

    def emit_block(self, plane: Int, window: Int, first_channel: Int, channel_count: Int) -> None:
        context, reduction, rows = self.context, self.reduction, self.rows
        taps, group_size = context.axes[-1].get_taps(window), context.tap_group_size
        group_count = ceil_div(taps.length, group_size)
        for group in loop(0, group_count):
            row = group // GROUPS_PER_ROW * self.row_pitch
            with if_then(are_equal(group % GROUPS_PER_ROW, 0)):
                for offset in loop(0, self.row_pitch, self.lanes):
                    rows.store(row + offset, reduction.get_identity(self.lanes))
            remaining_count = taps.length - group * group_size
            for is_full in if_else(isinstance(group_size, int) and remaining_count >= group_size):
                count = group_size if is_full else minimum(remaining_count, group_size)
                group_taps = [Taps(0, 1), Taps(0, 1), Taps(taps.first + group * group_size, count)]
                for channel, slot, lanes in self._iterate_vectors(channel_count):
                    read = create_reader(reduction, plane, first_channel + channel, lanes)
                    state = reduction.fold_window(group_taps, lanes, read)
                    rows.store(row + slot, reduction.merge(rows.load(row + slot, lanes), state))
        for channel, slot, lanes in self._iterate_vectors(channel_count):
            row_taps = Taps(slot, ceil_div(group_count, GROUPS_PER_ROW), self.row_pitch)
            state = reduction.fold(row_taps, lanes, functools.partial(rows.load, lanes=lanes))
            reduction.write(
                state,
                context.get_output_slice(plane, (0, 0, window), first_channel + channel, lanes),
            )

    def _iterate_vectors(self, channel_count: Int) -> Iterator[tuple[Int, Int, int]]:
        """Yield each vector's channel, offset in a row, and lanes. No two overlap in a row."""
        for channel, lanes in vectorized_loop(channel_count, self.lanes, VECTOR_UNROLL):
            yield channel, (channel + lanes - 1) & -lanes, lanes
