"""The ops of a sequence. Each per-axis field has one entry for every axis of the op's input."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from poolserve_client import Layer
from poolserve_client.core.dtypes import Array, Shape

from ..semantics import run_pooling

MAX_VECTOR_LENGTH = 2**16  # A longer list of factors or indices is of no use as source code.


@dataclasses.dataclass(frozen=True)
class Pad:
    """Adds (begin, end) elements equal to `value` to each axis."""

    pads: tuple[tuple[int, int], ...]
    value: float

    def get_output_shape(self, shape: Shape) -> Shape:
        return tuple(size + sum(pair) for size, pair in zip(shape, self.pads, strict=True))

    def run(self, x: Array) -> Array:
        return np.pad(x, self.pads, constant_values=np.array(self.value, x.dtype))


@dataclasses.dataclass(frozen=True)
class Pool:
    """Applies `layer`, whose output has `output_shape`."""

    layer: Layer
    output_shape: Shape

    def get_output_shape(self, shape: Shape) -> Shape:
        return self.output_shape

    def run(self, x: Array) -> Array:
        y: Array = run_pooling(x, self.layer)
        return y


@dataclasses.dataclass(frozen=True)
class Slice:
    """Selects the indices in one range per axis. None selects the whole axis."""

    ranges: tuple[range | None, ...]

    def get_full_ranges(self, shape: Shape) -> list[range]:
        """Return `ranges` for an input of `shape`, with each None replaced by the whole axis."""
        return [indices or range(size) for indices, size in zip(self.ranges, shape, strict=True)]

    def get_output_shape(self, shape: Shape) -> Shape:
        return tuple(map(len, self.get_full_ranges(shape)))

    def run(self, x: Array) -> Array:
        return x[tuple(slice(r.start, r.stop, r.step) for r in self.get_full_ranges(x.shape))]


@dataclasses.dataclass(frozen=True)
class Gather:
    """Selects `indices`, which may repeat, along one `axis`."""

    axis: int
    indices: tuple[int, ...]

    def get_output_shape(self, shape: Shape) -> Shape:
        return *shape[: self.axis], len(self.indices), *shape[self.axis + 1 :]

    def run(self, x: Array) -> Array:
        return x.take(self.indices, self.axis)


@dataclasses.dataclass(frozen=True)
class Scale:
    """Multiplies by `factor`, and along each axis in `axis_factors` by that axis's vector."""

    factor: float
    axis_factors: tuple[tuple[int, tuple[float, ...]], ...] = ()

    def get_vectors(self, rank: int) -> list[Array]:
        """Return arrays with `rank` axes whose broadcast product is the multiplier."""
        vectors = [
            np.array(factors).reshape([-1 if index == axis else 1 for index in range(rank)])
            for axis, factors in self.axis_factors
        ]
        first, *others = vectors or [np.ones((1,) * rank)]
        return [first * self.factor, *others]

    def get_multiplier(self, rank: int) -> Array:
        """Return the float64 array with `rank` axes by which the input is multiplied."""
        return functools.reduce(np.multiply, self.get_vectors(rank))

    def get_output_shape(self, shape: Shape) -> Shape:
        return shape

    def run(self, x: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(x * self.get_multiplier(x.ndim).astype(x.dtype))


@dataclasses.dataclass(frozen=True)
class Clamp:
    """Limits each element to the finite range from `low` to `high`."""

    low: float
    high: float

    def get_output_shape(self, shape: Shape) -> Shape:
        return shape

    def run(self, x: Array) -> Array:
        return np.asarray(x.clip(*np.array([self.low, self.high], x.dtype)), x.dtype)


@dataclasses.dataclass(frozen=True)
class Reshape:
    """Adds or removes axes of size 1. The first size of `shape` is -1 if it is the batch size."""

    shape: Shape

    def get_output_shape(self, shape: Shape) -> Shape:
        return tuple(shape[0] if size == -1 else size for size in self.shape)

    def run(self, x: Array) -> Array:
        return x.reshape(self.get_output_shape(x.shape))


Step = Pad | Pool | Slice | Gather | Scale | Clamp | Reshape


def is_strided_slice(step: Step) -> bool:
    """Return whether `step` is a slice that skips elements."""
    return isinstance(step, Slice) and any(indices and indices.step > 1 for indices in step.ranges)


def compute_shapes(steps: Sequence[Step], input_shape: Shape) -> list[Shape]:
    """Return the input shape of each of `steps`, and then the output shape of the last."""
    shapes = [input_shape]
    for step in steps:
        shapes.append(step.get_output_shape(shapes[-1]))
    return shapes
