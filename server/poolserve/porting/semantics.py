"""The semantics of a pooling on one shape and dtype, independent of its parameterization."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from poolserve_client import Descriptor, Quantization
from poolserve_client.core import validation
from poolserve_client.core.descriptor import EXTREMUM_REDUCTIONS, Layout, Reduction
from poolserve_client.core.dtypes import (
    DTYPES,
    FLOAT32_LOWEST,
    INTEGER_RANGES,
    Shape,
    get_lowest_finite,
)
from poolserve_client.core.geometry import Axis, is_channels_last
from poolserve_client.dialects.common import Fields
from poolserve_client.job import Job, Operation, Pooling, create_job
from poolserve_client.layers import create_layer

from ..local import Local
from .window_analysis import (
    count_padded_taps,
    find_mismatching_window,
    get_in_bounds_taps,
    get_representative_windows,
)

run_pooling = Local().pool

SPATIAL_AXIS_NAMES = ("depth", "height", "width")
_NORMS = (Reduction.L2, Reduction.LP, Reduction.POWER_MEAN)
_PER_AXIS_FIELDS = ("window", "stride", "dilation", "padding", "output_size")


class TapCounts(NamedTuple):
    """The number of taps of one window, without and with the padding."""

    in_bounds: int
    padded: int
    touches_edge: bool  # Whether it is adjacent to the input, where an empty average is 0 / 0.

    @classmethod
    def from_window(cls, axis: Axis, index: int) -> "TapCounts":
        """Return the counts of window `index` along `axis`."""
        taps, in_bounds = axis.get_taps(index), len(get_in_bounds_taps(axis, index))
        is_adjacent = taps.stop == 0 or taps.start == axis.input_size
        touches_edge = is_adjacent or (not in_bounds and taps.step > 1)
        return cls(in_bounds, count_padded_taps(axis, index), touches_edge)

    @classmethod
    def combine_axes(cls, axis_counts: Sequence["TapCounts"]) -> "TapCounts":
        """Return the counts of a multidimensional window, from its `axis_counts`."""
        in_bounds, padded, touches_edge = zip(*axis_counts, strict=True)
        return cls(math.prod(in_bounds), math.prod(padded), any(touches_edge))


class ResolvedPooling:
    """A Descriptor or Layer resolved for one input shape and dtype.

    The constructor raises the same PoolError as `pool` for invalid arguments.
    """

    def __init__(self, pooling: Pooling, shape: Shape, dtype: str) -> None:
        # The pooling to run: its output has the input's rank, even if that of `pooling` does not.
        self.full_rank_pooling = keep_spatial_axes(pooling)
        self.keeps_spatial_axes = self.full_rank_pooling == pooling
        job = _normalize_batch_axis(
            create_job(Operation.POOL, self.full_rank_pooling, shape, dtype)
        )
        self.pooling, self.shape, self.dtype = pooling, shape, dtype
        self.descriptor: Descriptor = job.pooling
        self.axes, self.channels_last = job.geometry.axes, job.geometry.channels_last
        self.output_shape, self.output_dtype = job.outputs[0].shape, job.outputs[0].dtype
        self.output_sizes = tuple(axis.output_size for axis in self.axes)
        self.is_batched = len(shape) == len(self.axes) + 2
        self.is_integer = dtype in INTEGER_RANGES
        self.is_max = self.descriptor.reduction == Reduction.MAX
        self.is_min = self.descriptor.reduction == Reduction.MIN
        self.is_extremum = self.is_max or self.is_min
        self.power = self.descriptor.p if self.descriptor.reduction in _NORMS else 1.0

    @property
    def result_shape(self) -> Shape:
        """The shape that `pooling` returns: `output_shape`, unless it drops the spatial axes."""
        if self.keeps_spatial_axes:
            return self.output_shape
        return *self.output_shape[: self.is_batched], self.output_shape[self.channel_axis]

    @property
    def first_spatial_axis(self) -> int:
        return self.is_batched + (not self.channels_last)

    @property
    def channel_axis(self) -> int:
        return len(self.shape) - 1 if self.channels_last else int(self.is_batched)

    def get_transpose_to(self, other: Pooling) -> tuple[int, ...]:
        """Return the permutation that transposes this pooling's input to the layout of `other`."""
        order = list(range(len(self.shape)))
        if _takes_channels_last(other) != self.channels_last:
            order.remove(self.channel_axis)
            order.insert(self.is_batched if self.channels_last else len(order), self.channel_axis)
        return tuple(order)

    def resolve_on_same_input(self, other: Pooling) -> "ResolvedPooling":
        """Return `other` resolved for the transposed input. Raise PoolError if it rejects that."""
        return ResolvedPooling(
            other, tuple(self.shape[i] for i in self.get_transpose_to(other)), self.dtype
        )

    @functools.cached_property
    def has_single_element_windows(self) -> bool:
        """Whether no window has more than one in-bounds element."""
        return all(
            len(get_in_bounds_taps(axis, index)) <= 1
            for axis in self.axes
            for index in get_representative_windows(axis)
        )

    @property
    def is_mean(self) -> bool:
        """Whether the reduction has a divisor other than its gain."""
        return not self.is_extremum and self.descriptor.reduction not in (
            Reduction.LP,
            Reduction.SUM,
        )

    @property
    def preserves_sign(self) -> bool:
        is_odd = self.descriptor.signed_powers and self.power % 2 != 0
        return self.descriptor.reduction not in _NORMS or is_odd

    @property
    def formula(self) -> str:
        """The reduction as text, which is equal for poolings that differ only by a divisor."""
        operand = "x" if self.preserves_sign else "|x|"
        if self.has_single_element_windows and (self.power == 1 or not self.preserves_sign):
            return f"{operand} of a single element"
        if self.is_extremum:
            return f"the {'maximum' if self.is_max else 'minimum'} of x"
        if math.isinf(self.power):
            return f"the {'maximum' if self.power > 0 else 'minimum'} of |x|"
        return f"a sum of {operand}" + ("" if self.power == 1 else f"**{self.power!r}")

    def count_taps(self, output_index: Sequence[int]) -> TapCounts:
        """Return the tap counts of the window at `output_index`, which has one entry per axis."""
        return TapCounts.combine_axes(list(map(TapCounts.from_window, self.axes, output_index)))

    def compute_divisor(self, counts: TapCounts) -> float:
        """Return the divisor of the sum of a window with `counts`, applied before any root."""
        descriptor = self.descriptor
        if self.is_extremum:
            return 1
        tap_count = counts.padded if descriptor.count_padding else counts.in_bounds
        divisor = (descriptor.divisor or tap_count) if self.is_mean else 1
        return divisor / descriptor.gain if descriptor.gain else math.inf

    @property
    def quantization(self) -> tuple[float, int, int]:
        """The ratio input_scale / output_scale, and the input and output zero points."""
        params = self.descriptor.quantization or Quantization()
        scale_ratio = (params.input_scale or 1) / (params.output_scale or 1)
        return scale_ratio, params.input_zero_point, params.output_zero_point or 0

    def get_requantization_coefficients(self, counts: TapCounts) -> tuple[float, ...]:
        """Return the coefficients that map a quantized window with `counts` to its output."""
        scale_ratio, input_zero_point, output_zero_point = self.quantization
        if self.power != 1 or not self.preserves_sign:
            return self.quantization
        weight = (
            1 if self.is_extremum else counts.in_bounds / (self.compute_divisor(counts) or math.nan)
        )
        return scale_ratio, output_zero_point - scale_ratio * weight * input_zero_point

    def get_output_range(self, counts: TapCounts) -> tuple[float, float]:
        """Return the bounds of the output of a window with `counts`. A dtype limit is infinite."""
        descriptor, output_zero_point = self.descriptor, self.quantization[2]
        float_min = max(FLOAT32_LOWEST, get_lowest_finite(self.dtype))
        dtype_min, dtype_max = INTEGER_RANGES.get(self.output_dtype, (float_min, -float_min))
        low, high = descriptor.clamp or (dtype_min, dtype_max)
        operands = [] if descriptor.initial is None else [descriptor.initial]
        if not self.preserves_sign or (self.has_zero_padding and counts.padded > counts.in_bounds):
            operands.append(output_zero_point)
        low, high = (low, min([high, *operands])) if self.is_min else (max([low, *operands]), high)
        return -math.inf if low <= dtype_min else low, math.inf if high >= dtype_max else high

    @property
    def has_zero_padding(self) -> bool:
        return self.is_extremum and self.descriptor.count_padding

    def compute_empty_result(self, counts: TapCounts) -> float:
        """Return the output of a window with `counts`, which has no in-bounds element."""
        # The second window of this 1-D pooling is empty. Only the sign of its padded count matters.
        probe = dataclasses.replace(
            self.descriptor,
            layout=Layout.NCW,
            window=1,
            stride=1 if counts.touches_edge or self.descriptor.count_padding else 2,
            dilation=1,
            padding=((0, max(-1, min(counts.padded, 1))),),
            output_size=2,
        )
        return _compute_second_output(probe, self.dtype)


