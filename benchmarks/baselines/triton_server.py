"""Triton Inference Server, with its Python backend."""

from __future__ import annotations

import contextlib
import importlib.metadata
import math
import os
import shutil
import sysconfig
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..serving.load_generator import (
    GRPC_OPTIONS,
    HOST,
    MAX_BATCH_SIZE,
    MAX_MESSAGE_BYTES,
    Array,
    ClientConfig,
    DoneCallback,
    LaunchSpec,
    LoopStarter,
    OrderedStream,
    ServerConfig,
    compute_output_shape,
    open_on_event_loop,
    wrap_async_call,
    wrap_blocking_call,
    wrap_callback_call,
    wrap_streaming_method,
)
from . import max_pool_model
from .max_pool_model import MODEL_NAME


def get_launch_spec(server_config: ServerConfig) -> LaunchSpec:
    site_packages = Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file("")))
    triton_directory = site_packages / "pytriton" / "tritonserver"
    model_directory = server_config.directory / "models" / MODEL_NAME
    (model_directory / "1").mkdir(parents=True)
    shutil.copy(max_pool_model.__file__, model_directory / "1" / "model.py")
    backends = shutil.copytree(triton_directory / "backends", server_config.directory / "backends")
    stubs = triton_directory / "python_backend_stubs" / sysconfig.get_python_version()
    Path(shutil.copy(stubs / "triton_python_backend_stub", backends / "python")).chmod(0o755)
    tensor = "data_type: TYPE_FP32 dims: [-1, -1, -1]"
    (model_directory / "config.pbtxt").write_text(
        f'backend: "python" max_batch_size: {MAX_BATCH_SIZE}\n'
        f'input {{ name: "x" {tensor} }}\n'
        f'output {{ name: "y" {tensor} }}\n'
        f"instance_group {{ count: {server_config.instance_count} kind: KIND_CPU }}\n"
        + ("dynamic_batching {}\n" if server_config.batching else "")
    )
    command = [
        str(triton_directory / "bin" / "tritonserver"),
        f"--model-repository={model_directory.parent}",
        f"--backend-directory={backends}",
        f"--backend-config=python,shm-default-byte-size={MAX_MESSAGE_BYTES}",
        f"--backend-config=python,shm-region-prefix-name={server_config.directory.name}",
        f"--grpc-address={HOST}",
        f"--grpc-port={server_config.port}",
        "--grpc-infer-allocation-pool-size=64",
        "--disable-auto-complete-config",
        "--exit-timeout-secs=5",
        *(f"--allow-{name}=false" for name in ("http", "metrics", "sagemaker", "vertex-ai")),
    ]
    libraries = [str(site_packages / "nvidia_pytriton.libs"), sysconfig.get_config_var("LIBDIR")]
    return command, {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        # The stub ignores PYTHONPATH. It takes the environment of the first python3 on PATH.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
    }


def create_unary_request(x: Array) -> tuple[str, bytes]:
    """Return the path of the inference method, and a serialized request for `x`."""
    from tritonclient.grpc.service_pb2 import ModelInferRequest

    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    request = ModelInferRequest(
        model_name=MODEL_NAME, inputs=[tensor], raw_input_contents=[x.tobytes()]
    )
    return "/inference.GRPCInferenceService/ModelInfer", request.SerializeToString()


@contextlib.contextmanager
def connect_client(server_config: ServerConfig, config: ClientConfig) -> Iterator[LoopStarter]:
    import tritonclient.grpc as triton
    import tritonclient.grpc.aio as triton_aio
    from tritonclient.utils import shared_memory as shm

    x, y_shape = config.x, compute_output_shape(config.x.shape)
    uses_shared_memory = config.mode.endswith("shm")
    slots = range(config.in_flight)
    inputs = [triton.InferInput("x", x.shape, "FP32") for _ in slots]
    outputs = [triton.InferRequestedOutput("y") for _ in slots]
    views: dict[tuple[str, int], Array] = {}

    def unregister_region(name: str) -> None:
        for _ in range(20):  # Triton can hold a region briefly after it has responded.
            with contextlib.suppress(triton.InferenceServerException):
                client.unregister_system_shared_memory(name)
                return
            time.sleep(0.01)

    def register_region(kind: str, slot: int, tensor: Any, shape: Sequence[int]) -> None:
        name, size = f"{server_config.directory.name}-{kind}{slot}", 4 * math.prod(shape)
        region = shm.create_shared_memory_region(name, f"/{name}", size, create_only=True)
        stack.callback(shm.destroy_shared_memory_region, region)
        stack.callback(views.clear)  # A region cannot close while an array points into it.
        client.register_system_shared_memory(name, f"/{name}", size)
        stack.callback(unregister_region, name)
        tensor.set_shared_memory(name, size)
        views[kind, slot] = shm.get_contents_as_numpy(region, np.float32, shape)

    def encode(slot: int) -> dict[str, Any]:
        if not uses_shared_memory:
            inputs[slot].set_data_from_numpy(x)
        elif config.shm_copy:
            views["x", slot][...] = x
        requested_outputs = [outputs[slot]] if uses_shared_memory else None
        return {"model_name": MODEL_NAME, "inputs": [inputs[slot]], "outputs": requested_outputs}

    def decode(slot: int, result: Any) -> Array:
        y: Array = views["y", slot] if uses_shared_memory else result.as_numpy("y")
        return y.copy() if config.shm_copy else y

    def decode_pair(slot: int, pair: tuple[Any, Exception | None]) -> Array:
        result, error = pair
        if error:
            raise error
        return decode(slot, result)

    def submit(slot: int, on_done: DoneCallback) -> None:
        client.async_infer(
            callback=lambda result, error: on_done(error or decode(slot, result)), **encode(slot)
        )

    def create_client(library: Any) -> Any:
        return library.InferenceServerClient(server_config.target, channel_args=GRPC_OPTIONS)

    with contextlib.ExitStack() as stack:
        client = stack.enter_context(create_client(triton))
        if uses_shared_memory:
            for slot in slots:
                register_region("x", slot, inputs[slot], x.shape)
                register_region("y", slot, outputs[slot], y_shape)
                views["x", slot][...] = x
        is_streaming = config.mode.startswith("stream")
        if config.use_asyncio:
            async_client = stack.enter_context(
                open_on_event_loop(lambda: create_client(triton_aio))
            )
            if is_streaming:
                yield stack.enter_context(
                    wrap_streaming_method(
                        async_client.stream_infer, encode, decode_pair, use_asyncio=True
                    )
                )
            else:
                yield wrap_async_call(lambda slot: async_client.infer(**encode(slot)), decode)
        elif is_streaming:
            stream = OrderedStream(lambda slot: client.async_stream_infer(**encode(slot)), decode)
            client.start_stream(stream.receive)
            stack.callback(client.stop_stream, cancel_requests=True)
            yield wrap_callback_call(stream.submit)
        elif config.in_flight == 1:
            yield wrap_blocking_call(lambda slot: decode(slot, client.infer(**encode(slot))))
        else:
            yield wrap_callback_call(submit)
