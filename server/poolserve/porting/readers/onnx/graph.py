"""Traversal of an ONNX graph, and its protobuf values as Python values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from poolserve_client.core.dtypes import Array

from ..common import MAX_CONSTANT_ELEMENTS, Dimension

STANDARD_DOMAINS = ("", "ai.onnx")


class Scope(NamedTuple):
    """The tensors that a node can refer to, by name."""

    values: Mapping[str, onnx.ValueInfoProto]
    constants: Mapping[str, Any]  # A TensorProto, a number or a list of numbers.

    def get_value(self, names: Sequence[str]) -> onnx.ValueInfoProto:
        """Return the type of the first tensor in `names`, which is empty if it is unknown."""
        return self.values.get(names[0] if names else "", onnx.ValueInfoProto())

    def read_constant(self, name: str, max_elements: int = MAX_CONSTANT_ELEMENTS) -> Array | None:
        """Return the value of tensor `name`, if it is a small constant in the model file."""
        value = self.constants.get(name)
        if isinstance(value, onnx.TensorProto):
            is_readable = (
                value.data_location != value.EXTERNAL and math.prod(value.dims) <= max_elements
            )
            return onnx.numpy_helper.to_array(value) if is_readable else None
        if value is None or np.size(value) > max_elements:
            return None
        array = np.array(value)
        return array.astype(np.float32) if array.dtype == np.float64 else array


EMPTY_SCOPE = Scope({}, {})


def walk_graph(
    graph: onnx.GraphProto, outer: Scope = EMPTY_SCOPE
) -> Iterator[tuple[onnx.NodeProto, Scope]]:
    """Yield every node of `graph` and of its subgraphs, with its scope."""
    weights = [
        onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        for weight in graph.initializer
    ]
    values = (*weights, *graph.output, *graph.input, *graph.value_info)
    scope = Scope(
        values={**outer.values, **{value.name: value for value in values}},
        constants={**outer.constants, **{weight.name: weight for weight in graph.initializer}},
    )
    return walk_nodes(graph.node, scope)


def walk_nodes(
    nodes: Sequence[onnx.NodeProto], outer: Scope = EMPTY_SCOPE
) -> Iterator[tuple[onnx.NodeProto, Scope]]:
    """Yield `nodes` and the nodes of their subgraphs, each with its scope inside `outer`."""
    constants = dict(outer.constants)
    scope = outer._replace(constants=constants)
    for node in nodes:
        yield node, scope  # The caller may replace the node by a Constant.
        if node.op_type == "Constant" and node.output:
            for name, value in read_attributes(node).items():
                if name.startswith("value") and value is not None:
                    constants[node.output[0]] = value
        for subgraph in get_subgraphs(node):
            yield from walk_graph(subgraph, scope)


def get_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """Return the graph attributes of `node`, such as the bodies of If, Loop and Scan."""
    single_graphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return single_graphs + [graph for attribute in node.attribute for graph in attribute.graphs]


def get_node_name(node: onnx.NodeProto) -> str:
    """Return the name of `node`, or else of its first output, or else its op type."""
    return decode_text(node.name or (node.output[0] if node.output else node.op_type))


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attributes by name. A reference to a function's attribute is None."""
    attributes = {}
    for attribute in node.attribute:
        value = None if attribute.ref_attr_name else onnx.helper.get_attribute_value(attribute)
        if isinstance(value, bytes):
            value = decode_text(value)
        attributes[decode_text(attribute.name)] = value
    return attributes


def decode_text(value: str | bytes) -> str:
    """Return `value` as text. Protobuf returns a string field with invalid UTF-8 as bytes."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def read_shape(value: onnx.ValueInfoProto) -> tuple[Dimension, ...] | None:
    """Return the shape of `value`, or None if its rank is unknown."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(_read_dimension(dim) for dim in tensor.shape.dim)


def _read_dimension(dim: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    name = decode_text(dim.dim_param)
    return "?" if not name or name.startswith("unk__") else name  # Shape inference generates unk__.


def read_dtype(value: onnx.ValueInfoProto) -> str | None:
    """Return the NumPy name of the dtype of `value`, or None if it is unknown."""
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name
    except KeyError:
        return None
