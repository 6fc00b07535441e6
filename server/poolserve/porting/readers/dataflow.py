"""The dataflow graph that every reader builds, and the analysis of each pooling node in it."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .common import Block, Model, Node, Quantization, SymbolicShape
from .steps import AxisMap, Scale, Slice, Step

# The limit stops a Keras file whose nested models expand exponentially.
_MAX_OPERATIONS = 1_000_000
_RESHAPE_OPS = ("expand_dims", "expanddims", "flatten", "reshape", "squeeze", "unsqueeze", "view")
_OPAQUE_NAME_PARTS = ("crop", "gather", "index", "lambda", "pad", "python", "slice")
_POWER_OPS = ("abs", "absval", "neg", "pow", "power", "square")
# The ops between a normalization's statistics and its output, in lowercase without underscores.
_ROOT_OPS = ("reducel2", "rsqrt", "sqrt")
_NORMALIZATION_OPS = (
    *_ROOT_OPS, "add", "div", "divide", "expand", "expandas", "maximum", "mean", "mul", "multiply",
    "pow", "power", "reciprocal", "reducemean", "square", "squareddifference", "sub", "subtract",
    "truedivide",
)  # fmt: skip
_MAX_NORMALIZATION_LENGTH = 10


class Clamp(NamedTuple):
    """An activation such as ReLU."""

    low: float
    high: float = float("inf")


class Transpose(NamedTuple):
    """An op that keeps the values. Without `order`, it also keeps the axes."""

    order: AxisMap | None = None  # The input axis of each output axis.

    def get_input_axes(self, axes: AxisMap) -> AxisMap:
        order = self.order
        return [None if axis is None else order[axis] for axis in axes] if order else axes

    def get_output_axes(self, axes: AxisMap) -> AxisMap:
        indices = {axis: index for index, axis in enumerate(self.order or ()) if axis is not None}
        return (
            [None if axis is None else indices.get(axis) for axis in axes] if self.order else axes
        )


class Merge:
    """An op such as a concatenation, whose output is non-negative if all its inputs are."""


Effect = Node | Step | Clamp | Transpose | Merge | None  # None is any other op.


@dataclasses.dataclass(eq=False)
class Tensor:
    name: str
    shape: SymbolicShape | None = None
    dtype: str | None = None
    quantization: Quantization | None = None
    is_non_negative: bool = False  # A reader sets it for a fused activation.
    is_output: bool = False
    pooling_depth: int = 0
    producer: "Operation | None" = dataclasses.field(default=None, repr=False)
    consumers: "list[Operation]" = dataclasses.field(default_factory=list, repr=False)

    @property
    def has_unknown_size(self) -> bool:
        """Whether the rank, or a size other than the batch size, is unknown."""
        return self.shape is None or any(isinstance(size, str) for size in self.shape[1:])


@dataclasses.dataclass(eq=False)
class Operation:
    name: str
    op: str
    inputs: Sequence[Tensor]  # `effect` applies to the first.
    outputs: Sequence[Tensor]
    effect: Effect = None


class Graph:
    """The inputs and the operations of a model. A reader adds them in topological order."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self._operations: list[Operation] = []

    def add_operation(self, operation: Operation) -> None:
        """Append `operation`, and link it to its tensors."""
        if len(self._operations) == _MAX_OPERATIONS:
            raise ValueError(f"it has more than {_MAX_OPERATIONS} operations")
        self._operations.append(operation)
        if operation.op.lower() in _RESHAPE_OPS and operation.inputs and operation.outputs:
            operation.effect = _read_reshape(operation.inputs[0].shape, operation.outputs[0].shape)
        for tensor in operation.inputs:
            tensor.consumers.append(operation)
        for tensor in operation.outputs:
            if tensor.producer or tensor.consumers:  # This also excludes cycles.
                message = f"tensor {tensor.name!r} is written twice, or read before it is written"
                raise ValueError(message)
            tensor.producer = operation
            tensor.is_non_negative |= _has_non_negative_output(operation)

    def build_model(self) -> Model:
        """Return the pooling nodes, each with its block and the origin of an unknown shape."""
        claimed: set[Operation] = set()
        nodes = []
        for operation in self._operations:
            depth = max((tensor.pooling_depth for tensor in operation.inputs), default=0)
            effect = operation.effect
            if isinstance(effect, Node) and not (effect.is_reduction and _normalizes(operation)):
                nodes.append(_complete_node(effect, operation, claimed))
                depth += 1
            for tensor in operation.outputs:
                tensor.pooling_depth = depth
        dynamic_inputs = {
            tensor.name: tensor.shape
            for tensor in self.inputs
            if tensor.shape is None or any(isinstance(size, str) for size in tensor.shape)
        }
        input_names = [tensor.name for tensor in self.inputs]
        output_names = [
            tensor.name for operation in self._operations for tensor in operation.outputs
        ]
        return Model(nodes, dynamic_inputs, input_names, {*input_names, *output_names})


