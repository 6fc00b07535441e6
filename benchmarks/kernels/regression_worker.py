"""Times one source tree for `regression`, through the public API only.

The arguments are the tree and the seed. Each line of stdin is a JSON request, either
["prepare", group, case_index] or ["measure"], and each line of stdout is a JSON response.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

import poolserve

from .. import cases
from ..timing import measure_median_seconds

MEASUREMENT_SECONDS = 0.01
PAGE_BYTES = 4096
# Either amount of use makes poolserve compile a specialized kernel for a shape.
WARM_UP_CALL_COUNT, WARM_UP_BYTES = 20, 32 << 20
POLL_SECONDS, IDLE_CPU_SECONDS = 0.03, 0.0005


def copy_page_aligned(array):
    """Return a page-aligned copy. Alignment affects kernel times, and differs between processes."""
    buffer = np.empty(array.nbytes + PAGE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % PAGE_BYTES
    aligned = buffer[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
    aligned[...] = array
    return aligned


def get_background_cpu_seconds():
    return time.process_time() - time.thread_time()


def wait_until_background_idle():
    while True:
        start_seconds = get_background_cpu_seconds()
        time.sleep(POLL_SECONDS)
        if get_background_cpu_seconds() - start_seconds < IDLE_CPU_SECONDS:
            return


def warm_up(call, input_bytes):
    """Repeat `call` until it no longer triggers a compilation.

    The public API cannot wait for the compiler thread, so its CPU time is polled instead.
    """
    while True:
        start_seconds = get_background_cpu_seconds()
        for _ in range(min(WARM_UP_CALL_COUNT, WARM_UP_BYTES // input_bytes + 3)):
            call()
        wait_until_background_idle()
        if get_background_cpu_seconds() - start_seconds < IDLE_CPU_SECONDS:
            return


def main():
    tree, seed = sys.argv[1:]
    if not Path(poolserve.__file__).is_relative_to(tree):
        sys.exit(f"imported {poolserve.__file__}, which is outside {tree}")
    groups = cases.get_cpu_groups(int(seed))
    for command, *arguments in map(json.loads, sys.stdin):
        if command == "prepare":
            group, case_index = arguments
            case = groups[group][case_index]
            x = copy_page_aligned(case.create_input())
            call = case.bind_operation(poolserve, x)
            warm_up(call, x.nbytes)
            response = None
        else:
            response = measure_median_seconds(call, MEASUREMENT_SECONDS)
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    main()
