"""Caffe's `Pooling` layer, with the fields of `pooling_param`."""

from ..core import validation
from ..core.descriptor import Descriptor, Layout
from ..core.dtypes import FLOAT32_LOWEST
from ..core.errors import make_invalid_argument_error
from .common import Fields, InputSpec, make_axis, make_window_fields, parse_int_params
from .spec import OpSpec

POOL_METHODS: dict[str, Fields] = {
    "MAX": {"reduction": "max", "nan": "ignore", "initial": FLOAT32_LOWEST},
    "AVE": {"reduction": "average", "count_padding": True},
}
_ENUMS = {
    "pool": ("MAX", "AVE", "STOCHASTIC"),
    "round_mode": ("CEIL", "FLOOR"),
    "engine": ("DEFAULT", "CAFFE", "CUDNN"),
}


def convert_pooling(
    x: InputSpec,
    *,
    pool: object = "MAX",
    kernel_size: object = None,
    kernel_h: object = None,
    kernel_w: object = None,
    stride: object = None,
    stride_h: object = None,
    stride_w: object = None,
    pad: object = None,
    pad_h: object = None,
    pad_w: object = None,
    global_pooling: object = False,
    round_mode: object = "CEIL",
    engine: object = "DEFAULT",
) -> Descriptor:
    """Return the descriptor of a `pooling_param` for the input `x`."""
    x.check_dtype(("float32", "float64"))
    sizes = x.get_spatial_sizes(Layout.NCHW)
    validation.parse_choice("engine", engine, _ENUMS["engine"])
    ceil = validation.parse_choice("round_mode", round_mode, _ENUMS["round_mode"]) == "CEIL"
    kernel_sizes = _parse_height_width(
        1, kernel_size=kernel_size, kernel_h=kernel_h, kernel_w=kernel_w
    )
    strides = _parse_height_width(1, stride=stride, stride_h=stride_h, stride_w=stride_w) or [1, 1]
    pads = _parse_height_width(0, pad=pad, pad_h=pad_h, pad_w=pad_w) or [0, 0]
    if validation.parse_bool("global_pooling", global_pooling):
        if kernel_sizes or any(pads) or strides != [1, 1]:
            raise make_invalid_argument_error(
                "global_pooling", True, "cannot be combined with kernel_size, pad or stride"
            )
        kernel_sizes = list(sizes)
    if not kernel_sizes:
        raise make_invalid_argument_error(
            "kernel_size", None, "is required unless kernel_h and kernel_w are set"
        )
    if any(pad_size >= window for pad_size, window in zip(pads, kernel_sizes, strict=True)):
        raise make_invalid_argument_error(
            "pad", pads, f"must be smaller than the kernel {kernel_sizes}"
        )

    is_padded = any(pads)  # Padding on either axis drops the out-of-bounds window on both.
    axes = [
        make_axis(*params, ceil=ceil, drop_out_of_bounds=is_padded)
        for params in zip(sizes, kernel_sizes, strides, pads, pads, strict=True)
    ]
    reduction_fields = validation.lookup_choice("pool", pool, POOL_METHODS)
    return Descriptor(
        layout=Layout.NCHW, **reduction_fields, **make_window_fields(axes, "kernel_size")
    )


def _parse_height_width(minimum: int, **fields: object) -> list[int] | None:
    """Return the height and width, from the first of `fields` or from its `_h` and `_w` forms."""
    (shared_name, shared_value), *axis_fields = fields.items()
    axis_values = {name: value for name, value in axis_fields if value is not None}
    if shared_value is not None and axis_values:
        reason = f"cannot be combined with {' and '.join(axis_values)}"
        raise make_invalid_argument_error(shared_name, shared_value, reason)
    if len(axis_values) == 1:
        ((name, value),) = axis_values.items()
        reason = f"requires both {axis_fields[0][0]} and {axis_fields[1][0]}"
        raise make_invalid_argument_error(name, value, reason)
    if shared_value is not None:
        return [validation.parse_int(shared_name, shared_value, minimum)] * 2
    return parse_int_params(minimum, **axis_values) or None


OPS = {"Pooling": OpSpec(convert_pooling, Layout.NCHW, enums=_ENUMS)}
