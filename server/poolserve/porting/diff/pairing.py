"""Sequence alignment of the pooling nodes of two models."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from poolserve_client import LimitExceededError, PoolError

from ..comparison import resolve_pooling
from ..readers.common import Node

IndexPair = tuple[int, int]

_MAX_NODE_PAIRS = 2000**2  # The alignment scores every pair of nodes.
_NOMINAL_SIZE = 256  # Replaces an unknown size, so that the reduction and the window are known.


class _Signature(NamedTuple):
    """The properties by which a node is recognized in another format, as text."""

    channel_count: str
    input_sizes: str
    reduction: str = ""
    window: str = ""
    output_sizes: str = ""


def pair_nodes(lhs: Sequence[Node], rhs: Sequence[Node]) -> list[IndexPair]:
    """Return the indices of corresponding nodes, in the order of `lhs`.

    The alignment keeps the order of the graph and pairs the most similar nodes, so a missing layer
    does not shift the later ones. Files list parallel branches in any order, so the nodes are also
    aligned after sorting those at one depth, and the better alignment is returned.
    """
    if len(lhs) * len(rhs) > _MAX_NODE_PAIRS:
        counts = f"{len(lhs)} and {len(rhs)} pooling nodes"
        raise LimitExceededError(f"{counts} exceed the limit of {_MAX_NODE_PAIRS} pairs", "model")
    lhs_signatures, rhs_signatures = (list(map(_make_signature, nodes)) for nodes in (lhs, rhs))
    scores = [[_score_similarity(a, b) for b in rhs_signatures] for a in lhs_signatures]
    alignments = (
        _align(range(len(lhs)), range(len(rhs)), scores),
        _align(_sort_by_depth(lhs, lhs_signatures), _sort_by_depth(rhs, rhs_signatures), scores),
    )
    return sorted(max(alignments, key=lambda pairs: sum(scores[i][j] for i, j in pairs)))


def _make_signature(node: Node) -> _Signature:
    signature = _Signature(str(node.channel_count), _format_sizes(node.block.input_sizes))
    shape = [size if isinstance(size, int) else _NOMINAL_SIZE for size in node.shape or ()]
    with contextlib.suppress(PoolError):
        resolved = resolve_pooling(node.make_layer(), shape, "float32")
        is_global = all(axis.is_global for axis in resolved.axes)
        return signature._replace(
            reduction=str(resolved.descriptor.reduction),
            window="global" if is_global else _format_sizes([a.window for a in resolved.axes]),
            output_sizes=_format_sizes(resolved.output_sizes),
        )
    return signature


def _format_sizes(sizes: Sequence[object]) -> str:
    """Omit sizes of 1, because TFLite computes a 1-D pooling in two dimensions."""
    return str([size for size in sizes if size != 1])


def _score_similarity(lhs: _Signature, rhs: _Signature) -> int:
    """Return a positive score: any pair is better than two nodes without a partner."""
    return 1 + sum(a == b for a, b in zip(lhs, rhs, strict=True)) ** 2


def _sort_by_depth(nodes: Sequence[Node], signatures: Sequence[_Signature]) -> list[int]:
    return sorted(range(len(nodes)), key=lambda i: (nodes[i].block.depth, signatures[i]))


def _align(rows: Sequence[int], columns: Sequence[int], scores: list[list[int]]) -> list[IndexPair]:
    """Return the pairs of `rows` and `columns` with the highest total score (Needleman-Wunsch)."""
    # totals[i][j] is the best score of rows[i:] and columns[j:].
    totals = [[0] * (len(columns) + 1) for _ in range(len(rows) + 1)]
    for i, j in itertools.product(reversed(range(len(rows))), reversed(range(len(columns)))):
        paired_total = scores[rows[i]][columns[j]] + totals[i + 1][j + 1]
        totals[i][j] = max(paired_total, totals[i + 1][j], totals[i][j + 1])
    pairs, i, j = [], 0, 0
    while i < len(rows) and j < len(columns):
        if totals[i][j] == scores[rows[i]][columns[j]] + totals[i + 1][j + 1]:
            pairs.append((rows[i], columns[j]))
            i, j = i + 1, j + 1
        elif totals[i][j] == totals[i + 1][j]:
            i += 1
        else:
            j += 1
    return pairs
