"""The pooling nodes of a model, independent of its file format."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from poolserve_client import Layer, PoolError
from poolserve_client.core.dtypes import INTEGER_RANGES, Shape
from poolserve_client.core.errors import InvalidArgumentError, make_invalid_argument_error
from poolserve_client.layers import create_layer

from ..semantics import SPATIAL_AXIS_NAMES, ResolvedPooling
from .steps import Step

Dimension = int | str  # A size, or the name of a symbolic size, which is "?" if it has no name.
SymbolicShape = tuple[Dimension, ...]

MAX_CONSTANT_ELEMENTS = 2**20  # A larger constant is a weight, which no reader needs.
# An op outside the dialects has no OpSpec, so only its name can identify it as a pooling.
_POOLING_NAME_PARTS = ("pool", "roialign", "roi_align")


class Overrides(NamedTuple):
    """The sizes that the user supplies. A reader ignores the names that its model lacks."""

    sizes: Mapping[str, int]  # By the name of a symbolic dimension.
    shapes: Mapping[str, Shape]  # By the name of an input or of another tensor.

    def get_shape(self, name: str, declared_shape: SymbolicShape | None) -> SymbolicShape | None:
        """Return the shape supplied for tensor `name`, or else `declared_shape`."""
        shape = self.shapes.get(name)
        if shape is None:
            return declared_shape
        if declared_shape is not None and len(declared_shape) != len(shape):
            raise make_invalid_argument_error(name, shape, f"must have {len(declared_shape)} axes")
        return shape


class Quantization(NamedTuple):
    """The parameters by which an integer q of `dtype` represents (q - zero_point) * scale."""

    scale: float
    zero_point: int
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype} scale={self.scale:.7g} zero_point={self.zero_point}"

    def is_equivalent(self, other: "Quantization") -> bool:
        """Return whether both represent the same values, as int8 and uint8 can."""
        lhs, rhs = (np.subtract(INTEGER_RANGES[q.dtype], q.zero_point) for q in (self, other))
        return self.scale == other.scale and np.array_equal(lhs, rhs)


class Block(NamedTuple):
    """A pooling node's surroundings: the pad, slice and scale ops next to it, and activations."""

    input_name: str = "x"
    output_name: str = "y"
    inner_names: tuple[str, str] = ("x", "y")  # The input and the output of the node itself.
    input_sizes: SymbolicShape = ()  # The spatial sizes before `steps_before`.
    steps_before: tuple[Step, ...] = ()
    steps_after: tuple[Step, ...] = ()
    step_names: tuple[str, ...] = ()
    shared_step_names: tuple[str, ...] = ()  # The steps whose outputs other ops also need.
    has_non_negative_input: bool = False
    activation: tuple[float, float] | None = None  # The bounds of a clamp after `steps_after`.
    follows_power: bool = False  # Whether it may be the middle of a decomposed Lp pooling.
    opaque_neighbor: str | None = None  # An adjacent op that may be a step, but cannot be read.
    depth: int = 0  # The largest number of pooling nodes on a path to this one.


