"""The server process: start-up, limits, timeouts, signals, workers and security."""

import contextlib
import datetime
import ipaddress
import json
import os
import queue
import signal
import subprocess
import threading
import time
import urllib.error

import grpc
import numpy as np
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc

import poolserve
from poolserve.engine.cpu import CpuBackend
from poolserve.engine.precompile import generate_common_jobs
from poolserve_client import Client, LimitExceededError, PoolError, Tls, UnauthenticatedError
from support.grpc_helpers import connect_stub, create_max_request, create_stream_message
from support.random_cases import create_random_tensor
from support.servers import EPHEMERAL_PORT_FLAGS, POOLSERVE_COMMAND, Server, wait_until
from support.subprocesses import find_worker_processes
from support.transport_marks import parametrize_transport_extended_tcp

X = create_random_tensor(0, (2, 3, 8, 8), "float32")
MAX_POOLING = poolserve.Descriptor(reduction="max", window=2)
Y = poolserve.pool(X, MAX_POOLING)


def get_start_up_error(*flags, env=None):
    command = [*POOLSERVE_COMMAND, "serve", "--device", "cpu", *map(str, flags)]
    environment = (
        os.environ
        | {
            "POOLSERVE_METRICS_LISTEN": EPHEMERAL_PORT_FLAGS[-1],
            "POOLSERVE_LISTEN": EPHEMERAL_PORT_FLAGS[1],
        }
        | (env or {})
    )
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--listen", "50051"], "--listen='50051': must be HOST:PORT"),
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--workers", "0"], "--workers=0"),
        (["--workers", "2", "--listen", "unix:s"], "unix:"),
        pytest.param(
            ["--workers", "2", "--device", "tpu"], "--device='tpu'", marks=pytest.mark.extended
        ),
        (["--max-queued-bytes", "lots"], "'lots' is not a size"),
        (["--log-level", "loud"], "--log-level='loud'"),
        (["--token-file", "missing"], "--token-file='missing'"),
        (["--tls-cert", __file__, "--tls-key", __file__], "PEM"),
    ],
)
def test_invalid_setting_fails_start_up_with_one_line(flags, expected_message):
    assert expected_message in get_start_up_error(*flags)


def test_port_in_use_fails_start_up(server):
    assert "address in use" in get_start_up_error(env={"POOLSERVE_LISTEN": server.address})
    assert "address in use" in get_start_up_error("--metrics-listen", server.metrics_address)


def test_server_listens_exclusively_on_a_unix_address(tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('u')}/s"
    with Server("--listen", address), Client(address, shared_memory=False) as client:
        assert "address in use" in get_start_up_error("--listen", address)
        np.testing.assert_array_equal(client.pool(X, MAX_POOLING), Y)


def test_limits_are_published_and_enforced_before_compilation():
    limits = {"max-tensor-bytes": 4096, "max-output-bytes": 2048, "max-work": 10_000}
    flags = [argument for name, value in limits.items() for argument in (f"--{name}", value)]
    oversized_cases = {
        "max-tensor-bytes": (np.ones((1, 1, 2000), np.float32), 1000),
        "max-output-bytes": (np.ones((1, 1, 1000), np.float32), 1),
        "max-work": (np.ones((1, 1, 400), np.float32), 200),
    }
    with Server(*flags) as server, Client(server.address) as client:
        assert client.server_info().limits.max_work == 10_000
        for flag, (x, window) in oversized_cases.items():
            with pytest.raises(LimitExceededError, match=f"--{flag}"):
                client.max_pool(x, window, stride=1)
            request = create_max_request(x, window, data=b"")
            request.pooling.stride.append(1)
            with pytest.raises(grpc.RpcError, match=f"--{flag}") as error:
                connect_stub(server.address).Pool(request)
            assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert (
            server.get_metric("requests_total", code="RESOURCE_EXHAUSTED") == 3
        )  # Only stub calls.
        assert (client.stats.retries, server.get_metric("kernel_compiles_total")) == (0, 0)


@pytest.mark.extended
def test_common_kernels_are_compiled_at_start_up():
    backend = CpuBackend(1)
    programs = map(backend.get_program, generate_common_jobs())
    kernel_count = len(
        {kernel.launch.generic_kernel for program in programs for kernel in program.kernels}
    )
    with (
        Server(env={"POOLSERVE_NO_PRECOMPILE": "false"}) as server,
        Client(server.address) as client,
    ):
        wait_until(lambda: server.get_metric("kernel_compiles_total") == kernel_count, 120)
        client.max_pool(np.ones((2, 24, 37, 41), np.float32), 3, stride=2, padding=1)
        client.avg_pool(np.ones((2, 10, 10, 1280), np.float16), layout="NHWC")
        wait_until(lambda: server.get_metric("requests_total") == 2)
        time.sleep(0.3)  # The metric is sampled.
        assert server.get_metric("kernel_compiles_total") == kernel_count


