"""The graph of a Keras model, with its nested models expanded."""

import collections
from pathlib import Path
from typing import Any

from .. import shapes
from ..common import Model, Overrides, SymbolicShape
from ..dataflow import Graph, Operation, Tensor
from . import config, layers
from .config import Call, Json, Reference


def read_model(path: Path, overrides: Overrides) -> Model:
    """Return the pooling layers of a `.keras`, an HDF5 or a JSON file."""
    model = config.load_config(path)
    if not config.get_layers(model["config"]):
        raise ValueError(
            f"class {model['class_name']} stores no layers, unlike a Sequential or functional model"
        )
    builder = _GraphBuilder(overrides)
    for tensor in builder.add_model(model["config"], "", None):
        tensor.is_output = True
    return builder.graph.build_model()


class _GraphBuilder:
    def __init__(self, overrides: Overrides) -> None:
        self.graph = Graph()
        self._overrides = overrides
        self._uses_stored_shapes = True  # False once an override contradicts an input's shape.

    def add_model(self, model: Any, prefix: str, inputs: list[Tensor] | None) -> list[Tensor]:
        """Add the layers of `model`, and return its outputs. `inputs` is None at the top level."""
        if "input_layers" in model:
            return self._add_functional_model(model, prefix, inputs)
        for layer in config.get_layers(model) or ():
            layer_config = layer["config"]
            stored_shape = config.read_shape((layer.get("build_config") or {}).get("input_shape"))
            is_input_layer = layer["class_name"] == "InputLayer"
            name = layer_config["name"] if "name" in layer_config else layer["class_name"]
            if inputs is None:
                input_name = name if is_input_layer else "input"
                inputs = [self._add_input(input_name, layer, stored_shape)]
            self._complete_shape(inputs[0], stored_shape)
            if not is_input_layer:
                call = Call(prefix + name, layer["class_name"], layer_config, [], [], {})
                inputs = self._add_call(call, inputs, output_count=1)
        return inputs or []

    def _add_functional_model(
        self, model: Json, prefix: str, inputs: list[Tensor] | None
    ) -> list[Tensor]:
        layers_by_name = {layer["name"]: layer for layer in model["layers"]}
        input_names = [item.layer_name for item in config.find_references(model["input_layers"])]
        if inputs is None:
            inputs = [self._add_input(name, layers_by_name[name], None) for name in input_names]
        # The outputs of each completed call, by layer name.
        results = {name: [[tensor]] for name, tensor in zip(input_names, inputs, strict=False)}
        calls = [call for layer in model["layers"] for call in config.read_calls(layer)]
        output_references = list(config.find_references(model["output_layers"]))
        references = [*output_references, *(item for call in calls for item in call.references)]
        call_counts = collections.Counter(call.name for call in calls)
        first_indices, output_counts = dict[str, int](), dict[str, int]()
        for name, call_index, output_index, _ in references:
            # Some versions of Keras number the calls of a nested model from 1.
            first_index = call_index + 1 - max(call_counts[name], 1)
            first_indices[name] = max(first_indices.get(name, 0), first_index)
            output_counts[name] = max(output_counts.get(name, 1), output_index + 1)

        def find_tensor(reference: Reference) -> Tensor | None:
            name, call_index, output_index, _ = reference
            index, outputs = call_index - first_indices[name], results.get(name, [])
            return outputs[index][output_index] if index < len(outputs) else None

        while (
            calls
        ):  # A later call of a shared layer can depend on layers that are listed after it.
            deferred_calls: list[Call] = []
            for call in calls:
                tensors = [tensor for item in call.references if (tensor := find_tensor(item))]
                follows_deferred_call = deferred_calls and deferred_calls[-1].name == call.name
                if len(tensors) < len(call.references) or follows_deferred_call:
                    deferred_calls.append(call)
                    continue
                for tensor, reference in zip(tensors, call.references, strict=True):
                    self._complete_shape(tensor, reference.shape)
                earlier_results = results.setdefault(call.name, [])
                suffix = f"#{len(earlier_results) + 1}" if earlier_results else ""
                named_call = call._replace(name=prefix + call.name + suffix)
                output_count = output_counts.get(call.name, 1)
                earlier_results.append(self._add_call(named_call, tensors, output_count))
            if len(deferred_calls) == len(calls):
                raise ValueError(f"no layer produces the input of {calls[0].name!r}")
            calls = deferred_calls
        return [tensor for item in output_references if (tensor := find_tensor(item))]

    def _add_input(self, name: str, layer: Json, stored_shape: SymbolicShape | None) -> Tensor:
        layer_config = (config.get_layers(layer["config"]) or [layer])[0]["config"]
        declared_shape = config.read_input_shape(layer_config) or stored_shape
        shape = self._overrides.get_shape(name, declared_shape)
        self._uses_stored_shapes &= shapes.are_compatible(shape, declared_shape)
        self.graph.inputs.append(Tensor(name, shape, config.read_dtype(layer_config) or "float32"))
        return self.graph.inputs[-1]

    def _complete_shape(self, tensor: Tensor, stored_shape: SymbolicShape | None) -> None:
        if self._uses_stored_shapes:
            tensor.shape = shapes.merge_shapes(tensor.shape, stored_shape)

    def _add_call(self, call: Call, inputs: list[Tensor], output_count: int) -> list[Tensor]:
        if config.get_layers(call.config) is not None:
            return self.add_model(call.config, f"{call.name}/", inputs)
        dtype = config.read_dtype(call.config) or inputs[0].dtype
        # A layer casts its input to the dtype of its policy.
        typed_inputs = [Tensor(inputs[0].name, inputs[0].shape, dtype), *inputs[1:]]
        effect = layers.read_effect(call, typed_inputs)
        outputs = [Tensor(call.name, layers.infer_shape(call, effect, inputs), dtype)]
        outputs[0].is_non_negative = layers.has_non_negative_activation(call.config)
        outputs += [Tensor(f"{call.name}:{index}", None, dtype) for index in range(1, output_count)]
        for tensor in outputs:
            tensor.shape = self._overrides.get_shape(tensor.name, tensor.shape)
        self.graph.add_operation(Operation(call.name, layers.get_op(call), inputs, outputs, effect))
        return outputs
