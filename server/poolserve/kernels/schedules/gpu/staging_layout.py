"""Where a block's tile of each buffer lies in shared memory.

Sizes may be Python integers or run-time values, so the heuristics and the kernel share this code.
The four axes are plane, depth, height and width. Axes after `split_axis` are whole, so the tile is
contiguous from `split_axis` inwards, and each index of the earlier axes is one segment.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...axes import SymbolicAxis
from ...buffer import STORAGE_TYPES
from ...ir import Int, ceil_div, minimum
from ...spec import GPU_ACCESS_BYTES, ComputeSpec, OpKind
from .block import compute_dense_strides


class BufferSpec(NamedTuple):
    slot: int
    dtype: str
    has_input_shape: bool  # If not, it has the output's shape.
    is_output: bool = False


class TileLayout(NamedTuple):
    """Each shared stride is congruent to the global one, so both sides of a copy align alike."""

    extents: Sequence[Int]
    global_strides: Sequence[Int]
    shared_strides: Sequence[Int]


class StagingLayout(NamedTuple):
    input: TileLayout
    output: TileLayout
    alignment: int  # In elements: one 16-byte vector of the narrowest buffer.
    byte_offsets: dict[int, Int]  # By buffer slot.
    byte_count: Int


def get_buffer_specs(compute: ComputeSpec) -> list[BufferSpec]:
    """Return the buffers that the reduction of `compute` accesses."""
    specs = [BufferSpec(1, compute.output_dtype, False, is_output=True)]
    if not (compute.kind is OpKind.SUM_GRAD_SCALE and compute.is_linear):
        specs.append(BufferSpec(0, compute.input_dtype, True))
    if compute.kind is OpKind.ARGMAX:
        specs.append(BufferSpec(2, "int64", False, is_output=True))
    elif compute.kind is OpKind.SUM_GRAD_SCALE:
        specs.append(BufferSpec(2, compute.input_dtype, False))
    elif compute.kind is OpKind.SUM_GRAD_ACCUMULATE and not compute.is_linear:
        specs.append(BufferSpec(2, compute.output_dtype, False))
    elif compute.kind is OpKind.MAX_GRAD:
        specs.append(BufferSpec(2, compute.input_dtype if compute.all_ties else "int64", True))
        if compute.all_ties or compute.magnitude_sign:
            specs.append(BufferSpec(3, compute.input_dtype, False))
    return specs


def compute_staging_layout(
    compute: ComputeSpec,
    axes: Sequence[SymbolicAxis],
    channels: Int,
    block_tile: Sequence[Int],
    split_axis: int,
) -> StagingLayout:
    """Lay out the buffers of a block that computes `block_tile` outputs along the four axes."""
    specs = get_buffer_specs(compute)
    alignment = GPU_ACCESS_BYTES // min(STORAGE_TYPES[spec.dtype].byte_size for spec in specs)

    def compute_tile_layout(sizes: Sequence[Int], extents: Sequence[Int]) -> TileLayout:
        extents = [*extents[: split_axis + 1], *sizes[split_axis:]]
        global_strides = compute_dense_strides([0, *sizes], channels)
        strides = global_strides.copy()
        for axis in reversed(range(split_axis)):
            length = extents[axis + 1] * strides[axis + 1]
            strides[axis] = length + ((global_strides[axis] - length) & (alignment - 1))
        return TileLayout(extents, global_strides, strides)

    planes, *counts = block_tile
    input_extents = [axis.count_inputs(n) for axis, n in zip(axes, counts, strict=True)]
    output_extents = [minimum(axis.output_extent, n) for axis, n in zip(axes, counts, strict=True)]
    input_layout = compute_tile_layout(
        [axis.input_extent for axis in axes], [planes, *input_extents]
    )
    output_layout = compute_tile_layout(
        [axis.output_extent for axis in axes], [planes, *output_extents]
    )
    byte_offsets: dict[int, Int] = {}
    byte_count: Int = 0
    for spec in specs:
        layout = input_layout if spec.has_input_shape else output_layout
        vector_count = ceil_div(layout.extents[0] * layout.shared_strides[0], alignment) + 1
        byte_offsets[spec.slot] = byte_count
        byte_count = byte_count + vector_count * alignment * STORAGE_TYPES[spec.dtype].byte_size
    return StagingLayout(input_layout, output_layout, alignment, byte_offsets, byte_count)
