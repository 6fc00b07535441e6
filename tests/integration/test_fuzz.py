"""Mutation fuzzing of the unary and streaming methods of a running server."""

import resource
from collections import Counter

import grpc
import hypothesis
import pytest
from hypothesis import strategies as st

from poolserve_client.job import Operation
from poolserve_client.wire import codec
from poolserve_client.wire import pooling_pb2 as pb
from support.grpc_helpers import (
    create_layer_message,
    create_max_request,
    create_stream_message,
    mutate_message,
)
from support.random_cases import create_random_tensor, for_examples, jobs
from support.servers import Server, wait_until

EXPECTED_ERROR_CODES = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION")


def create_seed_corpus():
    x = create_random_tensor(0, (1, 2, 6, 6), "float32")
    layers = [
        create_layer_message("caffe", "Pooling", {"kernel_size": 3, "pad": 1}),
        create_layer_message("torch", "avg_pool2d", {"kernel_size": [2, 3]}),
    ]
    requests = [create_max_request(x)]
    requests += [create_max_request(x, pooling=None, layer=layer) for layer in layers]
    small_jobs = (
        st.sampled_from(list(Operation)[:3]).flatmap(jobs).filter(lambda job: job.nbytes < 3000)
    )

    @for_examples(12, small_jobs)
    def add_request(job):
        request = pb.PoolRequest.FromString(codec.encode_request(job))
        request.data, request.second_data, *_ = *(bytes(spec.nbytes) for spec in job.inputs), b""
        requests.append(request)

    add_request()
    return requests


@st.composite
def generate_mutated_message(draw, corpus):
    """Return whether the message is for PoolStream, and its mutated bytes."""
    request, is_stream = draw(st.sampled_from(corpus)), draw(st.booleans())
    message = (create_stream_message(request) if is_stream else request).SerializeToString()
    # Nine times in ten, preserve the tensor data: mutating it exercises no validation.
    prefix_bytes = draw(st.sampled_from([len(request.data) + 2] * 9 + [0]))
    suffix = mutate_message(draw(st.randoms()), message[prefix_bytes:])
    return is_stream, message[:prefix_bytes] + suffix


@pytest.mark.parametrize(
    "example_count",
    [
        300,
        pytest.param(2000, marks=pytest.mark.extended),
        pytest.param(100_000, marks=pytest.mark.slow),
    ],
)
def test_mutated_requests_never_cause_an_internal_error(example_count):
    outcomes = Counter()
    with (
        Server("--max-queued-bytes", "256MiB") as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (3 << 30, 3 << 30))
        call_unary = channel.unary_unary("/poolserve.v1.PoolService/Pool")
        call_stream = channel.stream_stream("/poolserve.v1.PoolService/PoolStream")

        @hypothesis.settings(
            max_examples=example_count, suppress_health_check=[hypothesis.HealthCheck.too_slow]
        )
        @hypothesis.given(generate_mutated_message(create_seed_corpus()))
        def send_mutated_message(example):
            is_stream, message = example
            try:
                if is_stream:
                    for response in call_stream(iter([message]), timeout=60):
                        frames = pb.PoolStreamResponse.FromString(response).parts
                        assert all(frame.error.kind != "internal" for frame in frames)
                        outcomes.update(frame.error.kind or "OK" for frame in frames)
                else:
                    call_unary(message, timeout=60)
                    outcomes["OK"] += 1
            except grpc.RpcError as error:
                has_expired = "before it was computed" in error.details()
                assert error.code().name in EXPECTED_ERROR_CODES or has_expired
                outcomes[error.code().name] += 1

        send_mutated_message()
        print(dict(outcomes))
        assert outcomes["OK"] and outcomes["invalid_argument"]
        wait_until(server.is_idle)
        assert server.get_log_records("error") == []
