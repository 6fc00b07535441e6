"""Dialect behavior that the golden vectors do not cover, and the `OpSpec` tables."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import poolserve
from poolserve import InvalidArgumentError, layer
from poolserve_client.core.geometry import is_channels_last
from poolserve_client.dialects import SYSTEMS
from poolserve_client.dialects.common import Unpooling
from poolserve_client.dialects.spec import REQUIRED

INPUT_4X4 = np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)


def make_legacy_layer(pool_type, **params):
    return layer("paddle_legacy", "pool", pool_type=pool_type, **params)


@pytest.mark.parametrize(
    ("system", "op", "params", "hint"),
    [
        ("cafe", "Pooling", {}, "did you mean caffe?"),
        ("onnx", "MaxPol", {}, "did you mean MaxPool"),
        ("torch", "max_pool2d", {"kernel": 2}, "did you mean kernel_size?"),
        ("torch", "max_pool2d", {}, "requires the parameter kernel_size"),
        ("caffe", "Pooling", {"ceil_mode": True}, "use round_mode"),
    ],
)
def test_layer_rejects_invalid_name_with_hint(system, op, params, hint):
    with pytest.raises(InvalidArgumentError) as error_info:
        layer(system, op, **params)
    assert hint in str(error_info.value)


def test_layer_names_are_case_insensitive():
    pooling = layer("CAFFE", "pooling", pool="ave", kernel_size=3, stride=2, round_mode="Floor")
    assert poolserve.pool(INPUT_4X4, pooling).tolist() == [[[[6]]]]


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        (make_legacy_layer("max-projection", size_x=3, stride=2), [[11, 12], [15, 16]]),
        (make_legacy_layer("avg-projection", size_x=3, stride=2), [[6, 7.5], [12, 13.5]]),
        (make_legacy_layer("avg-projection", size_x=2, stride=2, start=1), [[8.5, 10], [14.5, 16]]),
        (
            make_legacy_layer("cudnn-max-pool", size_x=4, size_y=2, stride=1, stride_y=2),
            [[8], [16]],
        ),
        (
            make_legacy_layer("cudnn-avg-pool", size_x=4, stride=2, padding=1),
            [[3.375, 3.9375], [5.625, 6.1875]],
        ),
        (
            make_legacy_layer("cudnn-avg-excl-pad-pool", size_x=4, stride=2, padding=1),
            [[6, 7], [10, 11]],
        ),
    ],
)
def test_paddle_legacy_computes_each_pool_type(pooling, expected):
    assert poolserve.pool(INPUT_4X4, pooling)[0, 0].tolist() == expected


def test_paddle_legacy_max_propagates_gradient_to_all_ties():
    x = np.array([[[[7, 7], [1, 7]]]], np.float32)
    grad_x = poolserve.pool_backward(
        x, x[..., :1, :1], make_legacy_layer("max-projection", size_x=2)
    )
    assert grad_x.ravel().tolist() == [7, 7, 0, 7]


@pytest.mark.parametrize(
    ("pooling", "field"),
    [
        (make_legacy_layer("max-projection", size_x=2, size_y=3), "size_y"),
        (make_legacy_layer("max-projection", size_x=2, stride_y=2), "stride_y"),
        (make_legacy_layer("avg-projection", size_x=2, padding=1), "padding"),
        (make_legacy_layer("sum-projection", size_x=2), "pool_type"),
        (make_legacy_layer("cudnn-max-pool", size_x=2, start=1, padding=1), "start"),
        (make_legacy_layer("cudnn-max-pool", size_x=2, img_size=5), "img_size"),
    ],
)
def test_paddle_legacy_rejects_invalid_parameter(pooling, field):
    with pytest.raises(InvalidArgumentError) as error_info:
        poolserve.pool(INPUT_4X4, pooling)
    assert error_info.value.field == field


def test_tosa_2021_rounds_down_and_reads_padding_as_zero():
    x = -INPUT_4X4.reshape(1, 4, 4, 1).astype(np.int8)
    params = {"kernel": [2, 2], "stride": [2, 2], "pad": [1, 0, 0, 0]}
    y = poolserve.pool(x, layer("tosa_2021", "MAX_POOL2D", **params))
    assert y[0, ..., 0].tolist() == [[0, 0], [-5, -7]]
    y = poolserve.pool(x, layer("tosa_2021", "AVG_POOL2D", input_zp=-1, output_zp=10, **params))
    assert y[0, ..., 0].tolist() == [[9, 7], [3, 1]]  # Means of -0.5, -2.5, -6.5 and -8.5.
    with pytest.raises(InvalidArgumentError, match="must divide"):
        poolserve.pool(x, layer("tosa", "MAX_POOL2D", **params))


def test_tosa_average_reproduces_fixed_point_error_on_large_window():
    x = np.full((1, 299, 301, 1), 32766, np.int16)
    x.flat[: x.size // 2] += 1  # The mean is just under 32766.5.
    exponent = (x.size - 1).bit_length()
    multiplier, shift = ((2**30 + 1) << exponent) // x.size, 30 + exponent
    expected = (int(x.sum(dtype=np.int64)) * multiplier + (1 << (shift - 1))) >> shift
    pooling = layer("tosa", "AVG_POOL2D", kernel=[299, 301], stride=[1, 1], pad=[0, 0, 0, 0])
    assert (poolserve.pool(x, pooling).item(), expected) == (32767, 32767)
    assert poolserve.avg_pool(x, layout="NHWC").item() == 32766


def test_onnx_dialect_passes_backend_node_tests():
    with warnings.catch_warnings(action="ignore"):
        cases = [
            case
            for case in collect_testcases(None)
            if case.model.graph.node[0].op_type in SYSTEMS["onnx"]
            and case.data_sets[0][0][0].ndim <= 5  # One MaxUnpool case has 4 spatial axes.
        ]
    failed_names = []
    for case in cases:
        node = case.model.graph.node[0]
        attributes = {
            proto.name: onnx.helper.get_attribute_value(proto) for proto in node.attribute
        }
        ((x, *unpool_inputs), expected), *_ = case.data_sets
        if unpool_inputs[1:]:
            attributes["output_shape"] = unpool_inputs[1]
        pooling = layer("onnx", node.op_type, **attributes)
        if unpool_inputs:
            actual = [poolserve.unpool(x, unpool_inputs[0], pooling)]
        elif expected[1:]:
            actual = poolserve.pool_with_indices(x, pooling)
        else:
            actual = [poolserve.pool(x, pooling)]
        pairs = zip(actual, expected, strict=True)
        if not all(
            lhs.shape == rhs.shape and np.allclose(lhs, rhs, case.rtol, case.atol, True)
            for lhs, rhs in pairs
        ):
            failed_names.append(case.name)
    # This case counts the overhang in the divisor. ONNX Runtime fails it too.
    known_failure = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    assert (len(cases), failed_names) == (62, [known_failure])


def test_tensorflow_rejects_pooling_across_channels():
    pooling = layer("tensorflow", "max_pool2d", ksize=[1, 1, 1, 2], strides=1, padding="VALID")
    with pytest.raises(InvalidArgumentError, match="must be 1 on the batch and channel axes"):
        poolserve.pool(INPUT_4X4, pooling)


@pytest.mark.parametrize(
    ("axis", "dtype", "message"),
    [([1, 3], "float32", r"must be the spatial axes, \[1, 2\]"), ([1, 2], "int8", "only float32")],
)
def test_tflite_mean_rejects_what_it_does_not_reproduce(axis, dtype, message):
    with pytest.raises(InvalidArgumentError, match=message):
        poolserve.output_shape((1, 4, 4, 2), layer("tflite", "MEAN", axis=axis), dtype)


# By system: the parameters that need a value other than their default, or than 2 if required.
VALID_PARAMS = {
    "acl": {"pool_size": 2},
    "caffe": {"kernel_size": 2},
    "paddle_legacy": {"pool_type": "cudnn-max-pool"},
    "tensorflow": {"padding": "VALID", "pooling_type": "MAX"},
    "tosa": {"pad": 0},
    "tosa_2021": {"pad": 0},
}


def try_translate(pooling, axis_count):
    """Return the translation for an input with `axis_count` axes, or None if that is rejected."""
    if pooling.op == "MEAN":
        pooling = layer("tflite", "MEAN", axis=range(1, axis_count - 1))
    try:
        translation = pooling.translate((8,) * axis_count, "float32")
        poolserve.output_shape((8,) * axis_count, pooling)
    except InvalidArgumentError as error:
        assert error.field == "shape"
        return None
    return translation


def get_layout_names(system, rank):
    if system == "keras":
        return "channels_first", "channels_last"
    axes = "l" if (system, rank) == ("paddle", 1) else "dhw"[-rank:]
    return f"nc{axes}", f"n{axes}c"


@pytest.mark.parametrize("system", SYSTEMS)
def test_op_specs_match_their_converters(system):
    for op, spec in SYSTEMS[system].items():
        params = {name: 2 for name, default in spec.defaults.items() if default is REQUIRED}
        valid_params = VALID_PARAMS.get(system, {})
        params |= {name: valid_params[name] for name in valid_params.keys() & spec.defaults.keys()}
        pooling = layer(system, op, **params)
        expected_axis_counts = {rank + 2 for rank in spec.ranks}
        if spec.is_batch_optional:
            expected_axis_counts |= {rank + 1 for rank in spec.ranks}
        axis_counts = {count for count in range(2, 7) if try_translate(pooling, count)}
        assert axis_counts == expected_axis_counts, op

        translation = try_translate(pooling, max(axis_counts))
        assert isinstance(translation, Unpooling) == pooling.is_unpooling, op
        descriptor = translation.pooling if pooling.is_unpooling else translation
        assert is_channels_last(descriptor.layout) == is_channels_last(spec.layout), op
        assert descriptor.layout == spec.layout or len(spec.ranks) > 1, op
        rank = spec.ranks[-1]
        for layout in get_layout_names(system, rank) if spec.layout_param else ():
            pooling = layer(system, op, **params, **{spec.layout_param: layout})
            expected = is_channels_last(try_translate(pooling, rank + 2).layout)
            assert spec.is_channels_last(pooling.params) == expected, op


def check_dialect_reference(*arguments):
    script = Path(__file__).parents[2] / "scripts" / "generate_dialect_reference.py"
    command = [sys.executable, script, "--check", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_dialect_reference_is_up_to_date():
    result = check_dialect_reference()
    assert result.returncode == 0, result.stderr


def test_dialect_reference_check_rejects_stale_file(tmp_path):
    (stale_path := tmp_path / "dialects.md").write_text("# Dialect reference\n")
    result = check_dialect_reference("--output", stale_path)
    assert result.returncode == 1 and "is stale" in result.stderr
