"""The factors that turn the divisors of one pooling into those of another with the same windows."""

import math

from ..semantics import ResolvedPooling
from ..window_analysis import get_representative_windows
from .steps import MAX_VECTOR_LENGTH, Scale

MAX_MULTIPLIER_ELEMENTS = 2**22


def compute_scale(source: ResolvedPooling, actual: ResolvedPooling) -> Scale | None:
    """Return the step that scales the output of `actual` to that of `source`, or None if none does.

    A divisor is a product of one term per axis, so the multiplier is too. The output of an empty
    window is scaled by an arbitrary positive factor.
    """
    center = [size // 2 for size in source.output_sizes]
    center_factor = _compute_factor(source, actual, center)

    def compute_relative_factor(axis_index: int, index: int) -> float:
        output_index = [*center[:axis_index], index, *center[axis_index + 1 :]]
        if not source.count_taps(output_index).in_bounds:
            return 1.0
        return _compute_factor(source, actual, output_index) / center_factor

    if not source.count_taps(center).in_bounds or not 0 < abs(center_factor) < math.inf:
        return None
    varying_sizes = {
        axis_index: axes[0].output_size
        for axis_index, axes in enumerate(zip(source.axes, actual.axes, strict=True))
        if any(
            not math.isclose(compute_relative_factor(axis_index, index), 1, rel_tol=1e-12)
            for index in get_representative_windows(*axes)
        )
    }
    sizes = varying_sizes.values()
    if max(sizes, default=0) > MAX_VECTOR_LENGTH or math.prod(sizes) > MAX_MULTIPLIER_ELEMENTS:
        return None
    axis_factors = tuple(
        (
            actual.first_spatial_axis + axis_index,
            tuple(compute_relative_factor(axis_index, index) for index in range(size)),
        )
        for axis_index, size in varying_sizes.items()
    )
    is_valid = all(0 < factor < math.inf for _, factors in axis_factors for factor in factors)
    return Scale(center_factor, axis_factors) if is_valid else None


def _compute_factor(
    source: ResolvedPooling, actual: ResolvedPooling, output_index: list[int]
) -> float:
    """Return the ratio of the outputs at `output_index`, or NaN if it is not a real number."""
    try:
        source_divisor, actual_divisor = (
            math.pow(side.compute_divisor(side.count_taps(output_index)), 1 / side.power)
            for side in (source, actual)
        )
        return actual_divisor / source_divisor
    except (ArithmeticError, ValueError):
        return math.nan
