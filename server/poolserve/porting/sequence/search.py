"""The sequences of a system's ops around one of its layers that are equivalent to a source.

A padded, cropped and sliced layer is again a pooling of the source's input. That pooling is
verified against the source with the rules that verify a single layer.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from poolserve_client import Descriptor, Layer, PoolError
from poolserve_client.core.descriptor import Reduction
from poolserve_client.core.dtypes import DTYPES, INTEGER_RANGES, get_lowest_finite
from poolserve_client.core.geometry import Axis
from poolserve_client.dialects.common import Fields, make_window_fields

from ..differences import find_semantic_difference
from ..exporters import EXPORTERS
from ..search import find_best_matches, get_families
from ..semantics import ResolvedPooling, TapCounts, run_pooling
from .framing import AxisFrame, Frame, align_axis, generate_frames
from .scaling import compute_scale
from .steps import Clamp, Pad, Pool, Scale, Slice, Step

T = TypeVar("T")

_UNCORRECTABLE_RULES = ("dtype", "rank", "reduction")
_FULL_WINDOW = TapCounts(in_bounds=1, padded=1, touches_edge=False)


class Match(NamedTuple):
    """Verified `steps`, and their only layer, resolved on the input that it gets."""

    steps: list[Step]
    pooling: ResolvedPooling


def generate_matches(source: ResolvedPooling, system: str) -> Iterator[Match]:
    """Yield the sequences around a layer of `system` that compute the nonempty `source`.

    The steps have the layout of their layer. `system` may lack any step but the layer.
    """
    differences = [match.difference for match in find_best_matches(source, system)]
    if all(difference and difference.rule in _UNCORRECTABLE_RULES for difference in differences):
        return
    exporter = EXPORTERS[system]
    for family in get_families(source):
        for candidate in exporter.generate_global_candidates(source, family):
            yield from _match_unframed_layer(source, candidate.make_layer(system))
        for frame in generate_frames(source.axes):
            axes = tuple(axis_frame.proposed for axis_frame in frame)
            candidates = exporter.generate_sliding_candidates(source, family, axes)
            for layer in dict.fromkeys(candidate.make_layer(system) for candidate in candidates):
                yield from _match_framed_layer(source, layer, frame)


def _match_unframed_layer(source: ResolvedPooling, layer: Layer) -> Iterator[Match]:
    try:
        pooling = source.resolve_on_same_input(layer)
    except PoolError:
        return
    if (corrections := _find_corrections(source, pooling)) is not None:
        yield Match([Pool(layer, pooling.result_shape), *corrections], pooling)


def _match_framed_layer(source: ResolvedPooling, layer: Layer, frame: Frame) -> Iterator[Match]:
    input_sizes = [axis_frame.proposed.input_size for axis_frame in frame]
    shape = list(source.shape)
    shape[source.first_spatial_axis : source.first_spatial_axis + len(frame)] = input_sizes
    order = source.get_transpose_to(layer)
    try:
        pooling = ResolvedPooling(layer, tuple(shape[axis] for axis in order), source.dtype)
    except PoolError:
        return
    if [axis.input_size for axis in pooling.axes] != input_sizes:
        return
    alignments = list(filter(None, map(align_axis, frame, pooling.axes)))
    if len(alignments) < len(frame):
        return
    axes, selections = zip(*alignments, strict=True)
    crops = _make_slices(
        pooling, list(map(_get_uncropped_range, frame)), [axis.input_size for axis in source.axes]
    )
    slices = _make_slices(pooling, selections, pooling.output_sizes)
    for pads, padding_fields in _generate_pads(source, pooling, frame):
        fields = padding_fields | make_window_fields(axes, "window")
        try:
            descriptor = dataclasses.replace(pooling.descriptor, **fields)
            framed = source.resolve_on_same_input(descriptor)
        except PoolError:
            continue
        if (corrections := _find_corrections(source, framed)) is not None:
            pool = Pool(layer, pooling.result_shape)
            yield Match([*crops, *pads, pool, *slices, *corrections], pooling)


def _get_uncropped_range(frame: AxisFrame) -> range:
    return range(max(-frame.begin, 0), frame.expected.input_size + min(frame.end, 0))


def _make_slices(
    pooling: ResolvedPooling, ranges: Sequence[range], sizes: Sequence[int]
) -> list[Step]:
    """Return the step that selects `ranges` from spatial axes of `sizes`, unless that is all."""
    partial_ranges = [
        None if len(indices) == size else indices
        for indices, size in zip(ranges, sizes, strict=True)
    ]
    return [Slice(_expand_to_all_axes(pooling, partial_ranges, None))] * any(partial_ranges)


def _expand_to_all_axes(pooling: ResolvedPooling, values: Sequence[T], default: T) -> tuple[T, ...]:
    """Return `values`, one per spatial axis, with `default` for the batch and channel axes."""
    return *[default] * pooling.first_spatial_axis, *values, *[default] * pooling.channels_last


def _generate_pads(
    source: ResolvedPooling, pooling: ResolvedPooling, frame: Frame
) -> Iterator[tuple[list[Step], Fields]]:
    """Yield each padding step for `frame`, with the descriptor fields that give it that value."""
    pads = [(max(axis_frame.begin, 0), max(axis_frame.end, 0)) for axis_frame in frame]
    if not any(map(any, pads)):
        yield [], {}
        return
    descriptor, zero_point = pooling.descriptor, pooling.quantization[1]
    has_own_padding = any(
        axis.pad_begin or axis.pad_end or axis.may_be_empty for axis in pooling.axes
    )
    may_be_empty = any(axis_frame.expected.may_be_empty for axis_frame in frame)
    if has_own_padding or pooling.power < 0 or (may_be_empty and descriptor.quantization):
        return
    counts_zeros = descriptor.reduction != Reduction.LP and math.isfinite(pooling.power)
    fields_by_value: dict[float, Fields] = {zero_point: {"count_padding": counts_zeros}}
    if pooling.is_max:  # No element is below these values, so they act as absent elements.
        lowest = get_lowest_finite(source.dtype)
        is_saturating = source.is_integer or descriptor.initial == lowest
        identity = lowest if is_saturating else -math.inf
        identities: dict[float, Fields] = {
            value: {"count_padding": False} for value in (identity, lowest)
        }
        fields_by_value = identities | {
            value: fields for value, fields in fields_by_value.items() if value not in identities
        }
    for value, fields in fields_by_value.items():
        if may_be_empty:
            fields = fields | {"empty": _pool_constant(descriptor, value, source.dtype)}
        yield [Pad(_expand_to_all_axes(pooling, pads, (0, 0)), value)], fields


def _pool_constant(descriptor: Descriptor, value: float, dtype: str) -> float:
    """Return the output of a window of one element that equals `value`."""
    window_fields = make_window_fields([Axis(1, 1, 1)], "window")
    probe = dataclasses.replace(descriptor, layout="NCW", **window_fields)
    output = run_pooling(np.full((1, 1, 1), value, DTYPES[dtype]), probe)
    return int(output.item()) if dtype in INTEGER_RANGES else float(output.item())


def _find_corrections(source: ResolvedPooling, actual: ResolvedPooling) -> list[Step] | None:
    """Return the scale and the clamp that turn the output of `actual` into that of `source`."""
    difference = find_semantic_difference(source, actual)
    if difference is None:
        return []
    if difference.rule not in ("divisor", "clamp", "padding value", "empty window"):
        return None
    corrections: list[Step] = []
    unclamped = _remove_clamp(source)
    if unclamped.get_output_range(_FULL_WINDOW) != source.get_output_range(_FULL_WINDOW):
        corrections.append(_make_clamp(source))
        source, difference = unclamped, find_semantic_difference(unclamped, actual)
    if difference is None:
        return corrections
    if source.is_integer or find_semantic_difference(source, actual, ignores_divisor=True):
        return None
    scale = compute_scale(source, actual)
    return [scale, *corrections] if scale and _commutes_with(scale, source) else None


def _commutes_with(scale: Scale, source: ResolvedPooling) -> bool:
    """Return whether `scale` preserves the output range of `source`, and its empty windows."""
    low, high = source.get_output_range(_FULL_WINDOW)
    keeps_range = high == math.inf and (low == -math.inf or (low == 0 and scale.factor > 0))
    has_constant_output = source.descriptor.empty or source.is_extremum
    return keeps_range and not (has_constant_output and any(a.may_be_empty for a in source.axes))


def _remove_clamp(source: ResolvedPooling) -> ResolvedPooling:
    if source.descriptor.clamp is None:
        return source
    descriptor = dataclasses.replace(source.descriptor, clamp=None)
    return ResolvedPooling(descriptor, source.shape, source.dtype)


def _make_clamp(source: ResolvedPooling) -> Clamp:
    lowest = get_lowest_finite(source.dtype)
    dtype_range = INTEGER_RANGES.get(source.dtype, (lowest, -lowest))
    low, high = (
        min(max(bound, dtype_range[0]), dtype_range[1]) for bound in source.descriptor.clamp or ()
    )
    return Clamp(low, high)
