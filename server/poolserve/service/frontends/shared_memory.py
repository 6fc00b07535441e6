"""The shared-memory transport for clients on the same host.

The server creates each segment, seals its size so that it cannot be truncated while a kernel runs,
and passes its file descriptor over a Unix socket to the client that presents a single-use token
from an authenticated stream. A client never supplies a server-side path. A segment is freed when
both processes have unmapped it.
"""

import contextlib
import functools
import math
import mmap
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from poolserve_client.core.errors import PoolError, make_invalid_argument_error
from poolserve_client.limits import make_overloaded_error
from poolserve_client.wire import unix_socket
from poolserve_client.wire.pooling_pb2 import SharedMemoryOffer

from .. import metrics
from ..addresses import is_listening
from ..handler import RequestHandler
from ..memfd import open_sealed_memfd
from ..request import Caller
from ..settings import Settings
from .event_loop import EventLoop
from .session_manager import SessionManager
from .socket_transport import SocketTransport

MAX_CONCURRENT_HANDSHAKES = 64
ACCEPT_RETRY_DELAY_SECONDS = 0.05


class SharedMemoryQuota:
    """Owns the count of shared-memory bytes that a worker has allocated to clients."""

    def __init__(self, settings: Settings, recorder: metrics.Recorder) -> None:
        self._limits, self._recorder = settings.limits, recorder
        self._segment_bytes = min(settings.shared_bytes_per_client, settings.max_shared_bytes)
        self._reserved_bytes = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def reserve_segment(self) -> Iterator[int]:
        """Reserve one client's segment for the duration of the block, and yield its size in bytes.

        Raises OverloadedError if the total would exceed max_shared_bytes.
        """
        self._add_reserved_bytes(self._segment_bytes)
        try:
            yield self._segment_bytes
        finally:
            self._add_reserved_bytes(-self._segment_bytes)

    def _add_reserved_bytes(self, delta: int) -> None:
        with self._lock:
            if self._reserved_bytes + delta > self._limits.max_shared_bytes:
                raise make_overloaded_error("max_shared_bytes", self._limits)
            self._reserved_bytes += delta
            self._recorder.set(metrics.SHARED_BYTES, self._reserved_bytes)


class _PendingOffer(NamedTuple):
    server_nonce: bytes
    caller: Caller
    is_revoked: Callable[[], bool]  # For the bearer token of the stream that received the offer.


