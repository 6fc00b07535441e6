"""Converts `ModelInferRequest` messages to jobs and arrays, and the outputs to responses.

A request's *header* is every field except its ID and its tensor data. A header that has been seen
before is not parsed again, and tensor data is viewed in the message.
"""

import ast
import contextlib
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from poolserve_client.core import validation
from poolserve_client.core.dtypes import FLOAT_DTYPES, INTEGER_DTYPES, Array
from poolserve_client.core.errors import InvalidArgumentError, make_invalid_argument_error
from poolserve_client.job import SIGNATURES, Job, Operation, create_job
from poolserve_client.wire import codec, framing

from ...handler import RequestHandler
from ...models import FORWARD_OPERATIONS, MODEL_VERSION, ModelRegistry
from ...request import JOB_CACHE_SIZE, PreparedJob
from . import inference_pb2 as pb
from .tensors import DATATYPES, decode_raw_contents, decode_typed_contents

_ID = pb.ModelInferRequest.ID_FIELD_NUMBER
_INPUTS = pb.ModelInferRequest.INPUTS_FIELD_NUMBER
_RAW_CONTENTS = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_CONTENTS = pb.ModelInferRequest.InferInputTensor.CONTENTS_FIELD_NUMBER
_MAX_INPUT_COUNT = max([len(inputs) for inputs, _ in SIGNATURES.values()])
_DTYPES_BY_DATATYPE = {DATATYPES[dtype]: dtype for dtype in FLOAT_DTYPES + INTEGER_DTYPES}
# Triton's scheduling and transport parameters, which cannot affect a pooling's result.
_IGNORED_PARAMETER_PREFIXES = ("priority", "sequence_", "binary_data_output", "triton_")
_NUMERIC_LITERAL = re.compile(r"(?:[-+0-9.eE ,()\[\]]|None)+")
_BOOLEAN_LITERALS = {"true": True, "false": False}
_UNSUPPORTED_TENSOR_PARAMETERS = ("shared_memory_region", "classification")


class InferHeader(NamedTuple):
    prepared: PreparedJob
    timeout_seconds: float
    input_indices: list[int]  # For each input of the job, its index in the request.
    response_header: bytes  # The response, without its ID and its tensor data.
    output_fields: list[tuple[bytes, int]]  # Each raw output's field prefix, and its job index.

    def list_response_parts(self, request_id: bytes, outputs: Sequence[Array]) -> list[Any]:
        """Return the buffers whose concatenation is the `ModelInferResponse` with `outputs`."""
        parts: list[Any] = [self.response_header]
        if request_id:
            field_number = pb.ModelInferResponse.ID_FIELD_NUMBER
            parts += framing.encode_field_prefix(field_number, len(request_id)), request_id
        for prefix, index in self.output_fields:
            parts += prefix, outputs[index]
        return parts


class SplitRequest(NamedTuple):
    request_id: bytes  # Valid UTF-8.
    header_segments: list[memoryview]  # They also have any typed contents.
    raw_contents: list[memoryview]


def split_request(message: bytes) -> SplitRequest:
    """Split the serialized request `message`. Raise InvalidArgumentError if its ID is invalid."""
    fields, segments = framing.extract_fields(message, (_ID, _RAW_CONTENTS))
    request_id, raw_contents = b"", []
    for field_number, content in fields:
        if field_number == _RAW_CONTENTS:
            raw_contents.append(content)
        else:
            request_id = _decode_id(content)
    return SplitRequest(request_id, segments, raw_contents)


def _decode_id(content: memoryview) -> bytes:
    if len(content) > codec.MAX_HEADER_BYTES:
        reason = f"must be at most {codec.MAX_HEADER_BYTES} bytes"
        raise make_invalid_argument_error("id", f"{len(content)} bytes", reason)
    try:
        return str(content, "utf-8").encode()
    except UnicodeDecodeError:
        raise make_invalid_argument_error("id", bytes(content), "must be UTF-8") from None


class InferDecoder:
    """Decodes requests for the models in `registry`."""

    def __init__(self, handler: RequestHandler, registry: ModelRegistry) -> None:
        self._handler, self._registry = handler, registry
        self._parse_header_cached = functools.lru_cache(JOB_CACHE_SIZE)(self._parse_header)

    def decode_request(self, request: SplitRequest) -> tuple[InferHeader, list[Array]]:
        """Return the header of `request`, and the inputs of its job.

        Raises InvalidArgumentError if it is invalid, and LimitExceededError if it exceeds a limit.
        """
        _, segments, contents = request
        decode_contents = decode_raw_contents
        if not contents:
            segments, contents = _extract_typed_contents(segments)
            decode_contents = decode_typed_contents
        if (size := sum(map(len, segments))) > codec.MAX_HEADER_BYTES:
            reason = (
                f"must be at most {codec.MAX_HEADER_BYTES} bytes, excluding the tensor data in "
                "either raw_input_contents or contents"
            )
            raise make_invalid_argument_error("request", f"{size} bytes", reason)
        header = self._parse_header_cached(b"".join(segments))
        specs = header.prepared.job.inputs
        if len(contents) != len(specs):
            reason = f"must have one entry for each of the {len(specs)} inputs"
            entries = f"{len(contents)} entries"
            raise make_invalid_argument_error("raw_input_contents", entries, reason)
        ordered_contents = map(contents.__getitem__, header.input_indices)
        return header, list(map(decode_contents, specs, ordered_contents))

    def _parse_header(self, header_bytes: bytes) -> InferHeader:
        request = codec.parse_message(pb.ModelInferRequest, header_bytes)
        _check_header(request)
        model = self._registry.find_model(request.model_name, request.model_version)
        params = {
            name: _decode_parameter(parameter)
            for name, parameter in request.parameters.items()
            if not name.startswith(_IGNORED_PARAMETER_PREFIXES)
        }
        timeout_microseconds = validation.parse_int("timeout", params.pop("timeout", 0), 0, 2**64)
        input_names = [tensor.name for tensor in request.inputs]
        output_names = [tensor.name for tensor in request.outputs]
        operation = _select_operation(model.operation, input_names, output_names)
        input_indices = [input_names.index(name) for name in SIGNATURES[operation][0]]
        first_input, *other_inputs = [request.inputs[index] for index in input_indices]
        job = create_job(
            operation,
            model.create_pooling(params),
            codec.decode_shape(first_input, "shape"),
            validation.lookup_choice("datatype", first_input.datatype, _DTYPES_BY_DATATYPE),
        )
        for spec, tensor in zip(job.inputs[1:], other_inputs, strict=True):
            actual = tensor.datatype.upper(), list(tensor.shape)
            if actual != (DATATYPES[spec.dtype], list(spec.shape)):
                reason = (
                    f"must be {DATATYPES[spec.dtype]} {list(spec.shape)}, "
                    f"since {first_input.name} has the shape {list(first_input.shape)}"
                )
                raise make_invalid_argument_error(spec.name, "{} {}".format(*actual), reason)
        return InferHeader(
            self._handler.prepare_job(job),
            timeout_microseconds / 1e6 or math.inf,
            input_indices,
            *_encode_response_fields(request.model_name, job, output_names),
        )


