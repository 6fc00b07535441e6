"""A thread pool for CPU kernels, whose tasks are dispatched in native code.

Waking a Python thread takes as long as pooling several megabytes. So an idle worker polls the task
slot SPIN_COUNT times before it parks, and a call that follows soon finds it running.
"""

import collections
import concurrent.futures
import contextlib
import ctypes
import time
from array import array
from collections.abc import Callable

from ..kernels.spec import Target
from .compiler import create_prototype, get_function_address, jit_load_functions
from .launch_table import TableRunner

SPIN_COUNT = 400
BACK_TO_BACK_SECONDS = 200e-6

# The words of the task slot. `task_id` is 0 while no task is open. A worker increments
# `active_workers` before it reads `task_id` again, and the caller clears `task_id` before it reads
# `active_workers`, so no worker can start a task after the caller has returned.
_SLOT_FIELDS = ("lock", "task_id", "active_workers", "task_count", "function", "first", "second")
_SLOT_POINTERS = "\n".join(
    f"%{name} = getelementptr i64, ptr %slot, i64 {word}" for word, name in enumerate(_SLOT_FIELDS)
)
_MODULE = f"""
define void @dispatch_task(ptr %slot, ptr %yield, ptr %kernel, ptr %arguments, ptr %control) {{
  {_SLOT_POINTERS}
  %was_locked = atomicrmw xchg ptr %lock, i64 1 seq_cst
  %is_acquired = icmp eq i64 %was_locked, 0
  br i1 %is_acquired, label %parallel, label %serial
serial:
  call void %kernel(ptr %arguments, ptr %control)
  ret void
parallel:
  store ptr %kernel, ptr %function
  store ptr %arguments, ptr %first
  store ptr %control, ptr %second
  %previous_id = atomicrmw add ptr %task_count, i64 1 monotonic
  %id = add i64 %previous_id, 1
  store atomic i64 %id, ptr %task_id seq_cst, align 8
  call void %kernel(ptr %arguments, ptr %control)
  store atomic i64 0, ptr %task_id seq_cst, align 8
  br label %join
join:
  %worker_count = load atomic i64, ptr %active_workers seq_cst, align 8
  %is_complete = icmp eq i64 %worker_count, 0
  br i1 %is_complete, label %done, label %wait
wait:
  call i32 %yield()
  br label %join
done:
  store atomic i64 0, ptr %lock seq_cst, align 8
  ret void
}}

define void @worker_loop(ptr %slot, ptr %yield) {{
entry:
  {_SLOT_POINTERS}
  br label %poll
poll:
  %last_id = phi i64 [0, %entry], [%last_id, %wait], [%id, %leave]
  %spin_count = phi i64 [{SPIN_COUNT}, %entry], [%remaining_spins, %wait], [{SPIN_COUNT}, %leave]
  %id = load atomic i64, ptr %task_id seq_cst, align 8
  %is_new = icmp ugt i64 %id, %last_id
  br i1 %is_new, label %enter, label %wait
wait:
  call i32 %yield()
  %remaining_spins = sub i64 %spin_count, 1
  %keeps_polling = icmp ne i64 %remaining_spins, 0
  br i1 %keeps_polling, label %poll, label %park
enter:
  atomicrmw add ptr %active_workers, i64 1 seq_cst
  %current_id = load atomic i64, ptr %task_id seq_cst, align 8
  %is_open = icmp eq i64 %current_id, %id
  br i1 %is_open, label %run, label %leave
run:
  %kernel = load ptr, ptr %function
  %arguments = load ptr, ptr %first
  %control = load ptr, ptr %second
  call void %kernel(ptr %arguments, ptr %control)
  br label %leave
leave:
  atomicrmw sub ptr %active_workers, i64 1 seq_cst
  br label %poll
park:
  ret void
}}
"""


class SpinThreadPool:
    """One call has the workers at a time. A concurrent call runs on its own thread alone."""

    def __init__(self, worker_count: int, target: Target) -> None:
        self._worker_count = worker_count
        prototypes = {"dispatch_task": create_prototype(5), "worker_loop": create_prototype(2)}
        self._dispatch_task, self._worker_loop = jit_load_functions(_MODULE, target, prototypes)
        self._task_slot = array("q", [0] * len(_SLOT_FIELDS))
        yield_address = get_function_address(ctypes.CDLL(None).sched_yield)
        self._common_arguments = self._task_slot.buffer_info()[0], yield_address
        dispatch_address = get_function_address(self._dispatch_task)
        self._dispatch_words = array("Q", [dispatch_address, *self._common_arguments]).tobytes()
        self._threads = concurrent.futures.ThreadPoolExecutor(worker_count, "poolserve-kernel")
        self._parked_workers = collections.deque(range(worker_count))
        self._last_end_time = 0.0

    def run(
        self,
        kernel: Callable[..., None],
        arguments: bytes,
        control_address: int,
        worker_count: int,
        is_long: bool,
    ) -> None:
        """Run `kernel` on this thread and on up to `worker_count` workers."""
        if self._parked_workers:
            self._wake_workers(worker_count, is_long)
        self._dispatch_task(*self._common_arguments, kernel, arguments, control_address)
        self._last_end_time = time.monotonic()

    def run_table(
        self,
        runner: TableRunner,
        table: bytes,
        arrays: tuple[object, ...],
        worker_count: int,
        is_long: bool,
    ) -> int:
        """Like `run`, for each launch of `table`. Return the status."""
        if self._parked_workers:
            self._wake_workers(worker_count, is_long)
        status = runner(table, arrays, self._dispatch_words)
        self._last_end_time = time.monotonic()
        return status

    def _wake_workers(self, worker_count: int, is_long: bool) -> None:
        """Wake parked workers, but only for a task that `is_long` or that follows another."""
        parked = self._parked_workers
        if is_long or time.monotonic() - self._last_end_time < BACK_TO_BACK_SECONDS:
            # Another caller may take the last parked worker, and no thread starts during exit.
            with contextlib.suppress(IndexError, RuntimeError):
                while self._worker_count - len(parked) < worker_count:
                    self._threads.submit(self._run_worker, parked.pop())

    def _run_worker(self, worker_index: int) -> None:
        self._worker_loop(*self._common_arguments)
        self._parked_workers.append(worker_index)
