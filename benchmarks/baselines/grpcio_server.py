"""A minimal baseline server: synchronous grpcio, a protobuf bytes field and ONNX Runtime."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ..serving.load_generator import (
    GRPC_OPTIONS,
    HOST,
    Array,
    ClientConfig,
    LaunchSpec,
    LoopStarter,
    ServerConfig,
    open_channel,
    wrap_unary_method,
)
from .max_pool_model import MaxPoolModel


@functools.cache
def get_tensor_class() -> Any:
    """Build `message Tensor { repeated int64 shape = 1; bytes data = 2; }` without protoc."""
    from google.protobuf import descriptor_pb2, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="baseline.proto", package="baseline", syntax="proto3"
    )
    fields = file.message_type.add(name="Tensor").field
    fields.add(name="shape", number=1, type=field.TYPE_INT64, label=field.LABEL_REPEATED)
    fields.add(name="data", number=2, type=field.TYPE_BYTES, label=field.LABEL_OPTIONAL)
    return message_factory.GetMessages([file])["baseline.Tensor"]


def encode_tensor(x: Array) -> Any:
    return get_tensor_class()(shape=x.shape, data=x.tobytes())


def decode_tensor(message: Any) -> Array:
    return np.frombuffer(message.data, np.float32).reshape(message.shape)


def run_server(port: int, thread_count: int) -> None:
    import grpc

    model, tensor_class = MaxPoolModel(), get_tensor_class()
    handler = grpc.unary_unary_rpc_method_handler(
        lambda request, context: encode_tensor(model.run_single(decode_tensor(request))),
        tensor_class.FromString,
        tensor_class.SerializeToString,
    )
    service = grpc.method_handlers_generic_handler("baseline.Pool", {"Max": handler})
    server = grpc.server(ThreadPoolExecutor(thread_count), [service], options=GRPC_OPTIONS)
    server.add_insecure_port(f"{HOST}:{port}")
    server.start()
    server.wait_for_termination()


def get_launch_spec(server_config: ServerConfig) -> LaunchSpec:
    arguments = f"{server_config.port}, {server_config.instance_count}"
    code = f"from {__name__} import run_server; run_server({arguments})"
    return [sys.executable, "-c", code], {"PYTHONPATH": str(Path(__file__).parents[2])}


def create_pool_method(channel: Any) -> Any:
    tensor_class = get_tensor_class()
    return channel.unary_unary(
        "/baseline.Pool/Max", tensor_class.SerializeToString, tensor_class.FromString
    )


@contextlib.contextmanager
def connect_client(server_config: ServerConfig, config: ClientConfig) -> Iterator[LoopStarter]:
    with open_channel(server_config.target, config) as channel:
        method = create_pool_method(channel)
        yield wrap_unary_method(
            method, lambda slot: encode_tensor(config.x), lambda slot, y: decode_tensor(y), config
        )
