"""The Open Inference Protocol, called through unmodified tritonclient and its generated stub."""

import asyncio
import queue
import random
import subprocess
import sys

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_asyncio
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from tritonclient.grpc import model_config_pb2, service_pb2

import poolserve
from poolserve.service.frontends.inference import inference_pb2
from poolserve.service.frontends.inference.tensors import MAX_PARSED_CONTENTS_BYTES
from poolserve_client.core.dtypes import DTYPES
from poolserve_client.dialects import SYSTEMS
from support.grpc_helpers import mutate_message
from support.inference_helpers import (
    connect_inference_stub,
    create_infer_request,
    create_inputs,
    decode_first_output,
    describe_input,
)
from support.random_cases import create_random_tensor

SERVICE_NAME = "inference.GRPCInferenceService"
X = create_random_tensor(0, (2, 3, 8, 8), "float32")
Y = poolserve.max_pool(X, 2)
MAX_POOL = {"model_name": "torch.max_pool2d", "parameters": {"kernel_size": 2}}


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected_client:
        yield connected_client


@pytest.fixture
def stub(server):
    return connect_inference_stub(server.address)


def test_server_and_model_queries(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.get_server_metadata().version == poolserve.__version__
    assert client.is_model_ready("Caffe.pooling") and client.is_model_ready("caffe.Pooling", "1")
    assert not client.is_model_ready("caffe.Pooling", "2") and not client.is_model_ready("resnet")
    assert client.get_model_metadata("torch.max_pool1d", as_json=True) == {
        "name": "torch.max_pool1d",
        "versions": ["1"],
        "platform": "poolserve",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": ["-1"] * 3}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": ["-1"] * 3}],
    }
    config = client.get_model_config("torch.max_unpool2d", as_json=True)["config"]
    assert config["input"][1] == {"name": "indices", "data_type": "TYPE_INT64", "dims": ["-1"] * 4}


def test_index_lists_every_op_and_each_has_a_config(client):
    names = [model.name for model in client.get_model_repository_index().models]
    assert names == [f"{system}.{op}" for system, ops in SYSTEMS.items() for op in ops]
    assert [client.get_model_config(name).config.name for name in names] == names


@pytest.mark.parametrize(
    ("system", "op", "params", "encoded_params"),
    [
        ("caffe", "Pooling", {"pool": "AVE", "kernel_size": 3, "stride": 2}, {}),
        ("torch", "max_pool2d", {"kernel_size": 3, "ceil_mode": True}, {}),
        ("torch", "max_pool2d", {"kernel_size": 3, "ceil_mode": True}, {"ceil_mode": "True"}),
        ("torch", "max_pool2d", {"kernel_size": 3, "ceil_mode": False}, {"ceil_mode": "false"}),
        ("torch", "AdaptiveAvgPool2d", {"output_size": [None, 3]}, {"output_size": "[None, 3]"}),
        ("torch", "lp_pool2d", {"norm_type": 1.5, "kernel_size": 2}, {}),
        (
            "onnx",
            "MaxPool",
            {"kernel_shape": [3, 2], "strides": [1, 2], "pads": [1, 0, 1, 0]},
            {"kernel_shape": "3,2", "strides": " [1, 2]", "pads": "(1, 0, 1, 0)"},
        ),
    ],
)
def test_request_parameters_define_the_layer(client, system, op, params, encoded_params):
    x = np.abs(X)
    result = client.infer(
        f"{system}.{op}", create_inputs(x=x), parameters=params | encoded_params, request_id="né"
    )
    expected = poolserve.pool(x, poolserve.layer(system, op, **params))
    np.testing.assert_array_equal(result.as_numpy("y"), expected, strict=True)
    response = result.get_response()
    assert (response.id, response.model_name, len(response.outputs)) == ("né", f"{system}.{op}", 1)


def test_requested_outputs_are_returned_in_order_and_can_be_unpooled(client):
    y, indices = poolserve.pool_with_indices(
        X, poolserve.layer("torch", "max_pool2d", kernel_size=2)
    )
    for names in (["indices"], ["indices", "y"]):
        outputs = list(map(triton.InferRequestedOutput, names))
        result = client.infer(inputs=create_inputs(x=X), outputs=outputs, **MAX_POOL)
        assert [output.name for output in result.get_response().outputs] == names
        np.testing.assert_array_equal(result.as_numpy("indices"), indices, strict=True)
    np.testing.assert_array_equal(result.as_numpy("y"), y)
    inputs = create_inputs(indices=indices, y=y)
    result = client.infer("torch.max_unpool2d", inputs, parameters={"kernel_size": 2})
    layer = poolserve.layer("torch", "max_unpool2d", kernel_size=2)
    np.testing.assert_array_equal(result.as_numpy("x"), poolserve.unpool(y, indices, layer))


