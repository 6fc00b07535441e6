"""Steps as TOSA operators, with the argument names of the specification."""

from ...exporters.common import format_keyword_arguments
from ..steps import Clamp, Pad, Reshape, Scale, Slice, Step, is_strided_slice
from .common import Formatter, Operands
from .python import format_multiplier


class TosaFormatter(Formatter):
    reuses_names = True
    step_types = (Pad, Slice, Scale, Clamp, Reshape)  # GATHER takes only 3 axes.

    def supports_step(self, step: Step, dtype: str) -> bool:
        return super().supports_step(step, dtype) and not is_strided_slice(step)

    def format_step(self, step: Step, operands: Operands) -> str:
        return f"{operands.names.output} = {super().format_step(step, operands)}"

    def format_pad(self, step: Pad, operands: Operands) -> str:
        padding = tuple(pad for pair in step.pads for pad in pair)
        return _format_call("PAD", operands, padding=padding, pad_const=step.value)

    def format_slice(self, step: Slice, operands: Operands) -> str:
        start = tuple(indices.start for indices in step.get_full_ranges(operands.shape))
        return _format_call(
            "SLICE", operands, start=start, size=step.get_output_shape(operands.shape)
        )

    def format_scale(self, step: Scale, operands: Operands) -> str:
        multiplier = step.get_multiplier(len(operands.shape))
        values = format_multiplier(step, multiplier.ndim)
        constant = f"CONST(shape={list(multiplier.shape)}, values={values})"
        return f"MUL({operands.names.input}, {constant}, shift=0)"

    def format_clamp(self, step: Clamp, operands: Operands) -> str:
        return _format_call("CLAMP", operands, min_val=step.low, max_val=step.high)

    def format_reshape(self, step: Reshape, operands: Operands) -> str:
        return _format_call("RESHAPE", operands, shape=step.get_output_shape(operands.shape))


class Tosa2021Formatter(TosaFormatter):
    """In this version, PAD has no `pad_const`: it pads with zeros."""

    def supports_step(self, step: Step, dtype: str) -> bool:
        return step.value == 0 if isinstance(step, Pad) else super().supports_step(step, dtype)

    def format_pad(self, step: Pad, operands: Operands) -> str:
        return _format_call("PAD", operands, padding=step.pads)


def _format_call(op: str, operands: Operands, **arguments: object) -> str:
    return f"{op}({operands.names.input}{format_keyword_arguments(arguments)})"
