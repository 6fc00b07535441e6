"""Converts between protobuf messages and poolserve's values. `framing` handles tensor data."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.struct_pb2 import Value

from ..core import errors, validation
from ..core.descriptor import AutoPadding, Descriptor, Quantization
from ..core.errors import InvalidArgumentError, PoolError, make_invalid_argument_error
from ..job import Device, Job, Operation, Pooling, create_job
from ..layers import create_layer
from . import pooling_pb2 as pb

MAX_RANK = 5
MAX_HEADER_BYTES = 4096  # The size of a serialized request, excluding tensor data.

MessageT = TypeVar("MessageT", bound=Message)


def parse_message(message_type: type[MessageT], data: bytes | memoryview) -> MessageT:
    """Parse `data` as a `message_type`. Raise InvalidArgumentError if it is malformed."""
    try:
        return message_type.FromString(data)  # type: ignore[arg-type]
    except DecodeError as error:
        name = message_type.__name__
        raise InvalidArgumentError(
            f"request: the bytes are not a valid {name}", "request"
        ) from error


@functools.cache
def get_enum_numbers(message_type: Any, field: str) -> dict[str, Any]:
    """Return the numbers of the enum `field` of `message_type`, by lowercase Python name."""
    unspecified, *members = message_type.DESCRIPTOR.fields_by_name[field].enum_type.values
    prefix = unspecified.name.removesuffix("UNSPECIFIED")
    return {member.name.removeprefix(prefix).lower(): member.number for member in members}


def get_enum_name(message: Message, field: str) -> str:
    """Return the lowercase Python name of the value of the enum `field` in `message`.

    Raise InvalidArgumentError if the value is unset or unknown.
    """
    number, numbers = getattr(message, field), get_enum_numbers(cast(Any, type(message)), field)
    for name, member_number in numbers.items():
        if member_number == number:
            return name
    raise make_invalid_argument_error(
        field, number, f"is unset or unknown; expected one of {', '.join(numbers)}"
    )


def _create_message(message_type: type[MessageT], **fields: Any) -> MessageT:
    """Return a `message_type` with `fields`, converting string values to enum numbers."""
    for field, value in fields.items():
        if isinstance(value, str):
            fields[field] = get_enum_numbers(cast(Any, message_type), field)[value.lower()]
    return message_type(**fields)


@functools.lru_cache(maxsize=1024)
def encode_request(job: Job) -> bytes:
    """Return `job` as a serialized `PoolRequest` without tensor data."""
    other_tensor = job.inputs[-1] if job.operation is Operation.UNPOOL_BACKWARD else job.outputs[0]
    request = _create_message(
        pb.PoolRequest,
        shape=job.inputs[0].shape,
        dtype=job.dtype,
        operation=job.operation,
        other_shape=other_tensor.shape if job.operation.reads_indices else None,
        device=job.device,
    )
    output_sizes = None
    if job.pooling.output_size is not None:
        output_sizes = tuple([axis.output_size for axis in job.geometry.axes])
    # Protobuf parses concatenated messages as their merge.
    return request.SerializeToString() + _encode_pooling(
        job.pooling, len(job.geometry.axes), output_sizes
    )


@functools.lru_cache(maxsize=256)
def _encode_pooling(pooling: Descriptor, rank: int, output_sizes: tuple[int, ...] | None) -> bytes:
    fields: dict[str, Any] = pooling.get_changed_fields()
    fields |= {"layout": pooling.layout, "output_size": output_sizes}
    if isinstance(pooling.padding, AutoPadding):
        fields["auto_padding"] = fields.pop("padding")
    for field, value in fields.items():
        if field in ("window", "stride", "dilation"):
            fields[field] = validation.parse_ints(field, value, rank)
        elif field == "padding":
            pairs = value if isinstance(value, tuple) else [(value, value)] * rank
            fields[field] = [pb.Padding(before=before, after=after) for before, after in pairs]
        elif field in ("initial", "empty"):
            fields[field] = _encode_number(value)
        elif field == "clamp":
            fields[field] = [_encode_number(bound) for bound in value]
        elif field == "quantization":
            fields[field] = dataclasses.asdict(value)
    return pb.PoolRequest(pooling=_create_message(pb.Pooling, **fields)).SerializeToString()


def _encode_number(number: float) -> pb.Number:
    return pb.Number(integer=number) if isinstance(number, int) else pb.Number(real=number)


def _decode_number(number: pb.Number) -> float:
    return number.integer if number.HasField("integer") else number.real


def decode_job(request: pb.PoolRequest) -> Job:
    """Return the validated job of `request`. Raise the same PoolError as `create_job`."""
    operation, device = Operation.POOL, Device.AUTO
    if request.HasField("operation"):
        operation = Operation(get_enum_name(request, "operation"))
    if request.HasField("device"):
        device = Device(get_enum_name(request, "device"))
    shape, other_shape = decode_shape(request, "shape"), decode_shape(request, "other_shape")
    if operation is Operation.UNPOOL_BACKWARD and not other_shape:
        raise make_invalid_argument_error("other_shape", (), "must be the shape of the indices")
    if operation is Operation.POOL_BACKWARD_WITH_INDICES and not other_shape:
        raise make_invalid_argument_error("other_shape", (), "must be the shape of x")
    if other_shape and not operation.reads_indices:
        raise make_invalid_argument_error(
            "other_shape", other_shape, f"does not apply to {operation}"
        )
    dtype = get_enum_name(request, "dtype")
    return create_job(operation, decode_pooling(request), shape, dtype, other_shape or None, device)


def decode_shape(request: Message, field: str) -> tuple[int, ...]:
    """Return the shape in `field` of `request`.

    Raise InvalidArgumentError if it has a negative size or more than MAX_RANK axes.
    """
    shape = getattr(request, field)
    if len(shape) > MAX_RANK:
        raise make_invalid_argument_error(
            field, tuple(shape[:8]), f"has {len(shape)} axes; the maximum is {MAX_RANK}"
        )
    return validation.parse_ints(field, tuple(shape), minimum=0)


def decode_pooling(request: pb.PoolRequest | pb.GetOutputShapeRequest) -> Pooling:
    """Return the descriptor or layer of `request`.

    Raise InvalidArgumentError if it is missing, invalid or larger than MAX_HEADER_BYTES.
    """
    oneof_field = request.WhichOneof("rules")
    if oneof_field is None:
        raise InvalidArgumentError("pooling: either pooling or layer must be set", "pooling")
    serialized = getattr(request, oneof_field).SerializeToString()
    if len(serialized) > MAX_HEADER_BYTES:
        raise make_invalid_argument_error(
            oneof_field, f"{len(serialized)} bytes", f"must be at most {MAX_HEADER_BYTES} bytes"
        )
    return _decode_pooling(oneof_field, serialized)


@functools.lru_cache(maxsize=256)
def _decode_pooling(oneof_field: str, serialized: bytes) -> Pooling:
    if oneof_field == "layer":
        layer_message = pb.Layer.FromString(serialized)
        params = {
            name: _decode_value(name, value) for name, value in layer_message.params.fields.items()
        }
        return create_layer(layer_message.system, layer_message.op, params)
    message = pb.Pooling.FromString(serialized)
    fields: dict[str, Any] = {
        name: get_enum_name(message, name) for name in ("reduction", "layout")
    }
    for field, value in message.ListFields():
        name = field.name
        if field.enum_type:
            fields[name] = get_enum_name(message, name)
        elif name == "padding":
            fields[name] = [(pair.before, pair.after) for pair in value]
        elif name in ("initial", "empty"):
            fields[name] = _decode_number(value)
        elif name == "clamp":
            fields[name] = [_decode_number(bound) for bound in value]
        elif name == "quantization":
            fields[name] = Quantization(
                **{subfield.name: subvalue for subfield, subvalue in value.ListFields()}
            )
        else:
            fields[name] = value if isinstance(value, int | float) else tuple(value)
    if "auto_padding" in fields:
        if "padding" in fields:
            raise make_invalid_argument_error(
                "auto_padding", fields["auto_padding"], "cannot be combined with padding"
            )
        fields["padding"] = fields.pop("auto_padding")
    return Descriptor(**fields)


def _decode_value(name: str, value: Value) -> object:
    kind = value.WhichOneof("kind")
    if kind == "list_value":
        return [_decode_value(name, item) for item in value.list_value.values]
    if kind == "number_value" and value.number_value.is_integer():
        return int(value.number_value)
    return None if kind in (None, "null_value") else getattr(value, kind)


def encode_error(error: PoolError) -> pb.Error:
    """Return `error` as the message that a stream response carries."""
    return pb.Error(
        kind=error.kind, message=str(error), field=error.field, retryable=error.retryable
    )


def decode_error(error: pb.Error) -> PoolError:
    """Return the exception for `error`. An unknown kind becomes InternalError."""
    return errors.ERROR_CLASSES.get(error.kind, errors.InternalError)(error.message, error.field)


def encode_error_metadata(error: PoolError) -> tuple[tuple[str, str], ...]:
    """Return the gRPC trailing metadata that describes `error`."""
    return (
        ("poolserve-error-kind", error.kind),
        ("poolserve-error-field", quote(error.field)),  # May contain arbitrary user input.
        ("poolserve-error-retryable", str(error.retryable).lower()),
    )


def decode_rpc_error(rpc_error: grpc.RpcError, address: str) -> PoolError:
    """Return `decode_status` for `rpc_error`, a failed RPC to `address`."""
    metadata: Any = rpc_error.trailing_metadata()
    return decode_status(rpc_error.code().name, rpc_error.details(), dict(metadata or ()), address)


def decode_status(
    code: str, details: str | None, metadata: Mapping[str, str], address: str
) -> PoolError:
    """Return the PoolError for a call to `address` that ended with this status and `metadata`.

    An error without poolserve's metadata becomes a retryable UnavailableError, unless `code` is
    DEADLINE_EXCEEDED or UNAUTHENTICATED.
    """
    details = details or code
    if kind := metadata.get("poolserve-error-kind"):
        field = unquote(metadata.get("poolserve-error-field", ""))
        return decode_error(pb.Error(kind=kind, message=details, field=field))
    if "WRONG_VERSION_NUMBER" in details:  # OpenSSL's error for a plaintext peer.
        details = "the server does not use TLS"
    non_retryable_classes = (errors.DeadlineExceededError, errors.UnauthenticatedError)
    error_class = next((cls for cls in non_retryable_classes if cls.status_code == code), None)
    return (error_class or errors.UnavailableError)(f"{address}: {details}")
