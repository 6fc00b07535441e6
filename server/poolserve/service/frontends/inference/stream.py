"""One ModelStreamInfer call. Like a `Session`, it has no thread and never blocks.

Triton's clients match responses to requests by their order, so a response waits for earlier ones.
"""

import collections
import contextlib
import math
import threading
import time

from poolserve_client.arrays import join_buffers
from poolserve_client.core.errors import PoolError, UnavailableError
from poolserve_client.limits import MAX_STREAM_CALLS, get_max_stream_bytes
from poolserve_client.wire import framing

from ...request import Caller, Request
from ...scheduler import convert_to_pool_error
from ...settings import Settings
from ..completion_queue import ServerCall
from ..grpc_server import GrpcServer, compute_buffer_bytes, take_result
from . import inference_pb2 as pb
from .decoder import InferDecoder, InferHeader, split_request

MAX_READ_AHEAD_BYTES = 1 << 20  # Of messages that have been received but not yet admitted.
_FINAL_RESPONSE_FIELD = pb.ModelInferResponse(
    parameters={"triton_final_response": pb.InferParameter(bool_param=True)}
).SerializeToString()


class _StreamRequest(Request):
    __slots__ = ("header", "request_id", "response")
    header: InferHeader
    request_id: bytes
    response: bytes | None  # None until the request is complete.


class InferenceStream:
    """A `ManagedSession` that responds to each request of `call`, and stays open if one fails."""

    uses_shared_memory = False

    def __init__(
        self,
        server: GrpcServer,
        call: ServerCall,
        caller: Caller,
        settings: Settings,
        decoder: InferDecoder,
    ) -> None:
        self.resources, self.last_read_time = contextlib.ExitStack(), time.monotonic()
        self._server, self._call, self._caller, self._decoder = server, call, caller, decoder
        self._is_revoked = server.authenticator.make_revocation_check(dict(call.metadata))
        self._max_reserved_bytes = get_max_stream_bytes(settings.limits)
        # The admitted requests and the responses to rejected ones, until they have been sent.
        self._queue: collections.deque[_StreamRequest | bytes] = collections.deque()
        self._messages: collections.deque[tuple[bytes, float]] = collections.deque()  # Undecoded.
        self._message_bytes = self._reserved_bytes = 0
        self._send_deadline = math.inf  # Finite while a send is in progress.
        self._is_reading = self._is_input_closed = self._is_discarding = self._is_closed = False
        self._error: PoolError | None = None
        self._lock = threading.RLock()

    def start(self) -> None:
        self._call.watch_cancellation(self._on_disconnect)
        with self._lock:
            self._advance()

    def start_drain(self) -> None:
        """Respond to the requests that have arrived, and then end the call with UNAVAILABLE."""
        with self._lock:
            if not self._is_input_closed:
                self._is_input_closed = True
                self._error = UnavailableError("the server is shutting down")
                self._advance()

    def abort(self, error: PoolError | None = None) -> None:
        """Break the stream, which cancels its requests. A retryable `error` is the reason."""
        if error:
            self._server.handler.record_rejection(error, self._caller)
        self._call.cancel(error)

    def check_timeouts(self, now: float) -> None:
        """Abort if the client has stalled in reading at time `now`, or its token was revoked."""
        if now > self._send_deadline or self._is_revoked():
            self.abort()

    def _on_message(self, message: bytes | None) -> None:
        with self._lock:
            self._is_reading, self.last_read_time = False, time.monotonic()
            if message is None:
                self._is_input_closed = True
            elif not self._is_input_closed:
                self._messages.append((message, self.last_read_time))
                self._message_bytes += len(message)
                self._server.add_task(self._caller.client_id, self._decode_next_message)
            self._advance()

    def _on_disconnect(self) -> None:
        with self._lock:
            self._is_input_closed = self._is_discarding = True
            self._messages.clear()
            for entry in self._queue:
                if isinstance(entry, Request):
                    entry.is_cancelled = True
            self._advance()

    def _on_sent(self) -> None:
        with self._lock:
            self._send_deadline = math.inf
            self._release_first_entry()
            if self._messages:
                self._server.add_task(self._caller.client_id, self._decode_next_message)
            self._advance()

    def _decode_next_message(self) -> bool:
        """A task of the event loop. At the byte limit it ends, and `_on_sent` adds it again."""
        if not self._messages or self._reserved_bytes > self._max_reserved_bytes:
            return False
        message, arrival_time = self._messages[0]
        entry = self._start_request(message, arrival_time)
        with self._lock:
            self._messages.popleft()
            self._message_bytes -= len(message)
            self._queue.append(entry)
            self._reserved_bytes += entry.reserved_bytes if isinstance(entry, Request) else 0
            self._advance()
        return bool(self._messages)

    def _start_request(self, message: bytes, arrival_time: float) -> _StreamRequest | bytes:
        """Return the submitted request of `message`, or the response that rejects it."""
        request_id = b""
        try:
            split = split_request(message)
            request_id = split.request_id
            header, inputs = self._decoder.decode_request(split)
            deadline = min(self._call.deadline, arrival_time + header.timeout_seconds)
            request = _StreamRequest(
                header.prepared, self._caller, arrival_time, deadline, self._on_done
            )
            request.header, request.request_id, request.response = header, request_id, None
            request.reserved_bytes += compute_buffer_bytes(header.prepared, len(message))
            self._server.start_request(request, inputs)
        except Exception as exception:
            error = convert_to_pool_error(exception)
            self._server.handler.record_rejection(error, self._caller)
            return _encode_error(error, request_id)
        return request

    def _on_done(self, requests: list[_StreamRequest]) -> None:
        for request in requests:
            result = take_result(request, _encode_response)
            if isinstance(result, PoolError):
                result = _encode_error(result, request.request_id)
            request.response = result
        with self._lock:
            self._advance()

    def _advance(self) -> None:
        """Send the next response if it is ready, then read or close if that is due."""
        while self._queue and self._send_deadline == math.inf:
            entry = self._queue[0]
            response = entry if isinstance(entry, bytes) else entry.response
            if response is None:
                break
            if self._is_discarding:
                self._release_first_entry()
            else:
                self._send_deadline = self._server.compute_io_deadline(len(response))
                self._call.send_message(response, self._on_sent)
        pending_count = len(self._queue) + len(self._messages)
        if self._is_input_closed:
            if not (pending_count or self._is_closed):
                self._is_closed = True
                self._call.finish(self._error)
                self.resources.close()
        elif not (
            self._is_reading
            or pending_count >= MAX_STREAM_CALLS
            or self._message_bytes > MAX_READ_AHEAD_BYTES
        ):
            self._is_reading = True
            self._call.receive_message(self._on_message)

    def _release_first_entry(self) -> None:
        if isinstance(entry := self._queue.popleft(), Request):
            self._reserved_bytes -= entry.reserved_bytes
            self._server.handler.release_requests([entry])


def _encode_response(request: _StreamRequest) -> bytes:
    parts = request.header.list_response_parts(request.request_id, request.outputs)
    parts.append(_FINAL_RESPONSE_FIELD)
    size = sum([len(part) if type(part) is bytes else part.nbytes for part in parts])
    field_number = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
    return join_buffers([framing.encode_field_prefix(field_number, size), *parts])


def _encode_error(error: PoolError, request_id: bytes) -> bytes:
    response = pb.ModelStreamInferResponse(error_message=str(error))
    response.infer_response.id = request_id.decode()
    response.infer_response.MergeFromString(_FINAL_RESPONSE_FIELD)
    return response.SerializeToString()
