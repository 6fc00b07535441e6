"""Computes the tile sizes of a CPU schedule, so that its scratch space fits and stays in cache."""

import math
from collections.abc import Callable
from typing import Any

from poolserve_client.core.dtypes import DTYPES
from poolserve_client.core.geometry import Axis, ceil_div

from ..schedule_config import (
    VECTOR_UNROLL,
    ChannelReduceSchedule,
    ColumnStripsSchedule,
    ContiguousReduceSchedule,
    DirectSchedule,
    LineBufferSchedule,
    PackedPlanesSchedule,
    Schedule,
    SeparableChannelsSchedule,
    SeparableWidthSchedule,
)
from ..spec import (
    GROUPS_PER_ROW,
    MAX_SLIDING_WINDOWS,
    SCRATCH_BYTES,
    TABLE_LENGTH,
    ComputeSpec,
    OpKind,
    ShapeParams,
)
from .common import (
    compute_tile_size,
    count_reduction_terms,
    count_state_bytes,
    get_output_extent,
)

L1_CACHE_BYTES = 12 << 10  # Scratch lines of this size stay in the L1 cache between two passes.
MAX_TAP_GROUP_SIZE, MAX_BLOCK_CHANNELS = 5, 1024
DIRECT_TILE_ELEMENTS = 1 << 14
MAX_TILE_LOADS = 1 << 18  # A tile is the unit of parallelism, and of cancellation.
MAX_HALO_LOADS_PER_TAP = 8
MIN_STRIP_ROWS = 12  # Fewer would reload too many rows that adjacent tiles share.


# A shape with its tile sizes, and the sizes that must be constants. None if no tile fits.
Tiling = tuple[ShapeParams, tuple[str, ...]] | None


def compute_tiling(compute: ComputeSpec, schedule: Schedule, shape: ShapeParams) -> Tiling:
    tiling_function = _TILING_FUNCTIONS.get(type(schedule))
    return tiling_function(compute, schedule, shape) if tiling_function else (shape, ())


def _tile_direct(compute: ComputeSpec, schedule: DirectSchedule, shape: ShapeParams) -> Tiling:
    if shape.channels < schedule.lanes:
        return None
    loads_per_pixel = shape.channels * math.prod(count_reduction_terms(compute, shape))
    max_columns = MAX_TILE_LOADS // loads_per_pixel
    columns = compute_tile_size(get_output_extent(compute, shape.width), max_columns)
    max_rows = DIRECT_TILE_ELEMENTS // (loads_per_pixel * columns)
    rows = compute_tile_size(get_output_extent(compute, shape.height), max_rows)
    return shape._replace(tile_height=rows, tile_width=columns), ()


