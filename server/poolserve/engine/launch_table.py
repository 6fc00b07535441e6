"""Runs all the launches of one request in a single native call, straight from its arrays.

On a small tensor, building a control block in Python takes as long as the kernel. A launch table
holds everything but the addresses: a header, and then one entry for each launch.
"""

import ctypes
import functools
import struct
from collections.abc import Callable

from poolserve_client.job import Job

from ..kernels import abi
from ..kernels.ir import (
    I64,
    Function,
    Int,
    Pointer,
    Value,
    allocate_stack_array,
    as_value,
    emit,
    if_else,
    if_then,
    loop,
)
from ..kernels.ir.function import get_current_function
from ..kernels.spec import Target
from .compiler import get_function_address, jit_load_functions

# Takes a table, a tuple of arrays in the planner's order, and for several tasks the thread pool's
# dispatch function with its first two arguments. Returns a kernel's status, OVERLAP_STATUS, or 0.
TableRunner = Callable[[bytes, tuple[object, ...], bytes | None], int]

OVERLAP_STATUS = -1  # The first output overlaps an input, so nothing was launched.
_BATCH_SIZE, _TASK_COUNT, _LAUNCH_COUNT, _INPUT_COUNT, _FIRST_BYTE_COUNT = range(5)
_FIRST_ENTRY = _FIRST_BYTE_COUNT + 3  # For at most two inputs, and the first output.
_FIRST_BUFFER, _FIRST_ARGUMENT = 1, 1 + abi.BUFFER_COUNT  # In an entry, after the kernel's address.
_ENTRY_WORDS = _FIRST_ARGUMENT + abi.ARGUMENT_WORDS

_pack_header = struct.Struct(f"{_FIRST_ENTRY}q").pack
_pack_entry_start = struct.Struct(f"{_FIRST_ARGUMENT}q").pack


def pack_header(
    batch_size: int, task_count: int, launch_count: int, checked_job: Job | None = None
) -> bytes:
    """Return a table's header. With `checked_job`, its first output is checked for overlap."""
    if checked_job is None:
        return _pack_header(batch_size, task_count, launch_count, 0, 0, 0, 0)
    byte_counts = [tensor.nbytes for tensor in checked_job.inputs + checked_job.outputs]
    input_count = len(checked_job.inputs)
    return _pack_header(batch_size, task_count, launch_count, input_count, *[*byte_counts, 0][:3])


def pack_entry_start(kernel: Callable[..., None], buffers: tuple[int, ...]) -> bytes:
    """Return an entry without its arguments. The caller must keep `kernel` alive."""
    return _pack_entry_start(get_function_address(kernel), *buffers)


@functools.cache
def compile_table_runner(target: Target) -> TableRunner:
    with Function(64) as function:
        table, arrays = Pointer("%table", I64), Pointer("%arrays", I64)
        _emit_overlap_check(table, arrays)
        _emit_launches(table, arrays, Pointer("%pool", I64))
    signature = "i64 @run_table(ptr %table, ptr %arrays, ptr %pool)"
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.py_object, ctypes.c_char_p)
    module = function.format_definition(signature, "i64 0")
    runner: TableRunner = jit_load_functions(module, target, {"run_table": prototype})[0]
    return runner


def _emit_overlap_check(table: Pointer, arrays: Pointer) -> None:
    def get_range(index: Int) -> tuple[Value, Value]:
        start = _load_data_address(arrays, index)
        return start, start + table.load(_FIRST_BYTE_COUNT + index)

    input_count = table.load(_INPUT_COUNT)
    for index in loop(0, input_count):
        (start, stop), (output_start, output_stop) = get_range(index), get_range(input_count)
        _emit_return((start < output_stop) & (output_start < stop), as_value(OVERLAP_STATUS, I64))


def _emit_launches(table: Pointer, arrays: Pointer, pool: Pointer) -> None:
    control = allocate_stack_array(I64, abi.FIRST_ROW + abi.ROW_WORDS)
    task_count = table.load(_TASK_COUNT)
    control.store(abi.STATUS, as_value(0, I64))
    control.store(abi.STOP_TASK_INDEX, task_count)
    control.store(abi.TASKS_PER_REQUEST, task_count)
    control.store(abi.FIRST_ROW, table.load(_BATCH_SIZE))
    for launch_index in loop(0, table.load(_LAUNCH_COUNT)):
        entry = table.add_offset(_FIRST_ENTRY + launch_index * _ENTRY_WORDS)
        control.store(abi.NEXT_TASK_INDEX, as_value(0, I64))
        for slot in range(abi.BUFFER_COUNT):
            address = _load_data_address(arrays, entry.load(_FIRST_BUFFER + slot))
            control.store(abi.FIRST_ROW + 1 + slot, address)
        call = [_load_pointer(entry, 0), entry.add_offset(_FIRST_ARGUMENT), control]
        for is_parallel in if_else(task_count > 1):
            callee, *operands = [
                _load_pointer(pool, word) for word in range(3 * is_parallel)
            ] + call
            emit(f"call void {callee.name}({', '.join(f'ptr {each.name}' for each in operands)})")
        status = control.load(abi.STATUS)
        _emit_return(status > 0, status)


def _emit_return(condition: Value, status: Value) -> None:
    with if_then(condition):
        label = get_current_function().make_unique_name("unreachable")
        emit(f"ret {status.typed_name}\n{label}:")


def _load_data_address(arrays: Pointer, index: Int) -> Value:
    """Read a tuple's item, and then its data pointer as `get_data_pointer` does."""
    return _load_pointer(arrays, tuple.__basicsize__ // 8 + index).load(object.__basicsize__ // 8)


def _load_pointer(memory: Pointer, word: Int) -> Pointer:
    return Pointer.from_address(memory.load(word), I64)
