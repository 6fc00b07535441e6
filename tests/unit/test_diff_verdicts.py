"""`diff` on the structures of real models: normalization, shared ops and quantization."""

import os

import numpy as np
import pytest

from poolserve import LimitExceededError, diff_models, inspect_model
from support import networks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def get_rules(result):
    return [
        pair.status if pair.difference is None else pair.difference.rule for pair in result.pairs
    ]


@pytest.fixture
def save_onnx(tmp_path):
    """Save a graph from `x` to `y`, given its nodes in ONNX's text syntax."""
    onnx = pytest.importorskip("onnx")

    def save_graph(name, body, input_type="float[N, 2, 24, 24]", constants=""):
        header = '<ir_version: 8, opset_import: ["": 13, "com.microsoft": 1]>'
        initializers = f"<{constants}>" if constants else ""
        model = onnx.parser.parse_model(
            f"{header} g ({input_type} x) => (y) {initializers} {{ {body} }}"
        )
        for node in model.graph.node:
            node.name = node.output[0]
        onnx.save(model, tmp_path / f"{name}.onnx")
        return tmp_path / f"{name}.onnx"

    return save_graph


@pytest.fixture
def tflite():
    pytest.importorskip("ai_edge_litert")
    from support import tflite_models

    return tflite_models


@pytest.fixture
def save_tflite(tflite, tmp_path):
    def save_chain(name, operators, **options):
        path = tmp_path / f"{name}.tflite"
        path.write_bytes(tflite.build_model(operators, (1, 24, 24, 2), **options))
        return path

    return save_chain


