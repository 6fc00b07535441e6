"""Unpooling and its gradient, with one thread for each element.

Where several values have one index, the last of them must win. So a scatter takes three passes:
clear the owners, let each value claim its element with an atomic maximum of its own offset, and
gather each element from its owner. A maximum does not depend on the order of the threads.
"""

from functools import partial

from ...context import product, unravel
from ...ir import Int, Value, Variable, as_value, if_then, map_lanes
from ...schedule_config import GpuScatterGatherSchedule
from ...spec import OpKind
from ..indices import iterate_valid_index
from .block import GpuContext


def emit_scatter_gather(context: GpuContext, schedule: GpuScatterGatherSchedule) -> None:
    kind, lanes = context.compute.kind, schedule.lanes
    unpooled_size = context.get_position_offset(
        context.planes_per_sample, 0
    )  # Elements per sample.
    pooled_sizes = [axis.output_size for axis in context.axes]
    pooled_size = product([context.planes_per_sample, *pooled_sizes, context.channels])
    batch_size = context.abi.batch_size.cast(context.index_type)
    input = context.get_buffer(0, context.compute.input_dtype, read_only=True).memory
    output = context.get_buffer(1, context.compute.output_dtype).memory
    owners = context.get_buffer(
        3, context.compute.accumulator_dtype
    ).memory  # 1 + the offset within a sample, or 0.

    if kind in (OpKind.GATHER, OpKind.CLAIM_OWNERS):
        for offset in context.abi.parallel_for(batch_size * pooled_size):
            plane, *coordinates, channel = unravel(offset, [0, *pooled_sizes, context.channels])
            output_slice = context.get_output_slice(plane, tuple(coordinates), channel, 1)
            for element in iterate_valid_index(context, output_slice):
                if kind is OpKind.GATHER:
                    output.store(offset, input.load(element))
                else:
                    owners.update_maximum(element, as_value(offset % pooled_size + 1, owners.type))
        return

    def load_owned_value(sample_start: Int, owner: Value) -> Value:
        value = Variable([as_value(0, input.type)])
        with if_then(owner > 0):
            value.set([input.load(sample_start + owner.cast(context.index_type) - 1)])
        return value.get()[0]

    for vector_index in context.abi.parallel_for(batch_size * unpooled_size // lanes):
        offset = vector_index * lanes
        if kind is OpKind.CLEAR_OWNERS:
            owners.store(offset, as_value(0, owners.type, lanes))
        else:
            start, loaded = offset // unpooled_size * pooled_size, owners.load(offset, lanes)
            output.store(offset, map_lanes(partial(load_owned_value, start), loaded))
