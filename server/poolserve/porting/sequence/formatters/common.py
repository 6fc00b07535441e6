"""The base class of the formatters, and the literals that they share."""

from typing import NamedTuple

from poolserve_client.core.dtypes import Array, Shape

from ...exporters import EXPORTERS
from ...exporters.common import Names, round_if_integral
from ..steps import Clamp, Gather, Pad, Pool, Reshape, Scale, Slice, Step


class Operands(NamedTuple):
    """The names that one step uses, and the shape and dtype of its input."""

    names: Names
    shape: Shape
    dtype: str


class Formatter:
    """Formats the steps of a system that has only its pooling layer.

    A subclass lists its other steps in `step_types`, and overrides the method for each.
    """

    comment_prefix = "#"
    reuses_names = False  # Whether every step may assign its output to `y`.
    step_types: tuple[type[Step], ...] = ()

    def supports_step(self, step: Step, dtype: str) -> bool:
        """Return whether the system has an op for `step` on a tensor of `dtype`."""
        return isinstance(step, self.step_types)

    def format_step(self, step: Step, operands: Operands) -> str:
        """Return the source code of a supported `step`."""
        match step:
            case Pool():
                return self.format_pool(step, operands)
            case Pad():
                return self.format_pad(step, operands)
            case Slice():
                return self.format_slice(step, operands)
            case Gather():
                return self.format_gather(step, operands)
            case Scale():
                return self.format_scale(step, operands)
            case Clamp():
                return self.format_clamp(step, operands)
            case Reshape():
                return self.format_reshape(step, operands)

    def join_steps(self, fragments: list[str], dtype: str) -> str:
        """Return the program that consists of the formatted steps in `fragments`."""
        return "\n".join(fragments)

    def format_pool(self, step: Pool, operands: Operands) -> str:
        exporter = EXPORTERS[step.layer.system]
        return exporter.format_source(step.layer, operands.dtype, operands.names)

    def format_pad(self, step: Pad, operands: Operands) -> str:
        raise NotImplementedError

    def format_slice(self, step: Slice, operands: Operands) -> str:
        raise NotImplementedError

    def format_gather(self, step: Gather, operands: Operands) -> str:
        raise NotImplementedError

    def format_scale(self, step: Scale, operands: Operands) -> str:
        raise NotImplementedError

    def format_clamp(self, step: Clamp, operands: Operands) -> str:
        raise NotImplementedError

    def format_reshape(self, step: Reshape, operands: Operands) -> str:
        raise NotImplementedError


ALL_STEP_TYPES = (Pad, Slice, Gather, Scale, Clamp, Reshape)


def get_flat_values(array: Array) -> list[float]:
    """Return the elements of `array` in C order, with each integral one as an int."""
    return [
        round_if_integral(value) if abs(value) > 0.5 else value for value in array.ravel().tolist()
    ]
