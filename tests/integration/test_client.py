"""The clients with a real server. Remote outputs must be bit-identical to local outputs."""

import asyncio
import concurrent.futures
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time

import numpy as np
import pytest
from hypothesis import strategies as st

import poolserve
from poolserve_client import (
    AsyncClient,
    Client,
    DeadlineExceededError,
    DeviceError,
    InvalidArgumentError,
    Tls,
    UnavailableError,
    layer,
)
from poolserve_client.job import Operation
from poolserve_client.operations import OPERATIONS
from support.random_cases import create_random_tensor, for_examples, jobs
from support.servers import Server, wait_until

X = create_random_tensor(0, (2, 3, 8, 8), "float32")
MAX_POOLING = poolserve.Descriptor(reduction="max", window=2)
ONNX_LAYER = layer("onnx", "MaxPool", kernel_shape=[2, 2], strides=[2, 2])
parametrize_transport = pytest.mark.parametrize(
    "shared_memory", [True, False], ids=["shared", "tcp"]
)


@pytest.fixture(scope="module", params=[True, False], ids=["shared", "tcp"])
def client(request, server):
    with Client(server.address, shared_memory=request.param) as module_client:
        yield module_client
        stats = module_client.stats
        assert stats.through_shared_memory == stats.requests * request.param


def assert_bitwise_equal(actual, expected):
    pairs = (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )
    for lhs, rhs in pairs:
        assert (lhs.shape, lhs.dtype, lhs.flags.writeable) == (rhs.shape, rhs.dtype, True)
        assert lhs.tobytes() == rhs.tobytes()


