"""The graph of a Caffe network definition, in the TEST phase."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from poolserve_client.core import validation

from .. import shapes
from ..common import Model, Overrides, SymbolicShape
from ..dataflow import Graph, Operation, Tensor
from . import layers
from .prototxt import Message, parse_prototxt

_DTYPE = "float32"  # A prototxt does not record the precision.


def read_model(path: Path, overrides: Overrides) -> Model:
    """Return the pooling layers of a `.prototxt` file, with shapes inferred from its inputs."""
    net = parse_prototxt(path.read_bytes())
    net_layers: list[Message] = net.get("layer", []) + net.get("layers", [])
    if not net_layers:
        raise ValueError("it has no `layer` or `layers` block")
    if any("layer" in layer for layer in net_layers):
        raise ValueError("it has the format of 2013: convert it with upgrade_net_proto_text")
    graph = Graph()
    blobs: dict[str, Tensor] = {}  # An in-place layer replaces the entry of its blob.

    def add_inputs(names: list[str], declared_shapes: Iterator[SymbolicShape]) -> None:
        for name in names:
            shape = overrides.get_shape(name, next(declared_shapes, None))
            blobs[name] = Tensor(name, shape, _DTYPE)
            graph.inputs.append(blobs[name])

    add_inputs(net.get("input", []), _read_net_input_shapes(net))
    for layer in filter(_is_in_test_phase, net_layers):
        if not layer.get("bottom"):
            add_inputs(layer.get("top", []), _read_data_shapes(layer))
            continue
        add_inputs([name for name in layer["bottom"] if name not in blobs], iter(()))
        for operation in _read_operations(layer, [blobs[name] for name in layer["bottom"]]):
            for tensor in operation.outputs:
                if tensor.has_unknown_size:
                    tensor.shape = overrides.get_shape(tensor.name, tensor.shape)
                blobs[tensor.name] = tensor
            graph.add_operation(operation)
    return graph.build_model()._replace(has_legacy_syntax="layers" in net)


def _read_operations(layer: Message, inputs: list[Tensor]) -> Iterator[Operation]:
    name, op = str(layer.get_value("name", "")), str(layer.get_value("type"))
    tops, input_shape = layer.get("top", []), inputs[0].shape
    if layers.get_type(layer) == "silence":  # It only marks a blob as unused.
        return
    is_slice = layers.get_type(layer) == "slice"
    if is_slice and input_shape and (slices := layers.read_slices(layer, input_shape)):
        for top, effect in zip(tops, slices, strict=True):
            output = Tensor(top, shapes.apply_effect(effect, input_shape), _DTYPE)
            yield Operation(name, op, inputs, [output], effect)
        return
    layer_effect = layers.read_effect(layer, inputs)
    shape = layers.infer_shape(layer, layer_effect, inputs)
    yield Operation(name, op, inputs, [Tensor(top, shape, _DTYPE) for top in tops], layer_effect)


def _is_in_test_phase(layer: Message) -> bool:
    included = [rule.get_value("phase", "TEST") for rule in layer.get("include", [])]
    is_excluded = {"phase": ["TEST"]} in layer.get("exclude", [])
    return (not included or "TEST" in included) and not is_excluded


def _read_blob_shape(message: Message) -> SymbolicShape:
    return validation.parse_ints("dim", tuple(message.get("dim", ())))


def _read_net_input_shapes(net: Message) -> Iterator[SymbolicShape]:
    yield from map(_read_blob_shape, net.get("input_shape", []))
    dims = validation.parse_ints("input_dim", tuple(net.get("input_dim", ())))
    yield from (dims[index : index + 4] for index in range(0, len(dims), 4))


def _read_data_shapes(layer: Message) -> Iterator[SymbolicShape]:
    """Yield the declared shapes of the tops of a layer without bottoms."""
    for params_name in ("input_param", "dummy_data_param"):
        declared_shapes = list(
            map(_read_blob_shape, layer.get_message(params_name).get("shape", []))
        )
        yield from itertools.cycle(declared_shapes)  # A single shape applies to every top.
    fields = Message()
    for params_name in ("data_param", "image_data_param", "memory_data_param", "transform_param"):
        fields |= layer.get_message(params_name)
    sizes = [
        fields.get_value("crop_size") or fields.get_value(name) or fields.get_value(f"new_{name}")
        for name in ("height", "width")
    ]
    if all(sizes):
        yield (fields.get_value("batch_size", "?"), fields.get_value("channels", "?"), *sizes)
