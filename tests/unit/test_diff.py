"""`diff` finds each planted drift between versions of one network, and its fix removes it."""

import itertools
import json
import os

import click
import numpy as np
import pytest
from click.testing import CliRunner

import poolserve
from poolserve.cli.diff import command
from poolserve.porting import diff_models
from support import networks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

MAX_3_2 = {"kernel_shape": [3, 3], "strides": [2, 2]}
AVERAGE_3_1 = {"kernel_shape": [3, 3], "pads": [1] * 4}
PORT_CLASSES = {
    "torch": networks.TorchPort,
    "onnx": networks.OnnxPort,
    "caffe": networks.CaffePort,
    "tflite": networks.TflitePort,
}
# The network: a maximum in ceil mode, an average that counts its padding, and a padded maximum.
CORRECT_STAGES = {
    "torch": ["MaxPool2d(3, 2, ceil_mode=True)", "AvgPool2d(3, 1, 1)", "MaxPool2d(3, 2, 1)"],
    "onnx": [
        ("MaxPool", MAX_3_2 | {"pads": [0, 0, 1, 1]}),
        ("AveragePool", AVERAGE_3_1 | {"count_include_pad": 1}),
        ("MaxPool", MAX_3_2 | {"pads": [1] * 4}),
    ],
    "caffe": [
        "pool: MAX kernel_size: 3 stride: 2",
        "pool: AVE kernel_size: 3 pad: 1",
        "pool: MAX kernel_size: 3 stride: 2 pad: 1 round_mode: FLOOR",
    ],
    "tflite": [
        [("MAX_POOL_2D", 3, 2, "SAME")],
        [("PAD", 1, 0), ("AVERAGE_POOL_2D", 3, 1, "VALID")],
        [("PAD", 1, -np.inf), ("MAX_POOL_2D", 3, 2, "VALID")],
    ],
}
# For each stage: the rule of its drift, and the drifting stage in each system that can express it.
DRIFTS = [
    (
        "output size",
        {
            "torch": "MaxPool2d(3, 2)",
            "onnx": ("MaxPool", MAX_3_2),
            "caffe": "pool: MAX kernel_size: 3 stride: 2 round_mode: FLOOR",
            "tflite": [("MAX_POOL_2D", 3, 2, "VALID")],
        },
    ),
    (
        "divisor",
        {
            "torch": "AvgPool2d(3, 1, 1, count_include_pad=False)",
            "onnx": ("AveragePool", AVERAGE_3_1),
            "tflite": [("AVERAGE_POOL_2D", 3, 1, "SAME")],
        },
    ),
    (
        "windows",
        {
            "torch": "MaxPool2d(3, 2, ceil_mode=True)",
            "onnx": ("MaxPool", MAX_3_2 | {"auto_pad": "SAME_UPPER"}),
            "caffe": "pool: MAX kernel_size: 3 stride: 2",
            "tflite": [("MAX_POOL_2D", 3, 2, "SAME")],
        },
    ),
]
X = np.random.default_rng(0).normal(size=networks.SHAPE).astype(np.float32) - 1


def make_port(system, drift_indices=()):
    pytest.importorskip({"tflite": "ai_edge_litert", "caffe": "onnx"}.get(system, system))
    stages = [
        DRIFTS[index][1][system] if index in drift_indices else stage
        for index, stage in enumerate(CORRECT_STAGES[system])
    ]
    return PORT_CLASSES[system](stages)


@pytest.fixture
def save_port(tmp_path):
    counter = itertools.count()

    def save_to_new_file(port):
        path = tmp_path / f"model{next(counter)}{port.suffix}"
        port.save(path)
        return path

    return save_to_new_file


def get_rules(result):
    return [pair.problem or (pair.difference and pair.difference.rule) for pair in result.pairs]


def run_diff(*arguments):
    arguments = list(map(str, arguments))
    result = CliRunner().invoke(command, arguments, standalone_mode=False, catch_exceptions=False)
    return result.return_value, json.loads(
        result.stdout
    ) if "--json" in arguments else result.stdout


