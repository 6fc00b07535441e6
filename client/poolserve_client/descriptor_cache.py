"""Builds the descriptor of a plain operation such as `max_pool`, once for each set of arguments."""

import functools
import operator
from typing import Any

from .core.descriptor import Descriptor

_COMMON_FIELDS = (
    "window",
    "stride",
    "padding",
    "dilation",
    "rounding",
    "output_size",
    "layout",
    "clamp",
)


def _create_descriptor(reduction: str, *common_args: Any, **reduction_args: Any) -> Descriptor:
    return Descriptor(
        reduction=reduction, **dict(zip(_COMMON_FIELDS, common_args, strict=True)), **reduction_args
    )


@functools.lru_cache(maxsize=1024, typed=True)
def _get_cached_descriptor(
    reduction: str, *common_args: Any, common_args_repr: str = "", **reduction_args: Any
) -> tuple[Descriptor, list[tuple[int, tuple[object, ...], str]]]:
    """Return the descriptor, and the index, value and repr of each tuple in `common_args`.

    `common_args_repr` only extends the cache key.
    """
    if _has_tensor((*common_args, *reduction_args.values())):
        raise TypeError("a tensor hashes by its identity, but its value may change")
    descriptor = _create_descriptor(reduction, *common_args, **reduction_args)
    return descriptor, [
        (index, value, repr(value))
        for index, value in enumerate(common_args)
        if isinstance(value, tuple)
    ]


def _has_tensor(value: object) -> bool:
    return (
        any(map(_has_tensor, value)) if isinstance(value, tuple) else hasattr(value, "__dlpack__")
    )


def get_descriptor(reduction: str, *common_args: Any, **reduction_args: Any) -> Descriptor:
    try:
        descriptor, cached_tuples = _get_cached_descriptor(
            reduction, *common_args, **reduction_args
        )
    except TypeError:  # A list, an array or a tensor is not a key.
        return _create_descriptor(reduction, *common_args, **reduction_args)
    # typed=True does not apply inside tuples, where True == 1 == 1.0 and 0.0 == -0.0.
    for index, cached_value, cached_repr in cached_tuples:
        value = common_args[index]
        is_identical = value is cached_value or all(map(operator.is_, value, cached_value))
        if not is_identical and repr(value) != cached_repr:
            key = repr(common_args)
            return _get_cached_descriptor(
                reduction, *common_args, common_args_repr=key, **reduction_args
            )[0]
    return descriptor
