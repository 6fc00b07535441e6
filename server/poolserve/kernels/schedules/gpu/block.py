"""A GPU block's threads, and the assignment of outputs to them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from ...context import CodegenContext, Coordinates, KernelAbi, Merge, State, product, unravel
from ...ir import Condition, Int, Pointer, Type, Value, are_equal, ceil_div, if_then
from ...schedule_config import GpuSchedule
from ...spec import KernelSpec


class GpuAbi(KernelAbi, Protocol):
    """The thread operations of a block. A real GPU and the host emulation both provide them."""

    block_index: Value

    def iterate_threads(self, block_threads: Int) -> Iterator[Int]:
        """Run the loop body once for each thread of the block, with the thread's index."""

    def reduce_in_groups(
        self, block_threads: Int, group_size: int, reduce: Callable[[Int], State], merge: Merge
    ) -> Iterator[tuple[Int, State]]:
        """Yield each group's index, with `reduce(thread_index)` merged over its threads."""

    def get_shared_memory(self, byte_offset: Int, type: Type) -> Pointer: ...

    def copy_vector(self, target: Pointer, source: Pointer) -> None:
        """Copy 16 aligned bytes. The copy may complete as late as `synchronize_block`."""

    def synchronize_block(self) -> None: ...


class WorkItem(NamedTuple):
    """One thread tile of outputs."""

    plane: Int
    coordinates: Coordinates  # Of the tile's first output.
    vector_index: Int  # Along the channels.
    is_valid: Condition


class GpuContext(CodegenContext):
    """The context of a kernel that accesses global memory directly."""

    abi: GpuAbi
    schedule: GpuSchedule

    def __init__(self, kernel: KernelSpec, abi: GpuAbi) -> None:
        super().__init__(kernel, abi)
        self.is_planar = are_equal(self.channels, 1) is True

    def get_input_strides(self) -> Sequence[Int]:
        """Return the distance between input elements along depth, height and width."""
        return compute_dense_strides([axis.input_extent for axis in self.axes], self.channels)

    def get_output_strides(self) -> Sequence[Int]:
        return compute_dense_strides([axis.output_extent for axis in self.axes], self.channels)

    def get_work_item(self, index: Int, vector_count: Int) -> WorkItem:
        """Return work item `index` of this block, where a pixel has `vector_count` items.

        Adjacent threads take `channel_group_size` vectors and then move to the next tile, so that
        the windows of a block overlap and its repeated loads hit the L1 cache.
        """
        tile = self.schedule.thread_tile
        tile_counts = [
            ceil_div(axis.output_extent, n) for axis, n in zip(self.axes, tile, strict=True)
        ]
        group = 1 if self.is_planar else self.channel_group_size
        counts = [self.planes, vector_count // group, *tile_counts, group]
        items_per_block = self.block_threads // self.schedule.threads_per_window
        index = self.abi.block_index * items_per_block + index
        plane, group_index, *tile_indices, rank = unravel(index, counts)
        coordinates = tuple(i * n for i, n in zip(tile_indices, tile, strict=True))
        return WorkItem(plane, coordinates, group_index * group + rank, index < product(counts))

    def iterate_work_items(self, vector_count: Int) -> Iterator[WorkItem]:
        """Run the loop body for the work item of each thread that has one."""
        for thread_index in self.abi.iterate_threads(self.block_threads):
            item = self.get_work_item(thread_index, vector_count)
            with if_then(item.is_valid):
                yield item


def compute_dense_strides(sizes: Sequence[Int], channels: Int) -> list[Int]:
    return [product([*sizes[axis + 1 :], channels]) for axis in range(len(sizes))]


def all_true(conditions: Sequence[Condition]) -> Condition:
    """Return the conjunction, as a Python bool if that is known at compile time."""
    result: Condition = True
    for condition in conditions:
        if condition is False:
            return False
        if condition is not True:
            result = condition if result is True else result & condition
    return result
