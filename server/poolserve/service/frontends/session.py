"""The calls of one stream, over gRPC or a Unix socket. A session has no thread, and never blocks.

Its event loop's thread delivers the I/O events and decodes the requests. Responses are sent by
whichever thread completes them, or completes the previous send.
"""

import contextlib
import functools
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from poolserve_client.core.errors import PoolError, make_invalid_argument_error
from poolserve_client.limits import MAX_STREAM_CALLS, get_max_stream_bytes
from poolserve_client.wire import codec, framing
from poolserve_client.wire import pooling_pb2 as pb
from poolserve_client.wire.multiplexer import OutgoingMessage, SendQueue

from ..request import Caller
from ..scheduler import convert_to_pool_error
from ..settings import Settings
from .event_loop import EventLoop
from .messages import RequestDecoder, encode_stats
from .stream_requests import StreamRequest, StreamRequestReader

MIN_PIPELINE_DEPTH = 8  # The byte limit applies only to a stream with more pending calls.
DRAIN_IDLE_TIMEOUT_SECONDS = 1
HEARTBEAT_SECONDS = 1.0


class Transport(Protocol):
    """The I/O of one stream. It calls `session.on_disconnect` if the stream breaks."""

    @property
    def shared_memory(self) -> memoryview | None: ...

    def request_messages(self, session: "Session") -> None:
        """Call `session.on_messages` or `session.on_end_of_input` once, when there is input."""

    def send_message(self, session: "Session", message: bytes) -> bool:
        """Return True if `message` has been written. Otherwise call `session.on_sent` later."""

    def close(self, error: PoolError | None) -> None:
        """End the stream, with `error` as its status."""

    def abort(self, error: PoolError | None) -> None:
        """Break the stream, and report the retryable `error` if possible."""


