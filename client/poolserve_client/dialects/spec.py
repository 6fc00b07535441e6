"""`OpSpec`: the properties of an op that are known before it has an input."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from ..core.descriptor import Descriptor, Layout
from ..core.geometry import is_channels_last
from .common import Unpooling

# Takes an `InputSpec` and the op's parameters, which are keyword-only. It raises
# InvalidArgumentError for a parameter, a shape or a dtype that the system rejects.
Converter = Callable[..., Descriptor | Unpooling]

REQUIRED = inspect.Parameter.empty  # The value in `OpSpec.defaults` of a required parameter.


class OpKind(Enum):
    POOL = auto()  # The converter returns a Descriptor.
    UNPOOL = auto()  # The converter returns an Unpooling.


@dataclasses.dataclass(frozen=True)
class OpSpec:
    """One op of a system.

    Attributes:
        converter: Translates the op's parameters. Its signature defines their names and defaults.
        layout: The default input layout.
        layout_param: The parameter that selects the layout, if the op has one.
        kind: Whether the op pools or unpools.
        ranks: The supported numbers of spatial axes.
        is_batch_optional: Whether the op accepts an input without a batch axis.
        keep_dims_param: The parameter without which the output has no spatial axes, if any.
        aliases: Other names of the op, such as the name of its class.
        enums: For each enum parameter, the names of its members in numerical order.
        ignored_params: Parameters that the system accepts, and that do not affect the result.
    """

    converter: Converter
    layout: Layout
    layout_param: str | None = None
    kind: OpKind = OpKind.POOL
    ranks: tuple[int, ...] = (2,)
    is_batch_optional: bool = False
    keep_dims_param: str | None = None
    aliases: tuple[str, ...] = ()
    enums: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    ignored_params: tuple[str, ...] = ()

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """The default of each parameter, or `REQUIRED`, in declaration order."""
        parameters = inspect.signature(self.converter).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    def is_channels_last(self, params: Iterable[tuple[str, object]]) -> bool:
        """Return whether the op takes a channels-last input, given its (name, value) `params`."""
        for name, value in params:
            if name == self.layout_param and value is not None:
                return str(value).upper().endswith(("C", "LAST"))
        return is_channels_last(self.layout)
