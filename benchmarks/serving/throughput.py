"""Compares the service with Triton (Python backend) and a plain grpcio server, on loopback.

Each setting is timed once per round, and scored by its median over the rounds. The tables show the
best setting: instances, batching, mode and client for a baseline, and the client for a stub.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import math
import statistics
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import psutil

from poolserve_client import AsyncClient, Client, Descriptor
from poolserve_client.wire import pooling_pb2 as pb
from poolserve_client.wire.pooling_pb2_grpc import PoolServiceStub

from ..baselines import grpcio_server, servers
from ..server_process import start_server
from ..tables import print_header, print_row
from . import load_generator
from .h2load import measure_unary_calls
from .load_generator import WORKLOADS, ClientConfig


class Scenario(NamedTuple):
    workload: str
    in_flight: int


MAX_POOL = Descriptor(reduction="max", window=3, stride=2, padding=1)
MAX_POOL_MESSAGE = pb.Pooling(
    reduction=1, layout=1, window=[3, 3], stride=[2, 2], padding=[{"before": 1, "after": 1}] * 2
)
SCENARIOS = [
    Scenario(workload, in_flight)
    for workload, (_, max_in_flight) in WORKLOADS.items()
    for in_flight in (1, max_in_flight)
]
CLIENT_MODES = ["TCP", "default", "zero-copy", "async TCP", "async", "stub", "h2load"]
NO_METRICS_SCRIPT = (
    "from poolserve.service.metrics import Recorder; from poolserve.cli import main;"
    "Recorder.observe = Recorder.add = lambda *_: None; main()"
)


def compute_score(measurement, in_flight):
    """Return calls per second under load, or the reciprocal of the median latency."""
    has_median = in_flight == 1 and "p50_ms" in measurement  # h2load reports only the mean.
    return 1000 / measurement["p50_ms"] if has_median else measurement["requests_per_s"]


def measure_baseline(name, python, baseline, seconds):
    """Yield (name, scenario, setting, score) for each setting of a baseline server."""
    command = [python, "-m", servers.__name__, baseline, "--seconds", str(seconds)]
    for measurement in map(json.loads, subprocess.check_output(command).splitlines()):
        scenario = Scenario(measurement["workload"], measurement["in_flight"])
        setting = tuple(measurement[key] for key in ("instances", "batching", "mode", "client"))
        label = name + ", shared memory" * ("shm" in measurement["mode"])
        label += ", h2load" * (measurement["mode"] == "h2load")
        yield label, scenario, setting, compute_score(measurement, scenario.in_flight)


def measure_poolserve(address, modes, seconds):
    """Yield (name, scenario, setting, score) for each client mode."""
    for mode, scenario in itertools.product(modes, SCENARIOS):
        for use_asyncio in (False, True) if mode == "stub" else (False,):
            score = measure_scenario(address, mode, scenario, seconds, use_asyncio)
            yield mode, scenario, use_asyncio, score


def select_best_medians(results):
    """Return the median score of the best setting, by name and scenario."""
    rounds, best_scores = collections.defaultdict(list), collections.defaultdict(dict)
    for name, scenario, setting, score in results:
        rounds[name, scenario, setting].append(score)
    for (name, scenario, _), scores in rounds.items():
        previous_best = best_scores[name].get(scenario, 0)
        best_scores[name][scenario] = max(previous_best, statistics.median(scores))
    return best_scores


def wrap_client(client, get_input, outputs):
    """Adapt `client` to the load generator. A slot pools `get_input(slot)` into `outputs[slot]`."""
    if isinstance(client, AsyncClient):
        return load_generator.wrap_async_call(
            lambda slot: client.submit(get_input(slot), MAX_POOL, out=outputs[slot]),
            lambda slot, y: y,
        )
    if len(outputs) == 1:
        return load_generator.wrap_blocking_call(
            lambda slot: client.pool(get_input(slot), MAX_POOL, out=outputs[slot])
        )

    def submit(slot, on_done):
        future = client.submit(get_input(slot), MAX_POOL, out=outputs[slot])
        future.add_done_callback(lambda future: on_done(future.exception() or future.result()))

    return load_generator.wrap_callback_call(submit)


def create_request(x):
    dtype = pb.DATA_TYPE_FLOAT32
    return pb.PoolRequest(data=x.tobytes(), shape=x.shape, dtype=dtype, pooling=MAX_POOL_MESSAGE)


@contextlib.contextmanager
def connect_stub(address, config):
    def decode(slot, response):
        return np.frombuffer(response.data, np.float32).reshape(response.shape)

    with load_generator.open_channel(address, config) as channel:
        yield load_generator.wrap_unary_method(
            PoolServiceStub(channel).Pool, lambda slot: create_request(config.x), decode, config
        )


@contextlib.contextmanager
def connect_client(address, config):
    is_async = "async" in config.mode
    client = (AsyncClient if is_async else Client)(address, shared_memory="TCP" not in config.mode)
    inputs, outputs = [config.x] * config.in_flight, [None] * config.in_flight
    if config.mode == "zero-copy":
        inputs = [client.empty(config.x.shape) for _ in inputs]
        outputs = [client.empty(load_generator.compute_output_shape(x.shape)) for x in inputs]
        for x in inputs:
            x[...] = config.x
    yield wrap_client(client, inputs.__getitem__, outputs)
    asyncio.run(client.close()) if is_async else client.close()


def measure_scenario(address, mode, scenario, seconds, use_asyncio=False):
    x = np.random.default_rng(0).random(WORKLOADS[scenario.workload][0], np.float32)
    config = ClientConfig(mode, x, scenario.in_flight, use_asyncio)
    if mode == "h2load":
        request = "/poolserve.v1.PoolService/Pool", create_request(x).SerializeToString()
        return measure_unary_calls(address, *request, config, seconds)["requests_per_s"]
    with (connect_stub if mode == "stub" else connect_client)(address, config) as start_loop:
        measurement = load_generator.measure_load(start_loop, config, seconds)
    return compute_score(measurement, scenario.in_flight)


def print_scores(scores):
    columns = [f"{workload}, {in_flight} in flight" for workload, in_flight in SCENARIOS]
    print_header("median ms, or calls/s", *columns)
    for name, row in scores.items():
        print_row(name, *(row[key] if key.in_flight > 1 else 1000 / row[key] for key in SCENARIOS))


def print_ratios(scores):
    columns = [f"{workload}, {in_flight}" for workload, in_flight in SCENARIOS]
    print_header("ratio", *columns, "geometric mean")
    for name, baseline in [
        ("h2load", "Triton, h2load"),
        ("TCP", "Triton"),
        ("async TCP", "Triton"),
        ("default", "Triton"),
        ("async", "Triton"),
        ("zero-copy", "Triton, shared memory"),
        ("stub", "plain grpcio"),
    ]:
        if name in scores and baseline in scores:
            ratios = [scores[name][scenario] / scores[baseline][scenario] for scenario in SCENARIOS]
            print_row(f"{name} over {baseline}", *ratios, statistics.geometric_mean(ratios))


def report_metrics_overhead(server, seconds):
    with start_server("cpu", [sys.executable, "-c", NO_METRICS_SCRIPT]) as no_metrics_server:
        ratios = [
            measure_scenario(server.address, "default", SCENARIOS[1], seconds)
            / measure_scenario(no_metrics_server.address, "default", SCENARIOS[1], seconds)
            for _ in range(15)
        ]
    print(f"\nMetrics cost {1 - statistics.median(ratios):.1%} of small-request throughput.")


def report_unique_shapes(server, seconds):
    buffer = np.random.default_rng(0).random(1 << 16, np.float32)
    shapes = itertools.cycle(itertools.product([1], range(1, 32), range(4, 33), range(4, 33)))
    config = ClientConfig("unary", buffer, 32)

    def get_next_input(slot):
        shape = next(shapes)
        return buffer[: math.prod(shape)].reshape(shape)

    def measure_rate(start_loop):
        latencies, elapsed_seconds = load_generator.run_closed_loop(start_loop, config, 3 * seconds)
        return len(latencies) / elapsed_seconds

    rates, resident_mib, baseline_rates = [], [], []
    with Client(server.address, shared_memory=False) as client:
        for _ in range(4):
            rates.append(measure_rate(wrap_client(client, get_next_input, [None] * 32)))
            resident_mib.append(psutil.Process(server.pid).memory_info().rss >> 20)
    baseline = servers.BASELINE_SERVERS["grpcio"]
    for thread_count in (1, 2):
        with (
            servers.start_baseline_server(baseline, thread_count, batching=False) as server_config,
            load_generator.open_channel(server_config.target, config) as channel,
        ):
            start_loop = load_generator.wrap_unary_method(
                grpcio_server.create_pool_method(channel),
                lambda slot: grpcio_server.encode_tensor(get_next_input(slot)),
                lambda slot, response: grpcio_server.decode_tensor(response),
                config,
            )
            baseline_rates.append(measure_rate(start_loop))
    rate = statistics.median(rates)
    speedup = rate / max(baseline_rates)
    print(f"Unique shapes, over TCP: {rate:,.0f} calls/s, {speedup:.2f}x plain grpcio.")
    print(f"The server's resident MiB after each of the four runs: {resident_mib}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton-python", help="Triton's interpreter; omit it to skip baselines")
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of a timed loop")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--modes", nargs="+", choices=CLIENT_MODES, default=CLIENT_MODES)
    args = parser.parse_args()
    load_generator.restart_with_tuned_malloc()  # The server inherits it, as the baselines do.

    with start_server("cpu") as server:
        results = []
        for _ in range(args.rounds):
            results += measure_poolserve(server.address, args.modes, args.seconds)
            if args.triton_python:
                results += measure_baseline("plain grpcio", sys.executable, "grpcio", args.seconds)
                results += measure_baseline("Triton", args.triton_python, "triton", args.seconds)
        scores = select_best_medians(results)
        print_scores(scores)
        print_ratios(scores)
        if args.triton_python:
            report_metrics_overhead(server, args.seconds)
            report_unique_shapes(server, args.seconds)


if __name__ == "__main__":
    main()
