"""The gradient of a global sum. One window covers a plane, so a thread reads its gradient once."""

from ...ir import if_then
from ...reductions import create_reduction
from ...schedule_config import GpuBroadcastSchedule
from ..common import create_reader
from .block import GpuContext


def emit_broadcast(context: GpuContext, schedule: GpuBroadcastSchedule) -> None:
    reduction, lanes = create_reduction(context), schedule.lanes
    for item in context.iterate_work_items(context.channels // lanes):
        channel = item.vector_index * lanes
        gradient = create_reader(reduction, item.plane, channel, lanes)((0, 0, 0))
        for offset in range(schedule.thread_tile[-1]):
            column = item.coordinates[-1] + offset
            with if_then(column < context.axes[-1].input_size):
                reduction.write(
                    gradient, context.get_output_slice(item.plane, (0, 0, column), channel, lanes)
                )
