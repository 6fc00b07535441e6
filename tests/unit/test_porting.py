"""`convert`, `compare`, the window analysis and the exporters."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import poolserve
from poolserve import Descriptor, NotPortableError, compare, convert, layer
from poolserve.porting import format_source
from poolserve.porting.candidates import generate_equivalent_axes
from poolserve.porting.exporters import EXPORTERS
from poolserve.porting.window_analysis import find_mismatching_window, get_in_bounds_taps
from poolserve_client.core.geometry import Axis, compute_geometry
from poolserve_client.dialects import SYSTEMS

TORCH_MAX_POOL = layer("torch", "max_pool2d", kernel_size=3, stride=2)
INPUT_SHAPE = (1, 64, 112, 112)


def make_torch_layer(op, **params):
    return layer("torch", op, **params)


def test_every_system_has_an_exporter():
    assert EXPORTERS.keys() == SYSTEMS.keys()


def test_convert_torch_max_pool_sets_floor_rounding_in_caffe():
    expected = layer("caffe", "Pooling", pool="MAX", kernel_size=3, stride=2, round_mode="FLOOR")
    assert convert(TORCH_MAX_POOL, to="caffe", shape=INPUT_SHAPE) == expected
    assert "    round_mode: FLOOR\n" in format_source(expected)


def test_convert_omits_caffe_round_mode_when_stride_is_1():
    source = make_torch_layer("max_pool2d", kernel_size=3, stride=1)
    assert "round_mode" not in dict(convert(source, to="caffe", shape=INPUT_SHAPE).params)


@pytest.mark.parametrize(
    ("source", "size", "expected"),
    [
        (
            layer("caffe", "Pooling", kernel_size=3, stride=2),
            112,
            layer(
                "tosa",
                "MAX_POOL2D",
                kernel=[3, 3],
                stride=[2, 2],
                pad=[0, 1, 0, 1],
                nan_mode="IGNORE",
            ),
        ),
        (
            layer("onnx", "MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1]),
            112,
            make_torch_layer("max_pool2d", kernel_size=3, stride=2, ceil_mode=True),
        ),
        (
            make_torch_layer("adaptive_avg_pool2d", output_size=1),
            7,
            layer("onnx", "GlobalAveragePool"),
        ),
        (
            make_torch_layer("avg_pool2d", kernel_size=7),
            7,
            layer("onnx", "AveragePool", kernel_shape=[7, 7], strides=[7, 7]),
        ),
        (layer("onnx", "GlobalMaxPool"), 7, make_torch_layer("adaptive_max_pool2d", output_size=1)),
        (
            make_torch_layer("adaptive_avg_pool2d", output_size=3),
            5,
            layer("onnx", "AveragePool", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
        ),
        (
            make_torch_layer("lp_pool2d", norm_type=2, kernel_size=2),
            8,
            layer("onnx", "LpPool", kernel_shape=[2, 2], strides=[2, 2], p=2),
        ),
        (
            layer("onnx", "AveragePool", kernel_shape=[2, 2], strides=[2, 2]),
            8,
            layer("caffe", "Pooling", pool="AVE", kernel_size=2, stride=2, round_mode="FLOOR"),
        ),
        (
            layer(
                "onnx",
                "AveragePool",
                kernel_shape=[3, 3],
                strides=[2, 2],
                pads=[0, 0, 1, 1],
                count_include_pad=1,
            ),
            8,
            make_torch_layer(
                "avg_pool2d", kernel_size=3, stride=2, ceil_mode=True, divisor_override=9
            ),
        ),
        (
            make_torch_layer("avg_pool2d", kernel_size=2, divisor_override=1),
            8,
            layer("paddle", "avg_pool2d", kernel_size=2, stride=2, divisor_override=1),
        ),
        (
            Descriptor(reduction="l2", window=2, clamp=(0, 6)),
            8,
            layer(
                "tflite",
                "L2_POOL_2D",
                filter_width=2,
                filter_height=2,
                stride_w=2,
                stride_h=2,
                padding="VALID",
                fused_activation_function="RELU6",
            ),
        ),
    ],
)
def test_convert_finds_equivalent_parameterization(source, size, expected):
    assert convert(source, to=expected.system, shape=(1, 3, size, size)) == expected


@pytest.mark.parametrize(
    ("source", "target", "rule"),
    [
        (
            make_torch_layer("avg_pool2d", kernel_size=3, padding=1, count_include_pad=False),
            "caffe",
            "divisor",
        ),
        (make_torch_layer("lp_pool2d", norm_type=2, kernel_size=2), "tflite", "divisor"),
        (make_torch_layer("lp_pool2d", norm_type=3, kernel_size=2), "onnx", "reduction"),
        (make_torch_layer("max_pool2d", kernel_size=2, dilation=2), "paddle", "dilation"),
        (make_torch_layer("adaptive_avg_pool2d", output_size=5), "onnx", "adaptive windows"),
        (
            make_torch_layer("max_pool2d", kernel_size=3, stride=2, padding=1),
            "tosa_2021",
            "padding value",
        ),
        (make_torch_layer("max_pool2d", kernel_size=3, stride=2, padding=1), "tflite", "windows"),
        (Descriptor(reduction="max", window=2, clamp=(0, 6)), "onnx", "clamp"),
    ],
)
def test_not_portable_error_has_rule_and_small_counterexample(source, target, rule):
    with pytest.raises(NotPortableError, match=rule) as error_info:
        convert(source, to=target, shape=INPUT_SHAPE)
    counterexample = error_info.value.counterexample
    assert error_info.value.rule == rule
    assert counterexample.x.size <= 64
    np.testing.assert_array_equal(poolserve.pool(counterexample.x, source), counterexample.expected)
    assert not np.array_equal(counterexample.actual, counterexample.expected)
    assert pickle.loads(pickle.dumps(error_info.value)).rule == rule


@pytest.mark.parametrize(
    ("source", "shape", "dtype", "rule"),
    [
        (TORCH_MAX_POOL, INPUT_SHAPE, "int8", "dtype"),
        (TORCH_MAX_POOL, INPUT_SHAPE[1:], "float32", "rank"),
        (make_torch_layer("max_pool3d", kernel_size=2), (1, 1, 4, 4, 4), "float32", "rank"),
    ],
)
def test_counterexample_has_no_output_when_target_rejects_input(source, shape, dtype, rule):
    with pytest.raises(NotPortableError) as error_info:
        convert(source, to="caffe", shape=shape, dtype=dtype)
    counterexample = error_info.value.counterexample
    assert (error_info.value.rule, counterexample.actual) == (rule, None)
    with pytest.raises(poolserve.InvalidArgumentError):
        poolserve.pool(counterexample.x, counterexample.nearest)


def test_convert_supports_shapes_too_large_to_allocate():
    shape = (10**3, 10**3, 10**9, 10**9)
    assert dict(convert(TORCH_MAX_POOL, to="caffe", shape=shape).params)["round_mode"] == "FLOOR"
    with pytest.raises(NotPortableError) as error_info:
        convert(TORCH_MAX_POOL, to="tosa", shape=shape)
    assert error_info.value.counterexample.x.size <= 36


def test_compare_lists_remaining_differences():
    converted = convert(TORCH_MAX_POOL, to="tflite", shape=INPUT_SHAPE)
    comparison = compare(TORCH_MAX_POOL, converted, shape=INPUT_SHAPE)
    assert comparison.equivalent
    assert [rule for rule, _ in comparison.differences] == ["layout", "nan", "infinity"]
    assert comparison.transpose == (0, 2, 3, 1)
    assert compare(converted, TORCH_MAX_POOL, shape=(1, 112, 112, 64)).transpose == (0, 3, 1, 2)
    assert compare(TORCH_MAX_POOL, TORCH_MAX_POOL, shape=INPUT_SHAPE).differences == ()


def test_compare_lists_rounding():
    acl_average = layer("acl", "PoolingLayer", pool_type="AVG", pool_size=2)
    torch_average = make_torch_layer("avg_pool2d", kernel_size=2, stride=1)
    (difference,) = compare(
        acl_average, torch_average, shape=INPUT_SHAPE, dtype=np.float16
    ).differences
    assert (
        str(difference) == "rounding: a sum in float16 in acl, but a sum at full precision in torch"
    )


def test_compare_reports_semantic_difference():
    comparison = compare(
        TORCH_MAX_POOL, layer("caffe", "Pooling", kernel_size=3, stride=2), shape=INPUT_SHAPE
    )
    assert not comparison
    assert comparison.differences == (("output size", "55x55 in torch, but 56x56 in caffe"),)


@pytest.mark.parametrize(
    ("arguments", "field"),
    [({"to": "cafe"}, "to"), ({"shape": (1, -1, 4, 4)}, "shape"), ({"dtype": "bool"}, "dtype")],
)
def test_convert_error_names_invalid_argument(arguments, field):
    with pytest.raises(poolserve.InvalidArgumentError, match=f"{field}=") as error_info:
        convert(TORCH_MAX_POOL, **{"to": "caffe", "shape": INPUT_SHAPE} | arguments)
    assert not isinstance(error_info.value, NotPortableError)


sliding_axes = st.builds(
    Axis,
    input_size=st.integers(1, 150),
    output_size=st.integers(17, 60),  # With fewer windows, the search is exhaustive.
    window=st.integers(1, 40),
    stride=st.integers(1, 4),
    dilation=st.integers(1, 3),
    pad_begin=st.integers(-2, 40),
    pad_end=st.integers(0, 40),
)


@settings(max_examples=1500)
@given(sliding_axes)
def test_find_mismatching_window_agrees_with_exhaustive_search(sliding_axis):
    adaptive = Descriptor(reduction="max", output_size=sliding_axis.output_size)
    (adaptive_axis,) = compute_geometry(adaptive, (1, 1, sliding_axis.input_size))[1].axes
    for axis in (adaptive_axis, sliding_axis):
        for (variant,) in generate_equivalent_axes((axis,)):
            for other in (variant, variant._replace(window=variant.window + 1)):
                is_equivalent = all(
                    get_in_bounds_taps(axis, index) == get_in_bounds_taps(other, index)
                    for index in range(axis.output_size)
                )
                assert (find_mismatching_window(axis, other) is None) == is_equivalent


@pytest.mark.parametrize(
    ("system", "line"),
    [
        (
            "acl",
            "info.pad_stride_info = PadStrideInfo(2, 2, 0, 0, 0, 0, DimensionRoundingType::FLOOR);",
        ),
        ("armnn", "descriptor.m_PoolType = armnn::PoolingAlgorithm::Max;"),
        (
            "onnx",
            'onnx.helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[3, 3], strides=[2, 2])',
        ),
        ("paddle", "paddle.nn.functional.max_pool2d(x, kernel_size=3, stride=2)"),
        ("paddle_legacy", '  pool_type: "max-projection"'),
        ("tflite", '    "padding": "VALID"'),
        ("torch", "torch.nn.functional.max_pool2d(x, kernel_size=3, stride=2)"),
        ("tosa", "MAX_POOL2D(input, kernel=[3, 3], stride=[2, 2], pad=[0, 0, 0, 0])"),
    ],
)
def test_format_source_uses_system_syntax(system, line):
    assert (
        line in format_source(convert(TORCH_MAX_POOL, to=system, shape=(1, 1, 9, 9))).splitlines()
    )


def test_import_poolserve_defers_optional_modules():
    modules = "{'click', 'rich', 'grpc', 'onnx', 'ml_dtypes'}"
    program = f"import sys, poolserve; assert not {modules} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)
