"""One client cannot harm another: cancellation, fairness, memory limits and frozen servers."""

import contextlib
import itertools
import signal
import time

import grpc
import numpy as np
import psutil
import pytest

import poolserve
from benchmarks.serving import heavy_traffic, isolation
from poolserve.service.settings import GIB, MIB
from poolserve_client import Client, Descriptor, LimitExceededError
from poolserve_client.job import Operation, create_job
from poolserve_client.wire import codec
from poolserve_client.wire import pooling_pb2 as pb
from support.cgroups import create_memory_cgroup, supply_cgroup_files
from support.grpc_helpers import connect_stub, create_max_request
from support.servers import Server, wait_until
from support.transport_marks import parametrize_transport

X = np.arange(64, dtype=np.float32).reshape(1, 1, 8, 8)
MAX_POOLING = Descriptor(reduction="max", window=2)
# An ordered sum is not separable, so this takes minutes.
LONG_INPUT = np.ones((1, 1, 1200, 1200), np.float16)
LONG_POOLING = Descriptor(reduction="average", window=600, stride=1, accumulator="float16_sum")


@pytest.fixture(scope="module")
def isolated_server():
    with Server() as server:
        yield server


@contextlib.contextmanager
def run_long_call(server, interface, timeout):
    """Start a call that would take minutes. Yield a function that cancels it."""
    if interface == "unary":
        request = pb.PoolRequest.FromString(
            codec.encode_request(
                create_job(Operation.POOL, LONG_POOLING, LONG_INPUT.shape, "float16")
            )
        )
        request.data = LONG_INPUT.tobytes()
        future = connect_stub(server.address).Pool.future(request, timeout=timeout)
        yield future.cancel
        future.cancel()
        return
    with Client(server.address, shared_memory=interface == "shm", timeout=timeout) as client:
        yield client.submit(LONG_INPUT, LONG_POOLING).cancel


def wait_for_compute(server, cpu_seconds=0.5):
    """Wait until the server has used `cpu_seconds` more, and has a request."""
    process = psutil.Process(server.process.pid)
    target_seconds = process.cpu_times().user + cpu_seconds
    wait_until(lambda: process.cpu_times().user > target_seconds)
    assert server.get_metric("queued_bytes")


@pytest.mark.parametrize("interface", ["shm", "tcp", "unary"])
@pytest.mark.parametrize("cause", ["deadline", "cancellation", "disconnect"])
def test_long_kernel_stops_before_its_end(isolated_server, interface, cause):
    """`wait_until` allows a small fraction of the kernel's time."""
    with run_long_call(isolated_server, interface, 1 if cause == "deadline" else 600) as cancel:
        if cause == "deadline":
            time.sleep(1)
        else:
            wait_for_compute(isolated_server)
        if cause == "cancellation":
            assert cancel()
        if cause != "disconnect":
            wait_until(lambda: isolated_server.get_metric("queued_bytes") == 0, 10)
    wait_until(isolated_server.is_idle, 10)


def test_long_kernels_do_not_block_another_clients_large_call(isolated_server):
    x = np.ones((1, 1, 2048, 2048), np.float32)
    with Client(isolated_server.address) as heavy_client, Client(isolated_server.address) as client:
        futures = [heavy_client.submit(LONG_INPUT, LONG_POOLING) for _ in range(4)]
        wait_for_compute(isolated_server)
        np.testing.assert_array_equal(client.avg_pool(x, 5), poolserve.avg_pool(x, 5))
        assert not any(future.done() for future in futures)


def test_compilations_of_one_client_do_not_delay_another(isolated_server):
    with Client(isolated_server.address) as heavy_client, Client(isolated_server.address) as client:
        calls = itertools.islice(heavy_traffic.generate_distinct_kernel_calls(), 600)
        futures = [heavy_client.submit(x, pooling) for x, pooling in calls]
        wait_until(lambda: isolated_server.get_metric("queue_depth") > 500)
        np.testing.assert_array_equal(client.l2_pool(X, 4), poolserve.l2_pool(X, 4))
        assert sum(future.done() for future in futures) < 100


