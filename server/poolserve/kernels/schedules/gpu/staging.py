"""Shared-memory staging: aligned 16-byte global accesses for any width and channel count.

A block copies its tile of each input to shared memory, runs a schedule there, and copies the
outputs back. The schedule sees only a context whose buffers and offsets are in shared memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...buffer import STORAGE_TYPES, TensorBuffer
from ...context import Coordinates, OutputSlice, product, unravel
from ...ir import (
    Int,
    Value,
    as_value,
    ceil_div,
    if_then,
    loop,
    maximum,
    minimum,
    select,
)
from ...spec import GPU_ACCESS_BYTES, KernelSpec
from .block import GpuAbi, GpuContext, WorkItem, all_true
from .staging_layout import BufferSpec, TileLayout, compute_staging_layout, get_buffer_specs

MAX_UNROLLED_COPIES = 16


class BlockTile(NamedTuple):
    """The part of a tensor that this block holds. Its extents are clipped to the tensor."""

    layout: TileLayout
    origins: Sequence[Int]
    extents: Sequence[Int]
    global_offset: Value  # Of the origin.
    shared_offset: Value

    def get_shared_offset(self, coordinates: Sequence[Int]) -> Int:
        relative = [index - origin for index, origin in zip(coordinates, self.origins, strict=True)]
        return self.shared_offset + _dot(relative, self.layout.shared_strides)


class StagedContext(GpuContext):
    def __init__(self, kernel: KernelSpec, abi: GpuAbi) -> None:
        super().__init__(kernel, abi)
        assert self.schedule.split_axis is not None
        self._split_axis = split_axis = self.schedule.split_axis
        output_extents = [self.planes, *(axis.output_extent for axis in self.axes)]
        requested = [
            self.tile_planes if split_axis == 0 else 1,
            self.tile_depth,
            self.tile_height,
            self.tile_width,
        ]
        self._block_tile = [*requested[: split_axis + 1], *output_extents[split_axis + 1 :]]
        self._layout = compute_staging_layout(
            self.compute, self.axes, self.channels, self._block_tile, split_axis
        )
        counts = [ceil_div(output_extents[i], self._block_tile[i]) for i in range(split_axis + 1)]
        output_ranges: list[tuple[Int, Int]] = []
        input_ranges: list[tuple[Int, Int]] = []
        for axis, index in enumerate(unravel(abi.block_index, counts)):
            start = index * self._block_tile[axis]
            stop = minimum(start + self._block_tile[axis], output_extents[axis])
            output_ranges.append((start, stop))
            input_ranges.append(
                self.axes[axis - 1].get_input_range(start, stop - 1) if axis else (start, stop)
            )
        self._input_tile = self._locate_tile(self._layout.input, input_ranges)
        self._output_tile = self._locate_tile(self._layout.output, output_ranges)

    def get_buffer(self, slot: int, dtype: str, *, read_only: bool = False) -> TensorBuffer:
        byte_offset = self._layout.byte_offsets.get(slot, 0)  # Other slots are never accessed.
        memory = self.abi.get_shared_memory(byte_offset, STORAGE_TYPES[dtype])
        return TensorBuffer(memory, dtype, self.target)

    def get_input_offset(self, plane: Int, coordinates: Sequence[Int], channel: Int) -> Int:
        return self._input_tile.get_shared_offset([plane, *coordinates]) + channel

    def get_input_strides(self) -> Sequence[Int]:
        return self._layout.input.shared_strides[1:]

    def get_output_strides(self) -> Sequence[Int]:
        return self._layout.output.shared_strides[1:]

    def get_output_slice(
        self, plane: Int, coordinates: Coordinates, channel: Int, lanes: int
    ) -> OutputSlice:
        offset = self._output_tile.get_shared_offset([plane, *coordinates]) + channel
        return OutputSlice(offset, lanes, plane, coordinates, channel)

    def get_work_item(self, index: Int, vector_count: Int) -> WorkItem:
        thread_tile = (1, *self.schedule.thread_tile)
        counts = list(map(ceil_div, self._block_tile, thread_tile))
        *tile_indices, vector_index = unravel(index, [*counts, vector_count])
        offsets = [i * n for i, n in zip(tile_indices, thread_tile, strict=True)]
        is_valid = all_true(
            [offsets[i] < self._output_tile.extents[i] for i in range(self._split_axis + 1)]
        )
        plane, *coordinates = (
            a + b for a, b in zip(self._output_tile.origins, offsets, strict=True)
        )
        return WorkItem(plane, tuple(coordinates), vector_index, is_valid)

    def copy_inputs(self) -> None:
        self._copy([spec for spec in get_buffer_specs(self.compute) if not spec.is_output])

    def copy_outputs(self) -> None:
        self._copy([spec for spec in get_buffer_specs(self.compute) if spec.is_output])

    def _locate_tile(self, layout: TileLayout, ranges: Sequence[tuple[Int, Int]]) -> BlockTile:
        """Return the tile that covers `ranges` on the divided axes, and all of the others."""
        origins: list[Int] = [0] * len(layout.extents)
        extents = list(layout.extents)
        for axis, (start, stop) in enumerate(ranges):
            origins[axis], extents[axis] = start, maximum(minimum(stop - start, extents[axis]), 0)
        offset = as_value(_dot(origins, layout.global_strides), self.index_type)
        return BlockTile(layout, origins, extents, offset, offset & (self._layout.alignment - 1))

    def _copy(self, specs: Sequence[BufferSpec]) -> None:
        for thread_index in self.abi.iterate_threads(self.block_threads):
            # Vectors come first, since their loads are asynchronous and overlap the others.
            for copies_vectors in (True, False):
                for spec in specs:
                    self._copy_buffer(spec, thread_index, copies_vectors)

    def _copy_buffer(self, spec: BufferSpec, thread_index: Int, copies_vectors: bool) -> None:
        """Copy each segment's aligned vectors, or else the elements before and after them."""
        tile, axis = (
            self._input_tile if spec.has_input_shape else self._output_tile,
            self._split_axis,
        )
        layout, lanes = tile.layout, GPU_ACCESS_BYTES // STORAGE_TYPES[spec.dtype].byte_size
        global_memory = (
            super().get_buffer(spec.slot, spec.dtype, read_only=not spec.is_output).memory
        )
        # The copy aligns global offsets itself, and a host test may supply any base address.
        global_memory = global_memory._replace(is_aligned=self.target.is_ptx)
        shared_memory = self.get_buffer(spec.slot, spec.dtype).memory
        length = tile.extents[axis] * layout.global_strides[axis]
        max_length = layout.extents[axis] * layout.global_strides[axis]
        copies_per_segment = maximum(max_length // lanes, 1) if copies_vectors else 2 * lanes
        counts = [*layout.extents[:axis], copies_per_segment]
        for first in loop(0, product(counts), self.block_threads, unroll=MAX_UNROLLED_COPIES):
            *segment, index = unravel(first + thread_index, counts)
            global_start = tile.global_offset + _dot(segment, layout.global_strides)
            shared_start = tile.shared_offset + _dot(segment, layout.shared_strides)
            head_length = -global_start & (lanes - 1)
            if copies_vectors:
                offset = head_length + index * lanes
                is_inside = offset + lanes <= length
            else:
                aligned_length = maximum(length - head_length, 0) & -lanes
                offset = select(head_length > index, 0, aligned_length) + index
                is_inside = offset < length
            with if_then(
                all_true([is_inside, *(i < n for i, n in zip(segment, tile.extents, strict=False))])
            ):
                source = global_memory.add_offset(global_start + offset)
                target = shared_memory.add_offset(shared_start + offset)
                if spec.is_output:
                    source, target = target, source
                if copies_vectors:
                    self.abi.copy_vector(target, source)
                else:
                    target.store(0, source.load(0))


def _dot(indices: Sequence[Int], strides: Sequence[Int]) -> Int:
    return sum(index * stride for index, stride in zip(indices, strides, strict=False))
