"""`inspect_model`: the pooling layers of a model, with their shapes and their portability."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from poolserve_client import InvalidArgumentError, Layer, PoolError
from poolserve_client.core.dtypes import Shape
from poolserve_client.dialects import SYSTEMS
from poolserve_client.operations import output_shape

from .comparison import resolve_pooling
from .readers.common import Model, Node, SymbolicShape
from .readers.loading import check_override_names, load_model, parse_overrides
from .runtime_differences import describe_runtime_differences
from .search import find_best_matches
from .semantics import format_shape

ModelSource = str | os.PathLike[str] | Any  # A path or a torch.nn.Module.


@dataclasses.dataclass(frozen=True)
class NodeReport:
    """One pooling node of a model. A symbolic or unknown size in a shape is a string."""

    name: str
    op: str
    dtype: str | None
    input_shape: SymbolicShape | None
    output_shape: SymbolicShape | None
    gives_indices: bool
    layer: Layer | None = None  # Computes the node.
    shape: Shape | None = None  # `input_shape`, with 1 for an unknown batch or channel size.
    problem: str | None = None  # Why the node is not checked.
    runtime_difference: str | None = None  # How ONNX Runtime departs from the specification.

    def find_portability(self) -> dict[str, str | None]:
        """Return for each other system the rule that no single layer matches, or else None."""
        if self.layer is None or self.shape is None:
            return {}
        targets = [system for system in SYSTEMS if system != self.layer.system]
        if self.layer.is_unpooling:
            return dict.fromkeys(targets, "op")
        source = resolve_pooling(self.layer, self.shape, str(self.dtype))
        differences = (find_best_matches(source, target)[0].difference for target in targets)
        return {
            target: difference.rule if difference else None
            for target, difference in zip(targets, differences, strict=True)
        }


def inspect_model(
    model: ModelSource,
    example_input: object = None,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Mapping[str, Sequence[int]] | None = None,
) -> list[NodeReport]:
    """Return the pooling nodes of a model in graph order. No code in a file is run or unpickled.

    Args:
        model: A `torch.nn.Module`, or the path of an ONNX, Caffe, TFLite, Keras or `.pt2` file.
        example_input: For a module, its input tensor or a tuple of its arguments.
        dims: The sizes of symbolic dimensions, by name.
        inputs: The shapes of inputs, or of tensors whose shape cannot be inferred, by name.

    Raises:
        InvalidArgumentError: If `model` is not valid, or `dims` or `inputs` does not match it.
        OSError: If the file cannot be opened.
    """
    overrides = parse_overrides(dims, inputs)
    loaded_model = load_model(model, example_input, overrides)
    check_override_names(overrides, loaded_model)
    return list(map(inspect_node, loaded_model.nodes))


def inspect_node(node: Node) -> NodeReport:
    """Return the report of `node`, whose `problem` is set if no layer computes it on its input."""
    report = NodeReport(
        node.name, node.op, node.dtype, node.shape, node.output_shape, node.has_indices_output
    )
    try:
        if node.dequantizes:
            raise InvalidArgumentError(f"poolserve has no layer for {node.op} on {node.dtype}")
        layer = node.make_layer()
        report = dataclasses.replace(report, layer=layer)
        shape, dtype = node.get_static_shape(), str(node.dtype)
        if layer.is_unpooling:
            sizes, runtime_difference = output_shape(shape, layer, dtype)[2:], ""
        else:
            resolved = resolve_pooling(layer, shape, dtype)
            sizes, runtime_difference = (
                resolved.output_sizes,
                describe_runtime_differences(resolved),
            )
    except PoolError as error:
        return dataclasses.replace(report, problem=str(error))
    return dataclasses.replace(
        report,
        shape=shape,
        output_shape=node.make_output_shape(sizes),
        runtime_difference=runtime_difference or None,
    )


def format_symbolic_shape(shape: Sequence[object]) -> str:
    """Format `shape` with each symbolic size in brackets, as in [batch]x64x7x7."""
    return format_shape([f"[{size}]" if isinstance(size, str) else size for size in shape])


def describe_dynamic_inputs(model: Model) -> list[str]:
    """Return one sentence for each input of `model` with an unknown size after the batch."""
    return [
        f"Input {name} {f'is {format_symbolic_shape(shape)}' if shape else 'has no declared shape'}"
        ": size it with --dim or --input."
        for name, shape in model.dynamic_inputs.items()
        if shape is None or any(isinstance(size, str) for size in shape[1:])
    ]
