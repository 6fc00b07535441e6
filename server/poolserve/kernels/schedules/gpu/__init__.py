"""The GPU schedules. Any but `scatter_gather` can read and write through shared memory.

block           a block's threads, and which outputs each of them computes
staging         copies a block's tile between global and shared memory, 16 bytes at a time
register_tile   small windows: a thread computes a tile of outputs that share loads and merges
warp_reduce     long rows: a group of threads reduces one window
direct          any window: a thread computes one output
broadcast       the gradient of a global sum
repair          recomputes the sums of a thread that overflowed or underflowed
scatter_gather  unpooling and its gradient
"""

from collections.abc import Callable
from typing import Any

from ... import schedule_config as config
from ...spec import KernelSpec
from ..elementwise import emit_elementwise
from .block import GpuAbi, GpuContext
from .broadcast import emit_broadcast
from .direct import emit_direct
from .register_tile import emit_register_tile
from .scatter_gather import emit_scatter_gather
from .staging import StagedContext
from .warp_reduce import emit_warp_reduce

_EMITTERS: dict[type, Callable[[GpuContext, Any], None]] = {
    config.GpuElementwiseSchedule: emit_elementwise,
    config.GpuDirectSchedule: emit_direct,
    config.GpuRegisterTileSchedule: emit_register_tile,
    config.GpuWarpReduceSchedule: emit_warp_reduce,
    config.GpuBroadcastSchedule: emit_broadcast,
    config.GpuScatterGatherSchedule: emit_scatter_gather,
}


def emit_gpu_schedule(kernel: KernelSpec, abi: GpuAbi) -> None:
    """Emit the work of one block."""
    schedule, emit_schedule = kernel.schedule, _EMITTERS[type(kernel.schedule)]
    assert isinstance(schedule, config.GpuSchedule)
    if schedule.split_axis is None:
        emit_schedule(GpuContext(kernel, abi), schedule)
        return
    context = StagedContext(kernel, abi)
    context.copy_inputs()
    abi.synchronize_block()
    emit_schedule(context, schedule)
    abi.synchronize_block()
    context.copy_outputs()
