"""The launch dimensions of a GPU kernel."""

import math
from typing import NamedTuple

from poolserve_client.core.geometry import ceil_div

from ...schedule_config import GpuSchedule
from ...spec import KernelSpec, OpKind, ShapeParams
from ..common import get_output_extent
from .block_tile import count_shared_bytes, get_block_extents

UNPOOLED_KINDS = (OpKind.CLEAR_OWNERS, OpKind.GATHER_OWNERS)  # They iterate over unpool's output.


class Grid(NamedTuple):
    block_count: int
    block_threads: int
    shared_bytes: int = 0


def compute_grid(kernel: KernelSpec, shape: ShapeParams, batch_size: int) -> Grid:
    compute, schedule, block_threads = kernel.compute, kernel.schedule, shape.block_threads
    assert isinstance(schedule, GpuSchedule)
    extents = [batch_size * shape.planes, *(get_output_extent(compute, axis) for axis in shape[:3])]
    if schedule.split_axis is not None:
        block_count = math.prod(map(ceil_div, extents, get_block_extents(shape)))
        return Grid(
            block_count, block_threads, count_shared_bytes(compute, shape, schedule.split_axis)
        )
    if compute.kind in UNPOOLED_KINDS:
        thread_count = batch_size * count_unpooled_elements(shape) // schedule.lanes
    else:
        tile_count = math.prod(map(ceil_div, extents, (1, *schedule.thread_tile)))
        thread_count = tile_count * count_threads_per_tile(schedule, shape)
    return Grid(ceil_div(thread_count, block_threads), block_threads)


def count_threads_per_tile(schedule: GpuSchedule, shape: ShapeParams) -> int:
    """Return the number of threads that compute all the channels of one thread tile."""
    return ceil_div(shape.channels, schedule.lanes) * schedule.threads_per_window


def count_unpooled_elements(shape: ShapeParams) -> int:
    return math.prod([shape.planes, *(axis.input_size for axis in shape[:3]), shape.channels])
