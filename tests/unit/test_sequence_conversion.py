"""`convert_to_sequence`: which steps it selects, its errors, and minima and sums as sources."""

import numpy as np
import pytest

import poolserve
from poolserve import Descriptor, NotPortableError, convert_to_sequence, layer
from support import golden

RESNET_STEM = layer("MaxPool2d(3, 2, 1)")
SAME_AVERAGE = layer("keras", "AveragePooling2D", pool_size=3, strides=1, padding="same")
MINIMUM, SUM = Descriptor(reduction="min", window=2), Descriptor(reduction="sum", window=2)


def get_step_names(sequence):
    return " ".join(type(step).__name__.lower() for step in sequence.steps)


@pytest.mark.parametrize(
    ("pooling", "shape", "dtype", "target", "expected_steps"),
    [
        (RESNET_STEM, (2, 3, 8, 8), "float32", "onnx", "pool"),
        (RESNET_STEM, (2, 3, 8, 8), "float32", "tflite", "pad pool"),
        (RESNET_STEM, (2, 3, 8, 8), "int8", "tflite", "pad pool"),
        (layer("AvgPool2d(3, 1, 1)"), (2, 3, 8, 8), "float32", "tensorflow", "pad pool"),
        (layer("AvgPool2d(2)"), (2, 3, 7, 7), "float32", "tosa", "slice pool"),
        (SAME_AVERAGE, (2, 5, 6, 3), "float32", "caffe", "pool scale"),
        (layer("MaxPooling2D(2, 1, 'same')"), (2, 5, 5, 3), "float32", "caffe", "pool slice"),
        (layer("GlobalAveragePooling2D"), (2, 5, 5, 3), "float32", "tflite", "pool"),
        (layer("GlobalAveragePooling2D"), (2, 5, 5, 3), "float32", "torch", "pool reshape"),
        (layer("MaxPool1d(2)"), (2, 3, 8), "float32", "tflite", "reshape pool reshape"),
        (layer("AdaptiveAvgPool1d(4)"), (2, 3, 14), "float32", "onnx", "gather pool"),
        (layer("LpPool(kernel_shape=[2, 2])"), (2, 3, 4, 4), "float32", "tflite", "pool scale"),
        (
            Descriptor(reduction="max", keep_dims=False),
            (2, 3, 4),
            "float32",
            "onnx",
            "pool reshape",
        ),
        (MINIMUM, (2, 3, 4, 4), "float32", "torch", "scale pool scale"),
        (SUM, (2, 3, 4, 4), "float32", "torch", "pool"),
        (SUM, (2, 3, 4, 4), "float32", "onnx", "pool scale"),
        # The only single node has a pad as large as its kernel, which ONNX Runtime rejects.
        (Descriptor(reduction="lp", window=2, padding=2), (2, 3, 5), "float32", "onnx", "pad pool"),
    ],
)
def test_sequence_is_the_shortest_and_is_exact(pooling, shape, dtype, target, expected_steps):
    sequence = convert_to_sequence(pooling, to=target, shape=shape, dtype=dtype)
    assert get_step_names(sequence) == expected_steps
    x = np.random.default_rng(0).integers(-128, 20, shape).astype(dtype)
    golden.assert_matches(sequence.run(x), poolserve.pool(x, pooling))


def test_pytorch_source_reads_x_and_assigns_y():
    pooling = layer("onnx", "MaxPool", kernel_shape=[2, 2], auto_pad="SAME_UPPER")
    assert str(convert_to_sequence(pooling, to="torch", shape=(1, 512, 13, 13))).splitlines() == [
        "# x is float32 1x512x13x13, channels first, and y is 1x512x13x13.",
        'y = torch.nn.functional.pad(x, [0, 1, 0, 1], value=float("-inf"))',
        "y = torch.nn.functional.max_pool2d(y, kernel_size=2, stride=1)",
    ]


def test_float16_padding_is_within_the_range_of_the_dtype():
    pooling = Descriptor(reduction="max", window=2, padding=((1, 0),) * 2, stride=1, output_size=3)
    sequence = convert_to_sequence(pooling, to="keras", shape=(1, 1, 4, 4), dtype="float16")
    assert "constant_values=-65504.0" in str(sequence)


def test_convert_points_to_convert_to_sequence():
    with pytest.raises(NotPortableError, match=r"poolserve\.convert_to_sequence"):
        poolserve.convert(RESNET_STEM, to="tflite", shape=(1, 1, 8, 8))


@pytest.mark.parametrize(
    ("pooling", "dtype", "target", "rule"),
    [
        (layer("LPPool2d(3, 2)"), "float32", "caffe", "reduction"),
        (layer("AdaptiveAvgPool2d(5)"), "float32", "onnx", "adaptive windows"),
        (RESNET_STEM, "float64", "tflite", "dtype"),
        (RESNET_STEM, "float32", "tosa_2021", "padding value"),
        (MINIMUM, "int8", "torch", "reduction"),  # -(-128) overflows.
        (SUM, "int8", "tflite", "dtype"),
    ],
)
def test_missing_sequence_raises_with_the_rule(pooling, dtype, target, rule):
    with pytest.raises(NotPortableError, match=f"^no sequence of {target} ops") as error_info:
        convert_to_sequence(pooling, to=target, shape=(1, 1, 7, 7), dtype=dtype)
    assert error_info.value.rule == rule and error_info.value.counterexample


def test_run_rejects_an_input_that_was_not_verified():
    sequence = convert_to_sequence(RESNET_STEM, to="tflite", shape=(1, 1, 8, 8))
    for x in (np.zeros((1, 1, 8, 9), np.float32), np.zeros((1, 1, 8, 8))):
        with pytest.raises(poolserve.InvalidArgumentError, match="must be float32 with the shape"):
            sequence.run(x)


def test_search_does_not_depend_on_the_input_size():
    sequence = convert_to_sequence(RESNET_STEM, to="tflite", shape=(1, 1, 10**8, 10**8))
    assert get_step_names(sequence) == "pad pool"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"reduction": "min"}, {"reduction": "max"}, ["reduction"]),
        ({"reduction": "min"}, {"reduction": "min", "count_padding": True}, ["padding value"]),
        ({"reduction": "min"}, {"reduction": "min", "initial": 1}, ["clamp"]),
        ({"reduction": "min", "clamp": (None, 1)}, {"reduction": "min", "initial": 1}, []),
        ({"reduction": "sum"}, {"reduction": "average"}, ["divisor"]),
        ({"reduction": "sum", "gain": 0.5}, {"reduction": "average", "divisor": 2}, []),
        ({"reduction": "sum"}, {"reduction": "lp", "p": 1}, ["reduction"]),
    ],
)
def test_compare_distinguishes_minima_and_sums(first, second, expected):
    lhs, rhs = (Descriptor(window=2, padding=1, **fields) for fields in (first, second))
    comparison = poolserve.compare(lhs, rhs, shape=(1, 1, 4))
    assert [difference.rule for difference in comparison.differences] == expected
    x = np.array([[[3, -2, 5, 4]]], np.float32)
    assert np.array_equal(poolserve.pool(x, lhs), poolserve.pool(x, rhs)) == (not expected)
