"""Multiplexes requests or responses into stream frames, and reassembles their tensors.

A frame is one `PoolStreamRequest` or `PoolStreamResponse`. It has one part for each call in it.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from ..arrays import view_as_bytes
from ..core.dtypes import Array
from . import framing
from .pooling_pb2 import PoolStreamRequest, PoolStreamResponse

MAX_FRAME_BYTES = 1 << 20  # Larger frames exceed the CPU cache, and reduce pipelining.
MAX_PARTS_PER_FRAME = 256
PART_OVERHEAD_BYTES = 256

FrameT = TypeVar("FrameT", PoolStreamRequest, PoolStreamResponse)


class OutgoingMessage:
    """The request or response of call `id`, queued for sending.

    `fields` are set on its first part, `tensors` are its payload, and `owner` is opaque caller
    state.
    """

    __slots__ = ("fields", "id", "owner", "remaining_bytes", "tensors")

    def __init__(
        self, id: int, fields: dict[str, Any], tensors: Sequence[Array], owner: Any = None
    ) -> None:
        self.id, self.fields, self.tensors, self.owner = id, fields, list(tensors), owner
        self.remaining_bytes = 0
        for tensor in tensors:
            self.remaining_bytes += tensor.nbytes

    def take_bytes(self, size: int) -> list[Array]:
        """Remove the next `size` bytes of the payload, and return them as buffers."""
        self.remaining_bytes -= size
        buffers = []
        while size:
            if self.tensors[0].nbytes > size:
                tensor_bytes = view_as_bytes(self.tensors[0])
                self.tensors[:1] = tensor_bytes[:size], tensor_bytes[size:]
            buffers.append(self.tensors.pop(0))
            size -= buffers[-1].nbytes
        return buffers


class SendQueue(Generic[FrameT]):
    """Coalesces queued messages into frames of `frame_type`, without waiting to fill a frame.

    A message larger than `max_frame_bytes` fills one frame and moves to the back of the queue, so
    it cannot starve small messages. The queue is not thread-safe.
    """

    def __init__(self, frame_type: type[FrameT], max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self.max_frame_bytes = max_frame_bytes
        self._frame_type: type[FrameT] = frame_type
        self._messages: collections.deque[OutgoingMessage] = collections.deque()
        self._control_messages: collections.deque[FrameT] = collections.deque()

    @property
    def has_pending(self) -> bool:
        """Whether any message or control message is queued."""
        return bool(self._messages or self._control_messages)

    def put(self, message: OutgoingMessage) -> None:
        self._messages.append(message)

    def put_control_message(self, control_message: FrameT) -> None:
        """Merge the fields of `control_message` into the next frame."""
        self._control_messages.append(control_message)

    def discard_payloads(self) -> None:
        """Drop the unsent tensor bytes of every message, so that its next part completes it."""
        for message in self._messages:
            message.tensors, message.remaining_bytes = [], 0

    def take_frame(
        self,
        is_live: Callable[[OutgoingMessage], bool] | None = None,
        max_parts: int = MAX_PARTS_PER_FRAME,
    ) -> tuple[bytes, list[OutgoingMessage]]:
        """Return the next serialized frame (empty if none), and the messages that it completes.

        The frame has at most `max_parts` parts. Messages for which `is_live` returns False are
        discarded.
        """
        frame, payload, completed_messages = self._frame_type(), [], []
        while self._control_messages:
            frame.MergeFrom(self._control_messages.popleft())
        messages, add_part = self._messages, frame.parts.add
        free_bytes, payload_bytes = self.max_frame_bytes, 0
        for _ in range(min(len(messages), max_parts, MAX_PARTS_PER_FRAME)):
            message = messages[0]
            if payload_bytes and message.remaining_bytes + PART_OVERHEAD_BYTES > free_bytes:
                break
            messages.popleft()
            if is_live and not is_live(message):
                continue
            part_bytes = min(message.remaining_bytes, max(free_bytes, 1))
            add_part(id=message.id, payload_bytes=part_bytes, **message.fields)
            if part_bytes:
                payload += message.take_bytes(part_bytes)
            free_bytes -= part_bytes + PART_OVERHEAD_BYTES
            payload_bytes += part_bytes
            if message.remaining_bytes:
                message.fields = {}
                messages.append(message)
            else:
                completed_messages.append(message)
            if free_bytes <= 0:
                break
        serialized = framing.prepend_payload(payload, payload_bytes, frame.SerializeToString())
        return serialized, completed_messages


class ReassemblyBuffer:
    """Fills the dense arrays in `tensors`, in order, from the payloads of successive parts."""

    def __init__(self, tensors: Sequence[Array]) -> None:
        self._unfilled_views = [view_as_bytes(tensor).data for tensor in tensors if tensor.size]
        self.remaining_bytes = sum([len(view) for view in self._unfilled_views])

    def append_bytes(self, data: memoryview) -> None:
        """Copy `data` to the next unfilled bytes. Its length must not exceed `remaining_bytes`."""
        self.remaining_bytes -= len(data)
        while data:
            view = self._unfilled_views.pop(0)
            size = min(len(view), len(data))
            view[:size], data = data[:size], data[size:]
            if size < len(view):
                self._unfilled_views.insert(0, view[size:])
