"""Selects a CPU schedule. `cpu_tiling` computes its tile sizes.

The selection depends on the computation and on one sample's shape, never on the batch size or the
thread count. That fixes the order of every float sum.
"""

import functools
from collections.abc import Iterator

from poolserve_client.core.dtypes import FLOAT_DTYPES
from poolserve_client.core.geometry import Axis, ceil_div

from ..axes import MAX_UNROLLED_TAPS
from ..buffer import COMPUTE_TYPES
from ..schedule_config import (
    VECTOR_UNROLL,
    BroadcastSchedule,
    ChannelReduceSchedule,
    ColumnStripsSchedule,
    ContiguousReduceSchedule,
    DirectSchedule,
    ElementwiseSchedule,
    LineBufferSchedule,
    PackedPlanesSchedule,
    ScatterGatherSchedule,
    Schedule,
    SeparableChannelsSchedule,
    SeparableWidthSchedule,
)
from ..spec import (
    GROUPS_PER_ROW,
    SCATTER_GATHER_KINDS,
    TABLE_LENGTH,
    UNIT_AXIS,
    ComputeSpec,
    OpKind,
    ShapeParams,
    Target,
)
from .common import (
    ScheduleSelection,
    can_slide,
    count_reduction_terms,
    get_output_extent,
    needs_compensated_sum,
)
from .cpu_tiling import compute_tiling, select_group_size, select_tap_group_size

MAX_SHUFFLED_STRIDE = 4
MIN_GROUPED_WINDOW = 8
MIN_CONTIGUOUS_WINDOW = 32
MIN_CHANNEL_REDUCE_WINDOW = 16
MAX_PACKED_WINDOW = 7
MAX_WIDE_STRIP_WINDOW = 4
MAX_PACKED_HEIGHT = 100  # A row index plus a window must fit an 8-bit lane.
MAX_BATCHED_WINDOW = 512  # Up to this length, several global windows share one vector.
_FORWARD_KINDS = (OpKind.MAX, OpKind.ARGMAX, OpKind.FLOAT_SUM, OpKind.INTEGER_SUM)


def select_cpu_schedule(
    target: Target, compute: ComputeSpec, shape: ShapeParams, override: Schedule | None
) -> ScheduleSelection | None:
    """Return the best schedule whose tiles fit, or `override`. Return None if that does not fit."""
    is_sliding_row = shape.height == UNIT_AXIS and shape.width.output_size > 1
    if (
        is_sliding_row
        and shape.width.window < MIN_CONTIGUOUS_WINDOW
        and not _has_positions(compute)
    ):
        # With the planes as rows, one tile holds several of them.
        shape = shape._replace(height=Axis(shape.planes, shape.planes, 1), planes=1)
    for schedule in [override] if override else _generate_candidates(target, compute, shape):
        if tiling := compute_tiling(compute, schedule, shape):
            # In an argmax, only a vector comparison is certain to signal a NaN.
            has_vectors = type(schedule) is DirectSchedule and shape.channels >= 4
            has_vectors |= type(schedule) is ColumnStripsSchedule
            if compute.kind is OpKind.MAX or has_vectors:
                compute = _enable_nan_speculation(target, compute)
            return ScheduleSelection(compute, schedule, *tiling)
    return None


def _has_positions(compute: ComputeSpec) -> bool:
    return compute.reads_positions or compute.kind in (OpKind.MAX_GRAD, *SCATTER_GATHER_KINDS)


@functools.lru_cache(maxsize=256)
def _enable_nan_speculation(target: Target, compute: ComputeSpec) -> ComputeSpec:
    """Only x86's comparison sets a flag on a quiet NaN, which makes the check free."""
    is_max = compute.kind in (OpKind.MAX, OpKind.ARGMAX)
    compares_floats = is_max and compute.accumulator_dtype in FLOAT_DTYPES
    return compute._replace(assume_no_nan=compares_floats and target.is_x86)


