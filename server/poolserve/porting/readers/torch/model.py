"""The graph of an exported PyTorch program."""

import collections
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from poolserve_client import InvalidArgumentError
from poolserve_client.core.dtypes import Array

from .. import shapes
from ..common import MAX_CONSTANT_ELEMENTS, Dimension, Model, Node, Overrides
from ..dataflow import Graph, Operation, Tensor
from ..steps import Step
from . import ops, sizes
from .archive import DTYPE_NAMES, Archive, Json

_BUILTIN_PREFIX = "torch.nn.modules."


def read_model(path: Path | io.BytesIO, overrides: Overrides) -> Model:
    """Return the pooling nodes of a `.pt2` file. A dynamic size defaults to the example input's."""
    with zipfile.ZipFile(path) as file:
        builder = _GraphBuilder(Archive(file), overrides)
        return builder.build_model()


def read_module(module: Any, example_input: object, overrides: Overrides) -> Model:
    """Return the pooling nodes of a `torch.nn.Module` for a tensor or a tuple of arguments."""
    import torch

    arguments = example_input if isinstance(example_input, tuple) else (example_input,)
    file = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.export.save(torch.export.export(module, arguments, strict=False), file)
    except Exception as error:  # The module's own code can raise anything.
        cause = str(error).strip().partition("\n")[0]
        message = f"torch.export cannot trace {type(module).__name__} on example_input: {cause}"
        raise InvalidArgumentError(message, "example_input") from error
    return read_model(file, overrides)


