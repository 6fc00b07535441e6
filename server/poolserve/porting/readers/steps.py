"""The ops that a port may put next to a pooling to reproduce another system's result.

A reader creates a step with one entry per axis of its tensor. `select_axes` reduces that to the
spatial axes, and returns None if the step also affects another axis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from poolserve_client.core.dtypes import Array

AxisMap = Sequence[int | None]  # For each axis, its index in another tensor, if that has it.


class Pad(NamedTuple):
    widths: tuple[tuple[int, int], ...]  # (begin, end) per axis. A negative width crops.
    value: float = 0.0
    mode: Any = "constant"  # A mode of numpy.pad.

    def select_axes(self, axes: AxisMap) -> "Pad | None":
        if any(any(pair) for axis, pair in enumerate(self.widths) if axis not in axes):
            return None
        return self._replace(
            widths=tuple((0, 0) if axis is None else self.widths[axis] for axis in axes)
        )

    def run(self, x: Array) -> Array:
        options: Any = {"constant_values": self.value} if self.mode == "constant" else {}
        padded: Array = np.pad(x, np.maximum(self.widths, 0), self.mode, **options)
        crops = (slice(max(-begin, 0), min(end, 0) or None) for begin, end in self.widths)
        return padded[tuple(crops)]

    def compute_size(self, axis: int, size: int) -> int:
        return size + sum(self.widths[axis])


class Slice(NamedTuple):
    slices: tuple[slice, ...]

    @classmethod
    def from_axes(cls, slices: dict[int, slice], shape: Sequence[object]) -> "Slice":
        """Return the step for `slices` by axis. A slice of a whole axis becomes `slice(None)`."""
        normalized = [slice(None)] * len(shape)
        for axis, item in slices.items():
            size = shape[axis]
            indices = range(size if isinstance(size, int) else 2**31 - 1)
            if indices[item] != indices:
                normalized[axis] = item
        return cls(tuple(normalized))

    def select_axes(self, axes: AxisMap) -> "Slice | None":
        if any(item != slice(None) for axis, item in enumerate(self.slices) if axis not in axes):
            return None
        return Slice(tuple(slice(None) if axis is None else self.slices[axis] for axis in axes))

    def run(self, x: Array) -> Array:
        return x[self.slices]

    def compute_size(self, axis: int, size: int) -> int:
        return len(range(size)[self.slices[axis]])


class Gather(NamedTuple):
    axis: int
    indices: tuple[int, ...]

    @classmethod
    def from_constant(cls, indices: Any, axis: int, rank: int) -> "Gather | None":
        """Return the step for `indices`, or None unless they are a constant vector."""
        if not isinstance(indices, list | np.ndarray) or np.ndim(indices) != 1:
            return None
        return cls(axis % rank, tuple(map(int, indices)))

    def select_axes(self, axes: AxisMap) -> "Gather | None":
        return self._replace(axis=axes.index(self.axis)) if self.axis in axes else None

    def run(self, x: Array) -> Array:
        return x.take(self.indices, self.axis)

    def compute_size(self, axis: int, size: int) -> int:
        return len(self.indices) if axis == self.axis else size


class Scale(NamedTuple):
    factors: Array  # Has the rank of the tensor, and is broadcast to its shape.

    @classmethod
    def from_constant(cls, constant: Any, rank: int, *, divides: bool = False) -> "Scale | None":
        """Return the step that multiplies a tensor of `rank` axes by `constant`, or divides it."""
        factors = np.array(constant, np.float64, ndmin=rank)
        if factors.ndim != rank or not (
            factors.size and np.isfinite(factors).all() and factors.all()
        ):
            return None
        return cls(1 / factors if divides else factors)

    def select_axes(self, axes: AxisMap) -> "Scale | None":
        other_axes = [axis for axis in range(self.factors.ndim) if axis not in axes]
        factors = self.factors.transpose(other_axes + [axis for axis in axes if axis is not None])
        plane = factors[(0,) * len(other_axes)]
        if plane.size == 1 < factors.size:  # A weight per channel, as in a batch normalization.
            return None
        new_axes = [index for index, axis in enumerate(axes) if axis is None]
        return Scale(np.expand_dims(plane, new_axes)) if (factors == plane).all() else None

    def run(self, x: Array) -> Array:
        return np.asarray(x * self.factors, x.dtype)

    def compute_size(self, axis: int, size: int) -> int:
        return size


Step = Pad | Slice | Gather | Scale
