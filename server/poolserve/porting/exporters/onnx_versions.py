"""The minimum opset and ONNX Runtime version in which a node computes the expected result."""

from poolserve_client.core import validation
from poolserve_client.core.geometry import Axis
from poolserve_client.dialects.onnx import SAME_PADS, WindowAttributes

from .common import Params

_MIN_OPSET = 7  # The oldest that ONNX Runtime supports.
_ATTRIBUTE_OPSETS = {
    "MaxPool": {"storage_order": 8, "ceil_mode": 10, "dilations": 10, "auto_pad": 11},
    "AveragePool": {"ceil_mode": 10, "auto_pad": 11, "dilations": 19},
    "MaxUnpool": {"kernel_shape": 9},
    "LpPool": {"auto_pad": 11, "ceil_mode": 18, "dilations": 18},
}
_DTYPE_OPSETS = {"float64": 8, "int8": 12, "uint8": 12, "bfloat16": 22}


def format_version_comment(op: str, params: Params, dtype: str) -> str:
    """Return a Python comment with the versions that `op` requires for `params` and `dtype`."""
    attribute_opsets = _ATTRIBUTE_OPSETS.get(op, {})
    opsets = [_MIN_OPSET, _DTYPE_OPSETS.get(dtype, _MIN_OPSET)]
    opsets += [opset for name, opset in attribute_opsets.items() if name in params]
    axes = _read_axes(params) if attribute_opsets else []
    ceil_mode, counts_padding = params.get("ceil_mode"), params.get("count_include_pad")
    is_same = str(params.get("auto_pad")).upper() in SAME_PADS
    runtime_versions = []
    if ceil_mode and any(axis.pad_end + axis.stride > axis.span for axis in axes):
        # The last window can start past the input. Older versions do not drop it.
        opsets.append(22)
        runtime_versions.append("1.21")
    pads = {pad for axis in axes for pad in (axis.pad_begin, axis.pad_end)}
    if counts_padding and len(axes) > 1 and (is_same or len(pads) > 1):
        # From opset 19, older runtimes clip a window to the padding of the wrong axis.
        runtime_versions.append("1.25")
    if counts_padding and ceil_mode and any(axis.stride > 1 for axis in axes):
        # The last window can overhang. Older versions count the overhang in the divisor.
        opsets.append(19)
        runtime_versions.append("1.29")
    if op == "AveragePool" and is_same and any(axis.stride > axis.window for axis in axes):
        opsets.append(19)  # The runtime's older kernel rejects the negative padding.
    comment = f"# Requires opset {max(opsets)} or later."
    if op == "GlobalLpPool":
        return f"{comment} ONNX Runtime implements it only up to opset 21."
    if runtime_versions:
        return f"{comment} ONNX Runtime before {runtime_versions[-1]} can give another result."
    return comment


def _read_axes(params: Params) -> list[Axis]:
    """Return the window attributes per spatial axis. The input size is unknown, and is 0."""
    defaults = {"kernel_shape": 1, "strides": 1, "dilations": 1}
    values = {name: params.get(name, default) for name, default in defaults.items()}
    pads = params.get("pads", 0)
    rank = max(len(validation.parse_ints(name, value)) for name, value in values.items())
    rank = max(rank, len(validation.parse_ints("pads", pads)) // 2)
    kernel_shape, strides, dilations = (
        validation.parse_ints(*item, rank) for item in values.items()
    )
    pads = validation.parse_ints("pads", pads, 2 * rank)
    attributes = WindowAttributes(kernel_shape, strides, dilations, pads, "NOTSET", False)
    return attributes.make_axes((0,) * rank)
