"""Serves methods of a `grpc.Server` from a completion queue of our own, with no thread per call.

This is the server's only use of grpcio's private API. The public server keeps the listener, TLS,
health and reflection. pyproject.toml bounds grpcio to the versions that are tested.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from grpc._cython import cygrpc

from poolserve_client.core.errors import PoolError
from poolserve_client.wire import codec

Metadata = Sequence[tuple[str, str]]
ACCEPT_SLOTS_PER_METHOD = 64  # The calls that can arrive in one round.
_OK = cygrpc.StatusCode.ok

# A tag is a function that decodes the event, and the callback that it passes the result to.


def _deliver_message(event: Any, callback: Callable[[bytes | None], None]) -> None:
    callback(event.batch_operations[0].message())


def _deliver_completion(event: Any, callback: Callable[[], None] | None) -> None:
    if callback:
        callback()


def _deliver_cancellation(event: Any, callback: Callable[[], None]) -> None:
    if event.batch_operations[0].cancelled():
        callback()


class ServerCall:
    """An incoming call. Its methods are thread-safe, and its callbacks run within `poll`.

    At most one receive and one send may be outstanding.
    """

    __slots__ = (
        "_call",
        "_is_close_requested",
        "_is_finished",
        "deadline",
        "metadata",
        "response_headers",
    )
    _lock = threading.Lock()

    def __init__(self, event: Any) -> None:
        self._call = event.call
        self._is_close_requested = self._is_finished = False
        self.metadata: Metadata = event.invocation_metadata
        self.deadline: float = event.call_details.deadline - time.time() + time.monotonic()
        self.response_headers: Metadata | None = ()  # None once they have been sent.

    def get_peer(self) -> str:
        """Return the address of the client's connection."""
        return str(self._call.peer().decode(errors="replace"))

    def receive_message(self, callback: Callable[[bytes | None], None]) -> None:
        """Pass the next message to `callback`, or None if the client has closed or cancelled."""
        operations = (cygrpc.ReceiveMessageOperation(0),)
        self._call.start_server_batch(operations, (_deliver_message, callback))

    def send_message(self, message: bytes, callback: Callable[[], None]) -> None:
        """Call `callback` once `message` has been written, or the call has ended."""
        operations = [*self._take_header_operation(), cygrpc.SendMessageOperation(message, 0)]
        self._call.start_server_batch(operations, (_deliver_completion, callback))

    def finish(
        self, result: bytes | PoolError | None, callback: Callable[[], None] | None = None
    ) -> bool:
        """End the call with a last message, an error or neither, and then call `callback`.

        Return False, and do nothing, if the call has already been finished.
        """
        with self._lock:
            if self._is_finished:
                return False
            is_close_requested = self._is_close_requested
            self._is_finished = self._is_close_requested = True
        operations = self._take_header_operation()
        status: tuple[Any, ...] = None, _OK, b""
        if isinstance(result, PoolError):
            code = grpc.StatusCode[result.status_code].value[0]
            status = codec.encode_error_metadata(result), code, str(result).encode(errors="replace")
        elif result is not None:
            operations.append(cygrpc.SendMessageOperation(result, 0))
        operations.append(cygrpc.SendStatusFromServerOperation(*status, 0))
        if not is_close_requested:
            operations.append(cygrpc.ReceiveCloseOnServerOperation(0))
        self._call.start_server_batch(operations, (_deliver_completion, callback))
        return True

    def watch_cancellation(self, callback: Callable[[], None]) -> None:
        """Call `callback` if the call is cancelled or expires. It has no effect after `finish`."""
        with self._lock:
            if self._is_close_requested:
                return
            self._is_close_requested = True
        operations = (cygrpc.ReceiveCloseOnServerOperation(0),)
        self._call.start_server_batch(operations, (_deliver_cancellation, callback))

    def cancel(self, error: PoolError | None = None) -> None:
        """End the call at once: with CANCELLED, or with UNAVAILABLE and the message of `error`."""
        self._call.cancel(*((cygrpc.StatusCode.unavailable, str(error)) if error else ()))

    def _take_header_operation(self) -> list[Any]:
        headers, self.response_headers = self.response_headers, None
        return [] if headers is None else [cygrpc.SendInitialMetadataOperation(headers, 0)]


class CompletionQueue:
    """The queue of `server`'s registered methods. Create it before `server` starts."""

    def __init__(self, server: grpc.Server) -> None:
        self._server: Any = server._state.server  # type: ignore[attr-defined]
        self._queue = cygrpc.CompletionQueue()
        self._server.register_completion_queue(self._queue)
        self._callbacks: dict[str, Callable[[ServerCall], None]] = {}
        self._free_slots: list[str] = []  # A method's path for each call that it can accept.

    def register_method(self, path: str, on_call: Callable[[ServerCall], None]) -> None:
        """Pass each call of the method at `path` to `on_call`."""
        self._server.register_method(path)
        self._callbacks[path] = on_call
        self._free_slots += [path] * ACCEPT_SLOTS_PER_METHOD

    def poll(self, timeout_seconds: float, max_seconds: float) -> None:
        """Wait up to `timeout_seconds` for an event, then handle events for up to `max_seconds`."""
        queue = self._queue
        if self._free_slots:
            paths, self._free_slots = self._free_slots, []
            with contextlib.suppress(ValueError):  # The server is shutting down.
                for path in paths:
                    self._server.request_registered_call(
                        queue, queue, path, (self._accept_call, path)
                    )
        event = queue.poll(time.time() + timeout_seconds)
        stop_time = time.monotonic() + max_seconds
        while event.tag:
            deliver, callback = event.tag
            deliver(event, callback)
            if time.monotonic() > stop_time:
                return
            event = queue.poll(0)

    def _accept_call(self, event: Any, path: str) -> None:
        if event.success:
            self._free_slots.append(path)
            self._callbacks[path](ServerCall(event))
