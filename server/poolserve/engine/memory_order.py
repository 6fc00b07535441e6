"""Runs a job in the memory order of its input, where that is not the order of the input's axes.

An NCHW tensor in `torch.channels_last` format is a transposed view of a dense NHWC tensor. The job
runs on such dense views of all its tensors, and its outputs are transposed back.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

from poolserve_client.job import Job, TensorSpec


class MemoryOrder(NamedTuple):
    job: Job  # With the shapes and the geometry of the tensors as they are in memory.
    axes: tuple[int, ...] | None = None  # From the caller's axes to memory order, if they differ.
    inverse_axes: tuple[int, ...] | None = None

    def to_memory_order(self, array: Any) -> Any:
        return _transpose(array, self.axes)

    def create_result(self, outputs: Any) -> Any:
        """Return one output, or a tuple of outputs, with the caller's axes."""
        if not self.axes:
            return outputs
        if isinstance(outputs, tuple):
            return tuple(map(self.create_result, outputs))
        return _transpose(outputs, self.inverse_axes)


def _transpose(array: Any, axes: tuple[int, ...] | None) -> Any:
    """A tensor that lacks the channel axis or the spatial axes is the same in both orders."""
    return array.transpose(axes) if axes and array.ndim == len(axes) else array


def find_memory_order(job: Job, first_input: Any) -> MemoryOrder:
    """Return the order in which `first_input` is dense, or the caller's if there is none."""
    if not first_input.flags.c_contiguous:
        order = _move_channel_axis(job)
        if order.to_memory_order(first_input).flags.c_contiguous:
            return order
    return MemoryOrder(job)


@functools.lru_cache(maxsize=256)
def _move_channel_axis(job: Job) -> MemoryOrder:
    geometry, rank = job.geometry, max(len(tensor.shape) for tensor in job.inputs + job.outputs)
    first = rank - len(geometry.axes) - 1  # The axis after the batch axis, if there is one.
    to_last = (*range(first), *range(first + 1, rank), first)
    to_first = (*range(first), rank - 1, *range(first, rank - 1))
    axes, inverse_axes = (to_first, to_last) if geometry.channels_last else (to_last, to_first)

    def transpose(tensor: TensorSpec) -> TensorSpec:
        if len(tensor.shape) < rank:
            return tensor
        return tensor._replace(shape=tuple(tensor.shape[axis] for axis in axes))

    transposed_job = dataclasses.replace(
        job,
        geometry=geometry._replace(channels_last=not geometry.channels_last),
        inputs=tuple(map(transpose, job.inputs)),
        outputs=tuple(map(transpose, job.outputs)),
    )
    return MemoryOrder(transposed_job, axes, inverse_axes)