def test_client_respects_max_message_bytes():
    x = np.resize(X, (4, 8, 100, 100))
    with Server("--max-message-bytes", "64KiB") as server:
        with Client(server.address, shared_memory=False) as client:
            np.testing.assert_array_equal(
                client.pool(x, MAX_POOLING), poolserve.pool(x, MAX_POOLING)
            )
            assert len(client.pool_many([X[:0]] * 999, MAX_POOLING)) == 999
            assert client.stats.retries == 0
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            connect_stub(server.address).Pool(create_max_request(x))


@contextlib.contextmanager
def open_stalled_stream(address, *messages):
    """Yield a stream that sends `messages` and then stalls, without reading or closing."""
    stop_event = threading.Event()

    def generate_messages():
        yield from messages
        stop_event.wait()

    stream = connect_stub(address).PoolStream(generate_messages())
    try:
        yield stream
    finally:
        stop_event.set()
        stream.cancel()


def test_overload_is_retryable_and_stalled_sender_is_disconnected():
    partial_message = create_stream_message(create_max_request(X, shape=[1, 1, 512, 400]))
    x = np.resize(X, (1, 1, 256, 128))  # Too large for the reserve of small requests.
    with Server("--max-queued-bytes", 1_027_000, "--stall-seconds", 2) as server:
        with open_stalled_stream(server.address, partial_message), Client(server.address) as client:
            wait_until(lambda: server.get_metric("queued_bytes"))
            with pytest.raises(grpc.RpcError, match="--max-queued-bytes") as error:
                connect_stub(server.address).Pool(create_max_request(x))
            assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert ("poolserve-error-retryable", "true") in error.value.trailing_metadata()
            assert connect_stub(server.address).Pool(create_max_request(X)).data == Y.tobytes()
            np.testing.assert_array_equal(
                client.pool(x, MAX_POOLING), poolserve.pool(x, MAX_POOLING)
            )
            assert client.stats.retries > 0
        wait_until(server.is_idle)


def test_non_reading_client_is_disconnected_without_blocking_others():
    request = create_max_request(np.ones((1, 1, 1024, 512), np.float32), 1)
    messages = [create_stream_message(request, first_id=call_id) for call_id in range(40)]
    with Server("--stall-seconds", 1) as server, open_stalled_stream(server.address, *messages):
        wait_until(lambda: server.get_metric("streams"))
        with Client(server.address) as client:
            np.testing.assert_array_equal(client.pool_many([X] * 100, MAX_POOLING)[-1], Y)
        wait_until(server.is_idle)


def test_watchdog_cancels_stalled_unary_calls():
    method = "/poolserve.v1.PoolService/Pool"
    small_window_options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4096)]
    request = create_max_request(np.ones((1, 1, 512, 256), np.float32), 1).SerializeToString()
    with (
        Server("--stall-seconds", 0.5, "--max-message-bytes", "1MiB") as server,
        grpc.insecure_channel(server.address, small_window_options) as channel,
    ):
        non_reading_call = channel.unary_stream(method)(request, timeout=30)
        wait_until(lambda: server.get_metric("request_seconds_count"))
        request_queue = queue.SimpleQueue()
        non_sending_call = channel.stream_unary(method).future(
            iter(request_queue.get, None), timeout=30
        )
        # This call has the longer timeout, so non_reading_call has timed out when it ends.
        assert non_sending_call.code() == grpc.StatusCode.CANCELLED
        request_queue.put(None)
        with pytest.raises(grpc.RpcError, match="CANCELLED"):
            next(non_reading_call)
        with pytest.raises(grpc.RpcError, match="without a message"):
            channel.stream_unary(method)(iter([]))


def test_watchdog_excludes_queue_time():
    flags = ["--stall-seconds", 0.1, "--max-message-bytes", "64KiB", "--max-wait-ms", 1000]
    with Server(*flags) as server:
        assert connect_stub(server.address).Pool(create_max_request(X)).data == Y.tobytes()


def test_max_streams_is_enforced_and_idle_stream_is_closed():
    flags = ["--max-streams", 1, "--stream-age-seconds", 1, "--stall-seconds", 1]
    with Server(*flags) as server, open_stalled_stream(server.address):
        wait_until(lambda: server.get_metric("streams"))
        with (
            open_stalled_stream(server.address) as second_stream,
            pytest.raises(grpc.RpcError, match="--max-streams"),
        ):
            next(second_stream)
        wait_until(server.is_idle)


