"""Runs the stages in sequence, each after a warm-up, with a progress display."""

import dataclasses
import time
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from .plan import Stage
from .report import StageResult, summarize_stage
from .statistics import StageStats
from .worker_pool import WorkerPool


def run_sweep(
    workers: WorkerPool, stages: Sequence[Stage], warmup_seconds: float
) -> list[StageResult]:
    """Run `stages` on `workers`, each after `warmup_seconds`, and return their results.

    Raise PoolError if a worker fails.
    """
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[counts]}")
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def run_with_progress(label: str, stage: Stage) -> StageStats:
        task = progress.add_task(label, total=stage.seconds, counts="")
        start_time = time.monotonic()

        def show_progress(stats: StageStats) -> None:
            elapsed_seconds = max(time.monotonic() - start_time, 1e-3)
            failures = f"{stats.errors.total():,} failed, {stats.mismatch_count:,} wrong"
            counts = f"{stats.ok_count / elapsed_seconds:,.0f} calls/s, {failures}"
            progress.update(task, completed=elapsed_seconds, counts=counts)

        return workers.run_stage(stage, show_progress)

    results = []
    warmup_mismatch_count = workers.wait_until_ready().mismatch_count
    with progress:
        for stage in stages:
            if warmup_seconds:
                warmup_stage = dataclasses.replace(stage, seconds=warmup_seconds)
                warmup_stats = run_with_progress(f"{stage}, warm-up", warmup_stage)
                warmup_mismatch_count += warmup_stats.mismatch_count
            stats = run_with_progress(str(stage), stage)
            # Warm-up latencies are discarded, but incorrect warm-up outputs still fail the run.
            stats.mismatch_count += warmup_mismatch_count
            warmup_mismatch_count = 0
            results.append(summarize_stage(stage, stats))
    return results
