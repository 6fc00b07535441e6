"""The CPU schedules.

direct              any window; the lanes are channels
line_buffer         small overlapping windows; lanes along the channels, and a ring of columns
separable_width     other planes; a vertical and a horizontal pass, with lanes along the row
column_strips       channels first, small windows; a vector of columns moves down the rows
packed_planes       tiny planes at stride 1; lanes along several rows and planes
separable_channels  large overlapping windows; two passes, with lanes along the channels
contiguous_reduce   windows that are contiguous in memory, and the gradient of a global sum
channel_reduce      long windows along one axis, with lanes along the channels
scatter_gather      unpooling, and the gradient of a maximum
"""

from collections.abc import Callable
from typing import Any

from ... import schedule_config as config
from ...context import CodegenContext
from ..elementwise import emit_elementwise
from .channel_reduce import emit_channel_reduce
from .column_strips import emit_column_strips
from .contiguous_reduce import emit_broadcast, emit_contiguous_reduce
from .direct import emit_direct
from .line_buffer import emit_line_buffer
from .packed_planes import emit_packed_planes
from .scatter_gather import emit_scatter_gather
from .separable_channels import emit_separable_channels
from .separable_width import emit_separable_width

_EMITTERS: dict[type, Callable[[CodegenContext, Any], None]] = {
    config.DirectSchedule: emit_direct,
    config.LineBufferSchedule: emit_line_buffer,
    config.ColumnStripsSchedule: emit_column_strips,
    config.PackedPlanesSchedule: emit_packed_planes,
    config.SeparableWidthSchedule: emit_separable_width,
    config.SeparableChannelsSchedule: emit_separable_channels,
    config.ContiguousReduceSchedule: emit_contiguous_reduce,
    config.ChannelReduceSchedule: emit_channel_reduce,
    config.BroadcastSchedule: emit_broadcast,
    config.ScatterGatherSchedule: emit_scatter_gather,
    config.ElementwiseSchedule: emit_elementwise,
}


def emit_cpu_schedule(context: CodegenContext) -> None:
    """Emit the work of one task."""
    _EMITTERS[type(context.schedule)](context, context.schedule)
