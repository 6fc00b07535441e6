"""Length-prefixed stream frames over a Unix socket, for clients that use shared memory."""

import contextlib
import os
import re
import select
import socket
import time

from .multiplexer import MAX_FRAME_BYTES

SECRET_BYTES = 32
HANDSHAKE_TIMEOUT_SECONDS = 2.0
# A client rejects an offered socket whose name does not match.
SOCKET_NAME_PATTERN = re.compile(r"(\0|/.*/)poolserve-[0-9a-f]{16}\.sock")
BUSY_POLL_SECONDS = 250e-6
MAX_MESSAGE_BYTES = 2 * MAX_FRAME_BYTES
READ_BYTES = 64 << 10
_PREFIX_BYTES = 4


class BusyPoller:
    """Waits on `epoll`, busy-polling for up to BUSY_POLL_SECONDS before it blocks.

    Waking an idle core takes longer than a small call. A poller spins only if its previous wait was
    short, and at most one poller per process spins at a time.
    """

    _is_spinning = False

    def __init__(self) -> None:
        self.epoll = select.epoll()
        self._should_spin = False

    def poll(self, timeout_seconds: float | None) -> list[tuple[int, int]]:
        """Return the (descriptor, events) pairs that are ready within `timeout_seconds`."""
        poll, start_time, events = self.epoll.poll, time.monotonic(), []
        if self._should_spin and timeout_seconds != 0 and not BusyPoller._is_spinning:
            try:
                BusyPoller._is_spinning = True
                while (
                    not (events := poll(0, 64))
                    and time.monotonic() < start_time + BUSY_POLL_SECONDS
                ):
                    os.sched_yield()
            finally:
                BusyPoller._is_spinning = False
        events = events or poll(timeout_seconds, 64)
        self._should_spin = time.monotonic() < start_time + 2 * BUSY_POLL_SECONDS
        return events


class FramedSocket:
    """Sends and receives messages on `connection` without blocking. Errors raise OSError."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._unsent, self._received = memoryview(b""), bytearray()

    @property
    def is_sending(self) -> bool:
        """Whether part of a message is unsent. `flush` continues once the socket is writable."""
        return bool(self._unsent)

    def send_message(self, message: bytes) -> bool:
        """Start sending `message`, and return whether that is complete. Not while `is_sending`."""
        return self._send(len(message).to_bytes(_PREFIX_BYTES, "little") + message)

    def flush(self) -> bool:
        """Continue sending, and return whether the message is complete."""
        return self._send(self._unsent)

    def receive_messages(self) -> list[bytes]:
        """Read once, and return the messages that are now complete.

        Raises ConnectionError at end of file, and at a message over MAX_MESSAGE_BYTES.
        """
        try:
            data = self._connection.recv(READ_BYTES)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionError("the peer closed the socket")
        received, messages = self._received, []
        received += data
        while len(received) >= _PREFIX_BYTES:
            size = int.from_bytes(received[:_PREFIX_BYTES], "little")
            if size > MAX_MESSAGE_BYTES:
                raise ConnectionError(
                    f"a message has {size} bytes; the maximum is {MAX_MESSAGE_BYTES}"
                )
            if len(received) < _PREFIX_BYTES + size:
                break
            messages.append(bytes(received[_PREFIX_BYTES : _PREFIX_BYTES + size]))
            del received[: _PREFIX_BYTES + size]
        return messages

    def shutdown(self) -> None:
        """Disconnect, which wakes every poller of the socket. Any thread may call this."""
        with contextlib.suppress(OSError):  # It is already disconnected.
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()

    def _send(self, data: bytes | memoryview) -> bool:
        try:
            sent_bytes = self._connection.send(data)
        except BlockingIOError:
            sent_bytes = 0
        is_complete = sent_bytes == len(data)
        self._unsent = memoryview(b"") if is_complete else memoryview(data)[sent_bytes:]
        return is_complete
