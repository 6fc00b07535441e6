"""The effects of the ONNX nodes that can be next to a pooling."""

import math
from typing import Any

import onnx

from poolserve_client.core.dtypes import INTEGER_RANGES

from ..common import Quantization, SymbolicShape
from ..dataflow import Clamp, Effect, Merge, Tensor, Transpose
from ..steps import Gather, Pad, Scale, Slice
from .graph import STANDARD_DOMAINS, Scope, read_attributes

_IDENTITY_OPS = ("Cast", "DequantizeLinear", "Dropout", "Identity", "QuantizeLinear")
# The inputs after the first. Each was an attribute in an early opset.
_INPUT_NAMES = {
    "Clip": ("min", "max"),
    "Pad": ("pads", "value", "axes"),
    "Slice": ("starts", "ends", "axes", "steps"),
}
# The indices of the inputs that hold the scales of the first input and of the output.
_SCALE_INDICES = {
    "DequantizeLinear": (1, 1),
    "QLinearAveragePool": (1, 3),
    "QLinearGlobalAveragePool": (1, 3),
    "QuantizeLinear": (1, 1),
}


def set_quantization(proto: onnx.NodeProto, scope: Scope, x: Tensor, y: Tensor) -> None:
    """Record the constant scales and zero points of `proto` in its input `x` and its output `y`."""
    dtype = str(x.dtype if proto.op_type == "DequantizeLinear" else y.dtype)
    for tensor, index in zip((x, y), _SCALE_INDICES.get(proto.op_type, ()), strict=False):
        values = [scope.read_constant(name) for name in proto.input[index : index + 2] if name]
        scalars = [value.item() for value in values if value is not None and value.size == 1]
        if len(scalars) == len(values) > 0 and dtype in INTEGER_RANGES:
            scale, zero_point, *_ = *scalars, 0
            tensor.quantization = Quantization(scale, zero_point, dtype)


def read_effect(proto: onnx.NodeProto, scope: Scope, shape: SymbolicShape | None) -> Effect:
    """Return the effect of `proto` on its non-constant input, which has `shape`."""
    if proto.domain not in (*STANDARD_DOMAINS, "com.microsoft"):
        return None
    op, params = proto.op_type, read_attributes(proto)
    for name, input_name in zip(_INPUT_NAMES.get(op, ()), proto.input[1:], strict=False):
        if input_name:
            if (value := scope.read_constant(input_name)) is None:
                return None
            params[name] = value.item() if name in ("min", "max", "value") else value.tolist()
    if op in _IDENTITY_OPS:
        return Transpose()
    if op in ("Relu", "Clip"):
        return Clamp(
            params.get("min", 0 if op == "Relu" else -math.inf), params.get("max", math.inf)
        )
    if op == "Concat":
        return Merge()
    if shape is None:
        return None
    if op == "Transpose":
        return Transpose(tuple(params.get("perm") or reversed(range(len(shape)))))
    if op == "Pad":
        return _read_pad(params, len(shape))
    if op == "Slice":
        starts = params["starts"]
        slices = map(slice, starts, params["ends"], params.get("steps", [1] * len(starts)))
        axes = params.get("axes", range(len(starts)))
        return Slice.from_axes(dict(zip(axes, slices, strict=True)), shape)
    if op == "Gather":
        indices = scope.read_constant(proto.input[1])
        return Gather.from_constant(indices, params.get("axis", 0), len(shape))
    if op in ("Mul", "Div"):
        is_reversed = op == "Mul" and proto.input[0] in scope.constants
        if (constant := scope.read_constant(proto.input[not is_reversed])) is not None:
            return Scale.from_constant(constant, len(shape), divides=op == "Div")
    return None


def _read_pad(params: dict[str, Any], rank: int) -> Pad:
    widths, pads = [(0, 0)] * rank, params["pads"] if "pads" in params else params["paddings"]
    axes = params.get("axes", range(rank))
    for axis, begin, end in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[axis] = begin, end
    return Pad(tuple(widths), params.get("value", 0), params.get("mode", "constant"))
