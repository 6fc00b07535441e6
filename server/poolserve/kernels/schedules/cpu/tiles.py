"""Output tiles, and the scratch space and the sliding reduction that a CPU uses within them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...axes import SymbolicAxis, Taps
from ...context import CodegenContext, Coordinates, State, product, unravel
from ...ir import (
    Int,
    Variable,
    allocate_stack_array,
    are_equal,
    ceil_div,
    if_then,
    loop,
    maximum,
    minimum,
)
from ...reductions import Reduction
from ...spec import MAX_SLIDING_WINDOWS, SCRATCH_BYTES


class Tile(NamedTuple):
    """A rectangle of outputs in one depth slice, whose first is at (`top`, `left`)."""

    plane: Int
    depth_index: Int
    top: Int
    row_count: Int
    left: Int
    column_count: Int


def iterate_tiles(context: CodegenContext) -> Iterator[Tile]:
    """Yield this thread's tiles. `left` varies slowest, so that its set-up can be reused."""
    depth, height, width = (axis.output_extent for axis in context.axes)
    counts = [
        ceil_div(width, context.tile_width),
        context.planes,
        depth,
        ceil_div(height, context.tile_height),
    ]
    for item in context.abi.parallel_for(product(counts)):
        if are_equal(counts[0], 1) is True:
            indices: Coordinates = (0, *unravel(item, counts[1:]))
        else:
            indices = unravel(item, counts)
        column_tile, plane, depth_index, row_tile = indices
        top, left = row_tile * context.tile_height, column_tile * context.tile_width
        rows, columns = (
            minimum(height - top, context.tile_height),
            minimum(width - left, context.tile_width),
        )
        yield Tile(plane, depth_index, top, rows, left, columns)


class ScratchBuffer:
    """An array of partial reductions on the stack."""

    def __init__(self, reduction: Reduction, length: int | None = None, skew: Int = 0) -> None:
        types = [part.type for part in reduction.get_identity(1)]
        length = length or SCRATCH_BYTES // sum(type.byte_size for type in types)
        self._parts = [allocate_stack_array(type, length).add_offset(skew) for type in types]

    def load(self, offset: Int, lanes: int) -> State:
        return tuple(part.load(offset, lanes) for part in self._parts)

    def store(self, offset: Int, state: State) -> None:
        for part, value in zip(self._parts, state, strict=True):
            part.store(offset, value)


def prefetch_input(
    reduction: Reduction, plane: Int, coordinates: Coordinates, channel: Int, lanes: int
) -> None:
    offset = reduction.context.get_input_offset(plane, coordinates, channel)
    reduction.input.prefetch_ahead(offset, lanes)


def reduce_sliding_windows(
    reduction: Reduction,
    axis: SymbolicAxis,
    first: Int,
    count: Int,
    lanes: int,
    read: Callable[[Int], State],
) -> Iterator[tuple[Int, State]]:
    """Reduce `count` adjacent windows of stride 1 by van Herk's algorithm: three merges each.

    The windows have a common core. Extending it backwards gives each window's head, and a running
    merge forwards gives its tail. Nothing is subtracted, so a NaN affects only its own windows.
    """
    start, stop = axis.get_start(first), axis.get_stop(first)
    core_start = maximum(start + count - 1, 0)
    core = Taps(core_start, maximum(minimum(stop, axis.input_size) - core_start, 0))
    heads = ScratchBuffer(reduction, MAX_SLIDING_WINDOWS * lanes)
    head = Variable(reduction.fold(core, lanes, read))
    heads.store((count - 1) * lanes, head.get())
    for distance in loop(1, count):
        window = count - 1 - distance
        with if_then((start + window >= 0) & (start + window < axis.input_size)):
            head.set(reduction.merge(read(start + window), head.get()))
        heads.store(window * lanes, head.get())

    tail = Variable(reduction.get_identity(lanes))
    for window in loop(0, count):
        index = stop + window - 1
        with if_then((window > 0) & (index >= 0) & (index < axis.input_size)):
            tail.set(reduction.merge(tail.get(), read(index)))
        yield window, reduction.merge(heads.load(window * lanes, lanes), tail.get())
