"""Output shapes for inputs with symbolic sizes.

The dialects compute with integers only, and would specialize a symbolic size. But along a spatial
axis, each one's output size is a constant or `(size * factor + offset) // divisor`. This module
finds those coefficients by resolving the pooling for a few concrete sizes.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx.experimental.symbolic_shapes import guard_or_true

from ..core.dtypes import Shape
from ..core.errors import PoolError
from ..core.geometry import Axis, ceil_div
from ..job import Device, Job, Operation, Pooling, create_job

SymbolicShape = Sequence[Any]  # Each size is an int or a torch.SymInt.
# Returns the output size if the input's size grows by the argument, or None if that is invalid.
Probe = Callable[[int], int | None]

DATA_DEPENDENT_SIZE_HINT = 1024


class _SizeRule(NamedTuple):
    factor: int
    offset: int
    divisor: int = 1

    def compute_size(self, input_size: Any) -> Any:
        if not self.factor:
            return self.offset
        return (input_size * self.factor + self.offset) // self.divisor

    def has_output(self, input_size: Any) -> Any:
        return not self.factor or input_size * self.factor + self.offset >= self.divisor


def get_shape_hint(shape: SymbolicShape) -> Shape:
    """Return `shape` with each symbolic size replaced by its example value. This adds no guard."""
    return tuple([size if type(size) is int else _get_size_hint(size) for size in shape])


def _get_size_hint(size: Any) -> int:
    return DATA_DEPENDENT_SIZE_HINT if size.node.hint is None else int(size.node.hint)


def infer_output(
    operation: Operation, pooling: Pooling, shape: SymbolicShape, dtype: str
) -> tuple[SymbolicShape, str]:
    """Return the output shape, in terms of `shape`, and the output dtype of `operation`.

    Raises the errors of `create_job` for the example values of `shape`.
    """
    job = create_job(operation, pooling, get_shape_hint(shape), dtype, None, Device.AUTO)
    return _compute_output_shape(job, pooling, shape), job.outputs[0].dtype


def _compute_output_shape(job: Job, pooling: Pooling, shape: SymbolicShape) -> SymbolicShape:
    spatial_dimensions = _get_spatial_dimensions(job)
    if len(job.outputs[0].shape) < len(shape):  # A global pooling that drops the spatial axes.
        return [size for index, size in enumerate(shape) if index not in spatial_dimensions]
    output_shape = list(shape)
    for dimension in spatial_dimensions:
        size, output_size = shape[dimension], job.outputs[0].shape[dimension]
        if type(size) is not int:
            rule = _fit_size_rule(job, pooling, dimension)
            # Where no whole window fits, each system has a rule of its own.
            if rule and guard_or_true(rule.has_output(size)):
                output_size = rule.compute_size(size)
            else:
                int(size)  # Specializes the graph to this size.
        output_shape[dimension] = output_size
    return output_shape


def _get_spatial_dimensions(job: Job) -> range:
    stop = len(job.inputs[0].shape) - job.geometry.channels_last
    return range(stop - len(job.geometry.axes), stop)


@functools.lru_cache(maxsize=256)
def _fit_size_rule(job: Job, pooling: Pooling, dimension: int) -> _SizeRule | None:
    """Return the rule for `dimension` of the input, or None if the probed sizes are invalid."""
    input_size, output_size = job.inputs[0].shape[dimension], job.outputs[0].shape[dimension]
    probe = functools.partial(_probe_output_size, job, pooling, dimension, [dimension])
    if job.operation is Operation.UNPOOL:
        if (next_size := probe(1)) is None:
            return None
        factor = next_size - output_size
        return _SizeRule(factor, output_size - input_size * factor)
    spatial_dimensions = _get_spatial_dimensions(job)
    axis = job.geometry.axes[spatial_dimensions.index(dimension)]
    if probe(axis.stride) is None:  # The system may require a square input.
        probe = functools.partial(_probe_output_size, job, pooling, dimension, spatial_dimensions)
    return _fit_sliding_rule(axis, probe)


def _fit_sliding_rule(axis: Axis, probe: Probe) -> _SizeRule | None:
    """Return the rule of an axis, which gains either one output per stride or none."""
    if axis.is_adaptive:
        return _SizeRule(0, axis.output_size)
    stride = axis.stride
    start = ceil_div(axis.span + abs(axis.pad_begin) + abs(axis.pad_end), stride) * stride
    base_size, next_size = probe(start), probe(start + stride)
    if base_size is None or next_size is None:
        return None
    if next_size == base_size:
        return _SizeRule(0, axis.output_size)

    def probe_next_valid_size(increment: int) -> int:
        sizes = map(probe, range(increment, start + stride + 1))
        return next(size for size in sizes if size is not None)

    step = bisect.bisect_left(range(start, start + stride), next_size, key=probe_next_valid_size)
    return _SizeRule(1, next_size * stride - (axis.input_size + start + step), stride)


def _probe_output_size(
    job: Job, pooling: Pooling, dimension: int, grown_dimensions: Sequence[int], increment: int
) -> int | None:
    shape = tuple(
        size + increment * (index in grown_dimensions)
        for index, size in enumerate(job.inputs[0].shape)
    )
    try:
        return create_job(job.operation, pooling, shape, job.dtype).outputs[0].shape[dimension]
    except PoolError:
        return None
