"""Inlining of the local functions of an ONNX model."""

import copy
import graphlib
import itertools

import onnx
import onnx.inliner

from .graph import walk_graph, walk_nodes

FunctionKey = tuple[str, str, str]  # The domain, the name and the overload.


def index_functions(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    """Return the local functions of `model` by key."""
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def get_callee_key(node: onnx.NodeProto) -> FunctionKey:
    """Return the key of the function that `node` calls, if it is a call."""
    return node.domain, node.op_type, node.overload


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inline every function whose opsets match the model's. Raise CycleError on recursion.

    The inliner ignores attribute defaults, so they are first added to each call. Callers are
    inlined before their callees, because only then is it known which attributes a nested call sets.
    """
    functions = copy.deepcopy(index_functions(model))
    call_order = graphlib.TopologicalSorter[FunctionKey](dict.fromkeys(functions, ()))
    for caller_key, function in functions.items():
        for node, _ in walk_nodes(function.node):
            if get_callee_key(node) in functions:
                call_order.add(get_callee_key(node), caller_key)
    call_order.prepare()
    # The inliner rejects a model that merely contains a function of another opset.
    _set_functions(model, _select_compatible_functions(model))
    while ready_keys := call_order.get_ready():
        bodies = [walk_nodes(function.node) for function in model.functions]
        for node, _ in itertools.chain(walk_graph(model.graph), *bodies):
            if callee := functions.get(get_callee_key(node)):
                _add_default_attributes(node, callee)
        model = onnx.inliner.inline_selected_functions(model, [key[:2] for key in ready_keys])
        call_order.done(*ready_keys)
    _set_functions(model, list(functions.values()))
    return model


def _set_functions(model: onnx.ModelProto, functions: list[onnx.FunctionProto]) -> None:
    del model.functions[:]
    model.functions.extend(functions)


def _select_compatible_functions(model: onnx.ModelProto) -> list[onnx.FunctionProto]:
    """Return the functions whose opset versions agree with the model's and with each other's."""
    versions = {opset.domain: opset.version for opset in model.opset_import}
    return [
        function
        for function in model.functions
        if all(versions.setdefault(o.domain, o.version) == o.version for o in function.opset_import)
    ]


def _add_default_attributes(call: onnx.NodeProto, function: onnx.FunctionProto) -> None:
    names = {attribute.name for attribute in call.attribute}
    call.attribute.extend(a for a in function.attribute_proto if a.name not in names)
