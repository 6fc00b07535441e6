"""Metrics and `client.stats` count a call once, regardless of its number of chunks."""

import math

import numpy as np
import pytest

from poolserve_client import (
    Client,
    DeadlineExceededError,
    Descriptor,
    DeviceError,
    InvalidArgumentError,
)
from support.grpc_helpers import connect_stub, create_max_request, create_stream_message
from support.servers import Server, wait_until
from support.transport_marks import parametrize_transport

X = np.ones((4, 64, 112, 112), np.float32)  # 13 chunks.
MAX_POOLING = Descriptor(reduction="max", window=2)
CALL_COUNTERS = ("requests_total", "request_seconds_count", "queue_seconds_count")
CALL_COUNTERS += ("device_requests_total",)


@pytest.fixture(scope="module")
def two_worker_server():
    with Server("--workers", 2) as server:
        yield server


@parametrize_transport
def test_chunked_call_counts_once(two_worker_server, shared_memory):
    names = (*CALL_COUNTERS, "batch_size_sum", "batch_size_count")
    before = {name: two_worker_server.get_metric(name) for name in names}
    with Client(two_worker_server.address, shared_memory=shared_memory) as client:
        for _ in range(10):
            client.pool(X, MAX_POOLING)
    increase = {name: two_worker_server.get_metric(name) - before[name] for name in names}
    assert [increase[name] for name in CALL_COUNTERS] == [10] * 4
    assert increase["batch_size_sum"] == increase["batch_size_count"] > 10
    stats = client.stats
    assert (stats.requests, stats.mean_batch_size, stats.by_device) == (10, 1, {"cpu": 10})
    assert stats.through_shared_memory == 10 * shared_memory


def test_failed_chunked_call_counts_once(server):
    y = np.ones((4, 64, 56, 56), np.float32)
    calls = {
        "FAILED_PRECONDITION": lambda client: client.pool(X, MAX_POOLING, device="cuda"),
        "INVALID_ARGUMENT": lambda client: client.unpool(y, np.full(y.shape, -5), MAX_POOLING),
    }
    for code, call in calls.items():
        before = server.get_metric("requests_total"), server.get_metric("requests_total", code=code)
        with Client(server.address) as client:
            with pytest.raises((DeviceError, InvalidArgumentError)):
                call(client)
            wait_until(lambda: server.get_metric("queued_bytes") == 0)
        after = server.get_metric("requests_total"), server.get_metric("requests_total", code=code)
        assert after == (before[0] + 1, before[1] + 1)
        assert client.stats.requests == 0


def test_queued_and_expired_chunks_count_once():
    with Server("--max-wait-ms", 1000) as server, Client(server.address) as client:
        future = client.with_timeout(0.8).submit(X, MAX_POOLING)
        with pytest.raises(DeadlineExceededError):
            while not future.done():
                assert server.get_metric("queue_depth") <= 1
            future.result()
        wait_until(
            lambda: server.get_metric("requests_total") and not server.get_metric("queued_bytes")
        )
        assert server.get_metric("requests_total") == 1


@pytest.mark.parametrize(
    ("elapsed_seconds", "min_increase"), [(100, 100), (math.inf, 100), (math.nan, 0), (-100, 0)]
)
def test_request_seconds_covers_the_whole_call(server, elapsed_seconds, min_increase):
    before = server.get_metric("request_seconds_sum")
    fields = {"chunk_group_id": 1, "group_elapsed_seconds": elapsed_seconds}
    message = create_stream_message(create_max_request(X[:1, :1]), **fields)
    list(connect_stub(server.address).PoolStream(iter([message])))
    assert min_increase < server.get_metric("request_seconds_sum") - before < math.inf
