"""`Layer`: an op of one system, with that system's parameter names and values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from . import layer_parsing
from .core import validation
from .core.descriptor import Descriptor
from .core.dtypes import Shape
from .core.errors import InvalidArgumentError, make_invalid_argument_error
from .dialects import SYSTEMS, find_op, parse_op_name
from .dialects.common import InputSpec, Unpooling
from .dialects.spec import REQUIRED, OpKind, OpSpec

__all__ = ["Layer", "as_pooling", "create_layer", "layer", "parse_op_name"]

_PARAMETER_HINTS = {
    ("caffe", "ceil_mode"): "that field was never merged; use round_mode=CEIL or FLOOR"
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """An op and its parameters, created by `layer`. Its descriptor depends on the input.

    Layers are cache keys, and `params` is not validated until `resolve`. Equality therefore
    distinguishes `True`, `1` and `1.0`, and `0.0` from `-0.0`.
    """

    system: str
    op: str
    params: tuple[tuple[str, Any], ...]

    def __post_init__(self) -> None:
        self._key: str
        vars(self)["_key"] = f"{self.system} {self.op} {self.params!r}"

    @property
    def spec(self) -> OpSpec:
        return SYSTEMS[self.system][self.op]

    @property
    def is_unpooling(self) -> bool:
        return self.spec.kind is OpKind.UNPOOL

    def resolve(
        self, shape: Shape, dtype: str = "float32", *, needs_indices: bool = False
    ) -> Descriptor:
        """Return the descriptor that computes this layer on one input.

        Args:
            shape: The input shape, in the layer's layout.
            dtype: The name of the input dtype.
            needs_indices: Whether the operation uses the indices of the maxima.

        Raises:
            InvalidArgumentError: If the system rejects the parameters, `shape` or `dtype`, or if
                the op is an unpooling.
        """
        resolved = self.translate(shape, dtype, needs_indices=needs_indices)
        if isinstance(resolved, Unpooling):
            raise make_invalid_argument_error(
                "op", self.op, "is an unpooling op: pass it to unpool"
            )
        return resolved

    def translate(
        self, shape: Shape, dtype: str, *, needs_indices: bool = False
    ) -> Descriptor | Unpooling:
        """Like `resolve`, but return an `Unpooling` for an unpooling op."""
        x = InputSpec(tuple(shape), dtype, needs_indices)
        return self.spec.converter(x, **dict(self.params))

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Layer) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        params = "".join(f", {name}={value!r}" for name, value in self.params)
        return f"layer({self.system!r}, {self.op!r}{params})"


def layer(system: object, op: object = None, **params: object) -> Layer:
    """Create a layer from a system's op name and parameters, its source code, or its object.

    >>> layer("caffe", "Pooling", pool="AVE", kernel_size=3, stride=2)
    layer('caffe', 'Pooling', kernel_size=3, pool='AVE', stride=2)
    >>> layer("MaxPool2d(kernel_size=3, stride=2)")
    layer('torch', 'max_pool2d', kernel_size=3, stride=2)

    Args:
        system: The name of the system, in any letter case. It may be omitted if `op` implies it.
        op: The name of an op or of its class, in any letter case; the text of a layer, which is
            parsed and never evaluated; or a PyTorch module, a Keras layer or an ONNX node.
        **params: The op's parameters, which override those in `op`. docs/dialects.md lists them
            with their defaults.

    Returns:
        An immutable layer. The parameter values are validated when it is resolved for an input.

    Raises:
        InvalidArgumentError: If a name is unknown, the text is malformed or ambiguous, a required
            parameter is missing, or a value is not a number, a string, None or a list of them.
    """
    if op is None:
        system, op = (
            layer_parsing.split_system(system) if isinstance(system, str) else (None, system)
        )
    system = None if system is None else validation.parse_choice("system", system, SYSTEMS)
    if isinstance(op, str) and system and find_op(system, op):
        return create_layer(system, op, params)
    parsed = layer_parsing.parse_text(op) if isinstance(op, str) else layer_parsing.read_object(op)
    if parsed is None:
        reason = "must be text, or a pooling module, layer or node of PyTorch, Keras or ONNX"
        raise make_invalid_argument_error("op", op, reason)
    parsed = parsed._replace(params=parsed.params | params)
    return create_layer(*layer_parsing.bind_layer(parsed, system))


def create_layer(system: str, op: str, params: Mapping[str, object]) -> Layer:
    """Like `layer`, with `params` as a mapping, whose keys may include "system" and "op"."""
    system = validation.parse_choice("system", system, SYSTEMS)
    op = parse_op_name(system, op)
    spec = SYSTEMS[system][op]
    defaults = spec.defaults
    frozen_params = {}
    for name, value in params.items():
        if name in spec.ignored_params:
            continue
        if name not in defaults:
            hint = _PARAMETER_HINTS.get((system, name))
            hint = hint or validation.format_suggestions(name, defaults)
            message = f"{system} {op} has no parameter {name[:60]!r}: {hint}"
            raise InvalidArgumentError(message, name[:60])
        value = _check_value_type(name, layer_parsing.convert_value(value))
        members = spec.enums.get(name, ())
        is_member_number = type(value) in (int, float) and value in range(len(members))
        frozen_params[name] = (
            members[validation.parse_int(name, value)] if is_member_number else value
        )
    for name, default in defaults.items():
        if default is REQUIRED and name not in params:
            raise InvalidArgumentError(f"{system} {op} requires the parameter {name}", name)
    return Layer(system, op, tuple(sorted(frozen_params.items())))


def as_pooling(field: str, value: object) -> Descriptor | Layer:
    """Return `value`, or its layer if it is a framework's object or text that `layer` accepts.

    Raises:
        InvalidArgumentError: For `field`, if `value` has any other type.
    """
    if isinstance(value, (Descriptor, Layer)):
        return value
    if isinstance(value, str) or layer_parsing.read_object(value):
        return layer(value)
    raise make_invalid_argument_error(field, value, "must be a Descriptor or a Layer")


def _check_value_type(name: str, value: object) -> object:
    """Return `value` if it is a scalar or a nested tuple of scalars."""
    if isinstance(value, tuple):
        return tuple(_check_value_type(name, item) for item in value)
    if not isinstance(value, str | int | float | None):
        reason = "must be a number, a string or a list of them"
        raise make_invalid_argument_error(name, value, reason)
    return value
