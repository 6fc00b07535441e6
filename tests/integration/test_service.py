"""The gRPC methods, called through the generated stub."""

import threading

import grpc
import hypothesis
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from hypothesis import strategies as st

import poolserve
from poolserve_client import Client
from poolserve_client.wire import pooling_pb2 as pb
from support.grpc_helpers import (
    connect_stub,
    create_layer_message,
    create_max_request,
    create_stream_message,
    decode_output,
)
from support.random_cases import create_random_tensor
from support.servers import Server, wait_until

X = create_random_tensor(0, (2, 3, 8, 8), "float32")
MAX_POOLING = poolserve.Descriptor(reduction="max", window=2)


def create_pooling_message(**fields):
    return pb.Pooling(**{"reduction": 1, "layout": 1, "window": [2, 2]} | fields)


def create_caffe_request(params):
    return create_max_request(
        X, pooling=None, layer=create_layer_message("caffe", "Pooling", params)
    )


INVALID_REQUESTS = [
    ("data", create_max_request(X, data=X.tobytes()[:-1])),
    ("second_data", create_max_request(X, second_data=b"extra")),
    ("second_data", create_max_request(X, operation="OPERATION_POOL_BACKWARD")),
    ("dtype", create_max_request(X, dtype=0)),
    ("dtype", create_max_request(X, dtype=99)),
    ("operation", create_max_request(X, operation=0)),
    ("shape", create_max_request(X, shape=[2, -3, 8, 8])),
    ("shape", create_max_request(X, shape=[1] * 6)),
    ("pooling", create_max_request(X, pooling=None)),
    ("reduction", create_max_request(X, pooling=create_pooling_message(reduction=0))),
    ("layout", create_max_request(X, pooling=create_pooling_message(layout=77))),
    ("stride", create_max_request(X, pooling=create_pooling_message(stride=[1, 0]))),
    ("window", create_max_request(X, 9)),
    ("op", create_caffe_request({"op": 1})),
    ("p", create_max_request(X, pooling=create_pooling_message(p=3))),
    ("k%C3%A9%0D%0A", create_caffe_request({"ké\r\n": 1})),
]


@pytest.mark.parametrize(("field", "pool_request"), INVALID_REQUESTS)
def test_invalid_request_error_names_the_field(server, field, pool_request):
    with pytest.raises(grpc.RpcError) as error:
        connect_stub(server.address).Pool(pool_request)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert dict(error.value.trailing_metadata()) == {
        "poolserve-error-kind": "invalid_argument",
        "poolserve-error-field": field,
        "poolserve-error-retryable": "false",
    }
    assert "%" in field or field in error.value.details()


def test_invalid_protobuf_is_rejected(server):
    with grpc.insecure_channel(server.address) as channel:
        call_unary = channel.unary_unary("/poolserve.v1.PoolService/Pool")
        call_stream = channel.stream_stream("/poolserve.v1.PoolService/PoolStream")
        for call in (
            lambda: call_unary(b"\xff\xff\xff"),
            lambda: list(call_stream(iter([b"\xff\xff"]))),
        ):
            with pytest.raises(grpc.RpcError, match="not a valid") as error:
                call()
            assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_oversized_envelope_is_rejected(server):
    stub = connect_stub(server.address)
    with pytest.raises(grpc.RpcError, match="excluding tensor data"):
        stub.Pool(create_max_request(X, shape=[1] * 100_000))
    for part_count, expected_message in [
        (5000, "at most 4096 parts"),
        (600_000, "excluding tensor"),
    ]:
        with pytest.raises(grpc.RpcError, match=expected_message):
            list(stub.PoolStream(iter([pb.PoolStreamRequest(parts=[{"id": 1}] * part_count)])))


def test_large_unary_response_is_complete(server):
    x = np.arange(3 << 20, dtype=np.float32).reshape(1, 1, 2048, -1)
    response = connect_stub(server.address).Pool(create_max_request(x, 1, operation=2))
    np.testing.assert_array_equal(decode_output(response), x)
    np.testing.assert_array_equal(np.frombuffer(response.indices, np.int64), x.ravel())


def test_field_order_and_unknown_fields_do_not_affect_the_output(server):
    encoded_fields = [
        pb.PoolRequest(**{field.name: value}).SerializeToString()
        for field, value in create_max_request(X).ListFields()
    ]
    encoded_fields.append(b"\xfa\x07\x90\x4e" + bytes(10_000))  # Field 127, which is undefined.
    with grpc.insecure_channel(server.address) as channel:
        call_pool = channel.unary_unary("/poolserve.v1.PoolService/Pool")

        @hypothesis.given(st.permutations(encoded_fields))
        def check_output(permuted_fields):
            response = pb.PoolResponse.FromString(call_pool(b"".join(permuted_fields)))
            np.testing.assert_array_equal(decode_output(response), poolserve.pool(X, MAX_POOLING))

        check_output()


def call_pool_stream(server, *messages):
    """Send `messages`. Return each call's response or error by ID; each must fit one frame."""
    results = {}
    for envelope in connect_stub(server.address).PoolStream(iter(messages)):
        payload = envelope.payload
        for frame in envelope.parts:
            response = pb.PoolResponse.FromString(frame.response)
            response.data, payload = payload[: frame.payload_bytes], payload[frame.payload_bytes :]
            results[frame.id] = frame.error if frame.HasField("error") else response
    return results


