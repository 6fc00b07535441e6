"""Compares the service with Triton (Python backend) under perf_analyzer, on loopback.

Run it with Triton's interpreter. Both serve the same max pooling, whose output is checked first.
The servers are timed in turns, and each setting is scored by its median over the rounds.
"""

import argparse
import collections
import contextlib
import itertools
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np

from ..baselines import servers, triton_server
from ..baselines.max_pool_model import MODEL_NAME
from ..server_process import start_server
from ..tables import print_header, print_row
from . import load_generator
from .load_generator import WORKLOADS, ClientConfig, ServerConfig
from .perf_analyzer import measure_inference_rate

SHAPES = [WORKLOADS[workload][0] for workload in ("small", "medium")]
SCENARIOS = list(itertools.product(SHAPES, (1, 32)))  # With the number of calls in flight.
POOLSERVE = "poolserve"
MODEL_FILE_TEXT = f"""
[models.{MODEL_NAME}]
system = "onnx"
op = "MaxPool"
params = {{ kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1] }}
shapes = {list(map(list, SHAPES))}
"""


@contextlib.contextmanager
def start_poolserve(python):
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "models.toml")
        model_path.write_text(MODEL_FILE_TEXT)
        program = ["env", f"POOLSERVE_MODELS={model_path}", python, "-m", "poolserve"]
        with start_server("cpu", program) as server:
            port = int(server.address.rpartition(":")[2])
            yield ServerConfig(Path(directory), port, instance_count=1, batching=True)


@contextlib.contextmanager
def start_servers(poolserve_python):
    """Yield the `ServerConfig` of poolserve and of each setting of Triton, by name."""
    with contextlib.ExitStack() as stack:
        configs = {POOLSERVE: stack.enter_context(start_poolserve(poolserve_python))}
        triton = servers.BASELINE_SERVERS["triton"]
        for instance_count, batching in itertools.product((1, 2), (True, False)):
            configs[f"Triton, {instance_count=}, {batching=}"] = stack.enter_context(
                servers.start_baseline_server(triton, instance_count, batching)
            )
        yield configs


def verify_server(server_config):
    for shape in SHAPES:
        config = ClientConfig("unary", np.random.default_rng(0).random(shape, np.float32), 1)
        with triton_server.connect_client(server_config, config) as start_loop:
            load_generator.verify_outputs(start_loop, config)


def measure_scenario(name, target, scenario, args):
    shape, in_flight = scenario
    sizes = shape if name == POOLSERVE else shape[1:]  # Triton's model has an implicit batch axis.
    options = [f"--shape=x:{','.join(map(str, sizes))}", f"--concurrency-range={in_flight}"]
    if args.streaming:
        options += ["--async", "--streaming"]
    elif in_flight > 1:
        options += ["--async"]
    return measure_inference_rate(target, MODEL_NAME, args.seconds, *options)


def print_rates(rates):
    columns = [f"{4 * math.prod(shape) >> 10} KiB, {count} in flight" for shape, count in SCENARIOS]
    print_header("calls/s", *columns)
    for name, row in rates.items():
        print_row(name, *row)
    ratios = [rate / max(triton_rates) for rate, *triton_rates in zip(*rates.values(), strict=True)]
    print_row("poolserve over the best Triton", *ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--poolserve-python", default=".venv/bin/python")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a timed run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streaming", action="store_true", help="call ModelStreamInfer")
    args = parser.parse_args()
    load_generator.restart_with_tuned_malloc()  # The servers and perf_analyzer inherit it.

    samples = collections.defaultdict(list)
    with start_servers(args.poolserve_python) as configs:
        for server_config in configs.values():
            verify_server(server_config)
        for _, scenario, name in itertools.product(range(args.rounds), SCENARIOS, configs):
            samples[name, scenario].append(
                measure_scenario(name, configs[name].target, scenario, args)
            )
    print_rates(
        {name: [statistics.median(samples[name, key]) for key in SCENARIOS] for name in configs}
    )


if __name__ == "__main__":
    main()
