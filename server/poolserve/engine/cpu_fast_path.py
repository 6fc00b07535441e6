"""Repeats a local call on the CPU with no validation, for arrays with the same signatures."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from poolserve_client.arrays import as_dense_array
from poolserve_client.core.dtypes import DTYPES, Array
from poolserve_client.job import Operation, TensorSpec

from .backend import FastPath
from .cpu import CpuBackend
from .launch_table import pack_entry_start, pack_header
from .memory_order import MemoryOrder

Allocator = Callable[[], Array]


def create_fast_path(
    backend: CpuBackend, order: MemoryOrder, inputs: Sequence[Array], out: Array | None
) -> FastPath | None:
    """Return the fast path of a valid call, if its kernels are specialized and it needs no copy.

    The fast path returns None if a call needs the general path after all.
    """
    job = order.job
    if not (job.is_nonempty and backend.get_program(job).is_final):
        return None
    arrays = inputs if out is None else [*inputs, out]
    for spec, array in zip(job.inputs + job.outputs, arrays, strict=False):
        is_dense = (
            array.dtype == DTYPES[spec.dtype] and order.to_memory_order(array).flags.c_contiguous
        )
        if not is_dense and spec.name != "mask":
            return None
    program = backend.get_program(job)
    task_count, run_table = backend.create_table_runner(job.nbytes)
    table = pack_header(job.batch_size, task_count, len(program.kernels), job)
    functions = [kernel.get_code(0) for kernel in program.kernels]
    for kernel, function in zip(program.kernels, functions, strict=True):
        table += pack_entry_start(function, kernel.launch.buffers) + kernel.arguments
    allocate, *other_allocators = [_create_allocator(spec, order) for spec in job.outputs]
    other_allocators += [
        functools.partial(np.empty, job.batch_size * size, np.uint8)
        for size in program.temporary_sizes
    ]
    has_mask, has_two_outputs = job.operation is Operation.POOL_MASKED, len(job.outputs) == 2
    is_plain = len(inputs) == 1 and not other_allocators

    # The default argument keeps the table's code alive.
    def run_job(inputs: Sequence[Array], out: Array | None, _: object = functions) -> Any:
        if out is None:
            out = allocate()
        elif not out.flags.writeable:
            return None
        if is_plain:
            return None if run_table(table, (inputs[0], out), None) else out
        if has_mask:  # It is small, and usually arrives as integers.
            inputs = inputs[0], as_dense_array(job.inputs[1], inputs[1])
        arrays = (*inputs, out, *map(operator.call, other_allocators))
        if run_table(table, arrays, None):
            return None
        return arrays[1:3] if has_two_outputs else out

    return run_job


def _create_allocator(spec: TensorSpec, order: MemoryOrder) -> Allocator:
    """Return a function that allocates `spec` in memory order, with the caller's axes."""
    allocate: Allocator = functools.partial(np.empty, spec.shape, DTYPES[spec.dtype])
    return (lambda: order.create_result(allocate())) if order.axes else allocate
