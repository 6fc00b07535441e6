"""Sums and powers are right wherever the dtype can hold the result, in any floating-point mode."""

import contextlib
import ctypes
import ctypes.util
import platform
from decimal import Decimal

import numpy as np
import pytest

import poolserve
from poolserve import Descriptor, Quantization
from poolserve.engine.cpu import CpuBackend
from poolserve.kernels import planner
from poolserve.local import Local
from poolserve_client.core.dtypes import DTYPES
from support.backends import CpuRunner, EmulatedGpuRunner, GpuRunner
from support.random_cases import create_random_tensor

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-6, "float64": 1e-13}
GEOMETRIES = {
    "2x2 planar": ((2, 2, 6, 8), {"window": 2}),
    "odd planar": ((1, 2, 7, 9), {"window": (2, 4), "stride": 1}),
    "channels last": ((1, 4, 6, 8), {"window": 2, "layout": "NHWC"}),
    "global": ((2, 1, 6, 6), {}),
    "split reduction": ((1, 1, 40, 50), {}),
}


@pytest.fixture(
    scope="module",
    params=[CpuRunner, EmulatedGpuRunner, pytest.param(GpuRunner, marks=pytest.mark.gpu)],
)
def runner(request):
    return request.param()


@pytest.fixture(autouse=True)
def split_small_planes(monkeypatch):
    monkeypatch.setattr(planner, "CPU_SPLIT_ELEMENTS", 64)
    monkeypatch.setattr(planner, "GPU_PLANAR_SPLIT_LENGTH", 128)


def assert_close(actual, expected, dtype):
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize(
    ("dtype", "value"), [("float32", 3e38), ("bfloat16", 3e38), ("float64", 1.5 * 2.0**1023)]
)
def test_average_of_huge_values(runner, geometry, dtype, value):
    shape, fields = GEOMETRIES[geometry]
    pooling, x = Descriptor(reduction="average", **fields), np.full(shape, value, DTYPES[dtype])
    assert_close(runner.pool(x, pooling), float(x.flat[0]), dtype)
    for axis in (1, 2) if "layout" in fields else (2, 3):
        signs = 1 - 2 * (np.indices(shape)[axis] % 2)
        assert not runner.pool((x * signs).astype(x.dtype), pooling).any()


@pytest.mark.parametrize("geometry", ["2x2 planar", "channels last", "split reduction"])
@pytest.mark.parametrize(
    ("dtype", "p", "values"),
    [
        ("float32", 50, (10, 1e-3)),
        ("float32", 10, (1e-6,)),
        ("float32", 2, (1e30, 1e-25, 1e-40)),
        ("float32", -3.5, (1e20, 1e-20)),
        ("float16", 20, (100, 1e-3)),
        ("float64", 3, (1e200, 1e-200)),
    ],
)
def test_power_mean_of_a_constant_is_that_constant(runner, geometry, dtype, p, values):
    shape, fields = GEOMETRIES[geometry]
    for value in values:
        x = np.full(shape, value, dtype)
        y = runner.pool(x, Descriptor(reduction="power_mean", p=p, **fields))
        assert_close(y, float(x.flat[0]), dtype)


@pytest.mark.parametrize(
    ("dtype", "p", "scale"),
    [("float32", 2, 1e25), ("float32", 2, 1e-30), ("float32", 50, 1e9), ("float64", 3, 1e-200)],
)
def test_norm_and_gradient_match_decimal_arithmetic(runner, dtype, p, scale):
    x = (np.array([[[1, -1.02, 0.99, 0, 1.01]]]) * scale).astype(dtype)
    pooling, elements = (
        Descriptor(reduction="lp", p=p, window=4, stride=1),
        [Decimal(float(each)) for each in x.flat],
    )
    expected_y, expected_gradient = [], np.zeros(5)
    for start in range(2):
        norm = sum(abs(each) ** p for each in elements[start : start + 4]) ** (Decimal(1) / p)
        expected_y.append(float(norm))
        for index in range(start, start + 4):
            slope = (abs(elements[index]) / norm) ** (p - 1)
            expected_gradient[index] += float(slope.copy_sign(elements[index]))
    assert_close(runner.pool(x, pooling).ravel(), expected_y, dtype)
    assert_close(
        runner.pool_backward(x, np.ones((1, 1, 2), dtype), pooling).ravel(),
        expected_gradient,
        dtype,
    )


