"""The effects, the output shapes and the constant outputs of TFLite operators."""

import math
from typing import Any, NamedTuple

import numpy as np

from poolserve_client.core.dtypes import INTEGER_RANGES, Array
from poolserve_client.core.geometry import compute_span
from poolserve_client.dialects import SYSTEMS, tflite

from .. import shapes
from ..common import Dimension, Node, SymbolicShape, has_pooling_name, read_reduction
from ..dataflow import Clamp, Effect, Merge, Tensor, Transpose
from ..steps import Gather, Pad, Scale, Slice

# The operators whose output has the broadcast shape of their inputs.
_ELEMENTWISE_OPS = {
    "ABS", "ADD", "ADD_N", "DIV", "ELU", "EXP", "GELU", "HARD_SWISH", "L2_NORMALIZATION",
    "LEAKY_RELU", "LOG", "LOGISTIC", "LOCAL_RESPONSE_NORMALIZATION", "LOG_SOFTMAX", "MAXIMUM",
    "MINIMUM", "MUL", "NEG", "POW", "PRELU", "RELU_0_TO_1", "RSQRT", "SOFTMAX", "SQRT", "SQUARE",
    "SQUARED_DIFFERENCE", "SUB", "TANH",
}  # fmt: skip
_REDUCTIONS = ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM")
_SIZE_FUNCTIONS: dict[str, np.ufunc] = {
    "ADD": np.add,
    "MAXIMUM": np.maximum,
    "MUL": np.multiply,
    "SUB": np.subtract,
}
_CLAMPS = {op: Clamp(*tflite.ACTIVATIONS[op]) for op in ("RELU", "RELU6", "RELU_N1_TO_1")}


class Operand(NamedTuple):
    """An input of an operator."""

    tensor: Tensor
    value: Array | None  # Set for a constant, and dequantized.


class Call(NamedTuple):
    """An operator with its inputs. `options` has the field names of the schema."""

    name: str
    op: str
    options: dict[str, Any]
    operands: list[Operand]

    def get_integers(self, index: int) -> Any:
        """Return operand `index` as a nested list, or None if it is not a constant."""
        value = self.operands[index].value
        return None if value is None else np.atleast_1d(value).tolist()


def read_effect(call: Call) -> Effect:
    """Return the effect of `call` on its first input."""
    op, x = call.op, call.operands[0].tensor
    node = Node(call.name, op, x.shape, x.dtype, "tflite", channels_last=True)
    if op in _REDUCTIONS:
        return _read_reduction(node, call)
    if op in SYSTEMS["tflite"]:
        names = ("scale", "zero_point")
        quantization = dict(zip(names, x.quantization or (), strict=False))
        return node._replace(layer_op=op, layer_params=call.options | quantization)
    if has_pooling_name(op):
        return node.mark_unsupported(op)
    if op in _CLAMPS:
        return _CLAMPS[op]
    if op in ("QUANTIZE", "DEQUANTIZE", "CAST"):
        return Transpose()
    if op == "CONCATENATION":
        return Merge()
    if x.shape is None or any(operand.value is None for operand in call.operands[1:]):
        return None
    if op == "TRANSPOSE":
        return Transpose(tuple(axis % len(x.shape) for axis in call.get_integers(1)))
    if op in ("PAD", "PADV2", "MIRROR_PAD"):
        return _read_pad(call)
    if op in ("SLICE", "STRIDED_SLICE") and (slices := _read_slices(call)):
        is_plain = all(isinstance(item, slice) for item in slices)
        return Slice.from_axes(dict(enumerate(slices)), x.shape) if is_plain else None
    if op == "GATHER":
        indices = call.operands[1].value
        return Gather.from_constant(indices, call.options.get("axis", 0), len(x.shape))
    if op in ("MUL", "DIV"):
        return Scale.from_constant(call.operands[1].value, len(x.shape), divides=op == "DIV")
    return None


def infer_shape(call: Call, effect: Effect) -> SymbolicShape | None:
    """Return the shape of the first output of `call`, or None if it is unknown."""
    op = call.op
    input_shapes = [item.tensor.shape for item in call.operands if item.tensor.shape is not None]
    if len(input_shapes) < len(call.operands):
        return None
    shape = input_shapes[0]
    if op == "CONCATENATION":
        return shapes.concatenate_shapes(input_shapes, call.options.get("axis", 0))
    if op in _ELEMENTWISE_OPS:
        return shapes.broadcast_shapes(input_shapes)
    if isinstance(effect, Node) and effect.unchecked_reason:
        return None
    if effect is not None:
        return shapes.apply_effect(effect, shape)
    if op in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        weights = input_shapes[1]
        sizes = (_convolve_size(call, axis, shape[axis], int(weights[axis])) for axis in (1, 2))
        return (shape[0], *sizes, weights[0 if op == "CONV_2D" else 3])
    if op == "EXPAND_DIMS" and (axes := call.get_integers(1)):
        axis = axes[0] % (len(shape) + 1)
        return (*shape[:axis], 1, *shape[axis:])
    if op == "SQUEEZE" and call.options.get("squeeze_dims") is not None:
        axes = call.options["squeeze_dims"] % len(shape)
        return tuple(size for axis, size in enumerate(shape) if axis not in axes)
    if op == "TILE" and (factors := call.get_integers(1)):
        return tuple(
            map(shapes.multiply_sizes, zip(shape, _mark_unknown_sizes(factors), strict=True))
        )
    if op == "FULLY_CONNECTED" and len(shape) == 2:
        return shape[0], input_shapes[1][0]
    if op == "TRANSPOSE_CONV" and (sizes := call.get_integers(0)):
        return _mark_unknown_sizes(sizes)
    if op == "RESHAPE" and len(input_shapes) > 1 and (sizes := call.get_integers(1)):
        return shapes.reshape(shape, _mark_unknown_sizes(sizes))
    if op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR") and (sizes := call.get_integers(1)):
        return (shape[0], *_mark_unknown_sizes(sizes), shape[3])
    return None


