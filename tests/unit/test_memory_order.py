"""A tensor whose memory has the channel axis elsewhere than its shape is pooled without a copy."""

import tracemalloc

import numpy as np
import pytest

import poolserve
from poolserve import Descriptor
from poolserve.engine.gpu import GpuBackend
from poolserve.local import Local
from support.fake_cuda import FakeCudaDriver
from support.random_cases import create_random_tensor

LAYOUTS = [
    ("NCHW", (2, 5, 7, 6), 1, -1),
    ("CW", (4, 9), 0, -1),
    ("NDHWC", (2, 4, 5, 6, 3), -1, 1),
]


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def run(request):
    """Return a function that runs an operation on host arrays, and keeps their strides."""
    backend = GpuBackend(driver := FakeCudaDriver())
    api = Local(lambda ordinal: backend)

    def run_on_gpu(operation, *arguments, **keywords):
        arguments = [*map(upload, arguments[:-1]), arguments[-1]]
        result = getattr(api, operation)(*arguments, **keywords)
        driver.synchronize(0)
        return result

    def upload(array):
        order = np.argsort(array.strides)[::-1]
        return driver.upload(array.transpose(order)).transpose(np.argsort(order))

    def run_on_cpu(operation, *arguments, **keywords):
        return getattr(api, operation)(*arguments, **keywords)

    return run_on_gpu if request.param == "gpu" else run_on_cpu


def move_channels_in_memory(array, axis, memory_axis):
    return np.moveaxis(np.moveaxis(array, axis, memory_axis).copy(), memory_axis, axis)


@pytest.mark.parametrize(("layout", "shape", "axis", "memory_axis"), LAYOUTS)
@pytest.mark.parametrize("index_space", ["plane", "sample", "tensor_column_major"])
def test_memory_order_changes_no_result(run, layout, shape, axis, memory_axis, index_space):
    pooling = Descriptor(reduction="max", window=2, layout=layout, index_space=index_space)
    x = create_random_tensor(0, shape, "float32")
    y, indices = poolserve.pool_with_indices(x, pooling)
    for operation, first, others, keywords in [
        ("pool", x, [], {}),
        ("pool_with_indices", x, [], {}),
        ("pool_backward", x, [y], {}),
        ("unpool", y, [indices], {"shape": shape}),
        ("pool_backward_with_indices", y, [indices], {"shape": shape}),
        ("unpool_backward", x, [indices], {}),
    ]:
        expected = getattr(poolserve, operation)(first, *others, pooling, **keywords)
        moved = move_channels_in_memory(first, axis, memory_axis)
        np.testing.assert_equal(run(operation, moved, *others, pooling, **keywords), expected)


@pytest.mark.parametrize("out_order", [None, "same", "other"])
def test_channels_last_input_is_not_copied(out_order):
    x = create_random_tensor(0, (2, 16, 64, 64), "float32")
    expected, moved = poolserve.avg_pool(x, 4), move_channels_in_memory(x, 1, -1)
    out = {"same": move_channels_in_memory(0 * expected, 1, -1), "other": 0 * expected}.get(
        out_order
    )
    poolserve.avg_pool(moved, 4)
    tracemalloc.start()
    y = poolserve.avg_pool(moved, 4, out=out)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < x.nbytes // 2
    assert out is None or y is out
    np.testing.assert_allclose(y, expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("shape", [(2, 5, 9), (2, 5, 3, 4)])
def test_global_pooling_without_spatial_axes_takes_either_order(shape):
    pooling = Descriptor(reduction="max", keep_dims=False)
    x = create_random_tensor(0, shape, "float32")
    expected = x.reshape(2, 5, -1).max(-1)
    for array in (x, np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)):
        y, indices = poolserve.pool_with_indices(array, pooling)
        np.testing.assert_array_equal(y, expected, strict=True)
        grad_x = poolserve.pool_backward_with_indices(y, indices, pooling, shape=shape)
        np.testing.assert_array_equal(grad_x, poolserve.pool_backward(array, y, pooling))
        np.testing.assert_array_equal(grad_x.reshape(2, 5, -1).sum(-1), expected)
