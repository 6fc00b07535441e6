"""One output element at a time, on a CPU or a GPU. Only the scaled reductions use it."""

from ..context import CodegenContext, product, unravel
from ..reductions import create_scaled_reduction
from ..schedule_config import Schedule


def emit_elementwise(context: CodegenContext, schedule: Schedule) -> None:
    reduction = create_scaled_reduction(context)
    counts = [context.planes, *(axis.output_extent for axis in context.axes), context.channels]
    for offset in context.abi.parallel_for(product(counts)):
        plane, *coordinates, channel = unravel(offset, counts)
        reduction.emit_element(
            context.get_output_slice(plane, tuple(coordinates), channel, 1)._replace(offset=offset)
        )
