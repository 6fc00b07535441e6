"""Builds Open Inference Protocol requests, with tritonclient or as its protobuf messages."""

import re

import grpc
import numpy as np
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from support.grpc_helpers import CHANNEL_OPTIONS
from support.subprocesses import REPOSITORY_ROOT

MANUAL_TEXT = (REPOSITORY_ROOT / "docs/inference-protocol.md").read_text()
(MANUAL_MODEL_FILE_TEXT,) = re.findall(r"```toml\n(.*?)```", MANUAL_TEXT, re.S)


def connect_inference_stub(address):
    """Return tritonclient's generated stub, with its own connection to `address`."""
    channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def create_inputs(**arrays):
    """Return a tritonclient input for each of `arrays`."""
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


def create_infer_request(x, window=2, **fields):
    """Return a max-pooling `ModelInferRequest` for `x`, with `fields` overriding its fields."""
    defaults = {
        "model_name": "torch.max_pool2d",
        "parameters": {"kernel_size": {"int64_param": window}},
        "inputs": [describe_input(x)],
        "raw_input_contents": [x.tobytes()],
    }
    return service_pb2.ModelInferRequest(**defaults | fields)


def describe_input(x, **fields):
    """Return the fields of the `InferInputTensor` for `x`, with `fields` overriding them."""
    return {"name": "x", "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape} | fields


def decode_first_output(response, dtype=np.float32):
    return np.frombuffer(response.raw_output_contents[0], dtype).reshape(response.outputs[0].shape)
