"""Runs jobs on the CPU. A batch is one table of addresses and one native call per kernel."""

import functools
import math
import operator
import os
import time
from array import array
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from poolserve_client.arrays import get_data_pointer
from poolserve_client.core import validation
from poolserve_client.core.errors import DeviceError
from poolserve_client.core.geometry import ceil_div
from poolserve_client.job import Job

from ..kernels import abi
from ..kernels.cost import SECONDS_PER_BYTE
from ..kernels.planner import Plan, ProgramKey, create_plan, create_repair_plan
from ..kernels.schedule_config import Schedule
from ..kernels.spec import Target
from .backend import Request, Suspension, create_program_cache, make_bad_index_error
from .cache import KernelCache, TieredKernel
from .cgroup import read_cpu_limit
from .compiler import Function, compile_to_function, get_host_target
from .launch_table import TableRunner, compile_table_runner
from .thread_pool import SpinThreadPool

Row = Sequence[int]  # A request's batch size, then the addresses of its inputs and outputs.
Launcher = Callable[[Function, bytes, int], None]  # Takes a kernel, its arguments and its control.
PendingLaunch = tuple[TieredKernel[Function], "array[int]"]  # With its control block.

BYTES_PER_THREAD = 192 << 10  # For less work, the hand-off to a thread takes longer than it saves.
LONG_JOB_BYTES = 4 << 20  # A job of this size pays for waking a parked thread.
TASKS_PER_THREAD = 4  # For a long job. A short one is faster as one task, which stays in cache.
SLICE_SECONDS, TASK_SECONDS = 4e-3, 0.5e-3
MAX_TASKS = 1 << 22  # A task index times the number of work items must fit 63 bits.


def get_default_thread_count() -> int:
    """Return POOLSERVE_THREADS, or else the number of cores that the affinity and cgroup allow."""
    if (text := os.environ.get("POOLSERVE_THREADS", "").strip()) not in ("", "0"):
        value = int(text) if text.isdigit() else text
        return validation.parse_int("POOLSERVE_THREADS", value, 1, 1024)
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    return math.ceil(min(core_count or 1, read_cpu_limit()))


