"""ONNX's pooling operators at opset 22, with their attributes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ..core import validation
from ..core.descriptor import Descriptor, Layout
from ..core.dtypes import FLOAT_DTYPES, get_lowest_finite
from ..core.errors import make_invalid_argument_error
from ..core.geometry import Axis, compute_same_padding, compute_unpooled_shape
from .common import Fields, InputSpec, Unpooling, make_axis, make_window_fields
from .spec import Converter, OpKind, OpSpec

SAME_PADS = ("SAME_UPPER", "SAME_LOWER")
AUTO_PADS = ("NOTSET", "VALID", *SAME_PADS)


class WindowAttributes(NamedTuple):
    """The validated attributes that position the windows of a node."""

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    auto_pad: str
    ceil_mode: bool

    def make_axes(self, sizes: tuple[int, ...]) -> list[Axis]:
        """Return one axis per input size, with the explicit `pads` and no output size yet."""
        begins, ends = self.pads[: len(sizes)], self.pads[len(sizes) :]
        axis_params = zip(
            self.kernel_shape, self.strides, self.dilations, begins, ends, strict=True
        )
        return [Axis(size, 0, *params) for size, params in zip(sizes, axis_params, strict=True)]


# Computes the padding and the output sizes: the step in which an implementation can differ.
ShapeRule = Callable[[tuple[int, ...], WindowAttributes], list[Axis]]


def convert_max_pool(
    shape_rule: ShapeRule,
    x: InputSpec,
    *,
    kernel_shape: object,
    strides: object = 1,
    dilations: object = 1,
    pads: object = 0,
    auto_pad: object = "NOTSET",
    ceil_mode: object = 0,
    storage_order: object = 0,
) -> Descriptor:
    """Return the descriptor of a MaxPool node for the input `x`, sized by `shape_rule`."""
    x.check_dtype((*FLOAT_DTYPES, "int8", "uint8"))
    is_column_major = validation.parse_bool("storage_order", storage_order)
    attributes = kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    return Descriptor(
        reduction="max",
        nan="ignore",
        empty=get_lowest_finite(x.dtype),
        index_space="tensor_column_major" if is_column_major else "tensor",
        **_make_window_fields(shape_rule, x, *attributes),
    )


def convert_average_pool(
    shape_rule: ShapeRule,
    x: InputSpec,
    *,
    kernel_shape: object,
    strides: object = 1,
    dilations: object = 1,
    pads: object = 0,
    auto_pad: object = "NOTSET",
    ceil_mode: object = 0,
    count_include_pad: object = 0,
) -> Descriptor:
    """Return the descriptor of an AveragePool node for the input `x`, sized by `shape_rule`."""
    x.check_dtype(FLOAT_DTYPES)
    attributes = kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    return Descriptor(
        reduction="average",
        count_padding=validation.parse_bool("count_include_pad", count_include_pad),
        empty=0,
        **_make_window_fields(shape_rule, x, *attributes),
    )


def convert_lp_pool(
    shape_rule: ShapeRule,
    x: InputSpec,
    *,
    kernel_shape: object,
    strides: object = 1,
    dilations: object = 1,
    pads: object = 0,
    auto_pad: object = "NOTSET",
    ceil_mode: object = 0,
    p: object = 2,
) -> Descriptor:
    """Return the descriptor of an LpPool node for the input `x`, sized by `shape_rule`."""
    x.check_dtype(FLOAT_DTYPES)
    attributes = kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    window_fields = _make_window_fields(shape_rule, x, *attributes)
    return Descriptor(reduction="lp", p=validation.parse_int("p", p, 1), **window_fields)


def convert_global_max_pool(x: InputSpec) -> Descriptor:
    """Return the descriptor of a GlobalMaxPool node for the input `x`."""
    x.check_dtype(FLOAT_DTYPES)
    return Descriptor(reduction="max", nan="ignore", index_space="tensor")


def convert_global_average_pool(x: InputSpec) -> Descriptor:
    """Return the descriptor of a GlobalAveragePool node for the input `x`."""
    x.check_dtype(FLOAT_DTYPES)
    return Descriptor(reduction="average")


def convert_global_lp_pool(x: InputSpec, *, p: object = 2) -> Descriptor:
    """Return the descriptor of a GlobalLpPool node for the input `x`."""
    x.check_dtype(FLOAT_DTYPES)
    return Descriptor(reduction="lp", p=validation.parse_int("p", p, 1))


def convert_max_unpool(
    x: InputSpec,
    *,
    kernel_shape: object,
    strides: object = 1,
    pads: object = 0,
    output_shape: object = None,
) -> Unpooling:
    """Return the pooling that a MaxUnpool node inverts. `output_shape` is its third input."""
    x.check_dtype(FLOAT_DTYPES)
    pooled_sizes = x.get_spatial_sizes(Layout.CHANNELS_FIRST)
    attributes = _parse_attributes(len(pooled_sizes), kernel_shape, strides, 1, pads, "NOTSET", 0)
    axes = [
        axis._replace(output_size=axis.input_size) for axis in attributes.make_axes(pooled_sizes)
    ]
    pooling = Descriptor(
        reduction="max", index_space="tensor", **make_window_fields(axes, "kernel_shape")
    )
    shape = compute_unpooled_shape(pooling, x.shape)
    if output_shape is not None:
        shape = validation.parse_ints("output_shape", output_shape, len(x.shape), 0)
    if shape[:2] != x.shape[:2]:
        reason = f"must start with the input's batch and channel sizes, {x.shape[:2]}"
        raise make_invalid_argument_error("output_shape", output_shape, reason)
    return Unpooling(pooling, shape)


def _make_window_fields(
    shape_rule: ShapeRule,
    x: InputSpec,
    kernel_shape: object,
    strides: object,
    dilations: object,
    pads: object,
    auto_pad: object,
    ceil_mode: object,
) -> Fields:
    sizes = x.get_spatial_sizes(Layout.CHANNELS_FIRST)
    params = kernel_shape, strides, dilations, pads, auto_pad, ceil_mode
    axes = shape_rule(sizes, _parse_attributes(len(sizes), *params))
    return make_window_fields(axes, "kernel_shape", min_output_size=0)


def _parse_attributes(
    rank: int,
    kernel_shape: object,
    strides: object,
    dilations: object,
    pads: object,
    auto_pad: object,
    ceil_mode: object,
) -> WindowAttributes:
    return WindowAttributes(
        kernel_shape=validation.parse_ints("kernel_shape", kernel_shape, rank, 1),
        strides=validation.parse_ints("strides", strides, rank, 1),
        dilations=validation.parse_ints("dilations", dilations, rank, 1),
        pads=validation.parse_ints("pads", pads, 2 * rank, 0),
        auto_pad=validation.parse_choice("auto_pad", auto_pad, AUTO_PADS),
        ceil_mode=validation.parse_bool("ceil_mode", ceil_mode),
    )


def _compute_axes(sizes: tuple[int, ...], attributes: WindowAttributes) -> list[Axis]:
    """The `ShapeRule` of the specification."""
    auto_pad = attributes.auto_pad
    if auto_pad != "NOTSET" and any(attributes.pads):
        raise make_invalid_argument_error(
            "pads", attributes.pads, f"cannot be combined with auto_pad={auto_pad}"
        )
    ceil = attributes.ceil_mode and auto_pad == "NOTSET"
    axes = []
    for axis in attributes.make_axes(sizes):
        size, stride, pads = axis.input_size, axis.stride, (axis.pad_begin, axis.pad_end)
        if auto_pad in SAME_PADS:
            pads = compute_same_padding(size, axis.span, stride, lower=auto_pad == "SAME_LOWER")
        params = size, axis.window, stride, *pads, axis.dilation
        axes.append(make_axis(*params, ceil=ceil, drop_out_of_bounds=ceil))
    return axes


def make_op_specs(shape_rule: ShapeRule) -> dict[str, OpSpec]:
    """Return the specs of the ONNX ops by name, with output sizes computed by `shape_rule`."""
    converters: dict[str, Converter] = {
        "MaxPool": functools.partial(convert_max_pool, shape_rule),
        "AveragePool": functools.partial(convert_average_pool, shape_rule),
        "LpPool": functools.partial(convert_lp_pool, shape_rule),
        "GlobalMaxPool": convert_global_max_pool,
        "GlobalAveragePool": convert_global_average_pool,
        "GlobalLpPool": convert_global_lp_pool,
    }
    make_spec = functools.partial(OpSpec, layout=Layout.CHANNELS_FIRST, ranks=(1, 2, 3))
    specs = {op: make_spec(converter) for op, converter in converters.items()}
    return specs | {"MaxUnpool": make_spec(convert_max_unpool, kind=OpKind.UNPOOL)}


OPS = make_op_specs(_compute_axes)
