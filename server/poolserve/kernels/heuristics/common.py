"""The quantities that the CPU and GPU heuristics both use."""

from typing import NamedTuple

from poolserve_client.core.geometry import Axis, ceil_div

from ..buffer import COMPUTE_TYPES
from ..schedule_config import Schedule
from ..spec import ComputeSpec, OpKind, ShapeParams

MAX_UNCOMPENSATED_TERMS = 64
MIN_SLIDING_WINDOW = 7
_FLOAT_SUM_KINDS = (
    OpKind.FLOAT_SUM,
    OpKind.SUM_GRAD_SCALE,
    OpKind.SUM_GRAD_ACCUMULATE,
    OpKind.MAX_GRAD,
)


class ScheduleSelection(NamedTuple):
    compute: ComputeSpec  # With the optimizations that the target and the schedule allow.
    schedule: Schedule
    shape: ShapeParams  # With the tile sizes.
    static_params: tuple[str, ...] = ()  # The sizes that the schedule needs as constants.


def can_slide(axis: Axis) -> bool:
    """Return whether van Herk's algorithm pays along `axis`."""
    is_long = axis.window >= MIN_SLIDING_WINDOW and axis.output_size > 2
    return is_long and axis.stride == axis.dilation == 1


def needs_compensated_sum(compute: ComputeSpec, *term_counts: int) -> bool:
    if compute.is_scaled and compute.is_transposed:  # Its state is not a single sum.
        return False
    is_long = compute.is_compensated or max(term_counts) > MAX_UNCOMPENSATED_TERMS
    return is_long and not compute.is_ordered and compute.kind in _FLOAT_SUM_KINDS


def count_reduction_terms(compute: ComputeSpec, shape: ShapeParams) -> list[int]:
    """Return the maximum number of terms that one output reduces along each axis."""
    if compute.is_transposed:
        return [ceil_div(axis.window * axis.output_size, axis.input_size) for axis in shape[:3]]
    return [min(axis.window, axis.input_size) for axis in shape[:3]]


def count_state_bytes(compute: ComputeSpec) -> int:
    """Return the size of one lane of a partial reduction."""
    size = COMPUTE_TYPES[compute.accumulator_dtype].byte_size
    if compute.kind is OpKind.INTEGER_SUM and compute.input_dtype == "int64":
        size *= 2
    if compute.kind is OpKind.ARGMAX or compute.counts_absent_elements:
        size += 8 if compute.has_wide_positions else 4
    return size


def get_output_extent(compute: ComputeSpec, axis: Axis) -> int:
    """Return the number of elements that the kernel writes along `axis`."""
    return axis.input_size if compute.is_transposed else axis.output_size


def compute_tile_size(total: int, max_size: int) -> int:
    """Return the size of the fewest equal tiles of `total` that do not exceed `max_size`."""
    return ceil_div(total, ceil_div(total, max(max_size, 1)))