def test_correct_ports_agree(save_port):
    ports = {system: make_port(system) for system in PORT_CLASSES}
    paths = {system: save_port(port) for system, port in ports.items()}
    expected = ports["torch"].run(paths["torch"], X)
    for system in ("onnx", "tflite"):
        np.testing.assert_allclose(ports[system].run(paths[system], X), expected, atol=1e-6)
    for a, b in itertools.product(paths.values(), repeat=2):
        result = diff_models(a, b)
        assert (result.exit_code, get_rules(result)) == (0, [None] * 3)
    notes = diff_models(paths["torch"], paths["caffe"]).pairs[0].notes
    assert [note.rule for note in notes] == ["nan", "infinity"]
    assert notes[0].detail == "propagated in A, but skipped in B"


def make_drift_cases():
    """Yield every pair of systems. The pairs without ONNX are not run by default."""
    for index, (rule, stages) in enumerate(DRIFTS):
        for drifting, correct in itertools.permutations(PORT_CLASSES, 2):
            if drifting in stages:
                marks = [] if "onnx" in (drifting, correct) else [pytest.mark.live]
                yield pytest.param(index, rule, drifting, correct, marks=marks)


@pytest.mark.parametrize(("index", "rule", "drifting", "correct"), list(make_drift_cases()))
@pytest.mark.parametrize("fixes_drifting_port", [True, False])
def test_fix_removes_planted_drift(save_port, index, rule, drifting, correct, fixes_drifting_port):
    a, b = make_port(correct), make_port(drifting, [index])
    a, b = (a, b) if fixes_drifting_port else (b, a)
    path_a = save_port(a)
    result = diff_models(path_a, save_port(b))
    assert result.exit_code == 1
    assert get_rules(result) == [rule if i == index else None for i in range(3)]
    pair = result.pairs[index]
    example = pair.counterexample
    assert example.x.size <= 36 and not np.array_equal(example.expected, example.actual)
    b.apply_fix(index, pair.fix.code)
    fixed_path = save_port(b)
    assert get_rules(diff_models(path_a, fixed_path)) == [None] * 3
    if a.run and b.run:
        np.testing.assert_allclose(b.run(fixed_path, X), a.run(path_a, X), atol=1e-6)


@pytest.mark.parametrize("system", PORT_CLASSES)
def test_sequence_is_offered_where_no_layer_is_equivalent(save_port, system):
    """No torch, Caffe or TFLite layer has this padding, and no ONNX node has this divisor."""
    attributes = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 0, 2]}
    a = networks.OnnxPort([("AveragePool", attributes)])
    if system in ("onnx", "caffe"):
        pytest.importorskip("torch")
        a = networks.TorchPort(["AvgPool2d(3, 2, 1, divisor_override=4)"])
    b = PORT_CLASSES[system](CORRECT_STAGES[system][:1])
    path_a = save_port(a)
    (pair,) = diff_models(path_a, save_port(b)).pairs
    assert pair.fix.layer is None
    b.apply_fix(0, pair.fix.code)
    fixed_path = save_port(b)
    assert diff_models(path_a, fixed_path).exit_code == 0
    if b.run:
        np.testing.assert_allclose(b.run(fixed_path, X), a.run(path_a, X), atol=1e-5)


@pytest.mark.parametrize("system", ["onnx", "tflite"])
def test_adaptive_windows_are_fixed_with_gathers(save_port, system):
    pytest.importorskip("torch")
    a, b = (
        networks.TorchPort(["AdaptiveMaxPool2d(5)"]),
        PORT_CLASSES[system](CORRECT_STAGES[system][:1]),
    )
    path_a = save_port(a)
    (pair,) = diff_models(path_a, save_port(b)).pairs
    assert pair.difference.rule == "adaptive windows"
    b.apply_fix(0, pair.fix.code)
    fixed_path = save_port(b)
    assert diff_models(path_a, fixed_path).exit_code == 0
    np.testing.assert_array_equal(b.run(fixed_path, X), a.run(path_a, X))