LAYER_NORM = """
    mean = ReduceMean<axes = [-1]>(pooled)
    centered = Sub(pooled, mean)
    squares = Mul(centered, centered)
    variance = ReduceMean<axes = [-1]>(squares)
    deviation = Sqrt(variance)
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"pooled = Identity(x) {LAYER_NORM} y = Div(centered, deviation)", []),
        ("norm = ReduceL2<axes = [-1]>(x) y = Div(x, norm)", []),
        (
            f"pooled = Identity(x) {LAYER_NORM} y = Concat<axis = 1>(mean, deviation)",
            ["mean", "variance"],
        ),
        (
            f"pooled = ReduceMean<axes = [2], keepdims = 0>(x) {LAYER_NORM}"
            "y = Div(centered, deviation)",
            ["pooled"],
        ),
        ("mean = ReduceMean<axes = [-1]>(x) y = Mul(x, mean)", ["mean"]),
    ],
    ids=["layer_norm", "l2_norm", "statistics_pooling", "norm_after_pooling", "gate"],
)
def test_statistics_of_a_normalization_are_not_poolings(save_onnx, body, expected):
    path = save_onnx("a", body, "float[N, 10, 6]")
    assert [node.name for node in inspect_model(path)] == expected


def test_weights_per_channel_are_not_a_divisor(tflite, save_tflite):
    """The converter writes an untrained BatchNormalization as this MUL."""
    pool = tflite.make_pool("MAX_POOL_2D", 2, 2, "VALID")
    a = save_tflite("a", [pool])
    b = save_tflite("b", [pool, tflite.make_operator("MUL", "MulOptions", [[0.9995] * 2])])
    assert get_rules(diff_models(a, b)) == ["agrees"]


def test_relu_does_not_hide_a_drift_before_a_negative_factor(save_onnx):
    a, b = (
        save_onnx(
            name,
            "r = Relu(x) p = AveragePool<kernel_shape = [2, 2]>(r) y = Mul(p, factor)",
            constants=f"float factor = {{{factor}}}",
        )
        for name, factor in (("a", -1), ("b", -2))
    )
    assert diff_models(a, b).exit_code == 1


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("f = Reshape(x, sizes) y = ReduceMean<axes = [2]>(f)", "agrees"),
        ("f = Reshape(x, sizes) y = ReduceMax<axes = [2]>(f)", "rank"),
        (
            "m = ReduceMean<axes = [3], keepdims = 0>(x) y = ReduceMean<axes = [2]>(m)",
            "not checked",
        ),
    ],
)
def test_global_average_in_another_rank(save_onnx, body, expected):
    a = save_onnx("a", "y = GlobalAveragePool(x)")
    b = save_onnx("b", body, constants="int64[3] sizes = {-1, 2, 576}")
    assert get_rules(diff_models(a, b)) == [expected]


def test_fix_keeps_a_pad_that_another_op_reads(save_onnx):
    a = save_onnx("a", "y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)")
    body = "padded = Pad(x, pads) y = MaxPool<kernel_shape = [3, 3]>(padded) z = Neg(padded)"
    b = save_onnx("b", body, constants="int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}")
    fix = diff_models(a, b).pairs[0].fix
    assert fix.replaces == ("y",)
    assert '["x"], ["y"]' in fix.code and 'from before "padded"' in fix.code


@pytest.mark.parametrize(
    ("op", "dtype", "quantization", "expected"),
    [
        ("MAX_POOL_2D", np.int8, (0.5, 3), "agrees"),
        ("MAX_POOL_2D", np.uint8, (0.5, 131), "agrees"),
        ("MAX_POOL_2D", np.int8, (0.25, 3), "quantization"),
        ("AVERAGE_POOL_2D", np.int8, (0.5, 3), "agrees"),
        ("AVERAGE_POOL_2D", np.int8, (0.5, 4), "quantization"),
        ("AVERAGE_POOL_2D", np.uint8, (0.5, 131), "not checked"),
        ("AVERAGE_POOL_2D", np.float32, (), "agrees"),
    ],
)
def test_quantized_layers_are_compared(tflite, save_tflite, op, dtype, quantization, expected):
    operators = [tflite.make_pool(op, 2, 2, "VALID")]
    a = save_tflite("a", operators, dtype=np.int8, quantization=(0.5, 3))
    b = save_tflite("b", operators, dtype=dtype, quantization=quantization)
    assert get_rules(diff_models(a, b)) == [expected]


@pytest.mark.parametrize(("scale", "expected"), [(0.5, "not checked"), (0.25, "quantization")])
@pytest.mark.parametrize(
    "body",
    [
        "d = DequantizeLinear(x, s, z) p = AveragePool<{}>(d) y = QuantizeLinear(p, t, z)",
        "y = com.microsoft.QLinearAveragePool<{}>(x, s, z, t, z)",
    ],
)
def test_quantized_onnx_average_never_agrees_with_tflite(
    tflite, save_tflite, save_onnx, body, scale, expected
):
    """ONNX rounds a tie to even, and TFLite away from zero."""
    operators = [tflite.make_pool("AVERAGE_POOL_2D", 2, 2, "VALID")]
    a = save_tflite("a", operators, dtype=np.int8, quantization=(0.5, 3))
    constants = f"float s = {{0.5}}, float t = {{{scale}}}, int8 z = {{3}}"
    attributes = "kernel_shape = [2, 2], strides = [2, 2]"
    b = save_onnx("b", body.format(attributes), "int8[1, 2, 24, 24]", constants)
    assert get_rules(diff_models(a, b)) == [expected]
    assert get_rules(diff_models(b, b)) == ["agrees"]


def test_sequence_for_a_quantized_model_names_its_dtype(tflite, save_tflite, save_onnx):
    a = save_onnx("a", "y = MaxPool<kernel_shape = [3, 3], pads = [2, 2, 0, 0]>(x)")
    b = save_tflite("b", [tflite.make_pool("MAX_POOL_2D", 3, 1, "SAME")], dtype=np.int8)
    assert diff_models(a, b).pairs[0].fix.code.endswith("// Convert the constants to int8.")


def test_keras_fix_runs_in_a_nested_model_with_a_slice(save_onnx, tmp_path):
    os.environ.setdefault("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    a, b = save_onnx("a", "y = MaxPool<kernel_shape = [2, 2]>(x)"), tmp_path / "b.json"

    def save_keras(pool):
        x = keras.Input((24, 24, 3))
        backbone = keras.Sequential([pool], name="backbone")
        b.write_text(keras.Model(x, backbone(x[..., :2])).to_json())

    save_keras(keras.layers.MaxPooling2D(2, name="pool"))
    save_keras(eval(diff_models(a, b).pairs[0].fix.code, {"keras": keras}))
    (pair,) = diff_models(a, b).pairs
    assert (pair.status, pair.b.name) == ("agrees", "backbone/pool")


def test_too_many_nodes_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("poolserve.porting.diff.pairing._MAX_NODE_PAIRS", 3)
    path = tmp_path / "a.prototxt"
    networks.CaffePort(["kernel_size: 1"] * 2).save(path)
    with pytest.raises(LimitExceededError, match="2 and 2 pooling nodes"):
        diff_models(path, path)


def test_saturated_activation_does_not_hide_a_drift(save_onnx):
    a, b = (
        save_onnx(
            name,
            "p = GlobalAveragePool(x) m = Mul(p, factor) y = Clip(m, low, high)",
            constants=f"float factor = {{{factor}}}, float low = {{0}}, float high = {{6}}",
        )
        for name, factor in (("a", 2), ("b", 3))
    )
    assert diff_models(a, b).exit_code == 1
