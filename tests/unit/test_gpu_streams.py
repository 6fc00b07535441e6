"""Calls on device arrays, through the fake driver: stream order, graph capture, the fast path."""

import numpy as np
import pytest

import poolserve
from poolserve import Descriptor, InvalidArgumentError
from poolserve.engine import gpu_resident
from poolserve.engine.gpu import GpuBackend
from poolserve.local import Local
from support.fake_cuda import FakeCudaDriver, FakeCupyArray, FakeForeignArray, FakeTorchTensor
from support.random_cases import create_random_tensor

MAX = Descriptor(reduction="max", window=2)
X = create_random_tensor(0, (2, 4, 8, 8), "float32")
Y, INDICES = poolserve.pool_with_indices(X, MAX)
INPUTS = {"pool": [X], "pool_backward": [X, Y], "unpool": [Y, INDICES]}
CUPY_STREAM, TORCH_STREAM = 1, 2
CALL_COUNT = 2  # The first call takes the general path, and the second the fast path.

each_operation = pytest.mark.parametrize("operation", INPUTS)
each_column_step = pytest.mark.parametrize("column_step", [1, 2], ids=["dense", "strided"])


@pytest.fixture
def driver():
    driver = FakeCudaDriver()
    driver.cupy_stream, driver.torch_stream = CUPY_STREAM, TORCH_STREAM
    return driver


@pytest.fixture
def api(driver):
    backend = GpuBackend(driver)
    return Local(lambda ordinal: backend)


def create_zeros(driver, like, column_step=1):
    *outer, width = like.shape
    return driver.upload(np.zeros((*outer, width * column_step), like.dtype))[..., ::column_step]


def enqueue_copy(driver, stream, target, source):
    driver.enqueue(stream, lambda: np.copyto(target, source))


def read_on_stream(driver, stream, device_array):
    """Return what an operation queued on `stream` reads, when no other stream is waited for."""
    host_array = np.empty(device_array.shape, device_array.dtype)
    enqueue_copy(driver, stream, host_array, device_array)
    driver.synchronize(stream)
    return host_array


@each_operation
@each_column_step
@pytest.mark.parametrize(
    ("wrap", "stream"), [(FakeTorchTensor, TORCH_STREAM), (lambda array: array, CUPY_STREAM)]
)
def test_call_runs_in_order_on_the_callers_stream(
    api, driver, operation, column_step, wrap, stream
):
    expected = getattr(poolserve, operation)(*INPUTS[operation], MAX)
    for _ in range(CALL_COUNT):
        inputs = [create_zeros(driver, array, column_step) for array in INPUTS[operation]]
        out = create_zeros(driver, expected, column_step)
        for device_array, array in zip(inputs, INPUTS[operation], strict=True):
            enqueue_copy(driver, stream, device_array, array)
        getattr(api, operation)(*map(wrap, inputs), MAX, out=wrap(out))
        enqueue_copy(driver, stream, inputs[0], 0)  # The caller frees the input, and reuses it.
        np.testing.assert_array_equal(read_on_stream(driver, stream, out), expected)
    assert {each for _, each in driver.calls} | {each for each, _ in driver.allocations} == {stream}


@pytest.mark.parametrize("reading_stream", [CUPY_STREAM, TORCH_STREAM])
def test_result_of_a_torch_call_is_readable_on_both_streams(api, driver, reading_stream):
    for _ in range(CALL_COUNT):
        x = create_zeros(driver, X)
        enqueue_copy(driver, TORCH_STREAM, x, X)
        y = api.pool(FakeTorchTensor(x), MAX)
        assert isinstance(y, FakeCupyArray)
        np.testing.assert_array_equal(read_on_stream(driver, reading_stream, y), Y)


def test_mixed_arguments_are_ordered_on_both_streams(api, driver):
    for _ in range(CALL_COUNT):
        x, out = create_zeros(driver, X), create_zeros(driver, Y)
        enqueue_copy(driver, CUPY_STREAM, x, X)
        api.pool(x, MAX, out=FakeTorchTensor(out))
        enqueue_copy(driver, CUPY_STREAM, x, 0)
        driver.synchronize(CUPY_STREAM)
        np.testing.assert_array_equal(read_on_stream(driver, TORCH_STREAM, out), Y)


def test_call_on_another_librarys_array_is_complete_on_return(api, driver):
    for _ in range(CALL_COUNT):
        out = create_zeros(driver, Y)
        api.pool(FakeForeignArray(driver.upload(X)), MAX, out=FakeForeignArray(out))
        np.testing.assert_array_equal(out, Y)


@each_operation
@each_column_step
def test_warm_call_with_out_is_captured(api, driver, operation, column_step):
    expected = getattr(poolserve, operation)(*INPUTS[operation], MAX)
    inputs = [create_zeros(driver, array) for array in INPUTS[operation]]
    out = create_zeros(driver, expected, column_step)

    def call():
        getattr(api, operation)(*map(FakeTorchTensor, inputs), MAX, out=FakeTorchTensor(out))

    call()
    driver.synchronize(TORCH_STREAM)
    driver.allocations.clear()
    with driver.capture(TORCH_STREAM) as replay:
        call()
    for device_array, array in zip(inputs, INPUTS[operation], strict=True):
        device_array[...] = array
    replay()
    np.testing.assert_array_equal(out, expected)
    assert all(is_owned_by_graph for _, is_owned_by_graph in driver.allocations)
    assert api.get_gpu(0).resident._captured_functions


def test_torch_capture_without_out_is_rejected(api, driver):
    x = FakeTorchTensor(driver.upload(X))
    for _ in range(CALL_COUNT):
        with driver.capture(TORCH_STREAM), pytest.raises(InvalidArgumentError, match="capture"):
            api.pool(x, MAX)
        api.pool(x, MAX)
        driver.synchronize(CUPY_STREAM)


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_repeated_call_skips_validation_and_copies(api, driver, monkeypatch, is_channels_last):
    x = driver.upload(X.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    x = x if is_channels_last else driver.upload(X)
    out = FakeTorchTensor(api.pool(x, MAX))
    api.pool(FakeTorchTensor(x), MAX, out=out)
    monkeypatch.setattr(gpu_resident, "prepare_call", None)
    np.testing.assert_array_equal(read_on_stream(driver, CUPY_STREAM, api.pool(x, MAX)), Y)
    assert api.pool(FakeTorchTensor(x), MAX, out=out) is out
    assert out.version == 2
    assert [name for name, _ in driver.calls] == ["launch"] * 4


def test_fast_path_checks_alignment_and_overlap(api, driver):
    x, out = driver.upload(X), create_zeros(driver, Y)
    api.pool(x, MAX, out=out)
    misaligned_x = driver.upload(np.append(np.float32(0), X))[1:].reshape(X.shape)
    misaligned_out = driver.upload(np.append(np.float32(0), 0 * Y))[1:].reshape(Y.shape)
    overlapping_out = x.ravel()[-Y.size :].reshape(Y.shape)
    for source, target in ((misaligned_x, out), (x, misaligned_out), (x, overlapping_out)):
        api.pool(source, MAX, out=target)
        np.testing.assert_array_equal(read_on_stream(driver, CUPY_STREAM, target), Y)
    assert [name for name, _ in driver.calls].count("copy_array") == 3


def test_fast_path_checks_indices(api, driver):
    y = driver.upload(Y)
    api.unpool(y, driver.upload(INDICES), MAX)
    with pytest.raises(InvalidArgumentError, match="indices"):
        api.unpool(y, driver.upload(INDICES + 64), MAX)
