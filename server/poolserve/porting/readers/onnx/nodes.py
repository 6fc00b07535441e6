"""Detection of the pooling nodes of an ONNX graph, and the layer that each one computes."""

import numpy as np
import onnx

from poolserve_client.dialects import SYSTEMS

from ..common import Node, has_pooling_name, read_reduction
from .graph import (
    STANDARD_DOMAINS,
    Scope,
    decode_text,
    get_node_name,
    read_attributes,
    read_dtype,
    read_shape,
)

# The global pooling that each reduction equals when it covers exactly the spatial axes.
_REDUCTION_LAYERS: dict[str, tuple[str, dict[str, int]] | None] = {
    "ReduceMean": ("GlobalAveragePool", {}),
    "ReduceMax": ("GlobalMaxPool", {}),
    "ReduceL1": ("GlobalLpPool", {"p": 1}),
    "ReduceL2": ("GlobalLpPool", {"p": 2}),
    "ReduceMin": None,
    "ReduceSum": None,
    "QLinearReduceMean": None,
}
# The ops of ONNX Runtime that dequantize their input, apply a standard op and quantize the result.
_QUANTIZED_OPS = {
    "QLinearAveragePool": "AveragePool",
    "QLinearGlobalAveragePool": "GlobalAveragePool",
}


def is_standard_pooling(proto: onnx.NodeProto) -> bool:
    """Return whether `proto` is an op of the `onnx` dialect."""
    return proto.domain in STANDARD_DOMAINS and proto.op_type in SYSTEMS["onnx"]


def read_pooling_node(proto: onnx.NodeProto, scope: Scope) -> Node | None:
    """Return `proto` as a Node with its input type from `scope`, or None if it is no pooling."""
    x, op = scope.get_value(proto.input), decode_text(proto.op_type)
    name = get_node_name(proto)
    node = Node(name, op, read_shape(x), read_dtype(x), system="onnx")
    if is_standard_pooling(proto):
        params = read_attributes(proto)
        if op == "MaxUnpool" and any(proto.input[2:]):
            params["output_shape"] = scope.read_constant(proto.input[2])
            if params["output_shape"] is None:
                return node._replace(
                    unchecked_reason="the output_shape of MaxUnpool is not a constant"
                )
        return node._replace(
            layer_op=op, layer_params=params, has_indices_output=any(proto.output[1:])
        )
    if op in _QUANTIZED_OPS and proto.domain == "com.microsoft":
        return _read_quantized_pooling(node, proto)
    if op in _REDUCTION_LAYERS:
        return _read_reduction(node, proto, scope)
    if op == "ATen":  # PyTorch exports an op that ONNX lacks under this name.
        op = str(read_attributes(proto).get("operator"))
    if has_pooling_name(op):
        return _mark_unsupported(node, op, proto)
    return None


def _mark_unsupported(node: Node, op: str, proto: onnx.NodeProto) -> Node:
    return node.mark_unsupported(f"{op} of domain {decode_text(proto.domain) or 'ai.onnx'}")


def _read_quantized_pooling(node: Node, proto: onnx.NodeProto) -> Node:
    params = read_attributes(proto)
    # With both attributes, ONNX Runtime's divisor is not the one of AveragePool.
    if params.pop("channels_last", 0) or (
        params.get("ceil_mode") and params.get("count_include_pad")
    ):
        return _mark_unsupported(node, node.op, proto)
    return node._replace(layer_op=_QUANTIZED_OPS[node.op], layer_params=params, dequantizes=True)


def _read_reduction(node: Node, proto: onnx.NodeProto, scope: Scope) -> Node | None:
    equivalent = _REDUCTION_LAYERS[node.op] if proto.domain in STANDARD_DOMAINS else None
    node = node._replace(keeps_spatial_axes=bool(read_attributes(proto).get("keepdims", 1)))
    return read_reduction(node, _read_reduction_axes(proto, scope), equivalent)


def _read_reduction_axes(proto: onnx.NodeProto, scope: Scope) -> list[int] | None:
    """Return the `axes` attribute or input: empty if there is none, and None if it is unknown."""
    attributes = read_attributes(proto)
    if "axes" in attributes or not any(proto.input[1:2]):
        axes = attributes.get("axes", [])
    else:
        axes = scope.read_constant(proto.input[1])
    if not isinstance(axes, list | np.ndarray):
        return None
    values: list[int] = np.ravel(axes).tolist()
    return values if all(isinstance(value, int) for value in values) else None