class Session:
    """Applies flow control and timeouts to one stream, and sends its responses.

    `is_revoked` returns whether the stream's token has been removed. `resources` is closed once
    the stream has ended and no request references its shared memory.
    """

    def __init__(
        self,
        loop: EventLoop,
        transport: Transport,
        caller: Caller,
        is_revoked: Callable[[], bool],
        settings: Settings,
        decoder: RequestDecoder,
    ) -> None:
        self.caller, self.is_revoked, self.resources = caller, is_revoked, contextlib.ExitStack()
        self._loop, self._handler, self._transport = loop, loop.handler, transport
        self._stall_seconds = settings.stall_seconds
        self._reader = StreamRequestReader(
            self._handler, decoder, caller, transport.shared_memory, self._enqueue_responses
        )
        self._create_handshake: Callable[[pb.PoolStreamRequest], pb.Welcome] | None = None
        self._send_queue = SendQueue(pb.PoolStreamResponse)
        self._requests_in_send: list[StreamRequest] = []
        self._max_pending_bytes = get_max_stream_bytes(settings.limits)
        self._unsent_rejection_count = 0
        self._lock = threading.RLock()
        self._needs_input = False  # True if all input is decoded, and no read is outstanding.
        self._is_input_closed = self._is_discarding = False
        self._is_closed = self._is_draining = self._max_age_reached = False
        self._error: PoolError | None = None
        self.last_read_time = time.monotonic()
        self._send_start_time = math.inf  # Finite while a send is in progress.
        self._next_heartbeat_time = math.inf
        max_age_seconds = settings.stream_age_seconds * random.uniform(0.9, 1.1)
        self._max_age_deadline = self.last_read_time + max_age_seconds

    @property
    def uses_shared_memory(self) -> bool:
        return self._transport.shared_memory is not None

    def start(self, create_handshake: Callable[[pb.PoolStreamRequest], pb.Welcome] | None) -> None:
        """Start reading. `create_handshake` returns the reply to the first message."""
        self._create_handshake = create_handshake
        self._transport.request_messages(self)

    def on_messages(self, messages: list[bytes]) -> None:
        """Decode `messages` as a task of the event loop, one call in each step."""
        self.last_read_time = time.monotonic()
        steps = self._handle_messages(messages, self.last_read_time)
        self._loop.add_task(self.caller.client_id, functools.partial(next, steps, False))

    def on_end_of_input(self) -> None:
        """Close the stream once its complete requests have been answered."""
        with self._lock:
            self._reader.cancel_partial_requests()
            self._is_input_closed = True
            self._flush()

    def on_disconnect(self) -> None:
        """Cancel the pending requests, and discard all further responses."""
        with self._lock:
            self._discard_calls()
            self.on_sent()

    def on_sent(self) -> None:
        with self._lock:
            self._end_send()
            self._flush()

    def start_drain(self) -> None:
        """Tell the client to finish its calls and send new ones to another server."""
        self._is_draining = True
        self._send_control_message(pb.PoolStreamResponse(draining=True))

    def abort(self, error: PoolError | None = None) -> None:
        """Break the stream, which cancels its requests. A retryable `error` is the reason."""
        if error:
            self._handler.record_rejection(error, self.caller)
        with self._lock:
            if not self._is_closed:
                self._transport.abort(error)

    def check_timeouts(self, now: float) -> None:
        """At time `now`, send any due signal, and abort if stalled, drained or revoked."""
        partial_count = self._reader.partial_request_count
        is_idle = len(self._reader.requests) == partial_count and self._send_start_time == math.inf
        # Past the maximum age the client must close, unless it may hold arrays in shared memory.
        should_close = self._max_age_reached and not self.uses_shared_memory
        read_wait_start_time = math.inf
        if is_idle and partial_count:
            read_wait_start_time = self.last_read_time
        elif is_idle and should_close:
            read_wait_start_time = max(self.last_read_time, self._max_age_deadline)
        has_stalled = now - min(self._send_start_time, read_wait_start_time) > self._stall_seconds
        is_drained = (
            self._is_draining and is_idle and now - self.last_read_time > DRAIN_IDLE_TIMEOUT_SECONDS
        )
        if has_stalled or is_drained or self.is_revoked():
            self.abort()
        elif now > self._max_age_deadline and not self._max_age_reached:
            self._max_age_reached = True
            self._send_control_message(pb.PoolStreamResponse(reopen=True))
        elif now > self._next_heartbeat_time and self._send_start_time == math.inf:
            self._next_heartbeat_time = now + HEARTBEAT_SECONDS
            self._send_control_message(pb.PoolStreamResponse(heartbeat=True))

    def _handle_messages(self, messages: list[bytes], now: float) -> Iterator[bool]:
        try:
            for message in messages:
                yield from self._handle_message(message, now)
        except Exception as error:
            self._error = convert_to_pool_error(error)
            self._handler.record_rejection(self._error, self.caller)
            with self._lock:
                self._discard_calls()
        self._loop.call_after_submit(self._request_input)

    def _handle_message(self, message: bytes, now: float) -> Iterator[bool]:
        if self._is_discarding:
            return
        payload, envelope = framing.parse_with_payload(pb.PoolStreamRequest, message)
        frames, start = envelope.parts, 0
        cancelled_ids = envelope.cancelled_ids
        if (count := len(frames) + len(cancelled_ids)) > MAX_STREAM_CALLS:
            reason = f"a message may have at most {MAX_STREAM_CALLS} parts and cancelled_ids"
            raise make_invalid_argument_error("parts", count, reason)
        if create_handshake := self._create_handshake:
            self._create_handshake = None
            self._send_control_message(pb.PoolStreamResponse(welcome=create_handshake(envelope)))
        if envelope.wants_heartbeats:
            self._next_heartbeat_time = now + HEARTBEAT_SECONDS
        for frame in frames[:]:  # Iterating over the container itself ends with an exception.
            stop = start + frame.payload_bytes
            if stop > len(payload):
                reason = f"exceeds the payload size of {len(payload)} bytes"
                raise make_invalid_argument_error("payload_bytes", stop, reason)
            with self._lock:
                result = self._reader.read_frame(frame, payload[start:stop], now)
                if isinstance(result, StreamRequest):
                    self._loop.submit_request(result)
                elif result:
                    self._unsent_rejection_count += 1
                    self._send_queue.put(
                        OutgoingMessage(frame.id, {"error": codec.encode_error(result)}, ())
                    )
            start = stop
            yield True
            if self._is_discarding:
                return
        for call_id in cancelled_ids[:]:
            with self._lock:
                self._reader.cancel_call(call_id)

    def _request_input(self) -> None:
        """Read the next messages, as soon as there is no backpressure."""
        with self._lock:
            self._needs_input = True
            self._flush()

    def _discard_calls(self) -> None:
        self._is_discarding = self._is_input_closed = True
        self._send_queue.discard_payloads()
        self._reader.cancel_partial_requests()
        for request in self._reader.requests.values():
            request.is_cancelled = True

    def _enqueue_responses(self, requests: list[StreamRequest]) -> None:
        with self._lock:
            for request, stats in encode_stats(requests):
                if request.error:
                    fields: dict[str, object] = {"error": codec.encode_error(request.error)}
                else:
                    fields = {"response": request.response_header + stats}
                has_payload = not (
                    request.error or request.uses_shared_memory or self._is_discarding
                )
                outputs = request.outputs if has_payload else ()
                self._send_queue.put(OutgoingMessage(request.call_id, fields, outputs, request))
                request.tensors = ()
            if self._loop.is_current_thread():  # The responses of one round then share a frame.
                self._loop.call_after_submit(self._flush_responses)
            else:
                self._flush()

    def _flush_responses(self) -> None:
        with self._lock:
            self._flush()

    def _send_control_message(self, message: pb.PoolStreamResponse) -> None:
        with self._lock:
            self._send_queue.put_control_message(message)
            self._flush()

    def _flush(self) -> None:
        """Send what the transport accepts, then resume reading or close if that is due."""
        while self._send_start_time == math.inf and self._send_queue.has_pending:
            message, responses = self._send_queue.take_frame()
            self._requests_in_send = [response.owner for response in responses if response.owner]
            self._unsent_rejection_count -= len(responses) - len(self._requests_in_send)
            # The client may reuse a call ID as soon as it receives the response.
            self._reader.remove_requests(self._requests_in_send)
            self._send_start_time = time.monotonic()
            if self._is_discarding or self._transport.send_message(self, message):
                self._end_send()
        if not self._is_input_closed:
            if self._needs_input and not self._needs_backpressure():
                self._needs_input = False
                self._transport.request_messages(self)
        elif not (self._reader.requests or self._is_closed) and self._send_start_time == math.inf:
            self._is_closed = self._is_discarding = True
            self._create_handshake = None
            self._reader.close()
            self._transport.close(self._error)
            self.resources.close()

    def _end_send(self) -> None:
        self._handler.release_requests(self._requests_in_send)
        self._requests_in_send, self._send_start_time = [], math.inf

    def _needs_backpressure(self) -> bool:
        """Partial requests do not count: only more input can complete them."""
        reader = self._reader
        call_count = (
            len(reader.requests) - reader.partial_request_count + self._unsent_rejection_count
        )
        return call_count > MAX_STREAM_CALLS or (
            reader.reserved_bytes > self._max_pending_bytes and call_count > MIN_PIPELINE_DEPTH
        )
