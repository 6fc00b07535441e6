"""Staging, routing and both fallbacks, through the interface of `CudaDriver`."""

import concurrent.futures
import contextlib
import json
import math
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import poolserve
from poolserve import Descriptor, DeviceError, InvalidArgumentError, layer
from poolserve.engine import device_router, gpu_pipeline
from poolserve.engine.cpu import CpuBackend
from poolserve.engine.cuda import CudaDriver
from poolserve.engine.gpu import GpuBackend
from poolserve.service import metrics
from poolserve.service.settings import Settings
from poolserve.service.worker import Worker
from poolserve_client import Client
from poolserve_client.job import Device, Operation, create_job
from poolserve_client.wire import pooling_pb2 as pb
from support.batches import assert_outputs_match_the_cpu, create_requests
from support.fake_cuda import FakeCudaDriver
from support.grpc_helpers import connect_stub, create_max_request, decode_output
from support.random_cases import create_random_tensor
from support.servers import EPHEMERAL_PORT_FLAGS, POOLSERVE_COMMAND, wait_until

MAX = Descriptor(reduction="max", window=2)
X = create_random_tensor(0, (2, 3, 8, 8), "float32")


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def driver(request):
    return FakeCudaDriver() if request.param == "emulated" else CudaDriver(0)


@pytest.mark.parametrize(
    "staging_bytes", [1 << 20, 3000, 900, 16], ids=["merged", "samples", "planes", "slices"]
)
@pytest.mark.parametrize("operation", ["pool", "pool_with_indices", "pool_backward"])
@pytest.mark.parametrize(
    "pooling",
    [
        MAX,
        Descriptor(reduction="max", window=2, layout="NHWC"),
        Descriptor(reduction="max", window=2, index_space="sample"),
        layer("onnx", "MaxPool", kernel_shape=[2, 2], strides=[2, 2]),
    ],
)
def test_batch_gives_each_request_its_own_output(driver, staging_bytes, operation, pooling):
    batch = create_requests(pooling, Operation(operation))
    GpuBackend(driver, staging_bytes).run_batch(batch)
    assert_outputs_match_the_cpu(batch)


def test_chunk_size_changes_no_bit_of_a_sum(driver):
    pooling, outputs = Descriptor(reduction="average", window=3, stride=1, padding=1), set()
    for staging_bytes in (1 << 20, 3000, 900, 16):
        batch = create_requests(pooling)
        GpuBackend(driver, staging_bytes).run_batch(batch)
        outputs.add(b"".join(tensors[-1].tobytes() for _, tensors in batch))
    assert len(outputs) == 1


def test_batch_is_one_copy_in_one_launch_and_one_copy_out():
    backend = GpuBackend(FakeCudaDriver())
    for _ in range(5):
        backend.run_batch(create_requests())
    assert [name for name, _ in backend.driver.calls] == [
        "copy_to_device",
        "launch",
        "copy_to_host",
    ] * 5
    assert backend.driver.pinned_bytes < 2 * gpu_pipeline.STAGING_BYTES


