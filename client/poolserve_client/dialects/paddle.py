"""PaddlePaddle's `paddle.nn.functional` pooling."""

import functools
import inspect
import math

from ..core import validation
from ..core.descriptor import Descriptor, Layout
from ..core.dtypes import FLOAT32_LOWEST
from ..core.errors import make_invalid_argument_error
from ..core.geometry import Axis, compute_same_padding, is_channels_last
from .common import (
    Fields,
    InputSpec,
    make_axis,
    make_window_fields,
    parse_adaptive_size,
    parse_padding_pairs,
)
from .spec import Converter, OpSpec

DTYPES = ("float16", "float32", "float64")
# By the number of spatial axes, with the default first.
DATA_FORMATS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
MAX_FIELDS: Fields = {"reduction": "max", "nan": "ignore", "initial": FLOAT32_LOWEST}


def convert_max_pool(
    rank: int,
    x: InputSpec,
    *,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    return_mask: object = False,
    ceil_mode: object = False,
    data_format: object = None,
) -> Descriptor:
    """Return the descriptor of `max_pool` over `rank` spatial axes of the input `x`."""
    x.check_dtype(DTYPES)
    layout = _parse_layout(data_format, rank)
    axes = _make_axes(x, layout, kernel_size, stride, padding, ceil_mode, is_max=True)
    if validation.parse_bool("return_mask", return_mask):
        if is_channels_last(layout):
            raise make_invalid_argument_error(
                "data_format", layout, f"must be {DATA_FORMATS[rank][0]} with return_mask"
            )
        if not isinstance(padding, str) and any(axis.pad_begin != axis.pad_end for axis in axes):
            raise make_invalid_argument_error(
                "padding", padding, "must be symmetric with return_mask"
            )
    return Descriptor(layout=layout, **MAX_FIELDS, **_make_window_fields(axes))


def convert_avg_pool(
    rank: int,
    x: InputSpec,
    *,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    ceil_mode: object = False,
    exclusive: object = True,
    divisor_override: object = None,
    data_format: object = None,
) -> Descriptor:
    """Return the descriptor of `avg_pool` over `rank` spatial axes of the input `x`."""
    x.check_dtype(DTYPES)
    layout = _parse_layout(data_format, rank)
    axes = _make_axes(x, layout, kernel_size, stride, padding, ceil_mode)
    gain = 1.0
    if divisor_override is not None:  # Paddle rescales the average after computing it.
        divisor = validation.parse_number("divisor_override", divisor_override)
        gain = math.prod(axis.window for axis in axes) / divisor if divisor else math.inf
    return Descriptor(
        reduction="average",
        layout=layout,
        count_padding=not validation.parse_bool("exclusive", exclusive),
        gain=gain,
        **_make_window_fields(axes),
    )


def convert_lp_pool(
    rank: int,
    x: InputSpec,
    *,
    norm_type: object,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    ceil_mode: object = False,
    data_format: object = None,
) -> Descriptor:
    """Return the descriptor of `lp_pool` over `rank` spatial axes of the input `x`."""
    x.check_dtype(DTYPES)
    layout = _parse_layout(data_format, rank)
    axes = _make_axes(x, layout, kernel_size, stride, padding, ceil_mode)
    window_fields = _make_window_fields(axes)
    p = validation.parse_exponent("norm_type", norm_type)
    if math.isinf(p):  # +inf computes the signed maximum, and -inf a constant 1.
        return Descriptor(
            layout=layout, clamp=None if p > 0 else (1, 1), **MAX_FIELDS, **window_fields
        )
    return Descriptor(
        reduction="lp",
        layout=layout,
        p=p,
        signed_powers=True,
        gradient="unguarded",
        **window_fields,
    )


def convert_adaptive_avg_pool(
    rank: int, x: InputSpec, *, output_size: object, data_format: object = None
) -> Descriptor:
    """Return the descriptor of `adaptive_avg_pool` over `rank` spatial axes of the input `x`."""
    size = parse_adaptive_size(output_size, rank)
    x.check_dtype(DTYPES)
    return Descriptor(
        reduction="average", layout=_parse_layout(data_format, rank), output_size=size
    )


def convert_adaptive_max_pool(
    rank: int, x: InputSpec, *, output_size: object, return_mask: object = False
) -> Descriptor:
    """Return the descriptor of `adaptive_max_pool` over `rank` spatial axes of the input `x`."""
    validation.parse_bool("return_mask", return_mask)
    x.check_dtype(DTYPES)
    size = parse_adaptive_size(output_size, rank)
    return Descriptor(layout=_parse_layout(None, rank), output_size=size, **MAX_FIELDS)


