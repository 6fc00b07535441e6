"""Splits a tensor into chunks of bounded size, for the clients and for `poolserve run`."""

import itertools
from collections.abc import Iterable, Iterator

from .core.dtypes import Shape


def split_shape(
    shape: Shape, splittable_axes: Iterable[int], total_bytes: int, max_chunk_bytes: int
) -> Iterator[tuple[slice, ...]]:
    """Yield one slice per axis for each chunk of a non-empty `shape`, in row-major order.

    `total_bytes` is the size of the data for the whole shape. `splittable_axes` are split outermost
    first, until a chunk fits in `max_chunk_bytes` or has size 1 on each of them.
    """
    chunk_shape, chunk_bytes = list(shape), total_bytes
    for axis in sorted(splittable_axes):
        size = shape[axis]
        chunk_shape[axis] = max(1, min(size, size * max_chunk_bytes // chunk_bytes))
        chunk_bytes = max(1, chunk_bytes * chunk_shape[axis] // size)
    slices_by_axis = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, chunk_shape, strict=True)
    )
    return itertools.product(*slices_by_axis)
