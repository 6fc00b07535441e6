"""`convert_to_sequence`: the shortest equivalent of a layer in the ops of another system."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from poolserve_client.arrays import as_host_array
from poolserve_client.core import validation
from poolserve_client.core.dtypes import DTYPES, Array, Shape, get_dtype_name
from poolserve_client.core.errors import make_invalid_argument_error
from poolserve_client.job import Pooling
from poolserve_client.layers import as_pooling

from ..comparison import (
    compare,
    describe_transposition,
    find_numeric_differences,
    resolve_pooling,
)
from ..conversion import make_not_portable_error, reject_unpooling
from ..counterexample import find_counterexample
from ..differences import Difference
from ..exporters import EXPORTERS
from ..runtime_differences import describe_runtime_differences, find_runtime_difference
from ..search import find_best_matches
from ..semantics import ResolvedPooling
from . import formatters
from .rewriting import generate_all_matches
from .search import Match
from .steps import Scale, Step, is_strided_slice


@dataclasses.dataclass(frozen=True)
class OpSequence:
    """Ops of one system that together compute a pooling on one input shape and dtype.

    `str()` returns source code that reads `x` and produces `y`, both in the layout of the ops.

    Attributes:
        system: The name of the system.
        steps: The ops, in order. Exactly one is a pooling layer.
        shape: The input shape, in the layout of the converted pooling.
        is_batched: Whether the first axis of `shape` is the batch, which may have any size.
        dtype: The name of the input dtype.
        transpose: The ops take `x.transpose(transpose)`.
        differences: The remaining differences from the converted pooling, as in `compare`.
    """

    system: str
    steps: tuple[Step, ...]
    shape: Shape
    is_batched: bool
    dtype: str
    transpose: tuple[int, ...]
    differences: tuple[Difference, ...]

    def run(self, x: Any) -> Array:
        """Return the result of the ops on `x`. Both have the layout of the converted pooling.

        Raises:
            InvalidArgumentError: If `x` has another dtype, or another shape but for its batch size.
        """
        array = as_host_array("x", x)
        is_same_shape = array.shape[self.is_batched :] == self.shape[self.is_batched :]
        if not is_same_shape or get_dtype_name(array.dtype) != self.dtype:
            reason = f"of {array.dtype} must be {self.dtype} with the shape {self.shape}"
            raise make_invalid_argument_error("x", array.shape, reason)
        array = array.astype(DTYPES[self.dtype], copy=False).transpose(self.transpose)
        for step in self.steps:
            array = step.run(array)
        if array.ndim == len(self.transpose):
            array = array.transpose(np.argsort(self.transpose))
        return np.ascontiguousarray(array)

    def __str__(self) -> str:
        shape = tuple(self.shape[axis] for axis in self.transpose)
        return formatters.format_steps(self.system, self.steps, shape, self.dtype)


def convert_to_sequence(
    layer: Pooling, *, to: str, shape: Sequence[int | None], dtype: npt.DTypeLike = "float32"
) -> OpSequence:
    """Return the shortest sequence of another system's ops that computes the same pooled values.

    The sequence is one pooling layer and, as needed, ops that pad, slice, gather, scale, clamp or
    reshape. An ONNX sequence on which the specification and ONNX Runtime agree is preferred to a
    shorter one.

    Args:
        layer: The layer or descriptor to convert.
        to: The name of the target system.
        shape: The input shape, in the layout of `layer`. The batch size may be -1 or None.
        dtype: The input dtype.

    Raises:
        NotPortableError: If no such sequence is equivalent. It describes the closest single layer.
        PoolError: If an argument is invalid, or `layer` rejects the input.
    """
    system = validation.parse_choice("to", to, EXPORTERS)
    layer, shape = as_pooling("layer", layer), validation.parse_input_shape(shape)
    reject_unpooling(layer, system, shape)
    source = resolve_pooling(layer, shape, dtype)
    if sequence := find_sequence(source, system):
        return sequence
    matches = find_best_matches(source, system)
    difference = matches[0].difference or Difference("output axes", f"{system} cannot drop an axis")
    counterexample = find_counterexample(source, matches) if matches[0].difference else None
    raise make_not_portable_error(f"sequence of {system} ops", shape, difference, counterexample)


def find_sequence(source: ResolvedPooling, system: str) -> OpSequence | None:
    """Return the best sequence of the ops of `system` that computes `source`, or None."""
    ranked_matches: dict[_Rank, Match] = {}
    for match in generate_all_matches(source, system):
        if formatters.supports_steps(system, match.steps, source.dtype):
            rank = _rank_match(match)
            ranked_matches.setdefault(rank, match)
            if rank <= _Rank(step_count=2):  # A single layer is generated first, if there is one.
                break
    if not ranked_matches:
        return None
    return _make_sequence(source, system, ranked_matches[min(ranked_matches)])


class _Rank(NamedTuple):
    """The sort key of a match: lower is better."""

    depends_on_runtime: bool = False
    step_count: int = 1
    has_strided_slice: bool = False  # Most of the layer's outputs are then discarded.
    has_factor_tensor: bool = False


def _rank_match(match: Match) -> _Rank:
    return _Rank(
        find_runtime_difference(match.pooling) is not None,
        len(match.steps),
        any(map(is_strided_slice, match.steps)),
        any(isinstance(step, Scale) and step.axis_factors for step in match.steps),
    )


def _make_sequence(source: ResolvedPooling, system: str, match: Match) -> OpSequence:
    layer, order = match.pooling.pooling, source.get_transpose_to(match.pooling.pooling)
    if len(match.steps) == 1:
        differences = list(
            compare(source.pooling, layer, shape=source.shape, dtype=source.dtype).differences
        )
    else:
        differences = find_numeric_differences(source, match.pooling)
        if source.channels_last != match.pooling.channels_last:
            differences.insert(0, describe_transposition(source, match.pooling, order))
        if detail := describe_runtime_differences(source, match.pooling):
            differences.append(Difference("onnxruntime", detail))
    return OpSequence(
        system,
        tuple(match.steps),
        source.shape,
        source.is_batched,
        source.dtype,
        order,
        tuple(differences),
    )
