"""Steps as TensorFlow Lite operators, in the format of its exporter."""

from ...exporters.tflite import format_operator
from ..steps import Gather, Pad, Reshape, Scale, Slice
from .common import Formatter, Operands, get_flat_values


class TfliteFormatter(Formatter):
    comment_prefix = "//"
    step_types = (Pad, Slice, Gather, Scale, Reshape)  # A pooling has its own clamps.

    def format_pad(self, step: Pad, operands: Operands) -> str:
        constants = {"paddings": step.pads, "constant_values": step.value}
        return format_operator("PADV2", "PadV2Options", {}, constants)

    def format_slice(self, step: Slice, operands: Operands) -> str:
        ranges = step.get_full_ranges(operands.shape)
        constants = {
            "begin": [indices.start for indices in ranges],
            "end": [indices.stop for indices in ranges],
            "strides": [indices.step for indices in ranges],
        }
        end_mask = sum(1 << axis for axis, indices in enumerate(step.ranges) if indices is None)
        options = {"end_mask": end_mask}
        return format_operator("STRIDED_SLICE", "StridedSliceOptions", options, constants)

    def format_gather(self, step: Gather, operands: Operands) -> str:
        constants = {"indices": step.indices}
        return format_operator("GATHER", "GatherOptions", {"axis": step.axis}, constants)

    def format_scale(self, step: Scale, operands: Operands) -> str:
        multiplier = step.get_multiplier(len(operands.shape))
        factors = {"shape": multiplier.shape, "data": get_flat_values(multiplier)}
        return format_operator("MUL", "MulOptions", {}, {"factors": factors})

    def format_reshape(self, step: Reshape, operands: Operands) -> str:
        return format_operator("RESHAPE", "ReshapeOptions", {}, {"shape": step.shape})
