"""The local API: its defaults, its errors, threads, and the kernel cache."""

import concurrent.futures
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import strategies as st

import poolserve
from poolserve import Descriptor, InvalidArgumentError, Quantization
from poolserve.engine import cache, cpu
from poolserve.local import Local
from poolserve_client.arrays import as_host_array
from poolserve_client.job import Operation
from support.random_cases import create_random_tensor, for_examples, jobs

ROW = np.array([[[1, 5, 2, 4, 3]]], np.float32)
X = create_random_tensor(0, (2, 3, 8, 8), "float32")
MAX = Descriptor(reduction="max", window=2)


def create_local(thread_count):
    local = Local()
    local.cpu = cpu.CpuBackend(thread_count, bytes_per_thread=1)
    return local


@pytest.mark.parametrize(
    ("operation", "arguments", "expected"),
    [
        ("max_pool", {"window": 2}, [5, 4]),
        ("max_pool", {"window": 2, "rounding": "CEIL"}, [5, 4, 3]),
        ("max_pool", {"window": [2], "stride": np.int64(1), "dilation": 2}, [2, 5, 3]),
        ("max_pool", {"output_size": 2, "clamp": [0, 4.5]}, [4.5, 4]),
        ("avg_pool", {}, [3]),
        ("avg_pool", {"window": 2, "padding": [(1, 0)]}, [1, 3.5, 3.5]),
        ("avg_pool", {"window": 2, "padding": "Same", "count_padding": True}, [3, 3, 1.5]),
        ("avg_pool", {"window": 2, "divisor": 4}, [1.5, 1.5]),
        ("l2_pool", {"window": 2, "layout": "ncw"}, np.sqrt([13, 10])),
        ("lp_pool", {"window": 2}, np.sqrt([26, 20])),
        ("lp_pool", {"window": 1, "stride": 3, "padding": 1, "p": np.inf}, [0, 2, 0]),
        ("lp_pool", {"window": 2, "p": 1}, [6, 6]),
    ],
)
def test_operations_match_worked_examples(operation, arguments, expected):
    y = getattr(poolserve, operation)(ROW, **arguments)
    np.testing.assert_array_equal(y, np.array([[expected]], np.float32), strict=True)


@pytest.mark.parametrize("p", [0.3, 1.5, 2.5, -1.5, 17, 33.3])
@pytest.mark.parametrize(("dtype", "decades"), [("float32", 1), ("float64", 8)])
def test_general_powers_are_accurate(p, dtype, decades):
    x = np.logspace(-decades, decades, 2000).astype(dtype).reshape(1, 1, -1)
    exact = (x.astype(np.longdouble).reshape(-1, 2) ** np.longdouble(p)).sum(1) ** np.longdouble(
        1 / p
    )
    y = poolserve.lp_pool(x, 2, p=p).ravel()
    np.testing.assert_allclose(y, exact, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("arguments", "field", "expected_text"),
    [
        ({"window": 0}, "window", "window=0"),
        ({"window": 9}, "window", "window=9"),
        ({"window": 2.5}, "window", "window=2.5"),
        ({"window": True}, "window", "window=True"),
        ({"window": (2, 2, 2)}, "window", "(2, 2, 2)"),
        ({"window": 2, "stride": (1, 0)}, "stride", "stride=0"),
        ({"window": 2, "padding": -1}, "padding", "padding=-1"),
        ({"window": 2, "padding": (1, 1, 1, 1)}, "padding", "(1, 1, 1, 1)"),
        ({"window": 2, "rounding": "cel"}, "rounding", "did you mean ceil?"),
        ({"window": 2, "layout": "NCDHW"}, "shape", "(2, 3, 8, 8)"),
        ({"stride": 2}, "stride", "without a window"),
        ({"window": 2, "clamp": (2, 1)}, "clamp", "(2, 1)"),
        ({"window": 2, "quantization": Quantization(input_scale=1)}, "quantization", "float32"),
        ({"window": 2, "device": "tpu"}, "device", "'tpu'"),
        ({"window": 2, "out": np.empty((2, 3, 4, 5), np.float32)}, "out", "(2, 3, 4, 5)"),
        ({"window": 2, "out": np.empty((2, 3, 4, 4))}, "out", "float64"),
        ({"window": 2, "out": np.broadcast_to(np.float32(0), (2, 3, 4, 4))}, "out", "writable"),
    ],
)
def test_error_names_the_field_and_the_value(arguments, field, expected_text):
    with pytest.raises(InvalidArgumentError) as error:
        poolserve.max_pool(X, **arguments)
    assert error.value.field == field
    assert expected_text in str(error.value)
    assert pickle.loads(pickle.dumps(error.value)).field == field


@pytest.mark.parametrize("x", [X.astype(complex), X > 0, X[0, 0], "text", None, [[[1], [1, 2]]]])
def test_non_tensor_input_is_rejected(x):
    with pytest.raises(InvalidArgumentError):
        poolserve.max_pool(x, 2)


def test_out_may_be_dense_strided_or_part_of_the_input():
    expected = poolserve.max_pool(X, 3, stride=1, padding=1)
    x = X.copy()
    for out in (np.empty_like(X), np.empty((2, 3, 8, 16), np.float32)[..., ::2], x):
        assert poolserve.max_pool(x, 3, stride=1, padding=1, out=out) is out
        np.testing.assert_array_equal(out, expected)