class CpuBackend:
    """The CPU's `Backend`. `schedule` overrides the heuristics, as in `create_plan`."""

    def __init__(
        self,
        thread_count: int | None = None,
        target: Target | None = None,
        bytes_per_thread: int = BYTES_PER_THREAD,
        schedule: Schedule | None = None,
    ) -> None:
        if not hasattr(os, "register_at_fork"):  # Windows, whose C ABI the kernels do not follow.
            message = "local pooling is supported on Linux: on this system, use poolserve_client"
            raise DeviceError(message, "device")
        self.thread_count = thread_count or get_default_thread_count()
        self.target, self._bytes_per_thread = target or get_host_target(), bytes_per_thread
        self.kernels = KernelCache(compile_to_function)
        self.get_program = create_program_cache(
            lambda key: CpuProgram(self, key, create_plan(self.target, key, schedule))
        )
        self._thread_pool: SpinThreadPool | None = None
        self._table_runner: TableRunner | None = None

    def run_batch(self, requests: Sequence[Request]) -> None:
        nbytes = sum([job.nbytes for job, _ in requests])
        task_count, launch = self.create_launcher(nbytes)
        for kernel, control in self._iterate_launches(requests):
            abi.set_tasks_per_request(control, len(requests), ceil_div(task_count, len(requests)))
            launch(kernel.get_code(nbytes), kernel.arguments, control.buffer_info()[0])

    def estimate_seconds(self, job: Job) -> float:
        """Return the estimated time of `job` on one thread. This plans it, but does not compile."""
        if not job.is_nonempty:
            return job.nbytes * SECONDS_PER_BYTE
        return job.batch_size * self.get_program(job).sample_seconds

    def run_in_slices(self, requests: Sequence[Request], nbytes: int) -> Iterator[Suspension]:
        """Like `run_batch`, but yield before each compilation and each slice of a long kernel.

        The caller may resume the iterator on any thread, or discard it to cancel the batch.
        """
        sample_count = sum([job.batch_size for job, _ in requests])
        for kernel, control in self._iterate_launches(requests):
            if not kernel.is_compiled:
                yield kernel.compile
            seconds = sample_count * kernel.sample_seconds
            is_long = seconds > SLICE_SECONDS
            task_count, launch = self.create_launcher(
                max(nbytes, LONG_JOB_BYTES, self.thread_count * self._bytes_per_thread)
                if is_long
                else nbytes
            )
            if is_long:
                task_count = min(math.ceil(seconds / TASK_SECONDS), MAX_TASKS)
            abi.set_tasks_per_request(control, len(requests), ceil_div(task_count, len(requests)))
            arguments = kernel.get_code(nbytes), kernel.arguments, control.buffer_info()[0]
            if is_long:
                yield from _run_task_slices(
                    functools.partial(launch, *arguments), control, self.thread_count
                )
            else:
                launch(*arguments)

    def _iterate_launches(self, requests: Sequence[Request]) -> Iterator[PendingLaunch]:
        rows = [(job.batch_size, *map(get_data_pointer, tensors)) for job, tensors in requests]
        return self.get_program(requests[0][0]).iterate_launches(rows)

    def register_fork_handlers(self) -> None:
        """Give a child process its own threads, and never fork during a compilation."""
        os.register_at_fork(
            before=lambda: self.kernels.compile_lock.acquire(),
            after_in_parent=lambda: self.kernels.compile_lock.release(),
            after_in_child=self._reset_threads,
        )

    def create_launcher(self, nbytes: int) -> tuple[int, Launcher]:
        """Return the task count for `nbytes` of work, and a function that runs a kernel on it."""
        task_count, worker_count, is_long = self._divide_work(nbytes)
        if not worker_count:
            return task_count, operator.call

        def launch(kernel: Function, arguments: bytes, control_address: int) -> None:
            thread_pool = self._thread_pool or self.create_thread_pool()
            thread_pool.run(kernel, arguments, control_address, worker_count, is_long)

        return task_count, launch

    def create_table_runner(self, nbytes: int) -> tuple[int, TableRunner]:
        """Like `create_launcher`, for a launch table. The function ignores its third argument."""
        runner = self._table_runner or self._compile_table_runner()
        task_count, worker_count, is_long = self._divide_work(nbytes)
        if not worker_count:
            return task_count, runner

        def run_table(table: bytes, arrays: tuple[object, ...], _: object) -> int:
            thread_pool = self._thread_pool or self.create_thread_pool()
            return thread_pool.run_table(runner, table, arrays, worker_count, is_long)

        return task_count, run_table

    def _compile_table_runner(self) -> TableRunner:
        with self.kernels.compile_lock:
            self._table_runner = compile_table_runner(self.target)
            return self._table_runner

    def _divide_work(self, nbytes: int) -> tuple[int, int, bool]:
        """Return the task count, the worker count, and whether waking a worker pays."""
        thread_count = min(self.thread_count, nbytes // self._bytes_per_thread)
        if thread_count < 2:
            return 1, 0, False
        is_long = nbytes >= LONG_JOB_BYTES
        return thread_count * (TASKS_PER_THREAD if is_long else 1), thread_count - 1, is_long

    def create_thread_pool(self) -> SpinThreadPool:
        """Return the thread pool, which the first call compiles."""
        with self.kernels.compile_lock:
            if self._thread_pool is None:
                self._thread_pool = SpinThreadPool(self.thread_count - 1, self.target)
            return self._thread_pool

    def _reset_threads(self) -> None:
        self._thread_pool = None
        self.kernels.reset_threads()


class CpuProgram:
    """A plan, bound to compiled code."""

    def __init__(self, backend: CpuBackend, key: ProgramKey, plan: Plan) -> None:
        self._backend, self._key, self.temporary_sizes = backend, key, plan.temporary_sizes
        self._nan_safe_kernels: dict[TieredKernel[Function], TieredKernel[Function]] = {}
        self._launches = [
            (
                TieredKernel(launch, backend.kernels),
                operator.itemgetter(0, *[1 + slot for slot in launch.buffers]),
            )
            for launch in plan.launches
        ]

    @property
    def kernels(self) -> list[TieredKernel[Function]]:
        return [kernel for kernel, _ in self._launches]

    @property
    def is_final(self) -> bool:
        """Whether every kernel is specialized for the shape."""
        return self._launches[0][0].is_final and all(kernel.is_final for kernel in self.kernels)

    @functools.cached_property
    def sample_seconds(self) -> float:
        """The estimated time for one sample on one thread, if no kernel has to be repeated."""
        return sum([kernel.sample_seconds for kernel in self.kernels])

    def iterate_launches(self, rows: Sequence[Row]) -> Iterator[PendingLaunch]:
        """Yield the launches for a batch. The caller runs each one before it takes the next.

        Raises InvalidArgumentError if a kernel reports an invalid index.
        """
        if (yield from self._iterate_plan(rows)) == abi.STATUS_RANGE_ERROR:
            yield from self._repair_program._iterate_plan(rows)

    @functools.cached_property
    def _repair_program(self) -> "CpuProgram":
        plan = create_repair_plan(self._backend.target, self._key)
        return CpuProgram(self._backend, self._key, plan)

    def _iterate_plan(self, rows: Sequence[Row]) -> Generator[PendingLaunch, None, int]:
        """Yield each launch. Return STATUS_RANGE_ERROR if one reported it, and otherwise 0."""
        if sizes := self.temporary_sizes:
            temporaries = [[np.empty(row[0] * size, np.uint8) for size in sizes] for row in rows]
            pairs = zip(rows, temporaries, strict=True)
            rows = [(*row, *map(get_data_pointer, arrays)) for row, arrays in pairs]
        status = 0
        for kernel, select_columns in self._launches:
            words: list[int] = []
            for row in rows:
                words += select_columns(row)
            control = abi.create_control_block(len(rows), 1, words)
            yield kernel, control
            if not control[abi.STATUS]:
                continue
            if control[abi.STATUS] == abi.STATUS_BAD_INDEX:
                raise make_bad_index_error()
            if control[abi.STATUS] == abi.STATUS_NAN_DETECTED:
                control[abi.NEXT_TASK_INDEX] = 0
                yield self._get_nan_safe_fallback(kernel), control
            else:
                status = control[abi.STATUS]
        return status

    def _get_nan_safe_fallback(self, kernel: TieredKernel[Function]) -> TieredKernel[Function]:
        if kernel not in self._nan_safe_kernels:
            spec = kernel.launch.generic_kernel
            spec = spec._replace(compute=spec.compute._replace(assume_no_nan=False))
            launch = kernel.launch._replace(generic_kernel=spec)
            self._nan_safe_kernels[kernel] = TieredKernel(launch, self._backend.kernels)
        return self._nan_safe_kernels[kernel]


def _run_task_slices(
    launch: Callable[[], None], control: "array[int]", thread_count: int
) -> Iterator[None]:
    """Run the tasks of `control` in slices, whose size adapts so that each takes SLICE_SECONDS."""
    start, stop, slice_size = 0, control[abi.STOP_TASK_INDEX], thread_count
    while start < stop:
        yield None
        control[abi.NEXT_TASK_INDEX] = start
        control[abi.STOP_TASK_INDEX] = start = min(start + slice_size, stop)
        start_time = time.monotonic()
        launch()
        if (seconds := time.monotonic() - start_time) < SLICE_SECONDS / 2:
            slice_size *= 2
        elif seconds > 2 * SLICE_SECONDS:
            slice_size = max(slice_size // 2, thread_count)