ROW = np.array([[[3.0, 4.0, 8.0, 6.0]]])
POOLED = np.array([[[4.0, 8.0]]])
INDICES = np.array([[[1, 2]]])
# Each operation's documented parameter names, and its result.
KEYWORD_CALLS = {
    "max_pool": ({"x": ROW, "window": 2, "stride": 1}, [4, 8, 8]),
    "min_pool": ({"x": ROW, "window": 2, "stride": 1}, [3, 4, 6]),
    "sum_pool": ({"x": ROW.astype(np.int8) * 15, "window": 2}, [105, 210]),
    "pool_masked": ({"x": ROW, "mask": [[1, 0, 0, 1]], "pooling": MAX_POOLING}, [3, 6]),
    "avg_pool": ({"x": ROW, "window": 2, "padding": 1, "count_padding": True}, [1.5, 6, 3]),
    "l2_pool": ({"x": ROW, "window": 2}, [12.5**0.5, 50**0.5]),
    "lp_pool": ({"x": ROW, "window": 2, "p": 1}, [7, 14]),
    "pool": ({"x": ROW, "pooling": MAX_POOLING}, [4, 8]),
    "pool_with_indices": ({"x": ROW, "pooling": MAX_POOLING}, [4, 8, 1, 2]),
    "pool_backward": ({"x": ROW, "grad_y": POOLED + 1, "pooling": MAX_POOLING}, [0, 5, 9, 0]),
    "pool_backward_with_indices": (
        {"grad_y": POOLED + 1, "indices": INDICES, "pooling": MAX_POOLING, "shape": (1, 1, 5)},
        [0, 5, 9, 0, 0],
    ),
    "unpool": (
        {"y": POOLED, "indices": INDICES, "pooling": MAX_POOLING, "shape": (1, 1, 5)},
        [0, 4, 8, 0, 0],
    ),
    "unpool_backward": ({"grad_x": ROW + 1, "indices": INDICES, "pooling": MAX_POOLING}, [5, 9]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_accept_documented_keywords(server, name):
    keywords, expected = KEYWORD_CALLS[name]

    async def call_each_api():
        async with AsyncClient(server.address) as async_client:
            results = [await getattr(async_client, name)(**keywords, device="cpu")]
        with Client(server.address) as client:
            apis = (client, poolserve)
            return results + [getattr(api, name)(**keywords, device="cpu") for api in apis]

    for result in asyncio.run(call_each_api()):
        np.testing.assert_allclose(np.ravel(result), expected)


@pytest.mark.parametrize("operation", list(Operation)[:3])
def test_remote_output_equals_local_output(client, operation):
    @for_examples(10, jobs(operation), st.booleans())
    def check_job(job, has_special_values):
        inputs = [
            create_random_tensor(0, spec.shape, spec.dtype, special=has_special_values)
            for spec in job.inputs
        ]
        remote, local = (
            getattr(api, operation)(*inputs, job.pooling) for api in (client, poolserve)
        )
        assert_bitwise_equal(remote, local)

    check_job()


def test_batched_output_equals_local_output_with_concurrent_callers(client):
    def compare_outputs(seed):
        x = create_random_tensor(seed, (seed % 4, 3, 8, 8), "float32", special=seed % 7 == 0)
        assert_bitwise_equal(
            client.pool_with_indices(x, ONNX_LAYER), poolserve.pool_with_indices(x, ONNX_LAYER)
        )
        assert_bitwise_equal(client.submit(x, MAX_POOLING).result(), poolserve.pool(x, MAX_POOLING))

    with concurrent.futures.ThreadPoolExecutor(16) as executor:
        list(executor.map(compare_outputs, range(400)))
    assert client.stats.mean_batch_size > 1


@pytest.mark.parametrize(
    ("shape", "pooling"),
    [
        ((8, 64, 112, 112), MAX_POOLING),
        ((5, 300, 300, 8), poolserve.Descriptor(reduction="max", window=2, layout="NHWC")),
        ((7, 700, 700), layer("torch", "max_pool2d", kernel_size=2)),
        ((1, 1, 1800, 1800), MAX_POOLING),
        ((3, 2, 700, 700), ONNX_LAYER),
    ],
)
def test_large_tensors_work_with_default_settings(client, shape, pooling):
    x = np.random.default_rng(0).random(shape, np.float32)
    y, indices = poolserve.pool_with_indices(x, pooling)
    assert_bitwise_equal(client.pool(x, pooling), y)
    assert_bitwise_equal(client.pool_with_indices(x, pooling), (y, indices))
    for name, arguments in {"pool_backward": (x, y), "unpool_backward": (x, indices)}.items():
        assert_bitwise_equal(
            getattr(client, name)(*arguments, pooling),
            getattr(poolserve, name)(*arguments, pooling),
        )
    for name in ("unpool", "pool_backward_with_indices"):
        assert_bitwise_equal(
            *(getattr(api, name)(y, indices, pooling, shape=shape) for api in (client, poolserve))
        )


@pytest.mark.slow
@parametrize_transport
@pytest.mark.parametrize(
    "shape", [(48, 64, 512, 512), (1, 1, 16384, 16384)], ids=["3 GiB", "plane"]
)
def test_gigabyte_tensors_do_not_starve_small_calls(server, shared_memory, shape):
    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    with Client(server.address, shared_memory=shared_memory, connections=1, timeout=200) as client:
        client.pool(X, MAX_POOLING)
        large_future, small_call_count = client.submit(x, MAX_POOLING), 0
        while not large_future.done():
            assert_bitwise_equal(client.pool(X, MAX_POOLING), poolserve.pool(X, MAX_POOLING))
            small_call_count += 1
        assert np.array_equal(large_future.result(), x[..., 1::2, 1::2])
        assert small_call_count > 20


def test_remote_errors_use_local_exception_classes(client):
    y, indices = poolserve.pool_with_indices(X, MAX_POOLING)
    with pytest.raises(InvalidArgumentError) as error_info:
        client.unpool(y, indices - 100, MAX_POOLING)
    assert error_info.value.field == "indices"
    with pytest.raises(DeviceError):
        client.pool(X, MAX_POOLING, device="cuda")
    assert client.stats.retries == 0


def test_strided_out_is_filled_and_pool_many_preserves_order(client):
    out = np.empty((2, 3, 4, 8), np.float32)[..., ::2]
    assert client.max_pool(X, 2, out=out) is out
    np.testing.assert_array_equal(out, poolserve.pool(X, MAX_POOLING))
    results = client.pool_many((X + offset for offset in range(200)), MAX_POOLING)
    assert_bitwise_equal(
        np.stack(results),
        np.stack([poolserve.pool(X + offset, MAX_POOLING) for offset in range(200)]),
    )


@parametrize_transport
def test_async_client_supports_calls_errors_and_cancellation(server, shared_memory):
    async def run_calls():
        async with AsyncClient(server.address, shared_memory=shared_memory) as client:
            valid_call, invalid_call = client.avg_pool(X, 3), client.avg_pool(X, 0)
            y, error = await asyncio.gather(valid_call, invalid_call, return_exceptions=True)
            assert_bitwise_equal(y, poolserve.avg_pool(X, 3))
            assert isinstance(error, InvalidArgumentError)
            results = await client.pool_many([X + offset for offset in range(100)], MAX_POOLING)
            assert_bitwise_equal(results[99], poolserve.pool(X + 99, MAX_POOLING))
            cancelled_future = client.submit(X, MAX_POOLING)
            assert cancelled_future.cancel()
            assert_bitwise_equal(
                await client.submit(X, MAX_POOLING), poolserve.pool(X, MAX_POOLING)
            )
            assert (await client.server_info()).version == poolserve.__version__

    asyncio.run(run_calls())


@pytest.fixture(scope="module")
def isolated_server():
    """A server that has no other clients, so that a test can suspend it."""
    with Server() as server:
        yield server


@parametrize_transport
def test_timeout_and_cancellation_do_not_affect_other_calls(isolated_server, shared_memory):
    with Client(isolated_server.address, shared_memory=shared_memory) as client:
        client.pool(X, MAX_POOLING)
        isolated_server.suspend_process()
        try:
            pending_future = client.submit(X, MAX_POOLING)
            cancelled_future = client.submit(X, MAX_POOLING)
            with pytest.raises(DeadlineExceededError):
                client.with_timeout(0.05).pool(X, MAX_POOLING)
            assert cancelled_future.cancel() and not pending_future.done()
        finally:
            isolated_server.process.send_signal(signal.SIGCONT)
        assert_bitwise_equal(pending_future.result(), poolserve.pool(X, MAX_POOLING))
        client.close()
        wait_until(isolated_server.is_idle)


@pytest.mark.parametrize(
    "shared_memory", [True, pytest.param(False, marks=pytest.mark.extended)], ids=["shared", "tcp"]
)
def test_pending_calls_are_retried_after_server_restart(shared_memory):
    with (
        Server() as first_server,
        Client(first_server.address, shared_memory=shared_memory) as client,
    ):
        client.pool(X, MAX_POOLING)
        first_server.suspend_process()
        futures = [client.submit(X + offset, MAX_POOLING) for offset in range(20)]
        first_server.process.kill()
        first_server.process.wait()
        with Server("--listen", first_server.address):
            for offset, future in enumerate(futures):
                assert_bitwise_equal(future.result(), poolserve.pool(X + offset, MAX_POOLING))
        assert client.stats.retries >= 20


def test_call_fails_if_server_is_unreachable_or_client_is_closed():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        client = Client(f"127.0.0.1:{bound_socket.getsockname()[1]}", timeout=0.5)
        with pytest.raises((UnavailableError, DeadlineExceededError), match=r"127\.0\.0\.1"):
            client.pool(X, MAX_POOLING)
    client.close()
    with pytest.raises(UnavailableError, match="closed"):
        client.pool(X, MAX_POOLING)


@pytest.fixture(scope="module")
def short_stream_age_server():
    with Server("--stream-age-seconds", 0.1) as server:
        yield server


@parametrize_transport
def test_streams_reopen_at_max_age_without_retries(short_stream_age_server, shared_memory):
    connections = set()

    def has_reconnected():
        outputs = client.pool_many([X] * 8, MAX_POOLING)
        assert_bitwise_equal(outputs[-1], poolserve.pool(X, MAX_POOLING))
        connections.update(client._pools.get_pool()._ready_connections)
        return len(connections) > 3

    with Client(short_stream_age_server.address, shared_memory=shared_memory) as client:
        wait_until(has_reconnected)
        assert client.stats.retries == 0


def test_garbage_collected_client_stops_its_threads(server):
    initial_threads = set(threading.enumerate())
    assert_bitwise_equal(
        Client(server.address).submit(X, MAX_POOLING).result(), poolserve.pool(X, MAX_POOLING)
    )
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)


def report_output_and_exit(client, results):
    try:
        results.put(client.pool(X, MAX_POOLING).tobytes())
    except poolserve.PoolError as error:
        results.put(repr(error))
    results.close()
    results.join_thread()
    os._exit(0)


def fork_with_client(address, shared_memory, is_connected, results):
    client = pickle.loads(pickle.dumps(Client(address, shared_memory=shared_memory, timeout=10)))
    if is_connected:
        client.pool(X, MAX_POOLING)
        time.sleep(0.1)  # Fork while the stream is idle.
    child = multiprocessing.get_context("fork").Process(
        target=report_output_and_exit, args=(client, results)
    )
    child.start()
    child.join(30)
    report_output_and_exit(client, results)


@parametrize_transport
@pytest.mark.parametrize("is_connected", [False, True])
def test_client_works_in_parent_and_child_after_fork(server, shared_memory, is_connected):
    spawn_context = multiprocessing.get_context("spawn")  # This process has open gRPC channels.
    results = spawn_context.Queue()
    spawn_context.Process(
        target=fork_with_client, args=(server.address, shared_memory, is_connected, results)
    ).start()
    expected = poolserve.pool(X, MAX_POOLING).tobytes()
    assert [results.get(timeout=60) for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize(
    ("field", "value"),
    [("address", 50051), ("tls", "ca.pem"), ("token", b"abc"), ("shared_memory", "false")],
)
def test_constructor_rejects_invalid_arguments(field, value):
    with pytest.raises(InvalidArgumentError) as error_info:
        Client(**{field: value})
    assert error_info.value.field == field


def test_tls_rejects_non_pem_file():
    with pytest.raises(InvalidArgumentError, match="not a PEM file"):
        Tls(ca=os.devnull)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "CHW"])
def test_large_tensor_pools_to_no_spatial_axes(client, layout):
    pooling = poolserve.Descriptor(reduction="average", layout=layout, keep_dims=False)
    x = create_random_tensor(0, (3, 150, 150, 150)[-len(layout) :], "float32")
    y = client.pool(x, pooling)
    assert y.shape == (3, 150)[4 - len(layout) :]
    assert_bitwise_equal(y, poolserve.pool(x, pooling))
    assert_bitwise_equal(
        client.pool_backward(x, y, pooling), poolserve.pool_backward(x, y, pooling)
    )
