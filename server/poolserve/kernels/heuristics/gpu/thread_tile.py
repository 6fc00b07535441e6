"""Selects the outputs that one thread computes, by an estimate of the instruction count."""

import heapq
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from poolserve_client.core.geometry import Axis, ceil_div

from ...axes import MAX_UNROLLED_TAPS
from ...buffer import STORAGE_TYPES
from ...spec import GPU_ACCESS_BYTES, WARP_THREADS, ComputeSpec, OpKind, ShapeParams
from ..common import count_state_bytes, get_output_extent
from .tuning import GpuTuning

MAX_WINDOW, MAX_EXTENT = 32, 64
SETUP_INSTRUCTIONS, LOAD_INSTRUCTIONS, STORE_INSTRUCTIONS, BOUNDS_CHECK_INSTRUCTIONS = 80, 4, 6, 3
# A multiprocessor issues four warp instructions in the time of one shared-memory access.
SHARED_ACCESS_INSTRUCTIONS, SHARED_BANKS, MAX_SIMULATED_TILES = 4, 32, 16
STAGING_INSTRUCTIONS = 100  # For the addresses and bounds of a thread's copies.
MAX_MEMORY_BOUND_OVERLAP = 3  # Window over stride. Above it, instructions limit the kernel.
_EXTRA_REGISTERS = {
    OpKind.ARGMAX: 1,
    OpKind.SUM_GRAD_SCALE: 1,
    OpKind.MAX_GRAD: 2,
}  # Per lane, beyond the state.


class ThreadTile(NamedTuple):
    instructions: float  # For one channel of one plane.
    extents: tuple[int, int, int]
    lanes: int
    load_count: int


def can_use_van_herk(compute: ComputeSpec, shape: ShapeParams) -> bool:
    is_dense = all(axis.dilation == 1 for axis in shape[:3])
    return is_dense and not (compute.is_ordered or compute.is_transposed)


def is_memory_bound(shape: ShapeParams) -> bool:
    return all(axis.window <= MAX_MEMORY_BOUND_OVERLAP * axis.stride for axis in shape[:3])


def select_thread_tile(
    compute: ComputeSpec,
    shape: ShapeParams,
    lane_options: Sequence[int],
    is_staged: bool,
    tuning: GpuTuning,
) -> ThreadTile | None:
    """Return the cheapest tile that fits the registers, or None if the windows cannot be unrolled.

    In a plane of one channel, the lanes are adjacent columns. Otherwise they are channels.
    """
    max_window = MAX_WINDOW if can_use_van_herk(compute, shape) else MAX_UNROLLED_TAPS
    if compute.power not in (1, 2) or not all(
        _can_unroll(compute, a, max_window) for a in shape[:3]
    ):
        return None
    thread_bytes = tuning.staged_thread_bytes if is_staged else tuning.direct_thread_bytes
    if not is_memory_bound(shape):
        thread_bytes *= 4
    tiles = [
        tile
        for lanes in lane_options
        for tile in _generate_tiles(compute, shape, lanes, thread_bytes, tuning)
    ]
    if not is_staged:
        return min(tiles, default=None)
    tiles = [
        _add_staging_cost(compute, shape, t) for t in heapq.nsmallest(MAX_SIMULATED_TILES, tiles)
    ]
    return min(tiles, default=None)


def _add_staging_cost(compute: ComputeSpec, shape: ShapeParams, tile: ThreadTile) -> ThreadTile:
    """Add the cost of staging, with the bank conflicts that the first warp would have."""
    axes, vector_count = shape[:3], shape.channels // tile.lanes
    counts = [
        ceil_div(get_output_extent(compute, axis), n)
        for axis, n in zip(axes, tile.extents, strict=True)
    ]
    *indices, vectors = np.unravel_index(
        np.arange(WARP_THREADS), [WARP_THREADS, *counts, vector_count]
    )

    def count_conflicts(dtype: str, extents: list[int], steps: list[int]) -> int:
        offsets = indices[0]
        for index, extent, step in zip(indices[1:], extents, steps, strict=True):
            offsets = offsets * extent + index * step
        words = np.unique(
            (offsets * shape.channels + vectors * tile.lanes) * STORAGE_TYPES[dtype].byte_size // 4
        )
        return int(np.bincount(words % SHARED_BANKS).max())

    input_extents = [
        axis.output_size if compute.is_transposed else axis.input_size for axis in axes
    ]
    scale = operator.floordiv if compute.is_transposed else operator.mul
    input_steps = [scale(n, axis.stride) for axis, n in zip(axes, tile.extents, strict=True)]
    output_extents = [get_output_extent(compute, axis) for axis in axes]
    access_count = tile.load_count * count_conflicts(
        compute.input_dtype, input_extents, input_steps
    )
    access_count += math.prod(tile.extents) * count_conflicts(
        compute.output_dtype, output_extents, [*tile.extents]
    )
    instructions = STAGING_INSTRUCTIONS + access_count * SHARED_ACCESS_INSTRUCTIONS
    cost = instructions * math.prod(counts) / tile.lanes
    return tile._replace(instructions=tile.instructions + cost)


