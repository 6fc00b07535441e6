"""Shape arithmetic with unknown sizes, for the formats that store no shapes."""

import math
from collections.abc import Callable, Sequence

from poolserve_client.core.geometry import ceil_div, count_windows

from .common import Dimension, Node, SymbolicShape
from .dataflow import Effect, Transpose
from .steps import Step


def map_size(size: Dimension, function: Callable[..., int], *arguments: object) -> Dimension:
    """Return `function(size, *arguments)`, or "?" if `size` is unknown."""
    return function(size, *arguments) if isinstance(size, int) else "?"


def multiply_sizes(sizes: Sequence[Dimension]) -> Dimension:
    """Return the product of `sizes`, or "?" if one is unknown."""
    known_sizes = [size for size in sizes if isinstance(size, int)]
    return math.prod(known_sizes) if len(known_sizes) == len(sizes) else "?"


def broadcast_shapes(shapes: Sequence[SymbolicShape]) -> SymbolicShape:
    """Return the shape of an elementwise op on tensors of `shapes`."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    # A known size other than 1 determines the result, and then an unknown size does.
    return tuple(max(sizes, key=lambda size: (size != 1, size != "?")) for sizes in columns)


def concatenate_shapes(shapes: Sequence[SymbolicShape], axis: int) -> SymbolicShape:
    """Return the shape of the concatenation along `axis` of tensors of `shapes`."""
    sizes = [size for shape in shapes if isinstance(size := shape[axis], int)]
    total_size = sum(sizes) if len(sizes) == len(shapes) else "?"
    return replace_size(broadcast_shapes(shapes), axis, total_size)


def replace_size(shape: SymbolicShape, axis: int, size: Dimension) -> SymbolicShape:
    """Return `shape` with `size` on `axis`, which may be negative."""
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def reshape(shape: SymbolicShape, sizes: Sequence[Dimension]) -> SymbolicShape:
    """Return `sizes`, with a -1 replaced by the size that keeps the element count of `shape`."""
    count, divisor = multiply_sizes(shape), multiply_sizes([size for size in sizes if size != -1])
    free_size = count // divisor if isinstance(count, int) and isinstance(divisor, int) else "?"
    return tuple(free_size if size == -1 else size for size in sizes)


def apply_effect(effect: Effect, shape: SymbolicShape) -> SymbolicShape | None:
    """Return the output shape of an op with `effect` on one input of `shape`."""
    if isinstance(effect, Node):
        return effect.infer_output_shape()
    if isinstance(effect, Step):
        return tuple(
            effect.compute_size(axis, size) if isinstance(size, int) else "?"
            for axis, size in enumerate(shape)
        )
    if isinstance(effect, Transpose) and effect.order:
        return tuple(1 if axis is None else shape[axis] for axis in effect.order)
    return shape


def merge_shapes(
    inferred: SymbolicShape | None, stored: SymbolicShape | None
) -> SymbolicShape | None:
    """Return `inferred`, with its unknown sizes taken from the shape `stored` in the file."""
    if inferred is None or stored is None or len(inferred) != len(stored):
        return stored if inferred is None else inferred
    return tuple(
        other if size == "?" else size for size, other in zip(inferred, stored, strict=True)
    )


def are_compatible(lhs: SymbolicShape | None, rhs: SymbolicShape | None) -> bool:
    """Return whether two shapes agree on every size that both know, except the batch size."""
    pairs = zip((lhs or ())[1:], (rhs or ())[1:], strict=False)
    return all(size == other or "?" in (size, other) for size, other in pairs)


def count_convolution_outputs(size: int, span: int, stride: int, is_valid: bool) -> int:
    """Return the output size of a convolution with TensorFlow's VALID or SAME padding."""
    return count_windows(size, span, stride, ceil=False) if is_valid else ceil_div(size, stride)
