"""Runs one pooling on shapes that rarely repeat, without validating and planning each in full.

Validation and planning are traced on a few shapes. A replay of those traces derives another shape's
output shape and kernel arguments, or declines if that shape would take a different path.
"""

import contextlib

import numpy as np

from poolserve_client.core.dtypes import DTYPES, Array, Shape
from poolserve_client.core.errors import PoolError
from poolserve_client.job import Operation, Pooling, create_job

from ..kernels import abi
from ..kernels.planner import create_plan, get_program_key
from .cpu import CpuBackend
from .launch_table import pack_entry_start, pack_header
from .tracing import Replay, Trace, TraceResult, compile_traces

MAX_TRACES = 48
SHAPES_PER_TRACE = 4  # A trace takes several times as long as a plan.
# A shape that recurs this often, among this many others, is planned in full and specialized.
MIN_HOT_CALL_COUNT, MAX_RECENT_SHAPES = 4, 256


class DynamicShapePath:
    """`pool` with one pooling, for inputs in C order with one rank and dtype."""

    def __init__(self, backend: CpuBackend, pooling: Pooling, dtype: str) -> None:
        self._backend, self._pooling, self._dtype = backend, pooling, dtype
        self._results: list[TraceResult] = []
        self._replay: Replay = lambda *shape: None
        self._call_counts: dict[Shape, int] = {}
        self._untraced_count = 0

    def run(self, x: Array) -> Array | None:
        """Return the pooled `x`, or None if the call needs the general path."""
        shape, call_counts = x.shape, self._call_counts
        if len(call_counts) >= MAX_RECENT_SHAPES:
            call_counts.clear()
        call_counts[shape] = call_count = call_counts.get(shape, 0) + 1
        if call_count >= MIN_HOT_CALL_COUNT:
            return None
        if not (replayed := self._replay(*shape)):
            if call_count == 1:
                self._count_untraced_shape(shape)
            return None
        (output_dtype, kernels), output_shape, (batch_size, nbytes), temporary_sizes, *sizes = (
            replayed
        )
        task_count, run_table = self._backend.create_table_runner(nbytes)
        table, functions = pack_header(batch_size, task_count, len(kernels)), []
        for (variant, scalar_params, buffers), launch_sizes in zip(kernels, sizes):  # noqa: B905
            functions.append(variant.get_code(nbytes))
            table += pack_entry_start(functions[-1], buffers)
            table += abi.pack_shape_params(*launch_sizes) + scalar_params
        try:
            arrays: tuple[Array, ...] = x, np.empty(output_shape, output_dtype)
        except MemoryError:
            return None
        for size in temporary_sizes:
            arrays += (np.empty(batch_size * size, np.uint8),)
        return None if run_table(table, arrays, None) else arrays[1]

    def _count_untraced_shape(self, shape: Shape) -> None:
        self._untraced_count += 1
        trace_count, remainder = divmod(self._untraced_count, SHAPES_PER_TRACE)
        if not remainder and trace_count <= MAX_TRACES and (result := self._trace(shape)):
            self._results.append(result)
            self._replay = compile_traces(self._results[:])

    def _trace(self, shape: Shape) -> TraceResult | None:
        """Return None for an invalid or empty input."""
        trace = Trace(shape)
        # The general path reports an invalid shape. The other errors are untraced arithmetic.
        with contextlib.suppress(PoolError, TypeError, AttributeError):
            job = create_job.__wrapped__(Operation.POOL, self._pooling, trace.inputs, self._dtype)
            if not job.is_nonempty:
                return None
            launches, temporary_sizes = create_plan(self._backend.target, get_program_key(job))
            (output,), get_variant = job.outputs, self._backend.kernels.get_window_variant
            kernels = [(get_variant(each), each.scalar_params, each.buffers) for each in launches]
            groups = [output.shape, (job.batch_size, job.nbytes), temporary_sizes]
            groups += [each.shape.flatten() for each in launches]
            return TraceResult(trace, (DTYPES[output.dtype], kernels), groups)
        return None
