"""The TOSA specification of August 2021: sizes round down, and MAX_POOL2D pads with 0."""

from ..core.descriptor import Descriptor, Layout
from .common import InputSpec, make_window_fields
from .spec import OpSpec
from .tosa import make_average_fields, make_floor_axes


def convert_avg_pool2d(
    x: InputSpec,
    *,
    kernel: object,
    stride: object,
    pad: object,
    input_zp: object = 0,
    output_zp: object = 0,
) -> Descriptor:
    """Return the descriptor of AVG_POOL2D for the input `x`."""
    window_fields = make_window_fields(make_floor_axes(x, kernel, stride, pad), "kernel")
    return Descriptor(**make_average_fields(x, input_zp, output_zp), **window_fields)


def convert_max_pool2d(x: InputSpec, *, kernel: object, stride: object, pad: object) -> Descriptor:
    """Return the descriptor of MAX_POOL2D for the input `x`."""
    window_fields = make_window_fields(make_floor_axes(x, kernel, stride, pad), "kernel")
    return Descriptor(reduction="max", layout=Layout.NHWC, count_padding=True, **window_fields)


OPS = {
    "AVG_POOL2D": OpSpec(convert_avg_pool2d, Layout.NHWC),
    "MAX_POOL2D": OpSpec(convert_max_pool2d, Layout.NHWC),
}
