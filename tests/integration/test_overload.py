"""Behaviour under overload: the client backlog, goodput and memory."""

import os
import time
from types import NoneType

import numpy as np
import psutil
import pytest

import poolserve
from poolserve.service.settings import MIB, Settings
from poolserve_client import Client, DeadlineExceededError, OverloadedError
from support.random_cases import create_random_tensor
from support.servers import Server, wait_until
from support.transport_marks import parametrize_transport

WARM_UP_SECONDS = 2


@pytest.fixture(scope="module")
def small_queue_server():
    with Server("--max-queued-bytes", "1MiB") as server:
        yield server


@parametrize_transport
def test_backlog_over_max_queued_bytes_completes_without_retries(small_queue_server, shared_memory):
    pooling = poolserve.Descriptor(reduction="max", window=2)
    inputs = list(np.random.default_rng(0).random((300, 1, 4, 64, 64), np.float32))
    with Client(small_queue_server.address, shared_memory=shared_memory) as client:
        futures = [client.submit(x, pooling) for x in inputs]
        for index, (x, future) in enumerate(zip(inputs, futures, strict=True)):
            if index % 7 == 0:
                futures[-index].cancel()
            if not future.cancelled():
                np.testing.assert_array_equal(future.result(), poolserve.pool(x, pooling))
        assert client.stats.retries == 0


def get_private_bytes(server):
    """Return the server's RSS without shared memory, which has a separate limit."""
    memory = psutil.Process(server.process.pid).memory_info()
    return memory.rss - memory.shared


def run_open_loop_load(server, rate, duration_seconds, x, pooling, shared_memory):
    """Send `rate` calls per second from four clients. Return the goodput and peak private bytes."""
    peak_bytes, outcomes = 0, []
    clients = [Client(server.address, timeout=1, shared_memory=shared_memory) for _ in range(4)]
    start_time, call_count = time.monotonic(), int(rate * duration_seconds)

    def record_outcome(future):  # The future is not retained, because its result takes memory.
        outcomes.append((time.monotonic(), type(future.exception())))

    for index in range(call_count):
        time.sleep(max(start_time + index / rate - time.monotonic(), 0))
        clients[index % 4].submit(x, pooling).add_done_callback(record_outcome)
        if index % 20 == 0:
            peak_bytes = max(peak_bytes, get_private_bytes(server))
    end_time = time.monotonic()
    assert end_time - start_time < 1.05 * duration_seconds, f"cannot generate {rate:.0f} calls/s"
    wait_until(lambda: len(outcomes) == call_count)
    for client in clients:
        client.close()
    assert {error for _, error in outcomes} <= {DeadlineExceededError, OverloadedError, NoneType}
    measurement_start_time = start_time + WARM_UP_SECONDS
    success_count = sum(
        measurement_start_time < timestamp <= end_time and error is NoneType
        for timestamp, error in outcomes
    )
    return success_count / (end_time - measurement_start_time), peak_bytes


def measure_peak_throughput(client, x, pooling):
    def measure_throughput(concurrency):
        start_time = time.monotonic()
        for _ in range(256 // concurrency):
            client.pool_many([x] * concurrency, pooling)
        return 256 / (time.monotonic() - start_time)

    return max(measure_throughput(concurrency) for concurrency in (4, 16, 64))


@pytest.fixture
def isolate_cpu_affinity():
    """Pin new processes to one core. Calling the result moves this thread to the other cores."""
    server_core, *client_cores = original_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [server_core])
    yield lambda: os.sched_setaffinity(0, client_cores)
    os.sched_setaffinity(0, original_cores)


@pytest.mark.slow
@parametrize_transport
@pytest.mark.parametrize("max_queued_bytes", [64 * MIB, Settings().max_queued_bytes])
def test_fivefold_overload_preserves_goodput_and_memory_bound(
    max_queued_bytes, shared_memory, isolate_cpu_affinity
):
    x = create_random_tensor(0, (1, 128, 128, 16), "float16")
    window = {"kernel": [11, 11], "stride": [1, 1], "pad": [5, 5, 5, 5]}
    layer = poolserve.layer("tosa", "AVG_POOL2D", acc_type="fp16", **window)  # Compute-bound.
    with Server("--max-queued-bytes", max_queued_bytes) as server:
        isolate_cpu_affinity()  # Otherwise the load generator would reduce the server's capacity.
        with Client(server.address, shared_memory=shared_memory) as client:
            client.pool(x, layer)
            idle_bytes = get_private_bytes(server)
            capacity = measure_peak_throughput(client, x, layer)
        goodput, peak_bytes = run_open_loop_load(server, 5 * capacity, 12, x, layer, shared_memory)
        growth_bytes = peak_bytes - idle_bytes
        print(f"peak {capacity:.0f}/s, overloaded {goodput:.0f}/s, +{growth_bytes / MIB:.0f} MiB")
        assert goodput >= 0.8 * capacity
        assert growth_bytes < max_queued_bytes + 64 * MIB
        wait_until(server.is_idle)
