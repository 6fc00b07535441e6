"""The event loop for gRPC calls, and what all methods share: tokens, request IDs and timeouts."""

import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Self, TypeVar
from urllib.parse import quote

import grpc

from poolserve_client.arrays import allocate_array
from poolserve_client.core.dtypes import Array
from poolserve_client.core.errors import InvalidArgumentError, PoolError

from ..handler import RequestHandler
from ..request import Caller, PreparedJob, Request
from ..scheduler import convert_to_pool_error
from ..security import TokenAuthenticator
from ..settings import Settings
from .completion_queue import CompletionQueue, ServerCall
from .event_loop import QUANTUM_SECONDS, EventLoop

REQUEST_ID_HEADER = "x-request-id"
MAX_REQUEST_ID_LENGTH = 256
# gRPC reports no progress within a message, so a stall timeout assumes this transfer rate.
MIN_BYTES_PER_SECOND = 1 << 20
CALL_OVERHEAD_BYTES = 16 << 10  # gRPC's state for one call.
_HEADER_CHARACTERS = bytes(range(0x20, 0x7F))

RequestT = TypeVar("RequestT", bound=Request)


class UnaryCall:
    """A unary call, from its headers until its response has been written."""

    __slots__ = ("_server", "arrival_time", "call", "caller", "io_deadline", "receive_start_time")

    def __init__(self, server: "GrpcServer", call: ServerCall, caller: Caller) -> None:
        self._server, self.call, self.caller = server, call, caller
        self.receive_start_time = self.io_deadline = math.inf  # Finite during the transfer.
        self.arrival_time = 0.0  # Of the request message.

    def finish(self, result: bytes | PoolError, request: Request | None = None) -> None:
        """Send `result`, unless the call already has one, and then release `request`."""
        self.io_deadline = self._server.compute_io_deadline(
            0 if isinstance(result, PoolError) else len(result)
        )
        close_call = functools.partial(self._server.close_call, self, request)
        if not self.call.finish(result, close_call):
            close_call()

    def reject(self, error: PoolError) -> None:
        """Record and send `error`, for a call that has no admitted request."""
        self.receive_start_time = math.inf
        self._server.handler.record_rejection(error, self.caller)
        self.finish(error)


def take_result(request: RequestT, encode: Callable[[RequestT], bytes]) -> bytes | PoolError:
    """Return the error of the completed `request` or `encode(request)`, and drop its tensors."""
    try:
        return request.error or encode(request)
    except MemoryError as error:
        return convert_to_pool_error(error)
    finally:
        request.tensors = ()


def compute_buffer_bytes(prepared: PreparedJob, message_bytes: int) -> int:
    """Return the memory beyond its tensors of a request that is one message of `message_bytes`."""
    # The outputs are copied into the response, which gRPC copies again.
    output_bytes = prepared.job.nbytes - prepared.input_bytes
    return max(message_bytes - prepared.input_bytes, 0) + 2 * output_bytes


class UnaryRequest(Request):
    """The request of `call`. `message_bytes` is the size of the message that its inputs view."""

    __slots__ = ("call",)

    def __init__(
        self,
        prepared: PreparedJob,
        call: UnaryCall,
        message_bytes: int,
        on_done: Callable[[list[Self]], None],
    ) -> None:
        super().__init__(prepared, call.caller, call.arrival_time, call.call.deadline, on_done)
        self.call = call
        self.reserved_bytes += compute_buffer_bytes(prepared, message_bytes) + CALL_OVERHEAD_BYTES

    def watch_cancellation(self) -> None:
        if self.tensors:  # Otherwise it has already been answered.
            self.call.call.watch_cancellation(self._mark_cancelled)

    def _mark_cancelled(self) -> None:
        self.is_cancelled = True


UnaryMethod = Callable[[UnaryCall, bytes], object]  # Finishes the call, or raises PoolError.
StreamMethod = Callable[[ServerCall, Caller], None]


