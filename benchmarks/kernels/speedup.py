"""Compares the local API with PyTorch, ONNX Runtime, OpenVINO and LiteRT.

A case's target is half the fastest baseline's time or 1.25 times the bandwidth bound, whichever is
longer, but at most the baseline's time. Without --only, `scaling` runs afterwards.
"""

import argparse
import contextlib
import math
import random
import statistics
from typing import NamedTuple

from poolserve.engine.cpu import CpuBackend, get_default_thread_count

from .. import cases
from ..baselines import frameworks
from ..baselines.bandwidth import make_bandwidth_baseline
from ..tables import print_header, print_row
from ..timing import measure_interleaved
from . import scaling
from .local_api import create_local_api, warm_up

PRIMARY_BASELINES = ("PyTorch", "ONNX Runtime")


class CaseResult(NamedTuple):
    speedup: float
    label: str
    meets_target: bool
    primary_speedup: float  # Over the faster of PRIMARY_BASELINES; infinite if neither has the op.


def create_baseline_calls(case, x, thread_count):
    calls = {}
    for name, create_call in frameworks.CALL_FACTORIES.items():
        with contextlib.suppress(Exception):  # Each raises its own type for an unsupported dtype.
            if call := create_call(case, x, thread_count):
                call()
                calls[name] = call
    return calls


def measure_case(api, case, thread_count):
    """Return the seconds of poolserve, of the bandwidth bound, and of each baseline by name."""
    x = case.create_input()
    call = warm_up(api, case.bind_operation(api, x))
    inputs, result = call.args[:-1], call()
    bandwidth_call = make_bandwidth_baseline(
        inputs, result if isinstance(result, tuple) else [result]
    )
    baseline_calls = create_baseline_calls(case, x, thread_count)
    delay_seconds = 0.05 * (thread_count > 1)  # Lets a baseline's spinning threads park.
    seconds, bandwidth_seconds, *baseline_times = measure_interleaved(
        call, bandwidth_call, *baseline_calls.values(), delay_seconds=delay_seconds
    )
    baseline_seconds = dict(zip(baseline_calls, baseline_times, strict=True))
    return seconds, bandwidth_seconds / thread_count, baseline_seconds


def report_case(api, case, thread_count):
    """Print the row of `case`. Return its result, or None if no baseline supports it."""
    seconds, bound_seconds, baseline_seconds = measure_case(api, case, thread_count)
    columns = case.label, seconds * 1e6, bound_seconds * 1e6
    if not baseline_seconds:
        print_row(*columns, "none", "", "", "")
        return None
    name, best_seconds = min(baseline_seconds.items(), key=lambda item: item[1])
    speedup = best_seconds / seconds
    meets_target = seconds <= min(best_seconds, max(best_seconds / 2, 1.25 * bound_seconds))
    print_row(*columns, name, best_seconds * 1e6, speedup, "met" if meets_target else "missed")
    primary_seconds = min(baseline_seconds.get(name, math.inf) for name in PRIMARY_BASELINES)
    return CaseResult(speedup, case.label, meets_target, primary_seconds / seconds)


def report_groups(groups, thread_count):
    """Print a table per group and a summary. Return the results by group."""
    api, summary = create_local_api(thread_count), {}
    title = f"{thread_count} thread(s)"
    for group, group_cases in groups.items():
        columns = "µs", "bandwidth bound", "fastest baseline", "µs", "speed-up", "target"
        print_header(f"{group}, {title}", *columns)
        results = [report_case(api, case, thread_count) for case in group_cases]
        summary[group] = [result for result in results if result]
    print_header(title, "geometric mean", "worst", "targets met", "over PyTorch and ONNX Runtime")
    for group, results in summary.items():
        speedups, _, meets_targets, primary_speedups = zip(*results, strict=True)
        print_row(
            group,
            statistics.geometric_mean(speedups),
            "{:.2f} ({})".format(*min(results)),
            f"{sum(meets_targets)} of {len(results)}",
            statistics.geometric_mean(filter(math.isfinite, primary_speedups)),
        )
    return summary


def plot_speedups(summaries, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(summaries), sharey=True, figsize=(9, 3.2), squeeze=False)
    for panel, (thread_count, summary) in zip(panels[0], summaries.items(), strict=True):
        for group, results in reversed(summary.items()):
            panel.scatter([result.speedup for result in results], [group] * len(results), alpha=0.5)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(
            xscale="log",
            title=f"{thread_count} thread(s)",
            xlabel="speed-up over the fastest baseline",
        )
        panel.xaxis.set_major_formatter("{x:g}x")
    figure.savefig(path, bbox_inches="tight")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a substring of the groups or cases to time")
    parser.add_argument(
        "--threads", type=int, nargs="*", default=sorted({1, get_default_thread_count()})
    )
    parser.add_argument(
        "--seed", type=int, default=random.randrange(1000), help="the seed of the random shapes"
    )
    parser.add_argument("--plot", help="the output path of a plot of the speed-ups")
    args = parser.parse_args()
    print(f"{CpuBackend().target.cpu}, seed {args.seed}")
    groups = cases.select_cpu_groups(args.seed, args.only)
    summaries = {count: report_groups(groups, count) for count in args.threads}
    if args.plot:
        plot_speedups(summaries, args.plot)
    if not args.only:
        scaling.main()


if __name__ == "__main__":
    main()