def _read_reshape(source: SymbolicShape | None, target: SymbolicShape | None) -> Transpose | None:
    """Return the effect of a reshape that only adds or removes axes of size 1."""
    if source is None or target is None:
        return None
    if [size for size in source if size != 1] != [size for size in target if size != 1]:
        return None
    source_axes = (axis for axis, size in enumerate(source) if size != 1)
    return Transpose([None if size == 1 else next(source_axes) for size in target])


def _has_non_negative_output(operation: Operation) -> bool:
    effect = operation.effect
    if isinstance(effect, Clamp):
        return effect.low >= 0
    if isinstance(effect, Merge):
        return all(tensor.is_non_negative for tensor in operation.inputs)
    is_preserved = isinstance(effect, Node | Slice | Transpose)
    return is_preserved and any(tensor.is_non_negative for tensor in operation.inputs[:1])


def _normalizes(reduction: Operation) -> bool:
    """Return whether `reduction` is a mean or a variance of a decomposed layer such as LayerNorm.

    Such a result passes through a square root, and is broadcast to the shape of its input.
    """

    def get_sample_shape(tensor: Tensor) -> list[int | None]:
        return [size if isinstance(size, int) else None for size in (tensor.shape or ())[1:]]

    input_shapes = [get_sample_shape(tensor) for tensor in reduction.inputs[:1]]
    frontier = {(reduction, False)}  # Each operation, and whether a square root precedes it.
    for _ in range(_MAX_NORMALIZATION_LENGTH):
        successors = set()
        for operation, follows_root in frontier:
            op = operation.op.lower().replace("_", "")
            if op in _NORMALIZATION_OPS or isinstance(operation.effect, Transpose | Clamp):
                for tensor in operation.outputs:
                    if follows_root and get_sample_shape(tensor) in input_shapes:
                        return True
                    successors |= {(c, follows_root or op in _ROOT_OPS) for c in tensor.consumers}
        frontier = successors
    return False


def _complete_node(node: Node, operation: Operation, claimed: set[Operation]) -> Node:
    """Return `node` with the properties that depend on the graph around `operation`."""
    if not operation.inputs or not operation.outputs:
        return node
    x, y = operation.inputs[0], operation.outputs[0]
    node = node._replace(output_shape=y.shape, shape_hint=_describe_lost_shape(x))
    node = node._replace(quantization=(x.quantization, y.quantization))
    previous = x.producer and x.producer.effect
    follows_partial_reduction = isinstance(previous, Node) and previous.unchecked_reason
    if node.is_reduction and follows_partial_reduction and x.producer and x.producer.op == node.op:
        node = node._replace(unchecked_reason=f"it continues the reduction {x.producer.name}")
    block = Block(
        x.name,
        y.name,
        (x.name, y.name),
        depth=x.pooling_depth,
        has_non_negative_input=x.is_non_negative,
    )
    if x.producer and x.producer.op.lower() in _POWER_OPS:
        block = block._replace(follows_power=True)
    if node.shape is None or len(node.shape) < 2:
        return node._replace(block=block)
    block = block._replace(input_sizes=tuple(node.shape[axis] for axis in node.spatial_axes))
    block = _add_steps_before(block, x, list(node.spatial_axes), claimed)
    axes = list(node.spatial_axes) if node.keeps_spatial_axes else []
    return node._replace(block=_add_steps_after(block, y, axes, claimed))


