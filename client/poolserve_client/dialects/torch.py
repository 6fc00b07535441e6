"""PyTorch's `torch.nn.functional` pooling. Each op exists for 1, 2 and 3 spatial axes."""

import functools
import math

from ..core import validation
from ..core.descriptor import Descriptor, Layout
from ..core.dtypes import FLOAT_DTYPES
from ..core.errors import make_invalid_argument_error
from .common import Fields, InputSpec, Unpooling, make_axis, make_window_fields, parse_adaptive_size
from .spec import Converter, OpKind, OpSpec

# By the number of spatial axes.
_BATCHED_LAYOUTS = {1: Layout.NCW, 2: Layout.NCHW, 3: Layout.NCDHW}
_UNBATCHED_LAYOUTS = {1: Layout.CW, 2: Layout.CHW, 3: Layout.CDHW}


def convert_max_pool(
    rank: int,
    x: InputSpec,
    *,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    dilation: object = 1,
    ceil_mode: object = False,
    return_indices: object = False,
) -> Descriptor:
    """Return the descriptor of `max_pool` over `rank` spatial axes of the input `x`."""
    validation.parse_bool("return_indices", return_indices)
    window_fields = _make_window_fields(rank, x, kernel_size, stride, padding, dilation, ceil_mode)
    return Descriptor(reduction="max", **window_fields)


def convert_avg_pool(
    rank: int,
    x: InputSpec,
    *,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    ceil_mode: object = False,
    count_include_pad: object = True,
    divisor_override: object = None,
) -> Descriptor:
    """Return the descriptor of `avg_pool` over `rank` spatial axes of the input `x`."""
    x.check_dtype((*FLOAT_DTYPES, "int64"))
    window_fields = _make_window_fields(rank, x, kernel_size, stride, padding, 1, ceil_mode)
    _check_3d_window_fits(x, window_fields)
    if divisor_override is not None:
        if rank == 1:
            raise make_invalid_argument_error(
                "divisor_override", divisor_override, "is not a parameter in 1-D"
            )
        window_fields["divisor"] = validation.parse_int("divisor_override", divisor_override)
        if not window_fields["divisor"]:
            raise make_invalid_argument_error(
                "divisor_override", divisor_override, "must not be zero"
            )
    return Descriptor(
        reduction="average",
        count_padding=validation.parse_bool("count_include_pad", count_include_pad),
        integer_rounding="toward_zero" if x.is_integer else "nearest",
        **window_fields,
    )


def convert_lp_pool(
    rank: int,
    x: InputSpec,
    *,
    norm_type: object,
    kernel_size: object,
    stride: object = None,
    ceil_mode: object = False,
) -> Descriptor:
    """Return the descriptor of `lp_pool` over `rank` spatial axes of the input `x`."""
    x.check_dtype(FLOAT_DTYPES)
    p = validation.parse_exponent("norm_type", norm_type)
    window_fields = _make_window_fields(rank, x, kernel_size, stride, 0, 1, ceil_mode)
    if math.isinf(p):
        return Descriptor(reduction="lp", p=p, **window_fields)
    _check_3d_window_fits(x, window_fields)
    # PyTorch multiplies the mean by the window volume. That is the sum unless the window overhangs.
    volume = math.prod(window_fields["window"])
    return Descriptor(reduction="power_mean", p=p, gain=volume, signed_powers=True, **window_fields)


def convert_adaptive_avg_pool(rank: int, x: InputSpec, *, output_size: object) -> Descriptor:
    """Return the descriptor of `adaptive_avg_pool` over `rank` spatial axes of the input `x`."""
    x.check_dtype(FLOAT_DTYPES)
    size = parse_adaptive_size(output_size, rank)
    return Descriptor(reduction="average", layout=_get_layout(rank, x), output_size=size)


def convert_adaptive_max_pool(
    rank: int, x: InputSpec, *, output_size: object, return_indices: object = False
) -> Descriptor:
    """Return the descriptor of `adaptive_max_pool` over `rank` spatial axes of the input `x`."""
    x.check_dtype(FLOAT_DTYPES)
    validation.parse_bool("return_indices", return_indices)
    size = parse_adaptive_size(output_size, rank)
    return Descriptor(reduction="max", layout=_get_layout(rank, x), output_size=size)


