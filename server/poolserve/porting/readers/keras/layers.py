"""The effects and the output shapes of Keras layers and ops."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

from poolserve_client.core import validation
from poolserve_client.core.geometry import compute_span
from poolserve_client.dialects import SYSTEMS

from .. import shapes
from ..common import Dimension, Node, SymbolicShape, has_pooling_name, read_reduction
from ..dataflow import Clamp, Effect, Merge, Tensor, Transpose
from ..steps import Gather, Pad, Scale, Slice
from .config import Call, Json

# The layers and ops whose output has the broadcast shape of their inputs.
_ELEMENTWISE_OPS = {
    "Activation", "ActivityRegularization", "Add", "Average", "BatchNormalization", "Cast",
    "Divide", "ELU", "GaussianDropout", "GaussianNoise", "GroupNormalization", "LayerNormalization",
    "LeakyReLU", "Masking", "Maximum", "Minimum", "Multiply", "Normalization", "PReLU",
    "RandomBrightness", "RandomContrast", "RandomFlip", "RandomRotation", "RandomTranslation",
    "RandomZoom", "ReLU", "Rescaling", "Softmax", "Subtract", "ThresholdedReLU", "TrueDivide",
    "UnitNormalization",
}  # fmt: skip
_ACTIVATIONS = {"relu": Clamp(0), "relu6": Clamp(0, 6), "Relu": Clamp(0), "Relu6": Clamp(0, 6)}
# The functions of Keras 2's TFOpLambda layer, as the equivalent ops of Keras 3.
_TENSORFLOW_FUNCTIONS = {
    "add": "Add",
    "getitem": "GetItem",
    "multiply": "Multiply",
    "pad": "Pad",
    "reduce_max": "Max",
    "reduce_mean": "Mean",
    "relu": "Relu",
    "relu6": "Relu6",
    "truediv": "TrueDivide",
}
# The global pooling that each reduction equals when it covers exactly the spatial axes.
_REDUCTION_PREFIXES = {
    "Mean": "GlobalAveragePooling",
    "Max": "GlobalMaxPooling",
    "Amax": "GlobalMaxPooling",
}
_WINDOW_OP_PREFIXES = {"MaxPool": "MaxPooling", "AveragePool": "AveragePooling"}


def get_op(call: Call) -> str:
    """Return the class name of a layer or an op, or the function that a TFOpLambda calls."""
    if call.class_name not in ("TFOpLambda", "SlicingOpLambda"):
        return call.class_name
    function = str(call.config["function"]).rpartition(".")[2]
    return _TENSORFLOW_FUNCTIONS.get(function, function)


def has_non_negative_activation(config: Json) -> bool:
    """Return whether a layer such as Conv2D ends with a ReLU."""
    return str(config.get("activation")) in _ACTIVATIONS


def read_effect(call: Call, inputs: Sequence[Tensor]) -> Effect:
    """Return the effect of `call` on the first of `inputs`."""
    op, config, x = get_op(call), call.config | call.keywords, inputs[0]
    channels_last = _is_channels_last(config)
    node = Node(call.name, op, x.shape, x.dtype, "keras", channels_last=channels_last)
    if op == "TimeDistributed" and has_pooling_name(inner_op := config["layer"]["class_name"]):
        return node.mark_unsupported(f"{op}({inner_op})")
    if "function" in config and op in SYSTEMS["tensorflow"]:
        return _read_tensorflow_pooling(node, call.keywords)
    if has_pooling_name(op):
        return _read_pooling(node, config)
    if op in _REDUCTION_PREFIXES:
        return _read_reduction(node, config)
    if op == "ReLU" and not (config.get("negative_slope") or config.get("threshold")):
        return Clamp(0, config.get("max_value") or math.inf)
    if op == "Activation" or op in _ACTIVATIONS:
        return _ACTIVATIONS.get(str(config.get("activation", op)))
    if op == "Identity" or re.fullmatch(r"(Alpha|Spatial)?Dropout(\dD)?", op):
        return Transpose()
    if op == "Concatenate":
        return Merge()
    if op in ("Permute", "Transpose"):
        order = (0, *config["dims"]) if op == "Permute" else config.get("axes")
        return Transpose(tuple(order)) if order else None
    if x.shape is None or len(inputs) > 1:
        return None
    return _read_step(op, config, call.arguments, x.shape)


def infer_shape(call: Call, effect: Effect, inputs: Sequence[Tensor]) -> SymbolicShape | None:
    """Return the shape of the first output of `call`, or None if it is unknown."""
    op, config = get_op(call), call.config
    input_shapes = [tensor.shape for tensor in inputs if tensor.shape is not None]
    if len(input_shapes) < len(inputs):
        return None
    shape = input_shapes[0]
    if op == "Concatenate":
        return shapes.concatenate_shapes(input_shapes, config["axis"])
    if isinstance(effect, Node) and effect.unchecked_reason:
        return None
    if effect is not None:
        return shapes.apply_effect(effect, shape)
    if op in _ELEMENTWISE_OPS:
        return shapes.broadcast_shapes(input_shapes)
    if op == "Dense":
        return (*shape[:-1], config["units"])
    if op == "Embedding":
        return (*shape, config["output_dim"])
    if op == "Flatten":
        return shape[0], shapes.multiply_sizes(shape[1:])
    if op == "Reshape" and "target_shape" in config:
        return (shape[0], *shapes.reshape(shape[1:], config["target_shape"]))
    return _infer_spatial_shape(op, config, shape)


def _is_channels_last(config: Json) -> bool:
    return bool(config.get("data_format") != "channels_first")


def _read_pooling(node: Node, config: Json) -> Node:
    op = node.op
    if op in _WINDOW_OP_PREFIXES and node.shape:  # keras.ops.max_pool or average_pool.
        op = f"{_WINDOW_OP_PREFIXES[op]}{len(node.spatial_axes)}D"
    if (spec := SYSTEMS["keras"].get(op)) is None:
        return node.mark_unsupported(op)
    params = {name: config[name] for name in spec.defaults if config.get(name) is not None}
    keeps_spatial_axes = spec.keep_dims_param is None or bool(params.get("keepdims"))
    return node._replace(layer_op=op, layer_params=params, keeps_spatial_axes=keeps_spatial_axes)


def _read_tensorflow_pooling(node: Node, keywords: Json) -> Node:
    return node._replace(
        layer_system="tensorflow",
        layer_op=node.op,
        layer_params=keywords,
        channels_last=SYSTEMS["tensorflow"][node.op].is_channels_last(keywords.items()),
    )


def _read_reduction(node: Node, config: Json) -> Node | None:
    axis, keepdims = config.get("axis"), bool(config.get("keepdims"))
    axes = () if axis is None else validation.parse_ints("axis", validation.freeze_value(axis))
    op = f"{_REDUCTION_PREFIXES[node.op]}{len(axes)}D"
    node = node._replace(keeps_spatial_axes=keepdims)
    return read_reduction(node, axes, (op, {"keepdims": keepdims}))


def _read_step(op: str, config: Json, arguments: list[Any], shape: SymbolicShape) -> Effect:
    if re.fullmatch(r"ZeroPadding\dD", op):
        return Pad(_read_widths(config, "padding", len(shape)))
    if re.fullmatch(r"Cropping\dD", op):
        widths = _read_widths(config, "cropping", len(shape))
        return Slice(tuple(slice(begin or None, -end or None) for begin, end in widths))
    if op == "Pad":
        pairs = config["pad_width"] if "pad_width" in config else config["paddings"]
        value = config.get("constant_values", next(iter(arguments), None)) or 0
        if not isinstance(value, int | float) or len(pairs) != len(shape):
            return None
        return Pad(tuple(map(tuple, pairs)), value, str(config.get("mode", "constant")).lower())
    if op == "GetItem":
        key = arguments[0] if arguments else config.get("slice_spec", config.get("key"))
        return _read_index(key, shape)
    if op == "Take" and config.get("axis") is not None:
        return Gather.from_constant(next(iter(arguments), None), config["axis"], len(shape))
    if op == "Rescaling" and not config.get("offset"):
        return Scale.from_constant(config["scale"], len(shape))
    constant = arguments[0] if arguments else config.get("y")
    if op in ("Multiply", "Divide", "TrueDivide") and type(constant) in (int, float, list):
        return Scale.from_constant(constant, len(shape), divides=op != "Multiply")
    return None


def _read_widths(config: Json, name: str, rank: int) -> tuple[tuple[int, int], ...]:
    """Return the (begin, end) pairs in field `name` for every axis of the input."""
    value = validation.freeze_value(config[name])
    values = value if isinstance(value, tuple) and rank > 3 else (value,) * (rank - 2)
    pairs: list[Any] = [validation.parse_ints(name, pair, 2) for pair in values]
    pairs.insert(len(pairs) if _is_channels_last(config) else 0, (0, 0))
    return ((0, 0), *pairs)


def _read_index(key: Any, shape: SymbolicShape) -> Slice | None:
    items = key if isinstance(key, list) else [key]
    if ... in items:
        index = items.index(...)
        items = items[:index] + [slice(None)] * (len(shape) - len(items) + 1) + items[index + 1 :]
    if not all(isinstance(item, slice) for item in items):
        return None
    return Slice.from_axes(dict(enumerate(items)), shape)


def _infer_spatial_shape(op: str, config: Json, shape: SymbolicShape) -> SymbolicShape | None:
    """Return the output shape of a convolution or a resize, and None for any other `op`."""
    channels_last = _is_channels_last(config)
    channels, sizes = (shape[-1], shape[1:-1]) if channels_last else (shape[1], shape[2:])
    output_sizes: list[Dimension]
    if op in ("Resizing", "CenterCrop", "RandomCrop"):
        output_sizes = [config["height"], config["width"]]
    elif re.fullmatch(r"UpSampling\dD", op):
        factors = _read_axis_values(config, "size", len(sizes))
        output_sizes = [shapes.multiply_sizes(pair) for pair in zip(sizes, factors, strict=True)]
    elif re.fullmatch(r"(Depthwise|Separable)?Conv\dD(Transpose)?", op):
        output_sizes = _convolve_sizes(config, sizes, is_transposed=op.endswith("Transpose"))
        depthwise_channels = shapes.multiply_sizes([channels, config.get("depth_multiplier", 1)])
        channels = depthwise_channels if op.startswith("Depthwise") else config["filters"]
    else:
        return None
    return (
        (shape[0], *output_sizes, channels)
        if channels_last
        else (shape[0], channels, *output_sizes)
    )


def _read_axis_values(config: Json, name: str, rank: int) -> tuple[int, ...]:
    return validation.parse_ints(name, validation.freeze_value(config.get(name, 1)), rank)


def _convolve_sizes(config: Json, sizes: SymbolicShape, *, is_transposed: bool) -> list[Dimension]:
    read_values = functools.partial(_read_axis_values, config, rank=len(sizes))
    spans = list(map(compute_span, read_values("kernel_size"), read_values("dilation_rate")))
    is_valid = config["padding"] == "valid"
    columns: list[Sequence[Any]] = [sizes, spans, read_values("strides"), [is_valid] * len(sizes)]
    if not is_transposed:
        count_outputs: Any = shapes.count_convolution_outputs
    else:
        count_outputs = _count_transposed_outputs
        if config.get("output_padding") is not None:
            columns.append(read_values("output_padding"))
    return [shapes.map_size(size, count_outputs, *row) for size, *row in zip(*columns, strict=True)]


def _count_transposed_outputs(
    size: int, span: int, stride: int, is_valid: bool, output_padding: int | None = None
) -> int:
    if output_padding is None:
        return size * stride + (max(span - stride, 0) if is_valid else 0)
    return (size - 1) * stride + span - (0 if is_valid else span // 2 * 2) + output_padding