def _add_steps_before(block: Block, x: Tensor, axes: AxisMap, claimed: set[Operation]) -> Block:
    """Add the pads, slices and gathers that produce `x`, except those in an earlier block."""
    is_adjacent, is_shared = True, False
    while (operation := x.producer) and operation.inputs and operation not in claimed:
        is_shared |= len(x.consumers) > 1 or x.is_output
        effect, x = operation.effect, operation.inputs[0]
        if isinstance(effect, Transpose):
            axes = effect.get_input_axes(axes)
            is_adjacent = False
            continue
        is_step = isinstance(effect, Step) and not isinstance(effect, Scale)
        step = _select_axes(effect, axes) if is_step else None
        if step is None or x.shape is None:
            return _add_opaque_neighbor(block, operation)
        block = block._replace(
            input_name=x.name if is_adjacent else block.input_name,
            input_sizes=tuple(1 if axis is None else x.shape[axis] for axis in axes),
            steps_before=(step, *block.steps_before),
            step_names=(operation.name, *block.step_names),
            shared_step_names=(operation.name,) * is_shared + block.shared_step_names,
            has_non_negative_input=x.is_non_negative,
        )
    return block


def _add_steps_after(block: Block, y: Tensor, axes: AxisMap, claimed: set[Operation]) -> Block:
    """Add the slices and scales that are the only use of `y`, and an activation among them."""
    is_adjacent = True
    for operation in _follow_sole_consumers(y):
        effect = operation.effect
        if isinstance(effect, Transpose):
            axes = effect.get_output_axes(axes)
            is_adjacent = False
            continue
        if isinstance(effect, Clamp) and block.activation is None:
            block, is_adjacent = block._replace(activation=effect), False
            continue
        step = _select_axes(effect, axes) if isinstance(effect, Slice | Scale) else None
        if step is None or not (axes or isinstance(step, Scale)):
            return _add_opaque_neighbor(block, operation)
        is_relu = block.activation == Clamp(0)
        if (
            isinstance(step, Scale)
            and block.activation
            and not (is_relu and step.factors.min() > 0)
        ):
            break  # The scale does not commute with the activation.
        claimed.add(operation)
        block = block._replace(
            output_name=operation.outputs[0].name if is_adjacent else block.output_name,
            steps_after=(*block.steps_after, step),
            step_names=(*block.step_names, operation.name),
        )
    return block


def _add_opaque_neighbor(block: Block, operation: Operation) -> Block:
    may_be_step = any(part in operation.op.lower() for part in _OPAQUE_NAME_PARTS)
    shape = operation.inputs[0].shape
    changes_shape = shape is None or shape != operation.outputs[0].shape
    if operation.effect is None and may_be_step and changes_shape:
        return block._replace(opaque_neighbor=f"{operation.name} ({operation.op})")
    return block


def _select_axes(effect: Effect, axes: AxisMap) -> Step | None:
    return effect.select_axes(axes) if isinstance(effect, Step) else None


def _follow_sole_consumers(tensor: Tensor) -> Iterator[Operation]:
    while len(tensor.consumers) == 1 and not tensor.is_output:
        (operation,) = tensor.consumers
        if operation.inputs[0] is not tensor or not operation.outputs:
            return
        yield operation
        tensor = operation.outputs[0]


def _describe_lost_shape(tensor: Tensor) -> str | None:
    """Name the operation at which the shape of `tensor` was lost, unless an input lacks it."""
    while tensor.has_unknown_size and (operation := tensor.producer):
        unknown_inputs = [other for other in operation.inputs if other.has_unknown_size]
        if not unknown_inputs:
            flag = f"--input {tensor.name}=SIZES"
            return f"it was lost at node {operation.name} ({operation.op}); supply it with {flag}"
        tensor = unknown_inputs[0]
    return None
