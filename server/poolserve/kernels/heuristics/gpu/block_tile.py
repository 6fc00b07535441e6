"""Selects the tile that a block stages in shared memory."""

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

from poolserve_client.core.geometry import ceil_div

from ...axes import SymbolicAxis, TransposedAxis
from ...schedule_config import GpuSchedule
from ...schedules.gpu.staging_layout import StagingLayout, compute_staging_layout
from ...spec import MAX_BLOCK_THREADS, WARP_THREADS, ComputeSpec, ShapeParams
from ..common import compute_tile_size, get_output_extent

# What starting a block and aligning a segment cost, as the bytes that could be copied instead.
BLOCK_COST_BYTES, SEGMENT_COST_BYTES = 2048, 256
MAX_INPUT_COPIES = 4  # Where tiles overlap more than this, the L1 cache serves them better.


class BlockTile(NamedTuple):
    cost: float  # For one plane.
    split_axis: int
    shape: ShapeParams


def get_block_extents(shape: ShapeParams) -> tuple[int, int, int, int]:
    return shape.tile_planes, shape.tile_depth, shape.tile_height, shape.tile_width


def _get_staging_layout(compute: ComputeSpec, shape: ShapeParams, split_axis: int) -> StagingLayout:
    axes = [
        (TransposedAxis if compute.is_transposed else SymbolicAxis)(*axis) for axis in shape[:3]
    ]
    return compute_staging_layout(
        compute, axes, shape.channels, get_block_extents(shape), split_axis
    )


def count_shared_bytes(compute: ComputeSpec, shape: ShapeParams, split_axis: int) -> int:
    return cast(int, _get_staging_layout(compute, shape, split_axis).byte_count)


def select_block_tile(
    compute: ComputeSpec,
    shape: ShapeParams,
    schedule: GpuSchedule,
    threads_per_tile: int,
    shared_bytes: int,
) -> BlockTile | None:
    """Return the tile that copies the least, or None if no tile fits `shared_bytes`.

    `threads_per_tile` threads work on each thread tile, and each thread has one work item.
    """
    thread_tile = schedule.thread_tile
    totals = [
        ceil_div(get_output_extent(compute, a), n)
        for a, n in zip(shape[:3], thread_tile, strict=True)
    ]

    def create_shape(counts: list[int]) -> ShapeParams:
        layers, rows, columns = (a * b for a, b in zip(counts[1:], thread_tile, strict=True))
        threads = ceil_div(math.prod(counts) * threads_per_tile, WARP_THREADS) * WARP_THREADS
        return shape._replace(
            tile_planes=counts[0],
            tile_depth=layers,
            tile_height=rows,
            tile_width=columns,
            block_threads=threads,
        )

    def find_largest_tile(outer: list[int]) -> Iterator[BlockTile]:
        axis = len(outer)
        inner, total = totals[axis:], totals[axis - 1] if axis else MAX_BLOCK_THREADS

        def is_too_large(count: int) -> bool:
            tiled = create_shape([*outer, count, *inner])
            return count_shared_bytes(compute, tiled, axis) > shared_bytes

        threads = math.prod([*outer, *inner, threads_per_tile])
        counts = range(1, min(total, MAX_BLOCK_THREADS // threads) + 1)
        if count := bisect.bisect_left(counts, True, key=is_too_large):
            tiled = create_shape(
                [*outer, compute_tile_size(total, count) if axis else count, *inner]
            )
            yield from _estimate_cost(compute, tiled, axis)

    row_counts = sorted({compute_tile_size(totals[1], 1 << shift) for shift in range(5)})
    outer_options = [[], [1], [1, 1], *([1, 1, count] for count in row_counts)]
    outer_options = [outer for outer in outer_options if schedule.split_axis in (None, len(outer))]
    return min((t for outer in outer_options for t in find_largest_tile(outer)), default=None)


def _estimate_cost(
    compute: ComputeSpec, shape: ShapeParams, split_axis: int
) -> Iterator[BlockTile]:
    layout = _get_staging_layout(compute, shape, split_axis)
    planes, *extents = get_block_extents(shape)
    counts = [
        ceil_div(get_output_extent(compute, a), n) for a, n in zip(shape[:3], extents, strict=True)
    ]
    block_count = math.prod(counts) / planes
    input_count = math.prod(
        [axis.output_size if compute.is_transposed else axis.input_size for axis in shape[:3]]
    )
    if block_count * math.prod(layout.input.extents) <= MAX_INPUT_COPIES * input_count:
        tiles = layout.input, layout.output
        segment_count = sum(math.prod(tile.extents[:split_axis]) for tile in tiles)
        cost = layout.byte_count + BLOCK_COST_BYTES + segment_count * SEGMENT_COST_BYTES
        yield BlockTile(cast(int, cost) * block_count, split_axis, shape)
