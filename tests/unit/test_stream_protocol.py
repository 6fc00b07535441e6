"""The client's protocol state machine, with no I/O and a manual clock."""

import mmap

import numpy as np
import pytest

from poolserve.service.memfd import open_sealed_memfd
from poolserve_client import LimitExceededError, OverloadedError, UnavailableError
from poolserve_client.job import TensorSpec
from poolserve_client.transport.call import Stats
from poolserve_client.transport.flow_control import MIN_IN_FLIGHT_CALLS
from poolserve_client.transport.protocol import MAX_MISSED_HEARTBEATS, StreamProtocol
from poolserve_client.transport.shared_memory import SharedMemoryArena
from poolserve_client.wire import pooling_pb2 as pb
from support.clock import ManualClock
from support.stream_messages import create_call, create_handshake, encode_response


class ProtocolHarness:
    def __init__(self, arena=None, **handshake_fields):
        self.clock = ManualClock()
        self.protocol = StreamProtocol(
            create_handshake(**handshake_fields), arena, Stats(), self.clock
        )

    def add_call(self, timeout=60, size=4, outputs=None):
        call = create_call(self.clock.now + timeout, size)
        call.outputs = outputs or call.outputs
        self.protocol.add_call(self.protocol.prepare_call(call))
        return call

    def take_frame(self):
        return pb.PoolStreamRequest.FromString(self.protocol.take_frame())

    def receive(self, message):
        completions = []
        self.protocol.receive_message(message, completions)
        return completions


def test_calls_share_a_frame_and_complete_in_any_order():
    harness = ProtocolHarness()
    first_call, second_call = harness.add_call(timeout=8), harness.add_call()
    frame = harness.take_frame()
    assert [(part.id, part.timeout_seconds) for part in frame.parts] == [(1, 8), (2, 60)]
    assert frame.payload == 2 * first_call.inputs[0].tobytes()
    assert harness.receive(encode_response(2, [5])) == []
    ((call, error),) = harness.receive(encode_response(1, error=OverloadedError("full")))
    assert (call, type(error)) == (first_call, OverloadedError)
    assert harness.receive(encode_response(2, [6])) == [(second_call, None)]
    assert (second_call.outputs[0].tolist(), harness.protocol.pending_calls) == ([5, 6], {})


def test_cancelled_call_is_dropped_if_unsent_and_otherwise_ignores_its_response():
    harness = ProtocolHarness()
    sent_call = harness.add_call()
    harness.take_frame()
    for call in (harness.add_call(), sent_call):
        harness.protocol.cancel_call(call)
    assert harness.take_frame() == pb.PoolStreamRequest(cancelled_ids=[1])
    assert harness.receive(encode_response(1, [5, 6])) == []
    assert (sent_call.outputs[0].tolist(), harness.protocol.pending_calls) == ([0, 0], {})


def test_rejected_call_sends_no_more_of_its_input():
    harness = ProtocolHarness()
    harness.add_call(size=1 << 20)
    harness.take_frame()
    harness.receive(encode_response(1, error=OverloadedError("full")))
    assert harness.protocol.take_frame() == b""


def test_limit_and_protocol_violations_raise():
    harness = ProtocolHarness(max_tensor_bytes=16)
    with pytest.raises(LimitExceededError, match="max_tensor_bytes"):
        harness.add_call(size=6)
    harness.add_call()
    with pytest.raises(UnavailableError, match="only 8 output bytes remain"):
        harness.receive(encode_response(1, [1, 2, 3]))


@pytest.mark.parametrize(("wait_seconds", "expected_order"), [(20, [0, 1, 2]), (40, [2, 1, 0])])
def test_backlog_switches_to_lifo_after_half_the_timeout(wait_seconds, expected_order):
    harness = ProtocolHarness(max_queued_bytes=64)
    *_, cancelled_call = [harness.add_call() for _ in range(MIN_IN_FLIGHT_CALLS + 4)]
    assert len(harness.take_frame().parts) == MIN_IN_FLIGHT_CALLS
    harness.protocol.cancel_call(cancelled_call)
    harness.clock.now += wait_seconds
    for call_id in range(1, MIN_IN_FLIGHT_CALLS + 1):
        harness.receive(encode_response(call_id, [0, 0]))
    parts = harness.take_frame().parts
    assert [part.id - MIN_IN_FLIGHT_CALLS - 1 for part in parts] == expected_order
    assert parts[0].timeout_seconds == 60 - wait_seconds


@pytest.mark.parametrize("field", ["draining", "reopen"])
def test_server_signals_start_a_drain(field):
    harness = ProtocolHarness()
    assert not harness.protocol.should_drain
    harness.receive(pb.PoolStreamResponse(**{field: True}).SerializeToString())
    assert harness.protocol.should_drain


def test_silence_counts_only_with_pending_calls_and_heartbeats():
    def count_live_intervals(harness):
        return sum(harness.protocol.check_liveness(1) for _ in range(100))

    harness, harness_without_heartbeats = ProtocolHarness(heartbeat_seconds=1), ProtocolHarness()
    harness_without_heartbeats.add_call()
    assert count_live_intervals(harness) == count_live_intervals(harness_without_heartbeats) == 100
    call = harness.add_call()
    assert harness.take_frame().wants_heartbeats
    assert count_live_intervals(harness) == MAX_MISSED_HEARTBEATS
    harness.receive(pb.PoolStreamResponse(heartbeat=True).SerializeToString())
    call.attempt_count = 1
    assert count_live_intervals(harness) == 2 * MAX_MISSED_HEARTBEATS


def test_detached_output_keeps_its_contents_when_the_server_writes():
    with open_sealed_memfd(1 << 20) as descriptor:
        arena, server_memory = SharedMemoryArena(descriptor), mmap.mmap(descriptor, 0)
    out, server_values = (
        arena.allocate_array(TensorSpec("y", (2,), "float32", 8)),
        np.frombuffer(server_memory, np.float32),
    )
    harness = ProtocolHarness(arena)
    harness.add_call(outputs=[out])
    server_values[:] = 1
    harness.protocol.detach_shared_outputs()
    server_values[:] = 2
    assert out.tolist() == [1, 1]
