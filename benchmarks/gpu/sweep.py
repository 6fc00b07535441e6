"""Times the GPU kernels with each parameter of `GpuTuning` changed in turn.

Each entry is a fraction of the copy bandwidth. Column 0 has the default values.
"""

import argparse
import functools
import json
import random
import re
import statistics

from poolserve.engine.cuda import CudaDriver
from poolserve.engine.gpu import GpuBackend
from poolserve.kernels.heuristics.gpu import GpuTuning
from poolserve.local import Local
from poolserve_client.job import Operation, create_job

from .. import cases
from ..tables import print_header, print_row
from . import timing
from .instructions import describe_schedule

CHANGES = [
    {},
    {"use_staging": True},
    {"use_staging": False},
    {"shared_bytes": 12 << 10},
    {"shared_bytes": 44 << 10},
    {"staged_thread_bytes": 96},
    {"staged_thread_bytes": 384},
    {"direct_thread_bytes": 128},
    {"direct_thread_bytes": 512},
    {"block_threads": 64},
    {"block_threads": 128},
    {"channel_group_bytes": 128},
    {"channel_group_bytes": 4096},
    {"max_state_registers": 48},
]


def prepare_case(changes, case):
    """Compile each distinct plan of `case`, and return a function that times them."""
    job = create_job(Operation(case.operation), case.pooling, case.memory_shape, case.dtype)
    backends, plans = {}, []
    for change in changes:
        backend = GpuBackend(CudaDriver(0), tuning=GpuTuning(**change))
        plans.append(backend.get_program(job).launches)
        if backends.setdefault(plans[-1], backend) is backend:
            for launch in plans[-1]:  # The generic kernel is never timed, so it is not compiled.
                launch = launch.with_index_bits(32)
                backend.kernels.get_window_variant(launch).install_code(
                    backend.kernels.get(launch.specialize_shape())
                )

    def measure():
        inputs = timing.create_inputs(case)
        apis = [Local(lambda ordinal, backend=backend: backend) for backend in backends.values()]
        calls = [
            functools.partial(getattr(api, case.operation), *inputs, case.pooling) for api in apis
        ]
        copy = timing.create_copy_call(timing.count_moved_bytes(case, inputs, calls[0]()))
        copy_seconds, *times = timing.measure_device_seconds(copy, *calls)
        seconds = dict(zip(backends, times, strict=True))
        return [(copy_seconds / seconds[plan], describe_schedule(plan[0])) for plan in plans]

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=128, help="the size of each input")
    parser.add_argument("--only", default="", help="a regular expression that selects cases")
    parser.add_argument(
        "--changes", type=json.loads, default=CHANGES, help="a JSON list of objects"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(1000))
    arguments = parser.parse_args()
    selected = [
        case.scale_batch(arguments.mib << 20)
        for group, group_cases in cases.get_gpu_groups(arguments.seed).items()
        for case in group_cases
        if re.search(arguments.only, f"{group} {case.label}") and "unpool" not in case.operation
    ]
    prepare_changes = functools.partial(prepare_case, arguments.changes)
    rows = timing.run_in_two_phases(prepare_changes, selected)
    print_header("case", *map(str, range(len(arguments.changes))), "first", "best")
    for case, row in zip(selected, rows, strict=True):
        print_row(case.label, *(f"{fraction:.2f}" for fraction, _ in row), row[0][1], max(row)[1])
    print_header("column", "change", "geometric mean", "worst")
    for index, (change, column) in enumerate(
        zip(arguments.changes, zip(*rows, strict=True), strict=True)
    ):
        fractions = [fraction for fraction, _ in column]
        print_row(index, json.dumps(change), statistics.geometric_mean(fractions), min(fractions))


if __name__ == "__main__":
    main()
