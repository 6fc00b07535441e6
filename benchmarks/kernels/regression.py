"""Compares the kernel times of this source tree with those of another, on one thread.

Each tree runs in its own process, and the two are timed alternately. A ratio is this tree's time
divided by the baseline's, so a ratio above 1 is a slowdown.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .. import cases
from ..tables import print_header, print_row

ROOT = Path(__file__).resolve().parents[2]
WORST_CASE_COUNT = 10


class Comparison(NamedTuple):
    ratio: float
    label: str
    baseline_microseconds: float
    current_microseconds: float


class Worker:
    """A `regression_worker` process that imports poolserve from the source tree `tree`."""

    def __init__(self, tree, seed):
        search_path = os.pathsep.join(str(tree / package) for package in ("client", "server"))
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.kernels.regression_worker", tree, str(seed)],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": search_path, "POOLSERVE_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._tree = tree

    def send(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def receive(self):
        if not (line := self._process.stdout.readline()):
            sys.exit(f"the worker for {self._tree} exited with code {self._process.wait()}")
        return json.loads(line)

    def close(self):
        self._process.communicate()


def compare_case(baseline, current, group, case_index, round_count):
    """Return the median of the rounds' ratios, and each tree's median microseconds."""
    times = {baseline: [], current: []}
    for worker in times:  # Both trees compile in parallel.
        worker.send("prepare", group, case_index)
    for worker in times:
        worker.receive()
    for round_index in range(round_count):
        for worker in (baseline, current) if round_index % 2 else (current, baseline):
            worker.send("measure")
            times[worker].append(worker.receive() * 1e6)
    ratios = [lhs / rhs for lhs, rhs in zip(times[current], times[baseline], strict=True)]
    return map(statistics.median, (ratios, times[baseline], times[current]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline", type=Path, required=True, metavar="DIRECTORY", help="the other source tree"
    )
    parser.add_argument("--only", default="", help="a substring of the groups or cases to time")
    parser.add_argument("--rounds", type=int, default=10, help="measurements per tree and case")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random shapes")
    args = parser.parse_args()
    if not (args.baseline / "server" / "poolserve").is_dir():
        parser.error(f"--baseline={args.baseline}: has no server/poolserve directory")
    if not (groups := cases.select_cpu_groups(args.seed, args.only)):
        parser.error(f"--only={args.only!r}: matches no case")

    all_groups, all_comparisons = cases.get_cpu_groups(args.seed), []
    with (
        contextlib.closing(Worker(args.baseline.resolve(), args.seed)) as baseline,
        contextlib.closing(Worker(ROOT, args.seed)) as current,
    ):
        print_header("group", "cases", "time ratio: geometric mean", "best", "worst")
        for group, group_cases in groups.items():
            comparisons = []
            for case in group_cases:
                case_index = all_groups[group].index(case)
                ratio, *times = compare_case(baseline, current, group, case_index, args.rounds)
                comparisons.append(Comparison(ratio, case.label, *times))
            ratios = [comparison.ratio for comparison in comparisons]
            mean = statistics.geometric_mean(ratios)
            print_row(group, len(ratios), f"{mean:.3f}", min(ratios), max(ratios))
            all_comparisons += comparisons
    print_header("time ratio", "worst cases", "baseline, µs", "this tree, µs")
    for comparison in sorted(all_comparisons, reverse=True)[:WORST_CASE_COUNT]:
        print_row(*comparison)


if __name__ == "__main__":
    main()
