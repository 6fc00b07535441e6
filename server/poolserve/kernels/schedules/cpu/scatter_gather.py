"""Scatters or gathers values by index. One thread takes a whole plane, which fixes the order."""

from ...context import CodegenContext
from ...ir import Int, loop, vectorized_loop
from ...schedule_config import ScatterGatherSchedule
from ...spec import OpKind
from ..indices import clear_output, iterate_valid_index


def emit_scatter_gather(context: CodegenContext, schedule: ScatterGatherSchedule) -> None:
    for plane in context.abi.parallel_for(context.planes):
        if context.compute.kind is not OpKind.GATHER:
            start = context.get_position_offset(plane, 0)
            for offset, lanes in vectorized_loop(context.get_position_offset(1, 0), schedule.lanes):
                clear_output(context, start + offset, lanes)
        _emit_plane(context, plane)


def _emit_plane(context: CodegenContext, plane: Int) -> None:
    compute = context.compute
    input, output = (
        context.get_buffer(0, compute.input_dtype),
        context.get_buffer(1, compute.output_dtype),
    )
    depth, height, width = context.axes
    for depth_index in loop(0, depth.output_size):
        for row in loop(0, height.output_size):
            for column in loop(0, width.output_size):
                for channel in loop(0, context.channels):
                    output_slice = context.get_output_slice(
                        plane, (depth_index, row, column), channel, 1
                    )
                    for element in iterate_valid_index(context, output_slice):
                        if compute.kind is OpKind.GATHER:
                            output.memory.store(output_slice.offset, input.memory.load(element))
                        elif compute.kind is OpKind.SCATTER:
                            output.memory.store(element, input.memory.load(output_slice.offset))
                        else:
                            output.store(
                                element, output.load(element) + input.load(output_slice.offset)
                            )
