"""The results of the stages, as a table, a plot and a list of failures."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from .plan import Stage
from .statistics import StageStats

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9}
MIN_CONCURRENCY_FRACTION = 0.9  # Below this, the results describe less load than requested.


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageResult:
    """One stage of the JSON output. The fields are its keys. A statistic of zero calls is None."""

    load: str
    concurrency: int | None
    rate: float | None
    seconds: float
    ok: int
    wrong: int
    failed: int
    errors: dict[str, int]
    retries: int
    calls_per_second: float
    latency_ms: dict[str, float | None]
    mean_latency_ms: float | None
    mean_in_flight: float
    mean_batch_size: float | None
    mean_queue_ms: float | None
    mean_compute_ms: float | None
    shared_memory_fraction: float | None


def summarize_stage(stage: Stage, stats: StageStats) -> StageResult:
    """Return the throughput, latencies and means of `stats`, measured during `stage`."""

    def get_request_mean(name: str, scale: float = 1) -> float | None:
        request_count = stats.client_stats["requests"]
        return scale * stats.client_stats[name] / request_count if request_count else None

    latencies = {
        name: stats.latencies.get_percentile_seconds(percentile)
        for name, percentile in PERCENTILES.items()
    }
    mean_latency_seconds = stats.latencies.get_mean_seconds()
    return StageResult(
        load=str(stage),
        concurrency=None if stage.rate else stage.in_flight,
        rate=stage.rate,
        seconds=stats.elapsed_seconds,
        ok=stats.ok_count,
        wrong=stats.mismatch_count,
        failed=stats.errors.total(),
        errors=dict(stats.errors),
        retries=int(stats.client_stats["retries"]),
        calls_per_second=stats.ok_count / stats.elapsed_seconds,
        latency_ms={name: seconds and seconds * 1e3 for name, seconds in latencies.items()},
        mean_latency_ms=mean_latency_seconds and mean_latency_seconds * 1e3,
        mean_in_flight=stats.in_flight_seconds / stage.seconds,
        mean_batch_size=get_request_mean("batched_with"),
        mean_queue_ms=get_request_mean("queue_seconds", 1e3),
        mean_compute_ms=get_request_mean("compute_seconds", 1e3),
        shared_memory_fraction=get_request_mean("through_shared_memory"),
    )


def create_table(results: Sequence[StageResult]) -> Table:
    """Return a table with one column for each of `results`."""
    table = Table("", box=box.SIMPLE_HEAD)
    for result in results:
        table.add_column(result.load, justify="right", overflow="fold")

    def add_row(label: str, format_spec: str, values: Sequence[float | None]) -> None:
        table.add_row(
            label, *["-" if value is None else format(value, format_spec) for value in values]
        )

    add_row("calls/s", ",.0f", [result.calls_per_second for result in results])
    for name in PERCENTILES:
        add_row(f"{name} ms", ",.3f", [result.latency_ms[name] for result in results])
    add_row("mean in flight", ",.1f", [result.mean_in_flight for result in results])
    add_row("mean batch size", ".1f", [result.mean_batch_size for result in results])
    add_row("server queue ms", ",.3f", [result.mean_queue_ms for result in results])
    add_row("server compute ms", ",.3f", [result.mean_compute_ms for result in results])
    add_row("in shared memory", ".0%", [result.shared_memory_fraction for result in results])
    for field in ("ok", "retries", "wrong", "failed"):
        add_row(field, ",", [getattr(result, field) for result in results])
    for code in sorted({code for result in results for code in result.errors}):
        add_row(f"  {code}", ",", [result.errors.get(code, 0) for result in results])
    return table


def save_plot(results: Sequence[StageResult], title: str, path: Path) -> None:
    """Write a plot of latency against throughput for `results` to `path`, with `title`.

    Raise OSError if the file cannot be written.
    """
    from matplotlib.figure import Figure  # Imported lazily, because it is slow to load.
    from matplotlib.ticker import LogFormatter

    class PlainLogFormatter(LogFormatter):
        """Labels the same ticks as `LogFormatter`, but as 0.06 instead of 6e-02."""

        def __call__(self, x: float, pos: int | None = None) -> str:
            return super().__call__(x, pos) and f"{x:,.9g}"

    successful_results = [result for result in results if result.ok]
    throughputs = [result.calls_per_second for result in successful_results]
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for name in PERCENTILES:
        latencies = [result.latency_ms[name] or 0 for result in successful_results]
        axes.plot(throughputs, latencies, marker="o", label=name)
    for result in successful_results:
        point = result.calls_per_second, result.latency_ms["p50"] or 0
        axes.annotate(result.load, point, (4, -12), textcoords="offset points", fontsize=8)
    axes.set(title=title, xlabel="calls per second", ylabel="latency (ms)", yscale="log")
    axes.yaxis.set_major_formatter(PlainLogFormatter())
    axes.yaxis.set_minor_formatter(PlainLogFormatter())
    axes.xaxis.set_major_formatter("{x:,.9g}")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def find_failures(results: Sequence[StageResult], max_p99_ms: float | None) -> Iterator[str]:
    """Yield a message for each reason that `results` fail. `max_p99_ms` is an optional limit."""
    for result in results:
        if result.wrong:
            yield f"{result.wrong:,} incorrect outputs at {result.load}"
        if result.failed:
            yield f"{result.failed:,} failed calls ({', '.join(result.errors)}) at {result.load}"
        if result.mean_in_flight < MIN_CONCURRENCY_FRACTION * (result.concurrency or 0):
            yield (
                f"limited by the load generator at {result.load}: a mean of "
                f"{result.mean_in_flight:,.1f} calls were in flight; increase --processes"
            )
        p99 = result.latency_ms["p99"]
        if max_p99_ms is not None and (p99 is None or p99 > max_p99_ms):
            p99_text = "unknown" if p99 is None else f"{p99:.3f} ms"
            yield f"p99 is {p99_text} at {result.load}, and --max-p99 is {max_p99_ms:g}"
