"""Inputs on which other pooling implementations have failed, each with the correct result."""

import numpy as np
import pytest

import poolserve
from poolserve import Descriptor, PoolError, layer
from support import reference
from support.backends import CpuRunner, EmulatedGpuRunner
from support.random_cases import create_random_tensor

RUNNERS = {
    "cpu": CpuRunner(),
    "specialized": CpuRunner("specialize_shape"),
    "emulated-gpu": EmulatedGpuRunner(),
}
each_runner = pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)


def create_ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("pooling", "size", "expected"),
    [
        (layer("torch", "max_pool2d", kernel_size=1, stride=2, ceil_mode=True), 12, 6),
        (layer("caffe", "Pooling", kernel_size=1, stride=2), 12, 7),
        (layer("paddle", "max_pool2d", kernel_size=1, stride=2, ceil_mode=True), 12, 7),
        (layer("torch", "max_pool2d", kernel_size=2, stride=2, padding=1, ceil_mode=True), 5, 3),
    ],
)
def test_ceil_mode_output_size_follows_the_system(pooling, size, expected):
    assert poolserve.pool(create_ones(1, 1, size, size), pooling).shape == (
        1,
        1,
        expected,
        expected,
    )


def test_average_counts_padding_but_not_overhang():
    x = np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)
    pooling = layer("torch", "avg_pool2d", kernel_size=3, stride=2, padding=1, ceil_mode=True)
    assert poolserve.pool(x, pooling)[0, 0, -1].tolist() == [4.5, 7.5, 4]
    caffe = layer("caffe", "Pooling", pool="AVE", kernel_size=4, stride=2)
    assert poolserve.pool(create_ones(1, 1, 4, 5), caffe).ravel().tolist() == [1, 1]


def test_max_never_selects_dilated_same_padding():
    params = {"kernel_shape": [3, 3], "strides": [2, 2], "dilations": [2, 2]}
    y = poolserve.pool(
        -create_ones(1, 1, 5, 7), layer("onnx", "MaxPool", auto_pad="SAME_UPPER", **params)
    )
    assert y.tolist() == [[[[-1] * 4] * 3]]


@each_runner
@pytest.mark.parametrize("nan", ["propagate", "ignore"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ((1, 1, 3, 37), {"window": 3, "stride": 2, "padding": 1}),
        ((1, 1, 2, 3), {"window": 1}),
        ((1, 1, 3, 21), {}),
        ((1, 3, 3, 9), {"window": 2, "stride": 1, "padding": 1, "layout": "NHWC"}),
    ],
)
def test_max_applies_its_nan_rule_at_every_position(runner, nan, dtype, shape, fields):
    pooling = Descriptor(reduction="max", nan=nan, **fields)
    finite_x = create_random_tensor(0, shape, dtype)
    for index in range(finite_x.size):
        x = finite_x.copy()
        x.flat[index] = np.nan
        np.testing.assert_array_equal(runner.pool(x, pooling), reference.pool(x, pooling))
        _, indices = runner.pool_with_indices(x, pooling)
        np.testing.assert_array_equal(indices, reference.compute_indices(x, pooling))


@each_runner
@pytest.mark.parametrize(
    ("count_padding", "expected"),
    [(True, [0, 0, np.nan, -1, 0]), (False, [-np.inf, np.nan, np.nan, -1, -1])],
)
def test_max_prefers_counted_padding_to_an_ignored_nan(runner, count_padding, expected):
    fields = {"window": 2, "stride": 1, "padding": [(2, 1)], "count_padding": count_padding}
    x = np.float32([[[np.nan, np.nan, -1]]])
    y = runner.pool(x, Descriptor(reduction="max", nan="ignore", **fields))
    np.testing.assert_array_equal(y.ravel(), expected)


@each_runner
def test_gradient_tile_reads_only_in_bounds_elements(runner):
    pooling = Descriptor(reduction="max", window=2, padding="same", gradient="all_ties")
    grad_x = runner.pool_backward(create_ones(1, 1, 3, 1), np.float32([[[[2], [3]]]]), pooling)
    assert grad_x.ravel().tolist() == [2, 2, 3]