def convert_max_unpool(
    rank: int,
    x: InputSpec,
    *,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    output_size: object = None,
) -> Unpooling:
    """Return the pooling that `max_unpool` inverts over `rank` spatial axes of the input `x`."""
    layout = _get_layout(rank, x)
    pooled_sizes = x.get_spatial_sizes(layout)
    kernel_sizes, strides, pads = _parse_window_params(rank, kernel_size, stride, padding)
    default_sizes = [
        (pooled_size - 1) * axis_stride + window - 2 * pad
        for pooled_size, window, axis_stride, pad in zip(
            pooled_sizes, kernel_sizes, strides, pads, strict=True
        )
    ]
    sizes = tuple(default_sizes)
    if output_size is not None:
        sizes = validation.parse_ints("output_size", output_size, minimum=1)
        sizes = sizes[2:] if len(sizes) == rank + 2 else sizes
        if len(sizes) != rank or any(
            abs(size - default_size) >= axis_stride
            for size, default_size, axis_stride in zip(sizes, default_sizes, strides, strict=True)
        ):
            raise make_invalid_argument_error(
                "output_size", output_size, f"must be within one stride of {default_sizes}"
            )
    if min(sizes) < 1:
        raise make_invalid_argument_error(
            "padding", padding, f"results in the empty unpooled size {sizes}"
        )
    pooling = Descriptor(
        reduction="max",
        layout=layout,
        window=kernel_sizes,
        stride=strides,
        padding=pads,
        output_size=pooled_sizes,
    )
    return Unpooling(pooling, x.shape[:-rank] + sizes)


def _get_layout(rank: int, x: InputSpec) -> Layout:
    if len(x.shape) - rank not in (1, 2):
        raise make_invalid_argument_error(
            "shape", x.shape, f"must have {rank + 1} or {rank + 2} axes"
        )
    return (_BATCHED_LAYOUTS if len(x.shape) == rank + 2 else _UNBATCHED_LAYOUTS)[rank]


def _parse_sizes(field: str, value: object, rank: int, minimum: int) -> tuple[int, ...]:
    if isinstance(value, tuple) and len(value) == 1:  # PyTorch broadcasts a one-element list.
        value *= rank
    return validation.parse_ints(field, value, rank, minimum)


def _parse_window_params(
    rank: int, kernel_size: object, stride: object, padding: object
) -> tuple[tuple[int, ...], ...]:
    kernel_sizes = _parse_sizes("kernel_size", kernel_size, rank, 1)
    strides = kernel_sizes if stride in (None, ()) else _parse_sizes("stride", stride, rank, 1)
    return kernel_sizes, strides, _parse_sizes("padding", padding, rank, 0)


def _make_window_fields(
    rank: int,
    x: InputSpec,
    kernel_size: object,
    stride: object,
    padding: object,
    dilation: object,
    ceil_mode: object,
) -> Fields:
    layout = _get_layout(rank, x)
    ceil = validation.parse_bool("ceil_mode", ceil_mode)
    axis_params = _parse_window_params(rank, kernel_size, stride, padding)
    dilations = _parse_sizes("dilation", dilation, rank, 1)
    axes = []
    sizes = x.get_spatial_sizes(layout)
    for size, window, axis_stride, pad, axis_dilation in zip(
        sizes, *axis_params, dilations, strict=True
    ):
        if pad > window // 2:
            reason = f"must be at most half of kernel_size {kernel_size}"
            raise make_invalid_argument_error("padding", padding, reason)
        params = size, window, axis_stride, pad, pad, axis_dilation
        axes.append(make_axis(*params, ceil=ceil, drop_out_of_bounds=ceil))
    return {"layout": layout, **make_window_fields(axes, "kernel_size")}


def _check_3d_window_fits(x: InputSpec, window_fields: Fields) -> None:
    kernel_sizes = window_fields["window"]
    if len(kernel_sizes) == 3 and any(
        size < window for size, window in zip(x.shape[-3:], kernel_sizes, strict=True)
    ):
        raise make_invalid_argument_error(
            "kernel_size", kernel_sizes, f"must not exceed the input {x.shape[-3:]} in 3-D"
        )


# The converter, the `torch.nn` class and the kind.
_OP_FAMILIES: dict[str, tuple[Converter, str, OpKind]] = {
    "max_pool": (convert_max_pool, "MaxPool", OpKind.POOL),
    "avg_pool": (convert_avg_pool, "AvgPool", OpKind.POOL),
    "lp_pool": (convert_lp_pool, "LPPool", OpKind.POOL),
    "adaptive_avg_pool": (convert_adaptive_avg_pool, "AdaptiveAvgPool", OpKind.POOL),
    "adaptive_max_pool": (convert_adaptive_max_pool, "AdaptiveMaxPool", OpKind.POOL),
    "max_unpool": (convert_max_unpool, "MaxUnpool", OpKind.UNPOOL),
}
OPS = {
    f"{name}{rank}d": OpSpec(
        functools.partial(converter, rank),
        layout,
        kind=kind,
        ranks=(rank,),
        is_batch_optional=True,
        aliases=(f"{class_name}{rank}d",),
    )
    for name, (converter, class_name, kind) in _OP_FAMILIES.items()
    for rank, layout in _BATCHED_LAYOUTS.items()
}
