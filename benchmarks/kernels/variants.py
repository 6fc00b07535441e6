"""Compares each case's generic kernels with the one specialized for its shape, on one thread.

Only the native call is timed. The baseline kernel serves a window's first calls, and the window's
kernel serves each new shape after that.
"""

import argparse
import functools
import random
import statistics
import time

from poolserve.engine.compiler import compile_to_function
from poolserve.engine.cpu import CpuBackend
from poolserve.kernels import abi
from poolserve_client.arrays import allocate_array, get_data_pointer
from poolserve_client.job import Operation, create_job

from .. import cases
from ..tables import print_header, print_row
from ..timing import measure_interleaved


def run_kernel(function, arguments, template):
    control = template[:]
    function(arguments, control.buffer_info()[0])


def measure_case(backend, case):
    """Return the baseline kernel's compile time, and the run times of all three kernels."""
    x = case.create_input()
    job = create_job(Operation.POOL, case.pooling, x.shape, case.dtype)
    launch, y = backend.get_program(job).kernels[0].launch, allocate_array(job.inputs[0])
    row = [job.batch_size, get_data_pointer(x), get_data_pointer(y), 0, 0]
    start_time = time.perf_counter()
    functions = [compile_to_function(launch.generic_kernel)]
    compile_seconds = time.perf_counter() - start_time
    functions += map(compile_to_function, (launch.specialize_window(), launch.specialize_shape()))
    template = abi.create_control_block(1, 1, row)
    calls = [
        functools.partial(run_kernel, function, launch.arguments, template)
        for function in functions
    ]
    return compile_seconds, *measure_interleaved(*calls, round_count=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a substring of the groups or cases to time")
    parser.add_argument("--seed", type=int, default=random.randrange(1000))
    args = parser.parse_args()
    backend, rows = CpuBackend(1), []
    print_header("case", "compile ms", "specialized µs", "baseline ratio", "window ratio")
    for group, group_cases in cases.select_cpu_groups(args.seed, args.only).items():
        for case in group_cases:
            if case.operation == "pool" and group != "batch 32" and case.shape[-1] < 3000:
                compile_seconds, *generic_times, seconds = measure_case(backend, case)
                rows.append([generic_seconds / seconds for generic_seconds in generic_times])
                print_row(case.label, compile_seconds * 1e3, seconds * 1e6, *rows[-1])
    print_header("kernel", "geometric mean", "worst", "within 1.5")
    for name, ratios in zip(("baseline", "window"), zip(*rows, strict=True), strict=True):
        within_count = f"{sum(ratio <= 1.5 for ratio in ratios)} of {len(ratios)}"
        print_row(name, statistics.geometric_mean(ratios), max(ratios), within_count)


if __name__ == "__main__":
    main()