def test_clamp_does_not_hide_an_overflow(runner):
    x = np.float32([[[3e38, 3e38, -3e38, -3e38, 3e38, 3e38, 3e38, 3e38]]])
    pooling = Descriptor(reduction="average", window=4, clamp=(-6, 6))
    assert runner.pool(x, pooling).tolist() == [[[0, 6]]]


def test_integer_power_mean(runner):
    pooling = {"reduction": "power_mean", "p": 200, "window": 2}
    assert runner.pool(np.int32([[[10**6] * 2]]), Descriptor(**pooling)).item() == 10**6
    quantized = Descriptor(**pooling, quantization=Quantization(input_scale=0.5))
    assert runner.pool(np.int8([[[100, 100]]]), quantized).item() == 100


@pytest.mark.parametrize(
    "fields", [{"reduction": "average"}, {"reduction": "l2"}, {"reduction": "lp", "p": 9}]
)
def test_range_error_changes_no_bit_of_another_sample(runner, fields):
    pooling = Descriptor(window=3, stride=1, **fields)
    x = np.maximum(create_random_tensor(0, (2, 2, 12, 12), "float32", special=True), 0)
    x[0, 1] *= 1e-14
    x[1] = 3e38
    assert runner.pool(x, pooling)[:1].tobytes() == runner.pool(x[:1], pooling).tobytes()
    x, grad_y = np.nan_to_num(x, posinf=1), create_random_tensor(1, (2, 2, 10, 10), "float32")
    x[0, 1] *= 1e14
    alone = runner.pool_backward(x[:1], grad_y[:1], pooling)
    assert runner.pool_backward(x, grad_y, pooling)[:1].tobytes() == alone.tobytes()


@pytest.mark.parametrize(
    "fields",
    [*({"reduction": name} for name in ("max", "average", "l2")), {"reduction": "lp", "p": 2.5}],
)
@pytest.mark.parametrize("variant", ["generic", "specialize_window", "specialize_shape"])
def test_ordinary_input_runs_no_fallback_kernel(fields, variant):
    runner, x = (
        CpuRunner(variant),
        np.maximum(create_random_tensor(0, (2, 3, 12, 12), "float32"), 0),
    )
    runner.pool(x, Descriptor(window=2, **fields))
    assert runner.cpu.kernels.compile_count == 1


@contextlib.contextmanager
def set_mxcsr_bits(bits):
    """Change this thread's mode through glibc's fenv_t, whose eighth word is MXCSR."""
    libm, environment = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    original = environment[7]
    environment[7] |= bits
    libm.fesetenv(environment)
    try:
        yield
        libm.fegetenv(environment)
        assert environment[7] & bits == bits, "the call did not restore the caller's mode"
    finally:
        environment[7] = original
        libm.fesetenv(environment)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or platform.libc_ver()[0] != "glibc", reason="it sets MXCSR"
)
@pytest.mark.parametrize("bits", [0x8040, 0x6000], ids=["flush to zero", "round toward zero"])
@pytest.mark.parametrize("reduction", ["max", "average", "l2"])
def test_callers_float_mode_changes_no_bit(bits, reduction):
    api, pooling = Local(), Descriptor(reduction=reduction, window=3)
    api.cpu = CpuBackend(2, bytes_per_thread=1)
    x = create_random_tensor(0, (2, 4, 30, 30), "float32")
    x[0] *= 1e-40
    with set_mxcsr_bits(bits):
        y = api.pool(x, pooling)
    assert y.tobytes() == poolserve.pool(x, pooling).tobytes()