def keep_spatial_axes(pooling: Pooling) -> Pooling:
    """Return `pooling`, changed to keep its spatial axes if it drops them from its output."""
    if isinstance(pooling, Descriptor):
        return pooling if pooling.keep_dims else dataclasses.replace(pooling, keep_dims=True)
    if (name := pooling.spec.keep_dims_param) is None:
        return pooling
    params = dict(pooling.params)
    if validation.parse_bool(name, params.get(name, False)):
        return pooling
    return create_layer(pooling.system, pooling.op, params | {name: True})


@functools.lru_cache(maxsize=256)
def _compute_second_output(pooling: Descriptor, dtype: str) -> float:
    return float(run_pooling(np.zeros((1, 1, 1), DTYPES[dtype]), pooling)[0, 0, 1])


def _normalize_batch_axis(job: Job) -> Job:
    """Reinterpret an unbatched input as batched if its first spatial axis is not pooled."""
    first_axis, descriptor = job.geometry.axes[0], job.pooling
    size = first_axis.input_size
    if descriptor.layout not in (Layout.CHW, Layout.CDHW) or first_axis.output_size != size:
        return job
    ignores_padding = descriptor.reduction in EXTREMUM_REDUCTIONS and not descriptor.count_padding
    is_identity = find_mismatching_window(Axis(size, size, 1), first_axis) is None
    if not (is_identity and (first_axis.window == 1 or ignores_padding)):
        return job
    values = {name: getattr(descriptor, name) for name in _PER_AXIS_FIELDS}
    fields: Fields = {name: value[1:] for name, value in values.items() if isinstance(value, tuple)}
    batched = dataclasses.replace(descriptor, layout=Layout.CHANNELS_FIRST, **fields)
    return create_job(job.operation, batched, job.inputs[0].shape, job.dtype)


def _takes_channels_last(pooling: Pooling) -> bool:
    if isinstance(pooling, Descriptor):
        return is_channels_last(pooling.layout)
    return pooling.spec.is_channels_last(pooling.params)


def format_shape(sizes: Sequence[object]) -> str:
    """Format `sizes` as in 1x64x112x112."""
    return "x".join(map(str, sizes))
