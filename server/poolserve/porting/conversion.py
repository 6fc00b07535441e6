"""`convert`: the equivalent of a layer in another system."""

from collections.abc import Sequence

import numpy.typing as npt

from poolserve_client import InvalidArgumentError, Layer
from poolserve_client.core import validation
from poolserve_client.core.dtypes import Shape
from poolserve_client.job import Pooling
from poolserve_client.layers import as_pooling
from poolserve_client.operations import output_shape

from .comparison import resolve_pooling
from .counterexample import Counterexample, find_counterexample
from .differences import Difference
from .exporters import EXPORTERS
from .input_sizes import SizeProbe
from .runtime_differences import find_runtime_difference
from .search import find_best_matches, generate_matches
from .semantics import ResolvedPooling, format_shape

SEQUENCE_HINT = "; poolserve.convert_to_sequence looks for an equivalent sequence of several ops"


class NotPortableError(InvalidArgumentError):
    """No single layer, or no sequence of ops, of the target system gives the same result.

    `rule` names the difference and `detail` describes it. `counterexample` demonstrates it, and is
    None for an unpooling or for a window of millions of elements.
    """

    rule: str
    detail: str
    counterexample: Counterexample | None


def convert(
    layer: Pooling, *, to: str, shape: Sequence[int | None], dtype: npt.DTypeLike = "float32"
) -> Layer:
    """Return the layer of another system that computes the same pooled values on one input.

    A layer that is equivalent at every input size is preferred. If the system supports only another
    layout, the result takes the transposed input. `compare` lists every remaining difference.

    Args:
        layer: The layer or descriptor to convert.
        to: The name of the target system.
        shape: The input shape, in the layout of `layer`. The batch size may be -1 or None.
        dtype: The input dtype.

    Raises:
        NotPortableError: If no single layer of the target system is equivalent.
        PoolError: If an argument is invalid, or `layer` rejects the input.
    """
    system = validation.parse_choice("to", to, EXPORTERS)
    layer, shape = as_pooling("layer", layer), validation.parse_input_shape(shape)
    output_shape(shape, layer, dtype)
    if isinstance(layer, Layer) and layer.system == system:
        return layer
    reject_unpooling(layer, system, shape)
    source = resolve_pooling(layer, shape, dtype)
    if converted := find_equivalent_layer(source, system):
        return converted
    matches = find_best_matches(source, system)
    difference = matches[0].difference
    assert difference is not None
    counterexample = find_counterexample(source, matches)
    raise make_not_portable_error(
        f"{system} layer", shape, difference, counterexample, SEQUENCE_HINT
    )


def reject_unpooling(pooling: Pooling, system: str, shape: Shape) -> None:
    """Raise NotPortableError if `pooling` is an unpooling, whose indices each system defines."""
    if isinstance(pooling, Layer) and pooling.is_unpooling:
        difference = Difference("op", "unpooling is not converted")
        raise make_not_portable_error(f"{system} layer", shape, difference, None)


def find_equivalent_layer(source: ResolvedPooling, system: str) -> Layer | None:
    """Return the best of the layers that are equivalent to `source` on its shape, or None.

    An ONNX node on which the specification and ONNX Runtime agree ranks first, and then the layer
    that stays equivalent on the most input sizes.
    """
    if isinstance(source.pooling, Layer) and source.pooling.system == system:
        return source.pooling
    if find_best_matches(source, system)[0].difference:
        return None
    probe = SizeProbe(source)
    ranks: dict[Layer, tuple[bool, int]] = {}
    for layer, difference in generate_matches(source, system, probe.get_max_padded_axes()):
        if difference is None:
            depends_on_runtime = (
                find_runtime_difference(source.resolve_on_same_input(layer)) is not None
            )
            mismatch = probe.find_mismatch(layer)
            if not depends_on_runtime and mismatch is None:
                return layer
            size_rank = 0 if mismatch is None else 1 if mismatch.is_below_window else 2
            ranks[layer] = depends_on_runtime, size_rank
    return min(ranks, key=ranks.__getitem__)


def make_not_portable_error(
    subject: str,
    shape: Shape,
    difference: Difference,
    counterexample: Counterexample | None,
    hint: str = "",
) -> NotPortableError:
    """Return the error which says that no `subject`, such as "onnx layer", is equivalent."""
    message = f"no {subject} is equivalent on {format_shape(shape)} ({difference})"
    message += f"; for example, {counterexample}" if counterexample else ""
    error = NotPortableError(message + hint, "to")
    error.rule, error.detail, error.counterexample = *difference, counterexample
    return error