def fold_constant(call: Call) -> Array | None:
    """Return the output of an operator that computes sizes, in which NaN is an unknown size."""
    if call.op == "SHAPE" and (shape := call.operands[0].tensor.shape) is not None:
        return np.array([size if isinstance(size, int) else math.nan for size in shape])
    values = [operand.value for operand in call.operands if operand.value is not None]
    if len(values) < len(call.operands):
        return None
    if call.op == "DEQUANTIZE":
        return values[0]
    if any(value.ndim > 1 or value.size > 8 for value in values):
        return None
    if call.op == "STRIDED_SLICE" and (slices := _read_slices(call)):
        return np.asarray(values[0][tuple(slices)])
    if call.op == "RESHAPE" and values[-1].size == 1:
        return values[0].ravel()
    if call.op in _SIZE_FUNCTIONS:
        return np.asarray(_SIZE_FUNCTIONS[call.op](*values))
    return np.hstack(values) if call.op in ("PACK", "CONCATENATION") else None


def _mark_unknown_sizes(sizes: list[float]) -> tuple[Dimension, ...]:
    return tuple("?" if math.isnan(size) else int(size) for size in sizes)


def _convolve_size(call: Call, axis: int, size: Dimension, window: int) -> Dimension:
    suffix, options = "hw"[axis - 1], call.options
    span = compute_span(window, options[f"dilation_{suffix}_factor"])
    stride, is_valid = options[f"stride_{suffix}"], tflite.PADDINGS[options["padding"]] == "VALID"
    return shapes.map_size(size, shapes.count_convolution_outputs, span, stride, is_valid)


def _read_reduction(node: Node, call: Call) -> Node | None:
    keep_dims, axes = bool(call.options.get("keep_dims")), call.get_integers(1)
    node = node._replace(keeps_spatial_axes=keep_dims, dequantizes=node.dtype in INTEGER_RANGES)
    if node.op == "REDUCE_MAX":  # The converter writes it for this Keras layer.
        equivalent = f"GlobalMaxPooling{len(node.spatial_axes)}D", {"keepdims": keep_dims}
        return read_reduction(node._replace(layer_system="keras"), axes, equivalent)
    params = {"axis": axes, "keep_dims": keep_dims}
    return read_reduction(node, axes, ("MEAN", params) if node.op == "MEAN" else None)


def _read_pad(call: Call) -> Pad:
    widths = tuple((int(begin), int(end)) for begin, end in call.get_integers(1))
    if call.op == "MIRROR_PAD":
        return Pad(widths, mode=("reflect", "symmetric")[call.options.get("mode", 0)])
    if len(call.operands) < 3:
        return Pad(widths)
    tensor, constant = call.operands[2]
    value = float(np.ravel(constant or 0)[0])
    if tensor.quantization:  # No quantized element is below the minimum of its dtype.
        scale, zero_point, dtype = tensor.quantization
        if round(value / scale) + zero_point == INTEGER_RANGES[dtype][0] and value:
            value = -math.inf
    return Pad(widths, value)


def _read_slices(call: Call) -> list[Any] | None:
    """Return the index of a SLICE or a STRIDED_SLICE: a slice or an integer for each axis."""
    columns = [
        _mark_unknown_sizes(call.get_integers(index)) for index in range(1, len(call.operands))
    ]
    options, rows = call.options, list[Any](zip(*columns, strict=True))
    has_special_axes = any(
        options.get(name) for name in ("ellipsis_mask", "new_axis_mask", "offset")
    )
    if has_special_axes or any("?" in row for row in rows):
        return None
    if call.op == "SLICE":
        return [slice(begin, None if size == -1 else begin + size) for begin, size in rows]
    items = []
    for axis, (begin, end, stride) in enumerate(rows):
        skips_begin, skips_end, shrinks = (
            options.get(f"{name}_mask", 0) >> axis & 1 for name in ("begin", "end", "shrink_axis")
        )
        item = slice(None if skips_begin else begin, None if skips_end else end, stride)
        items.append(begin if shrinks else item)
    return items
