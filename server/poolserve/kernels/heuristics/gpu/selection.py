"""Selects among the GPU schedules, with or without shared-memory staging."""

import dataclasses
import math

from poolserve_client.core.geometry import Axis, ceil_div

from ...buffer import COMPUTE_TYPES, STORAGE_TYPES
from ...schedule_config import (
    GpuBroadcastSchedule,
    GpuDirectSchedule,
    GpuElementwiseSchedule,
    GpuRegisterTileSchedule,
    GpuScatterGatherSchedule,
    GpuSchedule,
    GpuWarpReduceSchedule,
    Schedule,
)
from ...spec import (
    AXIS_NAMES,
    GPU_ACCESS_BYTES,
    UNIT_AXIS,
    WARP_THREADS,
    ComputeSpec,
    OpKind,
    ShapeParams,
    Target,
)
from ..common import (
    ScheduleSelection,
    can_slide,
    count_reduction_terms,
    get_output_extent,
    needs_compensated_sum,
)
from .block_tile import select_block_tile
from .grid import UNPOOLED_KINDS, count_threads_per_tile, count_unpooled_elements
from .thread_tile import can_use_van_herk, is_memory_bound, select_thread_tile
from .tuning import GpuTuning

MIN_DIRECT_ACCESS_BYTES = 8
BROADCAST_COLUMNS = 13  # An odd number, so that adjacent threads use different banks.
MAX_REDUCED_CHANNELS = 7  # With more, adjacent threads take channels instead of taps.
_WINDOW_FIELDS = tuple(
    f"{axis}.{field}"
    for axis in AXIS_NAMES
    for field in ("window", "stride", "dilation", "pad_begin")
)


def select_gpu_schedule(
    target: Target,
    compute: ComputeSpec,
    shape: ShapeParams,
    override: Schedule | None,
    tuning: GpuTuning,
) -> ScheduleSelection | None:
    """Return the best schedule, or `override`. Return None if that does not fit shared memory."""
    shape = shape._replace(block_threads=tuning.block_threads)
    if compute.is_scaled:
        is_long = needs_compensated_sum(compute, *count_reduction_terms(compute, shape))
        return ScheduleSelection(
            compute, GpuElementwiseSchedule(use_compensated_sum=is_long), shape
        )
    if compute.kind in (OpKind.GATHER, OpKind.CLAIM_OWNERS, *UNPOOLED_KINDS):
        lanes = math.gcd(count_unpooled_elements(shape), 4) if compute.kind in UNPOOLED_KINDS else 1
        return ScheduleSelection(compute, GpuScatterGatherSchedule(lanes=lanes), shape)

    has_canonical_nan = target.is_ptx and _always_computes(compute, shape)
    compute = compute._replace(has_canonical_nan=has_canonical_nan)
    if isinstance(override, GpuSchedule):
        if override.split_axis is None:
            return _tile_unstaged(compute, override, shape, tuning)
        return _tile_staged(compute, override, shape, tuning)
    compute = compute._replace(is_packed=_can_pack(compute, shape))
    unstaged = _configure_schedule(compute, shape, tuning, is_staged=False)
    use_staging = tuning.use_staging if not compute.is_masked else False
    if use_staging or (use_staging is None and _has_narrow_accesses(compute, unstaged, shape)):
        staged = _configure_schedule(compute, shape, tuning, is_staged=True)
        if selection := _tile_staged(compute, staged, shape, tuning):
            return selection
    return _tile_unstaged(compute, unstaged, shape, tuning)


def _tile_unstaged(
    compute: ComputeSpec, schedule: GpuSchedule, shape: ShapeParams, tuning: GpuTuning
) -> ScheduleSelection:
    group_size = vector_count = ceil_div(shape.channels, schedule.lanes)
    if any(axis.window > axis.stride > 0 and axis.output_size > 1 for axis in shape[1:3]):
        min_size = tuning.channel_group_bytes // (schedule.lanes * _get_input_bytes(compute))
        divisors = (n for n in range(max(min_size, 1), 4 * min_size) if vector_count % n == 0)
        group_size = next(divisors, vector_count)
    return _create_selection(compute, schedule, shape._replace(channel_group_size=group_size))


def _tile_staged(
    compute: ComputeSpec, schedule: GpuSchedule, shape: ShapeParams, tuning: GpuTuning
) -> ScheduleSelection | None:
    thread_count = count_threads_per_tile(schedule, shape)
    tile = select_block_tile(compute, shape, schedule, thread_count, tuning.shared_bytes)
    if tile is None:
        return None
    schedule = dataclasses.replace(schedule, split_axis=tile.split_axis)
    return _create_selection(compute, schedule, tile.shape)


def _create_selection(
    compute: ComputeSpec, schedule: GpuSchedule, shape: ShapeParams
) -> ScheduleSelection:
    is_unrolled = isinstance(schedule, GpuRegisterTileSchedule)
    return ScheduleSelection(compute, schedule, shape, _WINDOW_FIELDS if is_unrolled else ())


def _configure_schedule(
    compute: ComputeSpec, shape: ShapeParams, tuning: GpuTuning, *, is_staged: bool
) -> GpuSchedule:
    lanes = math.gcd(_get_max_lanes(compute), shape.channels)
    is_global = shape.width.is_global and shape.depth == shape.height == UNIT_AXIS
    if compute.kind is OpKind.SUM_GRAD_ACCUMULATE and is_global:
        return GpuBroadcastSchedule(lanes=lanes, thread_tile=(1, 1, BROADCAST_COLUMNS))
    is_long = needs_compensated_sum(compute, *count_reduction_terms(compute, shape))
    return (
        _configure_register_tile(compute, shape, tuning, is_staged)
        or _configure_warp_reduce(compute, shape, tuning, is_staged)
        or GpuDirectSchedule(lanes=lanes, use_compensated_sum=is_long)
    )


