"""Estimates the run time of a CPU kernel launch, for the server's scheduling decisions.

The model counts the vector reads, merges and writes of the launch's schedule. It is meant to be
right within a small factor on one current core; `benchmarks/kernels/cost_model.py` measures that.
"""

import math
from typing import cast

from poolserve_client.core.dtypes import DTYPES
from poolserve_client.core.geometry import Axis, ceil_div

from . import schedule_config as config
from .axes import SymbolicAxis, TransposedAxis
from .heuristics.common import count_reduction_terms, get_output_extent
from .launch import KernelLaunch
from .power import is_raised_by_logarithm
from .spec import MAX_SLIDING_WINDOWS, ComputeSpec, OpKind

SECONDS_PER_OPERATION = 0.6e-9
SECONDS_PER_BYTE = 0.06e-9
# In operations.
LOGARITHM_COST, POWER_COST, ORDERED_MERGE_COST, SCALED_MERGE_COST = 40, 2, 6, 10
INDEXED_MERGE_COST, WRITE_COST, WINDOW_SETUP_COST = 3, 4, 12


def estimate_sample_seconds(launch: KernelLaunch) -> float:
    """Return the estimated time of `launch` for one sample, on one thread."""
    compute, schedule = launch.compute, launch.generic_kernel.schedule
    shape = launch.shape
    depth_terms, height_terms, width_terms = count_reduction_terms(compute, shape)
    *outer_extents, columns = (get_output_extent(compute, axis) for axis in shape[:3])
    rows = shape.planes * math.prod(outer_extents)
    merge_cost = _get_merge_cost(compute)
    read_cost = merge_cost + _get_power_cost(compute.power) * (not compute.is_transposed)
    write_cost = WRITE_COST + _get_power_cost(
        compute.power if compute.is_transposed else 1 / compute.root
    )
    if isinstance(schedule, config.SeparableSchedule) and not compute.is_ordered:
        if schedule.use_vertical_sliding:
            height_terms = _count_sliding_terms(height_terms)
        width = (TransposedAxis if compute.is_transposed else SymbolicAxis)(*shape.width)
        line_length = cast(int, width.count_inputs(shape.tile_width))
        line_cost = line_length * depth_terms * height_terms * read_cost
        column_cost = _count_horizontal_terms(schedule, shape.width) * merge_cost + write_cost
        element_cost = ceil_div(columns, shape.tile_width) * line_cost + columns * column_cost
        row_cost = element_cost * shape.channels / _count_active_lanes(launch, columns)
    elif isinstance(schedule, config.ColumnStripsSchedule):
        read_count = width_terms * min(height_terms, shape.height.stride)
        vector_cost = read_count * read_cost + height_terms * merge_cost + write_cost
        row_cost = ceil_div(columns, schedule.lanes) * vector_cost
    elif isinstance(schedule, config.ScatterGatherSchedule):
        row_cost = columns * shape.channels * (INDEXED_MERGE_COST + WRITE_COST)
    else:
        window_cost = depth_terms * height_terms * width_terms * read_cost + write_cost
        row_cost = columns * window_cost * shape.channels / _count_active_lanes(launch, columns)
        if isinstance(schedule, config.DirectSchedule | config.ElementwiseSchedule):
            row_cost += columns * WINDOW_SETUP_COST
    row_cost += WINDOW_SETUP_COST
    elements = sum(
        math.prod(sizes) * shape.channels * shape.planes
        for sizes in zip(*[axis[:2] for axis in shape[:3]], strict=True)
    )
    memory_seconds = elements * DTYPES[compute.input_dtype].itemsize * SECONDS_PER_BYTE
    return float(rows * row_cost * SECONDS_PER_OPERATION + memory_seconds)


def _count_active_lanes(launch: KernelLaunch, columns: int) -> int:
    schedule, channels = launch.generic_kernel.schedule, launch.shape.channels
    if isinstance(
        schedule,
        config.ContiguousReduceSchedule | config.BroadcastSchedule | config.PackedPlanesSchedule,
    ):
        return schedule.lanes
    if isinstance(schedule, config.SeparableWidthSchedule):
        return min(schedule.lanes, columns * channels)
    if isinstance(schedule, config.SeparableChannelsSchedule):
        return min(schedule.lanes, 4 * channels)  # With few channels, one pass is still vectorized.
    return min(schedule.lanes, channels) if channels >= 4 else 1


def _count_horizontal_terms(schedule: config.SeparableSchedule, width: Axis) -> int:
    if isinstance(schedule, config.SeparableWidthSchedule):  # It also reduces the padding.
        return 2 * math.isqrt(width.window) if schedule.use_grouped_reduction else width.window
    terms = min(width.window, width.input_size)
    is_sliding = (
        isinstance(schedule, config.SeparableChannelsSchedule) and schedule.use_horizontal_sliding
    )
    return _count_sliding_terms(terms) if is_sliding else terms


def _count_sliding_terms(terms: int) -> int:
    return terms // MAX_SLIDING_WINDOWS + 3


def _get_merge_cost(compute: ComputeSpec) -> int:
    if compute.is_scaled:
        return SCALED_MERGE_COST
    if compute.is_ordered:
        return ORDERED_MERGE_COST
    return INDEXED_MERGE_COST if compute.kind in (OpKind.ARGMAX, OpKind.MAX_GRAD) else 1


def _get_power_cost(exponent: float) -> int:
    if exponent == 1:
        return 0
    return LOGARITHM_COST if is_raised_by_logarithm(exponent) else POWER_COST
