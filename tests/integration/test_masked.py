"""`pool_masked`, `min_pool` and `sum_pool`, through each interface."""

import grpc
import numpy as np
import pytest

import poolserve
from benchmarks.kernels.local_api import create_local_api, warm_up
from poolserve import Descriptor, InvalidArgumentError
from poolserve.engine.gpu import GpuBackend
from poolserve.local import Local
from poolserve_client import Client
from poolserve_client.wire import pooling_pb2 as pb
from poolserve_client.wire.pooling_pb2_grpc import PoolServiceStub
from support import reference
from support.backends import CpuRunner, EmulatedGpuRunner, GpuRunner
from support.fake_cuda import FakeCudaDriver
from support.random_cases import create_random_tensor
from support.transport_marks import parametrize_transport

TOKEN_MEAN = Descriptor(reduction="average", layout="NWC")
PLANE_MEAN = Descriptor(reduction="average", window=2, empty=0)
each_runner = pytest.mark.parametrize(
    "runner_type", [CpuRunner, EmulatedGpuRunner, pytest.param(GpuRunner, marks=pytest.mark.gpu)]
)


def create_mask(shape):
    return np.random.default_rng(0).random(shape) < 0.6


@each_runner
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reduction": "average"}, [1, np.nan, 5.5]),
        ({"reduction": "average", "empty": 7}, [1, 7, 5.5]),
        ({"reduction": "max", "nan": "ignore"}, [1, -np.inf, 6]),
        ({"reduction": "min"}, [1, np.inf, 5]),
        ({"reduction": "sum"}, [1, 0, 11]),
    ],
    ids=str,
)
def test_fully_masked_window_is_empty(runner_type, fields, expected):
    x = np.array([[[1, np.nan, np.inf, 4, 5, 6]]], np.float32)
    y = runner_type().pool_masked(x, [[1, 0, 0, 0, 1, 1]], Descriptor(window=2, **fields))
    assert y.tobytes() == np.array(expected, np.float32).tobytes()


@each_runner
def test_masked_mean_that_overflows_is_repaired(runner_type):
    x = np.array([[[3e38], [np.nan], [3e38], [1e38]]], np.float32)
    assert runner_type().pool_masked(x, [[1, 0, 1, 0]], TOKEN_MEAN) == np.float32(3e38)


@each_runner
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integer_sum_widens_and_saturates(runner_type, dtype):
    limits = np.iinfo(dtype)
    x = np.repeat(np.array([[[limits.max], [limits.min]]], dtype), 300, axis=2)
    y = runner_type().sum_pool(x)
    assert y.dtype == np.int64
    assert y.ravel().tolist() == [min(300 * limits.max, 2**63 - 1), max(300 * limits.min, -(2**63))]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.ones((2, 6), bool), r"mask=\(2, 6\): must have the shape \(2, 5\)"),
        (np.ones((2, 5, 1), bool), r"mask=\(2, 5, 1\): must have the shape \(2, 5\)"),
        (np.zeros((2, 5), np.float32), "mask='float32': must have the dtype bool"),
    ],
)
def test_invalid_mask_is_rejected(mask, message):
    with pytest.raises(InvalidArgumentError, match=message):
        poolserve.pool_masked(np.ones((2, 5, 3), np.float32), mask, TOKEN_MEAN)


def test_mask_order_and_dtype_change_no_result():
    x, mask = create_random_tensor(0, (2, 9, 6, 6), "float32").round(), create_mask((2, 6, 6))
    expected, api = reference.pool_masked(x, mask, PLANE_MEAN), create_local_api(1)
    channels_last = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    for array in (x, channels_last):
        for each in (mask, np.asfortranarray(mask), mask * 256, mask.tolist()):
            call = warm_up(api, lambda x=array, mask=each: api.pool_masked(x, mask, PLANE_MEAN))
            np.testing.assert_array_equal(call(), expected)


@parametrize_transport
@pytest.mark.parametrize("shape", [(2, 3, 4, 6), (5, 16, 128, 128), (1, 64, 128, 128)])
def test_client_keeps_each_mask_with_its_sample(server, shared_memory, shape):
    x, mask = create_random_tensor(0, shape, "float32"), create_mask((shape[0], *shape[2:]))
    with Client(server.address, shared_memory=shared_memory) as client:
        y = client.pool_masked(x, mask, PLANE_MEAN)
    assert y.tobytes() == poolserve.pool_masked(x, mask, PLANE_MEAN).tobytes()


def test_gpu_pipeline_keeps_each_mask_with_its_sample():
    gpu = GpuBackend(FakeCudaDriver(), staging_bytes=4096)
    api = Local(lambda ordinal: gpu)
    api.get_gpu = lambda: gpu
    for shape in [(5, 3, 8, 8), (2, 40, 8, 8)]:
        x, mask = create_random_tensor(0, shape, "float32").round(), create_mask((shape[0], 8, 8))
        y = api.pool_masked(x, mask, PLANE_MEAN, device="cuda")
        np.testing.assert_array_equal(y, reference.pool_masked(x, mask, PLANE_MEAN))


def test_generated_stub_gets_a_masked_integer_sum(server):
    request = pb.PoolRequest(
        data=bytes([100, 100, 100]),
        second_data=bytes([1, 0, 255]),
        shape=[1, 1, 3],
        dtype=pb.DATA_TYPE_INT8,
        operation=pb.OPERATION_POOL_MASKED,
        pooling=pb.Pooling(reduction=pb.REDUCTION_SUM, layout=pb.LAYOUT_NCW),
    )
    with grpc.insecure_channel(server.address) as channel:
        response = PoolServiceStub(channel).Pool(request)
    assert (response.dtype, response.data) == (pb.DATA_TYPE_INT64, (200).to_bytes(8, "little"))


def test_local_pool_many_takes_different_shapes():
    xs = [np.arange(size, dtype=np.float32).reshape(1, size, 1) for size in (3, 5)]
    assert [y.item() for y in poolserve.pool_many(iter(xs), TOKEN_MEAN)] == [1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("mask_dtype", ["bool", "int64"])
def test_cuda_tensors_take_a_mask(mask_dtype):
    import torch

    x, mask = create_random_tensor(0, (4, 37, 48), "float32"), create_mask((4, 37))
    tensors = [torch.from_numpy(array).cuda() for array in (x, mask.astype(mask_dtype))]
    for _ in range(2):
        y = poolserve.pool_masked(*tensors, TOKEN_MEAN).get()
        np.testing.assert_allclose(y, reference.pool_masked(x, mask, TOKEN_MEAN), atol=1e-6)


@pytest.mark.live
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_masked_pooling_matches_sentence_transformers(mode):
    from benchmarks.kernels import embeddings

    tokens, mask = embeddings.embed_tokens(embeddings.create_sentences(32, 40))
    assert 0 < mask.float().mean() < 0.9
    y = poolserve.pool_masked(
        tokens, mask, Descriptor(reduction=mode.replace("mean", "average"), layout="NWC")
    )
    expected = embeddings.create_baseline_call(tokens, mask, mode)()
    np.testing.assert_allclose(y[:, 0], expected, rtol=0, atol=1e-6)
