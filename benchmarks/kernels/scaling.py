"""How call time depends on window size and input size, and the fixed costs of a call."""

import functools
import itertools
import random
import statistics
import subprocess
import sys

import numpy as np

import poolserve

from .. import cases
from ..baselines import frameworks
from ..tables import print_header, print_row
from ..timing import measure_interleaved
from .local_api import create_local_api, warm_up

SMALL_CASE = cases.RESNET_STEM.replace(shape=(1, 16, 16, 16))


def print_comparison(name, call, baseline_name, baseline_call, repeat_count=1):
    seconds, baseline_seconds = (
        total / repeat_count for total in measure_interleaved(call, baseline_call)
    )
    print_row(
        name, seconds * 1e6, baseline_name, baseline_seconds * 1e6, seconds / baseline_seconds
    )


def prepare_call(api, case):
    return warm_up(api, case.bind_operation(api, case.create_input()))


def report_window_scaling(api):
    for reduction, channels_last in itertools.product(("max", "average"), (False, True)):
        wide, narrow = (
            cases.Case(
                f"{reduction} {window}/1",
                reduction,
                (1, 32, 128, 128),
                window,
                1,
                window // 2,
                channels_last=channels_last,
            )
            for window in (31, 5)
        )
        print_comparison(wide.label, prepare_call(api, wide), "window 5", prepare_call(api, narrow))


def report_batch_scaling(api):
    small, large = (cases.RESNET_STEM.replace(shape=(size, 64, 112, 112)) for size in (32, 320))
    print_comparison(large.label, prepare_call(api, large), "batch 32", prepare_call(api, small))


def report_call_overhead(api):
    x, descriptor = SMALL_CASE.create_input(), SMALL_CASE.pooling
    layer = poolserve.layer("torch", "max_pool2d", kernel_size=3, stride=2, padding=1)
    out = api.pool(x, descriptor)
    baseline_call = frameworks.create_onnxruntime_call(SMALL_CASE, x, 1)
    for name, call in {
        "max_pool": lambda: api.max_pool(x, 3, stride=2, padding=1),
        "a Layer": lambda: api.pool(x, layer),
        "a Descriptor": lambda: api.pool(x, descriptor),
        "a Descriptor and out=": lambda: api.pool(x, descriptor, out=out),
    }.items():
        print_comparison(
            f"16 KiB through {name}", warm_up(api, call), "ONNX Runtime", baseline_call
        )


def report_unique_shapes(api):
    descriptor, buffer = SMALL_CASE.pooling, cases.RESNET_STEM.create_input().ravel()
    model = frameworks.build_onnx_model(SMALL_CASE, [None] * 4, buffer.dtype)
    session = frameworks.create_onnx_session(model, 1)
    functions = lambda x: api.pool(x, descriptor), lambda x: session.run(None, {"x": x})[0]
    for channels, sizes in ((range(8, 24), range(8, 25)), (range(32, 64), range(32, 80))):
        shapes = random.Random(0).sample(list(itertools.product([1], channels, sizes, sizes)), 3000)
        inputs = [buffer[: np.prod(shape)].reshape(shape) for shape in shapes]
        call, baseline_call = (
            lambda pool=pool, inputs=inputs: [pool(x).size for x in inputs] for pool in functions
        )
        name = f"unique shapes of about {statistics.mean(x.nbytes for x in inputs) / 1024:.0f} KiB"
        print_comparison(name, call, "ONNX Runtime", baseline_call, len(inputs))


def report_new_exponents(api):
    x, exponents = SMALL_CASE.create_input(), itertools.count(1.501, 0.001)
    print_comparison(
        "16 KiB with a new Lp exponent",
        lambda: api.lp_pool(x, 3, p=next(exponents)),
        "a repeated exponent",
        warm_up(api, lambda: api.lp_pool(x, 3, p=2.5)),
    )


def report_cold_start():
    script = "import numpy, poolserve; poolserve.max_pool(numpy.ones((1, 8, 32, 32), 'f4'), 3)"
    call, baseline_call = (
        functools.partial(subprocess.check_call, [sys.executable, "-c", code])
        for code in (script, "import numpy")
    )
    print_comparison("a new process's first result", call, "importing NumPy", baseline_call)


def main():
    api = create_local_api(1)
    print_header("check", "µs", "baseline", "µs", "ratio")
    report_window_scaling(api)
    report_batch_scaling(api)
    report_call_overhead(api)
    report_unique_shapes(api)
    report_new_exponents(api)
    report_cold_start()


if __name__ == "__main__":
    main()
