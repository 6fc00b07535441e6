"""The comparison of one node of model A with its partner in model B."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from poolserve_client import InvalidArgumentError, PoolError
from poolserve_client.core.dtypes import INTEGER_RANGES, Shape

from ..counterexample import Counterexample
from ..differences import Difference
from ..inspection import NodeReport, inspect_node
from ..readers.common import Node
from ..readers.steps import Scale
from ..runtime_differences import get_counterpart
from ..semantics import format_shape
from . import drift
from .blocks import ResolvedBlock
from .fixes import Fix, find_fix


@dataclasses.dataclass(frozen=True)
class PairReport:
    """The comparison of node `a` of model A with its partner `b` in model B."""

    a: NodeReport
    b: NodeReport
    difference: Difference | None = None
    counterexample: Counterexample | None = None  # One channels-first plane. `actual` is B's.
    fix: Fix | None = None
    notes: tuple[Difference, ...] = ()
    problem: str | None = None  # Why the pair is not checked.

    @property
    def status(self) -> Literal["agrees", "differs", "not checked"]:
        return "not checked" if self.problem else "differs" if self.difference else "agrees"


def compare_pair(a: Node, b: Node, *, follows_drift: bool, has_legacy_syntax: bool) -> PairReport:
    """Compare `a` and `b` on the input of `a`, so that one drift is not reported at later layers.

    Args:
        a: The node of model A.
        b: The node of model B.
        follows_drift: Whether an earlier difference explains different input sizes.
        has_legacy_syntax: Whether B is a Caffe file with `layers` blocks.
    """
    report = PairReport(inspect_node(a), inspect_node(b))
    try:
        lhs, rhs = _resolve_blocks(a, b)
        report = _compare_blocks(report, lhs, rhs, has_legacy_syntax)
        report = _compare_inputs(report, lhs, rhs, follows_drift)
        if report.difference:
            _check_neighbors(a, b, report.difference.rule)
        elif all(_get_stored_dtype(node) in INTEGER_RANGES for node in (a, b)):
            report = dataclasses.replace(report, difference=_compare_quantization(lhs, rhs))
    except PoolError as error:
        return PairReport(report.a, report.b, problem=str(error))
    return report


@contextlib.contextmanager
def _label_errors(label: str) -> Iterator[None]:
    try:
        yield
    except PoolError as error:
        raise InvalidArgumentError(f"in {label}, {error}", error.field) from error


def _make_block(node: Node) -> ResolvedBlock:
    """Return the block of `node` on its own input. Raise PoolError if it cannot be checked."""
    layer = node.make_layer()
    node.get_static_shape()
    if layer.is_unpooling:
        raise InvalidArgumentError("an unpooling depends on indices, which are not compared")
    sizes = tuple(size for size in node.block.input_sizes if isinstance(size, int))
    if len(sizes) < len(node.block.input_sizes):
        raise InvalidArgumentError(f"the size of {node.block.input_name} is unknown")
    return ResolvedBlock(node, layer, sizes)


def _resolve_blocks(a: Node, b: Node) -> tuple[ResolvedBlock, ResolvedBlock]:
    """Return both blocks on the input of `a`, unless they have different ranks."""
    with _label_errors("A"):
        lhs = _make_block(a)
        lhs.check_input()
    with _label_errors("B"):
        own_rhs = _make_block(b)
        rank = min(len(lhs.sizes), len(own_rhs.sizes))
        lhs, rhs = _drop_unit_axes(lhs, rank), _drop_unit_axes(own_rhs, rank)
        if len(lhs.sizes) == len(rhs.sizes):
            rhs = dataclasses.replace(rhs, sizes=lhs.sizes)
        try:
            rhs.check_input()
        except PoolError:  # That is a difference only if the layer is valid in its own model.
            own_rhs.check_input()
    return lhs, rhs


def _drop_unit_axes(block: ResolvedBlock, rank: int) -> ResolvedBlock:
    """Reduce `block` to `rank` axes if possible: TFLite has no 1-D pooling."""
    candidates = (axis for axis, size in enumerate(block.sizes) if size == 1)
    unit_axes = tuple(itertools.islice(candidates, len(block.sizes) - rank))
    return dataclasses.replace(
        block, sizes=_remove_axes(block.sizes, unit_axes), unit_axes=unit_axes
    )


def _remove_axes(sizes: Sequence[object], axes: tuple[int, ...]) -> Shape:
    return tuple(
        size for axis, size in enumerate(sizes) if axis not in axes and isinstance(size, int)
    )


def _compare_blocks(
    report: PairReport, lhs: ResolvedBlock, rhs: ResolvedBlock, has_legacy_syntax: bool
) -> PairReport:
    notes = list(_find_node_notes(report, lhs.node, rhs.node))
    if len(lhs.sizes) != len(rhs.sizes):
        if drift.are_equal_when_flattened(lhs, rhs):
            return dataclasses.replace(report, notes=tuple(notes))
        detail = f"the number of spatial axes is {len(lhs.sizes)} in A, but {len(rhs.sizes)} in B"
        return dataclasses.replace(report, difference=Difference("rank", detail))
    compared, difference = (lhs, rhs), drift.find_drift(lhs, rhs)
    if difference:
        in_context = drift.add_context(lhs, rhs)
        remaining_difference = drift.find_drift(*in_context)
        if remaining_difference is None:
            reason = "the activation before or after the pooling removes the difference"
            notes.append(difference._replace(detail=f"{difference.detail}; {reason}"))
        if remaining_difference is None or remaining_difference.rule != difference.rule:
            compared, difference = in_context, remaining_difference
    runtime_layer = get_counterpart(rhs.layer)
    if not difference and runtime_layer and report.b.runtime_difference and lhs.layer != rhs.layer:
        compared = compared[0], dataclasses.replace(compared[1], layer=runtime_layer)
        if difference := drift.find_drift(*compared):
            difference = difference._replace(detail=f"in ONNX Runtime, {difference.detail}")
    if not difference:
        return dataclasses.replace(report, notes=(*notes, *drift.find_numeric_notes(lhs, rhs)))
    return dataclasses.replace(
        report,
        difference=difference,
        counterexample=drift.find_counterexample(*compared, difference.rule),
        fix=find_fix(lhs, rhs, has_legacy_syntax),
        notes=tuple(notes),
    )


def _check_neighbors(a: Node, b: Node, rule: str) -> None:
    """Raise InvalidArgumentError if an op that is not modeled may remove a difference in `rule`."""
    for label, block in zip("AB", (a.block, b.block), strict=True):
        if rule == "reduction" and block.follows_power:
            message = f"in {label}, it follows a power, and may be part of an Lp pooling"
            raise InvalidArgumentError(message, "op")
        if rule != "reduction" and block.opaque_neighbor:
            reason = f"{block.opaque_neighbor} next to it cannot be read"
            raise InvalidArgumentError(
                f"the layers differ ({rule}), but in {label}, {reason}", "op"
            )


def _compare_inputs(
    report: PairReport, lhs: ResolvedBlock, rhs: ResolvedBlock, follows_drift: bool
) -> PairReport:
    """Add a difference between the input shapes, as a note if another difference is reported."""
    a, b = lhs.node, rhs.node
    details = []
    is_same_rank = len(lhs.sizes) == len(rhs.sizes)
    if is_same_rank and lhs.sizes != _remove_axes(b.block.input_sizes, rhs.unit_axes):
        a_sizes, b_sizes = (format_shape(node.block.input_sizes) for node in (a, b))
        details.append(f"the spatial size is {a_sizes} in A, but {b_sizes} in B")
    counts = a.channel_count, b.channel_count
    has_other_channels = all(isinstance(count, int) for count in counts) and counts[0] != counts[1]
    if has_other_channels:
        details.append(f"the channel count is {counts[0]} in A, but {counts[1]} in B")
    if not details:
        return report
    detail = "; ".join(details)
    if report.difference or (follows_drift and not has_other_channels):
        note = Difference("input shape", f"{detail}; both are compared on the input of A")
        return dataclasses.replace(report, notes=(note, *report.notes))
    detail += "; the cause is the input of the model or an earlier layer that is no pooling"
    return dataclasses.replace(report, difference=Difference("input shape", detail))


def _get_stored_dtype(node: Node) -> str | None:
    """Return the integer dtype also for a float op between a dequantization and a quantization."""
    first, second = node.quantization
    return first.dtype if first and second else node.dtype


def _compare_quantization(lhs: ResolvedBlock, rhs: ResolvedBlock) -> Difference | None:
    """Compare integer blocks that agree in float32. Raise PoolError if they may round unequally."""
    a, b = lhs.node, rhs.node
    for name, first, second in zip(
        ("input", "output"), a.quantization, b.quantization, strict=True
    ):
        if first and second and not first.is_equivalent(second):
            return Difference("quantization", f"the {name} is {first} in A, but {second} in B")
    kernels = [f"{node.system} {node.op} on {_get_stored_dtype(node)}" for node in (a, b)]
    has_other_scales = len({sum(isinstance(s, Scale) for s in x.steps) for x in (lhs, rhs)}) > 1
    if not lhs.pooling.is_max and (kernels[0] != kernels[1] or has_other_scales):
        reason = f"the integer rounding of {kernels[0]} in A may differ from {kernels[1]} in B"
        raise InvalidArgumentError(f"the layers agree in float32, but {reason}", "dtype")
    return None


def _find_node_notes(report: PairReport, a: Node, b: Node) -> Iterator[Difference]:
    a_dtype, b_dtype = map(_get_stored_dtype, (a, b))
    if a_dtype != b_dtype:
        yield Difference("dtype", f"{a_dtype} in A and {b_dtype} in B; compared in float32")
    for label, node in zip("AB", (report.a, report.b), strict=True):
        if node.runtime_difference:
            yield Difference("onnxruntime", f"in {label}, {node.runtime_difference}")
        if node.gives_indices:
            yield Difference("indices", f"the indices output of {label} is not compared")
