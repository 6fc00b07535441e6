"""The interface between a connection and the I/O that carries its messages."""

import operator
import threading
from typing import Protocol


class Transport(Protocol):
    """A bidirectional message stream. One thread at a time may send, and one may receive."""

    @property
    def is_sending(self) -> bool:
        """Whether the last message is still being written. Only `receive` makes progress."""

    def send(self, message: bytes) -> None:
        """Start sending `message`, without blocking. Not allowed while `is_sending`."""

    def receive(self) -> list[bytes]:
        """Block until messages arrive, a send completes or `wake` is called. Return any messages.

        Raises PoolError once the stream has ended.
        """

    def wake(self) -> None:
        """Make the current or next `receive` return. Any thread may call this."""

    def abort(self) -> None:
        """End the stream. Any thread may call this, even after `close`."""

    def close(self) -> None:
        """End the stream and free its resources. No other thread may be sending or receiving."""


class InterruptSafeCondition(threading.Condition):
    """`with` calls the lock's native methods, with no Python frame around them.

    In the base class's wrappers a KeyboardInterrupt leaves the lock held, and the next thread that
    needs it then blocks forever.
    """

    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))
