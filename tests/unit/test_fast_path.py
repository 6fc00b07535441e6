"""Repeated local calls, which skip validation, and exponents, which need no compilation."""

import numpy as np
import pytest

import poolserve
from benchmarks.kernels.local_api import create_local_api, warm_up
from poolserve import Descriptor, InvalidArgumentError
from support.backends import CpuRunner
from support.random_cases import create_random_tensor

MAX_POOLING = Descriptor(reduction="max", window=2)
X = create_random_tensor(0, (1, 4, 8, 8), "float32")
API = create_local_api(1)


class DlpackTensor:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def to_channels_last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("convert", [np.array, to_channels_last, DlpackTensor])
@pytest.mark.parametrize("name", ["pool", "pool_with_indices", "pool_backward", "unpool"])
def test_repeated_call_skips_validation_and_keeps_its_result(monkeypatch, convert, name):
    def call_operation(api, x, convert):
        y, indices = CpuRunner().pool_with_indices(x, MAX_POOLING) if name != "pool" else (x, x)
        inputs = {"pool_backward": (x, y), "unpool": (y, indices)}.get(name, (x,))
        return lambda: getattr(api, name)(*map(convert, inputs), MAX_POOLING)

    expected = call_operation(poolserve, -X, np.array)()
    warm_up(API, call_operation(API, X, convert))
    call = call_operation(API, -X, convert)
    monkeypatch.setattr(API, "_run_on_host", None)
    np.testing.assert_equal(call(), expected)


@pytest.mark.parametrize("name", ["pool", "pool_backward"])
def test_repeated_call_checks_out_for_overlap_and_write_access(name):
    other_inputs = (X[..., :4, :4].copy(),) * (name == "pool_backward")
    expected = getattr(poolserve, name)(X, *other_inputs, MAX_POOLING)

    def call_operation(x, out):
        return getattr(API, name)(x, *other_inputs, MAX_POOLING, out=out)

    out = np.empty_like(expected)
    assert warm_up(API, lambda: call_operation(X, out))() is out
    np.testing.assert_array_equal(out, expected)
    buffer = np.concatenate([X.ravel(), X.ravel()])
    x, overlapping_out = (
        buffer[: X.size].reshape(X.shape),
        buffer[100:][: out.size].reshape(out.shape),
    )
    np.testing.assert_array_equal(call_operation(x, overlapping_out), expected)
    out.flags.writeable = False
    with pytest.raises(InvalidArgumentError, match="writable"):
        call_operation(X, out)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exponent_as_an_argument_gives_the_bits_of_a_constant(dtype):
    generic, specialized = CpuRunner(), CpuRunner("specialize_shape")
    x = create_random_tensor(0, (1, 1, 64), dtype)
    for p in (3, 1.5, 2.7, 17, 16, 1 / 3):
        pooling = Descriptor(reduction="lp", window=2, p=p, signed_powers=True)
        for call in (
            lambda api, pooling=pooling: api.pool(x, pooling),
            lambda api, pooling=pooling: api.pool_backward(abs(x), x[..., ::2], pooling),
        ):
            assert call(generic).tobytes() == call(specialized).tobytes()
    compile_count = generic.cpu.kernels.compile_count
    for p in (5, 1.25, 7.5):
        generic.pool(x, Descriptor(reduction="lp", window=2, p=p, signed_powers=True))
    assert generic.cpu.kernels.compile_count == compile_count