def test_idle_client_returns_its_shared_pages(isolated_server):
    process = psutil.Process(isolated_server.process.pid)

    def get_shared_bytes():
        return sum(
            mapping.rss for mapping in process.memory_maps() if "memfd:poolserve" in mapping.path
        )

    with Client(isolated_server.address) as client:
        user_array = client.empty((1000,))
        user_array[...] = 7
        client.pool(np.ones((1, 1, 4096, 4096), np.float32), MAX_POOLING)
        assert get_shared_bytes() > 64 * MIB
        wait_until(lambda: get_shared_bytes() < MIB)
        assert (user_array == 7).all()
        np.testing.assert_array_equal(client.pool(X, MAX_POOLING), X[..., 1::2, 1::2])


@pytest.mark.extended
def test_frozen_server_cannot_write_to_the_output_of_an_abandoned_call():
    with Server() as server, Client(server.address, timeout=9) as client:
        out = client.empty((1, 1, 601, 601), np.float16)
        future = client.submit(LONG_INPUT, LONG_POOLING, out=out)
        wait_for_compute(server)
        server.suspend_process()
        assert "not responding" in str(future.exception())
        out[...] = -1
        server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: server.get_metric("queued_bytes") == 0)
        assert (out == -1).all()


@pytest.mark.extended
@parametrize_transport
def test_calls_leave_a_frozen_server(shared_memory):
    with Server() as first_server, Server() as second_server:
        address = f"ipv4:{first_server.address},{second_server.address}"
        with Client(address, shared_memory=shared_memory, connections=1, timeout=30) as client:
            client.pool(X, MAX_POOLING)
            frozen_server = (
                first_server if first_server.get_metric("requests_total") else second_server
            )
            frozen_server.suspend_process()
            try:
                start_time = time.monotonic()
                np.testing.assert_array_equal(client.pool(X, MAX_POOLING), X[..., 1::2, 1::2])
                print(f"moved after {time.monotonic() - start_time:.1f} s")
            finally:
                frozen_server.process.kill()


@pytest.mark.extended
@parametrize_transport
def test_long_wait_is_not_mistaken_for_a_frozen_server(shared_memory):
    with (
        Server("--max-wait-ms", 6500) as server,
        Client(server.address, shared_memory=shared_memory) as client,
    ):
        client.pool(X, MAX_POOLING)
        assert client.stats.retries == 0


def test_request_that_cannot_fit_the_cgroup_names_the_limit(tmp_path):
    command = supply_cgroup_files(tmp_path, GIB)
    with (
        Server("--max-shared-bytes", 123 * MIB, program=command) as server,
        Client(server.address) as client,
    ):
        limits = client.server_info().limits
        assert (limits.max_queued_bytes, limits.max_shared_bytes) == (256 * MIB, 123 * MIB)
        with pytest.raises(LimitExceededError, match="--max-queued-bytes"):
            client.max_pool(X[..., :1, :1], 1, padding=[(0, 16383)] * 2)
        request = create_max_request(X[..., :1, :1], 1)
        request.pooling.padding.extend([pb.Padding(after=5999)] * 2)  # Its copies do not fit.
        with pytest.raises(grpc.RpcError, match="--max-queued-bytes") as error:
            connect_stub(server.address).Pool(request)
        assert ("poolserve-error-retryable", "false") in error.value.trailing_metadata()


def check_heavy_traffic(command, names, seconds):
    with Server(program=command) as server, isolation.open_small_calls(server.address) as calls:
        for name in names:
            with heavy_traffic.generate_traffic(name, server.address, seconds + 1):
                result = isolation.measure_small_calls(calls, server.process.pid, seconds)
            isolation.print_result(name, result)
            assert (name, result.errors) == (name, [])
            assert result.peak_resident_bytes < GIB
            wait_until(lambda: server.get_metric("queued_bytes") == 0)
        assert server.get_log_records("error") == []
        assert server.stop() == 0
    return server


@pytest.mark.extended
def test_stalled_uploads_are_dropped_at_the_memory_limit(tmp_path):
    server = check_heavy_traffic(supply_cgroup_files(tmp_path, GIB), ["stall_uploads"], 5)
    assert any("dropped this upload" in line for line in server.log_lines)


@pytest.mark.slow
def test_no_legal_traffic_exceeds_a_memory_limit_of_1_gib(tmp_path):
    with create_memory_cgroup(GIB) as command:
        print("the limit is", "real" if command else "only supplied")
        check_heavy_traffic(
            command or supply_cgroup_files(tmp_path, GIB), heavy_traffic.GENERATORS, 6
        )