def test_calls_of_one_message_are_batched_and_fail_independently(server):
    inputs = [create_random_tensor(batch, (batch, 3, 8, 8), "float32") for batch in (1, 4, 2)]
    requests = [
        create_max_request(inputs[0]),
        create_max_request(X, 9),
        create_max_request(inputs[1]),
        create_max_request(inputs[2]),
    ]
    results = call_pool_stream(server, create_stream_message(*requests))
    assert results.pop(2).field == "window"
    for x, (_, response) in zip(inputs, sorted(results.items()), strict=True):
        assert (response.batch_size, response.device) == (3, pb.DEVICE_CPU)
        assert response.data == poolserve.pool(x, MAX_POOLING).tobytes()


def test_malformed_message_closes_the_stream_and_releases_resources():
    valid_message = create_stream_message(create_max_request(X))
    malformed_message = create_stream_message(create_max_request(X), first_id=2)
    malformed_message.parts.add(id=3, payload_bytes=1)
    response_received = threading.Event()

    def generate_messages():
        yield valid_message
        response_received.wait()
        yield malformed_message

    with Server() as server:
        with pytest.raises(grpc.RpcError, match="payload_bytes"):
            for response in connect_stub(server.address).PoolStream(
                generate_messages(), timeout=30
            ):
                if response.parts:
                    response_received.set()
        wait_until(server.is_idle)


def test_out_of_bounds_index_fails_only_its_own_call(server):
    y, indices = poolserve.pool_with_indices(X, MAX_POOLING)
    calls = [
        create_max_request(
            y, operation="OPERATION_UNPOOL", data=y.tobytes() + call_indices.tobytes()
        )
        for call_indices in (indices, indices + 64, indices)
    ]
    results = call_pool_stream(server, create_stream_message(*calls))
    assert results[2].field == "indices"
    assert results[1].data == results[3].data == poolserve.unpool(y, indices, MAX_POOLING).tobytes()


def test_expired_and_cancelled_calls_are_not_computed():
    with Server("--max-wait-ms", 300) as server:
        messages = [
            create_stream_message(create_max_request(X), timeout_seconds=0.001),
            create_stream_message(create_max_request(X), create_max_request(X), first_id=2),
            pb.PoolStreamRequest(cancelled_ids=[2]),
        ]
        results = call_pool_stream(server, *messages)
        assert results[1].kind == results[2].kind == "deadline_exceeded"
        assert results[3].batch_size == 1
        assert server.get_metric("device_requests_total") == 1
        assert server.get_metric("requests_total", code="CANCELLED") == 1


def test_unary_calls_are_batched_up_to_max_batch_bytes():
    request_bytes = X.nbytes * 5 // 4
    with Server("--max-wait-ms", 60_000, "--max-batch-bytes", 4 * request_bytes) as server:
        stub, inputs = connect_stub(server.address), [X + offset for offset in range(4)]
        calls = [stub.Pool.future(create_max_request(x), timeout=30) for x in inputs]
        for x, call in zip(inputs, calls, strict=True):
            assert call.result().batch_size == 4
            np.testing.assert_array_equal(
                decode_output(call.result()), poolserve.pool(x, MAX_POOLING)
            )


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_describes_the_service(server, version):
    request = reflection_pb2.ServerReflectionRequest(
        file_containing_symbol="poolserve.v1.PoolService"
    )
    with grpc.insecure_channel(server.address) as channel:
        path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        (message,) = channel.stream_stream(path)(iter([request.SerializeToString()]))
    response = reflection_pb2.ServerReflectionResponse.FromString(message)
    assert b"PoolStream" in response.file_descriptor_response.file_descriptor_proto[0]


def test_metadata_health_and_reflection_methods_respond(server):
    stub = connect_stub(server.address)
    layer = create_layer_message("caffe", "Pooling", {"kernel_size": 3, "stride": 2})
    request = pb.GetOutputShapeRequest(shape=[1, 3, 112, 112], dtype=1, layer=layer)
    assert stub.GetOutputShape(request).shape == [1, 3, 56, 56]
    info = stub.GetServerInfo(pb.GetServerInfoRequest())
    assert (info.version, info.device, info.limits.max_rank) == (poolserve.__version__, 2, 5)
    with grpc.insecure_channel(server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        assert (
            "poolserve.v1.PoolService" in ProtoReflectionDescriptorDatabase(channel).get_services()
        )


def test_requests_update_metrics_and_only_failures_are_logged():
    with Server() as server:
        with Client(server.address) as client:
            client.pool_many([X] * 10, MAX_POOLING)
        with pytest.raises(grpc.RpcError):
            connect_stub(server.address).Pool(create_max_request(X, 9))
        for name in ("request_seconds_count", "queue_seconds_count", "batch_size_sum"):
            assert server.get_metric(name) == 10
        batch_count = server.get_metric("batch_size_count")
        assert server.get_metric("compute_seconds_bucket", le="+Inf") == batch_count
        assert server.get_metric("requests_total", code="OK") == 10
        assert server.get_metric("requests_total", code="INVALID_ARGUMENT") == 1
        assert server.get_metric("device_requests_total", device="cpu") == 10
        assert server.get_metric("tensor_bytes_total", direction="in") == 10 * X.nbytes
        wait_until(lambda: server.get_metric("kernel_compiles_total") >= 1)
        wait_until(server.is_idle)
        labels = {"operation": "pool", "reduction": "max"}
        assert server.get_metric("operation_seconds_count", **labels) == 10
        assert server.get_metric("operation_seconds_count") == 10
    events = [record["event"] for record in server.get_log_records()]
    assert events == ["serving", "request_rejected", "draining", "stopped"]
