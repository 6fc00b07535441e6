"""A pooling as JSON text, which a graph can hold and `torch.export.save` can store."""

import functools
import json
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..core.descriptor import Descriptor, Quantization
from ..core.errors import PoolError, make_invalid_argument_error
from ..job import Pooling
from ..layers import Layer, create_layer, layer


def serialize_pooling(pooling: Pooling) -> str:
    """Return the text that `parse_pooling` converts to an equal pooling.

    Raises InvalidArgumentError if `pooling` is not a Descriptor or a Layer.
    """
    if not isinstance(pooling, (Descriptor, Layer)):
        raise make_invalid_argument_error("pooling", pooling, "must be a Descriptor or a Layer")
    # Dynamo has to trace the reads of the fields, so that it guards on their values.
    serialize = _serialize if torch.compiler.is_dynamo_compiling() else _serialize_cached
    return serialize(pooling)


def _serialize(pooling: Pooling) -> str:
    if isinstance(pooling, Layer):
        params = _read_fields(dict(pooling.params))
        return _format_json({"system": pooling.system, "op": pooling.op, "params": params})
    return _format_json(_read_fields(pooling.get_changed_fields()))


def _read_fields(value: Any) -> Any:
    """Return `value` as JSON data. Under Dynamo, this makes each of its numbers a constant."""
    if isinstance(value, Quantization):
        value = vars(value)
    if isinstance(value, dict):
        return {name: _read_fields(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return [_read_fields(item) for item in value]
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _format_json(fields: dict[str, Any]) -> str:
    return json.dumps(fields)


_serialize_cached = functools.lru_cache(maxsize=1024)(_serialize)
# Dynamo calls these functions instead of tracing them.
torch.compiler.assume_constant_result(_format_json)
torch.compiler.assume_constant_result(layer)


@functools.lru_cache(maxsize=1024)
def parse_pooling(text: str) -> Pooling:
    """Return the validated pooling of `text`. Raise InvalidArgumentError if it is malformed."""
    try:
        fields = json.loads(text)
        if "system" in fields:
            return create_layer(**fields)
        if "quantization" in fields:
            fields["quantization"] = Quantization(**fields["quantization"])
        return Descriptor(**fields)
    except PoolError:
        raise
    except (ValueError, TypeError, AttributeError) as error:
        reason = f"is not a serialized Descriptor or Layer: {error}"
        raise make_invalid_argument_error("pooling", text, reason) from error
