"""A stream to one server process: a `StreamProtocol`, its `Transport`, and the thread that reads.

One thread at a time is the *reader*. A blocking call that is the only pending one makes its own
thread the reader, so it wakes no other. Otherwise the connection's background thread reads, and
runs the completion callbacks.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Protocol

from ..core.dtypes import Array
from ..core.errors import PoolError, UnavailableError
from .base import Transport
from .call import Call, Stats
from .fork import DRAIN_TIMEOUT_SECONDS, ChannelOwner
from .handshake import OpenStream
from .protocol import Completion, StreamProtocol
from .retry_policy import compute_backoff
from .shared_memory import SharedMemoryArena

IDLE_POLL_SECONDS = 0.2  # How often the background thread checks a stream that has no reader.
IDLE_TRIM_SECONDS = 2.0

StreamOpener = Callable[[ChannelOwner, Callable[[Transport], None]], OpenStream]


class ConnectionListener(Protocol):
    """Receives a connection's events. `ConnectionPool` implements and documents them."""

    address: str
    stats: Stats

    def on_ready(self, connection: "Connection") -> None: ...
    def on_draining(self, connection: "Connection") -> None: ...
    def on_completions(self, completions: list[Completion]) -> None: ...
    def on_closed(
        self, connection: "Connection", error: PoolError, pending_calls: list[Call]
    ) -> None: ...


