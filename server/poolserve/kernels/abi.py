"""The memory layout of a kernel's parameters, shared by the engine and the generated code.

Every word is 64 bits. `arguments` holds the `ShapeParams` and then the `ScalarParams`. A *row*
describes one request: its batch size, and then the address of each buffer.

A CPU kernel is `void(int64 *arguments, int64 *control)`. The control block has a header and one
row for each request. Any number of threads may call the kernel at once; each fetches task indices
from the header until STOP_TASK_INDEX, which a caller may lower to run only a slice of the tasks.

A GPU kernel takes two arrays by value: `arguments`, and one row followed by the status address.
"""

import struct
from array import array
from collections.abc import Sequence

from .spec import SHAPE_PARAM_NAMES, ScalarParams

BUFFER_COUNT = 4
ARGUMENT_WORDS = len(SHAPE_PARAM_NAMES) + 2 * len(ScalarParams._fields)
ROW_WORDS = 1 + BUFFER_COUNT
GPU_CALL_WORDS = ROW_WORDS + 1

# The word offsets in a control block.
NEXT_TASK_INDEX, STATUS, STOP_TASK_INDEX, TASKS_PER_REQUEST, FIRST_ROW = range(5)

STATUS_BYTES = 8
STATUS_BAD_INDEX, STATUS_NAN_DETECTED, STATUS_RANGE_ERROR = 1, 2, 3

pack_shape_params = struct.Struct(f"{len(SHAPE_PARAM_NAMES)}q").pack


def get_scalar_param_word(name: str, *, is_float: bool) -> int:
    """Return the offset in `arguments` of a scalar parameter's float64 or int64 form."""
    offset = 0 if is_float else len(ScalarParams._fields)
    return len(SHAPE_PARAM_NAMES) + offset + ScalarParams._fields.index(name)


def create_control_block(
    request_count: int, tasks_per_request: int, row_words: Sequence[int]
) -> "array[int]":
    """Return a CPU kernel's control block. `row_words` is the concatenation of the rows."""
    return array("q", (0, 0, request_count * tasks_per_request, tasks_per_request, *row_words))


def set_tasks_per_request(control: "array[int]", request_count: int, task_count: int) -> None:
    """Divide each of the `request_count` requests of `control` into `task_count` tasks."""
    control[TASKS_PER_REQUEST], control[STOP_TASK_INDEX] = task_count, request_count * task_count


def create_gpu_parameters(arguments_address: int, call_words: Sequence[int]) -> "array[int]":
    """Return cuLaunchKernel's two parameter pointers, followed by the second parameter."""
    words = array("Q", (arguments_address, 0, *call_words))
    words[1] = words.buffer_info()[0] + 2 * words.itemsize
    return words
