"""The codec, the multiplexer, and framing compared with protobuf's parser."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from poolserve_client import InvalidArgumentError
from poolserve_client.core.descriptor import FIELD_DEFAULTS
from poolserve_client.job import Operation
from poolserve_client.wire import codec, framing
from poolserve_client.wire import pooling_pb2 as pb
from poolserve_client.wire.multiplexer import OutgoingMessage, ReassemblyBuffer, SendQueue
from support.grpc_helpers import mutate_message
from support.random_cases import for_examples, jobs


def test_pooling_message_has_every_descriptor_field():
    assert set(pb.Pooling.DESCRIPTOR.fields_by_name) == {*FIELD_DEFAULTS, "auto_padding"}


@for_examples(500, st.sampled_from(list(Operation)[:3]).flatmap(jobs))
def test_job_codec_round_trip(job):
    decoded = codec.decode_job(pb.PoolRequest.FromString(codec.encode_request(job)))
    for field in ("operation", "geometry", "inputs", "outputs", "device"):
        assert getattr(decoded, field) == getattr(job, field)
    for field in FIELD_DEFAULTS.keys() - {"window", "stride", "dilation", "padding", "output_size"}:
        assert getattr(decoded.pooling, field) == getattr(job.pooling, field)


SERIALIZED_FIELDS = [
    *(
        pb.PoolRequest(data=np.random.default_rng(size).bytes(size)).SerializeToString()
        for size in (1, 127, 128, 20_000)
    ),
    pb.PoolRequest(shape=[1, 10, 0], dtype=1).SerializeToString(),
    pb.PoolRequest(layer={"op": "\n"}).SerializeToString(),
    pb.PoolRequest(second_data=b"second").SerializeToString(),
    b"\x0a\x00",  # An empty field 1.
    b"\x0a\x81\x80\x00?",  # An overlong varint length.
    b"\x0a\x81\x80\x80\x80\x80\x00?",
    b"\x8a\x00\x01?",  # An overlong varint tag.
    b"\x08\x05",  # Field 1 with the wrong wire type.
    b"\xfa\x07\x02\x0a\x00",  # An unknown field.
    b"\xfb\x07\x0a\x01?\xfc\x07",  # An unknown group that contains a field 1.
]
MESSAGES = st.lists(st.sampled_from(SERIALIZED_FIELDS), max_size=4).map(b"".join)
MUTATED_MESSAGES = st.builds(mutate_message, st.randoms(use_true_random=False), MESSAGES)


@pytest.mark.parametrize("example_count", [1000, pytest.param(30_000, marks=pytest.mark.extended)])
def test_framing_matches_protobuf_parser(example_count):
    outcomes = set()

    @settings(max_examples=example_count)
    @given(MESSAGES | MUTATED_MESSAGES)
    def compare_parsers(message):
        try:
            expected = pb.PoolRequest.FromString(message)
        except DecodeError:
            outcomes.add("rejected")
            with pytest.raises(InvalidArgumentError):
                framing.parse_with_payload(pb.PoolRequest, message)
            with pytest.raises(InvalidArgumentError):
                framing.parse_with_tensors(pb.PoolRequest, message)
        else:
            outcomes.add("parsed")
            payload, parsed = framing.parse_with_payload(pb.PoolRequest, message)
            parsed.data = bytes(payload)
            assert parsed == expected
            tensors, parsed = framing.parse_with_tensors(pb.PoolRequest, message)
            parsed.data, parsed.second_data = map(bytes, tensors)
            for request in (parsed, expected):
                request.DiscardUnknownFields()
            assert parsed == expected

    compare_parsers()
    assert outcomes == {"parsed", "rejected"}


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16383, 16384, 1 << 21])
def test_framing_matches_protobuf_serializer_and_parses_without_copying(size):
    data, other_fields = b"x" * size, pb.PoolRequest(shape=[size]).SerializeToString()
    message = framing.prepend_payload([data[:1], data[1:]], size, other_fields)
    assert message == pb.PoolRequest(data=data, shape=[size]).SerializeToString()
    assert framing.parse_with_payload(pb.PoolRequest, message)[0].obj is message


def test_send_queue_coalesces_small_messages_and_interleaves_a_large_one():
    send_queue, rng = SendQueue(pb.PoolStreamRequest, 10_000), np.random.default_rng(0)
    sent = [[rng.random(size), rng.random(3)] for size in (9000, 10, 0, 20)]
    received = [[np.empty_like(tensor) for tensor in tensors] for tensors in sent]
    buffers, completed_ids = [ReassemblyBuffer(tensors) for tensors in received], []
    for call_id, tensors in enumerate(sent):
        send_queue.put(OutgoingMessage(call_id, {"request": b"first"}, tensors))
    while send_queue.has_pending:
        frame, completed = send_queue.take_frame()
        payload, parsed = framing.parse_with_payload(pb.PoolStreamRequest, frame)
        assert len(payload) <= 10_000
        for part in parsed.parts:
            buffers[part.id].append_bytes(payload[: part.payload_bytes])
            payload = payload[part.payload_bytes :]
        completed_ids += [[message.id for message in completed]] if completed else []
    assert completed_ids == [[1, 2, 3], [0]]
    np.testing.assert_equal(received, sent)