def test_counterexample_has_the_outputs_of_both_layers(save_port):
    result = diff_models(save_port(make_port("caffe")), save_port(make_port("onnx", [0, 1, 2])))
    assert get_rules(result) == [rule for rule, _ in DRIFTS]
    for pair in result.pairs:
        example = pair.counterexample
        np.testing.assert_array_equal(poolserve.pool(example.x, pair.a.layer), example.expected)
        np.testing.assert_array_equal(poolserve.pool(example.x, pair.b.layer), example.actual)


@pytest.fixture
def diff_modules():
    """Compare two lists of torch.nn modules, given as source code."""
    torch = pytest.importorskip("torch")

    def diff_stages(a, b):
        return diff_models(
            networks.TorchPort(a).model, networks.TorchPort(b).model, torch.ones(networks.SHAPE)
        )

    return diff_stages


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (["MaxPool2d(3, 2, 1)"], ["ZeroPad2d(1)", "MaxPool2d(3, 2)"], "padding value"),
        (["ReLU()", "MaxPool2d(3, 2, 1)"], ["ReLU()", "ZeroPad2d(1)", "MaxPool2d(3, 2)"], None),
        (["MaxPool2d(3, 2, 1)", "ReLU()"], ["ZeroPad2d(1)", "MaxPool2d(3, 2)", "ReLU()"], None),
        (["MaxPool2d(3, 2, 1)"], ["ReplicationPad2d(1)", "MaxPool2d(3, 2)"], None),
        (["MaxPool2d(3, 2, 1)"], ["ConstantPad2d(1, -1)", "MaxPool2d(3, 2)"], "padding value"),
        (["AvgPool2d(3, 1, 1)"], ["ReflectionPad2d(1)", "AvgPool2d(3, 1)"], "padding value"),
        (["ReflectionPad2d(1)", "AvgPool2d(3)"], ["ReflectionPad2d(1)", "AvgPool2d(3)"], None),
        (["AdaptiveAvgPool2d(1)"], ["AvgPool2d(24)"], None),
        (["MaxPool2d(2)"], ["AvgPool2d(2)"], "reduction"),
        (["Conv2d(2, 2, 3)", "MaxPool2d(2)"], ["Conv2d(2, 2, 1)", "MaxPool2d(2)"], "input shape"),
    ],
)
def test_ops_next_to_a_pooling_are_compared(diff_modules, a, b, expected):
    result = diff_modules(a, b)
    assert get_rules(result) == [expected]
    assert result.exit_code == bool(expected)
    assert bool(result.pairs[0].counterexample) == (expected not in (None, "input shape"))


@pytest.mark.parametrize(
    ("a", "b", "replaces"),
    [
        (
            "ReflectionPad2d(1), MaxPool2d(3, 2, ceil_mode=True)",
            "ReflectionPad2d(1), MaxPool2d(3, 2)",
            ("pool0.1",),
        ),
        (
            "ZeroPad2d((0, 1, 0, 1)), MaxPool2d(3, 2, 1)",
            "Identity(), MaxPool2d(3, 2)",
            ("pool0.1",),
        ),
        ("Identity(), MaxPool2d(3, 2, 1)", "ZeroPad2d(1), MaxPool2d(3, 2)", ("pool0.1", "pool0.0")),
    ],
)
def test_fix_replaces_only_the_ops_that_it_names(save_port, a, b, replaces):
    pytest.importorskip("torch")
    a, b = (networks.TorchPort([f"Sequential({modules})"]) for modules in (a, b))
    fix = diff_models(save_port(a), save_port(b)).pairs[0].fix
    assert fix.replaces == replaces
    b.apply_fix(0, fix.code)
    np.testing.assert_array_equal(b.run(None, X), a.run(None, X))


