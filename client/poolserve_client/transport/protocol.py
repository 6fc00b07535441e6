"""The client's side of the stream protocol: calls and messages in, messages and completions out.

It does no I/O, has no threads or locks, and reads the time only from the clock that it is given.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from ..arrays import write_bytes
from ..core.dtypes import Array
from ..core.errors import PoolError, UnavailableError
from ..job import Job
from ..limits import Limits, check_limits
from ..wire import codec, framing
from ..wire import pooling_pb2 as pb
from ..wire.multiplexer import MAX_FRAME_BYTES, OutgoingMessage, ReassemblyBuffer, SendQueue
from .call import Call, Stats
from .flow_control import FlowController
from .shared_memory import SharedMemoryArena, StagedTensors

# Small calls have a separate flow controller, so that large calls cannot block them.
MAX_SMALL_CALL_BYTES = 256 << 10
CHUNK_BYTES = MAX_FRAME_BYTES - (4 << 10)  # A chunk of this size fits in one frame.
MAX_SHARED_CHUNK_BYTES = 4 << 20  # In shared memory, larger chunks save per-call work.
MIN_PARTS_PER_FRAME = 8
MAX_MISSED_HEARTBEATS = 5

Completion = tuple[Call, PoolError | None]


class PendingCall:
    """A call that has no response yet.

    The record outlives cancellation, because the server may use the call's shared memory until it
    responds.
    """

    __slots__ = (
        "call",
        "flow_controller",
        "is_cancelled",
        "is_sent",
        "reassembly_buffer",
        "request_header",
        "staged",
    )

    def __init__(
        self,
        call: Call,
        request_header: bytes,
        flow_controller: FlowController,
        staged: StagedTensors | None,
    ) -> None:
        self.call, self.request_header, self.flow_controller = call, request_header, flow_controller
        self.is_cancelled = self.is_sent = False
        self.staged = staged
        self.reassembly_buffer: ReassemblyBuffer | None = None


class StreamProtocol:
    """One stream after its `handshake`. Tensors go through `arena` if there is one."""

    def __init__(
        self,
        handshake: pb.Welcome,
        arena: SharedMemoryArena | None,
        stats: Stats,
        clock: Callable[[], float],
    ) -> None:
        self.pending_calls: dict[int, PendingCall] = {}
        self.call_ids: dict[Call, int] = {}  # Of the pending calls that are not cancelled.
        # By call ID, the shared-memory outputs that the server may still write.
        self.cancelled_outputs: dict[int, list[Array]] = {}
        limits = Limits(*[getattr(handshake.server.limits, name) for name in Limits._fields])
        self._arena, self._stats, self._clock = arena, stats, clock
        self._flow_controllers = [FlowController(limits, clock) for _ in ("small", "large")]
        self._get_request_header = functools.lru_cache(256)(
            functools.partial(_encode_request_header, limits)
        )
        self._call_id_counter = itertools.count(1)
        self._send_queue = SendQueue(
            pb.PoolStreamRequest, min(MAX_FRAME_BYTES, limits.max_message_bytes // 2)
        )
        # Several chunks, with their outputs, must fit in the arena and in the server's limits.
        capacity = min(
            arena.size if arena else 0,
            limits.max_queued_bytes,
            limits.max_tensor_bytes,
            limits.max_output_bytes,
        )
        self.chunk_bytes = max(min(capacity // 16, MAX_SHARED_CHUNK_BYTES), CHUNK_BYTES)
        self._is_server_draining = self._max_age_reached = False
        self._heartbeat_seconds, self._silent_seconds = handshake.heartbeat_seconds, 0.0
        if self._heartbeat_seconds:
            self._send_queue.put_control_message(pb.PoolStreamRequest(wants_heartbeats=True))

    @property
    def has_output(self) -> bool:
        """Whether `take_frame` may return a message."""
        return self._send_queue.has_pending

    @property
    def should_drain(self) -> bool:
        """Whether new calls should use another stream."""
        # User arrays are shared with this server only, so they override the maximum stream age.
        return self._is_server_draining or (
            self._max_age_reached and not (self._arena and self._arena.has_user_arrays)
        )

    def prepare_call(self, call: Call) -> PendingCall:
        """Encode `call`, and usually stage it in shared memory. Only this method is thread-safe.

        Raises LimitExceededError if the call exceeds the server's limits.
        """
        job, arena = call.job, self._arena
        header = self._get_request_header(job)
        flow_controller = self._flow_controllers[job.nbytes > MAX_SMALL_CALL_BYTES]
        # A backlogged call is staged when it is sent, so that its copy is still in the cache.
        staged = (
            arena.stage_tensors(call.inputs, call.outputs)
            if arena and flow_controller.has_capacity()
            else None
        )
        return PendingCall(call, header, flow_controller, staged)

    def add_call(self, pending: PendingCall) -> None:
        """Queue `pending` for sending, as soon as flow control allows."""
        self.call_ids[pending.call] = call_id = next(self._call_id_counter)
        self.pending_calls[call_id] = pending
        if pending.flow_controller.try_acquire(pending.call):
            self._enqueue_call(call_id, pending)

    def cancel_call(self, call: Call) -> None:
        """Cancel `call` if it is pending. Its arrays are then no longer read or written here."""
        call_id = self.call_ids.pop(call, None)
        if call_id is None:
            return
        pending = self.pending_calls[call_id]
        pending.is_cancelled = True
        if pending.is_sent:
            self._send_queue.put_control_message(pb.PoolStreamRequest(cancelled_ids=[call_id]))
            if outputs := self._get_shared_outputs(pending):
                self.cancelled_outputs[call_id] = outputs
        else:
            self._remove_call(call_id)

    def take_frame(self) -> bytes:
        """Return the next message to send, which is empty if there is none."""
        # Send at most half of the pending calls, to overlap client and server work.
        max_parts = max(len(self.pending_calls) // 2, MIN_PARTS_PER_FRAME)
        return self._send_queue.take_frame(_mark_sent, max_parts)[0]

    def receive_message(self, message: bytes, completions: list[Completion]) -> None:
        """Write the outputs in `message`, and append the calls that it ends to `completions`.

        Raises PoolError if it violates the protocol.
        """
        payload, response = framing.parse_with_payload(pb.PoolStreamResponse, message)
        self._silent_seconds = 0.0
        self._is_server_draining |= response.draining
        self._max_age_reached |= response.reopen
        header_counts: dict[bytes, int] = {}  # The responses of one batch have equal headers.
        start = 0
        for part in response.parts[:]:
            stop = start + part.payload_bytes
            self._receive_part(part, payload[start:stop], completions, header_counts)
            start = stop
        for header, count in header_counts.items():
            self._stats.add_response(codec.parse_message(pb.PoolResponse, header), count)

    def check_liveness(self, interval_seconds: float) -> bool:
        """Count one timer interval. Return False if calls have waited too long for any message.

        Counting intervals excludes time in which this process was suspended. The timeout grows
        with each retry, so that a call also completes on a link where one frame takes longer.
        """
        if not (self._heartbeat_seconds and self.pending_calls):
            self._silent_seconds = 0.0
            return True
        self._silent_seconds += interval_seconds
        attempt_count = min([pending.call.attempt_count for pending in self.pending_calls.values()])
        timeout = MAX_MISSED_HEARTBEATS * self._heartbeat_seconds * (1 + attempt_count)
        return self._silent_seconds <= timeout

    def detach_shared_outputs(self) -> None:
        """Protect the pending calls' outputs from a server that may outlive this stream."""
        outputs = [
            array
            for pending in self.pending_calls.values()
            for array in self._get_shared_outputs(pending)
        ]
        if self._arena and outputs:
            self._arena.detach_arrays(outputs)

    def _get_shared_outputs(self, pending: PendingCall) -> list[Array]:
        """Return the outputs of `pending` that the server writes in place."""
        arena, outputs = self._arena, pending.call.outputs if pending.staged else ()
        return [array for array in outputs if arena and arena.get_offset(array) is not None]

    def _enqueue_call(self, call_id: int, pending: PendingCall) -> None:
        call, now = pending.call, self._clock()
        timeout = max(call.deadline - now, 1e-6)
        fields: dict[str, Any] = {"request": pending.request_header, "timeout_seconds": timeout}
        if self._arena and not pending.staged:
            pending.staged = self._arena.stage_tensors(call.inputs, call.outputs)
        if pending.staged:
            fields["shared_offsets"] = pending.staged.offsets
        if group := call.chunk_group:
            fields["chunk_group_id"] = group.id
            if call.is_last_chunk:
                fields["group_elapsed_seconds"] = now - group.start_time
        self._send_queue.put(
            OutgoingMessage(call_id, fields, () if pending.staged else call.inputs, pending)
        )

    def _remove_call(self, call_id: int) -> None:
        pending = self.pending_calls.pop(call_id)
        if pending.staged and self._arena:
            self._arena.free_block(pending.staged.block)
        for call in pending.flow_controller.release(pending.call):
            next_id = self.call_ids[call]
            self._enqueue_call(next_id, self.pending_calls[next_id])

    def _receive_part(
        self,
        part: pb.AnswerPart,
        data: memoryview,
        completions: list[Completion],
        header_counts: dict[bytes, int],
    ) -> None:
        call_id = part.id
        pending = self.pending_calls.get(call_id)
        if pending is None:
            return
        call, error = pending.call, None
        if part.HasField("error"):
            error = codec.decode_error(part.error)
        elif not pending.is_cancelled:
            if header := part.response:
                if group := call.chunk_group:
                    group.responses.append(codec.parse_message(pb.PoolResponse, header))
                    group.is_in_shared_memory &= pending.staged is not None
                else:
                    header_counts[header] = header_counts.get(header, 0) + 1
                    self._stats.through_shared_memory += pending.staged is not None
            if pending.staged and self._arena:
                self._arena.copy_outputs(pending.staged)
            elif not _write_outputs(call_id, pending, data):
                return
        self._remove_call(call_id)
        if pending.is_cancelled:
            self.cancelled_outputs.pop(call_id, None)
        else:
            pending.is_cancelled = True  # After an early error, its remaining input is not sent.
            del self.call_ids[call]
            completions.append((call, error))


def _encode_request_header(limits: Limits, job: Job) -> bytes:
    check_limits(job, limits)
    return codec.encode_request(job)


def _mark_sent(message: OutgoingMessage) -> bool:
    """Record that a part of `message` is being sent. Return False if it must be dropped."""
    pending: PendingCall = message.owner
    pending.is_sent = True
    return not pending.is_cancelled


def _write_outputs(call_id: int, pending: PendingCall, data: memoryview) -> bool:
    """Append `data` to the outputs of `pending`. Return True when they are complete."""
    outputs = pending.call.outputs
    if len(outputs) == 1 and len(data) == outputs[0].nbytes:
        write_bytes(outputs[0], data)
        return True
    pending.reassembly_buffer = pending.reassembly_buffer or ReassemblyBuffer(outputs)
    if len(data) > pending.reassembly_buffer.remaining_bytes:
        raise UnavailableError(
            f"response for call {call_id} has payload_bytes={len(data)}, but only "
            f"{pending.reassembly_buffer.remaining_bytes} output bytes remain"
        )
    pending.reassembly_buffer.append_bytes(data)
    return not pending.reassembly_buffer.remaining_bytes
