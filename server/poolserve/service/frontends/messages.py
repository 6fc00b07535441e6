"""Converts the messages of `poolserve.v1.PoolService` to jobs and arrays, and results back."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from poolserve_client.core.dtypes import DTYPES, Array
from poolserve_client.core.errors import PoolError, make_invalid_argument_error
from poolserve_client.job import Job, TensorSpec
from poolserve_client.wire import codec, framing
from poolserve_client.wire import pooling_pb2 as pb

from ..handler import RequestHandler
from ..request import JOB_CACHE_SIZE, PreparedJob, Request

RequestT = TypeVar("RequestT", bound=Request)
_DTYPE_ENUM_NUMBERS = codec.get_enum_numbers(pb.PoolResponse, "dtype")
_DEVICE_ENUM_NUMBERS = codec.get_enum_numbers(pb.PoolResponse, "device")


class DecodedHeader(NamedTuple):
    prepared: PreparedJob
    response_header: bytes  # The serialized `shape` and `dtype` of the `PoolResponse`.


class RequestDecoder:
    """Decodes `PoolRequest` messages. A header that has been seen before is not parsed again."""

    def __init__(self, handler: RequestHandler) -> None:
        self._handler = handler
        self._parse_header_cached = functools.lru_cache(JOB_CACHE_SIZE)(self._parse_header)

    def decode_header(self, header_bytes: bytes) -> DecodedHeader:
        """Decode `header_bytes`, a serialized `PoolRequest` without tensor data.

        Raises InvalidArgumentError if it is invalid, and LimitExceededError if it exceeds a limit.
        """
        if len(header_bytes) > codec.MAX_HEADER_BYTES:
            reason = f"must be at most {codec.MAX_HEADER_BYTES} bytes, excluding tensor data"
            raise make_invalid_argument_error("request", f"{len(header_bytes)} bytes", reason)
        return self._parse_header_cached(header_bytes)

    def decode_request(self, message: bytes) -> tuple[DecodedHeader, list[Array]]:
        """Return the header of the serialized `message`, and its inputs. Raises as above."""
        data, header_bytes = framing.split_payload(message)
        # Fast path: the bytes after `data` are usually a cached header, and need no parsing.
        if len(header_bytes) <= codec.MAX_HEADER_BYTES:
            try:
                header = self._parse_header_cached(bytes(header_bytes))
            except PoolError:  # The slow path reports the precise error.
                pass
            else:
                spec, *other_specs = header.prepared.job.inputs
                if spec.nbytes == len(data) and not other_specs:
                    return header, [create_tensor_view(spec, data)]
        tensor_data, request = framing.parse_with_tensors(pb.PoolRequest, message)
        request.DiscardUnknownFields()
        header = self.decode_header(request.SerializeToString())
        return header, _create_input_views(header.prepared.job, *tensor_data)

    def _parse_header(self, header_bytes: bytes) -> DecodedHeader:
        data, request = framing.parse_after_field_1(pb.PoolRequest, header_bytes)
        if data is not None or request.second_data:
            reason = "must not set data or second_data: tensor data belongs in the stream payload"
            raise make_invalid_argument_error("request", "...", reason)
        job = codec.decode_job(request)
        prepared = self._handler.prepare_job(job)
        output = job.outputs[0]
        response = pb.PoolResponse(shape=output.shape, dtype=_DTYPE_ENUM_NUMBERS[output.dtype])
        return DecodedHeader(prepared, response.SerializeToString())


def encode_stats(requests: Sequence[RequestT]) -> Iterator[tuple[RequestT, bytes]]:
    """Yield each of `requests` with its serialized device, batch size and times.

    `requests` are either one computed batch, or have all failed, in which case the bytes are empty.
    """
    arrival_time, serialized_stats = None, b""
    for request in requests:
        if not request.error and request.arrival_time != arrival_time:
            arrival_time, stats = request.arrival_time, request.stats
            serialized_stats = pb.PoolResponse(
                device=_DEVICE_ENUM_NUMBERS[stats.device],
                batch_size=stats.call_count,
                queue_seconds=stats.start_time - arrival_time,
                compute_seconds=stats.compute_seconds,
            ).SerializeToString()
        yield request, serialized_stats


def create_tensor_view(spec: TensorSpec, buffer: bytes | memoryview, offset: int = 0) -> Array:
    """Return an array with the shape and dtype of `spec` over `buffer`, from byte `offset`."""
    return np.ndarray(spec.shape, DTYPES[spec.dtype], buffer, offset)


def _create_input_views(job: Job, *buffers: bytes | memoryview) -> list[Array]:
    """Return the inputs of `job` as views of `buffers`, a unary call's `data` and `second_data`."""
    expected_sizes = [spec.nbytes for spec in job.inputs] + [0]
    for field, buffer, size in zip(("data", "second_data"), buffers, expected_sizes, strict=False):
        if len(buffer) != size:
            first_input = job.inputs[0]
            reason = (
                f"must be {size} for {job.operation} of {first_input.dtype} {first_input.shape}"
            )
            raise make_invalid_argument_error(field, f"{len(buffer)} bytes", reason)
    return list(map(create_tensor_view, job.inputs, buffers))
