"""The `pool` layer of Paddle's first release (2016), with the fields of `PoolConfig`.

In field names, x is the width and y is the height. The input is NCHW, not Paddle's flat rows.
"""

from ..core import validation
from ..core.descriptor import Descriptor, Layout
from ..core.dtypes import FLOAT32_LOWEST
from ..core.errors import make_invalid_argument_error
from .common import Fields, InputSpec, make_axis, make_window_fields, parse_int_params
from .spec import OpSpec

_MAX_FIELDS: Fields = {"reduction": "max", "nan": "ignore", "initial": FLOAT32_LOWEST}
POOL_TYPES: dict[str, Fields] = {
    "max-projection": _MAX_FIELDS | {"gradient": "all_ties"},
    "avg-projection": {"reduction": "average"},
    "cudnn-max-pool": _MAX_FIELDS,
    "cudnn-avg-pool": {"reduction": "average", "count_padding": True},
    "cudnn-avg-excl-pad-pool": {"reduction": "average"},
}
# These types support only a square input, window and stride, without padding.
PROJECTION_TYPES = ("max-projection", "avg-projection")


def convert_pool(
    x: InputSpec,
    *,
    pool_type: object,
    size_x: object,
    stride: object = 1,
    start: object = 0,
    padding: object = 0,
    size_y: object = None,
    stride_y: object = None,
    padding_y: object = None,
    channels: object = None,
    img_size: object = None,
    img_size_y: object = None,
    output_x: object = None,
    output_y: object = None,
) -> Descriptor:
    """Return the descriptor of a `PoolConfig` for the input `x`."""
    x.check_dtype(("float32", "float64"))
    height, width = x.get_spatial_sizes(Layout.NCHW)
    pool_type = validation.parse_choice("pool_type", pool_type, POOL_TYPES)
    (start_offset,) = parse_int_params(0, start=start)
    kernel_sizes = parse_int_params(1, size_x=size_x, size_y=_get_y_or_x(size_y, size_x))
    strides = parse_int_params(1, stride=stride, stride_y=_get_y_or_x(stride_y, stride))
    pads = parse_int_params(0, padding=padding, padding_y=_get_y_or_x(padding_y, padding))
    if start_offset and any(pads):
        raise make_invalid_argument_error("start", start, "cannot be combined with padding")
    if pool_type in PROJECTION_TYPES:
        pairs = {"size_y": kernel_sizes, "stride_y": strides, "img_size_y": [width, height]}
        for field, (x_value, y_value) in pairs.items():
            if x_value != y_value:
                raise make_invalid_argument_error(
                    field, y_value, f"must equal the x value, {x_value}, for {pool_type}"
                )
        if any(pads):
            field = "padding" if pads[0] else "padding_y"
            raise make_invalid_argument_error(
                field, pads[0] or pads[1], f"must be 0 for {pool_type}"
            )

    axis_params = zip((width, height), kernel_sizes, strides, pads, strict=True)
    width_axis, height_axis = (
        make_axis(size, window, axis_stride, pad - start_offset, pad, ceil=True, truncate=True)
        for size, window, axis_stride, pad in axis_params
    )
    declared_sizes = {
        "channels": (channels, x.shape[1]),
        "img_size": (img_size, width),
        "img_size_y": (_get_y_or_x(img_size_y, img_size), height),
        "output_x": (output_x, width_axis.output_size),
        "output_y": (_get_y_or_x(output_y, output_x), height_axis.output_size),
    }
    for field, (declared, actual) in declared_sizes.items():
        if declared is not None and validation.parse_int(field, declared) != actual:
            raise make_invalid_argument_error(
                field, declared, f"must be {actual} for an input of shape {x.shape}"
            )
    window_fields = make_window_fields([height_axis, width_axis], "size_x")
    return Descriptor(layout=Layout.NCHW, **POOL_TYPES[pool_type], **window_fields)


def _get_y_or_x(y_value: object, x_value: object) -> object:
    return x_value if y_value is None else y_value


OPS = {"pool": OpSpec(convert_pool, Layout.NCHW)}
