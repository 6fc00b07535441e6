"""Reads and validates the --models file. docs/inference-protocol.md describes its keys."""

import contextlib
import dataclasses
import itertools
import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from poolserve_client.core import validation
from poolserve_client.core.descriptor import FIELD_DEFAULTS, Descriptor, Quantization
from poolserve_client.core.dtypes import Shape, get_dtype_name
from poolserve_client.core.errors import (
    InvalidArgumentError,
    PoolError,
    make_invalid_argument_error,
)
from poolserve_client.job import Operation, Pooling, create_job
from poolserve_client.layers import create_layer
from poolserve_client.limits import Limits, check_limits
from poolserve_client.transport.channel import read_file

from .models import FORWARD_OPERATIONS, Model, OpModel, find_op_model

_LAYER_KEYS = ("system", "op", "params")
_ENTRY_KEYS = (*_LAYER_KEYS, "pooling", "operation", "shapes", "dtypes")
_QUANTIZATION_KEYS = [field.name for field in dataclasses.fields(Quantization)]


def read_model_file(path: Path, limits: Limits) -> list[Model]:
    """Return the models in the TOML file at `path`.

    Raises InvalidArgumentError, naming the entry and the key, if one is invalid or over `limits`.
    """
    data = read_file("--models", path)
    with _prefix_errors(f"--models {path}"):
        try:
            document = tomllib.loads(data.decode())
        except ValueError as error:
            raise InvalidArgumentError(f"not valid TOML in UTF-8: {error}") from error
        entries = _parse_table("the file", document, ["models"], ["models"])["models"]
        models = []
        for name, entry in _parse_table("models", entries).items():
            with _prefix_errors(f"model {name[:60]!r}"):
                models.append(_parse_model(name, entry))
                _check_jobs(models[-1], limits)
        return models


@contextlib.contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except PoolError as error:
        raise InvalidArgumentError(f"{location}: {error}", error.field) from None


def _parse_table(
    field: str,
    value: object,
    known_keys: Collection[str] | None = None,
    required_keys: Collection[str] = (),
) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise make_invalid_argument_error(field, value, "must be a table")
    for key in value:
        if known_keys is not None and key not in known_keys:
            hint = validation.format_suggestions(key, known_keys)
            raise InvalidArgumentError(f"{field} has the unknown key {key[:60]!r}: {hint}", key)
    for key in required_keys:
        if key not in value:
            raise InvalidArgumentError(f"{field} requires the key {key!r}", key)
    return value


def _parse_model(name: str, value: object) -> Model:
    _check_name(name)
    entry = _parse_table("the entry", value, _ENTRY_KEYS, ["shapes"])
    pooling, operation = _parse_pooling(entry), Operation.POOL
    if "operation" in entry:
        choice = validation.parse_choice("operation", entry["operation"], FORWARD_OPERATIONS)
        operation = Operation(choice)
    elif not isinstance(pooling, Descriptor):
        operation = OpModel(pooling.system, pooling.op).operation
    shapes = tuple(map(_parse_shape, _parse_list("shapes", entry["shapes"])))
    dtype_names = _parse_list("dtypes", entry.get("dtypes", ["float32"]))
    with _prefix_errors("dtypes"):
        dtypes = tuple([get_dtype_name(str(dtype)) for dtype in dtype_names])
    return Model(name, pooling, operation, shapes, dtypes)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[\w./-]{1,200}", name):
        raise InvalidArgumentError("a name is 1 to 200 letters, digits and characters of _./-")
    try:
        op_model = find_op_model(name)
    except InvalidArgumentError:
        return
    raise InvalidArgumentError(f"the name is taken by the built-in model {op_model.name}")


def _parse_pooling(entry: dict[str, Any]) -> Pooling:
    if "pooling" not in entry:
        _parse_table("the entry", entry, required_keys=["system", "op"])
        params = _parse_table("params", entry.get("params", {}))
        return create_layer(entry["system"], entry["op"], params)
    for key in _LAYER_KEYS:
        if key in entry:
            raise make_invalid_argument_error(key, entry[key], "cannot be combined with pooling")
    fields = _parse_table("pooling", entry["pooling"], FIELD_DEFAULTS, ["reduction"])
    if "quantization" in fields:
        table = _parse_table("quantization", fields["quantization"], _QUANTIZATION_KEYS)
        fields["quantization"] = Quantization(**table)
    return Descriptor(**fields)


def _parse_list(key: str, value: object) -> list[object]:
    if not (isinstance(value, list) and value):
        raise make_invalid_argument_error(key, value, "must be a list with at least one item")
    return value


def _parse_shape(value: object) -> Shape:
    if not isinstance(value, list):
        reason = "each item must be a list of sizes, as in shapes = [[1, 64, 112, 112]]"
        raise make_invalid_argument_error("shapes", value, reason)
    return validation.parse_ints("shapes", tuple(value), minimum=1)


def _check_jobs(model: Model, limits: Limits) -> None:
    for shape, dtype in itertools.product(model.shapes, model.dtypes):
        with _prefix_errors(f"with {list(shape)} of shapes and {dtype} of dtypes"):
            check_limits(create_job(model.operation, model.pooling, shape, dtype), limits)