class GrpcServer(EventLoop):
    """Serves the methods that are added before `server` starts."""

    def __init__(
        self,
        server: grpc.Server,
        settings: Settings,
        handler: RequestHandler,
        authenticator: TokenAuthenticator,
    ) -> None:
        super().__init__("grpc", handler)
        self.authenticator, self._settings = authenticator, settings
        self._queue = CompletionQueue(server)
        self._unary_calls: set[UnaryCall] = set()
        self._stream_counter = itertools.count()
        self._arrival_time = 0.0  # The messages of one poll share it, and so share their metrics.

    def add_unary_method(self, path: str, method: UnaryMethod) -> None:
        """Call `method` with each authenticated call to `path`, and its request message."""
        start_call = functools.partial(self._start_unary_call, method)
        self._queue.register_method(path, functools.partial(self._accept_call, start_call, False))

    def add_stream_method(self, path: str, method: StreamMethod) -> None:
        """Call `method` with each authenticated call to `path`. It may raise PoolError."""
        self._queue.register_method(path, functools.partial(self._accept_call, method, True))

    def poll(self, timeout_seconds: float) -> None:
        self._arrival_time = 0.0
        self._queue.poll(timeout_seconds, QUANTUM_SECONDS)

    def start_request(self, request: Request, inputs: list[Array]) -> None:
        """Admit `request`, allocate its outputs, and submit it with `inputs`.

        Either this raises PoolError, or the request's `on_done` is called.
        """
        self.handler.admit_request(request)
        try:
            request.tensors = [*inputs, *map(allocate_array, request.prepared.job.outputs)]
        except PoolError as error:
            self.handler.fail_request(request, error)
        else:
            self.submit_request(request)

    def compute_io_deadline(self, message_bytes: int) -> float:
        """Return the time by which a transfer of `message_bytes` that starts now must end."""
        return (
            time.monotonic() + self._settings.stall_seconds + message_bytes / MIN_BYTES_PER_SECOND
        )

    def close_call(self, call: UnaryCall, request: Request | None) -> None:
        """Remove the finished `call`, and release its `request`."""
        self._unary_calls.discard(call)
        if request:
            self.handler.release_requests([request])

    def check_timeouts(self, now: float) -> None:
        """Cancel the unary calls whose client has stalled in sending or reading, at time `now`."""
        for call in self._unary_calls.copy():
            if now > call.io_deadline:
                call.call.cancel()

    def list_receiving_calls(self) -> list[UnaryCall]:
        """Return the unary calls whose request message has not arrived."""
        return [call for call in self._unary_calls.copy() if call.receive_start_time < math.inf]

    def _accept_call(self, method: StreamMethod, is_stream: bool, call: ServerCall) -> None:
        headers = dict(call.metadata)
        if request_id := headers.get(REQUEST_ID_HEADER, ""):
            # gRPC refuses to send a header value that is not printable ASCII.
            request_id = quote(request_id, _HEADER_CHARACTERS)[:MAX_REQUEST_ID_LENGTH]
            call.response_headers = ((REQUEST_ID_HEADER, request_id),)
        client_id = call.get_peer()
        # The clients of a Unix socket have no addresses. Unary calls share one ID, because an ID
        # for each call would exempt them from the limits on one client.
        if is_stream and client_id.startswith("unix"):
            client_id = f"unix:stream-{next(self._stream_counter)}"
        caller = Caller(client_id, request_id)
        try:
            self.authenticator.authenticate(headers)
            method(call, caller)
        except PoolError as error:
            self.handler.record_rejection(error, caller)
            call.finish(error)

    def _start_unary_call(self, method: UnaryMethod, call: ServerCall, caller: Caller) -> None:
        unary_call = UnaryCall(self, call, caller)
        unary_call.receive_start_time = time.monotonic()
        unary_call.io_deadline = self.compute_io_deadline(self._settings.max_message_bytes)
        self._unary_calls.add(unary_call)
        call.receive_message(functools.partial(self._on_message, method, unary_call))

    def _on_message(self, method: UnaryMethod, call: UnaryCall, message: bytes | None) -> None:
        call.receive_start_time = call.io_deadline = math.inf
        if message is None:  # Not counted: gRPC reports a cancelled upload in the same way.
            call.finish(InvalidArgumentError("the call ended without a message", "request"))
        else:
            call.arrival_time = self._arrival_time = self._arrival_time or time.monotonic()
            self.add_task(
                call.caller.client_id, functools.partial(_run_method, method, call, message)
            )


def _run_method(method: UnaryMethod, call: UnaryCall, message: bytes) -> None:
    try:
        method(call, message)
    except Exception as error:
        call.reject(convert_to_pool_error(error))
