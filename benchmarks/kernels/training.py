"""Times the forward and backward pass of the classic layers, with and without `replace_pooling`.

The last two columns divide poolserve's time. "kernels" is the same work through the NumPy API, and
"overhead" is the rest: autograd, and the conversion between tensors and arrays.
"""

import argparse
import copy
import statistics

import torch

from poolserve.torch import replace_pooling
from poolserve_client.torch import executors

from .. import cases
from ..tables import print_header, print_row
from ..timing import measure_interleaved
from .local_api import create_local_api, warm_up

TARGET_SPEEDUPS = {"NCHW": 3.0, "channels_last": 1.0}
MEMORY_FORMATS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}


def create_module(case):
    if case.window is None:
        return torch.nn.AdaptiveAvgPool2d(1)
    module_class = torch.nn.MaxPool2d if case.reduction == "max" else torch.nn.AvgPool2d
    return module_class(case.window, case.stride, case.padding, ceil_mode=case.ceil)


def create_training_call(module, x):
    grad_y = torch.rand_like(module(x))
    return lambda: torch.autograd.grad(module(x), x, grad_y)


def create_kernel_call(api, case, x):
    """Return a function that makes the NumPy API calls of a replaced module."""
    pooling = case.pooling
    if case.reduction == "max":
        return lambda: api.pool_backward_with_indices(
            *api.pool_with_indices(x, pooling), pooling, shape=x.shape
        )
    return lambda: api.pool_backward(x, api.pool(x, pooling), pooling)


def measure_case(api, case, memory_format, thread_count):
    """Return the seconds of PyTorch, of poolserve, and of poolserve's kernels alone."""
    x = torch.from_numpy(case.create_input()).contiguous(memory_format=memory_format)
    kernel_call = create_kernel_call(api, case, x.numpy())
    module = create_module(case)
    replaced_module = replace_pooling(copy.deepcopy(module))
    x.requires_grad_()
    baseline_call, call = (create_training_call(each, x) for each in (module, replaced_module))
    torch.testing.assert_close(replaced_module(x), module(x))
    delay_seconds = 0.02 * (thread_count > 1)  # Lets the other library's spinning threads park.
    calls = baseline_call, warm_up(api, call), warm_up(api, kernel_call)
    return measure_interleaved(*calls, delay_seconds=delay_seconds, round_count=2)


def report_cases(selected_cases, thread_count):
    """Print a table for each memory format. Return the rows of the summary."""
    api, summary = create_local_api(thread_count), []
    executors.local_provider = lambda: api
    torch.set_num_threads(thread_count)
    for name, memory_format in MEMORY_FORMATS.items():
        title, target, speedups = f"{name}, {thread_count} thread(s)", TARGET_SPEEDUPS[name], []
        print_header(title, "PyTorch µs", "poolserve µs", "speed-up", "kernels", "overhead")
        for case in selected_cases:
            times = measure_case(api, case, memory_format, thread_count)
            baseline_time, total_time, kernel_time = (seconds * 1e6 for seconds in times)
            speedups.append(baseline_time / total_time)
            label, overhead = case.label.removesuffix(" first"), total_time - kernel_time
            print_row(label, baseline_time, total_time, speedups[-1], kernel_time, overhead)
        met_count = f"{sum(speedup >= target for speedup in speedups)} of {len(speedups)}"
        mean = statistics.geometric_mean(speedups)
        summary.append((title, mean, min(speedups), target, met_count))
    return summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a substring of the cases to time")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--batch", type=int, default=1, help="the batch size")
    args = parser.parse_args()
    selected_cases = [
        case.replace(shape=(args.batch, *case.shape[1:]))
        for case in cases.CLASSIC_NETWORKS
        if args.only in case.label
    ]
    summary = [row for count in args.threads for row in report_cases(selected_cases, count)]
    print_header("forward and backward", "geometric mean", "worst", "target", "targets met")
    for row in summary:
        print_row(*row)


if __name__ == "__main__":
    main()
