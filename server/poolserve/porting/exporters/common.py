"""The candidate type, and the parameter and formatting helpers that the exporters share."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from poolserve_client import Layer, layer
from poolserve_client.core.geometry import Axis, compute_same_padding
from poolserve_client.dialects import SYSTEMS

from ..candidates import Axes
from ..semantics import ResolvedPooling

Params = dict[str, Any]

_QUANTIZATION_PARAMS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")


class ReductionFamily(Enum):
    """Selects an op of a system. A system without a norm uses its average for NORM."""

    MAX = auto()
    AVERAGE = auto()
    NORM = auto()


class Names(NamedTuple):
    """The names of an op's input and output, and of the op itself, in source code."""

    input: str = "x"
    output: str = "y"
    op: str = "pool"


class Candidate(NamedTuple):
    """An op and its parameters, not yet verified against the source."""

    op: str
    required_params: Params  # The reduction, the windows and the layout. None values are omitted.
    optional_params: Params  # The rules on which systems differ. Default values are omitted.

    def make_layer(self, system: str) -> Layer:
        """Return the candidate as a layer of `system`."""
        defaults = SYSTEMS[system][self.op].defaults
        params = {name: value for name, value in self.required_params.items() if value is not None}
        overrides = {
            name: value for name, value in self.optional_params.items() if value != defaults[name]
        }
        return layer(system, self.op, **params, **overrides)


def generate_no_candidates(source: ResolvedPooling, family: ReductionFamily) -> Iterator[Candidate]:
    """Implement `generate_global_candidates` for a system without global or adaptive ops."""
    return iter(())


def get_plane_axes(axes: Axes) -> tuple[Axis, Axis]:
    """Return the height and width of `axes`. At another rank, the candidate fails verification."""
    return axes[max(len(axes) - 2, 0)], axes[-1]


def has_same_padding(axes: Axes, *, lower: bool = False) -> bool:
    """Return whether SAME padding, or SAME_LOWER if `lower`, equals the `pad_begin` of `axes`."""
    return all(
        axis.pad_begin
        == compute_same_padding(axis.input_size, axis.span, axis.stride, lower=lower)[0]
        for axis in axes
    )


def order_named_paddings(axes: Axes) -> tuple[str, str]:
    """Return SAME and VALID, with the one that is closer to the padding of `axes` first."""
    is_padded = any(axis.pad_begin or axis.pad_end for axis in axes)
    return ("SAME", "VALID") if is_padded else ("VALID", "SAME")


def get_adaptive_size(source: ResolvedPooling) -> int | tuple[int | None, ...]:
    """Return the `output_size` of an adaptive layer, with None where `source` has None."""
    size = source.descriptor.output_size
    return (
        size if isinstance(size, tuple) and None in size else collapse_uniform(source.output_sizes)
    )


def get_layout_name(source: ResolvedPooling) -> str:
    """Return the 2-D layout with the channel order of `source`."""
    return "NHWC" if source.channels_last else "NCHW"


def collapse_uniform(values: Iterable[int]) -> int | tuple[int, ...]:
    """Return one integer if all `values` are equal, and otherwise a tuple."""
    sizes = tuple(values)
    return sizes[0] if len(set(sizes)) == 1 else sizes


def make_arm_window_params(height_axis: Axis, width_axis: Axis) -> Params:
    """Return the stride and padding parameters of ACL and Arm NN for two axes."""
    return {
        "stride_x": width_axis.stride,
        "stride_y": height_axis.stride,
        "pad_left": width_axis.pad_begin or None,
        "pad_right": width_axis.pad_end or None,
        "pad_top": height_axis.pad_begin or None,
        "pad_bottom": height_axis.pad_end or None,
    }


def make_arm_quantization_params(source: ResolvedPooling) -> Params:
    """Return the quantization parameters of ACL and Arm NN for `source`."""
    quantization = source.descriptor.quantization
    return dict(vars(quantization)) if quantization else {}


def compute_fixed_divisor(source: ResolvedPooling) -> float:
    """Return the divisor of the middle window of `source`: the only possible constant divisor."""
    if 0 in source.output_sizes:
        return 1
    counts = source.count_taps([size // 2 for size in source.output_sizes])
    return round_if_integral(source.compute_divisor(counts))


def round_if_integral(value: float) -> float:
    """Return `value` as an int if it is within 1e-12 of one, and otherwise unchanged."""
    return round(value) if abs(value) < 2**53 and abs(value - round(value)) < 1e-12 else value


def get_ordered_params(layer: Layer) -> Params:
    """Return the parameters of `layer` in the order in which its op declares them."""
    params = dict(layer.params)
    return {name: params[name] for name in layer.spec.defaults if name in params}


def format_keyword_arguments(params: Params) -> str:
    """Format `params` as Python keyword arguments, each preceded by a comma."""
    return "".join(f", {name}={format_python_literal(value)}" for name, value in params.items())


def format_python_literal(value: object) -> str:
    """Format `value` as Python source code, with a tuple as a list."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_python_literal, value))}]"
    if str(value).lower().lstrip("+-") in ("inf", "infinity"):  # A layer may hold it as a string.
        return f'float("{value}")'
    return f'"{value}"' if isinstance(value, str) else repr(value)


def format_cpp_literal(value: object) -> str:
    """Format `value` for C++ or the protobuf text format."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def pop_quantization_comments(params: Params) -> list[str]:
    """Remove the quantization from `params` and return it as comments: C++ sets it on tensors."""
    names = [name for name in params if name in _QUANTIZATION_PARAMS]
    return [f"// tensor {name.replace('_', ' ')}: {params.pop(name)}" for name in names]