def test_sigterm_drains_admitted_requests_and_exits_zero():
    with Server("--max-wait-ms", 1500) as server, grpc.insecure_channel(server.address) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        assert server.http_get("/readyz") == server.http_get("/livez") == "200 OK\n"
        clients = [Client(server.address, shared_memory=is_shared) for is_shared in (True, False)]
        futures = [client.submit(X, MAX_POOLING) for client in clients]
        unary_call = connect_stub(server.address).Pool.future(create_max_request(X))
        wait_until(lambda: server.get_metric("queue_depth") == 3)
        server.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        with pytest.raises(OSError, match="503"):
            server.http_get("/readyz")
        assert [future.result().tobytes() for future in futures] == [Y.tobytes()] * 2
        assert unary_call.result().data == Y.tobytes()
        assert server.process.wait(20) == 0
    events = [json.loads(line)["event"] for line in server.log_lines]
    assert events == ["serving", "draining", "stopped"]


@parametrize_transport_extended_tcp
def test_workers_share_a_port_and_restart_after_sigkill(shared_memory):
    with (
        Server("--workers", 2) as server,
        Client(server.address, shared_memory=shared_memory) as client,
    ):
        assert "address in use" in get_start_up_error("--listen", server.address, "--workers", 2)
        assert server.http_get("/readyz") == "200 OK\n"

        def send_calls():
            outputs = client.pool_many([X + offset for offset in range(50)], MAX_POOLING)
            for offset, y in enumerate(outputs):
                np.testing.assert_array_equal(y, Y + offset)

        wait_until(
            lambda: send_calls() or len(client._pools.get_pool()._ready_connections) == 2, 60
        )
        assert server.get_metric("requests_total", code="OK") == client.stats.requests
        workers = find_worker_processes(server)
        threading.Timer(0.05, workers[0].send_signal, [signal.SIGKILL]).start()
        wait_until(lambda: send_calls() or server.get_metric("worker_restarts_total"))
        wait_until(lambda: send_calls() or server.get_metric("workers_ready") == 2)
        children = psutil.Process(server.process.pid).children()
        assert server.stop() == 0
        assert psutil.wait_procs(children, 10)[1] == [] or all(
            child.status() == "zombie" for child in children if child.is_running()
        )


@pytest.mark.extended
def test_readyz_fails_until_a_killed_worker_restarts():
    with Server("--workers", 2) as server:

        def is_ready():
            try:
                return server.http_get("/readyz") == "200 OK\n"
            except urllib.error.HTTPError:
                return False

        for worker in find_worker_processes(server):
            worker.kill()
        wait_until(lambda: not is_ready())
        wait_until(is_ready)


def create_certificate(directory, name):
    """Write a self-signed certificate for 127.0.0.1 and its key, and return both paths."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    validity_period = now - datetime.timedelta(1), now + datetime.timedelta(1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, *validity_period)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem, no_encryption = serialization.Encoding.PEM, serialization.NoEncryption()
    (directory / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
    (directory / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, no_encryption)
    )
    return directory / f"{name}.pem", directory / f"{name}.key"


def test_server_enforces_mutual_tls_and_tokens(tmp_path):
    cert, key = create_certificate(tmp_path, "server")
    client_cert, client_key = create_certificate(tmp_path, "client")
    (tmp_path / "tokens").write_bytes(b"\xef\xbb\xbfold-secret\r\nnew-secret\r\n")
    flags = ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", client_cert]
    tls = Tls(ca=cert, cert=client_cert, key=client_key)
    with Server(*flags, "--token-file", tmp_path / "tokens") as server:
        for token, is_shared in (("old-secret", True), ("new-secret\n", False)):
            with Client(server.address, tls=tls, token=token, shared_memory=is_shared) as client:
                np.testing.assert_array_equal(client.pool(X, MAX_POOLING), Y)
        for token in (None, "wrong-secret"):
            client = Client(server.address, tls=tls, token=token)
            for call in (client.server_info, lambda client=client: client.pool(X, MAX_POOLING)):
                with pytest.raises(UnauthenticatedError):
                    call()
            assert client.stats.retries == 0
        np.save(tmp_path / "x.npy", X)
        arguments = ["run", "x.npy", "y.npy", "torch", "max_pool2d", "kernel_size=2", "--server"]
        tls_flags = ["--tls-ca", cert, "--tls-cert", client_cert, "--tls-key", client_key]
        command = [
            *POOLSERVE_COMMAND,
            *arguments,
            server.address,
            *tls_flags,
            "--token-file",
            "tokens",
        ]
        subprocess.run(command, cwd=tmp_path, check=True)
        np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), Y)
        for incomplete_tls in (False, Tls(ca=cert)):
            client = Client(server.address, tls=incomplete_tls, token="old-secret", timeout=0.3)
            with pytest.raises(PoolError):
                client.pool(X, MAX_POOLING)
        with grpc.secure_channel(server.address, tls.load_credentials()) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health_pb2.HealthCheckResponse.SERVING
        assert server.http_get("/readyz") == "200 OK\n"
    assert "secret" not in "".join(server.log_lines)
