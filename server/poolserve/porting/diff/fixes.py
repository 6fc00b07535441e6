"""The code that makes a node of model B compute what its partner in model A does."""

import contextlib
import dataclasses
from collections.abc import Iterator

from poolserve_client import Descriptor, Layer
from poolserve_client.core.descriptor import Layout
from poolserve_client.core.dtypes import Shape
from poolserve_client.core.geometry import Axis, compute_geometry
from poolserve_client.dialects import tflite
from poolserve_client.job import Pooling
from poolserve_client.layers import create_layer

from ..conversion import NotPortableError
from ..readers import steps
from ..readers.common import Node
from ..runtime_differences import get_counterpart
from ..semantics import keep_spatial_axes
from ..sequence import OpSequence, convert_to_sequence
from ..sequence.formatters import supports_steps
from ..sequence.steps import Pad, Pool
from .blocks import DTYPE, ResolvedBlock, make_shape, replace_axes
from .drift import has_non_negative_input
from .source_code import format_layer, format_sequence


@dataclasses.dataclass(frozen=True)
class Fix:
    """Source code in the syntax of model B, to put in place of the nodes named in `replaces`."""

    code: str
    replaces: tuple[str, ...]
    layer: Layer | None  # None if the code is a sequence of ops.


def find_fix(lhs: ResolvedBlock, rhs: ResolvedBlock, has_legacy_syntax: bool) -> Fix | None:
    """Return the replacement of block `rhs` that equals `lhs`, or None if its system has none."""
    lhs_block, rhs_block = lhs.node.block, rhs.node.block
    has_steps_after = lhs_block.steps_after or rhs_block.steps_after
    if lhs_block.steps_before == rhs_block.steps_before != () and not has_steps_after:
        lhs, rhs = lhs.remove_steps(), rhs.remove_steps()  # Only the layers differ.
    node, sequence = rhs.node, _find_sequence(lhs, rhs) or _find_padded_sequence(lhs, rhs)
    if sequence is None:
        return None
    block = node.block
    replaces = (node.name, *(n for n in block.step_names if n not in block.shared_step_names))
    match sequence.steps:
        case [Pool(layer)]:
            if (name := layer.spec.keep_dims_param) is not None:
                params = dict(layer.params) | {name: node.keeps_spatial_axes}
                layer = create_layer(layer.system, layer.op, params)
            return Fix(format_layer(layer, node, has_legacy_syntax), replaces, layer)
    return Fix(format_sequence(sequence, node, has_legacy_syntax), replaces, None)


def _find_sequence(lhs: ResolvedBlock, rhs: ResolvedBlock) -> OpSequence | None:
    sequences = []
    for pooling, shape in _generate_sources(lhs, rhs):
        with contextlib.suppress(NotPortableError):
            sequences.append(
                convert_to_sequence(pooling, to=rhs.node.system, shape=shape, dtype=DTYPE)
            )
    return min(sequences, key=lambda sequence: len(sequence.steps), default=None)


def _find_padded_sequence(lhs: ResolvedBlock, rhs: ResolvedBlock) -> OpSequence | None:
    """Return the constant pad of `lhs` and then its layer, if no single pooling combines them."""
    match lhs.steps:
        case [steps.Pad(widths, value, "constant")] if not lhs.unit_axes and not rhs.unit_axes:
            layer_block = lhs.remove_steps()
        case _:
            return None
    sequence = _find_sequence(layer_block, dataclasses.replace(rhs, sizes=layer_block.sizes))
    if sequence is None or min(map(min, widths)) < 0:
        return None
    channels_last = rhs.node.channels_last
    pad = Pad(((0, 0), *widths, (0, 0)) if channels_last else ((0, 0), (0, 0), *widths), value)
    if not supports_steps(sequence.system, [pad], DTYPE):
        return None
    shape = _make_input_shape(rhs.node, lhs.sizes, channels_last)
    return dataclasses.replace(
        sequence, steps=(pad, *sequence.steps), shape=shape, transpose=tuple(range(len(shape)))
    )


def _make_input_shape(node: Node, sizes: Shape, channels_last: bool) -> Shape:
    """Return the shape with the spatial `sizes`, and the batch size and channel count of `node`."""
    counts = node.shape[0] if node.shape else 1, node.channel_count
    return make_shape(sizes, channels_last, *(n if isinstance(n, int) else 1 for n in counts))


def _generate_sources(lhs: ResolvedBlock, rhs: ResolvedBlock) -> Iterator[tuple[Pooling, Shape]]:
    """Yield the poolings that can replace `rhs`, with their input shapes, the preferred first."""
    node, descriptor = rhs.node, lhs.descriptor
    if descriptor is None:
        return
    # An activation after the pooling in one model may be fused into it in the other.
    lhs_activation, rhs_activation = lhs.node.block.activation, node.block.activation
    if lhs_activation and _get_fused_activation(rhs) == lhs_activation:
        descriptor = dataclasses.replace(descriptor, clamp=lhs_activation)
    elif rhs_activation and _get_fused_activation(lhs) == rhs_activation:
        descriptor = dataclasses.replace(descriptor, clamp=None)
    elif lhs.is_plain and rhs.input_sizes == lhs.sizes and _is_portable_source(lhs, rhs):
        # Unlike a descriptor, a layer is converted for every input size where that is possible.
        shape = _make_input_shape(node, lhs.sizes, lhs.node.channels_last)
        yield keep_spatial_axes(lhs.layer), shape
        return
    descriptor = _insert_unit_axes(descriptor, rhs)
    layout = Layout.CHANNELS_LAST if node.channels_last else Layout.CHANNELS_FIRST
    descriptor = dataclasses.replace(descriptor, layout=layout)
    shape = _make_input_shape(node, rhs.input_sizes, node.channels_last)
    if lhs.pooling.is_max and descriptor.count_padding and has_non_negative_input(lhs, rhs):
        yield dataclasses.replace(descriptor, count_padding=False), shape
    yield descriptor, shape


def _get_fused_activation(block: ResolvedBlock) -> tuple[float, float] | None:
    name = dict(block.layer.params).get("fused_activation_function")
    return tflite.ACTIVATIONS[name] if name else None


def _is_portable_source(lhs: ResolvedBlock, rhs: ResolvedBlock) -> bool:
    """Return whether converting the layer of `lhs` gives the layout and the results of `rhs`."""
    if rhs.layer.spec.layout_param and lhs.node.channels_last != rhs.node.channels_last:
        return False
    # An ONNX node would be returned as it is, even if ONNX Runtime computes it differently.
    return lhs.layer.system != rhs.node.system or get_counterpart(lhs.layer) is None


def _insert_unit_axes(descriptor: Descriptor, rhs: ResolvedBlock) -> Descriptor:
    if not rhs.unit_axes:
        return descriptor
    axes = list(compute_geometry(descriptor, make_shape(rhs.sizes, channels_last=False))[1].axes)
    for axis_index in rhs.unit_axes:
        axes.insert(axis_index, Axis(1, 1, 1))
    return replace_axes(descriptor, axes)
