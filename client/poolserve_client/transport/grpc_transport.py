"""A stream over gRPC, driven by the calling thread. grpcio's public API would add two threads.

This is the client's only use of grpcio's private API. pyproject.toml bounds grpcio to the versions
that are tested.
"""

import contextlib
import gc
import threading
import time
from typing import Any

import grpc
from grpc._cython import cygrpc

from ..core.errors import PoolError, UnavailableError
from ..wire import codec
from .base import InterruptSafeCondition
from .channel import Endpoint
from .fork import ChannelOwner

STREAM_METHOD = b"/poolserve.v1.PoolService/PoolStream"
CLOSE_TIMEOUT_SECONDS = 1.0
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


class GrpcTransport:
    """A PoolStream call on a new channel to `endpoint`. A fork asks `owner` to close it.

    The tag of each operation is the method that handles its event.
    """

    def __init__(self, endpoint: Endpoint, owner: ChannelOwner) -> None:
        self.is_sending = False
        self._is_receiving = self._is_wake_pending = False
        self._address = endpoint.address
        self._error: PoolError | None = None
        with contextlib.ExitStack() as resources:
            channel: Any = resources.enter_context(endpoint.open_channel(owner))
            self._channel = channel._channel
            _make_interrupt_safe(self._channel)
            operations = (
                ((cygrpc.SendInitialMetadataOperation(endpoint.metadata, 0),), _ignore_event),
                ((cygrpc.ReceiveInitialMetadataOperation(0),), _ignore_event),
                ((cygrpc.ReceiveStatusOnClientOperation(0),), self._on_status),
            )
            flags = cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS
            self._call = self._channel.integrated_call(
                flags, STREAM_METHOD, None, None, endpoint.metadata, None, operations
            )
            self._resources = resources.pop_all()

    def send(self, message: bytes) -> None:
        self.is_sending = True
        self._call.operate((cygrpc.SendMessageOperation(message, 0),), self._on_sent)

    def receive(self) -> list[bytes]:
        if self._error:
            raise self._error
        if not self._is_receiving:
            self._is_receiving = True
            self._call.operate((cygrpc.ReceiveMessageOperation(0),), self._on_message)
        event = self._channel.next_call_event()
        message = event.tag and event.tag(event)  # There is no tag after a poll timeout.
        return [] if message is None else [message]

    def wake(self) -> None:
        if not self._is_wake_pending:
            self._is_wake_pending = True
            self._call.operate((), self._on_wake)  # An empty batch completes at once.

    def abort(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, "the client closed the stream")

    def close(self) -> None:
        """The channel can close only after every operation's event has been taken."""
        self.abort()
        deadline, marker = time.monotonic() + CLOSE_TIMEOUT_SECONDS, object()
        while self._call.operate((), marker):  # False once no operation is outstanding.
            while self._channel.next_call_event().tag is not marker:
                pass
            if time.monotonic() > deadline:  # An interrupt has lost an event.
                return
            time.sleep(0)
        self._resources.close()

    def _on_sent(self, event: Any) -> None:
        self.is_sending = False

    def _on_wake(self, event: Any) -> None:
        self._is_wake_pending = False

    def _on_message(self, event: Any) -> bytes | None:
        message: bytes | None = event.batch_operations[0].message()
        self._is_receiving = message is None  # Then the status follows.
        return message

    def _on_status(self, event: Any) -> None:
        status = event.batch_operations[0]
        code, metadata = _CODE_NAMES.get(status.code(), "UNKNOWN"), dict(status.trailing_metadata())
        if code == "OK":
            self._error = UnavailableError(f"{self._address}: the server closed the stream")
        else:
            self._error = codec.decode_status(code, status.details(), metadata, self._address)


def _ignore_event(event: Any) -> None:
    pass


def _make_interrupt_safe(channel: Any) -> None:
    """Every operation takes the condition in the channel's state, which has no accessor."""
    for value in gc.get_referents(*gc.get_referents(channel)):
        if type(value) is threading.Condition:
            value.__class__ = InterruptSafeCondition