def _extract_typed_contents(
    segments: list[memoryview],
) -> tuple[list[memoryview], list[memoryview]]:
    """Return `segments` without the `contents` of the inputs, and those serialized `contents`."""
    header_segments, contents = [], []
    for segment in filter(None, segments):
        inputs, other_segments = framing.extract_fields(segment, [_INPUTS])
        header_segments += other_segments
        for _, tensor in inputs:
            fields, tensor_segments = framing.extract_fields(tensor, [_CONTENTS])
            prefix = framing.encode_field_prefix(_INPUTS, sum(map(len, tensor_segments)))
            header_segments += memoryview(prefix), *tensor_segments
            parts = [part for _, part in fields]  # Protobuf merges the repetitions of a message.
            contents.append(parts[0] if len(parts) == 1 else memoryview(b"".join(parts)))
            if len(contents) > _MAX_INPUT_COUNT:
                message = f"inputs: a request has at most {_MAX_INPUT_COUNT} inputs"
                raise InvalidArgumentError(message, "inputs")
    return header_segments, contents


def _check_header(request: pb.ModelInferRequest) -> None:
    if request.id or request.raw_input_contents:  # `split_request` stopped before these fields.
        raise InvalidArgumentError("request: it has a group, or too many fields", "request")
    if any(tensor.contents.ByteSize() for tensor in request.inputs):
        message = "contents: must be unset in a request that has raw_input_contents"
        raise InvalidArgumentError(message, "contents")
    for tensors in (request.inputs, request.outputs):
        for tensor in tensors:
            for name in _UNSUPPORTED_TENSOR_PARAMETERS:
                if name in tensor.parameters:
                    message = f"{name}: this parameter of {tensor.name[:60]!r} is not supported"
                    raise InvalidArgumentError(message, name)


def _decode_parameter(parameter: pb.InferParameter) -> object:
    field = parameter.WhichOneof("parameter_choice")
    value = getattr(parameter, field) if field else None
    if isinstance(value, str) and _NUMERIC_LITERAL.fullmatch(value):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())  # The protocol has no list parameters.
    return _BOOLEAN_LITERALS.get(value.lower(), value) if isinstance(value, str) else value


def _select_operation(
    default_operation: Operation, input_names: list[str], output_names: list[str]
) -> Operation:
    """Return the operation that takes `input_names` and has `output_names` with the least work."""
    if default_operation is Operation.POOL_MASKED and "mask" not in input_names:
        reason = "must include mask, since the model's operation is pool_masked"
        raise make_invalid_argument_error("inputs", input_names, reason)
    candidates = [
        operation
        for operation in FORWARD_OPERATIONS
        if sorted(SIGNATURES[operation][0]) == sorted(input_names)
    ]
    if not candidates:
        signatures = [str(list(SIGNATURES[operation][0])) for operation in FORWARD_OPERATIONS]
        reason = f"must be named {' or '.join(dict.fromkeys(signatures))}"
        raise make_invalid_argument_error("inputs", input_names, reason)
    if not output_names and default_operation in candidates:
        return default_operation
    for operation in candidates:
        if len(set(output_names) & set(SIGNATURES[operation][1])) == len(output_names):
            return operation
    reason = f"must be distinct names from {list(SIGNATURES[candidates[-1]][1])}"
    raise make_invalid_argument_error("outputs", output_names, reason)


def _encode_response_fields(
    model_name: str, job: Job, output_names: list[str]
) -> tuple[bytes, list[tuple[bytes, int]]]:
    """Return the `response_header` and `output_fields` for `output_names`, or for every output."""
    response = pb.ModelInferResponse(model_name=model_name, model_version=MODEL_VERSION)
    names, output_fields = [spec.name for spec in job.outputs], []
    for index in map(names.index, output_names or names):
        spec = job.outputs[index]
        response.outputs.add(name=spec.name, datatype=DATATYPES[spec.dtype], shape=spec.shape)
        field_number = response.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
        output_fields.append((framing.encode_field_prefix(field_number, spec.nbytes), index))
    return response.SerializeToString(), output_fields