def _tile_line_buffer(
    compute: ComputeSpec, schedule: LineBufferSchedule, shape: ShapeParams
) -> Tiling:
    pitch = ceil_div(shape.channels, schedule.lanes) * schedule.lanes
    ring_bytes = 2 * shape.width.window * pitch * count_state_bytes(compute)
    if shape.channels < schedule.lanes or ring_bytes > SCRATCH_BYTES:
        return None
    loads_per_column = shape.channels * math.prod(count_reduction_terms(compute, shape)[:2])
    max_columns = max(MAX_TILE_LOADS // loads_per_column, 2 * shape.width.window)
    columns = compute_tile_size(shape.width.output_size, max_columns)
    max_rows = DIRECT_TILE_ELEMENTS // (columns * loads_per_column)
    rows = compute_tile_size(shape.height.output_size, max_rows)
    tiled = shape._replace(tile_height=rows, tile_width=columns, scratch_pitch=pitch)
    return tiled, ("width.window", "width.stride", "height.window")


def _tile_column_strips(
    compute: ComputeSpec, schedule: ColumnStripsSchedule, shape: ShapeParams
) -> Tiling:
    height, width = shape.height, shape.width
    input_row_bytes = width.input_size * DTYPES[compute.input_dtype].itemsize
    index_bytes = 8 * (compute.kind is OpKind.ARGMAX)
    output_row_bytes = width.output_size * (DTYPES[compute.output_dtype].itemsize + index_bytes)
    step_bytes = input_row_bytes * height.stride + output_row_bytes
    max_rows = min(max(L1_CACHE_BYTES // step_bytes, MIN_STRIP_ROWS), TABLE_LENGTH)
    rows = compute_tile_size(height.output_size, max_rows)
    plane_bytes = input_row_bytes * height.input_size + output_row_bytes * height.output_size
    planes = max(L1_CACHE_BYTES // plane_bytes, 1) if rows == height.output_size else 1
    if (rows + height.window) * step_bytes > SCRATCH_BYTES // 2:
        return None
    static_params = "height.window", "height.stride", "width.window", "width.stride"
    return shape._replace(tile_planes=planes, tile_height=rows), (*static_params, "width.pad_begin")


def _tile_packed_planes(
    compute: ComputeSpec, schedule: PackedPlanesSchedule, shape: ShapeParams
) -> Tiling:
    plane_bytes = shape.height.input_size * shape.width.input_size * count_state_bytes(compute)
    static_params = "height.window", "height.pad_begin", "width.window", "width.pad_begin"
    return shape._replace(tile_planes=max(L1_CACHE_BYTES // 2 // plane_bytes, 1)), static_params


def select_tap_group_size(width: Axis) -> int:
    """Return the pixels to read together. The CPU must prefetch each as a stream of its own."""
    return compute_tile_size(min(width.window, width.input_size), MAX_TAP_GROUP_SIZE)


def _tile_channel_reduce(
    compute: ComputeSpec, schedule: ChannelReduceSchedule, shape: ShapeParams
) -> Tiling:
    group_size, step = select_tap_group_size(shape.width), schedule.lanes * VECTOR_UNROLL
    row_count = ceil_div(
        min(shape.width.window, shape.width.input_size), group_size * GROUPS_PER_ROW
    )
    row_capacity = SCRATCH_BYTES // count_state_bytes(compute) // row_count - schedule.lanes
    max_channels = min(row_capacity, MAX_BLOCK_CHANNELS)
    block_channels = shape.channels
    if block_channels > max_channels:
        if max_channels < step:
            return None
        block_channels = step * compute_tile_size(
            ceil_div(shape.channels, step), max_channels // step
        )
    return shape._replace(tap_group_size=group_size, scratch_pitch=block_channels), ()


def _tile_contiguous_reduce(
    compute: ComputeSpec, schedule: ContiguousReduceSchedule, shape: ShapeParams
) -> Tiling:
    is_batched = schedule.windows_per_vector > 1
    return shape, ("channels", "width.output_size") if is_batched else ("channels",)


def _tile_separable_width(
    compute: ComputeSpec, schedule: SeparableWidthSchedule, shape: ShapeParams
) -> Tiling:
    height, width, channels, lanes = shape.height, shape.width, shape.channels, schedule.lanes
    stride, state_bytes = 1 if compute.is_transposed else width.stride, count_state_bytes(compute)
    capacity, cached_length = (
        SCRATCH_BYTES // state_bytes - 2 * lanes,
        L1_CACHE_BYTES // state_bytes,
    )
    min_rows = 1
    if schedule.use_vertical_sliding:
        min_rows = min(height.window, height.output_size, MAX_SLIDING_WINDOWS)
    min_lines = height.span if compute.is_ordered else min_rows
    halo = width.span + width.stride
    margin = halo * channels + lanes
    max_length = min(capacity // min_lines - margin, max(cached_length, 4 * margin))
    max_columns = min(max_length // stride, TABLE_LENGTH) // channels
    if max_columns < 1 or _is_halo_dominant(compute, width, max_columns):
        return None
    columns = compute_tile_size(get_output_extent(compute, width), max_columns)
    pitch = ceil_div(((columns - 1) * stride + halo) * channels, lanes) * lanes
    lines = max(cached_length // pitch, min_lines)
    max_rows = (lines - height.span) // height.stride + 1 if compute.is_ordered else lines
    max_rows = min_rows if schedule.use_vertical_sliding else max_rows
    tiled = shape._replace(
        tile_height=compute_tile_size(get_output_extent(compute, height), max_rows),
        tile_width=columns,
        scratch_pitch=pitch,
        tap_group_size=select_group_size(width.window) if schedule.use_grouped_reduction else 1,
    )
    return tiled, ("width.stride",) if stride == 1 else ("width.stride", "channels")


def _is_halo_dominant(compute: ComputeSpec, width: Axis, columns: int) -> bool:
    """Return whether tiles of `columns` would load a dilated window's gaps more than its taps."""
    is_split = columns < get_output_extent(compute, width)
    return is_split and width.span > MAX_HALO_LOADS_PER_TAP * columns * width.window


def select_group_size(window: int) -> int:
    """Return the group size near the square root of `window` that needs the fewest loads."""
    root = math.isqrt(window)
    return min(range(root - 1, root + 3), key=lambda size: size + sum(divmod(window, size)))


def _tile_separable_channels(
    compute: ComputeSpec, schedule: SeparableChannelsSchedule, shape: ShapeParams
) -> Tiling:
    height, width = shape.height, shape.width
    has_few_channels = shape.channels < schedule.lanes
    block_channels = shape.channels if has_few_channels else schedule.lanes * VECTOR_UNROLL
    step = width.stride or width.window
    capacity = SCRATCH_BYTES // count_state_bytes(compute) // block_channels
    max_rows = min(height.window, MAX_SLIDING_WINDOWS)
    if not schedule.use_vertical_sliding:
        loads_per_row = width.input_size * shape.channels * min(height.window, height.input_size)
        max_rows = min(4 * MAX_TILE_LOADS // loads_per_row, 4)
    max_rows = min(max_rows, capacity // min(2 * width.span, width.input_size))
    rows = compute_tile_size(height.output_size, max_rows)
    max_length, columns = capacity // rows, width.output_size
    if max_length < min(width.span, width.input_size):
        return None
    if max_length < width.input_size:
        columns = compute_tile_size(columns, (max_length - width.span) // step + 1)
        if _is_halo_dominant(compute, width, columns):
            return None
    pitch = min((columns - 1) * step + width.span, width.input_size) * block_channels
    tiled = shape._replace(tile_height=rows, tile_width=columns, scratch_pitch=pitch)
    return tiled, ("channels",) if has_few_channels else ()


_TILING_FUNCTIONS: dict[type, Callable[[ComputeSpec, Any, ShapeParams], Tiling]] = {
    LineBufferSchedule: _tile_line_buffer,
    ChannelReduceSchedule: _tile_channel_reduce,
    ColumnStripsSchedule: _tile_column_strips,
    PackedPlanesSchedule: _tile_packed_planes,
    DirectSchedule: _tile_direct,
    ContiguousReduceSchedule: _tile_contiguous_reduce,
    SeparableWidthSchedule: _tile_separable_width,
    SeparableChannelsSchedule: _tile_separable_channels,
}
