"""One thread for each output and channel vector. It handles any reduction and any geometry."""

from ...axes import branch_on_interior
from ...reductions import create_reduction
from ...schedule_config import GpuDirectSchedule
from ..common import emit_window
from .block import GpuContext
from .repair import repair_range_errors


def emit_direct(context: GpuContext, schedule: GpuDirectSchedule) -> None:
    reduction, lanes = create_reduction(context), schedule.lanes
    for item in context.iterate_work_items(context.channels // lanes):
        output_slice = context.get_output_slice(
            item.plane, item.coordinates, item.vector_index * lanes, lanes
        )
        clipped = [axis.get_taps(i) for axis, i in zip(context.axes, item.coordinates, strict=True)]
        with repair_range_errors(context, reduction, item, lanes):
            for taps in branch_on_interior(context.axes, clipped):
                emit_window(reduction, output_slice, taps)