@each_runner
def test_argmax_of_negative_infinity_is_in_bounds(runner):
    pooling = Descriptor(reduction="max", window=3, stride=2, padding=1)
    y, indices = runner.pool_with_indices(create_ones(1, 1, 4, 4) * -np.inf, pooling)
    assert (y == -np.inf).all()
    assert indices.ravel().tolist() == [0, 1, 4, 5]


@each_runner
def test_float16_average_accumulates_in_float32(runner):
    assert runner.avg_pool(create_ones(1, 1, 64, 64, dtype=np.float16)).item() == 1


@each_runner
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((1, 1, 5000, 4001), "NCHW"), ((1, 1_000_003, 3), "NWC"), ((1, 300, 300, 24), "NHWC")],
)
def test_long_average_of_a_constant_is_that_constant(runner, shape, layout):
    y = runner.avg_pool(np.full(shape, 0.1, np.float32), layout=layout)
    np.testing.assert_allclose(y, np.float32(0.1), rtol=2 * np.finfo(np.float32).eps)


@each_runner
@pytest.mark.parametrize("outlier", [1e9, np.inf, np.nan])
@pytest.mark.parametrize("channels", [1, 16])
def test_outlier_affects_only_its_own_windows(runner, outlier, channels):
    x = create_ones(1, 90, 200, channels)
    x[0, 40, 100] = outlier
    y = runner.avg_pool(x, 31, stride=1, layout="NHWC")
    assert (y[0, 10:41, 70:101] != 1).all()
    y[0, 10:41, 70:101] = 1
    assert (y == 1).all()


@each_runner
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
@pytest.mark.parametrize("size", [3, 11, 300])
def test_integer_averages_do_not_overflow(runner, dtype, size):
    for extreme in (np.iinfo(dtype).min, np.iinfo(dtype).max):
        assert runner.avg_pool(np.full((1, 1, size, size), extreme, dtype)).item() == extreme


@each_runner
@pytest.mark.parametrize("size", [2**31 - 1, 2**31, 2**32 + 1, 2**61])
@pytest.mark.parametrize("layout", ["NCW", "NWC"])
def test_huge_dilation_and_padding_read_only_the_tensor(runner, size, layout):
    x = create_random_tensor(0, (1, 9, 9), "float32")
    try:
        y = runner.max_pool(x, 2, stride=1, dilation=size, padding=[(size, 0)], layout=layout)
        padded = runner.max_pool(x, size + 9, stride=size, padding=size, layout=layout)
    except PoolError:
        assert size == 2**61
        return
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(
        padded, x.max(layout.index("W"), keepdims=True).repeat(2, layout.index("W"))
    )


def test_padding_cannot_exceed_the_output_growth_limit():
    with pytest.raises(poolserve.LimitExceededError, match="4096 times"):
        poolserve.max_pool(create_ones(1, 1, 2), 1, padding=2**31)


def test_max_pool_handles_a_tall_narrow_plane():
    x = np.arange(2 * (2**24 + 1), dtype=np.int32).reshape(1, 1, -1, 2)
    y = poolserve.max_pool(x, 2, rounding="ceil")
    assert y.shape == (1, 1, 2**23 + 1, 1)
    np.testing.assert_array_equal(y[0, 0, :-1, 0], x[0, 0, 1::2, 1])
    assert y[0, 0, -1, 0] == x.max()


@pytest.mark.slow
@pytest.mark.parametrize("runner", [poolserve, RUNNERS["emulated-gpu"]])
def test_offsets_beyond_int32_are_correct(runner):
    x = np.zeros((1, 1, 2**16 + 2, 2**15), np.int8)
    x[0, 0, -1, -3] = 5
    y = runner.max_pool(x, (2, 128))
    assert (y[0, 0, -1, -1], np.count_nonzero(y)) == (5, 1)
    _, indices = runner.pool_with_indices(x, Descriptor(reduction="max"))
    assert indices.item() == x.size - 3
    assert runner.max_pool(x.reshape(-1, 2, 128, 128), 128)[-1].ravel().tolist() == [0, 5]


