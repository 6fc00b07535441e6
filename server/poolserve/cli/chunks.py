"""Splits the pooling of a large array into independent poolings of its slices."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from poolserve_client import Descriptor
from poolserve_client.core.dtypes import DTYPES
from poolserve_client.core.geometry import Axis
from poolserve_client.dialects.common import make_window_fields
from poolserve_client.splitting import split_shape

from ..porting.semantics import ResolvedPooling


class Chunk(NamedTuple):
    """Applying `pooling` to `x[input_slices]` computes `y[output_slices]`."""

    input_slices: tuple[slice, ...]
    output_slices: tuple[slice, ...]
    pooling: Descriptor


def split_pooling(resolved: ResolvedPooling, max_chunk_bytes: int) -> Iterator[Chunk]:
    """Yield chunks of about `max_chunk_bytes` that together compute `resolved`.

    The batch, channel and first spatial axes are split in memory order. A window is never split, so
    a chunk has at least one output row. Adaptive windows have no constant stride, so their chunks
    have at least one plane.
    """
    row_axis, output_shape = resolved.first_spatial_axis, resolved.output_shape
    if 0 in output_shape:
        return
    splittable_axes = {resolved.channel_axis} | ({0} if resolved.is_batched else set())
    if not any(axis.is_adaptive for axis in resolved.axes):
        splittable_axes.add(row_axis)
    element_count = max(math.prod(resolved.shape), math.prod(output_shape))
    total_bytes = element_count * DTYPES[resolved.dtype].itemsize
    for output_slices in split_shape(output_shape, splittable_axes, total_bytes, max_chunk_bytes):
        input_slices = [
            slice(None) if output_slice == slice(0, size) else output_slice
            for output_slice, size in zip(output_slices, output_shape, strict=True)
        ]
        pooling = resolved.descriptor
        if input_slices[row_axis] != slice(None):
            input_slices[row_axis], axis = _slice_axis(resolved.axes[0], output_slices[row_axis])
            pooling = dataclasses.replace(
                pooling, **make_window_fields([axis, *resolved.axes[1:]], "window")
            )
        yield Chunk(tuple(input_slices), output_slices, pooling)


def _slice_axis(axis: Axis, output_slice: slice) -> tuple[slice, Axis]:
    """Return the input slice that `output_slice` of `axis` reads, and the axis over that slice."""
    first_tap = axis.get_taps(output_slice.start).start
    tap_stop = axis.get_taps(output_slice.stop - 1).stop
    input_start = min(max(first_tap, 0), axis.input_size - 1)
    input_stop = min(max(tap_stop, input_start + 1), axis.input_size)
    sliced_axis = axis._replace(
        input_size=input_stop - input_start,
        output_size=output_slice.stop - output_slice.start,
        pad_begin=input_start - first_tap,
        # The padded extent ends at the same position, so every divisor is unchanged.
        pad_end=axis.input_size + axis.pad_end - input_stop,
    )
    return slice(input_start, input_stop), sliced_axis