def _configure_register_tile(
    compute: ComputeSpec, shape: ShapeParams, tuning: GpuTuning, is_staged: bool
) -> GpuSchedule | None:
    if compute.is_masked:
        return None
    is_planar = shape.channels == 1
    contiguous_length = shape.width.input_size if is_planar else shape.channels
    lanes = math.gcd(_get_max_lanes(compute), contiguous_length)
    if is_planar and (is_staged or compute.is_transposed):
        lanes = 1
    lane_options = [lanes >> shift for shift in range(lanes.bit_length())]
    if compute.is_packed and not is_planar:
        lane_options = lane_options[:-1] or lane_options  # A register holds two lanes.
    tile = None
    for options in ([lanes], lane_options) if is_memory_bound(shape) else (lane_options,):
        tile = tile or select_thread_tile(compute, shape, options, is_staged, tuning)
    if tile is None:
        return None
    store_width = 1
    if is_planar and not is_staged:
        max_width = GPU_ACCESS_BYTES // STORAGE_TYPES[compute.output_dtype].byte_size
        store_width = math.gcd(tile.extents[2], get_output_extent(compute, shape.width), max_width)
    return GpuRegisterTileSchedule(
        lanes=tile.lanes,
        thread_tile=tile.extents,
        store_width=store_width,
        use_van_herk=can_use_van_herk(compute, shape),
    )


def _configure_warp_reduce(
    compute: ComputeSpec, shape: ShapeParams, tuning: GpuTuning, is_staged: bool
) -> GpuSchedule | None:
    width, is_associative = shape.width, not (compute.is_ordered or compute.is_transposed)
    length = min(width.window, width.input_size)
    is_long = (length >= WARP_THREADS and not can_slide(width)) or (width.is_global and length > 1)
    if not (is_long and is_associative and shape.channels <= MAX_REDUCED_CHANNELS):
        return None
    lanes = 1
    if width.dilation == shape.channels == 1 and not (width.is_adaptive or is_staged):
        stride = width.stride * (width.output_size > 1)
        boundaries = width.input_size, width.window, stride, width.pad_begin
        lanes = math.gcd(_get_max_lanes(compute), *boundaries)
    thread_bytes = tuning.staged_thread_bytes if is_staged else tuning.direct_thread_bytes // 2
    taps_per_thread = min(thread_bytes // _get_input_bytes(compute), 64 * lanes)
    thread_count = 1 << (ceil_div(length, max(taps_per_thread, 1)) - 1).bit_length()
    if not is_staged and length >= 4 * lanes:  # Two vectors fill a 32-byte memory sector.
        thread_count = max(thread_count, 2)
    thread_count = min(thread_count, WARP_THREADS)
    term_counts = *count_reduction_terms(compute, shape)[:2], length // lanes // thread_count
    return GpuWarpReduceSchedule(
        lanes=lanes,
        threads_per_window=thread_count,
        use_compensated_sum=needs_compensated_sum(compute, *term_counts),
    )


def _get_input_bytes(compute: ComputeSpec) -> int:
    return STORAGE_TYPES[compute.input_dtype].byte_size


def _get_max_lanes(compute: ComputeSpec) -> int:
    if compute.power not in (1, 2):
        return 1  # The series for a power needs too many registers.
    lanes = GPU_ACCESS_BYTES // _get_input_bytes(compute)
    has_positions = compute.kind in (OpKind.ARGMAX, OpKind.MAX_GRAD)
    has_wide_state = has_positions or COMPUTE_TYPES[compute.accumulator_dtype].bits == 64
    has_wide_state |= compute.output_dtype == "int64"
    return min(lanes, 4) if has_wide_state else lanes


def _has_narrow_accesses(compute: ComputeSpec, unstaged: GpuSchedule, shape: ShapeParams) -> bool:
    max_lanes = _get_max_lanes(compute)
    if shape.channels > 1:
        access_bytes = math.gcd(max_lanes, shape.channels) * _get_input_bytes(compute)
        return access_bytes < MIN_DIRECT_ACCESS_BYTES or isinstance(unstaged, GpuWarpReduceSchedule)
    if isinstance(unstaged, GpuRegisterTileSchedule) and shape.height.input_size == 1:
        return True  # A thread would have only one load in flight.
    return unstaged.lanes < max_lanes or max_lanes == 1


def _can_pack(compute: ComputeSpec, shape: ShapeParams) -> bool:
    """Return whether `PackedMax` applies. For bytes, it pays only with vectors of channels."""
    if compute.kind is not OpKind.MAX or compute.has_initial or compute.magnitude_sign:
        return False
    if compute.is_minimum or compute.is_masked:
        return False
    if _get_input_bytes(compute) == 1:
        return shape.channels % 4 == 0 and shape.channels > MAX_REDUCED_CHANNELS
    return compute.input_dtype in ("float16", "bfloat16")


def _always_computes(compute: ComputeSpec, shape: ShapeParams) -> bool:
    """Return whether each output is a float32 sum or maximum of at least two elements."""
    selects_bits = compute.magnitude_sign or compute.is_minimum or compute.reads_positions
    if compute.accumulator_dtype != "float32" or selects_bits:
        return False
    return compute.is_transposed or math.prod(map(_count_min_taps, shape[:3])) > 1


def _count_min_taps(axis: Axis) -> int:
    """Return a lower bound on the in-bounds taps of a window along `axis`."""
    if axis.may_be_empty or axis.is_adaptive or axis.dilation > 1:
        return int(not axis.may_be_empty)
    edges = axis.get_taps(0), axis.get_taps(axis.output_size - 1)
    return min(min(taps.stop, axis.input_size) - max(taps.start, 0) for taps in edges)