def test_mask_input_selects_masked_pooling(client, stub):
    mask = np.random.default_rng(0).random((2, 8, 8)) < 0.7
    x = np.where(mask[:, None], X, np.float32("nan"))
    expected = poolserve.pool_masked(x, mask, poolserve.layer("torch", "max_pool2d", kernel_size=2))
    result = client.infer(inputs=create_inputs(mask=mask, x=x), **MAX_POOL)
    np.testing.assert_array_equal(result.as_numpy("y"), expected)
    request = create_typed_request(x, fp32_contents=x.ravel().tolist())
    contents = {"bool_contents": mask.ravel().tolist()}
    request.inputs.add(**describe_input(mask, name="mask", contents=contents))
    np.testing.assert_array_equal(decode_first_output(stub.ModelInfer(request)), expected)
    with pytest.raises(triton.InferenceServerException, match=r"BOOL \[2, 8\].*BOOL \[2, 8, 8\]"):
        client.infer(inputs=create_inputs(x=x, mask=mask[:, 0]), **MAX_POOL)


def test_scheduling_parameters_and_compression_do_not_affect_the_output(client):
    options = {"priority": 2, "timeout": 10**8, "sequence_id": 5, "compression_algorithm": "gzip"}
    result = client.infer(inputs=create_inputs(x=X), **MAX_POOL, **options)
    np.testing.assert_array_equal(result.as_numpy("y"), Y)


def test_empty_batch_has_an_empty_output(stub):
    response = stub.ModelInfer(create_infer_request(X[:0]))
    assert (response.outputs[0].shape, response.raw_output_contents) == ([0, 3, 4, 4], [b""])


@pytest.mark.parametrize(
    ("dtype", "datatype", "contents_field"),
    [
        ("float16", "FP16", None),
        ("bfloat16", "BF16", None),
        ("float32", "FP32", "fp32_contents"),
        ("float64", "FP64", "fp64_contents"),
        ("int8", "INT8", "int_contents"),
        ("uint8", "UINT8", "uint_contents"),
        ("int16", "INT16", "int_contents"),
        ("int32", "INT32", "int_contents"),
        ("int64", "INT64", "int64_contents"),
    ],
)
def test_each_datatype_works_as_raw_and_typed_contents(stub, dtype, datatype, contents_field):
    x = create_random_tensor(1, (1, 3, 24, 24), dtype)
    tensor = {"name": "x", "datatype": datatype, "shape": x.shape}
    requests = [create_infer_request(X, inputs=[tensor], raw_input_contents=[x.tobytes()])]
    if contents_field:
        tensor["contents"] = {contents_field: x.ravel().tolist()}
        requests.append(create_infer_request(X, inputs=[tensor], raw_input_contents=[], id="7"))
    expected = x.reshape(1, 3, 12, 2, 12, 2).max(axis=(3, 5))
    for response in map(stub.ModelInfer, requests):
        assert response.outputs[0].datatype == datatype
        np.testing.assert_array_equal(decode_first_output(response, DTYPES[dtype]), expected)


def create_typed_request(x, **contents):
    inputs = [describe_input(x, contents=contents)]
    return create_infer_request(x, inputs=inputs, raw_input_contents=[])


