"""A GPU has no exception flags, so a thread checks its own sums and repairs them afterwards."""

import contextlib
import copy
from collections.abc import Iterator

from ...context import product, unravel
from ...ir import BOOL, Variable, as_value, if_then, loop
from ...lowering import create_repair_spec
from ...reductions import Reduction, create_scaled_reduction
from .block import GpuContext, WorkItem, all_true


@contextlib.contextmanager
def repair_range_errors(
    context: GpuContext, reduction: Reduction, item: WorkItem, lanes: int
) -> Iterator[None]:
    """Run the block, which writes the outputs of `item`, and then repair their range errors."""
    if not context.compute.detects_range_errors:
        yield
        return
    reduction.is_in_range = is_in_range = Variable([as_value(True, BOOL)])
    yield
    repair_context = copy.copy(context)
    repair_context.compute = create_repair_spec(context.compute)
    counts = [*context.schedule.thread_tile, lanes]
    with if_then(~is_in_range.get()[0]):
        repair = create_scaled_reduction(repair_context)
        for index in loop(0, product(counts)):
            *offsets, lane = unravel(index, counts)
            coordinates = tuple(a + b for a, b in zip(item.coordinates, offsets, strict=True))
            pairs = zip(coordinates, context.axes, strict=True)
            with if_then(all_true([coordinate < axis.output_extent for coordinate, axis in pairs])):
                channel = item.vector_index * lanes + lane
                repair.emit_element(context.get_output_slice(item.plane, coordinates, channel, 1))
