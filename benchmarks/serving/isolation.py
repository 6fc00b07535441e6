"""Measures one client's small calls while another sends each kind of heavy traffic.

The small calls are paced, and take turns among shared memory, a TCP stream and unary calls.
"""

import argparse
import contextlib
import itertools
import re
import time
from typing import NamedTuple

import grpc
import numpy as np
import psutil

from poolserve_client import Client, PoolError
from poolserve_client.wire import pooling_pb2 as pb
from poolserve_client.wire.pooling_pb2_grpc import PoolServiceStub

from ..server_process import start_server
from ..tables import print_header, print_row
from . import heavy_traffic
from .heavy_traffic import MAX_POOL, MIB

SMALL_SHAPE = (1, 16, 16, 16)
PAUSE_SECONDS = 0.002


class SmallCallResult(NamedTuple):
    latencies: list[float]
    errors: list[str]
    peak_resident_bytes: int


@contextlib.contextmanager
def open_small_calls(address):
    """Yield a function that makes one small call, for each way of calling."""
    x, message = (
        np.ones(SMALL_SHAPE, np.float32),
        heavy_traffic.encode_request(MAX_POOL, SMALL_SHAPE),
    )
    with (
        Client(address) as local_client,
        Client(address, shared_memory=False) as tcp_client,
        grpc.insecure_channel(address, heavy_traffic.CHANNEL_OPTIONS) as channel,
    ):
        call_unary = channel.unary_unary(heavy_traffic.POOL_METHOD)
        calls = [
            lambda: local_client.pool(x, MAX_POOL),
            lambda: tcp_client.pool(x, MAX_POOL),
            lambda: call_unary(message, timeout=60),
        ]
        for call in calls:
            call()
        yield calls


def measure_small_calls(calls, server_pid, seconds):
    latencies, errors, peak_bytes, process = [], [], 0, psutil.Process(server_pid)
    stop_time = time.monotonic() + seconds
    for call in itertools.cycle(calls):
        if (start_time := time.monotonic()) > stop_time:
            return SmallCallResult(latencies, errors, peak_bytes)
        try:
            call()
        except (PoolError, grpc.RpcError) as error:
            errors.append(repr(error))
        latencies.append(time.monotonic() - start_time)
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(PAUSE_SECONDS)


def measure_overrun_seconds(address, timeout):
    """Return how long after its deadline of `timeout` seconds a long kernel's call is answered."""
    shape = (1, 2048, 2048, 3)
    payload, header = (
        np.ones(shape, np.float32).tobytes(),
        heavy_traffic.encode_header(heavy_traffic.SLOW_POOL, shape),
    )
    # The deadline starts with the first message, which is small.
    messages = [
        pb.PoolStreamRequest(parts=[{"id": 1, "request": header, "timeout_seconds": timeout}]),
        pb.PoolStreamRequest(payload=payload, parts=[{"id": 1, "payload_bytes": len(payload)}]),
    ]
    with grpc.insecure_channel(address, heavy_traffic.CHANNEL_OPTIONS) as channel:
        deadline = time.monotonic() + timeout
        *_, response = PoolServiceStub(channel).PoolStream(iter(messages))
        assert response.parts[0].error.kind == "deadline_exceeded"
        return time.monotonic() - deadline


def print_result(name, result):
    percentiles = map(float, np.percentile(result.latencies, [50, 99, 100]) * 1e3)
    print_row(
        name,
        len(result.latencies),
        *percentiles,
        len(result.errors),
        result.peak_resident_bytes // MIB,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each kind of traffic")
    parser.add_argument("--only", default="", help="a regular expression for the kinds")
    args = parser.parse_args()
    print_header("other traffic", "calls", "median ms", "p99 ms", "max ms", "failed", "peak MiB")
    with start_server("cpu") as server, open_small_calls(server.address) as calls:
        measure_small_calls(calls, server.pid, 2)  # Its kernel is specialized meanwhile.
        overrun = max(
            measure_overrun_seconds(server.address, 0.6 + index / 23) for index in range(5)
        )
        print_result("none", measure_small_calls(calls, server.pid, args.seconds))
        for name in filter(re.compile(args.only).search, heavy_traffic.GENERATORS):
            with heavy_traffic.generate_traffic(name, server.address, args.seconds + 1):
                time.sleep(0.5)
                print_result(name, measure_small_calls(calls, server.pid, args.seconds))
        print(f"\nA long kernel stopped at most {overrun * 1e3:.0f} ms after its deadline.")


if __name__ == "__main__":
    main()
