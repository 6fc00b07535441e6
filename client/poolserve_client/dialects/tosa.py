"""TOSA 1.0's AVG_POOL2D and MAX_POOL2D, as the reference model computes them."""

from ..core import validation
from ..core.descriptor import Descriptor, Layout, Quantization
from ..core.dtypes import INTEGER_RANGES
from ..core.errors import make_invalid_argument_error
from ..core.geometry import Axis
from .common import Fields, InputSpec, make_axis, make_window_fields
from .spec import OpSpec

ACCUMULATOR_TYPES = {  # By input dtype, with the default first.
    "int8": ("INT32",),
    "int16": ("INT32",),
    "float16": ("FP32", "FP16"),
    "bfloat16": ("FP32",),
    "float32": ("FP32",),
}


def convert_avg_pool2d(
    x: InputSpec,
    *,
    kernel: object,
    stride: object,
    pad: object,
    acc_type: object = None,
    input_zp: object = 0,
    output_zp: object = 0,
) -> Descriptor:
    """Return the descriptor of AVG_POOL2D for the input `x`."""
    window_fields = _make_exact_window_fields(x, kernel, stride, pad)
    supported_types = ACCUMULATOR_TYPES[x.dtype]
    acc_type = validation.parse_choice(
        "acc_type", supported_types[0] if acc_type is None else acc_type, supported_types
    )
    accumulator = "float16" if acc_type == "FP16" else "accurate"
    return Descriptor(
        accumulator=accumulator, **make_average_fields(x, input_zp, output_zp), **window_fields
    )


def convert_max_pool2d(
    x: InputSpec, *, kernel: object, stride: object, pad: object, nan_mode: object = "PROPAGATE"
) -> Descriptor:
    """Return the descriptor of MAX_POOL2D for the input `x`."""
    nan = validation.parse_choice("nan_mode", nan_mode, ("PROPAGATE", "IGNORE"))
    window_fields = _make_exact_window_fields(x, kernel, stride, pad)
    return Descriptor(reduction="max", layout=Layout.NHWC, nan=nan, **window_fields)


def make_average_fields(x: InputSpec, input_zp: object, output_zp: object) -> Fields:
    """Return the descriptor fields of an average of `x` with the given zero points.

    Raises:
        InvalidArgumentError: If a zero point is out of range, or is not 0 and `x` is not int8.
    """
    fields: Fields = {"reduction": "average", "layout": Layout.NHWC}
    for field, value in {"input_zp": input_zp, "output_zp": output_zp}.items():
        if x.dtype != "int8" and validation.parse_number(field, value) != 0:
            raise make_invalid_argument_error(
                field, value, f"must be 0 for {x.dtype}; only int8 has zero points"
            )
    if x.is_integer:
        fields["integer_rounding"] = "fixed_point"
        dtype_range = INTEGER_RANGES[x.dtype]
        fields["quantization"] = Quantization(
            input_zero_point=validation.parse_int("input_zp", input_zp, *dtype_range),
            output_zero_point=validation.parse_int("output_zp", output_zp, *dtype_range),
        )
    return fields


def make_floor_axes(x: InputSpec, kernel: object, stride: object, pad: object) -> list[Axis]:
    """Return the axes of `x` for `kernel`, `stride` and `pad`, with output sizes rounded down.

    Raises:
        InvalidArgumentError: If an attribute, the dtype or the rank is invalid.
    """
    x.check_dtype(ACCUMULATOR_TYPES)
    pads = validation.parse_ints("pad", pad, 4, 0)
    axis_params = zip(
        x.get_spatial_sizes(Layout.NHWC),
        validation.parse_ints("kernel", kernel, 2, 1),
        validation.parse_ints("stride", stride, 2, 1),
        pads[::2],
        pads[1::2],
        strict=True,
    )
    return [make_axis(*params, ceil=False) for params in axis_params]


def _make_exact_window_fields(x: InputSpec, kernel: object, stride: object, pad: object) -> Fields:
    axes = make_floor_axes(x, kernel, stride, pad)
    window_fields = make_window_fields(axes, "kernel")
    for axis in axes:
        if max(axis.pad_begin, axis.pad_end) >= axis.window:
            raise make_invalid_argument_error(
                "pad", pad, f"must be smaller than the kernel {kernel}"
            )
        last_start = axis.input_size + axis.pad_begin + axis.pad_end - axis.window
        if last_start % axis.stride:
            raise make_invalid_argument_error(
                "stride", stride, f"must divide input + pad - kernel, which is {last_start}"
            )
    return window_fields


OPS = {
    "AVG_POOL2D": OpSpec(convert_avg_pool2d, Layout.NHWC),
    "MAX_POOL2D": OpSpec(convert_max_pool2d, Layout.NHWC),
}
