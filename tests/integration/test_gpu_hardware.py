"""What only a real GPU can show: CUDA arrays, streams, and a server with real faults."""

import concurrent.futures
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import poolserve
from poolserve import Descriptor, InvalidArgumentError
from poolserve_client import Client
from poolserve_client.core.dtypes import DTYPES
from support.random_cases import create_random_tensor
from support.servers import Server

pytestmark = pytest.mark.gpu

TESTS = Path(__file__).parents[1]
MAX = Descriptor(reduction="max", window=2)
X = create_random_tensor(0, (2, 3, 8, 8), "float32")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_cupy_input_gives_a_cupy_result(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        y, indices = poolserve.pool_with_indices(cupy.asarray(X)[..., 1:], MAX)
        restored = poolserve.unpool(y, indices, MAX, shape=(2, 3, 8, 7))
        assert isinstance(restored, cupy.ndarray)
        expected = poolserve.pool_with_indices(X[..., 1:], MAX)
        np.testing.assert_array_equal(y.get(), expected[0])
        np.testing.assert_array_equal(
            restored.get(), poolserve.unpool(*expected, MAX, shape=(2, 3, 8, 7))
        )


def test_fast_path_checks_strides_and_alignment(cupy):
    x = cupy.asarray(X)
    misaligned = cupy.concatenate([cupy.zeros(1, x.dtype), x.ravel()])[1:].reshape(x.shape)
    for array in [x] * 40 + [misaligned, cupy.asfortranarray(x), x[..., ::-1]]:
        y = poolserve.pool(array, MAX)
        np.testing.assert_array_equal(y.get(), poolserve.pool(array.get(), MAX))
        poolserve.pool.__self__.get_gpu().kernels.wait_for_compilation()


def test_out_may_be_strided_or_overlap_the_input(cupy):
    x = cupy.asarray(X)
    for out in (cupy.empty((2, 3, 4, 8), x.dtype)[..., ::2], x.ravel()[:96].reshape(2, 3, 4, 4)):
        poolserve.pool(x, MAX, out=out)
        np.testing.assert_array_equal(out.get(), poolserve.pool(X, MAX))
    with pytest.raises(InvalidArgumentError, match="same device"):
        poolserve.pool(x, MAX, out=np.empty((2, 3, 4, 4), np.float32))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch_tensor_is_read_after_the_work_on_its_stream(dtype):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.rand(8, 64, 128, 128, device="cuda").to(getattr(torch, dtype))
        poolserve.pool(x, MAX)
        torch.cuda._sleep(50_000_000)
        x += 1
        y = poolserve.pool(x, MAX)
        expected = torch.nn.functional.max_pool2d(x, 2).float().cpu().numpy()
    assert y.dtype == DTYPES[dtype]
    np.testing.assert_array_equal(y.get().astype(np.float32), expected)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("column_step", [1, 2], ids=["dense", "strided"])
def test_torch_stream_orders_input_reuse_and_output_reads(torch, column_step):
    x = torch.rand(8, 64, 128, 128, device="cuda")
    expected = torch.nn.functional.max_pool2d(x, 2)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):  # The first call takes the general path.
            out = torch.zeros(8, 64, 64, 64 * column_step, device="cuda")[..., ::column_step]
            torch.cuda._sleep(20_000_000)
            poolserve.pool(x.clone(), MAX, out=out)
            y = poolserve.pool(x.clone(), MAX)
            torch.zeros_like(x)  # It reuses the memory of the inputs.
            assert torch.equal(out, expected)
            assert torch.equal(torch.from_dlpack(y), expected)