def test_only_typed_integers_have_a_size_limit(stub):
    x = create_random_tensor(2, (1, 1, 1024, MAX_PARSED_CONTENTS_BYTES // 4096 + 2), "float32")
    response = stub.ModelInfer(create_typed_request(x, fp32_contents=x.ravel().tolist()))
    np.testing.assert_array_equal(decode_first_output(response), poolserve.max_pool(x, 2))
    with pytest.raises(grpc.RpcError, match="in raw_input_contents"):
        stub.ModelInfer(create_typed_request(x.astype(np.int32), int_contents=[-1] * x.size))


def create_unpool_request(indices):
    return create_infer_request(
        Y,
        inputs=[describe_input(Y, name="y"), describe_input(indices, name="indices")],
        raw_input_contents=[Y.tobytes(), indices.tobytes()],
    )


def create_caffe_request(**text_params):
    parameters = {name: {"string_param": text} for name, text in text_params.items()}
    return create_infer_request(X, model_name="caffe.Pooling", parameters=parameters)


SHARED_MEMORY_PARAMETERS = {"shared_memory_region": {"string_param": "region"}}
INVALID_REQUESTS = [
    ("raw_input_contents", create_infer_request(X, raw_input_contents=[X.tobytes()[:-1]])),
    ("raw_input_contents", create_infer_request(X, raw_input_contents=[X.tobytes()] * 2)),
    ("raw_input_contents", create_typed_request(X.astype(np.float16))),
    (
        "contents",
        create_infer_request(X, inputs=[describe_input(X, contents={"fp32_contents": [1]})]),
    ),
    ("fp32_contents", create_typed_request(X, fp32_contents=[1, 2])),
    ("fp32_contents", create_typed_request(X, fp64_contents=X.ravel().tolist())),
    ("int_contents", create_typed_request(X.astype(np.int8), int_contents=[128] * X.size)),
    ("datatype", create_infer_request(X.astype(np.uint16))),
    ("datatype", create_infer_request(X > 0)),
    ("shape", create_infer_request(X, inputs=[describe_input(X, shape=[-1, 3, 8, 8])])),
    ("inputs", create_infer_request(X, inputs=[describe_input(X, name="INPUT0")])),
    ("inputs", create_infer_request(X, inputs=[describe_input(X)] * 2)),
    ("inputs", create_infer_request(X, inputs=[{}] * 500, raw_input_contents=[])),
    ("inputs", create_infer_request(X, inputs=[], raw_input_contents=[])),
    ("outputs", create_infer_request(X, outputs=[{"name": "OUTPUT0"}])),
    ("outputs", create_infer_request(X, outputs=[{"name": "y"}] * 2)),
    ("indices", create_unpool_request(np.zeros(Y.shape, np.float64))),
    ("indices", create_unpool_request(np.zeros((3, 2, 4, 4), np.int64))),
    ("indices", create_unpool_request(np.full(Y.shape, 64))),
    ("kernel_size", create_infer_request(X, 0)),
    ("kernel_size", create_infer_request(X, parameters={})),
    ("kernel_size", create_infer_request(X, parameters={"kernel_size": {}})),
    ("kernel_size", create_caffe_request(kernel_size="[" * 1000 + "]" * 1000)),
    ("kernel_size", create_caffe_request(kernel_size="[{1}]")),
    ("kernel", create_caffe_request(kernel="3")),
    ("timeout", create_caffe_request(timeout="soon")),
    ("id", create_infer_request(X, id="i" * 5000)),
    ("request", create_infer_request(X, model_name="m" * 5000)),
    ("request", create_infer_request(X, outputs=[{}] * 1500, raw_input_contents=[b""])),
    (
        "shared_memory_region",
        create_infer_request(X, outputs=[{"name": "y", "parameters": SHARED_MEMORY_PARAMETERS}]),
    ),
]


@pytest.mark.parametrize(
    ("field", "infer_request"), INVALID_REQUESTS, ids=[field for field, _ in INVALID_REQUESTS]
)
def test_invalid_request_error_names_the_field(stub, field, infer_request):
    with pytest.raises(grpc.RpcError) as error:
        stub.ModelInfer(infer_request)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert dict(error.value.trailing_metadata())["poolserve-error-field"] == field
    assert field in error.value.details()


@pytest.mark.parametrize(
    ("name", "version", "expected_message"),
    [
        ("resnet", "", "neither SYSTEM.OP nor a name in --models"),
        ("torch.max_pol2d", "", "did you mean max_pool2d"),
        ("torch.max_pool2d", "2", "the only version is 1"),
    ],
)
def test_unknown_model_is_not_found(server, client, name, version, expected_message):
    initial_count = server.get_metric("requests_total", code="NOT_FOUND")
    for call in (
        lambda: client.infer(name, create_inputs(x=X), version),
        lambda: client.get_model_metadata(name, version),
    ):
        with pytest.raises(triton.InferenceServerException, match=expected_message) as error:
            call()
        assert error.value.status() == "StatusCode.NOT_FOUND"
    assert server.get_metric("requests_total", code="NOT_FOUND") == initial_count + 2


def test_mutated_requests_are_rejected_or_decoded_as_protobuf_does(server):
    x, rng, codes = X[:1, :1, :2, :2], random.Random(0), set()
    requests = [
        create_infer_request(x, id="7"),
        create_typed_request(x, fp32_contents=[1, 2, 4, 3]),
    ]
    messages = [request.SerializeToString() for request in requests]
    with grpc.insecure_channel(server.address) as channel:
        call_infer = channel.unary_unary(f"/{SERVICE_NAME}/ModelInfer")
        for message in [mutate_message(rng, rng.choice(messages)) for _ in range(1500)]:
            try:
                response = call_infer(message)
            except grpc.RpcError as error:
                codes.add(error.code().name)
            else:
                codes.add("OK")
                parsed = inference_pb2.ModelInferRequest.FromString(message)
                parsed.DiscardUnknownFields()
                assert response == call_infer(parsed.SerializeToString())
    assert codes == {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}


def test_async_infer_calls_back(client):
    results = queue.SimpleQueue()
    client.async_infer(
        inputs=create_inputs(x=X), callback=lambda result, error: results.put(result), **MAX_POOL
    )
    np.testing.assert_array_equal(results.get(timeout=30).as_numpy("y"), Y)


def test_stream_answers_in_order_and_survives_a_failed_request(client):
    large_x = create_random_tensor(3, (8, 64, 96, 96), "float32")  # It completes after the rest.
    inputs = [X, large_x, X[:, :, :1, :1], *[X + offset for offset in range(50)]]
    results = []
    client.start_stream(lambda result, error: results.append(error or result))
    for index, x in enumerate(inputs):
        client.async_stream_infer(inputs=create_inputs(x=x), request_id=str(index), **MAX_POOL)
    client.stop_stream()
    assert isinstance(results[2], triton.InferenceServerException)
    for index, (x, result) in enumerate(zip(inputs, results, strict=True)):
        if index != 2:
            response = result.get_response()
            assert response.id == str(index)
            assert response.parameters["triton_final_response"].bool_param
            np.testing.assert_array_equal(result.as_numpy("y"), poolserve.max_pool(x, 2))


def test_stream_error_has_the_request_id(stub):
    requests = [
        create_infer_request(X, 0, id="rejected"),
        create_unpool_request(np.full(Y.shape, 64)),
    ]
    requests[1].id = "failed"
    rejected, failed = stub.ModelStreamInfer(iter(requests))
    assert (rejected.infer_response.id, failed.infer_response.id) == ("rejected", "failed")
    assert "kernel_size=0" in rejected.error_message and "indices" in failed.error_message


def test_asyncio_client_infers_and_streams(server):
    requests = [{"inputs": create_inputs(x=X + offset), **MAX_POOL} for offset in range(8)]

    async def generate_requests():
        for request in requests:
            yield request

    async def call_server():
        async with triton_asyncio.InferenceServerClient(server.address) as client:
            assert await client.is_model_ready("torch.max_pool2d")
            results = await asyncio.gather(*[client.infer(**request) for request in requests])
            return results + [
                result async for result, _ in client.stream_infer(generate_requests())
            ]

    outputs = [result.as_numpy("y") for result in asyncio.run(call_server())]
    np.testing.assert_array_equal(outputs, [Y + offset for offset in range(8)] * 2)


def test_health_and_reflection_include_the_service(server):
    with grpc.insecure_channel(server.address) as channel:
        request = health_pb2.HealthCheckRequest(service=SERVICE_NAME)
        health = health_pb2_grpc.HealthStub(channel).Check(request)
        assert health.status == health.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        service_names = database.get_services()
        assert SERVICE_NAME in service_names
        pool = DescriptorPool(database)
        assert all(pool.FindServiceByName(name).methods for name in service_names)


def test_proto_is_a_subset_of_tritons():
    def check_message(message):
        expected = service_pb2.DESCRIPTOR.pool.FindMessageTypeByName(message.full_name)
        for field in message.fields:
            expected_field = expected.fields_by_name[field.name]
            assert (field.number, field.type) == (expected_field.number, expected_field.type)
        for nested_message in message.nested_types:
            check_message(nested_message)

    for message in inference_pb2.DESCRIPTOR.message_types_by_name.values():
        check_message(message)
    assert set(inference_pb2.DataType.items()) <= set(model_config_pb2.DataType.items())


@pytest.mark.parametrize("step", [1, -1])
def test_proto_loads_with_tritonclient_in_either_order(step):
    modules = ["tritonclient.grpc", "poolserve.service.worker"][::step]
    subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"], check=True)