class Node(NamedTuple):
    """A pooling node, with the shape and the dtype of its input, which are None if unknown."""

    name: str
    op: str
    shape: SymbolicShape | None
    dtype: str | None
    system: str
    layer_op: str = ""  # The op of `system` that computes the node.
    layer_params: dict[str, Any] | None = None
    layer_system: str = ""  # Set if `layer_op` belongs to another system.
    unchecked_reason: str | None = None  # Set if no layer computes the node.
    has_indices_output: bool = False
    keeps_spatial_axes: bool = True  # False for a reduction with keepdims=0.
    channels_last: bool = False
    spatial_rank: int | None = None  # None means every axis except the batch and the channels.
    dequantizes: bool = False  # Whether the layer computes the node only on dequantized values.
    quantization: tuple[Quantization | None, ...] = (None, None)  # Of the input and the output.
    is_reduction: bool = False  # Whether it is an op such as a mean, and not a pooling op.
    is_module: bool = False  # Whether it and its steps are torch.nn modules that are called once.
    output_shape: SymbolicShape | None = None  # According to the model.
    shape_hint: str | None = None  # The node at which `shape` was lost, and how to supply it.
    block: Block = Block()

    @property
    def spatial_axes(self) -> range:
        stop = len(self.shape or ()) - self.channels_last
        first = 2 - self.channels_last if self.spatial_rank is None else stop - self.spatial_rank
        return range(max(first, 0), stop)

    @property
    def channel_count(self) -> Dimension:
        axis = -1 if self.channels_last else self.spatial_axes.start - 1
        return self.shape[axis] if self.shape and axis < len(self.shape) else "?"

    def make_layer(self) -> Layer:
        """Return the layer that computes the node. Raise InvalidArgumentError if there is none."""
        if self.unchecked_reason:
            raise InvalidArgumentError(self.unchecked_reason, "op")
        return create_layer(
            self.layer_system or self.system, self.layer_op, self.layer_params or {}
        )

    def mark_unsupported(self, op: str) -> "Node":
        """Return the node, marked as not checked because no dialect has `op`."""
        return self._replace(unchecked_reason=f"poolserve has no layer for {op}")

    def get_static_shape(self) -> Shape:
        """Return the input shape, with 1 for an unknown batch size or channel count.

        Raises:
            InvalidArgumentError: If the dtype, the rank or a spatial size is unknown.
        """
        hint = f": {self.shape_hint}" if self.shape_hint else ""
        if self.shape is None or self.dtype is None:
            raise InvalidArgumentError(f"its input's shape cannot be inferred{hint}", "shape")
        sizes = [self.shape[axis] for axis in reversed(self.spatial_axes)]
        unknown_axes = [
            name if size == "?" else f"{name} ({size})"
            for name, size in zip(SPATIAL_AXIS_NAMES[::-1], sizes, strict=False)
            if isinstance(size, str)
        ]
        if unknown_axes:
            message = f"its input has an unknown {' and '.join(reversed(unknown_axes))}{hint}"
            raise InvalidArgumentError(message, "shape")
        return tuple(size if isinstance(size, int) else 1 for size in self.shape)

    def make_output_shape(self, output_sizes: Sequence[Dimension]) -> SymbolicShape:
        """Return the input shape with `output_sizes` in place of its spatial sizes."""
        shape, axes = self.shape or (), self.spatial_axes
        kept_sizes = output_sizes if self.keeps_spatial_axes else ()
        return (*shape[: axes.start], *kept_sizes, *shape[axes.stop :])

    def infer_output_shape(self) -> SymbolicShape | None:
        """Return the output shape, with unknown spatial sizes if the layer cannot be resolved."""
        if self.shape is None:
            return None
        try:
            shape = self.get_static_shape()
            sizes = ResolvedPooling(self.make_layer(), shape, "float32").output_sizes
        except PoolError:
            return self.make_output_shape(["?"] * len(self.spatial_axes))
        return self.make_output_shape(sizes)


class Model(NamedTuple):
    nodes: list[Node]
    dynamic_inputs: dict[str, SymbolicShape | None]  # The inputs without a static shape.
    input_names: Collection[str]
    tensor_names: Collection[str]  # The valid keys of `Overrides.shapes`.
    dimension_names: Collection[str] = ()  # The valid keys of `Overrides.sizes`.
    has_legacy_syntax: bool = False  # Whether a Caffe file has `layers` instead of `layer`.


def has_pooling_name(op: str) -> bool:
    """Return whether the name `op` suggests a pooling."""
    return any(part in op.lower() for part in _POOLING_NAME_PARTS)


def read_reduction(
    node: Node, axes: Sequence[int] | None, equivalent: tuple[str, dict[str, Any]] | None
) -> Node | None:
    """Return a reduction over `axes` as a global pooling, or None if it is no pooling.

    A reduction is a pooling if it keeps the batch axis and an axis that can be the channels.

    Args:
        node: The reduction, with the layout of its system.
        axes: The reduced axes: empty for all of them, and None if they are unknown.
        equivalent: The op and the parameters of the global pooling, if the system has one.
    """
    node = node._replace(is_reduction=True)
    if axes is not None and (len(axes) == 0 or 0 in axes):
        return None
    if node.shape is not None and len(node.shape) < 3:
        return None
    if axes is None:
        return node._replace(unchecked_reason="its axes are not a constant in the model file")
    if node.shape is not None:
        rank = len(node.shape)
        axis_set = {axis + rank if axis < 0 else axis for axis in axes}
        if node.channels_last:
            is_channel_reduction = axis_set == {rank - 1}
        else:
            is_channel_reduction = axis_set == {1} and rank > 3
        if 0 in axis_set or axis_set >= {1, rank - 1} or is_channel_reduction:
            return None
        if axis_set != set(node.spatial_axes):
            layout = f"channels-{'last' if node.channels_last else 'first'}"
            reason = f"axes={list(axes)} are not all the spatial axes of a {layout} input"
            return node._replace(unchecked_reason=reason)
    if equivalent is None:
        return node.mark_unsupported(node.op)
    return node._replace(layer_op=equivalent[0], layer_params=equivalent[1])