class Connection:
    """Multiplexes calls on the stream from `open_stream`, and reports events to `listener`.

    An exception such as KeyboardInterrupt leaves the stream's state undefined, so it closes the
    connection. The other pending calls are then retried.
    """

    _protocol: StreamProtocol
    _transport: Transport

    def __init__(
        self, open_stream: StreamOpener, listener: ConnectionListener, handshake_timeout: float
    ) -> None:
        self.instance_id = ""  # Of the server process.
        self.arena: SharedMemoryArena | None = None
        self.cancelled_outputs: dict[int, list[Array]] = {}  # See `StreamProtocol`.
        self._open_stream, self._listener = open_stream, listener
        self._handshake_timeout, self._idle_seconds = handshake_timeout, 0.0
        self._lock = threading.Lock()
        self._wakeups = queue.SimpleQueue[None]()  # For the background thread.
        self._reader_id: int | None = None
        self._background_thread_id = 0
        self._unhandled_messages: list[bytes] = []  # Left by a caller for the background thread.
        self._has_transport = self._is_ready = self._is_draining = False
        self._was_last_call_blocking = False
        self._error: PoolError | None = None

    @property
    def pending_count(self) -> int:
        return len(self._protocol.pending_calls)

    @property
    def chunk_bytes(self) -> int:
        return self._protocol.chunk_bytes

    def start(self) -> None:
        """Connect on the background thread."""
        threading.Thread(
            target=self._run_background_reader, name="poolserve-connection", daemon=True
        ).start()

    def send_call(self, call: Call, *, may_block: bool = False) -> bool:
        """Send `call`, or return False if the connection is draining or closed.

        With `may_block`, this may also wait for the response. Raises LimitExceededError if the call
        exceeds the server's limits.
        """
        protocol, thread_id = self._protocol, threading.get_ident()
        pending = protocol.prepare_call(call)
        try:
            with self._lock:
                if self._is_draining or self._error:
                    return False
                protocol.add_call(pending)
                if call.is_cancelled:  # By another thread, before this connection had it.
                    protocol.cancel_call(call)
                    return True
                self._was_last_call_blocking, self._idle_seconds = may_block, 0.0
                # Other calls are left for the reader, which coalesces them.
                if is_only_call := len(protocol.pending_calls) == 1:
                    self._send_frames()
                # Only the background thread starts a drain.
                can_read = self._reader_id is None and not protocol.should_drain
                if not (may_block and is_only_call and can_read):
                    self._notify_reader(thread_id)
                    return True
                self._reader_id = thread_id
            self._read_response(call)
        except BaseException:
            self._close_after_interrupt()
            raise
        return True

    def cancel_call(self, call: Call) -> None:
        """Cancel `call` if it is pending. The connection no longer reads or writes its arrays."""
        try:
            with self._lock:
                if self._is_ready and not self._error and call in self._protocol.call_ids:
                    self._protocol.cancel_call(call)
                    self._wake_reader()
        except BaseException:
            self._close_after_interrupt()
            raise

    def drain(self) -> None:
        """Reject new calls, and close after the pending calls complete."""
        with self._lock:
            self._is_draining = True
            if self._is_ready:
                self._wake_reader()

    def close(self, reason: str = "the connection was closed") -> None:
        """Close the stream. The background thread reports the pending calls to `on_closed`."""
        with self._lock:
            self._fail_stream(UnavailableError(f"{self._listener.address}: {reason}"))

    def drain_for_fork(self) -> float:
        """Start draining, and return the drain timeout in seconds.

        The timeout doubles with each retry, so repeated forks cannot starve a long call.
        """
        with self._lock:
            if not self._is_ready or self.arena:  # A socket remains usable in the parent.
                return DRAIN_TIMEOUT_SECONDS
            attempt_count = max([call.attempt_count for call in self._protocol.call_ids], default=0)
        self._listener.on_draining(self)
        return compute_backoff(attempt_count, DRAIN_TIMEOUT_SECONDS, threading.TIMEOUT_MAX)

    def check_timeouts(self, interval_seconds: float) -> None:
        """Count one timer interval: close if the server is unresponsive, and free idle pages."""
        with self._lock:
            self._idle_seconds += interval_seconds
            if self._is_ready:
                is_alive = self._protocol.check_liveness(interval_seconds)
            else:
                is_alive = self._idle_seconds <= self._handshake_timeout
            if self.arena and self._idle_seconds > IDLE_TRIM_SECONDS and not self._error:
                self.arena.release_free_pages()
        if not is_alive:
            self.close("the server is not responding")

    def _fail_stream(self, error: PoolError) -> None:
        """End the stream with `error`, unless it has already ended. The lock must be held."""
        if self._has_transport:
            self._transport.abort()
        if self._is_ready:
            self._protocol.detach_shared_outputs()
        self._error = self._error or error
        self._wakeups.put(None)

    def _close_after_interrupt(self) -> None:
        with self._lock:
            if self._reader_id == threading.get_ident() != self._background_thread_id:
                self._reader_id = None
        self.close("a call was interrupted")

    def _notify_reader(self, thread_id: int) -> None:
        """Ensure that a reader will send any queued frames, and receive the responses."""
        if self._reader_id is None:
            self._wakeups.put(None)
        elif (
            self._reader_id != thread_id
            and self._protocol.has_output
            and not self._transport.is_sending
        ):
            self._transport.wake()

    def _wake_reader(self) -> None:
        if self._reader_id is None:
            self._wakeups.put(None)
        else:
            self._transport.wake()

    def _send_frames(self) -> None:
        protocol, transport = self._protocol, self._transport
        while protocol.has_output and not transport.is_sending:
            if frame := protocol.take_frame():
                transport.send(frame)

    def _read_response(self, call: Call) -> None:
        """Read on the caller's thread, for as long as `call` is the only pending call."""
        protocol = self._protocol
        completions: list[Completion] = []
        while True:
            messages = self._receive_messages()
            with self._lock:
                if len(protocol.pending_calls) == 1 and call in protocol.call_ids:
                    self._handle_messages(messages, completions)
                    if not (completions or self._error):
                        self._send_frames()
                        continue
                else:
                    self._unhandled_messages += messages
                self._reader_id = None
                if not completions or self._is_draining or protocol.should_drain:
                    self._wakeups.put(None)
                break
        if completions:
            self._listener.on_completions(completions)

    def _receive_messages(self) -> list[bytes]:
        try:
            return self._transport.receive()
        except PoolError as error:
            with self._lock:
                self._fail_stream(error)
            return []

    def _handle_messages(self, messages: list[bytes], completions: list[Completion]) -> None:
        try:
            for message in () if self._error else messages:
                self._protocol.receive_message(message, completions)
        except (PoolError, ValueError) as error:
            self._fail_stream(UnavailableError(f"{self._listener.address}: {error}"))

    def _set_transport(self, transport: Transport) -> None:
        with self._lock:
            self._transport, self._has_transport = transport, True
            if self._error:
                transport.abort()

    def _run_background_reader(self) -> None:
        self._reader_id = self._background_thread_id = threading.get_ident()
        try:
            self._connect()
            while self._read_in_background():
                self._wait_to_become_reader()
        except (OSError, ValueError) as error:  # Including an invalid handshake message.
            self.close(str(error))
        except PoolError as error:
            with self._lock:
                self._fail_stream(error)
        finally:
            self.close()
            if self._has_transport:
                self._transport.close()
            assert self._error
            with self._lock:
                pending_calls = list(self._protocol.call_ids) if self._is_ready else []
            self._listener.on_closed(self, self._error, pending_calls)

    def _connect(self) -> None:
        handshake, arena = self._open_stream(self, self._set_transport)
        self._protocol = StreamProtocol(handshake, arena, self._listener.stats, time.monotonic)
        self.instance_id, self.cancelled_outputs = (
            handshake.server.instance,
            self._protocol.cancelled_outputs,
        )
        self.arena, self._is_ready = arena, True
        self._listener.on_ready(self)

    def _wait_to_become_reader(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=IDLE_POLL_SECONDS)
            with self._lock:
                if self._reader_id is None:
                    self._reader_id = self._background_thread_id
                    return

    def _read_in_background(self) -> bool:
        """Read until the next call can read for itself. Return False once the stream has ended."""
        protocol = self._protocol
        messages, self._unhandled_messages = self._unhandled_messages, []
        should_poll = True  # Once, even if no call is pending.
        while True:
            completions: list[Completion] = []
            with self._lock:
                self._handle_messages(messages, completions)
            if protocol.should_drain and not self._is_draining:
                self._listener.on_draining(self)
            if completions:
                self._listener.on_completions(completions)
            with self._lock:
                is_idle = not protocol.pending_calls
                if self._error or (is_idle and self._is_draining):
                    return False
                self._send_frames()
                if is_idle and self._was_last_call_blocking:
                    if not should_poll:
                        self._reader_id = None
                        return True
                    self._transport.wake()
            messages, should_poll = self._receive_messages(), False
