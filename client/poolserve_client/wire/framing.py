"""Adds tensor data to serialized protobuf messages, and extracts it, without protobuf's copies.

A protobuf object copies a bytes field several times. Every PoolService message with tensor data has
it as field 1, which serializers write first, so the data can be prepended and viewed in place.
"""

import functools
import os
from collections.abc import Container, Iterator, Sequence
from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from ..core.errors import make_invalid_argument_error
from .codec import parse_message
from .pooling_pb2 import GetOutputShapeRequest, PoolRequest, PoolStreamRequest, PoolStreamResponse

MessageT = TypeVar("MessageT", bound=Message)

_MAX_TAG_BYTES, _MAX_LENGTH_BYTES, _MAX_VARINT_BYTES = 4, 5, 10
_LENGTH_DELIMITED = 2  # A wire type.
_FIXED_SIZES = {1: 8, 5: 4}  # By wire type.
_MAX_SCANNED_FIELDS = 1024
_TENSOR_FIELD_NAMES: dict[type[Message], tuple[str, ...]] = {
    GetOutputShapeRequest: (),
    PoolRequest: ("data", "second_data"),
    PoolStreamRequest: ("payload",),
    PoolStreamResponse: ("payload",),
}
_MAX_PARSED_BYTES: dict[type[Message], int] = {
    GetOutputShapeRequest: 64 << 10,
    PoolRequest: 64 << 10,
    PoolStreamRequest: 2 << 20,
    PoolStreamResponse: 64 << 20,
}
_SENTINEL = os.urandom(16)


@functools.lru_cache(maxsize=1024)
def encode_field_prefix(field_number: int, size: int) -> bytes:
    """Return the tag and length of a bytes field of `size` bytes. `field_number` is below 16."""
    prefix = [field_number << 3 | _LENGTH_DELIMITED]
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size])


def prepend_payload(payload: Sequence[Any], payload_bytes: int, other_fields: bytes) -> bytes:
    """Return a serialized message with the buffers in `payload` as field 1, then `other_fields`.

    `payload_bytes` is the total size of the buffers.
    """
    if not payload_bytes:
        return other_fields
    return b"".join([encode_field_prefix(1, payload_bytes), *payload, other_fields])


def split_payload(message: bytes) -> tuple[memoryview, memoryview]:
    """Return views of the leading field 1 of `message` (empty if absent) and of the remainder."""
    view = memoryview(message)
    if message[:1] == b"\x0a":
        size, start = _decode_varint(message, 1, _MAX_LENGTH_BYTES)
        if start and start + size <= len(message):
            return view[start : start + size], view[start + size :]
    return view[:0], view


def parse_with_payload(message_type: type[MessageT], message: bytes) -> tuple[memoryview, MessageT]:
    """Parse `message` as a `message_type`, and return field 1 and the other fields.

    The result matches protobuf's parser for any field order. Raise InvalidArgumentError if
    `message` is malformed.
    """
    payload, other_fields = split_payload(message)
    if len(other_fields) > _MAX_PARSED_BYTES[message_type]:
        (payload, *_), parsed = parse_with_tensors(message_type, message)
        return payload, parsed
    overriding_payload, parsed = parse_after_field_1(message_type, other_fields)
    return payload if overriding_payload is None else memoryview(overriding_payload), parsed


def parse_with_tensors(
    message_type: type[MessageT], message: bytes
) -> tuple[list[memoryview], MessageT]:
    """Parse `message` as a `message_type`. Return views of its tensor fields, and the other fields.

    Unknown bytes fields are dropped. Raise InvalidArgumentError if `message` is malformed, or if
    the other fields are too large: protobuf's parser needs up to 50 times their size.
    """
    view, max_bytes = memoryview(message), _MAX_PARSED_BYTES[message_type]
    names, fields = _TENSOR_FIELD_NAMES[message_type], message_type.DESCRIPTOR.fields_by_number
    tensors, other_fields, offset = dict.fromkeys(names, view[:0]), [], 0
    for field_number, start, content_start, stop in _scan_bytes_fields(message):
        field = fields.get(field_number)
        if field is None or field.name in tensors:
            other_fields.append(view[offset:start])
            offset = stop
            if field:
                tensors[field.name] = view[content_start:stop]
    other_fields.append(view[offset:])
    if (size := sum(map(len, other_fields))) > max_bytes:
        reason = f"must be at most {max_bytes} bytes, excluding tensor data"
        raise make_invalid_argument_error("request", f"{size} bytes", reason)
    # Fields after the point at which the scan stopped override the views.
    overrides, parsed = _parse_after_fields(message_type, names, b"".join(other_fields))
    tensors |= {name: memoryview(data) for name, data in overrides.items()}
    return list(tensors.values()), parsed