@pytest.mark.parametrize(("request_count", "batch_size"), [(1, 160), (16, 10)])
def test_chunks_overlap_on_all_streams(request_count, batch_size):
    """Each chunk waits until every stream has one queued, so serial chunks would time out."""
    driver, stream_count = FakeCudaDriver(), gpu_pipeline.STREAM_COUNT
    batches = [create_requests(batch_sizes=[batch_size]) for _ in range(request_count)]
    backend = GpuBackend(driver, staging_bytes=10 * batches[0][0][0].nbytes // batch_size)
    barrier, synchronize = threading.Barrier(stream_count, timeout=30), driver.synchronize
    driver.synchronize = lambda stream: (barrier.wait(), synchronize(stream))
    with concurrent.futures.ThreadPoolExecutor(request_count) as threads:
        list(threads.map(backend.run_batch, batches))
    assert [name for name, _ in driver.calls].count("launch") == 16
    assert len({stream for _, stream in driver.calls}) == stream_count
    assert driver.pinned_bytes < stream_count * 12_000
    assert_outputs_match_the_cpu([request for batch in batches for request in batch])


@pytest.mark.parametrize("staging_bytes", [1 << 20, 16])
def test_bad_index_is_reported_from_the_device(driver, staging_bytes):
    y, indices = poolserve.pool_with_indices(X, MAX)
    job, x = create_job(Operation.UNPOOL, MAX, y.shape, "float32"), np.empty_like(X)
    backend = GpuBackend(driver, staging_bytes)
    with pytest.raises(InvalidArgumentError, match="indices"):
        backend.run_batch([(job, [y, indices + 64, x])])
    backend.run_batch([(job, [y, indices, x])])
    np.testing.assert_array_equal(x, poolserve.unpool(y, indices, MAX))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int64"])
def test_unpool_keeps_the_last_of_duplicate_indices(driver, layout, dtype):
    pooling, shape = Descriptor(reduction="max", window=2, layout=layout), (3, 40, 40, 40)
    y = create_random_tensor(0, poolserve.output_shape(shape, pooling), dtype)
    indices = np.random.default_rng(0).integers(0, 50, y.shape)
    job, x = create_job(Operation.UNPOOL, pooling, y.shape, dtype), np.empty(shape, dtype)
    GpuBackend(driver).run_batch([(job, [y, indices, x])])
    np.testing.assert_array_equal(x, poolserve.unpool(y, indices, pooling))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_reciprocal_division_is_correctly_rounded(driver, dtype):
    x = create_random_tensor(0, (1, 1, 4096), dtype, special=True)
    x[0, 0, :4] = [0, -0.0, 1, -1]
    for divisor in (3, 6, 7, 9, 10, -14, 49, 169, 254, 100_003):
        pooling = Descriptor(reduction="average", window=1, divisor=divisor)
        job, y = create_job(Operation.POOL, pooling, x.shape, dtype), np.empty_like(x)
        GpuBackend(driver).run_batch([(job, [x, y])])
        assert y.tobytes() == poolserve.pool(x, pooling).tobytes()


@pytest.mark.parametrize(
    ("break_even_bytes", "expected_device"),
    [(0, Device.AUTO), (1 << 20, Device.AUTO), (math.inf, Device.CPU)],
)
def test_auto_selects_the_faster_device(monkeypatch, break_even_bytes, expected_device):
    def measure_seconds(backend, request):
        if isinstance(backend, CpuBackend):
            return 1
        return 0.5 if request[0].nbytes >= break_even_bytes else 2

    monkeypatch.setattr(device_router, "_measure_seconds", measure_seconds)
    router = device_router.DeviceRouter(CpuBackend(1))
    router.start_gpu(Device.AUTO, lambda: GpuBackend(FakeCudaDriver()))
    assert router.active_device is expected_device
    for nbytes in (64 << 10, 8 << 20):
        assert router.run(create_requests(), nbytes) == (
            "cuda" if nbytes >= break_even_bytes else "cpu"
        )


def test_gpu_that_fails_the_self_test_is_not_used():
    faulty_driver = FakeCudaDriver()
    faulty_driver.launch_kernel = lambda *arguments: None
    router = device_router.DeviceRouter(CpuBackend(1))
    router.start_gpu(Device.AUTO, lambda: GpuBackend(faulty_driver))
    assert (router.gpu, "disagree" in router.detail) == (None, True)
    with pytest.raises(DeviceError, match="disagree"):
        router.start_gpu(Device.CUDA, lambda: GpuBackend(faulty_driver))


def test_server_reruns_failed_gpu_requests_on_the_cpu(capsys):
    driver, recorder = FakeCudaDriver(), metrics.Recorder()
    worker = Worker(Settings(device="cuda"), "127.0.0.1:0", recorder, lambda: GpuBackend(driver))
    worker.start()
    address = f"127.0.0.1:{worker.port}"
    stub = connect_stub(address)

    def get_response_device():
        response = stub.Pool(create_max_request(X))
        np.testing.assert_array_equal(decode_output(response), poolserve.pool(X, MAX))
        return response.device

    try:
        assert get_response_device() == pb.DEVICE_CUDA
        with Client(address) as client:
            client.pool(X, MAX, device="cpu")
            assert client.stats.by_device == {"cpu": 1}
        driver.failure = MemoryError("out of memory")
        assert get_response_device() == pb.DEVICE_CPU
        driver.failure = None
        assert get_response_device() == pb.DEVICE_CUDA
        driver.failure = DeviceError("an illegal memory access")
        assert get_response_device() == pb.DEVICE_CPU
        driver.failure = None
        assert get_response_device() == pb.DEVICE_CPU
        info = stub.GetServerInfo(pb.GetServerInfoRequest())
        assert (info.device, "illegal memory" in info.device_detail) == (pb.DEVICE_CPU, True)
        assert [
            recorder.get(metrics.GPU_FALLBACKS, reason) for reason in ("out_of_memory", "fatal")
        ] == [
            1,
            1,
        ]
        wait_until(lambda: recorder.get(metrics.GPU_WORKERS) == 0)
        assert "an illegal memory access" in capsys.readouterr().out
    finally:
        worker.stop()


def test_device_cuda_without_a_gpu_reports_the_reason(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [*POOLSERVE_COMMAND, "serve", "--device", "cuda", *EPHEMERAL_PORT_FLAGS]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1
    report = json.loads(subprocess.check_output([*POOLSERVE_COMMAND, "doctor", "--json"]))
    assert (report["cuda_works"], line) == (False, f"poolserve: --device cuda: {report['cuda']}")


def test_device_cpu_never_imports_cupy(tmp_path):
    (tmp_path / "cupy.py").write_text("import os; os._exit(7)")
    code = (
        "import ctypes, sys; from poolserve.service import metrics, settings, worker;"
        "row = (ctypes.c_double * metrics.ROW_LENGTH)();"
        "worker.start_worker(settings.Settings(device=sys.argv[1]), '127.0.0.1:0', row, 0).stop()"
    )
    exit_codes = [
        subprocess.call([sys.executable, "-c", code, d], cwd=tmp_path) for d in ("cpu", "auto")
    ]
    assert exit_codes == [0, 7]


def test_servers_that_share_a_socket_directory_use_different_gpus(tmp_path):
    code = """if True:
        import ctypes, pathlib, sys
        from support.fake_cuda import FakeCudaDriver
        from poolserve.service import metrics, settings, worker
        worker.count_gpus = lambda: 2
        worker.CudaDriver = lambda ordinal, _: print(ordinal, flush=True) or FakeCudaDriver()
        row = (ctypes.c_double * metrics.ROW_LENGTH)()
        flags = settings.Settings(device="cuda", socket_dir=pathlib.Path(sys.argv[1]))
        running_worker = worker.start_worker(flags, "127.0.0.1:0", row, 0)
        sys.stdin.read()
        running_worker.stop()
    """
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "cwd": Path(__file__).parents[1],
    }
    with contextlib.ExitStack() as stack:

        def start_server():
            command = [sys.executable, "-c", code, tmp_path]
            server = stack.enter_context(subprocess.Popen(command, **options))
            return server, int(server.stdout.readline())

        (first, first_ordinal), (_, second_ordinal) = start_server(), start_server()
        first.kill()
        first.wait()
        assert [first_ordinal, second_ordinal, start_server()[1]] == [0, 1, 0]
