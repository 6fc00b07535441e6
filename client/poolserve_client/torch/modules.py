"""`replace_pooling`, which changes the class of each pooling module to a subclass of it.

The module stays the same object, so its hooks, its attributes and all references to it are kept.
"""

import copy
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ..core.errors import make_invalid_argument_error
from ..dialects import SYSTEMS, find_op
from ..dialects.spec import OpKind
from ..layers import create_layer
from . import executors
from .executors import get_executor_name
from .functional import pool_serialized, unpool_serialized
from .serialization import serialize_pooling

if TYPE_CHECKING:
    from ..client import Client

Model = TypeVar("Model", bound=nn.Module)

_OPS_BY_CLASS = {
    getattr(nn, name): op for name in nn.modules.pooling.__all__ if (op := find_op("torch", name))
}


def replace_pooling(model: Model, client: "Client | None" = None) -> Model:
    """Make every max, average, Lp, adaptive and unpooling module of `model` use poolserve.

    Any other module is left as it is, as is one whose `forward` is overridden. A second call
    changes the client.

    Args:
        model: The module to modify in place. It may itself be a pooling module.
        client: The `Client` to pool through. None, which requires `poolserve.torch`, pools locally.

    Returns:
        `model`.

    Raises:
        InvalidArgumentError: An argument or a module's parameter has an invalid type. `model` is
            then unchanged.
    """
    if not isinstance(model, nn.Module):
        reason = "must be a torch.nn.Module"
        raise make_invalid_argument_error("model", type(model).__name__, reason)
    get_executor_name(client)
    replacements = [
        (module, subclass, _serialize_module(module, subclass._op))
        for module in model.modules()
        if "forward" not in vars(module) and (subclass := _get_subclass(module.__class__))
    ]
    for module, subclass, pooling in replacements:
        module.__class__ = subclass
        module._client, module._pooling = client, pooling
    return model


class _ReplacedModule(nn.Module):  # type: ignore[misc]
    """The first base class of a replaced module's class. The second is `_original_class`."""

    _original_class: ClassVar[type]
    _op: ClassVar[str]
    _client: "Client | None"
    _pooling: str

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in SYSTEMS["torch"][self._op].defaults:
            self._pooling = _serialize_module(self, self._op)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        local_provider = executors.local_provider if self._client is None else None
        return _allocate_module, (self._original_class, local_provider), self.__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        memo[id(self._client)] = self._client  # The copy shares the client's connections.
        module = memo[id(self)] = _allocate_module(self._original_class)
        module.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return module


class _ReplacedPooling(_ReplacedModule):
    return_indices = False

    def forward(self, input: Tensor) -> Any:
        executor = get_executor_name(self._client)
        return pool_serialized(input, self._pooling, executor, self.return_indices)


class _ReplacedUnpooling(_ReplacedModule):
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]

    def forward(
        self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Any:
        shape = None
        if output_size is not None:
            if not torch.compiler.is_compiling():  # Dynamo cannot trace PyTorch's validation.
                window_params = self.kernel_size, self.stride, self.padding
                nn.functional._unpool_output_size(input, *window_params, output_size)
            rank = len(self.kernel_size)
            shape = [*input.shape[:-rank], *output_size[-rank:]]
        executor = get_executor_name(self._client)
        return unpool_serialized(input, indices, self._pooling, executor, shape)


@functools.cache
def _get_subclass(module_class: Any) -> Any:
    """Return the class that replaces `module_class`, or None if its modules stay as they are."""
    if issubclass(module_class, _ReplacedModule):
        return module_class
    for torch_class, op in _OPS_BY_CLASS.items():
        if issubclass(module_class, torch_class) and module_class.forward is torch_class.forward:
            is_unpooling = SYSTEMS["torch"][op].kind is OpKind.UNPOOL
            bases = _ReplacedUnpooling if is_unpooling else _ReplacedPooling, module_class
            members = {"__module__": __name__, "_original_class": module_class, "_op": op}
            return type(f"Poolserve{module_class.__name__}", bases, members)
    return None


def _allocate_module(original_class: type, local_provider: object = None) -> Any:
    """Return an uninitialized replaced module.

    `local_provider` is unused: unpickling that argument imports `poolserve.torch`.
    """
    return object.__new__(_get_subclass(original_class))


def _serialize_module(module: object, op: str) -> str:
    """Return the serialized layer of `module`, whose attributes are the parameters of `op`."""
    names = SYSTEMS["torch"][op].defaults
    params = {name: getattr(module, name) for name in names if hasattr(module, name)}
    return serialize_pooling(create_layer("torch", op, params))
