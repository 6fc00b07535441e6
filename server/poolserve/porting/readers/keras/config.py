"""The configuration of a Keras model, and the layer calls in it."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..archives import read_member
from ..common import SymbolicShape

Json = dict[str, Any]


class Reference(NamedTuple):
    """An output of one call of a layer."""

    layer_name: str
    call_index: int
    output_index: int
    shape: SymbolicShape | None = None  # Only Keras 3 stores it.


class Call(NamedTuple):
    """One call of a layer. A shared layer has several."""

    name: str
    class_name: str
    config: Json
    references: list[Reference]
    arguments: list[Any]  # The positional arguments after the first.
    keywords: Json


def load_config(path: Path) -> Json:
    """Return the model configuration in a `.keras`, an HDF5 or a JSON file."""
    if path.suffix.lower() == ".keras":
        with zipfile.ZipFile(path) as archive:
            text = read_member(archive, "config.json")
    elif path.suffix.lower() == ".json":
        text = path.read_bytes()
    else:
        import h5py  # type: ignore[import-untyped]

        with h5py.File(path, "r") as file:
            if "model_config" not in file.attrs:
                raise ValueError("it has weights but no model_config: save it with model.save")
            text = file.attrs["model_config"]
    config: Json = json.loads(text, object_hook=_decode_object)
    return config


def _decode_object(value: Json) -> Any:
    """Decode the plain values that Keras wraps in objects, and its references to tensors."""
    config: Any = value.get("config")
    match value.get("class_name"):
        case "__keras_tensor__":
            name, call_index, output_index = config["keras_history"]
            return Reference(name, call_index, output_index, read_shape(config["shape"]))
        case "__tuple__":
            return value["items"] if config is None else config["value"]
        case "__numpy__" | "__tensor__":
            return config["value"]
        case "__slice__":
            return config  # The case below has decoded it.
        case "__ellipsis__":
            return ...
        case None if value.keys() == {"start", "stop", "step"}:
            return slice(value["start"], value["stop"], value["step"])
    return value


def get_layers(config: Any) -> list[Json] | None:
    """Return the layers in the `config` of a model, or None if it is not a model."""
    layers = config if isinstance(config, list) else config.get("layers")  # A list before 2.2.3.
    return layers if isinstance(layers, list) else None


def read_shape(sizes: Any) -> SymbolicShape | None:
    """Return a list of integers and nulls as a shape, and any other value as None."""
    if not isinstance(sizes, list) or not all(isinstance(size, int | None) for size in sizes):
        return None
    return tuple("?" if size is None else size for size in sizes)


def read_input_shape(layer_config: Json) -> SymbolicShape | None:
    """Return the input shape that a layer declares."""
    return read_shape(layer_config.get("batch_shape", layer_config.get("batch_input_shape")))


def read_dtype(layer_config: Json) -> str | None:
    """Return the dtype in which a layer computes, if its configuration has one."""
    policy = layer_config.get("dtype")
    name = policy["config"].get("name") if isinstance(policy, dict) else policy
    return name.removeprefix("mixed_") if isinstance(name, str) else None


def find_references(value: Any) -> Iterator[Reference]:
    """Yield the references in a nested `value`. Keras 2 writes one as [name, call, output, ...]."""
    match value:
        case Reference():
            yield value
        case [str(name), int(call_index), int(output_index), *rest] if name != "_CONSTANT_VALUE":
            yield Reference(name, call_index, output_index)
            yield from find_references(rest)
        case list() | dict():
            for item in value.values() if isinstance(value, dict) else value:
                yield from find_references(item)


def read_calls(layer: Json) -> Iterator[Call]:
    """Yield the calls of a layer of a functional model."""
    for node in layer["inbound_nodes"]:
        if isinstance(node, dict):
            arguments, keywords = node["args"][1:], node["kwargs"]
        else:  # Keras 2 appends the keyword arguments to a reference.
            first_input = node if isinstance(node[0], str) else node[0]
            arguments, keywords = [], dict(*first_input[3:])
        references = list(find_references(node))
        yield Call(
            layer["name"], layer["class_name"], layer["config"], references, arguments, keywords
        )
