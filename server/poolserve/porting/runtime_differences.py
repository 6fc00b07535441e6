"""Differences between ONNX Runtime and the ONNX specification on one node."""

import dataclasses

from poolserve_client import Layer
from poolserve_client.job import Pooling

from .differences import Difference, find_difference
from .search import find_best_matches
from .semantics import ResolvedPooling

_COUNTERPART_SYSTEMS = {"onnx": "onnxruntime", "onnxruntime": "onnx"}


def get_counterpart(pooling: Pooling) -> Layer | None:
    """Return the same node in the other ONNX system, or None if `pooling` is not an ONNX node."""
    if isinstance(pooling, Layer) and pooling.system in _COUNTERPART_SYSTEMS:
        return dataclasses.replace(pooling, system=_COUNTERPART_SYSTEMS[pooling.system])
    return None


def find_runtime_difference(node: ResolvedPooling) -> Difference | None:
    """Return how `node` differs in the other ONNX system, or None if it does not."""
    counterpart = get_counterpart(node.pooling)
    return find_difference(node, counterpart) if counterpart else None


def describe_runtime_differences(*nodes: ResolvedPooling) -> str:
    """Describe how each of `nodes` differs between the two ONNX systems. Empty if none does."""
    return ". ".join(dict.fromkeys(filter(None, map(_describe_node, nodes))))


def _describe_node(node: ResolvedPooling) -> str | None:
    counterpart = get_counterpart(node.pooling)
    if counterpart is None or (difference := find_difference(node, counterpart)) is None:
        return None
    system, own_system = counterpart.system, _COUNTERPART_SYSTEMS[counterpart.system]
    if find_best_matches(node, system)[0].difference:
        workaround = f"no {system} node gives the {own_system} result"
    else:
        workaround = f"converting to {system} gives a node with the {own_system} result"
    return f"{difference}; {workaround}"
