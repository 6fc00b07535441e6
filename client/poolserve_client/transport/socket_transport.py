"""A stream over the Unix socket of a server on this host."""

import contextlib
import select
import socket

from ..core.errors import UnavailableError
from ..wire.unix_socket import BusyPoller, FramedSocket


class SocketTransport:
    """A `Transport` over `connection`. Its errors name the server's `address`."""

    def __init__(self, connection: socket.socket, address: str) -> None:
        self._socket, self._poller, self._address = FramedSocket(connection), BusyPoller(), address
        self._descriptor = connection.fileno()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._is_wake_pending = self.is_sending = False
        for watched_socket in (connection, self._wake_reader):
            self._poller.epoll.register(watched_socket, select.EPOLLIN)

    def send(self, message: bytes) -> None:
        try:
            if not self._socket.send_message(message):
                self.is_sending = True
                self._poller.epoll.modify(self._descriptor, select.EPOLLIN | select.EPOLLOUT)
        except OSError:  # `receive` reports the disconnect.
            self.abort()

    def receive(self) -> list[bytes]:
        messages = []
        try:
            for descriptor, events in self._poller.poll(None):
                if descriptor != self._descriptor:
                    self._wake_reader.recv(64)
                    self._is_wake_pending = False
                    continue
                if events & select.EPOLLOUT and self.is_sending and self._socket.flush():
                    self._poller.epoll.modify(descriptor, select.EPOLLIN)
                    self.is_sending = False
                if events != select.EPOLLOUT:
                    messages = self._socket.receive_messages()
        except OSError as error:
            raise UnavailableError(f"{self._address}: {error}") from error
        return messages

    def wake(self) -> None:
        if not self._is_wake_pending:
            self._is_wake_pending = True
            with contextlib.suppress(OSError):  # The transport is closed.
                self._wake_writer.send(b"\0")

    def abort(self) -> None:
        self._socket.shutdown()

    def close(self) -> None:
        for resource in (self._socket, self._wake_writer, self._wake_reader, self._poller.epoll):
            resource.close()
