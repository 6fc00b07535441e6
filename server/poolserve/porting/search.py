"""Verification of an exporter's candidate layers against a source pooling."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from poolserve_client import Layer
from poolserve_client.core.descriptor import Reduction

from .candidates import Axes, generate_equivalent_axes
from .differences import Difference, find_difference, get_rule_rank
from .exporters import EXPORTERS
from .exporters.common import Candidate, ReductionFamily
from .semantics import ResolvedPooling

_FAMILIES: dict[str, ReductionFamily] = {
    Reduction.MAX: ReductionFamily.MAX,
    Reduction.MIN: ReductionFamily.MAX,
    Reduction.AVERAGE: ReductionFamily.AVERAGE,
    Reduction.SUM: ReductionFamily.AVERAGE,
}


class MatchResult(NamedTuple):
    """A candidate layer, and its difference from the source, which is None if it is equivalent."""

    layer: Layer
    difference: Difference | None


def generate_matches(
    source: ResolvedPooling, system: str, extra_axes: Axes | None = None
) -> Iterator[MatchResult]:
    """Yield each distinct candidate of `system` for `source`, the most idiomatic first.

    `extra_axes` is tried after the parameterizations that are derived from `source`.
    """
    seen: set[Layer] = set()
    for candidate in _generate_candidates(source, system, extra_axes):
        if (layer := candidate.make_layer(system)) not in seen:
            seen.add(layer)
            yield MatchResult(layer, find_difference(source, layer))


def find_best_matches(source: ResolvedPooling, system: str) -> list[MatchResult]:
    """Return the first equivalent of `source` in `system`, or all mismatches, closest first."""
    mismatches: dict[Layer, Difference] = {}
    for layer, difference in generate_matches(source, system):
        if difference is None:
            return [MatchResult(layer, None)]
        mismatches[layer] = difference
    ranked = sorted(mismatches, key=lambda layer: -get_rule_rank(mismatches[layer]))
    return [MatchResult(layer, mismatches[layer]) for layer in ranked]


def match_with_defaults(source: ResolvedPooling, system: str) -> MatchResult:
    """Return the layer of `system` with the windows of `source` and every optional default."""
    axes = next(generate_equivalent_axes(source.axes))
    candidate = next(
        EXPORTERS[system].generate_sliding_candidates(source, get_families(source)[0], axes)
    )
    layer = candidate._replace(optional_params={}).make_layer(system)
    return MatchResult(layer, find_difference(source, layer))


def _generate_candidates(
    source: ResolvedPooling, system: str, extra_axes: Axes | None
) -> Iterator[Candidate]:
    exporter = EXPORTERS[system]
    # For a global or adaptive source, prefer such a candidate: it is valid at other input sizes.
    prefers_global = source.descriptor.window is None or all(axis.is_global for axis in source.axes)
    for family in get_families(source):
        if prefers_global:
            yield from exporter.generate_global_candidates(source, family)
        for axes in itertools.chain(
            generate_equivalent_axes(source.axes), filter(None, [extra_axes])
        ):
            yield from exporter.generate_sliding_candidates(source, family, axes)
        if not prefers_global:
            yield from exporter.generate_global_candidates(source, family)


def get_families(source: ResolvedPooling) -> list[ReductionFamily]:
    """Return the families whose ops may compute `source`, the closest first."""
    if source.has_single_element_windows:
        alternatives = list(ReductionFamily)
    elif not source.is_extremum and source.power == 1:  # A plain sum is both an average and a norm.
        alternatives = [ReductionFamily.AVERAGE, ReductionFamily.NORM]
    else:
        alternatives = []
    primary = _FAMILIES.get(source.descriptor.reduction, ReductionFamily.NORM)
    return list(dict.fromkeys([primary, *alternatives]))