def _generate_candidates(
    target: Target, compute: ComputeSpec, shape: ShapeParams
) -> Iterator[Schedule]:
    """Yield the schedules that can compute this kernel, fastest first."""
    lanes = target.vector_bytes // COMPUTE_TYPES[compute.accumulator_dtype].byte_size
    if compute.kind is OpKind.ARGMAX or compute.counts_absent_elements:
        lanes = min(lanes, target.vector_bytes // 4)
    depth, height, width = shape[:3]
    is_one_row = depth == height == UNIT_AXIS
    if compute.is_scaled:
        is_long = needs_compensated_sum(compute, *count_reduction_terms(compute, shape))
        yield ElementwiseSchedule(use_compensated_sum=is_long)
    if compute.kind in SCATTER_GATHER_KINDS:
        yield ScatterGatherSchedule(lanes=lanes)
    is_global_plane = is_one_row and width.is_global and shape.channels == 1
    if compute.kind is OpKind.SUM_GRAD_ACCUMULATE and is_global_plane:
        yield BroadcastSchedule(lanes=lanes)

    has_few_channels = shape.channels < lanes
    is_separable = not compute.is_ordered and not compute.is_transposed
    # Positions can be counted along the lanes only if each lane is one element of a plane.
    can_vectorize_width = compute.kind is not OpKind.MAX_GRAD and (
        not compute.reads_positions or (shape.channels == 1 and not compute.is_ordered)
    )
    can_regroup_channels = not has_few_channels and compute.kind is not OpKind.ARGMAX
    is_contiguous, taps = (
        is_separable and is_one_row and width.dilation == 1,
        min(width.window, width.input_size),
    )
    has_little_overlap = width.is_adaptive or width.is_global or 4 * width.stride >= width.window
    if has_few_channels and can_vectorize_width:
        is_long = is_contiguous and taps >= MIN_CONTIGUOUS_WINDOW
        if (is_contiguous and width.is_global) or (is_long and has_little_overlap):
            yield _configure_contiguous_reduce(compute, shape, lanes)
        if is_separable and _should_pack_planes(compute, shape, lanes):
            yield PackedPlanesSchedule(lanes=lanes)
        if is_separable and _should_use_column_strips(compute, shape, lanes):
            yield ColumnStripsSchedule(lanes=lanes)
        yield from _configure_separable_width(compute, shape, lanes)
        if is_long:
            yield _configure_contiguous_reduce(compute, shape, lanes)
        if is_separable and depth.window * height.window > 1:
            yield _configure_separable_channels(compute, shape, lanes)
    elif (
        can_regroup_channels
        and is_contiguous
        and taps >= MIN_CHANNEL_REDUCE_WINDOW
        and has_little_overlap
    ):
        row_count = ceil_div(taps, select_tap_group_size(width) * GROUPS_PER_ROW)
        is_long = needs_compensated_sum(compute, row_count)
        yield ChannelReduceSchedule(lanes=lanes, use_compensated_sum=is_long)
    elif is_separable and not has_few_channels and (can_slide(height) or can_slide(width)):
        yield _configure_separable_channels(compute, shape, lanes)
    elif is_separable and can_regroup_channels and width.output_size > 1:
        # Along the row no lane is idle, whatever the channel count.
        has_idle_lanes = -shape.channels % lanes * 16 > shape.channels or shape.channels < 2 * lanes
        is_dense_overlap = width.stride == 1 < min(width.window, height.window)
        if is_dense_overlap and has_idle_lanes and can_vectorize_width:
            yield from _configure_separable_width(compute, shape, lanes)
        if width.dilation == 1 <= width.stride < width.window <= MAX_UNROLLED_TAPS:
            is_long = needs_compensated_sum(compute, *count_reduction_terms(compute, shape))
            yield LineBufferSchedule(lanes=lanes, use_compensated_sum=is_long)
    yield _configure_direct(compute, shape, lanes)


def _configure_direct(compute: ComputeSpec, shape: ShapeParams, lanes: int) -> Schedule:
    vector_unroll = VECTOR_UNROLL
    if shape.width.is_global:  # Its taps are far apart, so each loads more adjacent memory.
        vector_unroll *= 2
    if compute.kind in (OpKind.ARGMAX, OpKind.MAX_GRAD):
        vector_unroll = VECTOR_UNROLL // 2  # Their states need more registers.
    if shape.channels < lanes:
        lanes, vector_unroll = 1 << (shape.channels.bit_length() - 1), 1
    return DirectSchedule(
        lanes=lanes,
        vector_unroll=vector_unroll,
        use_compensated_sum=needs_compensated_sum(compute, *count_reduction_terms(compute, shape)),
    )


def _should_use_column_strips(compute: ComputeSpec, shape: ShapeParams, lanes: int) -> bool:
    """Return whether strips apply, and beat the two passes of `separable_width`."""
    depth, height, width = shape[:3]
    # A strip converts and shuffles each tap separately. That pays only where rows are so short that
    # the two passes spend their time starting loops, or where a merge is expensive.
    has_cheap_taps = (
        compute.input_dtype in (compute.accumulator_dtype, "bfloat16")
        and compute.power in (1, 2)
        and width.stride <= 2
        and width.window <= MAX_WIDE_STRIP_WINDOW
    )
    return (
        compute.kind in _FORWARD_KINDS
        and not (compute.is_masked or compute.has_wide_positions)
        and shape.channels == 1
        and depth == UNIT_AXIS
        and all(
            axis.dilation == 1 <= axis.stride <= MAX_SHUFFLED_STRIDE
            and 0 <= axis.pad_begin < axis.window <= MAX_PACKED_WINDOW
            and (axis.output_size - 1) * axis.stride < axis.input_size
            for axis in (height, width)
        )
        and (has_cheap_taps or compute.kind is OpKind.ARGMAX or width.output_size < 4 * lanes)
    )


def _should_pack_planes(compute: ComputeSpec, shape: ShapeParams, lanes: int) -> bool:
    """Return whether rows fill vectors poorly, and each output has its input's position."""
    depth, height, width = shape[:3]
    return (
        3 * width.input_size < 2 * lanes
        and height.input_size <= min(MAX_PACKED_HEIGHT, TABLE_LENGTH // 2 // width.input_size)
        and compute.kind in (OpKind.MAX, OpKind.FLOAT_SUM, OpKind.INTEGER_SUM)
        and not compute.is_masked
        and shape.channels == 1
        and depth == UNIT_AXIS
        and all(
            axis.stride == axis.dilation == 1
            and axis.output_size == axis.input_size
            and 0 <= axis.pad_begin < axis.window <= MAX_PACKED_WINDOW
            for axis in (height, width)
        )
    )


def _configure_contiguous_reduce(compute: ComputeSpec, shape: ShapeParams, lanes: int) -> Schedule:
    width = shape.width
    is_batched = width.is_global and shape.channels == 1 and width.input_size <= MAX_BATCHED_WINDOW
    max_taps = lanes if is_batched or shape.channels > 1 else lanes * VECTOR_UNROLL
    taps_per_load = min(max_taps, 1 << (min(width.window, width.input_size).bit_length() - 1))
    return ContiguousReduceSchedule(
        lanes=taps_per_load,
        windows_per_vector=min(lanes, 8) if is_batched else 1,
        use_compensated_sum=needs_compensated_sum(compute, width.window // taps_per_load),
    )


def _configure_separable_width(
    compute: ComputeSpec, shape: ShapeParams, lanes: int
) -> Iterator[Schedule]:
    """Yield the schedule, if it supports this kernel."""
    depth, height, width = shape[:3]
    is_one_long_window = get_output_extent(compute, width) == 1 and width.window > 8
    if not 1 <= width.stride <= MAX_SHUFFLED_STRIDE or is_one_long_window:
        return
    is_mostly_padding = width.window > 8 * width.stride * width.output_size
    if compute.is_transposed and (shape.channels > 1 or is_mostly_padding):
        return
    if compute.is_ordered and (depth != UNIT_AXIS or height.is_adaptive):
        return
    is_separable = not compute.is_ordered and not compute.is_transposed
    is_grouped = is_separable and width.stride == width.dilation == 1
    is_grouped &= width.window >= MIN_GROUPED_WINDOW
    width_terms = width.window // (select_group_size(width.window) if is_grouped else 1)
    term_counts = *count_reduction_terms(compute, shape)[:2], width_terms
    yield SeparableWidthSchedule(
        lanes=lanes,
        use_vertical_sliding=is_separable and can_slide(height),
        use_grouped_reduction=is_grouped,
        use_compensated_sum=needs_compensated_sum(compute, *term_counts),
    )


def _configure_separable_channels(compute: ComputeSpec, shape: ShapeParams, lanes: int) -> Schedule:
    return SeparableChannelsSchedule(
        lanes=lanes,
        use_vertical_sliding=can_slide(shape.height),
        use_horizontal_sliding=can_slide(shape.width),
        use_compensated_sum=needs_compensated_sum(compute, *count_reduction_terms(compute, shape)),
    )