def test_fix_does_not_replace_a_module_with_several_calls(save_port):
    torch = pytest.importorskip("torch")
    a = save_port(
        networks.CaffePort(
            ["kernel_size: 3 stride: 2 round_mode: FLOOR", "kernel_size: 3 stride: 2 pad: 1"]
        )
    )

    class Model(torch.nn.Module):
        def forward(self, x):
            return self.pool(self.pool(x))

    b = Model()
    b.pool = torch.nn.MaxPool2d(3, 2)
    first, second = diff_models(a, b, torch.ones(networks.SHAPE)).pairs
    assert (first.status, second.b.name) == ("agrees", "pool#2")
    assert second.fix.code.startswith("torch.nn.functional.max_pool2d(x, ")


def test_1d_pooling_equals_a_2d_one_of_height_1(tmp_path):
    pytest.importorskip("ai_edge_litert")
    torch = pytest.importorskip("torch")
    from support import tflite_models

    def diff_tflite(pad_size):
        operators = [
            tflite_models.make_operator("PAD", None, [[[0, 0], [pad_size, 2 - pad_size], [0, 0]]]),
            tflite_models.make_operator("EXPAND_DIMS", None, [1]),
            tflite_models.make_operator(
                "AVERAGE_POOL_2D",
                "Pool2DOptions",
                padding="VALID",
                filter_width=3,
                filter_height=1,
                stride_w=2,
                stride_h=1,
            ),
        ]
        (tmp_path / "b.tflite").write_bytes(tflite_models.build_model(operators, (1, 12, 2)))
        return diff_models(torch.nn.AvgPool1d(3, 2, 1), tmp_path / "b.tflite", torch.ones(1, 2, 12))

    assert diff_tflite(pad_size=1).exit_code == 0
    (pair,) = diff_tflite(pad_size=0).pairs
    assert pair.difference.rule == "windows" and '"filter_height": 1' in pair.fix.code


def test_difference_next_to_an_unreadable_op_is_not_checked(save_port):
    a, b = networks.CaffePort(["kernel_size: 3 pad: 1"]), networks.CaffePort(["kernel_size: 3"])
    custom_pad = 'layer { name: "custom" type: "Python" bottom: "data" top: "padded" }\n'
    b.stages[0] = custom_pad + b.stages[0].replace('"data"', '"padded"')
    result = diff_models(save_port(a), save_port(b), inputs={"padded": (1, 2, 26, 26)})
    assert result.exit_code == 2 and result.pairs[0].fix is None
    assert "custom (Python) next to it cannot be read" in result.pairs[0].problem


def test_decomposed_lp_pooling_is_not_checked(save_port):
    a = networks.OnnxPort([("LpPool", MAX_3_2 | {"p": 1})])
    b = networks.OnnxPort([("Abs", {}), ("AveragePool", MAX_3_2)])
    assert "part of an Lp pooling" in diff_models(save_port(a), save_port(b)).pairs[0].problem


@pytest.mark.live
@pytest.mark.parametrize("variant", ["float", "int8", "dynamic"])
def test_model_from_the_tflite_converter_agrees_with_its_source(tmp_path, variant):
    tf = pytest.importorskip("tensorflow")
    keras, layers = tf.keras, tf.keras.layers
    if keras.backend.backend() != "tensorflow":
        pytest.skip("the converter needs the TensorFlow backend of Keras")
    size = None if variant == "dynamic" else 32
    stages = [
        keras.Input((size, size, 3), name="image"),
        layers.Conv2D(4, 3),
        layers.ZeroPadding2D(1),
        layers.MaxPooling2D(3, 2),
        layers.UpSampling2D(2),
        layers.AveragePooling2D(3, 2, "same"),
        layers.ReLU(),
        layers.Cropping2D(1),
        layers.Conv2DTranspose(4, 3, 2),
        layers.Reshape((-1, 4)),
        layers.ZeroPadding1D((1, 2)),
        layers.AveragePooling1D(3, 2),
        layers.GlobalMaxPooling1D(),
    ]
    model = keras.Sequential(stages)
    model.save(tmp_path / "a.keras")
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if variant == "int8":
        x = np.random.default_rng(0).normal(size=(1, 32, 32, 3)).astype(np.float32)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: iter([[x]])
    (tmp_path / "b.tflite").write_bytes(converter.convert())
    inputs = dict.fromkeys(["image", "serving_default_image:0"], (1, 32, 32, 3))
    result = diff_models(tmp_path / "a.keras", tmp_path / "b.tflite", inputs=inputs)
    assert (result.exit_code, get_rules(result)) == (0, [None] * 4)


