"""The rule on which two blocks differ, with a counterexample, and their harmless differences."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from poolserve_client import Descriptor, PoolError
from poolserve_client.core.dtypes import FLOAT32_LOWEST, Shape

from ..comparison import compare
from ..counterexample import Counterexample
from ..differences import Difference, find_semantic_difference, get_labels
from ..readers.steps import Pad, Scale
from ..semantics import ResolvedPooling, format_shape
from .blocks import DTYPE, ResolvedBlock, make_shape
from .probes import MAX_PROBE_ELEMENTS, find_mismatching_input

_NOTED_RULES = ("nan", "infinity")


def find_drift(lhs: ResolvedBlock, rhs: ResolvedBlock) -> Difference | None:
    """Return how block A, `lhs`, and block B, `rhs`, differ on finite inputs, or None."""
    try:
        rhs_descriptor = rhs.descriptor
    except PoolError as error:
        if error.kind != "invalid_argument":
            raise
        sizes = format_shape(rhs.input_sizes)
        return Difference("parameters", f"B rejects the input of A, {sizes} ({error})")
    # Blocks that no single pooling computes are compared by their outputs.
    is_exact = lhs.descriptor is not None and rhs_descriptor is not None
    if not is_exact and find_mismatching_input(lhs.run, rhs.run, lhs.sizes) is None:
        return None
    descriptors = [block.descriptor or block.approximate_descriptor for block in (lhs, rhs)]
    shape = make_shape(lhs.sizes, channels_last=False)
    difference = find_semantic_difference(*(ResolvedPooling(d, shape, DTYPE) for d in descriptors))
    if is_exact or (difference and difference.rule in ("reduction", "output size", "windows")):
        return difference and _relabel(difference, *descriptors)
    names = lhs.node.block.step_names + rhs.node.block.step_names
    steps = [step for block in (lhs, rhs) if block.descriptor is None for step in block.steps]
    rule = "divisor" if any(isinstance(step, Scale) for step in steps) else "padding value"
    return Difference(
        rule, f"the values differ with the ops next to the pooling: {', '.join(names)}"
    )


def are_equal_when_flattened(lhs: ResolvedBlock, rhs: ResolvedBlock) -> bool:
    """Return whether blocks of different ranks reduce the same elements to the same one value."""
    return (
        math.prod(lhs.sizes) == math.prod(rhs.sizes)
        and all(axis.is_global for axis in lhs.pooling.axes + rhs.pooling.axes)
        and find_mismatching_input(
            lambda x: lhs.run(x).ravel(), lambda x: rhs.run(x).ravel(), lhs.sizes
        )
        is None
    )


def add_context(lhs: ResolvedBlock, rhs: ResolvedBlock) -> tuple[ResolvedBlock, ResolvedBlock]:
    """Return the blocks with the activations after them, and with the effect of a ReLU before."""
    is_negated = any(isinstance(s, Scale) and s.factors.min() < 0 for s in lhs.steps + rhs.steps)
    floor = 0 if has_non_negative_input(lhs, rhs) and not is_negated else -math.inf

    def add_bounds(block: ResolvedBlock) -> ResolvedBlock:
        low, high = block.node.block.activation or block.bounds
        return dataclasses.replace(block, bounds=(max(low, floor), max(high, floor)))

    return add_bounds(lhs), add_bounds(rhs)


def has_non_negative_input(lhs: ResolvedBlock, rhs: ResolvedBlock) -> bool:
    """Return whether either model shows that the input, which they share, is not negative."""
    return lhs.node.block.has_non_negative_input or rhs.node.block.has_non_negative_input


def find_counterexample(lhs: ResolvedBlock, rhs: ResolvedBlock, rule: str) -> Counterexample | None:
    """Return a small 1x1xSIZES input on which the blocks differ by `rule`, with their outputs."""
    for sizes in _generate_sizes(lhs, rhs):
        first, second = (dataclasses.replace(block, sizes=sizes) for block in (lhs, rhs))
        with contextlib.suppress(PoolError):
            difference = find_drift(first, second)
            if difference is None or difference.rule != rule:
                continue
            x = find_mismatching_input(
                first.run, second.run, sizes, is_non_negative=has_non_negative_input(lhs, rhs)
            )
            if x is not None:
                x, expected, actual = (a[None, None] for a in (x, first.run(x), second.run(x)))
                return Counterexample(x, expected, rhs.layer, actual)
    return None


def find_numeric_notes(lhs: ResolvedBlock, rhs: ResolvedBlock) -> Iterator[Difference]:
    """Yield the differences of two equivalent blocks for NaN, infinity and very low inputs."""
    first, second = lhs.approximate_descriptor, rhs.approximate_descriptor
    comparison = compare(first, second, shape=make_shape(lhs.sizes, channels_last=False))
    for difference in comparison.differences:
        if difference.rule in _NOTED_RULES:
            yield _relabel(difference, first, second)
    for label, block in zip("AB", (lhs, rhs), strict=True):
        for step in block.steps:
            if isinstance(step, Pad) and block.pooling.is_max and FLOAT32_LOWEST < step.value < 0:
                detail = f"{label} pads with {step.value:g}, which replaces any lower maximum"
                yield Difference("padding value", detail)


def _relabel(difference: Difference, first: Descriptor, second: Descriptor) -> Difference:
    first_label, second_label = get_labels(first, second)
    detail = difference.detail.replace(first_label, "A").replace(second_label, "B")
    return difference._replace(detail=detail)


def _generate_sizes(lhs: ResolvedBlock, rhs: ResolvedBlock) -> Iterator[Shape]:
    """Yield small sizes that have the same borders as the actual ones, and then those."""
    # A step other than a pad may be valid only at the size for which it was written.
    if all(isinstance(step, Pad) for step in lhs.steps + rhs.steps):
        axes = [axis for i, axis in enumerate(lhs.pooling.axes) if i not in lhs.unit_axes]
        periods = [axis.stride or axis.output_size for axis in axes]
        for count in range(3):
            yield tuple(
                min(size, axis.span + (size - axis.span) % period + count * period)
                for size, axis, period in zip(lhs.sizes, axes, periods, strict=True)
            )
    if math.prod(lhs.sizes) <= MAX_PROBE_ELEMENTS:
        yield lhs.sizes
