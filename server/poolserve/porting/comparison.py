"""`compare`: the differences between two poolings, at a cost independent of the input size."""

import dataclasses
import math
from collections.abc import Sequence

import numpy.typing as npt

from poolserve_client.core import validation
from poolserve_client.core.descriptor import NanRule, Reduction
from poolserve_client.core.dtypes import get_dtype_name, get_lowest_finite
from poolserve_client.job import Pooling
from poolserve_client.layers import as_pooling

from .differences import (
    SEMANTIC_RULES,
    Difference,
    find_semantic_difference,
    format_contrast,
    get_labels,
)
from .input_sizes import SizeProbe
from .runtime_differences import describe_runtime_differences
from .semantics import ResolvedPooling


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It is true if the poolings are `equivalent`."""

    differences: tuple[Difference, ...]
    transpose: tuple[int, ...]  # The second pooling takes x.transpose(transpose).

    @property
    def equivalent(self) -> bool:
        """Whether the results on this shape differ at most in layout, rounding, NaN or infinity."""
        return all(difference.rule not in SEMANTIC_RULES for difference in self.differences)

    def __bool__(self) -> bool:
        return self.equivalent


def compare(
    first: Pooling,
    second: Pooling,
    *,
    shape: Sequence[int | None],
    dtype: npt.DTypeLike = "float32",
) -> Comparison:
    """Compare the pooled values of two layers or descriptors, without pooling a tensor.

    Args:
        first: The reference pooling.
        second: The pooling to compare with it, which may have another layout.
        shape: The input shape, in the layout of `first`. The batch size may be -1 or None.
        dtype: The input dtype.

    Returns:
        The differences, and the permutation from the input of `first` to that of `second`.

    Raises:
        PoolError: If an argument is invalid, or either pooling rejects the input.
    """
    lhs, second = resolve_pooling(first, shape, dtype), as_pooling("second", second)
    rhs = lhs.resolve_on_same_input(second)
    semantic_difference = find_semantic_difference(lhs, rhs)
    differences = [semantic_difference] if semantic_difference else []
    if not semantic_difference:
        differences += find_numeric_differences(lhs, rhs)
        if mismatch := SizeProbe(lhs).find_mismatch(second):
            differences.append(Difference("input size", str(mismatch)))
    if detail := describe_runtime_differences(lhs, rhs):
        differences.append(Difference("onnxruntime", detail))
    if lhs.keeps_spatial_axes != rhs.keeps_spatial_axes:
        lhs_value, rhs_value = ("kept" if s.keeps_spatial_axes else "dropped" for s in (lhs, rhs))
        contrast = format_contrast(lhs.pooling, lhs_value, second, rhs_value)
        differences.append(Difference("output axes", f"spatial axes of size 1 are {contrast}"))
    order = lhs.get_transpose_to(second)
    if lhs.channels_last != rhs.channels_last:
        differences.insert(0, describe_transposition(lhs, rhs, order))
    return Comparison(tuple(differences), order)


def resolve_pooling(
    pooling: Pooling, shape: Sequence[int | None], dtype: npt.DTypeLike
) -> ResolvedPooling:
    """Validate `shape` and `dtype` and resolve `pooling`. Raise the same errors as `pool`."""
    pooling, sizes = as_pooling("pooling", pooling), validation.parse_input_shape(shape)
    return ResolvedPooling(pooling, sizes, get_dtype_name(dtype))


def describe_transposition(
    lhs: ResolvedPooling, rhs: ResolvedPooling, order: tuple[int, ...]
) -> Difference:
    """Return the difference in layout, by which `rhs` takes the axes of `lhs` in `order`."""
    lhs_layout, rhs_layout = ("last" if side.channels_last else "first" for side in (lhs, rhs))
    contrast = format_contrast(lhs.pooling, lhs_layout, rhs.pooling, rhs_layout)
    inverse = tuple(order.index(axis) for axis in range(len(order)))
    rhs_label = get_labels(lhs.pooling, rhs.pooling)[1]
    usage = f"pass x.transpose{order} to {rhs_label}, and take y.transpose{inverse}"
    return Difference("layout", f"channels are {contrast}: {usage}")


def find_numeric_differences(lhs: ResolvedPooling, rhs: ResolvedPooling) -> list[Difference]:
    """Return how `lhs` and `rhs` differ in their handling of NaN, infinity and rounding."""
    describers = {
        "nan": _describe_nan_handling,
        "infinity": _describe_infinity_handling,
        "rounding": _describe_rounding,
    }
    return [
        Difference(rule, format_contrast(lhs.pooling, describe(lhs), rhs.pooling, describe(rhs)))
        for rule, describe in describers.items()
        if describe(lhs) != describe(rhs)
    ]


def _describe_nan_handling(resolved: ResolvedPooling) -> str:
    is_skipped = resolved.descriptor.nan == NanRule.IGNORE and not resolved.is_integer
    if not is_skipped:
        return "propagated"
    return (
        "skipped"
        if resolved.descriptor.initial is not None
        else "skipped unless all elements are NaN"
    )


def _describe_infinity_handling(resolved: ResolvedPooling) -> str:
    descriptor = resolved.descriptor
    if resolved.is_integer:
        return "kept"
    low, high = descriptor.clamp or (-math.inf, math.inf)
    if (initial := descriptor.initial) is not None:
        low, high = (low, min(high, initial)) if resolved.is_min else (max(low, initial), high)
    changes = [
        f"{infinity:+} becomes {bound:.3g}"
        for infinity, bound in ((-math.inf, low), (math.inf, high))
        if abs(bound) <= -get_lowest_finite(resolved.dtype)
    ]
    return " and ".join(changes) or "kept"


def _describe_rounding(resolved: ResolvedPooling) -> str:
    descriptor = resolved.descriptor
    if not resolved.is_integer:
        return {
            "accurate": "a sum at full precision",
            "float16_sum": "a sum in float16",
            "float16": "a sum and a divisor in float16",
        }[descriptor.accumulator]
    scale_ratio, zero_point, _ = resolved.quantization
    is_plain_sum = descriptor.reduction == Reduction.SUM and descriptor.gain == 1
    if (resolved.is_extremum and scale_ratio == 1) or is_plain_sum:
        return "exact"
    scale = descriptor.quantization and descriptor.quantization.input_scale
    method = f"float32 at scale {scale:g}" if scale else f"integers ({descriptor.integer_rounding})"
    return f"{method} around {zero_point}"
