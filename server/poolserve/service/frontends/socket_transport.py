"""A session's transport over a Unix socket that an epoll-based event loop watches."""

import contextlib
import select
import socket
import threading

from poolserve_client.core.errors import PoolError
from poolserve_client.wire.unix_socket import FramedSocket

from .session import Session


class SocketTransport:
    """`connection` is registered with `epoll`, whose events the loop passes to `handle_events`."""

    def __init__(
        self, connection: socket.socket, epoll: "select.epoll", shared_memory: memoryview
    ) -> None:
        self.shared_memory: memoryview | None = shared_memory
        self._socket, self._epoll = FramedSocket(connection), epoll
        self._descriptor = connection.fileno()
        self._is_read_requested = self._is_disconnected = False
        self._event_mask = 0
        self._lock = threading.Lock()

    def handle_events(self, session: Session, events: int) -> None:
        """Read or write as `events` allow. The end of the input is a disconnect."""
        messages, is_sent = [], False
        with self._lock:
            if self._is_disconnected:
                return
            try:
                if events & (select.EPOLLRDHUP | select.EPOLLHUP | select.EPOLLERR):
                    raise ConnectionResetError
                is_sent = (
                    bool(events & select.EPOLLOUT)
                    and self._socket.is_sending
                    and self._socket.flush()
                )
                if events & select.EPOLLIN and self._is_read_requested:
                    messages = self._socket.receive_messages()
                    self._is_read_requested = not messages
                if not messages:  # Otherwise the session usually requests more within this round.
                    self._update_event_mask()
            except OSError:
                self._stop_watching()
            is_disconnected = self._is_disconnected
        if is_disconnected:
            session.on_disconnect()
            return
        if is_sent:
            session.on_sent()
        if messages:
            session.on_messages(messages)

    def request_messages(self, session: Session) -> None:
        with self._lock:
            self._is_read_requested = True
            self._update_event_mask()

    def send_message(self, session: Session, message: bytes) -> bool:
        with self._lock, contextlib.suppress(OSError):  # The loop detects the disconnect too.
            if self._socket.send_message(message):
                return True
            self._update_event_mask()
        return False

    def close(self, error: PoolError | None) -> None:
        with self._lock:
            self._stop_watching()
            self._socket.close()
            self.shared_memory = None

    def abort(self, error: PoolError | None) -> None:
        self._socket.shutdown()

    def _update_event_mask(self) -> None:
        mask = select.EPOLLRDHUP | select.EPOLLIN * self._is_read_requested
        mask |= select.EPOLLOUT * self._socket.is_sending
        if mask != self._event_mask and not self._is_disconnected:
            self._event_mask = mask
            self._epoll.modify(self._descriptor, mask)

    def _stop_watching(self) -> None:
        if not self._is_disconnected:
            self._is_disconnected = True
            self._epoll.unregister(self._descriptor)
