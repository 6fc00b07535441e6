"""The rule on which two poolings differ, for one input shape and dtype."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from poolserve_client import Layer, PoolError
from poolserve_client.core.geometry import Axis
from poolserve_client.job import Pooling

from .semantics import ResolvedPooling, TapCounts, format_shape
from .window_analysis import find_mismatching_window, get_in_bounds_taps, get_representative_windows

# The rules that change the output on finite inputs, from the coarsest to the finest.
SEMANTIC_RULES = (
    "dtype",
    "rank",
    "parameters",
    "reduction",
    "adaptive windows",
    "dilation",
    "output size",
    "windows",
    "divisor",
    "quantization",
    "padding value",
    "clamp",
    "empty window",
)


class Difference(NamedTuple):
    """A rule on which two poolings differ. `detail` describes both, in argument order."""

    rule: str
    detail: str

    def __str__(self) -> str:
        return f"{self.rule}: {self.detail}"


def get_labels(lhs: Pooling, rhs: Pooling) -> tuple[str, str]:
    """Return the names of two poolings in a message: their systems, if those differ."""
    first, second = (p.system if isinstance(p, Layer) else "the descriptor" for p in (lhs, rhs))
    if first != second:
        return first, second
    kind = f"{first} layer" if isinstance(lhs, Layer) else "descriptor"
    return f"the first {kind}", f"the second {kind}"


def format_contrast(lhs: Pooling, lhs_value: object, rhs: Pooling, rhs_value: object) -> str:
    """Format two values with their systems, as in "55x55 in torch, but 56x56 in caffe"."""
    lhs_label, rhs_label = get_labels(lhs, rhs)
    return f"{lhs_value} in {lhs_label}, but {rhs_value} in {rhs_label}"


def find_difference(source: ResolvedPooling, pooling: Pooling) -> Difference | None:
    """Like `find_semantic_difference`, for a `pooling` that may reject the input of `source`."""
    try:
        return find_semantic_difference(source, source.resolve_on_same_input(pooling))
    except PoolError as error:
        rule = {"dtype": "dtype", "shape": "rank"}.get(error.field, "parameters")
        reason = str(error)
        needs_batch_axis = isinstance(pooling, Layer) and not pooling.spec.is_batch_optional
        if needs_batch_axis and not source.is_batched and rule != "dtype":
            rule, reason = "rank", "the input must have a batch axis"
        contrast = format_contrast(source.pooling, "valid", pooling, "rejected")
        return Difference(rule, f"{contrast} ({reason})")


def find_semantic_difference(
    lhs: ResolvedPooling, rhs: ResolvedPooling, *, ignores_divisor: bool = False
) -> Difference | None:
    """Return the first of `SEMANTIC_RULES` on which `lhs` and `rhs` differ, or None."""
    if lhs.output_dtype != rhs.output_dtype:
        dtypes = format_contrast(lhs.pooling, lhs.output_dtype, rhs.pooling, rhs.output_dtype)
        return Difference("dtype", f"the output is {dtypes}")
    if len(lhs.axes) != len(rhs.axes):
        ranks = format_contrast(lhs.pooling, len(lhs.axes), rhs.pooling, len(rhs.axes))
        return Difference("rank", f"the number of spatial axes is {ranks}")
    if 0 in lhs.output_sizes and lhs.output_sizes == rhs.output_sizes:
        return None
    # `formula` also depends on the windows. A difference in those alone is reported as such.
    is_same_reduction = all(
        getattr(lhs, name) == getattr(rhs, name)
        for name in ("is_max", "is_min", "power", "preserves_sign")
    )
    if not is_same_reduction and lhs.formula != rhs.formula:
        detail = format_contrast(lhs.pooling, lhs.formula, rhs.pooling, rhs.formula)
        return Difference("reduction", detail)
    if window_difference := _find_window_difference(lhs, rhs):
        return window_difference
    windows = _generate_distinct_windows(lhs, rhs)
    differences = (_find_value_difference(lhs, rhs, *window, ignores_divisor) for window in windows)
    return min(filter(None, differences), key=get_rule_rank, default=None)


def get_rule_rank(difference: Difference) -> int:
    """Return the index of the rule of `difference` in `SEMANTIC_RULES`: higher is finer."""
    return SEMANTIC_RULES.index(difference.rule)


def _find_window_difference(lhs: ResolvedPooling, rhs: ResolvedPooling) -> Difference | None:
    for axis_index, axes in enumerate(zip(lhs.axes, rhs.axes, strict=True)):
        if axes[0].output_size != axes[1].output_size:
            lhs_sizes, rhs_sizes = format_shape(lhs.output_sizes), format_shape(rhs.output_sizes)
            detail = format_contrast(lhs.pooling, lhs_sizes, rhs.pooling, rhs_sizes)
            return Difference(_get_axis_rule(*axes) or "output size", detail)
        if (index := find_mismatching_window(*axes)) is not None:
            lhs_taps, rhs_taps = (_format_taps(get_in_bounds_taps(axis, index)) for axis in axes)
            contrast = format_contrast(lhs.pooling, lhs_taps, rhs.pooling, rhs_taps)
            detail = f"window {index} of spatial axis {axis_index} reads {contrast}"
            return Difference(_get_axis_rule(*axes) or "windows", detail)
    return None


def _get_axis_rule(lhs: Axis, rhs: Axis) -> str | None:
    """Return the specific rule that explains why two axes have different windows, if any."""
    if lhs.is_adaptive != rhs.is_adaptive:
        return "adaptive windows"
    is_dilation_different = lhs.dilation != rhs.dilation and min(lhs.window, rhs.window) > 1
    return "dilation" if is_dilation_different else None


def _format_taps(taps: range) -> str:
    if len(taps) < 2:
        return f"element {taps[0]}" if taps else "no element"
    return f"elements {taps[0]} to {taps[-1]}" + (f" in steps of {taps.step}" * (taps.step > 1))


def _generate_distinct_windows(
    lhs: ResolvedPooling, rhs: ResolvedPooling
) -> Iterator[tuple[list[int], TapCounts, TapCounts]]:
    """Yield one output index for each distinct pair of tap counts, with that pair."""
    index_by_counts = [
        {
            (TapCounts.from_window(lhs_axis, index), TapCounts.from_window(rhs_axis, index)): index
            for index in reversed(get_representative_windows(lhs_axis, rhs_axis))
        }
        for lhs_axis, rhs_axis in zip(lhs.axes, rhs.axes, strict=True)
    ]
    for entries in itertools.product(*(reversed(table.items()) for table in index_by_counts)):
        pairs, output_index = zip(*entries, strict=True)
        lhs_counts, rhs_counts = map(TapCounts.combine_axes, zip(*pairs, strict=True))
        yield list(output_index), lhs_counts, rhs_counts


def _find_value_difference(
    lhs: ResolvedPooling,
    rhs: ResolvedPooling,
    output_index: list[int],
    lhs_counts: TapCounts,
    rhs_counts: TapCounts,
    ignores_divisor: bool,
) -> Difference | None:
    def make_difference(rule: str, subject: str, lhs_value: str, rhs_value: str) -> Difference:
        contrast = format_contrast(lhs.pooling, lhs_value, rhs.pooling, rhs_value)
        return Difference(rule, f"{subject} {contrast}")

    if not lhs_counts.in_bounds:
        outputs = lhs.compute_empty_result(lhs_counts), rhs.compute_empty_result(rhs_counts)
        if _is_close(*outputs):
            return None
        subject = f"output {output_index} reads no input element, and is"
        return make_difference("empty window", subject, *(f"{value:g}" for value in outputs))
    divisors = lhs.compute_divisor(lhs_counts), rhs.compute_divisor(rhs_counts)
    is_same_divisor = _is_close(*divisors) and (lhs.power == rhs.power or divisors[0] == 1)
    if not (is_same_divisor or ignores_divisor):
        subject = f"output {output_index} is divided by"
        return make_difference("divisor", subject, *(f"{value:g}" for value in divisors))
    if lhs.is_integer:
        lhs_coefficients = lhs.get_requantization_coefficients(lhs_counts)
        rhs_coefficients = rhs.get_requantization_coefficients(rhs_counts)
        coefficient_pairs = zip(lhs_coefficients, rhs_coefficients, strict=True)
        if not all(itertools.starmap(_is_close, coefficient_pairs)):
            values = ("{:g}, {} and {}".format(*side.quantization) for side in (lhs, rhs))
            subject = "the scale ratio and the zero points are"
            return make_difference("quantization", subject, *values)
    lhs_range, rhs_range = lhs.get_output_range(lhs_counts), rhs.get_output_range(rhs_counts)
    if lhs_range == rhs_range:
        return None
    is_due_to_padding = lhs.has_zero_padding != rhs.has_zero_padding
    rule = (
        "padding value"
        if is_due_to_padding and lhs.descriptor.clamp == rhs.descriptor.clamp
        else "clamp"
    )
    ranges = (f"[{low:g}, {high:g}]" for low, high in (lhs_range, rhs_range))
    return make_difference(rule, f"output {output_index} is clamped to", *ranges)


def _is_close(lhs: float, rhs: float) -> bool:
    are_both_nan = math.isnan(lhs) and math.isnan(rhs)
    return are_both_nan or math.isclose(lhs, rhs, rel_tol=1e-12, abs_tol=1e-12)
