"""TensorFlow's `tf.nn` pooling, as its own CPU kernels compute it, without oneDNN."""

import dataclasses
import functools
from collections.abc import Sequence

from ..core import validation
from ..core.descriptor import Descriptor, Layout
from ..core.dtypes import FLOAT_DTYPES, get_lowest_finite
from ..core.errors import make_invalid_argument_error
from ..core.geometry import Axis, compute_same_padding, split_shape
from .common import (
    Fields,
    InputSpec,
    compute_unclamped_same_padding,
    make_axis,
    make_window_fields,
    parse_padding_pairs,
)
from .spec import Converter, OpSpec

# By the number of spatial axes, with the default first.
DATA_FORMATS = {1: ("NWC", "NCW"), 2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}
_3D_DTYPES = ("bfloat16", "float32")


def convert_nn_pool(
    reduction: str,
    rank: int | None,
    x: InputSpec,
    *,
    ksize: object,
    strides: object,
    padding: object,
    data_format: object = None,
) -> Descriptor:
    """Return the descriptor of `max_pool` or `avg_pool`. If `rank` is None, `x` determines it."""
    layout = _parse_layout(data_format, rank or _get_rank(x))
    kernel_sizes = _parse_sizes("ksize", ksize, layout)
    pads: str | list[tuple[int, ...]]
    if isinstance(padding, tuple) and reduction == "max" and len(kernel_sizes) < 3:
        pads = _parse_explicit_padding(padding, layout, kernel_sizes)
    else:
        pads = parse_named_padding(padding)
    axes = make_axes(x, layout, kernel_sizes, _parse_sizes("strides", strides, layout), pads)
    return make_descriptor(reduction, x, layout, axes, "ksize")


def convert_pool(
    x: InputSpec,
    *,
    window_shape: object,
    pooling_type: object,
    strides: object = None,
    padding: object = "VALID",
    data_format: object = None,
    dilations: object = None,
) -> Descriptor:
    """Return the descriptor of `pool` for the input `x`."""
    rank = _get_rank(x)
    layout = _parse_layout(data_format, rank)
    reduction = validation.lookup_choice(
        "pooling_type", pooling_type, {"MAX": "max", "AVG": "average"}
    )
    kernel_sizes = validation.parse_ints("window_shape", window_shape, rank, 1)
    steps = validation.parse_ints("strides", 1 if strides is None else strides, rank, 1)
    rates = validation.parse_ints("dilations", 1 if dilations is None else dilations, rank, 1)
    named_padding = parse_named_padding(padding)
    if max(rates) > 1 and (max(steps) > 1 or named_padding == "SAME"):
        reason = "must be 1 with SAME padding or with strides above 1"
        raise make_invalid_argument_error("dilations", dilations, reason)
    if any(step > window for step, window in zip(steps, kernel_sizes, strict=True)):
        reason = f"must not exceed window_shape={kernel_sizes}"
        raise make_invalid_argument_error("strides", strides, reason)
    axes = make_axes(x, layout, kernel_sizes, steps, named_padding, rates)
    return make_descriptor(reduction, x, layout, axes, "window_shape")


def convert_max_pool_with_argmax(
    x: InputSpec,
    *,
    ksize: object,
    strides: object,
    padding: object,
    data_format: object = "NHWC",
    output_dtype: object = "int64",
    include_batch_in_index: object = False,
) -> Descriptor:
    """Return the descriptor of `max_pool_with_argmax` for the input `x`."""
    layout = validation.parse_choice("data_format", data_format, ("NHWC",))
    validation.parse_choice("output_dtype", output_dtype, ("int32", "int64"))
    includes_batch = validation.parse_bool("include_batch_in_index", include_batch_in_index)
    window_params = _parse_sizes("ksize", ksize, layout), _parse_sizes("strides", strides, layout)
    axes = make_axes(x, layout, *window_params, parse_named_padding(padding))
    descriptor = make_descriptor("max", x, layout, axes, "ksize")
    index_space = "tensor" if includes_batch else "sample"
    return dataclasses.replace(descriptor, initial=None, index_space=index_space)


def parse_named_padding(padding: object) -> str:
    """Return `padding` as SAME or VALID. Raise InvalidArgumentError for any other value."""
    return validation.parse_choice("padding", padding, ("SAME", "VALID"))


