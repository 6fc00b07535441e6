"""Reads and checks the indices of a scatter or a gather."""

from collections.abc import Iterator

from ..abi import STATUS_BAD_INDEX
from ..context import CodegenContext, OutputSlice
from ..indexing import decode_index
from ..ir import I64, Int, Value, as_value, if_else, if_then
from ..spec import OpKind


def iterate_valid_index(context: CodegenContext, output_slice: OutputSlice) -> Iterator[Int]:
    """Run the loop body with the offset that a valid index at `output_slice` selects.

    The index is read once and checked as it is used, since a client may be changing it.
    """
    index = context.get_buffer(2, "int64").memory.load_volatile(output_slice.offset)
    position, is_valid = decode_index(context, index, output_slice)
    for outcome in if_else(is_valid):
        if outcome:
            yield context.get_position_offset(
                output_slice.plane, position.cast(context.index_type), output_slice.channel
            )
        else:
            _reject_index(context, index, output_slice.offset)


def clear_output(context: CodegenContext, offset: Int, lanes: int) -> None:
    output = context.get_buffer(1, context.compute.output_dtype).memory
    output.store(offset, as_value(0, output.type, lanes))


def _reject_index(context: CodegenContext, index: Value, offset: Int) -> None:
    is_missing = index.equals(context.load_scalar_param("missing_index", I64))
    with if_then(~is_missing if context.compute.allows_missing_index else True):
        context.abi.report_status(STATUS_BAD_INDEX)
    if context.compute.kind is OpKind.GATHER:
        clear_output(context, offset, 1)