class SharedMemoryServer(EventLoop):
    """Listens on a Unix socket, and runs a session for each client that redeems an offer.

    The constructor raises InvalidArgumentError if it cannot listen in --socket-dir.
    """

    def __init__(
        self,
        settings: Settings,
        handler: RequestHandler,
        session_manager: SessionManager,
        recorder: metrics.Recorder,
    ) -> None:
        super().__init__("socket", handler)
        self._session_manager = session_manager
        self._quota = SharedMemoryQuota(settings, recorder)
        self._offers: dict[bytes, _PendingOffer] = {}
        self._handshake_deadlines: dict[socket.socket, float] = {}  # Oldest first.
        self._accept_retry_time = math.inf
        self._poller = unix_socket.BusyPoller()
        # The entry of a closed session remains until its descriptor is reused.
        self._callbacks_by_descriptor: dict[int, Callable[[int], None]] = {}
        self._directory = settings.socket_dir
        name = f"poolserve-{secrets.token_hex(8)}.sock"
        self._address = str(self._directory.absolute() / name) if self._directory else f"\0{name}"
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._remove_stale_sockets()
            self._listener.bind(self._address)
            self._listener.listen(MAX_CONCURRENT_HANDSHAKES)
            if self._directory:
                Path(self._address).chmod(0o666)  # The single-use token controls access.
        except OSError as error:
            raise make_invalid_argument_error(
                "--socket-dir", str(self._directory), error.strerror or str(error)
            ) from error
        self._listener.setblocking(False)
        self._watch_socket(self._listener, self._accept_connection)

    @contextlib.contextmanager
    def create_offer(
        self, caller: Caller, is_revoked: Callable[[], bool]
    ) -> Iterator[SharedMemoryOffer]:
        """Yield an offer that can be redeemed once, until the block exits.

        The resulting session belongs to `caller`, and is aborted once `is_revoked` returns True.
        """
        token, server_nonce = (secrets.token_bytes(unix_socket.SECRET_BYTES) for _ in range(2))
        self._offers[token] = _PendingOffer(server_nonce, caller, is_revoked)
        try:
            yield SharedMemoryOffer(socket=self._address, token=token, proof=server_nonce)
        finally:
            self._offers.pop(token, None)

    def poll(self, timeout_seconds: float) -> None:
        for descriptor, events in self._poller.poll(timeout_seconds):
            self._callbacks_by_descriptor[descriptor](events)
        now = time.monotonic()
        for connection, deadline in list(self._handshake_deadlines.items()):
            if now > deadline or len(self._handshake_deadlines) > MAX_CONCURRENT_HANDSHAKES:
                self._end_handshake(connection)
                connection.close()
        if now > self._accept_retry_time:
            self._accept_retry_time = math.inf
            self._poller.epoll.modify(self._listener, select.EPOLLIN)

    def stop(self) -> None:
        """Stop the event loop, and remove the socket."""
        super().stop()
        self._listener.close()
        if self._directory:
            Path(self._address).unlink(missing_ok=True)

    def _remove_stale_sockets(self) -> None:
        for path in self._directory.glob("poolserve-*.sock") if self._directory else ():
            with contextlib.suppress(OSError):
                # Another worker's new socket may be bound and not yet listening.
                if time.time() - path.stat().st_mtime > 1 and not is_listening(path):
                    path.unlink()

    def _watch_socket(self, connection: socket.socket, callback: Callable[[int], None]) -> None:
        self._callbacks_by_descriptor[connection.fileno()] = callback
        self._poller.epoll.register(connection, select.EPOLLIN)

    def _accept_connection(self, events: int) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # The process is out of file descriptors.
            self._accept_retry_time = time.monotonic() + ACCEPT_RETRY_DELAY_SECONDS
            self._poller.epoll.modify(self._listener, 0)
            return
        connection.setblocking(False)
        deadline = time.monotonic() + unix_socket.HANDSHAKE_TIMEOUT_SECONDS
        self._handshake_deadlines[connection] = deadline
        self._watch_socket(connection, functools.partial(self._redeem_offer, connection))

    def _end_handshake(self, connection: socket.socket) -> None:
        del self._handshake_deadlines[connection]
        del self._callbacks_by_descriptor[connection.fileno()]
        self._poller.epoll.unregister(connection)

    def _redeem_offer(self, connection: socket.socket, events: int) -> None:
        """Any failure closes the socket, and the client falls back to its gRPC stream."""
        self._end_handshake(connection)
        with contextlib.suppress(OSError, PoolError), contextlib.ExitStack() as resources:
            resources.enter_context(connection)
            if offer := self._offers.pop(connection.recv(unix_socket.SECRET_BYTES), None):
                segment_bytes = resources.enter_context(self._quota.reserve_segment())
                self._start_session(connection, offer, segment_bytes, resources)

    def _start_session(
        self,
        connection: socket.socket,
        offer: _PendingOffer,
        segment_bytes: int,
        resources: contextlib.ExitStack,
    ) -> None:
        with open_sealed_memfd(segment_bytes) as descriptor:
            shared_memory = memoryview(mmap.mmap(descriptor, segment_bytes))
            transport = SocketTransport(connection, self._poller.epoll, shared_memory)
            session = self._session_manager.open_session(
                self, transport, offer.caller, offer.is_revoked
            )
            session.resources.push(resources.pop_all())
            self._watch_socket(connection, functools.partial(transport.handle_events, session))
            session.start(None)
            with contextlib.suppress(OSError):  # On failure the session reads EOF and ends.
                socket.send_fds(connection, [offer.server_nonce], [descriptor])