class _GraphBuilder:
    def __init__(self, archive: Archive, overrides: Overrides) -> None:
        self._archive, self._overrides, self._graph = archive, overrides, Graph()
        self._root: Json = archive.graph_module["graph"]
        self._input_names = [
            spec["user_input"]["arg"]["as_tensor"]["name"]
            for spec in archive.graph_module["signature"]["input_specs"]
            if "as_tensor" in spec.get("user_input", {}).get("arg", ())
        ]
        self._folded_constants: dict[Tensor, Array] = {}
        self._module_op_counts = collections.Counter[str]()  # By the path of a torch.nn module.
        self._example_symbols: dict[str, Dimension] = {}
        supplied_symbols: dict[str, Dimension] = dict(overrides.sizes)
        for name, meta in self._root["tensor_values"].items():
            example_shape = tuple(map(sizes.get_example_size, meta["sizes"]))
            self._example_symbols |= sizes.bind_symbols(name, meta["sizes"], example_shape)
            if name in overrides.shapes:
                shape = overrides.get_shape(name, example_shape) or ()
                supplied_symbols |= sizes.bind_symbols(name, meta["sizes"], shape)
        self._symbols = self._example_symbols | supplied_symbols

    def build_model(self) -> Model:
        """Return the pooling nodes of the graph and of its subgraphs."""
        tensors = self._add_graph(self._root)
        self._graph.inputs += [tensors[name] for name in self._input_names]
        model = self._graph.build_model()
        nodes = list(self._number_shared_modules(model.nodes))
        return model._replace(nodes=nodes, dimension_names=list(self._example_symbols))

    def _number_shared_modules(self, nodes: list[Node]) -> Iterator[Node]:
        """Name the later calls of a module NAME#2 and so on. A fix cannot replace such a module."""
        counts = collections.Counter[str]()
        for node in nodes:
            counts[node.name] += 1
            suffix = f"#{counts[node.name]}" if counts[node.name] > 1 else ""
            names = (node.name, *node.block.step_names)
            is_module = node.is_module and all(self._module_op_counts[n] == 1 for n in names)
            yield node._replace(
                name=node.name + suffix, is_module=is_module and not node.block.shared_step_names
            )

    def _read_size(self, size: Json) -> Dimension:
        if self._symbols == self._example_symbols:
            return sizes.get_example_size(size)
        return sizes.evaluate_size(size, self._symbols)

    def _add_graph(self, graph: Json) -> dict[str, Tensor]:
        tensors = {
            name: Tensor(
                name,
                tuple(map(self._read_size, meta["sizes"])),
                DTYPE_NAMES.get(meta["dtype"], "unsupported"),
            )
            for name, meta in graph["tensor_values"].items()
        }
        for name in _find_tensor_names(graph["outputs"]):
            tensors[name].is_output = True
        # The ops into which one Python function was decomposed have the same `torch_fn`.
        for function, group in itertools.groupby(graph["nodes"], _get_function_name):
            nodes = list(group)
            lp_op = re.search(r"\.(lp_pool\dd)$", function)
            if lp_op:
                self._add_lp_pool(lp_op[1], nodes, graph, tensors)
                continue
            for node in nodes:
                self._add_node(node, graph, tensors)
        return tensors

    def _add_node(self, node: Json, graph: Json, tensors: dict[str, Tensor]) -> None:
        call = self._read_call(node, graph, tensors)
        outputs = [tensors[name] for name in _find_tensor_names(node["outputs"])]
        if not outputs:  # An op such as an assertion only reads a size.
            return
        effect = None
        if call.inputs:
            effect = ops.read_effect(call)
            self._fold_constant(call, outputs[0])
        if isinstance(effect, Node):
            has_indices = any(_is_used(tensor, graph) for tensor in outputs[1:])
            effect = effect._replace(has_indices_output=has_indices)
        if isinstance(effect, Node | Step) and call.module_class.startswith(_BUILTIN_PREFIX):
            self._module_op_counts[call.name] += 1
        self._graph.add_operation(Operation(call.name, call.op, call.inputs, outputs, effect))

    def _add_lp_pool(
        self, op: str, nodes: list[Json], graph: Json, tensors: dict[str, Tensor]
    ) -> None:
        calls = [self._read_call(node, graph, tensors) for node in nodes]
        (node,) = [
            effect
            for call in calls
            if call.inputs and isinstance(effect := ops.read_effect(call), Node)
        ]
        outputs = [tensors[name] for name in _find_tensor_names(nodes[-1]["outputs"])]
        effect = ops.fuse_lp_pool(node, op, calls)
        self._module_op_counts[node.name] += 1
        self._graph.add_operation(Operation(node.name, op, calls[0].inputs, outputs, effect))

    def _read_call(self, node: Json, graph: Json, tensors: dict[str, Tensor]) -> ops.Call:
        op = re.sub(r"^torch\.ops\.aten\.(\w+?)_?\.\w+$", r"\1", node["target"])
        # Each entry of the stack is "key,path,class".
        module_entry = node["metadata"].get("nn_module_stack", "").rpartition(";")[2]
        module_path, _, module_class = module_entry.partition(",")[2].rpartition(",")
        name = next(_find_tensor_names(node["outputs"]), op)
        if module_path:
            is_builtin_module = module_class.startswith(_BUILTIN_PREFIX)
            name = module_path if is_builtin_module else f"{module_path}/{name}"
        arguments = {
            item["name"]: self._read_argument(item["arg"], graph) for item in node["inputs"]
        }
        input_names = list(_find_tensor_names([item["arg"] for item in node["inputs"]]))
        inputs = [tensors[input_name] for input_name in input_names]
        if op in ("mul", "div") and len(inputs) == 2:
            if op == "mul" and self._read_constant(inputs[0]) is not None:
                inputs.reverse()
            arguments["other"] = self._read_constant(inputs[1])
        if op == "index_select":
            arguments["index"] = self._read_constant(inputs[1])
        return ops.Call(name, op, arguments, inputs, module_class if module_path else "")

    def _read_constant(self, tensor: Tensor) -> Any:
        if tensor.producer is None:
            return self._archive.read_constant(tensor.name)
        return self._folded_constants.get(tensor)

    def _fold_constant(self, call: ops.Call, output: Tensor) -> None:
        """Record `output` if it is a reshaped constant or a product of constants."""
        if call.op not in (*ops.IDENTITY_OPS, "mul", "reshape", "unsqueeze", "view"):
            return
        element_count = shapes.multiply_sizes(output.shape or ())
        if not isinstance(element_count, int) or element_count > MAX_CONSTANT_ELEMENTS:
            return
        value = self._read_constant(call.inputs[0])
        factor = call.arguments.get("other", 1) if call.op == "mul" else 1
        if value is not None and isinstance(factor, int | float | np.ndarray):
            self._folded_constants[output] = np.reshape(
                value * factor, list(map(int, output.shape or ()))
            )

    def _read_argument(self, argument: Json, graph: Json) -> Any:
        ((kind, value),) = argument.items()
        match kind:
            case "as_none":
                return None
            case "as_float":  # An infinity is a string.
                return float(value)
            case "as_sym_ints":
                return [self._read_argument(item, graph) for item in value]
            case "as_sym_int":
                return self._read_argument(value, graph)
            case "as_name":
                return self._read_size(graph["sym_int_values"][value])
            case "as_graph":  # The body of an op such as cond, or of a no_grad block.
                self._add_graph(value["graph"])
        return value


def _get_function_name(node: Json) -> str:
    name: str = node["metadata"].get("torch_fn", "")
    return name


def _find_tensor_names(arguments: list[Json]) -> Iterator[str]:
    for argument in arguments:
        for tensor in argument.get("as_tensors", [argument.get("as_tensor")]):
            if tensor:
                yield tensor["name"]


def _is_used(tensor: Tensor, graph: Json) -> bool:
    arguments = [item["arg"] for node in graph["nodes"] for item in node["inputs"]]
    return tensor.is_output or tensor.name in _find_tensor_names(arguments)
