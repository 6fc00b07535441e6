"""Request IDs, the log level and the bound on the log's rate."""

import time

import grpc
import numpy as np
import pytest

from poolserve.service.outcomes import MAX_LOG_LINES_PER_SECOND
from support.grpc_helpers import connect_stub, create_max_request, create_stream_message
from support.servers import Server, wait_until

X = np.ones((1, 1, 4, 4), np.float32)
VALID_REQUEST, INVALID_REQUEST = create_max_request(X), create_max_request(X, 9)


def get_rejections(server):
    return [record for record in server.get_log_records() if record["event"] == "request_rejected"]


def test_request_id_is_echoed_and_logged_with_a_failure():
    with Server() as server:
        stub = connect_stub(server.address)
        request_ids = ['ok "1"', 'unary "2" \\', "stream-3", "x" * 300]
        metadata = [[("x-request-id", request_id)] for request_id in request_ids]
        calls = [
            stub.Pool.future(VALID_REQUEST, metadata=metadata[0]),
            stub.Pool.future(INVALID_REQUEST, metadata=metadata[1]),
            stub.PoolStream(iter([create_stream_message(INVALID_REQUEST)]), metadata=metadata[2]),
            stub.Pool.future(VALID_REQUEST, metadata=metadata[3]),
        ]
        echoed_ids = [dict(call.initial_metadata())["x-request-id"] for call in calls]
        assert echoed_ids == [*request_ids[:3], "x" * 256]
        assert not stub.Pool.future(VALID_REQUEST).initial_metadata()
        wait_until(lambda: len(get_rejections(server)) == 2)
    fields = {
        (record["request_id"], record["code"], record["field"]) for record in get_rejections(server)
    }
    assert fields == {(request_id, "INVALID_ARGUMENT", "window") for request_id in request_ids[1:3]}


def test_rejections_are_logged_at_a_bounded_rate_and_all_are_counted():
    with Server() as server:
        stub, start_time = connect_stub(server.address), time.monotonic()
        for _ in range(300):
            with pytest.raises(grpc.RpcError):
                stub.Pool(INVALID_REQUEST)
        max_line_count = MAX_LOG_LINES_PER_SECOND * (time.monotonic() - start_time + 1)
        time.sleep(1)
        assert stub.Pool.future(INVALID_REQUEST).exception()
    records = get_rejections(server)
    assert len(records) - 1 <= max_line_count
    assert sum(1 + record["suppressed"] for record in records) == 301


@pytest.mark.parametrize(("level", "is_logged"), [("DEBUG", True), ("info", False)])
def test_log_level_selects_whether_cancellations_are_logged(level, is_logged):
    with Server("--log-level", level, "--max-wait-ms", 1000) as server:
        call = connect_stub(server.address).Pool.future(VALID_REQUEST)
        wait_until(lambda: server.get_metric("queue_depth"))
        call.cancel()
        wait_until(lambda: server.get_metric("requests_total", code="CANCELLED"))
    assert any("request_cancelled" in line for line in server.log_lines) == is_logged