def test_fused_activation_equals_a_separate_one(save_port, tmp_path):
    pytest.importorskip("ai_edge_litert")
    from support import tflite_models

    def save_tflite(padding, activation):
        pool = tflite_models.make_pool(
            "MAX_POOL_2D", 3, 2, padding, fused_activation_function=activation
        )
        (tmp_path / "b.tflite").write_bytes(tflite_models.build_model([pool], (1, 24, 24, 2)))
        return tmp_path / "b.tflite"

    a = save_port(networks.OnnxPort([("MaxPool", MAX_3_2), ("Relu", {})]))
    assert get_rules(diff_models(a, save_tflite("VALID", "RELU"))) == [None]
    assert get_rules(diff_models(a, save_tflite("VALID", "RELU6"))) == ["clamp"]
    b = save_tflite("SAME", "RELU")
    assert dict(diff_models(a, b).pairs[0].fix.layer.params)["fused_activation_function"] == "RELU"
    assert diff_models(b, a).pairs[0].fix.layer.op == "MaxPool"


def test_node_that_onnx_runtime_computes_differently_is_a_drift(save_port):
    a = save_port(networks.CaffePort(["kernel_size: 3 stride: 2 round_mode: FLOOR"]))
    b = networks.OnnxPort([("MaxPool", MAX_3_2 | {"auto_pad": "VALID", "ceil_mode": 1})])
    (pair,) = diff_models(a, save_port(b)).pairs
    assert pair.difference.detail == "in ONNX Runtime, 11x11 in A, but 12x12 in B"
    b.apply_fix(0, pair.fix.code)
    assert b.run(save_port(b), X).shape == (1, 2, 11, 11)


def test_drift_in_size_is_reported_once(save_port):
    """As in GoogLeNet, the last window no longer fits its input after the drift."""
    stages = ["kernel_size: 3 stride: 2", "pool: AVE kernel_size: 12"]
    a = save_port(networks.CaffePort(stages))
    b = save_port(networks.CaffePort([f"{stages[0]} round_mode: FLOOR", stages[1]]))
    result = diff_models(a, b)
    assert (result.exit_code, get_rules(result)) == (1, ["output size", None])
    assert "12x12 in A, but 11x11 in B" in result.pairs[1].notes[0].detail
    b = save_port(networks.CaffePort([stages[0], "pool: STOCHASTIC kernel_size: 12"]))
    assert diff_models(a, b).pairs[1].problem.startswith("in B, pool='STOCHASTIC'")


def test_layer_without_a_partner_is_listed(save_port):
    stages = CORRECT_STAGES["caffe"]
    a = save_port(
        networks.CaffePort([stages[0], "pool: MAX kernel_size: 2 stride: 2", *stages[1:]])
    )
    b = save_port(make_port("onnx"))
    exit_code, report = run_diff(a, b, "--json")
    assert (exit_code, [node["name"] for node in report["only_in_a"]]) == (1, ["pool1"])
    assert [pair["status"] for pair in report["pairs"]] == ["agrees"] * 3
    assert "only in B: pool1: caffe Pooling kernel_size=2" in run_diff(b, a)[1]


def test_parallel_branches_pair_in_any_order(save_port):
    a, b = (networks.CaffePort([]) for _ in "ab")
    a.stages = [
        f'layer {{ name: "p{size}" type: "Pooling" bottom: "data" top: "p{size}" '
        f"pooling_param {{ kernel_size: {size} pad: {size // 2} }} }}"
        for size in (5, 9, 13)
    ]
    b.stages = a.stages[::-1]
    result = diff_models(save_port(a), save_port(b))
    assert [(pair.a.name, pair.b.name) for pair in result.pairs] == [
        (n, n) for n in ("p5", "p9", "p13")
    ]
    assert result.exit_code == 0


