"""Search for a small input on which a pooling and its closest candidate give different outputs."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from poolserve_client import Layer, PoolError
from poolserve_client.core.dtypes import DTYPES, INTEGER_RANGES, Array, Shape
from poolserve_client.core.geometry import Axis

from .search import MatchResult, find_best_matches
from .semantics import ResolvedPooling, format_shape, keep_spatial_axes, run_pooling

_MAX_PRINTED_ELEMENTS = 36  # An input of this size is printed in messages, and is not shrunk.
_MAX_INPUT_ELEMENTS = 2**22  # Shrinking reaches this size unless the window itself exceeds it.
_TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-8, "float32": 1e-5, "float64": 1e-12}


@dataclasses.dataclass(frozen=True, eq=False)
class Counterexample:
    """An input `x` on which the source layer outputs `expected`, and `nearest` outputs `actual`.

    The arrays have the layout of the source layer. `actual` is None if `nearest` rejects `x`.
    """

    x: Array
    expected: Array
    nearest: Layer
    actual: Array | None

    def __str__(self) -> str:
        input_text = f"the {format_shape(self.x.shape)} input"
        if self.x.size <= _MAX_PRINTED_ELEMENTS:
            input_text += f" [{', '.join(f'{float(value):g}' for value in self.x.flat)}]"
        if self.actual is None:
            return f"{self.nearest} rejects {input_text}"
        if self.actual.shape != self.expected.shape:
            actual, expected = format_shape(self.actual.shape), format_shape(self.expected.shape)
            return f"on {input_text}, {self.nearest} gives a {actual} output instead of {expected}"
        index = tuple(np.argwhere(_compute_mismatch_mask(self.expected, self.actual))[0].tolist())
        values = f"{float(self.actual[index]):g} instead of {float(self.expected[index]):g}"
        return f"on {input_text}, {self.nearest} gives {values} at {list(index)}"

    def encode_arrays(self) -> dict[str, Any]:
        """Return the arrays as nested lists for JSON, with NaN and infinities as strings."""
        arrays = {"x": self.x, "expected": self.expected, "actual": self.actual}
        return {
            name: None if array is None else _encode_array(array) for name, array in arrays.items()
        }


def find_counterexample(
    source: ResolvedPooling, mismatches: list[MatchResult]
) -> Counterexample | None:
    """Return a counterexample for one of `mismatches`, which are sorted closest first.

    Return None if the input of `source` cannot be shrunk to `_MAX_INPUT_ELEMENTS`, or if no
    generated input exposes a difference.
    """
    counterexample = _find_mismatching_input(*_shrink_input(source, mismatches))
    return counterexample or _find_mismatching_input(source, mismatches)


def _find_mismatching_input(
    source: ResolvedPooling, mismatches: list[MatchResult]
) -> Counterexample | None:
    if max(math.prod(source.shape), math.prod(source.output_shape)) > _MAX_INPUT_ELEMENTS:
        return None
    for nearest, _ in mismatches:
        order = source.get_transpose_to(nearest)
        for x in _generate_inputs(source.shape, source.dtype):
            expected = run_pooling(x, source.full_rank_pooling)
            try:
                actual = run_pooling(x.transpose(order), keep_spatial_axes(nearest))
                actual = actual.transpose(np.argsort(order))
            except PoolError:
                return Counterexample(x, expected, nearest, None)
            if actual.shape != expected.shape or _compute_mismatch_mask(expected, actual).any():
                return Counterexample(x, expected, nearest, actual)
    return None


def _shrink_input(
    source: ResolvedPooling, mismatches: list[MatchResult]
) -> tuple[ResolvedPooling, list[MatchResult]]:
    """Return `source` and its mismatches on a smaller input that fails on the same rule."""
    system, rule = mismatches[0].layer.system, _get_closest_rule(mismatches)

    def try_shape(shape: Shape) -> bool:
        nonlocal source, mismatches
        if shape == source.shape:
            return True
        try:
            shrunk_source = ResolvedPooling(source.pooling, shape, source.dtype)
        except PoolError:
            return False
        matches = find_best_matches(shrunk_source, system)
        if has_same_rule := _get_closest_rule(matches) == rule:
            source, mismatches = shrunk_source, matches
        return has_same_rule

    first_axis = source.first_spatial_axis
    spatial_axes = range(first_axis, first_axis + len(source.axes))
    if not try_shape(tuple(n if i in spatial_axes else 1 for i, n in enumerate(source.shape))):
        try_shape((1, *source.shape[1:]))  # Some layers declare their channel count.
    # Shrink all axes together first, because some layers accept only square inputs.
    for group in (spatial_axes, *([axis_index] for axis_index in spatial_axes)):
        if math.prod(source.shape) <= _MAX_PRINTED_ELEMENTS:
            break
        for size in _get_smaller_sizes(source.axes[group[0] - first_axis]):
            shape = tuple(min(n, size) if i in group else n for i, n in enumerate(source.shape))
            if try_shape(shape):
                break
    return source, mismatches


def _get_closest_rule(matches: list[MatchResult]) -> str | None:
    return matches[0].difference and matches[0].difference.rule


def _get_smaller_sizes(axis: Axis) -> list[int]:
    """Return a few small sizes, and the first that are congruent to the input size."""
    period, min_size = (
        (axis.output_size, axis.output_size) if axis.is_adaptive else (axis.stride, axis.span)
    )
    congruent_size = min_size + (axis.input_size - min_size) % period
    sizes = {2, 3, 4, 5, congruent_size, congruent_size + period, congruent_size + 2 * period}
    return sorted(size for size in sizes if size < axis.input_size)


def _generate_inputs(shape: Shape, dtype: str) -> Iterator[Array]:
    """Yield test inputs, the most readable first."""
    min_value, max_value = INTEGER_RANGES.get(dtype, (-100, 100))
    min_value, max_value = max(min_value, -(2**15)), min(max_value, 2**15)
    ramp = np.arange(math.prod(shape)).reshape(shape) % 100 + 1
    generator = np.random.default_rng(0)
    random_inputs = (
        generator.integers(min_value, max_value, shape, endpoint=True) for _ in range(8)
    )
    extremes = np.full(shape, min_value), np.full(shape, max_value)
    for values in (ramp, -ramp, *random_inputs, *extremes):
        yield values.clip(min_value, max_value).astype(DTYPES[dtype])


def _compute_mismatch_mask(expected: Array, actual: Array) -> Array:
    """Return a mask of the elements that differ by more than the rounding error of the dtype."""
    if expected.dtype.name in INTEGER_RANGES:
        return np.asarray(expected != actual)
    tolerance = _TOLERANCES[expected.dtype.name]
    is_close = np.isclose(
        actual.astype(float), expected.astype(float), tolerance, 0, equal_nan=True
    )
    return np.asarray(~is_close)


def _encode_array(array: Array) -> Any:
    if array.dtype.name in INTEGER_RANGES:
        return array.tolist()
    floats = array.astype(float)
    return np.where(np.isfinite(floats), floats.astype(object), floats.astype(str)).tolist()