def _can_unroll(compute: ComputeSpec, axis: Axis, max_window: int) -> bool:
    if axis.is_adaptive or (axis.is_global and axis.input_size > 1):  # One kernel for each length.
        return False
    if compute.is_transposed and (axis.dilation > 1 or axis.stride > 4):
        return False
    return (
        axis.window <= max_window and max(axis.stride, axis.span, abs(axis.pad_begin)) <= MAX_EXTENT
    )


def _generate_tiles(
    compute: ComputeSpec, shape: ShapeParams, lanes: int, thread_bytes: int, tuning: GpuTuning
) -> Iterator[ThreadTile]:
    _, height, width = axes = shape[:3]
    row_lanes, channel_lanes = (lanes, 1) if shape.channels == 1 else (1, lanes)
    registers = channel_lanes * (
        ceil_div(count_state_bytes(compute), 4) + _EXTRA_REGISTERS.get(compute.kind, 0)
    )
    if compute.is_packed:
        registers = ceil_div(registers, 2)
    # A gradient's tile holds whole strides, so that the same windows cover every tile.
    units = [axis.stride if compute.is_transposed else 1 for axis in axes]
    input_ratio = math.prod([axis.stride for axis in axes]) ** (-1 if compute.is_transposed else 1)
    output_bytes = channel_lanes * (
        STORAGE_TYPES[compute.input_dtype].byte_size * input_ratio
        + STORAGE_TYPES[compute.output_dtype].byte_size
    )
    column_options = _get_even_extents(get_output_extent(compute, width), units[2])
    if row_lanes > 1:  # Adjacent threads read adjacent vectors, and write whole ones.
        units[2] = row_lanes // math.gcd(row_lanes, width.stride)
        widest_store = max(
            GPU_ACCESS_BYTES // STORAGE_TYPES[compute.output_dtype].byte_size, units[2]
        )
        column_options = [n for n in {units[2], widest_store} if width.output_size % n == 0]

    # ptxas starts loads early, and an argmax also holds a position for each, so it would spill.
    max_loads = tuning.max_loads // 2 if compute.kind is OpKind.ARGMAX else tuning.max_loads
    row_options = _get_even_extents(get_output_extent(compute, height), units[1])
    for rows, columns in itertools.product(row_options, column_options):
        tile_extents = units[0], rows, columns
        output_count = math.prod(tile_extents)
        if output_count * output_bytes > thread_bytes and tile_extents != tuple(units):
            continue
        layers, lines, line_length = map(
            _count_inputs, itertools.repeat(compute), axes, tile_extents
        )
        load_count = layers * lines * ceil_div(line_length, row_lanes)
        if can_use_van_herk(compute, shape):
            live_count = layers * min(height.window, lines) * columns + line_length
            merge_count = layers * lines * _count_merges(width, columns)
            merge_count += layers * columns * _count_merges(height, rows)
        else:
            live_count = layers * min(_count_inputs(compute, height, units[1]), lines) * line_length
            merge_count = output_count * math.prod([axis.window for axis in axes])
        if live_count * registers > tuning.max_state_registers or load_count > max_loads:
            continue
        instructions = SETUP_INSTRUCTIONS + load_count * (LOAD_INSTRUCTIONS + registers * row_lanes)
        instructions += merge_count * registers + output_count * channel_lanes * STORE_INSTRUCTIONS
        if any(
            get_output_extent(compute, axis) % n for axis, n in zip(axes, tile_extents, strict=True)
        ):
            instructions += output_count * BOUNDS_CHECK_INSTRUCTIONS
        tile_count = math.prod(
            [
                ceil_div(get_output_extent(compute, a), n)
                for a, n in zip(axes, tile_extents, strict=True)
            ]
        )
        yield ThreadTile(instructions * tile_count / channel_lanes, tile_extents, lanes, load_count)


def _get_even_extents(total: int, unit: int) -> list[int]:
    """Return the multiples of `unit` that are the smallest for their number of tiles."""
    unit_count = ceil_div(total, unit)
    limits = range(1, min(unit_count, MAX_EXTENT // unit) + 1)
    return sorted({unit * ceil_div(unit_count, ceil_div(unit_count, limit)) for limit in limits})


def _count_inputs(compute: ComputeSpec, axis: Axis, output_count: int) -> int:
    """Return how many inputs along `axis` a tile loads. One that covers the axis skips padding."""
    if compute.is_transposed:
        return (output_count + axis.span - 2) // axis.stride + 1
    count = min((output_count - 1) * axis.stride + axis.span, output_count * axis.window)
    return min(count, axis.input_size) if output_count >= axis.output_size else count


def _count_merges(axis: Axis, output_count: int) -> int:
    shared = axis.window - 1 + (output_count - 1) * (axis.stride + 2)
    return min(output_count * (axis.window - 1), shared)
