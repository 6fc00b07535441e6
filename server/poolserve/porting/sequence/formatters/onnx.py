"""Steps as a Python list of ONNX nodes, in which Constant nodes supply the parameters."""

import json
import textwrap
from collections.abc import Sequence

from ...exporters.common import format_python_literal
from ..steps import Clamp, Gather, Pad, Pool, Reshape, Scale, Slice, is_strided_slice
from .common import ALL_STEP_TYPES, Formatter, Operands
from .python import format_multiplier

_ELEMENT_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}  # Other names are only in upper case.


class OnnxFormatter(Formatter):
    step_types = ALL_STEP_TYPES

    def join_steps(self, fragments: list[str], dtype: str) -> str:
        code = "nodes = [\n" + textwrap.indent("\n".join(fragments), "    ") + "\n]"
        if len(fragments) == 1:
            return code
        opset = 11 if dtype.startswith("float") else 13
        return f"{code}\n# The other nodes are written for opset {opset} or later."

    def format_pool(self, step: Pool, operands: Operands) -> str:
        node, comment = super().format_pool(step, operands).split("\n")
        return f"{comment}\n{node},"

    def format_pad(self, step: Pad, operands: Operands) -> str:
        begins, ends = zip(*step.pads, strict=True)
        value = _format_scalar(step.value, operands.dtype)
        return _format_node("Pad", operands, pads=_format_ints(begins + ends), value=value)

    def format_slice(self, step: Slice, operands: Operands) -> str:
        ranges = {axis: indices for axis, indices in enumerate(step.ranges) if indices}
        constants = {
            "starts": [indices.start for indices in ranges.values()],
            "ends": [indices.stop for indices in ranges.values()],
            "axes": list(ranges),
        }
        if is_strided_slice(step):
            constants["steps"] = [indices.step for indices in ranges.values()]
        tensors = {name: _format_ints(values) for name, values in constants.items()}
        return _format_node("Slice", operands, **tensors)

    def format_gather(self, step: Gather, operands: Operands) -> str:
        attributes = f", axis={step.axis}"
        return _format_node("Gather", operands, attributes, indices=_format_ints(step.indices))

    def format_scale(self, step: Scale, operands: Operands) -> str:
        multiplier = step.get_multiplier(len(operands.shape))
        factors = _format_tensor(
            operands.dtype, multiplier.shape, format_multiplier(step, multiplier.ndim)
        )
        return _format_node("Mul", operands, factors=factors)

    def format_clamp(self, step: Clamp, operands: Operands) -> str:
        low, high = (_format_scalar(bound, operands.dtype) for bound in (step.low, step.high))
        return _format_node("Clip", operands, min=low, max=high)

    def format_reshape(self, step: Reshape, operands: Operands) -> str:
        return _format_node("Reshape", operands, shape=_format_ints(step.shape))


def _format_node(op: str, operands: Operands, attributes: str = "", **constants: str) -> str:
    """Format a node whose inputs after the first are the tensors in `constants`."""
    names = operands.names
    tensors = {f"{names.op}_{name}": tensor for name, tensor in constants.items()}
    lines = [
        f'onnx.helper.make_node("Constant", [], ["{name}"], value={tensor}),'
        for name, tensor in tensors.items()
    ]
    inputs = json.dumps([names.input, *tensors])
    lines.append(f'onnx.helper.make_node("{op}", {inputs}, ["{names.output}"]{attributes}),')
    return "\n".join(lines)


def _format_tensor(dtype: str, shape: Sequence[int], values: str) -> str:
    element_type = f"onnx.TensorProto.{_ELEMENT_TYPES.get(dtype, dtype.upper())}"
    return f'onnx.helper.make_tensor("", {element_type}, {list(shape)}, {values})'


def _format_ints(values: Sequence[int]) -> str:
    return _format_tensor("int64", [len(values)], str(list(values)))


def _format_scalar(value: float, dtype: str) -> str:
    return _format_tensor(dtype, [], format_python_literal((value,)))
