"""The server keeps serving through bursts and through shortages in its environment."""

import json
import resource
import signal
import subprocess
import threading
import time

import grpc
import numpy as np
import psutil
import pytest

from poolserve_client import Client, PoolError
from poolserve_client.wire import pooling_pb2 as pb
from support.grpc_helpers import connect_stub, create_max_request
from support.servers import EPHEMERAL_PORT_FLAGS, POOLSERVE_COMMAND, Server, wait_until
from support.transport_marks import parametrize_transport

X = np.ones((1, 1, 4, 4), np.float32)
REQUEST = create_max_request(X)


@pytest.mark.extended
def test_burst_of_unary_calls_during_a_pause_completes():
    with Server() as server:
        stubs = [connect_stub(server.address) for _ in range(4)]
        for stub in stubs:
            stub.Pool(REQUEST)
        server.suspend_process()
        calls = [stub.Pool.future(REQUEST, timeout=60) for stub in stubs for _ in range(1000)]
        server.process.send_signal(signal.SIGCONT)
        assert {call.code() for call in calls} == {grpc.StatusCode.OK}


@parametrize_transport
def test_blocking_caller_leaves_a_draining_server(shared_memory):
    with (
        Server() as server,
        Client(server.address, shared_memory=shared_memory, timeout=0.5) as client,
    ):
        client.max_pool(X, 2)
        threading.Timer(0.1, server.process.terminate).start()
        connection = client._pools.get_pool()._ready_connections[0]
        calls_after_signal = 0
        with pytest.raises(PoolError):
            while True:
                client.max_pool(X, 2)
                calls_after_signal += connection._protocol.should_drain
        assert calls_after_signal <= 2


def test_maintenance_continues_after_a_file_descriptor_shortage():
    with Server() as server:
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        time.sleep(0.3)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
        connect_stub(server.address).Pool(REQUEST)
        wait_until(lambda: server.get_metric("kernel_compiles_total"))  # A sampled metric.


def test_response_that_cannot_be_allocated_fails_only_its_call():
    large_request = create_max_request(X[..., :1, :1], 1)
    large_request.pooling.padding.extend([pb.Padding(after=9999)] * 2)  # 400 MB.
    with Server("--threads", 1) as server:
        stub = connect_stub(server.address)
        stub.Pool(REQUEST)
        max_bytes = psutil.Process(server.process.pid).memory_info().data + 600_000_000
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (max_bytes, max_bytes))
        with pytest.raises(grpc.RpcError, match="out of memory"):
            stub.Pool(large_request, timeout=60)
        stub.Pool(REQUEST, timeout=60)
        wait_until(server.is_idle)


def test_closed_log_does_not_fail_calls():
    command = [*POOLSERVE_COMMAND, "serve", "--device", "cpu", *EPHEMERAL_PORT_FLAGS]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            stub = connect_stub(json.loads(process.stderr.readline())["listen"])
            process.stderr.close()
            with pytest.raises(grpc.RpcError, match="window"):
                stub.Pool(create_max_request(X, 9), timeout=30)
            assert stub.Pool(REQUEST, timeout=30).data
        finally:
            process.kill()
