"""Compares resident GPU calls with a copy, PyTorch, `torch.compile` and cuDNN, and checks outputs.

A case's target is half the fastest baseline's time or the time at 85% of the copy bandwidth,
whichever is longer, but at most the baseline's time.
"""

import argparse
import contextlib
import functools
import os
import random
import re
import statistics
from typing import NamedTuple

import cupy
import numpy as np
import torch

import poolserve
from poolserve.local import Local
from poolserve_client.core.dtypes import DTYPES

from .. import cases
from ..baselines import cudnn, pytorch
from ..tables import print_header, print_row
from . import timing

TARGET_BANDWIDTH_FRACTION = 0.85
api = Local()


class Measurement(NamedTuple):
    seconds: float
    moved_bytes: int
    copy_seconds: float
    baseline_seconds: dict[str, float]

    @property
    def bandwidth_fraction(self):
        return self.copy_seconds / self.seconds

    @property
    def speedup(self):
        return min(self.baseline_seconds.values()) / self.seconds if self.baseline_seconds else None

    @property
    def meets_target(self):
        speedup = self.speedup or 1
        return speedup >= 2 or (
            speedup >= 1 and self.bandwidth_fraction >= TARGET_BANDWIDTH_FRACTION
        )


def copy_last_sample(array):
    bits = cupy.from_dlpack(array.view(torch.uint8)) if torch.is_tensor(array) else array.view("u1")
    return bits[-1:].get().view(DTYPES[str(array.dtype).removeprefix("torch.")])


def check_result(case, inputs, result):
    """Compare the last sample with the CPU's result."""
    expected = getattr(poolserve, case.operation)(*map(copy_last_sample, inputs), case.pooling)
    outputs = zip(*(r if isinstance(r, tuple) else [r] for r in (result, expected)), strict=True)
    is_exact = case.reduction == "max" or "int" in case.dtype
    tolerance = {"float16": 1e-3, "bfloat16": 8e-3}.get(case.dtype, 1e-5) * (not is_exact)
    for actual, reference in outputs:
        pair = (array.astype(np.float64) for array in (copy_last_sample(actual), reference))
        np.testing.assert_allclose(
            *pair, tolerance or 1e-6 * ("back" in case.operation), err_msg=case.label
        )


def create_baseline_calls(case, x, y, compile_function):
    builders = {
        "PyTorch": lambda: pytorch.create_call(case, x),
        "torch.compile": lambda: (
            compile_function and pytorch.create_call(case, x.detach(), compile_function)
        ),
        "cuDNN": lambda: cudnn.create_call(case, x, y),
    }
    calls = {}
    for name, build in builders.items():
        with contextlib.suppress(RuntimeError):  # Raised for an unsupported dtype.
            if call := build():
                call()
                calls[name] = call
    return calls


def prepare_case(uses_torch_compile, case):
    """Compile everything for `case`, check its result, and return a function that times it."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    torch._functorch.config.donated_buffer = False
    compiled = []

    def compile_once(function):
        if not compiled:
            compiled.append(torch.compile(function, dynamic=False))
        return compiled[0]

    def create_calls():
        inputs = timing.create_inputs(case)
        call = functools.partial(getattr(api, case.operation), *inputs, case.pooling)
        result = timing.specialize_kernels(api.get_gpu(), call)
        (x,) = timing.create_inputs(case.replace(operation="pool"))
        y = x.new_empty(poolserve.output_shape(x.shape, case.pooling))
        baselines = create_baseline_calls(case, x, y, uses_torch_compile and compile_once)
        return inputs, call, result, baselines, (x, y)

    def measure():
        inputs, call, result, baselines, _baseline_tensors = create_calls()
        moved_bytes = timing.count_moved_bytes(case, inputs, result)
        calls = call, timing.create_copy_call(moved_bytes), *baselines.values()
        seconds, copy_seconds, *baseline_times = timing.measure_device_seconds(*calls)
        return Measurement(
            seconds, moved_bytes, copy_seconds, dict(zip(baselines, baseline_times, strict=True))
        )

    inputs, _, result, _, _ = create_calls()
    check_result(case, inputs, result)
    return measure


def summarize_group(name, measurements):
    fractions = [measurement.bandwidth_fraction for measurement in measurements]
    speedups = [measurement.speedup for measurement in measurements if measurement.speedup] or [
        float("nan")
    ]
    return (
        name,
        *(function(fractions) for function in (statistics.geometric_mean, min)),
        *(function(speedups) for function in (statistics.geometric_mean, min)),
        sum(speedup < 1 for speedup in speedups),
        f"{sum(measurement.meets_target for measurement in measurements)} of {len(measurements)}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=128, help="the size of each input")
    parser.add_argument("--only", default="", help="a regular expression that selects cases")
    parser.add_argument("--sample", type=int, help="time only this many cases, drawn at random")
    parser.add_argument(
        "--no-torch-compile", action="store_true", help="skip the slowest baseline to build"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(1000))
    arguments = parser.parse_args()
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "POOLSERVE_THREADS": "1"}
    print(f"{api.get_gpu().driver.name}; PyTorch {torch.__version__}", end="; ")
    print(f"cuDNN {torch.backends.cudnn.version()}; CuPy {cupy.__version__}")

    selected = [
        (group, case.scale_batch(arguments.mib << 20))
        for group, entries in cases.get_gpu_groups(arguments.seed).items()
        for case in entries
        if re.search(arguments.only, f"{group} {case.label}")
    ]
    if arguments.sample:
        sample = random.Random(arguments.seed).sample(
            selected, min(arguments.sample, len(selected))
        )
        selected = [entry for entry in selected if entry in sample]
    prepare = functools.partial(prepare_case, not arguments.no_torch_compile)
    measurements = timing.run_in_two_phases(prepare, [case for _, case in selected])
    by_group = {}
    for (group, case), measurement in zip(selected, measurements, strict=True):
        if group not in by_group:
            print_header(
                group, "µs", "GB/s", "fraction of copy bandwidth", "speed-up", "baselines, µs"
            )
        by_group.setdefault(group, []).append(measurement)
        baselines = ", ".join(
            f"{name} {seconds * 1e6:.0f}" for name, seconds in measurement.baseline_seconds.items()
        )
        bandwidth = measurement.moved_bytes / measurement.seconds / 1e9
        print_row(
            case.label,
            measurement.seconds * 1e6,
            bandwidth,
            measurement.bandwidth_fraction,
            measurement.speedup or "",
            baselines,
        )
    title = f"{arguments.mib} MiB, seed {arguments.seed}"
    print_header(
        title, "fraction: mean", "worst", "speed-up: mean", "worst", "slower", "targets met"
    )
    for name, entries in (by_group | {"all": measurements}).items():
        print_row(*summarize_group(name, entries))


if __name__ == "__main__":
    main()
