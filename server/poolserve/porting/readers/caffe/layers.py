"""The effects and the output shapes of Caffe's layers.

A type is in lower case without underscores, so `InnerProduct` and the old `INNER_PRODUCT` match.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from poolserve_client.core.geometry import compute_span, count_windows

from .. import shapes
from ..common import Node, SymbolicShape, has_pooling_name
from ..dataflow import Clamp, Effect, Merge, Tensor, Transpose
from ..steps import Scale, Slice
from .prototxt import Message

# The types whose outputs have the shape of the first input.
_ELEMENTWISE_TYPES = {
    "absval", "batchnorm", "bias", "bn", "bnll", "clip", "dropout", "eltwise", "elu", "exp", "log",
    "lrn", "mvn", "normalize", "power", "prelu", "relu", "relu6", "scale", "shufflechannel",
    "sigmoid", "softmax", "split", "swish", "tanh", "threshold",
}  # fmt: skip


def get_type(layer: Message) -> str:
    """Return the normalized type of `layer`."""
    return str(layer.get_value("type", "")).replace("_", "").lower()


def read_effect(layer: Message, inputs: Sequence[Tensor]) -> Effect:
    """Return the effect of `layer` on the first of `inputs`."""
    layer_type, shape = get_type(layer), inputs[0].shape
    if has_pooling_name(layer_type) or layer_type == "spp":
        return _read_pooling(layer, inputs[0])
    if layer_type == "relu" and not layer.get_message("relu_param").get_value("negative_slope"):
        return Clamp(0)
    if layer_type == "clip":
        return Clamp(*map(layer.get_message("clip_param").get_value, ("min", "max")))
    if layer_type in ("dropout", "split"):
        return Transpose()
    if layer_type == "concat":
        return Merge()
    if shape is None:
        return None
    if layer_type == "permute":
        order = layer.get_message("permute_param").get("order", [])
        return Transpose((*order, *(axis for axis in range(len(shape)) if axis not in order)))
    if layer_type == "power":
        params = layer.get_message("power_param")
        is_linear = params.get_value("power", 1) == 1 and params.get_value("shift", 0) == 0
        return Scale.from_constant(params.get_value("scale", 1), len(shape)) if is_linear else None
    if layer_type == "scale":
        return _read_scale(layer, len(shape))
    if layer_type == "crop":
        return _read_crop(layer.get_message("crop_param"), shape, inputs[1].shape)
    return None


def read_slices(layer: Message, shape: SymbolicShape) -> list[Slice] | None:
    """Return the part of the input that each top of a Slice layer takes, or None if unknown."""
    params, top_count = layer.get_message("slice_param"), len(layer["top"])
    axis = params.get_value("slice_dim", params.get_value("axis", 1))
    points = params.get("slice_point")
    if points is None:
        if not isinstance(size := shape[axis], int):
            return None
        points = [size // top_count * index for index in range(1, top_count)]
    bounds = itertools.pairwise([None, *points, None])
    return [Slice.from_axes({axis: slice(*pair)}, shape) for pair in bounds]


def infer_shape(layer: Message, effect: Effect, inputs: Sequence[Tensor]) -> SymbolicShape | None:
    """Return the shape of the outputs of `layer`, or None if it is unknown."""
    layer_type = get_type(layer)
    input_shapes = [tensor.shape for tensor in inputs if tensor.shape is not None]
    if len(input_shapes) < len(inputs):
        return None
    if layer_type == "concat":
        params = layer.get_message("concat_param")
        axis = params.get_value("concat_dim", params.get_value("axis", 1))
        return shapes.concatenate_shapes(input_shapes, axis)
    if layer_type in _SHAPE_RULES:
        params_name, rule = _SHAPE_RULES[layer_type]
        return rule(layer.get_message(params_name), input_shapes[0])
    is_in_place = layer.get("top") == layer.get("bottom")
    if effect is not None or is_in_place or layer_type in _ELEMENTWISE_TYPES:
        return shapes.apply_effect(effect, input_shapes[0])
    return None


def _read_pooling(layer: Message, x: Tensor) -> Node:
    op = str(layer.get_value("type"))
    name = str(layer.get_value("name", layer.get_value("top", op)))
    node = Node(name, op, x.shape, x.dtype, "caffe")
    if get_type(layer) != "pooling":
        return node.mark_unsupported(op)
    params = layer.get_message("pooling_param")
    return node._replace(
        op="Pooling",
        layer_op="Pooling",
        layer_params={
            name: values[0] if len(values) == 1 else values for name, values in params.items()
        },
        has_indices_output=len(layer.get("top", ())) > 1,
    )


def _read_scale(layer: Message, rank: int) -> Scale | None:
    """Return the step of a Scale layer whose factors are in the definition, and not learned."""
    if len(layer.get("blobs", ())) != 1:
        return None
    blob, axis = layer.get_message("blobs"), layer.get_message("scale_param").get_value("axis", 1)
    sizes = blob.get_message("shape").get("dim", [])
    trailing_sizes = [1] * (rank - axis % rank - len(sizes))
    factors = np.reshape(blob.get("data") or blob["double_data"], sizes + trailing_sizes)
    return Scale.from_constant(factors, rank)


def _read_crop(params: Message, shape: SymbolicShape, sizes: SymbolicShape | None) -> Slice | None:
    if sizes is None:
        return None
    axes = range(len(shape))[params.get_value("axis", 2) :]
    slices = {}
    for axis, offset in zip(axes, itertools.cycle(params.get("offset") or [0])):
        if not isinstance(size := sizes[axis], int):
            return None
        slices[axis] = slice(offset, offset + size)
    return Slice.from_axes(slices, shape)


def _get_axis_values(params: Message, name: str, prefix: str, default: int, rank: int) -> list[int]:
    """Return one value per spatial axis, from field `name` or from `prefix`_h and `prefix`_w."""
    if f"{prefix}_h" in params or f"{prefix}_w" in params:
        return [params.get_value(f"{prefix}_{suffix}", default) for suffix in "hw"]
    values = params.get(name) or [default]
    return values * rank if len(values) == 1 else values


def _convolve_shape(
    params: Message, shape: SymbolicShape, compute_size: Callable[[int, int, int, int], int]
) -> SymbolicShape:
    first_axis = params.get_value("axis", 1) % len(shape) + 1
    rank = len(shape) - first_axis
    windows = _get_axis_values(params, "kernel_size", "kernel", 1, rank)
    spans = map(compute_span, windows, _get_axis_values(params, "dilation", "dilation", 1, rank))
    strides = _get_axis_values(params, "stride", "stride", 1, rank)
    pads = _get_axis_values(params, "pad", "pad", 0, rank)
    sizes = (
        shapes.map_size(size, compute_size, *values)
        for size, *values in zip(shape[first_axis:], spans, strides, pads, strict=True)
    )
    return (*shape[: first_axis - 1], params.get_value("num_output", "?"), *sizes)


def _infer_convolution(params: Message, shape: SymbolicShape) -> SymbolicShape:
    return _convolve_shape(
        params,
        shape,
        lambda size, span, stride, pad: count_windows(size + 2 * pad, span, stride, ceil=False),
    )


def _infer_deconvolution(params: Message, shape: SymbolicShape) -> SymbolicShape:
    return _convolve_shape(
        params, shape, lambda size, span, stride, pad: (size - 1) * stride + span - 2 * pad
    )


def _infer_inner_product(params: Message, shape: SymbolicShape) -> SymbolicShape:
    return (*shape[: params.get_value("axis", 1)], params.get_value("num_output", "?"))


def _infer_flatten(params: Message, shape: SymbolicShape) -> SymbolicShape:
    start, stop = params.get_value("axis", 1), params.get_value("end_axis", -1) % len(shape) + 1
    return (*shape[:start], shapes.multiply_sizes(shape[start:stop]), *shape[stop:])


def _infer_reshape(params: Message, shape: SymbolicShape) -> SymbolicShape:
    start, axis_count = params.get_value("axis", 0), params.get_value("num_axes", -1)
    start %= len(shape) + 1
    stop = len(shape) if axis_count == -1 else start + axis_count
    dims = params.get_message("shape").get("dim", [])
    sizes = [size or shape[start + index] for index, size in enumerate(dims)]  # 0 copies a size.
    return (*shape[:start], *shapes.reshape(shape[start:stop], sizes), *shape[stop:])


def _infer_tile(params: Message, shape: SymbolicShape) -> SymbolicShape:
    axis = params.get_value("axis", 1)
    size = shapes.multiply_sizes([shape[axis], params.get_value("tiles", 1)])
    return shapes.replace_size(shape, axis, size)


def _infer_upsample(params: Message, shape: SymbolicShape) -> SymbolicShape | None:
    """Forks differ in every field of Upsample except `scale`."""
    if params.keys() != {"scale"}:
        return None
    return (*shape[:2], *(shapes.multiply_sizes([size, *params["scale"]]) for size in shape[2:]))


_SHAPE_RULES: dict[str, tuple[str, Callable[[Message, SymbolicShape], SymbolicShape | None]]] = {
    "convolution": ("convolution_param", _infer_convolution),
    "convolutiondepthwise": ("convolution_param", _infer_convolution),
    "depthwiseconvolution": ("convolution_param", _infer_convolution),
    "deconvolution": ("convolution_param", _infer_deconvolution),
    "innerproduct": ("inner_product_param", _infer_inner_product),
    "flatten": ("flatten_param", _infer_flatten),
    "reshape": ("reshape_param", _infer_reshape),
    "tile": ("tile_param", _infer_tile),
    "upsample": ("upsample_param", _infer_upsample),
}
