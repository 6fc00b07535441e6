"""Rewrites a source into forms that more systems have a layer for, with the steps that undo each.

A minimum becomes a maximum, a lower rank a higher one, and adaptive windows sliding ones.
"""

import dataclasses
from collections.abc import Iterator

from poolserve_client.core.descriptor import Layout, Reduction
from poolserve_client.core.dtypes import Shape
from poolserve_client.core.geometry import Axis
from poolserve_client.dialects.common import Fields, make_window_fields

from ..conversion import find_equivalent_layer
from ..semantics import ResolvedPooling
from .search import Match, generate_matches
from .steps import (
    MAX_VECTOR_LENGTH,
    Gather,
    Pool,
    Reshape,
    Scale,
    Step,
    compute_shapes,
)


def generate_all_matches(source: ResolvedPooling, system: str) -> Iterator[Match]:
    """Yield the matches for `source` and for its rewritten forms, a single layer first."""
    if layer := find_equivalent_layer(source, system):
        pooling = source.resolve_on_same_input(layer)
        yield _add_reshapes(source, source, Match([Pool(layer, pooling.result_shape)], pooling))
    if 0 in source.output_shape:
        return
    is_negated = source.descriptor.reduction == Reduction.MIN and not source.is_integer
    negation: list[Step] = [Scale(-1.0)] * is_negated
    for variant in _generate_higher_ranks(_negate_minimum(source) if is_negated else source):
        for steps, pooling in _generate_matches_with_gathers(variant, system):
            yield _add_reshapes(source, variant, Match([*negation, *steps, *negation], pooling))


def _generate_matches_with_gathers(source: ResolvedPooling, system: str) -> Iterator[Match]:
    """Yield the matches for `source`, and then those that first gather its adaptive windows."""
    yield from generate_matches(source, system)
    axes, shape, indices_by_axis = list(source.axes), list(source.shape), {}
    for axis_index, axis in enumerate(source.axes):
        if not axis.is_adaptive:
            continue
        if axis.output_size * axis.window > MAX_VECTOR_LENGTH:
            return
        windows = list(map(axis.get_taps, range(axis.output_size)))
        size = max(map(len, windows))
        if not source.is_max and any(len(taps) < size for taps in windows):
            return
        # A shorter window repeats its last element, which does not change its maximum.
        indices = [taps[min(tap, len(taps) - 1)] for taps in windows for tap in range(size)]
        indices_by_axis[axis_index] = tuple(indices)
        axes[axis_index] = Axis(len(indices), axis.output_size, size, stride=size)
        shape[source.first_spatial_axis + axis_index] = len(indices)
    if not indices_by_axis:
        return
    descriptor = dataclasses.replace(source.descriptor, **make_window_fields(axes, "window"))
    gathered = ResolvedPooling(descriptor, tuple(shape), source.dtype)
    for steps, pooling in generate_matches(gathered, system):
        first_axis = pooling.first_spatial_axis
        gathers = [Gather(first_axis + axis, indices) for axis, indices in indices_by_axis.items()]
        yield Match([*gathers, *steps], pooling)


def _negate_minimum(source: ResolvedPooling) -> ResolvedPooling:
    """Return the maximum that computes `-source(-x)`."""
    minimum = source.descriptor
    maximum = dataclasses.replace(
        minimum,
        reduction=Reduction.MAX,
        initial=None if minimum.initial is None else -minimum.initial,
        empty=None if minimum.empty is None else -minimum.empty,
        clamp=minimum.clamp and [-bound for bound in reversed(minimum.clamp)],
    )
    return ResolvedPooling(maximum, source.shape, source.dtype)


def _generate_higher_ranks(source: ResolvedPooling) -> Iterator[ResolvedPooling]:
    """Yield `source`, and the same pooling with a batch axis or a height of size 1."""
    yield source
    layout = Layout.CHANNELS_LAST if source.channels_last else Layout.CHANNELS_FIRST
    descriptor = dataclasses.replace(source.descriptor, layout=layout)
    shape = source.shape if source.is_batched else (1, *source.shape)
    if not source.is_batched:
        yield ResolvedPooling(descriptor, shape, source.dtype)
    if len(source.axes) == 1:
        fields: Fields = {"output_size": descriptor.output_size and (1, *source.output_sizes)}
        if descriptor.window is not None:
            fields = make_window_fields([Axis(1, 1, 1), *source.axes], "window")
        height_axis = 1 if source.channels_last else 2
        shape = (*shape[:height_axis], 1, *shape[height_axis:])
        yield ResolvedPooling(dataclasses.replace(descriptor, **fields), shape, source.dtype)


def _add_reshapes(source: ResolvedPooling, variant: ResolvedPooling, match: Match) -> Match:
    """Return `match`, which computes `variant`, with the input and output ranks of `source`."""

    def transpose_shape(resolved: ResolvedPooling, shape: Shape) -> Shape:
        order = resolved.get_transpose_to(match.pooling.pooling)
        return tuple(shape[axis] for axis in order) if len(shape) == len(order) else shape

    def make_reshape(shape: Shape) -> Reshape:
        return Reshape((-1, *shape[1:]) if source.is_batched else shape)

    steps, input_shape = list(match.steps), transpose_shape(variant, variant.shape)
    output_shape = transpose_shape(source, source.result_shape)
    if compute_shapes(steps, input_shape)[-1] != output_shape:
        steps.append(make_reshape(output_shape))
    if variant.shape != source.shape:
        steps.insert(0, make_reshape(input_shape))
    return Match(steps, match.pooling)
