"""Steps as the C++ configuration of Arm NN layers and of Arm Compute Library functions."""

import math
from collections.abc import Iterable

from ..steps import Clamp, Gather, Pad, Reshape, Scale, Slice, Step
from .common import ALL_STEP_TYPES, Formatter, Operands, get_flat_values


class _ArmFormatter(Formatter):
    comment_prefix = "//"
    step_types = ALL_STEP_TYPES

    def supports_step(self, step: Step, dtype: str) -> bool:
        # These take real values, which for integers depend on the quantization of the tensors.
        return dtype.startswith("float") or not isinstance(step, Pad | Clamp)

    def format_step(self, step: Step, operands: Operands) -> str:
        code = super().format_step(step, operands)
        return f"// {operands.names.input} -> {operands.names.output}\n{code}"


class ArmnnFormatter(_ArmFormatter):
    def format_pad(self, step: Pad, operands: Operands) -> str:
        arguments = _format_list(map(_format_list, step.pads)), _format_float(step.value)
        return _format_declaration("armnn::PadDescriptor", operands, *arguments)

    def format_slice(self, step: Slice, operands: Operands) -> str:
        bounds = zip(
            *((r.start, r.stop, r.step) for r in step.get_full_ranges(operands.shape)), strict=True
        )
        return _format_declaration(
            "armnn::StridedSliceDescriptor", operands, *map(_format_list, bounds)
        )

    def format_gather(self, step: Gather, operands: Operands) -> str:
        descriptor = _format_declaration("armnn::GatherDescriptor", operands, str(step.axis))
        return f"{descriptor}\n{_format_indices(step, operands)}"

    def format_scale(self, step: Scale, operands: Operands) -> str:
        return _format_multiplier(step, operands, "a multiplication layer", is_reversed=False)

    def format_clamp(self, step: Clamp, operands: Operands) -> str:
        arguments = (
            "armnn::ActivationFunction::BoundedReLu",
            *map(_format_float, (step.high, step.low)),
        )
        return _format_declaration("armnn::ActivationDescriptor", operands, *arguments)

    def format_reshape(self, step: Reshape, operands: Operands) -> str:
        shape = f"armnn::TensorShape({_format_list(step.get_output_shape(operands.shape))})"
        return _format_declaration("armnn::ReshapeDescriptor", operands, shape)


class AclFormatter(_ArmFormatter):
    """The library lists the axes of a tensor from the fastest to the slowest."""

    def format_pad(self, step: Pad, operands: Operands) -> str:
        pads = _format_list(map(_format_list, reversed(step.pads)))
        value = _format_float(step.value)
        value = (
            f"PixelValue(half({value}))" if operands.dtype == "float16" else f"PixelValue({value})"
        )
        return _format_function("NEPadLayer", operands, f"PaddingList{pads}", value)

    def format_slice(self, step: Slice, operands: Operands) -> str:
        ranges = reversed(step.get_full_ranges(operands.shape))
        bounds = zip(*((r.start, r.stop, r.step) for r in ranges), strict=True)
        return _format_function("NEStridedSlice", operands, *(f"Coordinates{b}" for b in bounds))

    def format_gather(self, step: Gather, operands: Operands) -> str:
        name, axis = operands.names.op, len(operands.shape) - 1 - step.axis
        arguments = f"&{operands.names.input}, &{name}_tensor, &{operands.names.output}, {axis}"
        code = f"NEGather {name}_function;\n{name}_function.configure({arguments});"
        return f"{_format_indices(step, operands)}\n{code}"

    def format_scale(self, step: Scale, operands: Operands) -> str:
        return _format_multiplier(step, operands, "NEPixelWiseMultiplication", is_reversed=True)

    def format_clamp(self, step: Clamp, operands: Operands) -> str:
        function = "ActivationLayerInfo::ActivationFunction::LU_BOUNDED_RELU"
        bounds = f"{_format_float(step.high)}, {_format_float(step.low)}"
        info = f"ActivationLayerInfo({function}, {bounds})"
        return _format_function("NEActivationLayer", operands, info)

    def format_reshape(self, step: Reshape, operands: Operands) -> str:
        shape = step.get_output_shape(operands.shape)[::-1]
        comment = f"// {operands.names.output} has TensorShape{shape}."
        return f"{_format_function('NEReshapeLayer', operands)}\n{comment}"


def _format_declaration(type_name: str, operands: Operands, *arguments: str) -> str:
    return f"{type_name} {operands.names.op}({', '.join(arguments)});"


def _format_function(type_name: str, operands: Operands, *arguments: str) -> str:
    names = operands.names
    argument_list = ", ".join([f"&{names.input}", f"&{names.output}", *arguments])
    return f"{type_name} {names.op}_function;\n{names.op}_function.configure({argument_list});"


def _format_multiplier(step: Scale, operands: Operands, op: str, *, is_reversed: bool) -> str:
    multiplier = step.get_multiplier(len(operands.shape))
    shape = _format_list(multiplier.shape[::-1] if is_reversed else multiplier.shape)
    values = _format_list(map(_format_float, get_flat_values(multiplier)))
    comment = f"// The second input of {op}, a constant of shape {shape}."
    return f"{comment}\nconst std::vector<float> {operands.names.op}_factors{values};"


def _format_indices(step: Gather, operands: Operands) -> str:
    values = f"const std::vector<int32_t> {operands.names.op}_indices{_format_list(step.indices)};"
    return f"// The contents of the second input, a constant.\n{values}"


def _format_list(values: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _format_float(value: float) -> str:
    return "-std::numeric_limits<float>::infinity()" if value == -math.inf else f"{float(value)!r}f"