def test_dlpack_producer_is_read_without_a_copy():
    class Producer:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    assert np.shares_memory(as_host_array("x", Producer()), X)
    np.testing.assert_array_equal(poolserve.pool(Producer(), MAX), poolserve.pool(X, MAX))


def test_dlpack_producer_is_written_as_out():
    out = np.zeros((2, 3, 4, 4), np.float32)

    class Producer:
        __dlpack__, __dlpack_device__ = out.__dlpack__, out.__dlpack_device__

    poolserve.pool(X, MAX, out=Producer())
    np.testing.assert_array_equal(out, poolserve.pool(X, MAX))


@pytest.mark.parametrize("index", [-1, 64, 2**40, -(2**63)])
def test_unpool_checks_its_indices(index):
    y, indices = poolserve.pool_with_indices(X, MAX)
    assert poolserve.unpool(y, indices.astype(np.uint16), MAX).shape == X.shape
    indices[1, 2, 3, 3] = index
    with pytest.raises(InvalidArgumentError, match="indices"):
        poolserve.unpool(y, indices, MAX)


@pytest.mark.parametrize("operation", [Operation.POOL, Operation.POOL_BACKWARD])
def test_thread_count_and_batch_size_change_no_bit(operation):
    serial, parallel = (getattr(create_local(count), operation) for count in (1, 3))

    @for_examples(14, jobs(operation), st.booleans())
    def check_job(job, has_special_values):
        inputs = [
            create_random_tensor(
                0, (5, *tensor.shape[1:]), tensor.dtype, special=has_special_values
            )
            for tensor in job.inputs
        ]
        samples = [serial(*(x[i : i + 1] for x in inputs), job.pooling) for i in range(5)]
        assert parallel(*inputs, job.pooling).tobytes() == np.concatenate(samples).tobytes()

    check_job()


def test_thread_pool_supports_concurrent_callers():
    local, expected = create_local(3), poolserve.pool(X, MAX)

    def call(offset):
        return np.array_equal(local.pool(X + offset, MAX), expected + offset)

    with concurrent.futures.ThreadPoolExecutor(3) as callers:
        assert all(callers.map(call, range(5000)))


def test_new_shapes_share_a_kernel_and_hot_shapes_are_specialized():
    local = create_local(1)
    kernels = local.cpu.kernels
    for size in range(20, 30):
        local.max_pool(np.ones((1, size, size, size + 3), np.float32), 3, stride=2, padding=1)
    assert kernels.compile_count == 1
    for _ in range(40):
        local.pool(X, MAX)
        kernels.wait_for_compilation()
    assert kernels.compile_count > 1


def test_kernel_cache_is_bounded_and_eviction_is_safe(monkeypatch):
    monkeypatch.setattr(cache, "MAX_KERNELS", 2)
    local = create_local(1)
    dtypes = ["float32", "float64", "int8", "int16", "int32"] * 20
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda dtype: local.max_pool(ROW.astype(dtype), 2).tolist(), dtypes)
        assert list(results) == [[[[5, 4]]]] * len(dtypes)
    assert len(local.cpu.kernels._code) == 2


def test_compiled_kernel_is_small_and_is_freed():
    code = """if True:
        import psutil, poolserve
        from poolserve.engine.compiler import compile_to_function, get_host_target
        from poolserve.kernels.planner import create_plan, get_program_key
        from poolserve_client.job import Operation, create_job
        job = create_job(Operation.POOL, poolserve.Descriptor(reduction="max"), (1, 1, 8), "int8")
        (launch,), _ = create_plan(get_host_target(), get_program_key(job))
        for count in (1, 1, 40):
            start_bytes, functions = psutil.Process().memory_info().rss, []
            for _ in range(40):
                functions = [compile_to_function(launch.specialize_shape()), *functions][:count]
            print((psutil.Process().memory_info().rss - start_bytes) // 40)
    """
    _, leaked_bytes, retained_bytes = map(
        int, subprocess.check_output([sys.executable, "-c", code]).split()
    )
    assert leaked_bytes < 30_000 and retained_bytes < 200_000


def pool_large_tensor():
    return poolserve.max_pool(np.ones((8, 16, 128, 128), np.float32), 2).sum()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_can_pool():
    expected = pool_large_tensor()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(pool_large_tensor).get(60) == expected


def test_child_forked_while_another_thread_is_in_llvm_can_compile():
    is_locked = threading.Event()

    def hold_llvm_lock():  # As the finalizer of an evicted kernel does.
        with llvm.ffi.lib._lock:
            is_locked.set()
            time.sleep(0.2)

    threading.Thread(target=hold_llvm_lock).start()
    is_locked.wait()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(pool_with_new_backend).get(60) == poolserve.pool(X, MAX).tolist()


def pool_with_new_backend():
    return Local().pool(X, MAX).tolist()


def test_system_without_fork_gets_one_clear_error(monkeypatch):
    monkeypatch.delattr(os, "register_at_fork")
    with pytest.raises(poolserve.DeviceError, match=r"^local pooling is supported on Linux"):
        Local().pool(X, MAX)


def test_importing_loads_only_what_pooling_needs():
    code = "import sys, poolserve; poolserve.max_pool([[[1., 2.]]], 2); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"cupy", "grpc", "ml_dtypes", "click", "onnx"} & set(loaded)


def test_clamp_may_be_open_on_one_side():
    assert poolserve.max_pool([[[-1.0, 9.0]]], 1, clamp=(0, None)).tolist() == [[[0, 9]]]