def extract_fields(
    message: bytes | memoryview, field_numbers: Container[int]
) -> tuple[list[tuple[int, memoryview]], list[memoryview]]:
    """Split `message` into its length-delimited fields with `field_numbers`, and the rest.

    Return the number and content of each such field, and the segments of `message` around them.
    Fields after a malformed one, or after the first _MAX_SCANNED_FIELDS, remain in the segments.
    """
    view, fields, segments, offset = memoryview(message), [], [], 0
    for field_number, start, content_start, stop in _scan_bytes_fields(message):
        if field_number in field_numbers:
            fields.append((field_number, view[content_start:stop]))
            segments.append(view[offset:start])
            offset = stop
    segments.append(view[offset:])
    return fields, segments


def _scan_bytes_fields(message: bytes | memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Yield the number, start, content start and stop of the top-level length-delimited fields.

    The scan stops at anything unusual, which is left to protobuf's parser.
    """
    offset = 0
    for _ in range(_MAX_SCANNED_FIELDS):
        start = offset
        tag, offset = _decode_varint(message, offset, _MAX_TAG_BYTES)
        field_number, wire_type = tag >> 3, tag & 7
        if not field_number:
            return
        if wire_type == _LENGTH_DELIMITED:
            size, content_start = _decode_varint(message, offset, _MAX_LENGTH_BYTES)
            offset = content_start + size
            if not content_start or offset > len(message):
                return
            yield field_number, start, content_start, offset
        elif wire_type in _FIXED_SIZES:
            offset += _FIXED_SIZES[wire_type]
        elif wire_type or not (offset := _decode_varint(message, offset, _MAX_VARINT_BYTES)[1]):
            return


def _decode_varint(message: bytes | memoryview, offset: int, max_bytes: int) -> tuple[int, int]:
    """Return the varint at `offset` and the offset after it, or (0, 0) if it has no end."""
    if offset < len(message) and (value := message[offset]) < 0x80:  # Most are a single byte.
        return value, offset + 1
    value = shift = 0
    for byte in message[offset : offset + max_bytes]:
        offset += 1
        if byte < 0x80:
            return value | byte << shift, offset
        value |= (byte & 0x7F) << shift
        shift += 7
    return 0, 0


def parse_after_field_1(
    message_type: type[MessageT], other_fields: bytes | memoryview
) -> tuple[bytes | None, MessageT]:
    """Parse `other_fields`, the remainder from `split_payload`, as a `message_type`.

    Return (field 1, parsed message). Field 1 is None unless `other_fields` sets it again, which
    overrides the leading value. Raise InvalidArgumentError if `other_fields` is malformed.
    """
    names = _TENSOR_FIELD_NAMES[message_type][:1]
    overrides, parsed = _parse_after_fields(message_type, names, other_fields)
    return overrides.get(names[0]), parsed


def _parse_after_fields(
    message_type: type[MessageT], names: tuple[str, ...], other_fields: bytes | memoryview
) -> tuple[dict[str, bytes], MessageT]:
    """Parse `other_fields`. Return the bytes fields in `names` that it sets, and the rest.

    A leading sentinel value distinguishes an absent field from one that is set to empty.
    """
    sentinels = _encode_sentinels(cast(Any, message_type), names)
    parsed = parse_message(message_type, sentinels + other_fields)
    overrides = {}
    for name in names:
        if (data := getattr(parsed, name)) != _SENTINEL:
            overrides[name] = data
        parsed.ClearField(name)
    return overrides, parsed


@functools.cache
def _encode_sentinels(message_type: Any, names: tuple[str, ...]) -> bytes:
    return bytes(message_type(**dict.fromkeys(names, _SENTINEL)).SerializeToString())