def _parse_layout(data_format: object, rank: int) -> str:
    names = DATA_FORMATS[rank]
    name = names[0] if data_format is None else data_format
    return validation.parse_choice("data_format", name, names).replace("L", "W")


def _make_window_fields(axes: list[Axis]) -> Fields:
    # Paddle computes the divisor as if pad_end were equal to pad_begin.
    symmetric_axes = [axis._replace(pad_end=axis.pad_begin) for axis in axes]
    return make_window_fields(symmetric_axes, "kernel_size", min_output_size=0)


def _make_axes(
    x: InputSpec,
    layout: str,
    kernel_size: object,
    stride: object,
    padding: object,
    ceil_mode: object,
    *,
    is_max: bool = False,
) -> list[Axis]:
    sizes = x.get_spatial_sizes(layout)
    rank, ceil = len(sizes), validation.parse_bool("ceil_mode", ceil_mode)
    kernel_sizes = validation.parse_ints("kernel_size", kernel_size, rank, 0 if is_max else 1)
    strides = validation.parse_ints("stride", kernel_sizes if stride is None else stride, rank, 1)
    pads: list[tuple[int, ...]]
    if not isinstance(padding, str):
        pads = _parse_explicit_padding(padding, layout)
        if not is_max and min(map(min, pads)) < 0:
            raise make_invalid_argument_error("padding", padding, "must not be negative")
    elif validation.parse_choice("padding", padding, ("SAME", "VALID")) == "SAME":
        pads = [
            compute_same_padding(*params)
            for params in zip(sizes, kernel_sizes, strides, strict=True)
        ]
    elif ceil:
        raise make_invalid_argument_error(
            "ceil_mode", ceil_mode, "must be false with VALID padding"
        )
    else:
        pads = [(0, 0)] * rank
    axis_params = zip(sizes, kernel_sizes, strides, pads, strict=True)
    return [
        make_axis(size, window, axis_stride, pad_begin, pad_end, ceil=ceil, truncate=True)
        for size, window, axis_stride, (pad_begin, pad_end) in axis_params
    ]


def _parse_explicit_padding(padding: object, layout: str) -> list[tuple[int, ...]]:
    rank = len(layout) - 2
    if isinstance(padding, tuple) and padding and isinstance(padding[0], tuple):
        return parse_padding_pairs(padding, layout)
    if not isinstance(padding, tuple) or len(padding) == rank:
        return [(pad, pad) for pad in validation.parse_ints("padding", padding, rank)]
    if len(padding) != 2 * rank:
        reason = f"must have {rank} or {2 * rank} entries"
        raise make_invalid_argument_error("padding", padding, reason)
    flat_pads = validation.parse_ints("padding", padding)
    return list(zip(flat_pads[::2], flat_pads[1::2], strict=True))


def _make_spec(family: str, rank: int) -> OpSpec:
    converter, class_name = _OP_FAMILIES[family]
    bound_converter = functools.partial(converter, rank)
    signature = inspect.signature(bound_converter)
    absent_params = _ABSENT_1D_PARAMS.get(family, ()) if rank == 1 else ()
    parameters = [
        parameter.replace(default=DATA_FORMATS[rank][0]) if name == "data_format" else parameter
        for name, parameter in signature.parameters.items()
        if name not in absent_params
    ]
    vars(bound_converter)["__signature__"] = signature.replace(parameters=parameters)
    has_data_format = any(parameter.name == "data_format" for parameter in parameters)
    return OpSpec(
        bound_converter,
        Layout(_parse_layout(None, rank)),
        layout_param="data_format" if has_data_format else None,
        ranks=(rank,),
        aliases=(f"{class_name}{rank}D",),
        ignored_params=("name",),
    )


_OP_FAMILIES: dict[str, tuple[Converter, str]] = {  # The converter and the `paddle.nn` class.
    "max_pool": (convert_max_pool, "MaxPool"),
    "avg_pool": (convert_avg_pool, "AvgPool"),
    "lp_pool": (convert_lp_pool, "LPPool"),
    "adaptive_avg_pool": (convert_adaptive_avg_pool, "AdaptiveAvgPool"),
    "adaptive_max_pool": (convert_adaptive_max_pool, "AdaptiveMaxPool"),
}
_ABSENT_1D_PARAMS = {
    "max_pool": ("data_format",),
    "avg_pool": ("data_format", "divisor_override"),
    "adaptive_avg_pool": ("data_format",),
}
OPS = {
    f"{family}{rank}d": _make_spec(family, rank)
    for family in _OP_FAMILIES
    for rank in ((1, 2) if family == "lp_pool" else (1, 2, 3))
}