@pytest.mark.parametrize("operation", ["pool", "pool_backward", "unpool"])
@pytest.mark.parametrize("column_step", [1, 2], ids=["dense", "strided"])
def test_warm_call_is_captured_in_a_torch_graph(torch, cupy, operation, column_step):
    def create_inputs(seed):
        x = create_random_tensor(seed, (4, 6, 30, 30), "float32")
        y, indices = poolserve.pool_with_indices(x, MAX)
        return {"pool": [x], "pool_backward": [x, y], "unpool": [y, indices]}[operation]

    function, inputs = getattr(poolserve, operation), create_inputs(0)
    *outer, width = function(*inputs, MAX).shape
    out = torch.empty(*outer, width * column_step, device="cuda")[..., ::column_step]
    tensors = [torch.from_numpy(array).cuda() for array in inputs]
    function(*tensors, MAX, out=out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(20):  # Enough calls to start a background compile during the capture.
            function(*tensors, MAX, out=out)
        poolserve.pool.__self__.get_gpu().kernels.wait_for_compilation()
    cupy.get_default_memory_pool().free_all_blocks()
    for seed in (1, 2):
        for tensor, array in zip(tensors, create_inputs(seed), strict=True):
            tensor.copy_(torch.from_numpy(array))
        graph.replay()
        np.testing.assert_array_equal(out.cpu(), function(*create_inputs(seed), MAX))


def test_warm_call_is_captured_in_a_cupy_graph(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.zeros(X.shape, X.dtype), cupy.empty((2, 3, 4, 4), X.dtype)
        poolserve.pool(x, MAX, out=out)
        stream.begin_capture()
        poolserve.pool(x, MAX, out=out)
        graph = stream.end_capture()
        x.set(X)
        graph.launch(stream)
        np.testing.assert_array_equal(out.get(), poolserve.pool(X, MAX))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_channels_last_tensor_is_not_copied(torch, cupy, dtype):
    x = torch.rand(8, 32, 64, 64, device="cuda").to(getattr(torch, dtype))
    x, pool = x.contiguous(memory_format=torch.channels_last), cupy.cuda.MemoryPool()
    expected = torch.nn.functional.max_pool2d(x, 2, return_indices=True)
    with cupy.cuda.using_allocator(pool.malloc):
        results = [poolserve.pool_with_indices(x, MAX) for _ in range(2)]
    assert pool.total_bytes() == sum(array.nbytes for result in results for array in result)
    for result in results:
        assert all(map(torch.equal, map(torch.from_dlpack, result), expected))
    strided = torch.from_dlpack(poolserve.pool(x[..., ::2], MAX))
    assert torch.equal(strided, torch.nn.functional.max_pool2d(x[..., ::2], 2))


def test_autograd_is_not_bypassed_on_the_fast_path(torch):
    x, weight = torch.rand(2, 3, 8, 8, device="cuda"), torch.ones(1, device="cuda").requires_grad_()
    for _ in range(2):
        out = torch.rand(2, 3, 4, 4, device="cuda")
        loss = (weight * out).sum()
        poolserve.pool(x, MAX, out=out)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
        with torch.no_grad():
            poolserve.pool(x.clone().requires_grad_(), MAX)
        with pytest.raises(InvalidArgumentError, match="requires_grad"):
            poolserve.pool(x.clone().requires_grad_(), MAX)


def test_dlpack_producer_and_new_thread_are_supported(cupy):
    x = cupy.asarray(X)

    class Producer:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    for value in (Producer(), x, x):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            y = thread.submit(poolserve.pool, value, MAX).result()
        np.testing.assert_array_equal(y.get(), poolserve.pool(X, MAX))


def test_offsets_beyond_int32_are_correct(cupy):
    sample = create_random_tensor(0, (1, 16, 1024, 1024), "int8")
    x = cupy.zeros((260, *sample.shape[1:]), np.int8)
    x[-1] = cupy.asarray(sample[0])
    y = poolserve.pool(x, MAX)
    np.testing.assert_array_equal(y[-1:].get(), poolserve.pool(sample, MAX))
    assert not y[:-1].any()


def test_server_batches_on_the_gpu_and_survives_out_of_memory():
    tensors = [
        create_random_tensor(seed, (1 + seed % 3, 8, 32, 32), "float32") for seed in range(200)
    ]
    with (
        Server("--device", "cuda", "--gpu-memory-bytes", 256 << 20) as server,
        Client(server.address) as client,
        concurrent.futures.ThreadPoolExecutor(16) as threads,
    ):
        for x, y in zip(tensors, threads.map(lambda x: client.pool(x, MAX), tensors), strict=True):
            np.testing.assert_array_equal(y, poolserve.pool(x, MAX))
        assert client.stats.by_device == {"cuda": 200}
        too_large = np.random.default_rng(0).random((1, 1, 8192, 8192), np.float32)
        for x in (too_large, X):
            np.testing.assert_array_equal(client.pool(x, MAX), poolserve.pool(x, MAX))
        assert client.stats.by_device == {"cuda": 201, "cpu": 1}


def test_router_falls_back_after_a_cuda_error():
    """A failed assertion in a kernel invalidates the context of its own process only."""
    code = """if True:
        import contextlib, cupy
        from poolserve.engine import cpu, cuda, device_router, gpu
        from support.batches import assert_outputs_match_the_cpu, create_requests
        router = device_router.DeviceRouter(cpu.CpuBackend(1), lambda reason, detail: print(reason))
        router.start_gpu(device_router.Device.CUDA, lambda: gpu.GpuBackend(cuda.CudaDriver(0)))
        print(router.run(create_requests(), 1))
        with contextlib.suppress(RuntimeError):
            cupy.ElementwiseKernel("int8 x", "int8 y", "assert(x)")(cupy.zeros(1, "int8")).get()
        for batch in (create_requests(), create_requests()):
            print(router.run(batch, 1))
            assert_outputs_match_the_cpu(batch)
    """
    output = subprocess.check_output([sys.executable, "-c", code], cwd=TESTS, text=True)
    assert output.split() == ["cuda", "fatal", "cpu", "cpu"]
