"""The Open Inference Protocol shares PoolService's batching, limits, tokens, timeouts and drain."""

import contextlib
import itertools
import queue
import signal

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton

import poolserve
from support.grpc_helpers import connect_stub, create_layer_message, create_max_request
from support.inference_helpers import (
    connect_inference_stub,
    create_infer_request,
    create_inputs,
    decode_first_output,
)
from support.random_cases import create_random_tensor
from support.servers import Server, wait_until

X = create_random_tensor(0, (2, 3, 8, 8), "float32")
Y = poolserve.max_pool(X, 2)


@contextlib.contextmanager
def open_stream(server, *requests, **options):
    """Yield a stream that sends `requests`, and then stays open until the block exits."""
    end_signal = queue.SimpleQueue()
    messages = itertools.chain(requests, iter(end_signal.get, None))
    stream = connect_inference_stub(server.address).ModelStreamInfer(
        messages, timeout=60, **options
    )
    try:
        yield stream
    finally:
        stream.cancel()
        end_signal.put(None)


def get_status_code(call):
    with pytest.raises(grpc.RpcError) as error:
        call()
    return error.value.code().name


def test_both_protocols_share_one_batch_and_the_metrics():
    batch_bytes = 3 * (X.nbytes + Y.nbytes)
    layer = create_layer_message("torch", "max_pool2d", {"kernel_size": 2})
    with Server("--max-wait-ms", 60_000, "--max-batch-bytes", batch_bytes) as server:
        stub = connect_inference_stub(server.address)
        infer_call = stub.ModelInfer.future(create_infer_request(X), timeout=30)
        with open_stream(server, create_infer_request(X + 1)) as stream:
            pool_request = create_max_request(X, pooling=None, layer=layer)
            assert connect_stub(server.address).Pool(pool_request, timeout=30).batch_size == 3
            np.testing.assert_array_equal(decode_first_output(next(stream).infer_response), Y + 1)
            assert server.get_metric("streams") == 1
        np.testing.assert_array_equal(decode_first_output(infer_call.result()), Y)
        assert server.get_metric("requests_total", code="OK") == 3
        assert server.get_metric("tensor_bytes_total", direction="out") == 3 * Y.nbytes
        wait_until(server.is_idle)


def test_limits_apply_and_a_stream_waits_for_memory():
    limits = "--max-tensor-bytes", X.nbytes, "--max-streams", 1, "--max-queued-bytes", "64KiB"
    with Server(*limits) as server:
        stub = connect_inference_stub(server.address)
        with pytest.raises(grpc.RpcError, match="--max-tensor-bytes"):
            stub.ModelInfer(create_infer_request(X.astype(np.float64)))
        with open_stream(server, *[create_infer_request(X)] * 300) as stream:
            assert {response.error_message for response in itertools.islice(stream, 300)} == {""}
            with pytest.raises(grpc.RpcError, match="--max-streams"):
                list(stub.ModelStreamInfer(iter([])))
        wait_until(server.is_idle)


def test_tokens_apply_and_revocation_ends_a_stream(tmp_path):
    token_file = tmp_path / "tokens"
    token_file.write_text("first-token\n")
    headers = {"authorization": "Bearer first-token"}
    with (
        Server("--token-file", token_file) as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        arguments = "onnx.GlobalMaxPool", create_inputs(x=X)
        with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
            client.infer(*arguments)
        assert client.infer(*arguments, headers=headers).as_numpy("y").shape == (2, 3, 1, 1)
        with open_stream(server) as stream:
            assert get_status_code(lambda: next(stream)) == "UNAUTHENTICATED"
        with open_stream(server, create_infer_request(X), metadata=[*headers.items()]) as stream:
            assert next(stream).infer_response.outputs
            token_file.write_text("second-token\n")
            server.process.send_signal(signal.SIGHUP)
            assert get_status_code(lambda: next(stream)) == "CANCELLED"
        wait_until(server.is_idle)


def test_expired_and_cancelled_requests_are_not_computed():
    with Server("--max-wait-ms", 1500) as server:
        with open_stream(server, create_infer_request(X)):
            wait_until(lambda: server.get_metric("queued_bytes"))
        stub, request = connect_inference_stub(server.address), create_infer_request(X)
        request.parameters["timeout"].int64_param = 1000
        unary_call = stub.ModelInfer.future(request)
        (response,) = stub.ModelStreamInfer(iter([request]))
        assert "expired" in response.error_message
        assert get_status_code(unary_call.result) == "DEADLINE_EXCEEDED"
        wait_until(server.is_idle)
        assert server.get_metric("device_requests_total") == 0
        assert server.get_metric("requests_total", code="CANCELLED") == 1


def test_stream_that_is_not_read_is_aborted():
    request = create_infer_request(np.zeros((1, 1, 256, 256), np.float32), 1)
    with Server("--stall-seconds", 0.2) as server, open_stream(server, *[request] * 400) as stream:
        wait_until(lambda: server.get_metric("requests_total", code="OK"))
        wait_until(server.is_idle)
        assert get_status_code(lambda: list(stream)) == "CANCELLED"


def test_drain_answers_the_received_requests_and_ends_the_stream():
    with Server("--max-wait-ms", 1500) as server:
        with open_stream(server, create_infer_request(X)) as stream:
            wait_until(lambda: server.get_metric("queued_bytes"))
            server.process.terminate()
            with triton.InferenceServerClient(server.address) as client:
                wait_until(lambda: not client.is_server_ready())
            np.testing.assert_array_equal(decode_first_output(next(stream).infer_response), Y)
            assert get_status_code(lambda: next(stream)) == "UNAVAILABLE"
        assert server.process.wait(30) == 0
