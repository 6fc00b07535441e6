"""A pooling node with the pad, slice and scale ops next to it, resolved for one input size."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from poolserve_client import Descriptor, InvalidArgumentError, Layer
from poolserve_client.core.descriptor import FIELD_DEFAULTS, Layout
from poolserve_client.core.dtypes import Array, Shape
from poolserve_client.core.geometry import Axis
from poolserve_client.dialects.common import Fields, make_window_fields

from ..comparison import resolve_pooling
from ..readers.common import Block, Node
from ..readers.steps import Gather, Pad, Scale, Slice, Step
from ..semantics import ResolvedPooling, format_shape, run_pooling
from .probes import check_probe_size, find_mismatching_input

# Blocks are compared on real values, so a quantized model can be compared with its source.
DTYPE = "float32"
_SLIDING_WINDOW_FIELDS = ("window", "stride", "dilation", "padding", "rounding")


@dataclasses.dataclass(frozen=True)
class ResolvedBlock:
    """The function that the block of `node` computes on one plane of `sizes`.

    Its methods raise PoolError if the block rejects that input.
    """

    node: Node
    layer: Layer
    sizes: Shape
    unit_axes: tuple[int, ...] = ()  # The node's spatial axes of size 1 that `sizes` omits.
    bounds: tuple[float, float] = (-math.inf, math.inf)  # A clamp after the block.

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.node.block.steps_before + self.node.block.steps_after

    @property
    def is_plain(self) -> bool:
        """Whether the block is only its layer."""
        return not self.steps and not self.unit_axes

    @property
    def input_sizes(self) -> Shape:
        """`sizes`, with the unit axes."""
        sizes = iter(self.sizes)
        rank = len(self.sizes) + len(self.unit_axes)
        return tuple(1 if axis in self.unit_axes else next(sizes) for axis in range(rank))

    @functools.cached_property
    def pooling(self) -> ResolvedPooling:
        """The layer, resolved for the output of the steps before it."""
        sizes = _apply_steps(self.node.block.steps_before, self.input_sizes)
        return resolve_pooling(self.layer, make_shape(sizes, self.node.channels_last), DTYPE)

    def check_input(self) -> None:
        """Raise PoolError if the layer rejects its parameters or its input."""
        _ = self.pooling

    def remove_steps(self) -> "ResolvedBlock":
        """Return only the layer, on the input that it has in this block."""
        block = self.node.block
        bare_block = Block(
            *block.inner_names, activation=None if block.steps_after else block.activation
        )
        axes = (axis for i, axis in enumerate(self.pooling.axes) if i not in self.unit_axes)
        sizes = tuple(axis.input_size for axis in axes)
        return dataclasses.replace(self, node=self.node._replace(block=bare_block), sizes=sizes)

    def run(self, x: Array) -> Array:
        """Return the output for the plane `x`."""
        check_probe_size(tuple(axis.input_size for axis in self.pooling.axes))
        check_probe_size(self.pooling.output_sizes)
        try:
            y = x.reshape(self.input_sizes)
            for step in self.node.block.steps_before:
                y = step.run(y)
            y = _run_descriptor(self._layer_descriptor, y)
            for step in self.node.block.steps_after:
                y = step.run(y)
            return np.asarray(y.squeeze(self.unit_axes).clip(*self.bounds))
        except (
            IndexError,
            ValueError,
        ) as error:  # A constant does not fit, or a unit axis has grown.
            sizes = format_shape(self.input_sizes)
            raise InvalidArgumentError(f"its ops do not apply to {sizes}", "shape") from error

    @functools.cached_property
    def descriptor(self) -> Descriptor | None:
        """The one channels-first pooling that computes the block, or None if there is none."""
        if self.is_plain:
            return self.approximate_descriptor
        for candidate in self._generate_descriptors():
            run_candidate = functools.partial(_run_descriptor, candidate)
            if find_mismatching_input(self.run, run_candidate, self.sizes) is None:
                return candidate
        return None

    @property
    def approximate_descriptor(self) -> Descriptor:
        """A channels-first pooling with the windows of the block."""
        if self.is_plain:
            return self._add_bounds(self._layer_descriptor)
        return next(self._generate_descriptors())

    @functools.cached_property
    def _layer_descriptor(self) -> Descriptor:
        return dataclasses.replace(self.pooling.descriptor, layout=Layout.CHANNELS_FIRST)

    def _add_bounds(self, descriptor: Descriptor) -> Descriptor:
        if self.bounds == (-math.inf, math.inf):
            return descriptor
        clamp = np.clip(descriptor.clamp or (-math.inf, math.inf), *self.bounds)
        return dataclasses.replace(descriptor, clamp=clamp.tolist())

    def _generate_descriptors(self) -> Iterator[Descriptor]:
        """Yield the poolings that the block may equal, the simplest first."""
        base = self._add_bounds(self._layer_descriptor)
        scales = [step.factors.flat[0] for step in self.steps if isinstance(step, Scale)]
        gains = [1.0] if self.pooling.is_max else [base.gain, base.gain * float(np.prod(scales))]
        has_padding_rule = base.reduction != "lp"
        for axes, gain, count_padding, divisor in itertools.product(
            self._generate_axes(),
            dict.fromkeys(gains),
            (False, True) if has_padding_rule else (False,),
            dict.fromkeys((base.divisor, None)),
        ):
            yield dataclasses.replace(
                replace_axes(base, axes), gain=gain, count_padding=count_padding, divisor=divisor
            )

    def _generate_axes(self) -> Iterator[tuple[Axis, ...]]:
        """Yield the windows on the block's input, with each possible extent of the end padding."""
        variants = [
            self._merge_steps(axis_index, axis)
            for axis_index, axis in enumerate(self.pooling.axes)
            if axis_index not in self.unit_axes
        ]
        return iter(dict.fromkeys(zip(*variants, strict=True)))

    def _merge_steps(self, axis_index: int, axis: Axis) -> list[Axis]:
        input_size = size = self.input_sizes[axis_index]
        offset = 0  # The position of the first input element in the layer's input.
        for step in self.node.block.steps_before:
            if isinstance(step, Pad):
                offset += step.widths[axis_index][0]
            elif isinstance(step, Slice):
                offset -= range(size)[step.slices[axis_index]].start
            size = step.compute_size(axis_index, size)
        windows = range(axis.output_size)
        for step in self.node.block.steps_after:
            windows = windows[step.slices[axis_index]] if isinstance(step, Slice) else windows
        if any(isinstance(step, Gather) for step in self.steps):  # It emulates adaptive windows.
            return [Axis(input_size, len(windows), input_size, stride=0)]
        merged = axis._replace(
            input_size=input_size,
            output_size=len(windows),
            stride=axis.stride * abs(windows.step),
            pad_begin=axis.pad_begin + offset - windows.start * axis.stride,
        )
        added_end = size - offset - input_size
        pad_ends = axis.pad_end + added_end, added_end, merged.pad_begin, axis.span
        return [merged._replace(pad_end=max(pad_end, 0)) for pad_end in pad_ends]


def make_shape(sizes: Shape, channels_last: bool, batch_size: int = 1, channels: int = 1) -> Shape:
    """Return the shape of a batch with the spatial `sizes`."""
    return (batch_size, *sizes, channels) if channels_last else (batch_size, channels, *sizes)


def replace_axes(descriptor: Descriptor, axes: Sequence[Axis]) -> Descriptor:
    """Return `descriptor` with the windows of `axes`."""
    if any(axis.is_adaptive for axis in axes):
        fields: Fields = {name: FIELD_DEFAULTS[name] for name in _SLIDING_WINDOW_FIELDS}
        return dataclasses.replace(
            descriptor, output_size=[axis.output_size for axis in axes], **fields
        )
    return dataclasses.replace(descriptor, **make_window_fields(axes, "window", min_output_size=0))


def _apply_steps(steps: tuple[Step, ...], sizes: Shape) -> Shape:
    for step in steps:
        sizes = tuple(itertools.starmap(step.compute_size, enumerate(sizes)))
    return sizes


def _run_descriptor(descriptor: Descriptor, x: Array) -> Array:
    return np.asarray(run_pooling(x[None, None], descriptor)[0, 0])
