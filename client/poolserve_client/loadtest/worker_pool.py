"""The load generator processes. Even one worker is a subprocess, so the display cannot slow it."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, Self

from ..core.errors import InternalError, InvalidArgumentError, PoolError
from .driver import Driver
from .plan import Plan, Stage
from .statistics import StageStats, merge_stats

_SPAWN_CONTEXT = multiprocessing.get_context("spawn")  # gRPC is not fork-safe.


class _ProgressReport(NamedTuple):
    stats: StageStats
    is_final: bool


class WorkerPool:
    """Starts `worker_count` processes for `plan`, and kills them when the `with` block exits."""

    def __init__(self, plan: Plan, worker_count: int) -> None:
        self._pipes: list[Connection] = []
        self._processes = []
        for worker_index in range(worker_count):
            parent_pipe, child_pipe = _SPAWN_CONTEXT.Pipe()
            process = _SPAWN_CONTEXT.Process(
                target=_run_worker, args=(plan, worker_index, child_pipe), daemon=True
            )
            with child_pipe:
                process.start()
            self._pipes.append(parent_pipe)
            self._processes.append(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()

    def wait_until_ready(self) -> StageStats:
        """Wait until every worker has sent each of its samples once, and return the mismatches.

        Raise PoolError if one of those calls fails or a worker exits.
        """
        return self._collect_stats(lambda stats: None)

    def run_stage(self, stage: Stage, on_progress: Callable[[StageStats], None]) -> StageStats:
        """Divide `stage` among the workers, and return their merged statistics.

        `on_progress` receives the running totals. Raise PoolError if a worker fails.
        """
        for worker_index, pipe in enumerate(self._pipes):
            pipe.send(stage.get_worker_share(worker_index, len(self._pipes)))
        return self._collect_stats(on_progress)

    def _collect_stats(self, on_progress: Callable[[StageStats], None]) -> StageStats:
        latest_stats = {pipe: StageStats() for pipe in self._pipes}
        active_pipes = list(self._pipes)
        while active_pipes:
            readable_pipes = wait(active_pipes)
            for pipe in [pipe for pipe in active_pipes if pipe in readable_pipes]:
                latest_stats[pipe], is_final = _receive_report(pipe)
                if is_final:
                    active_pipes.remove(pipe)
            total = merge_stats(list(latest_stats.values()))
            on_progress(total)
        return total


def _receive_report(pipe: Connection) -> _ProgressReport:
    try:
        message: _ProgressReport | PoolError = pipe.recv()
    except (EOFError, ConnectionError):
        raise InternalError("a load generator process exited unexpectedly") from None
    if isinstance(message, PoolError):
        raise message
    return message


def _run_worker(plan: Plan, worker_index: int, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent kills its workers.
    # The pipe raises these errors after the parent has exited.
    with contextlib.suppress(EOFError, ConnectionError), plan.client:
        try:
            driver = Driver(
                plan, worker_index, lambda stats: pipe.send(_ProgressReport(stats, is_final=False))
            )
            pipe.send(_ProgressReport(driver.verify_samples(), is_final=True))
            while True:
                pipe.send(_ProgressReport(driver.run_stage(pipe.recv()), is_final=True))
        except PoolError as error:
            pipe.send(error)
        except MemoryError as error:
            pipe.send(InvalidArgumentError(f"--workload is too large for this host: {error}"))
