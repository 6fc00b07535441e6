"""Turns the frames of one stream into admitted requests."""

import math
from collections.abc import Callable, Iterable

from poolserve_client.arrays import allocate_array
from poolserve_client.core.dtypes import Array
from poolserve_client.core.errors import (
    DeadlineExceededError,
    PoolError,
    make_invalid_argument_error,
)
from poolserve_client.job import Job
from poolserve_client.wire import pooling_pb2 as pb
from poolserve_client.wire.multiplexer import ReassemblyBuffer

from ..handler import REQUEST_OVERHEAD_BYTES, RequestHandler
from ..request import Caller, Request
from .messages import RequestDecoder, create_tensor_view

MAX_GROUP_ELAPSED_SECONDS = 3600.0


class StreamRequest(Request):
    __slots__ = ("call_id", "response_header", "uses_shared_memory")
    call_id: int
    response_header: bytes
    uses_shared_memory: bool


class StreamRequestReader:
    """Holds each admitted request of a stream until it is removed. It is not thread-safe.

    Every admitted request reaches `on_done`, even if its inputs never arrive.
    """

    def __init__(
        self,
        handler: RequestHandler,
        decoder: RequestDecoder,
        caller: Caller,
        shared_memory: memoryview | None,
        on_done: Callable[[list[StreamRequest]], None],
    ) -> None:
        self.requests: dict[int, StreamRequest] = {}  # By call ID.
        self.reserved_bytes = 0
        self._handler, self._decoder, self._caller = handler, decoder, caller
        self._shared_memory, self._on_done = shared_memory, on_done
        self._buffers: dict[int, ReassemblyBuffer] = {}  # Of requests with incomplete inputs.

    @property
    def partial_request_count(self) -> int:
        return len(self._buffers)

    def read_frame(
        self, frame: pb.CallPart, data: memoryview, now: float
    ) -> StreamRequest | PoolError | None:
        """Return the request that `frame` completes, or the error that rejects its call, if any.

        `data` is the frame's payload. Raises InvalidArgumentError if its call ID is in use.
        """
        call_id, header_bytes = frame.id, frame.request
        if not header_bytes:
            # A continuation frame with an unknown ID belongs to a rejected call, and is dropped.
            return self._append_payload(call_id, data) if call_id in self._buffers else None
        if call_id in self.requests:
            raise make_invalid_argument_error("id", call_id, "is in use by a pending call")
        try:
            request = self._create_request(frame, header_bytes, now)
            self._handler.admit_request(request)
        except PoolError as error:
            self._handler.record_rejection(error, self._caller, frame.chunk_group_id)
            return error.with_traceback(None)
        request.call_id, self.requests[call_id] = call_id, request
        self.reserved_bytes += request.reserved_bytes
        if request.uses_shared_memory:
            return request
        job = request.prepared.job
        try:
            outputs = list(map(allocate_array, job.outputs))
            if len(data) == request.prepared.input_bytes:
                request.tensors = _create_input_views(job, data) + outputs
                return request
            inputs = list(map(allocate_array, job.inputs))
        except PoolError as error:
            self._handler.fail_request(request, error)
            return None
        request.tensors, self._buffers[call_id] = inputs + outputs, ReassemblyBuffer(inputs)
        return self._append_payload(call_id, data)

    def cancel_call(self, call_id: int) -> None:
        """Cancel the request with `call_id`, if there is one."""
        if request := self.requests.get(call_id):
            request.is_cancelled = True
            if self._buffers.pop(call_id, None):
                self._handler.fail_request(request, DeadlineExceededError("the call was cancelled"))

    def cancel_partial_requests(self) -> None:
        for call_id in list(self._buffers):
            self.cancel_call(call_id)

    def remove_requests(self, requests: Iterable[StreamRequest]) -> None:
        """Free the call IDs of the completed `requests`."""
        for request in requests:
            del self.requests[request.call_id]
            self.reserved_bytes -= request.reserved_bytes

    def close(self) -> None:
        """Drop the reference to the shared memory, so that it can be unmapped."""
        self._shared_memory = None

    def _create_request(self, frame: pb.CallPart, header_bytes: bytes, now: float) -> StreamRequest:
        prepared, response_header = self._decoder.decode_header(header_bytes)
        timeout, offsets = frame.timeout_seconds, frame.shared_offsets
        deadline = now + timeout if timeout > 0 else math.inf
        request = StreamRequest(prepared, self._caller, now, deadline, self._on_done)
        request.response_header, request.uses_shared_memory = response_header, bool(offsets)
        if offsets:
            request.tensors = self._create_shared_views(prepared.job, offsets[:])
        if chunk_group_id := frame.chunk_group_id:
            request.chunk_group_id = chunk_group_id
            request.group_elapsed_seconds = _decode_elapsed_seconds(frame)
        return request

    def _create_shared_views(self, job: Job, offsets: list[int]) -> list[Array]:
        memory, specs = self._shared_memory, job.inputs + job.outputs
        if memory is None or len(offsets) != len(specs):
            reason = f"requires shared memory, and one offset for each of the {len(specs)} tensors"
            raise make_invalid_argument_error("shared_offsets", offsets, reason)
        views = []
        for spec, offset in zip(specs, offsets, strict=True):
            if offset + spec.nbytes > len(memory):
                reason = f"{spec.name} is out of bounds of the {len(memory)}-byte shared memory"
                raise make_invalid_argument_error("shared_offsets", offsets, reason)
            views.append(create_tensor_view(spec, memory, offset))
        return views

    def _append_payload(self, call_id: int, data: memoryview) -> StreamRequest | None:
        buffer = self._buffers[call_id]
        if len(data) > buffer.remaining_bytes:
            del self._buffers[call_id]
            reason = f"exceeds the {buffer.remaining_bytes} remaining input bytes of call {call_id}"
            error = make_invalid_argument_error("payload_bytes", len(data), reason)
            self._handler.fail_request(self.requests[call_id], error)
            return None
        buffer.append_bytes(data)
        if buffer.remaining_bytes:
            return None
        del self._buffers[call_id]
        return self.requests[call_id]


def _create_input_views(job: Job, data: memoryview) -> list[Array]:
    """A view pins its whole message, so `data` is copied if the rest exceeds its reservation."""
    is_whole_message = memoryview(data.obj).nbytes - len(data) <= REQUEST_OVERHEAD_BYTES
    buffer = data if is_whole_message else bytes(data)
    return list(map(create_tensor_view, job.inputs, (buffer, buffer), (0, job.inputs[0].nbytes)))


def _decode_elapsed_seconds(frame: pb.CallPart) -> float | None:
    """Clamp group_elapsed_seconds: one NaN or infinity would permanently corrupt a histogram."""
    if not frame.HasField("group_elapsed_seconds"):
        return None
    seconds = frame.group_elapsed_seconds
    return min(seconds, MAX_GROUP_ELAPSED_SECONDS) if seconds > 0 else 0.0