def make_axes(
    x: InputSpec,
    layout: str,
    kernel_sizes: Sequence[int],
    strides: Sequence[int],
    padding: str | Sequence[Sequence[int]],
    dilations: Sequence[int] = (),
) -> list[Axis]:
    """Return the axes of `x`. `padding` is SAME, VALID, or one (begin, end) pair per axis."""
    axes = []
    sizes = x.get_spatial_sizes(layout)
    for index, size in enumerate(sizes):
        window, stride = kernel_sizes[index], strides[index]
        dilation = dilations[index] if dilations else 1
        if not isinstance(padding, str):
            pad_begin, pad_end = padding[index]
        elif padding == "VALID":
            pad_begin = pad_end = 0
        elif len(sizes) == 3:
            pad_begin, pad_end = compute_unclamped_same_padding(size, window, stride)
        else:
            pad_begin, pad_end = compute_same_padding(size, window, stride)
        axis = make_axis(size, window, stride, pad_begin, pad_end, dilation, ceil=False)
        # (size - span + stride) / stride truncates toward zero, so a size above -1 becomes 0.
        if axis.output_size < 0 and size + pad_begin + pad_end - axis.span + 2 * stride > 0:
            axis = axis._replace(output_size=0)
        axes.append(axis)
    return axes


def make_descriptor(
    reduction: str, x: InputSpec, layout: str, axes: Sequence[Axis], field: str
) -> Descriptor:
    """Return the descriptor of the max or average kernel. An error names the window as `field`."""
    fields = make_kernel_fields(reduction, x, len(axes))
    return Descriptor(layout=layout, **fields, **make_window_fields(axes, field, min_output_size=0))


def make_kernel_fields(reduction: str, x: InputSpec, rank: int) -> Fields:
    """Return the reduction's fields for `rank` spatial axes. Raise if no kernel has the dtype."""
    if rank == 3:
        x.check_dtype(_3D_DTYPES)
    fields: Fields = {"reduction": reduction}
    if reduction == "average":
        x.check_dtype(FLOAT_DTYPES)
        return fields | {"accumulator": "float16" if x.dtype == "float16" else "accurate"}
    if rank == 3:
        return fields | {"nan": "ignore", "gradient": "all_ties"}
    initial = get_lowest_finite(x.dtype)
    return fields if x.is_integer else fields | {"nan": "ignore", "initial": initial}


def _get_rank(x: InputSpec) -> int:
    return len(x.get_spatial_sizes(Layout.CHANNELS_LAST))


def _parse_layout(data_format: object, rank: int) -> str:
    if data_format is None:
        return DATA_FORMATS[rank][0]
    return validation.parse_choice("data_format", data_format, DATA_FORMATS[rank])


def _parse_sizes(field: str, value: object, layout: str) -> tuple[int, ...]:
    """Parse 1 size, one per spatial axis, or one per axis of `layout`. None means 1."""
    rank = len(layout) - 2
    sizes = validation.parse_ints(field, 1 if value is None else value, minimum=1)
    if len(sizes) in (1, rank):
        return sizes * (rank // len(sizes))
    if len(sizes) != rank + 2:
        raise make_invalid_argument_error(
            field, value, f"must have 1, {rank} or {rank + 2} entries"
        )
    batch_shape, channels, spatial_sizes, _ = split_shape(sizes, layout)
    if (*batch_shape, channels) != (1, 1):
        reason = f"must be 1 on the batch and channel axes of {layout}"
        raise make_invalid_argument_error(field, value, reason)
    return spatial_sizes


def _parse_explicit_padding(
    padding: tuple[object, ...], layout: str, kernel_sizes: Sequence[int]
) -> list[tuple[int, ...]]:
    pairs = parse_padding_pairs(padding, layout, minimum=0)
    if any(max(pair) >= window for pair, window in zip(pairs, kernel_sizes, strict=True)):
        reason = f"must be smaller than ksize={tuple(kernel_sizes)}"
        raise make_invalid_argument_error("padding", padding, reason)
    return pairs


def _make_spec(converter: Converter, rank: int | None) -> OpSpec:
    return OpSpec(
        converter,
        Layout(DATA_FORMATS[rank][0]) if rank else Layout.CHANNELS_LAST,
        layout_param="data_format",
        ranks=(rank,) if rank else (1, 2, 3),
        ignored_params=("name",),
    )


OPS = {
    name + (f"{rank}d" if rank else ""): _make_spec(
        functools.partial(convert_nn_pool, reduction, rank), rank
    )
    for name, reduction in {"max_pool": "max", "avg_pool": "average"}.items()
    for rank in (None, 1, 2, 3)
} | {
    "pool": _make_spec(convert_pool, None),
    "max_pool_with_argmax": OpSpec(
        convert_max_pool_with_argmax, Layout.NHWC, ignored_params=("name",)
    ),
}