def test_command_prints_the_rule_the_counterexample_and_the_fix(save_port):
    a, b = save_port(make_port("caffe")), save_port(make_port("onnx", [1]))
    exit_code, output = run_diff(a, b)
    assert exit_code == 1
    assert "pool1 <-> pool1: differs\n" in output
    assert "  divisor: output [1, 0] is divided by 9 in A, but 6 in B\n" in output
    assert "[1, 2, 3, 4, 5, 6, 7, 8, 9], B gives 3 instead of 1.33333 at" in output
    assert 'make_node("AveragePool", ["out0"], ["out1"], ' in output and 'name="pool1")' in output
    assert output.endswith("Pooling layers: 2 agreeing, 1 differing.\n")
    report = run_diff(a, b, "--json")[1]
    assert (report["agree"], report["pairs"][1]["rule"]) == (False, "divisor")
    assert report["pairs"][1]["fix"]["replaces"] == ["pool1"]
    assert run_diff(a, a)[0] == 0


def test_exit_code_is_2_if_something_is_not_checked(save_port):
    a, b = save_port(make_port("caffe")), save_port(make_port("caffe"))
    b.write_text(b.read_text().replace("input_shape", "# "))
    exit_code, output = run_diff(a, b)
    assert exit_code == 2
    assert "B: Input data has no declared shape: size it with --dim or --input." in output
    assert run_diff(a, b, "--input", "data=1,2,24,24")[0] == 0
    assert run_diff(a, b, "--input-b", "data=1,2,30,30")[0] == 1
    b.write_text(a.read_text()[:-4])
    for arguments in ([a, b], [a, a, "--dim", "height=3"]):
        with pytest.raises(click.ClickException) as error:
            run_diff(*arguments)
        assert error.value.exit_code == 2


def test_fix_has_the_legacy_syntax_and_escapes_names(save_port, tmp_path):
    a, b = save_port(networks.OnnxPort([("MaxPool", MAX_3_2)])), tmp_path / "old.prototxt"
    header = 'input: "x" input_dim: [1, 2, 24, 24]\n'
    layer = r'layers { name: "a\"\033\n" type: POOLING bottom: "x" top: "pool" '
    layer += "pooling_param { kernel_size: 2 } }"
    b.write_text(header + layer)
    assert "\x1b" not in run_diff(a, b)[1]
    code = diff_models(a, b).pairs[0].fix.code
    assert code.startswith("layers {") and "type: POOLING" in code
    b.write_text(header + code)
    (pair,) = diff_models(a, b).pairs
    assert (pair.status, pair.b.name) == ("agrees", 'a"\x1b\n')


def test_keras_fix_keeps_its_layout_and_name(save_port, tmp_path):
    os.environ.setdefault("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    stages = CORRECT_STAGES["onnx"]
    a, b = save_port(networks.OnnxPort(stages)), tmp_path / "model.json"

    def save_keras(codes):
        namespace = {"keras": keras, "x": keras.Input((24, 24, 2))}
        inputs = namespace["x"]
        for code in codes:
            exec(code if "y = " in code else f"y = {code}(x)", namespace)
            namespace["x"] = namespace["y"]
        b.write_text(keras.Model(inputs, namespace["y"]).to_json())

    save_keras(
        [
            "keras.layers.MaxPooling2D(3, 2, name='stem')",
            "keras.layers.AveragePooling2D(3, 1, 'same')",
            "keras.layers.MaxPooling2D(3, 2, 'same')",
        ]
    )
    result = diff_models(a, b)
    assert get_rules(result) == [rule for rule, _ in DRIFTS]
    codes = [pair.fix.code for pair in result.pairs]
    assert (
        codes[0] == 'keras.layers.MaxPooling2D(pool_size=3, strides=2, padding="same", name="stem")'
    )
    save_keras(codes)
    fixed_result = diff_models(a, b)
    assert fixed_result.exit_code == 0
    assert [pair.b.name for pair in fixed_result.pairs] == [pair.b.name for pair in result.pairs]
