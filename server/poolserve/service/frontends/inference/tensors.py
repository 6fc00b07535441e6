"""The protocol's datatypes, and its two encodings of tensor data: raw bytes and typed lists."""

import numpy as np

from poolserve_client.core.dtypes import DTYPES, Array
from poolserve_client.core.errors import make_invalid_argument_error
from poolserve_client.job import TensorSpec
from poolserve_client.wire import codec, framing

from ..messages import create_tensor_view
from . import inference_pb2 as pb

# Protobuf parses a list of varints on the event loop, into up to 16 times its size.
MAX_PARSED_CONTENTS_BYTES = 4 << 20

DATATYPES = {  # By dtype.
    "bool": "BOOL",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
    "float64": "FP64",
    "int8": "INT8",
    "uint8": "UINT8",
    "int16": "INT16",
    "int32": "INT32",
    "int64": "INT64",
}
_CONTENTS_FIELD_NAMES = {
    "bool": "bool_contents",
    "float32": "fp32_contents",
    "float64": "fp64_contents",
    "int8": "int_contents",
    "uint8": "uint_contents",
    "int16": "int_contents",
    "int32": "int_contents",
    "int64": "int64_contents",
}


def decode_raw_contents(spec: TensorSpec, contents: memoryview) -> Array:
    """Return a view of `contents`. Raise InvalidArgumentError unless it has the size of `spec`."""
    if len(contents) != spec.nbytes:
        reason = f"must be {spec.nbytes} bytes for {_describe_tensor(spec)}"
        raise make_invalid_argument_error("raw_input_contents", f"{len(contents)} bytes", reason)
    return create_tensor_view(spec, contents)


def decode_typed_contents(spec: TensorSpec, contents: memoryview) -> Array:
    """Return the tensor `spec` from the serialized `InferTensorContents` in `contents`.

    Raises InvalidArgumentError if the elements do not match `spec`, or are too many to parse.
    """
    if spec.dtype not in _CONTENTS_FIELD_NAMES:
        reason = f"is required for {_describe_tensor(spec)}"
        raise make_invalid_argument_error("raw_input_contents", [], reason)
    name, dtype = _CONTENTS_FIELD_NAMES[spec.dtype], DTYPES[spec.dtype]
    if dtype.kind == "f":  # A packed list of floats has the same bytes as raw contents.
        field_number = pb.InferTensorContents.DESCRIPTOR.fields_by_name[name].number
        fields, segments = framing.extract_fields(contents, [field_number])
        if [len(data) for _, data in fields] == [spec.nbytes] and not any(segments):
            return create_tensor_view(spec, fields[0][1])
    if len(contents) > MAX_PARSED_CONTENTS_BYTES:
        reason = (
            f"must be at most {MAX_PARSED_CONTENTS_BYTES} bytes: "
            f"send {_describe_tensor(spec)} in raw_input_contents"
        )
        raise make_invalid_argument_error("contents", f"{len(contents)} bytes", reason)
    elements = getattr(codec.parse_message(pb.InferTensorContents, contents), name)
    if len(elements) != (element_count := spec.nbytes // dtype.itemsize):
        reason = f"must be {element_count} elements for {_describe_tensor(spec)}"
        raise make_invalid_argument_error(name, f"{len(elements)} elements", reason)
    values = np.array(elements)
    array = values.astype(dtype, copy=False)
    if dtype.kind != "f" and (out_of_range := values[array != values]).size:
        reason = f"is out of range for {_describe_tensor(spec)}"
        raise make_invalid_argument_error(name, int(out_of_range[0]), reason)
    return array.reshape(spec.shape)


def _describe_tensor(spec: TensorSpec) -> str:
    return f"the input {spec.name}, {DATATYPES[spec.dtype]} {list(spec.shape)}"
