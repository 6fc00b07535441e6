"""Values that compare equal (True and 1, 0.0 and -0.0) do not share a cache entry."""

import pickle

import numpy as np
import pytest

import poolserve
from poolserve import Descriptor, InvalidArgumentError, layer
from poolserve_client import Client
from poolserve_client.descriptor_cache import get_descriptor

INPUT = np.full((1, 1, 4, 4), -1, np.float32)


@pytest.fixture(params=["local", "client"])
def api(request):
    if request.param == "local":
        yield poolserve
    else:
        with Client(request.getfixturevalue("server").address) as client:
            yield client


@pytest.mark.parametrize(
    ("system", "op", "params", "field", "valid", "invalid"),
    [
        ("torch", "max_pool2d", {}, "kernel_size", 1, True),
        ("torch", "max_pool2d", {}, "kernel_size", (2, 1.0), (2, True)),
        ("onnx", "MaxPool", {"kernel_shape": 2}, "pads", (0, 0, 0, 0), (0, 0, 0, False)),
        ("caffe", "Pooling", {"kernel_size": 2}, "stride", 1, True),
    ],
)
def test_invalid_layer_is_rejected_after_equal_valid_layer(
    api, system, op, params, field, valid, invalid
):
    operations = (
        lambda pooling: api.pool(INPUT, pooling),
        lambda pooling: api.pool_with_indices(INPUT, pooling),
        lambda pooling: api.output_shape(INPUT.shape, pooling),
        lambda pooling: poolserve.convert(pooling, to="acl", shape=INPUT.shape),
    )
    for operation in operations:
        operation(layer(system, op, **params, **{field: valid}))
        with pytest.raises(InvalidArgumentError, match=f"^{field}=.*must be an integer"):
            operation(layer(system, op, **params, **{field: invalid}))


@pytest.mark.parametrize("operation", ["max_pool", "avg_pool", "l2_pool", "lp_pool"])
@pytest.mark.parametrize(
    ("field", "valid", "invalid"),
    [
        ("stride", (1, 2), (True, 2)),
        ("stride", (1, 2), (np.True_, 2)),
        ("padding", ((0, 1), (0, 1)), ((0, 1), (False, 1))),
        ("clamp", (0, 1), (0, True)),
        ("clamp", (0, 2.0**70), (0, 2**70)),
    ],
)
def test_invalid_tuple_is_rejected_after_equal_valid_tuple(operation, field, valid, invalid):
    pool = getattr(poolserve, operation)
    pool(INPUT, 2, **{field: valid})
    with pytest.raises(InvalidArgumentError, match=f"^{field}="):
        pool(INPUT, 2, **{field: invalid})


@pytest.mark.parametrize("field", ["initial", "empty", "clamp", "gain"])
def test_descriptor_keeps_sign_of_zero(api, field):
    for zero in (0.0, -0.0, 0.0):
        fields = {field: (zero, 1) if field == "clamp" else zero}
        reduction = "average" if field == "gain" else "max"
        pooling = Descriptor(reduction=reduction, window=1, padding=int(field == "empty"), **fields)
        output = api.pool(-INPUT if field == "gain" else INPUT, pooling).flat[0]
        assert (output, np.signbit(output)) == (0, np.signbit(zero))


def test_clamp_argument_keeps_sign_of_zero(api):
    for zero in (0.0, -0.0, 0.0):
        assert np.signbit(api.max_pool(INPUT, 2, clamp=(zero, 1)).flat[0]) == np.signbit(zero)


def test_equal_tuples_of_different_types_are_all_cached():
    for size in (5, 5.0, np.int64(5)):
        first, second = (
            get_descriptor("max", (size, size), None, 0, 1, "floor", None, "NCHW", None)
            for _ in range(2)
        )
        assert first is second


@pytest.mark.parametrize(
    "make_pooling",
    [
        lambda: layer("torch", "max_pool2d", kernel_size=[3, 2]),
        lambda: Descriptor(reduction="max", window=[3, 2], clamp=(-0.0, 6)),
    ],
)
def test_equal_poolings_hash_equally_after_pickling(make_pooling):
    keys = {make_pooling(), make_pooling()}
    assert len(keys) == 1
    assert pickle.loads(pickle.dumps(next(iter(keys)))) in keys
