"""`diff_models`, and its result."""

import dataclasses
from collections.abc import Mapping, Sequence

from ..inspection import ModelSource, NodeReport, inspect_node
from ..readers.common import Model
from ..readers.loading import check_override_names, load_model, parse_overrides
from .pairing import pair_nodes
from .pairs import PairReport, compare_pair


@dataclasses.dataclass(frozen=True)
class ModelDiff:
    """The result of `diff_models`."""

    pairs: tuple[PairReport, ...]
    only_in_a: tuple[NodeReport, ...]
    only_in_b: tuple[NodeReport, ...]

    @property
    def exit_code(self) -> int:
        """2 if a pair is not checked, 1 if one differs or a node has no partner, and else 0."""
        statuses = {pair.status for pair in self.pairs}
        if "not checked" in statuses:
            return 2
        return int("differs" in statuses or bool(self.only_in_a or self.only_in_b))


def diff_models(
    a: ModelSource,
    b: ModelSource,
    example_input: object = None,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Mapping[str, Sequence[int]] | None = None,
) -> ModelDiff:
    """Pair the pooling layers of two models, and find each difference with its fix in `b`.

    The arguments are as in `inspect_model`. A name in `dims` or `inputs` applies to each model
    that has it.

    Raises:
        InvalidArgumentError: If a model is not valid, or neither has a name in `dims` or `inputs`.
        OSError: If a file cannot be opened.
    """
    overrides = parse_overrides(dims, inputs)
    lhs, rhs = (load_model(source, example_input, overrides) for source in (a, b))
    check_override_names(overrides, lhs, rhs)
    return compare_models(lhs, rhs)


def compare_models(lhs: Model, rhs: Model) -> ModelDiff:
    """Return the differences between model A, `lhs`, and model B, `rhs`."""
    index_pairs = pair_nodes(lhs.nodes, rhs.nodes)
    only_in_a, only_in_b = (
        tuple(inspect_node(node) for index, node in enumerate(nodes) if index not in paired)
        for nodes, paired in (
            (lhs.nodes, {index for index, _ in index_pairs}),
            (rhs.nodes, {index for _, index in index_pairs}),
        )
    )
    pairs: list[PairReport] = []
    has_drift = False
    for lhs_index, rhs_index in index_pairs:
        a, b = lhs.nodes[lhs_index], rhs.nodes[rhs_index]
        follows_unpaired_node = a.block.depth != b.block.depth and bool(only_in_a or only_in_b)
        follows_drift = has_drift or follows_unpaired_node
        pairs.append(
            compare_pair(a, b, follows_drift=follows_drift, has_legacy_syntax=rhs.has_legacy_syntax)
        )
        has_drift |= pairs[-1].status != "agrees"
    return ModelDiff(tuple(pairs), only_in_a, only_in_b)
