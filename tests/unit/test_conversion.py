"""Which equivalent layer `convert` selects, and what it reports about that layer."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import poolserve
from poolserve import Descriptor, InvalidArgumentError, NotPortableError, compare, convert, layer
from poolserve.cli.convert import build_conversion_report
from poolserve.porting import format_source
from poolserve.porting.differences import find_difference
from poolserve.porting.semantics import ResolvedPooling


def make_shape(size):
    return 1, 1, size, size


def make_caffe_layer(**params):
    return layer("caffe", "Pooling", **params)


def get_notes(source, target, shape, dtype="float32"):
    return build_conversion_report(source, shape, dtype, target)["differences"]


SAME_MAX = Descriptor(reduction="max", window=3, stride=2, padding="same")


@pytest.mark.parametrize(
    ("source", "size", "target", "expected_params"),
    [
        (make_caffe_layer(kernel_size=3, stride=2), 113, "torch", {"ceil_mode": True}),
        (make_caffe_layer(kernel_size=3, stride=2), 113, "onnx", {"ceil_mode": 1}),
        (make_caffe_layer(kernel_size=3, stride=2), 113, "acl", {"round": "CEIL"}),
        (make_caffe_layer(kernel_size=2, stride=2), 8, "tflite", {"padding": "SAME"}),
        (layer("torch", "max_pool2d", kernel_size=2), 8, "caffe", {"round_mode": "FLOOR"}),
        (SAME_MAX, 9, "onnx", {"auto_pad": "SAME_UPPER"}),
        (SAME_MAX, 9, "paddle", {"padding": "SAME"}),
        (
            layer("torch", "avg_pool2d", kernel_size=3, stride=2, ceil_mode=True),
            9,
            "tosa_2021",
            {"pad": (0, 1, 0, 1)},
        ),
        (
            layer("torch", "adaptive_avg_pool2d", output_size=(None, 1)),
            8,
            "paddle",
            {"output_size": (None, 1)},
        ),
    ],
)
def test_layer_equivalent_at_every_size_is_preferred(source, size, target, expected_params):
    converted = convert(source, to=target, shape=make_shape(size))
    assert expected_params.items() <= dict(converted.params).items()
    comparison = compare(source, converted, shape=make_shape(size))
    assert "input size" not in dict(comparison.differences)
    order = comparison.transpose
    for other_size in (size - 1, size + 1):
        x = np.random.default_rng(0).random(make_shape(other_size), np.float32)
        actual = poolserve.pool(x.transpose(order), converted).transpose(np.argsort(order))
        np.testing.assert_allclose(actual, poolserve.pool(x, source), rtol=1e-6)


@pytest.mark.parametrize(
    ("source", "size", "target", "scope"),
    [
        (make_caffe_layer(kernel_size=3, stride=2), 113, "tflite", "this shape; on 1x1x112x113"),
        (make_caffe_layer(kernel_size=3, stride=2), 113, "tosa", "this shape"),
        (make_caffe_layer(global_pooling=True), 7, "tflite", "this shape"),
        (layer("torch", "adaptive_avg_pool2d", output_size=2), 8, "onnx", "this shape"),
        (layer("paddle", "max_pool2d", kernel_size=3), 9, "torch", "inputs at least as large"),
    ],
)
def test_size_dependent_layer_has_a_note(source, size, target, scope):
    note = get_notes(source, target, make_shape(size))["input size"]
    assert note.startswith(f"holds only for {scope}")


@st.composite
def draw_caffe_layer(draw):
    window = draw(st.integers(1, 14))
    return make_caffe_layer(
        pool=draw(st.sampled_from(["MAX", "AVE"])),
        kernel_size=window,
        stride=draw(st.integers(1, 12)),
        pad=draw(st.integers(0, window // 2)),
    )


def test_input_size_note_agrees_with_exhaustive_search():
    outcomes = set()

    @settings(max_examples=40)
    @given(draw_caffe_layer(), st.sampled_from(["torch", "paddle", "armnn", "acl"]), st.data())
    def check_note(source, target, data):
        params = dict(source.params)
        shape = make_shape(data.draw(st.integers(params["kernel_size"], 40)))
        try:
            converted = convert(source, to=target, shape=shape)
        except NotPortableError:
            reject()
        mismatches = []
        for height in range(1, params["kernel_size"] + 3 * params["stride"]):
            with contextlib.suppress(InvalidArgumentError):
                sample = ResolvedPooling(source, (1, 1, height, shape[3]), "float32")
                mismatches.append(find_difference(sample, converted))
        has_note = "input size" in dict(compare(source, converted, shape=shape).differences)
        assert has_note == any(mismatches), converted
        outcomes.add(has_note)

    check_note()
    assert outcomes == {False, True}


def test_node_that_onnx_runtime_cannot_load_has_a_note():
    source, shape = make_caffe_layer(kernel_size=1, stride=2), make_shape(12)
    note = get_notes(source, "onnx", shape)["onnxruntime"]
    assert "rejected in onnxruntime (pads=" in note
    assert note.endswith("no onnxruntime node gives the onnx result")
    with pytest.raises(NotPortableError):
        convert(source, to="onnxruntime", shape=shape)


def test_dtype_without_a_runtime_kernel_has_a_note():
    notes = get_notes(make_caffe_layer(pool="AVE", kernel_size=2), "onnx", make_shape(4), "float64")
    assert "rejected in onnxruntime (dtype='float64'" in notes["onnxruntime"]


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"window": 2, "stride": 2, "padding": [(0, 2)], "dilation": 2, "output_size": 3}, 5),
        ({"window": 3, "stride": 4, "padding": [(0, 3)]}, 7),
        ({"window": 1, "stride": 4, "padding": "same"}, 8),
    ],
)
def test_node_that_onnx_runtime_loads_is_preferred(fields, size, target):
    source, x = Descriptor(reduction="max", **fields), np.arange(size, dtype="f")[None, None]
    converted = convert(source, to=target, shape=x.shape)
    for system in ("onnx", "onnxruntime"):
        node = layer(system, converted.op, **dict(converted.params))
        np.testing.assert_array_equal(poolserve.pool(x, node), poolserve.pool(x, source))


VALID_CEIL = {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "VALID", "ceil_mode": 1}


def test_onnxruntime_dialect_matches_runtime_results():
    node = layer("onnxruntime", "MaxPool", **VALID_CEIL)
    assert poolserve.output_shape(make_shape(8), node)[2:] == (4, 4)
    node = layer("onnxruntime", "AveragePool", kernel_shape=[1], strides=[4], auto_pad="SAME_UPPER")
    assert poolserve.pool(np.arange(1, 9, dtype="f")[None, None], node).tolist() == [[[2, 6]]]


def test_onnxruntime_rejects_average_that_crops_only_its_last_window():
    params = {"kernel_shape": 2, "strides": 3, "dilations": 2, "auto_pad": "SAME_LOWER"}
    node = layer("onnxruntime", "AveragePool", ceil_mode=1, **params)
    with pytest.raises(InvalidArgumentError, match=r"^auto_pad='SAME_LOWER': crops"):
        poolserve.output_shape((1, 1, 9), node)


@pytest.mark.parametrize("target", ["torch", "onnx", "onnxruntime"])
@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("onnx", "3x3 in onnx, but 4x4 in onnxruntime"),
        ("onnxruntime", "4x4 in onnxruntime, but 3x3 in onnx"),
    ],
)
def test_runtime_difference_of_source_has_a_note(system, expected, target):
    note = get_notes(layer(system, "MaxPool", **VALID_CEIL), target, make_shape(8))["onnxruntime"]
    assert note.count(expected) == 1


@pytest.mark.parametrize(
    ("source", "target", "dtype", "expected"),
    [
        (
            make_caffe_layer(pool="AVE", kernel_size=3, stride=2, pad=1),
            "onnx",
            "float32",
            "# Requires opset 19 or later. ONNX Runtime before 1.29 can give another result.",
        ),
        (make_caffe_layer(kernel_size=3, stride=4, pad=1), "onnx", "float32", "opset 22"),
        (make_caffe_layer(kernel_size=3, stride=2), "onnxruntime", "float32", "opset 10"),
        (Descriptor(reduction="average", window=2, dilation=2), "onnx", "float32", "opset 19"),
        (Descriptor(reduction="lp", window=2, dilation=2), "onnx", "float32", "opset 18"),
        (Descriptor(reduction="lp"), "onnx", "float32", "only up to opset 21"),
        (Descriptor(reduction="max", window=2), "onnx", "int8", "opset 12"),
        (Descriptor(reduction="max", window=2), "onnx", "bfloat16", "opset 22"),
        (Descriptor(reduction="max", window=2), "caffe", "float32", "1.0 has no round_mode"),
        (Descriptor(reduction="max", window=2), "tflite", "int16", "operator version 3"),
        (Descriptor(reduction="max", window=2), "tosa", "float32", "TOSA 1.0"),
        (Descriptor(reduction="lp", window=2), "paddle", "float32", "Paddle 3.0"),
        (Descriptor(reduction="lp", window=2, p="inf"), "torch", "float32", "PyTorch 2.13"),
    ],
)
def test_format_source_names_minimum_version(source, target, dtype, expected):
    converted = convert(source, to=target, shape=make_shape(12), dtype=dtype)
    assert expected in format_source(converted, dtype).splitlines()[-1]


def test_version_comment_follows_the_dtype_option():
    report = build_conversion_report(
        layer("torch", "max_pool2d", kernel_size=2), make_shape(4), "i1", "onnx"
    )
    assert report["code"].endswith("\n# Requires opset 12 or later.")


def test_code_for_caffe_1_0_has_no_version_comment():
    assert format_source(make_caffe_layer(kernel_size=3, stride=2)).endswith("}")


@pytest.mark.parametrize(
    ("source", "target", "dtype", "rules"),
    [
        (
            make_caffe_layer(kernel_size=3, stride=2),
            "tosa",
            "float32",
            {"layout", "nan", "infinity", "input size"},
        ),
        (
            layer("acl", "PoolingLayer", pool_type="AVG", pool_size=2),
            "torch",
            "float16",
            {"rounding"},
        ),
    ],
)
def test_each_note_names_both_systems(source, target, dtype, rules):
    notes = get_notes(source, target, make_shape(9), dtype)
    assert notes.keys() == rules
    for note in notes.values():
        assert f"in {source.system}" in note and f"in {target}" in note


@pytest.mark.parametrize(
    ("op", "params", "target"),
    [
        ("lp_pool2d", {"norm_type": 2}, "tflite"),
        ("lp_pool2d", {"norm_type": 3}, "onnx"),
        ("max_pool2d", {"dilation": 2}, "paddle"),
        ("max_pool2d", {"padding": 1}, "tosa_2021"),
        ("max_pool2d", {"stride": 2}, "tosa"),
    ],
)
def test_not_portable_detail_names_both_systems(op, params, target):
    source = layer("torch", op, kernel_size=3, **params)
    detail = build_conversion_report(source, make_shape(12), "float32", target)["detail"]
    assert "in torch" in detail and f"in {target}" in detail


def test_two_layers_of_one_system_are_named_by_position():
    comparison = compare(
        make_caffe_layer(kernel_size=2), make_caffe_layer(kernel_size=3), shape=make_shape(8)
    )
    expected = "7x7 in the first caffe layer, but 6x6 in the second caffe layer"
    assert comparison.differences == (("output size", expected),)