def test_empty_batch_launches_no_kernel():
    runner = EmulatedGpuRunner()
    assert runner.max_pool(create_ones(0, 3, 8, 8), 2).shape == (0, 3, 4, 4)
    assert runner.gpu.driver.calls == []
    cpu = CpuRunner()
    assert cpu.avg_pool(create_ones(2, 0, 8), 2).shape == (2, 0, 4)
    assert cpu.cpu.kernels.compile_count == 0


@pytest.mark.parametrize(
    "transform_layout",
    [
        lambda x: np.repeat(x, 2, -1)[..., ::2],
        lambda x: x[..., ::-1].copy()[..., ::-1],
        np.asfortranarray,
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: x.astype(">f8"),
        lambda x: x.tolist(),
    ],
    ids=[
        "sliced",
        "reversed",
        "fortran",
        "broadcast",
        "read-only",
        "unaligned",
        "big-endian",
        "list",
    ],
)
def test_array_layout_changes_no_result(transform_layout):
    x = create_random_tensor(0, (1, 3, 9, 21), "float64").repeat(2, 0)
    expected = poolserve.avg_pool(x, 3, stride=2)
    np.testing.assert_array_equal(
        poolserve.avg_pool(transform_layout(x), 3, stride=2), expected, strict=True
    )


@each_runner
@pytest.mark.parametrize(("stride", "dilation"), [(1, 4), (3, 5), (4, 6), (6, 4), (7, 7), (5, 13)])
def test_dilated_gradient_reaches_exactly_the_taps(runner, stride, dilation):
    pooling = Descriptor(reduction="average", window=3, stride=stride, dilation=dilation, padding=2)
    x = create_random_tensor(0, (1, 2, 41, 37), "float64")
    grad_y = reference.pool(x, pooling)
    expected = reference.pool_backward(x, grad_y, pooling)
    np.testing.assert_allclose(runner.pool_backward(x, grad_y, pooling), expected, atol=1e-12)


def test_gradient_with_a_huge_dilation_takes_linear_time():
    """Visiting every window in an element's span would take hours."""
    size = 6_000_000
    x, window = create_ones(1, 1, size), {"window": 2, "stride": 1, "dilation": size // 2}
    grad_y = np.arange(size // 2, dtype=np.float32).reshape(1, 1, -1)
    ties = Descriptor(reduction="max", gradient="all_ties", **window)
    np.testing.assert_array_equal(poolserve.pool_backward(x, grad_y, ties), np.tile(grad_y, 2))
    grad_x = poolserve.pool_backward(x, grad_y, Descriptor(reduction="average", **window))
    np.testing.assert_array_equal(grad_x, np.tile(grad_y, 2) / 2)


def test_gradient_rejects_a_stride_and_dilation_whose_lcm_overflows():
    pooling = Descriptor(reduction="average", window=1, stride=2**40, dilation=2**40 + 1)
    with pytest.raises(PoolError, match="least common multiple"):
        poolserve.pool_backward(create_ones(1, 1, 4), create_ones(1, 1, 1), pooling)


@each_runner
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "index_space", ["plane", "sample", "tensor", "tensor_column_major", "window"]
)
def test_gradient_from_indices_adds_duplicates_and_checks_them(runner, dtype, index_space):
    pooling = Descriptor(
        reduction="max", window=3, stride=1, layout="NHWC", index_space=index_space
    )
    x = create_random_tensor(0, (2, 6, 7, 12), dtype)
    y, indices = poolserve.pool_with_indices(x, pooling)
    grad_x = runner.pool_backward_with_indices(np.ones_like(y), indices, pooling, shape=x.shape)
    np.testing.assert_array_equal(grad_x, reference.pool_backward(x, np.ones_like(y), pooling))
    assert grad_x.max() > 1
    with pytest.raises(PoolError, match="outside its own plane"):
        runner.pool_backward_with_indices(y, indices + 10**6, pooling, shape=x.shape)
