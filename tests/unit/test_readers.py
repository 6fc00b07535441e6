"""Each reader finds the pooling layers of a model, with the shapes that its framework computes."""

import json
import os
import pickle
import re
import sys
import zipfile

import numpy as np
import pytest

import poolserve
from poolserve import InvalidArgumentError
from poolserve.porting import inspect_model

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore:Constant folding", "ignore::DeprecationWarning"
)

CAFFE_NET = """\
name: "net"  # A comment with a brace: {
layer { name: "data" type: "Input" top: "data" input_param { shape: { dim: [2, 3, 33, 30] } } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param { num_output: 8 kernel_h: 3 kernel_w: 5 stride: 2 pad: 1 dilation: 2 } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool1" type: "Pooling" bottom: "conv" top: "pool1"
  pooling_param { pool: MAX kernel_size: 3 stride: 2 } }
layer { name: "up" type: "Deconvolution" bottom: "pool1" top: "up"
  convolution_param { num_output: 4 kernel_size: 4 stride: 2 } }
layer { name: "crop" type: "Crop" bottom: "up" bottom: "conv" top: "crop" crop_param { offset: 1 } }
layer { name: "concat" type: "Concat" bottom: "crop" bottom: "conv" top: "concat" }
layer { name: "slice" type: "Slice" bottom: "concat" top: "left" top: "right"
  slice_param { slice_point: 4 } }
layer { name: "reshape" type: "Reshape" bottom: "right" top: "reshape"
  reshape_param { shape { dim: 0 dim: 2 dim: -1 dim: 24 } } }
layer { name: "pool2" type: "Pooling" bottom: "reshape" top: "pool2"
  pooling_param { pool: 1, global_pooling: true } }
layer { name: "train" type: "Pooling" bottom: "left" top: "train" include { phase: TRAIN }
  pooling_param { kernel_size: 2 } }
"""
# Recorded from Caffe 1.0.
CAFFE_SHAPES = [((2, 8, 16, 12), (2, 8, 8, 6)), ((2, 2, 32, 24), (2, 2, 1, 1))]


def get_shapes(nodes):
    return [(node.input_shape, node.output_shape) for node in nodes]


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def keras():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    return pytest.importorskip("keras")


@pytest.fixture(scope="module")
def tflite():
    pytest.importorskip("ai_edge_litert")
    from support import tflite_models

    return tflite_models


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_caffe_shapes_propagate(write_file, encoding, newline):
    path = write_file("NET.PROTOTXT", CAFFE_NET.replace("\n", newline).encode(encoding))
    nodes = inspect_model(path)
    assert get_shapes(nodes) == CAFFE_SHAPES
    assert [node.name for node in nodes] == ["pool1", "pool2"]
    assert nodes[1].layer == poolserve.layer("caffe", "Pooling", pool="AVE", global_pooling=True)


def test_caffe_legacy_layers_are_read(write_file):
    text = """input: "data" input_dim: 1 input_dim: 3 input_dim: 9 input_dim: 9
    layers { name: "conv" type: CONVOLUTION bottom: "data" top: "conv" blobs_lr: 1
      convolution_param { num_output: 4 kernel_size: 2 } }
    layers { name: "pool" type: POOLING bottom: "conv" top: "pool"
      pooling_param { kernel_size: 3 stride: 2 } }"""
    path = write_file("net.prototxt", text)
    assert get_shapes(inspect_model(path)) == [((1, 4, 8, 8), (1, 4, 4, 4))]
    assert inspect_model(path, inputs={"data": (2, 3, 12, 6)})[0].output_shape == (2, 4, 5, 2)


def test_caffe_field_of_a_fork_is_not_ignored(write_file):
    text = CAFFE_NET.replace("pool: MAX", "pool: MAX ceil_mode: false")
    node = inspect_model(write_file("net.prototxt", text))[0]
    assert "no parameter 'ceil_mode'" in node.problem
    assert node.output_shape == (2, 8, "?", "?")


def test_caffe_lost_shape_can_be_supplied(write_file):
    path = write_file("net.prototxt", CAFFE_NET.replace('"Convolution"', '"Python"'))
    for node in inspect_model(path):
        assert "lost at node conv (Python); supply it with --input conv=SIZES" in node.problem
    assert get_shapes(inspect_model(path, inputs={"conv": (2, 8, 16, 12)})) == CAFFE_SHAPES
    with pytest.raises(InvalidArgumentError, match="did you mean data"):
        inspect_model(path, inputs={"dta": (1, 3, 8, 8)})


@pytest.fixture(scope="module")
def torch_model(torch):
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2),
        nn.ZeroPad2d((0, 1, 2, 1)),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Upsample(scale_factor=2),
        nn.AvgPool2d((3, 2), 1, padding=(1, 0), count_include_pad=False),
        nn.Flatten(2),
        nn.MaxPool1d(2, dilation=2),
        nn.AdaptiveAvgPool1d(1),
    ).eval()


def record_torch_shapes(model, x):
    shapes = []
    for module in model:
        y = module(x)
        shapes += [(tuple(x.shape), tuple(y.shape))] if "Pool" in type(module).__name__ else []
        x = y
    return shapes


@pytest.fixture(scope="module")
def torch_archive(torch, torch_model, tmp_path_factory):
    path, dim = tmp_path_factory.mktemp("torch") / "model.pt2", torch.export.Dim.AUTO
    example = torch.ones(2, 3, 21, 24)
    program = torch.export.export(torch_model, (example,), dynamic_shapes=({2: dim, 3: dim},))
    torch.export.save(program, path)
    return path


def test_torch_archive_has_the_example_or_the_supplied_shapes(torch, torch_model, torch_archive):
    nodes = inspect_model(torch_archive)
    assert get_shapes(nodes) == record_torch_shapes(torch_model, torch.ones(2, 3, 21, 24))
    assert [node.name for node in nodes] == ["2", "4", "6", "7"]
    expected = poolserve.layer("torch", "max_pool2d", kernel_size=3, stride=2, ceil_mode=True)
    assert nodes[0].layer == expected
    nodes = inspect_model(torch_archive, inputs={"input": (2, 3, 40, 35)})
    assert get_shapes(nodes) == record_torch_shapes(torch_model, torch.ones(2, 3, 40, 35))
    with pytest.raises(InvalidArgumentError, match="axis 1 has size 3 in the file"):
        inspect_model(torch_archive, inputs={"input": (2, 4, 21, 24)})


def test_torch_archive_is_read_without_running_its_code(torch_archive, tmp_path, monkeypatch):
    marker_path, path = tmp_path / "marker", tmp_path / "model.pt2"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    with zipfile.ZipFile(torch_archive) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            content = content.replace(b"Integer(-3)", f"open('{marker_path}', 'w')".encode())
            target.writestr(name, content if name.endswith(".json") else pickle.dumps(Payload()))
    monkeypatch.setitem(sys.modules, "torch", None)
    assert inspect_model(path)[0].output_shape == (2, 4, 6, 6)
    assert "lost at node" in inspect_model(path, inputs={"input": (2, 3, 40, 35)})[0].problem
    assert not marker_path.exists()


def test_module_layers_compute_what_the_module_does(torch):
    functional = torch.nn.functional

    class Model(torch.nn.Module):
        def forward(self, x):
            y, indices = functional.max_pool2d(x, 2, return_indices=True)
            return (
                y,
                functional.lp_pool2d(x, 3, 3, 2, ceil_mode=True),
                functional.lp_pool2d(x, 2, 2),
                functional.lp_pool2d(x, -np.inf, 2),
                functional.adaptive_max_pool2d(x, (None, 3)),
                functional.avg_pool2d(x[0], 2, divisor_override=3),
                x.amax((-1, -2), keepdim=True),
                x.mean((2, 3)),
                functional.max_unpool2d(y, indices, 2),
                x.mean(1),
            )

    x = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    *nodes, unpooling = inspect_model(Model(), x)
    for node, expected in zip(nodes, Model()(x)[:8], strict=True):
        actual = poolserve.pool(x.numpy()[0] if len(node.shape) == 3 else x.numpy(), node.layer)
        assert node.output_shape == expected.shape
        np.testing.assert_allclose(actual.reshape(expected.shape), expected, rtol=1e-5)
    assert [node.gives_indices for node in nodes] == [True] + [False] * 7
    assert unpooling.problem and unpooling.output_shape == (2, 3, 8, 8)


def test_module_errors_name_the_example_input(torch, torch_model):
    with pytest.raises(InvalidArgumentError, match="requires example_input"):
        inspect_model(torch_model)
    with pytest.raises(InvalidArgumentError, match="cannot trace Sequential on example_input"):
        inspect_model(torch_model, torch.ones(3))


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("has_dynamic_batch", [False, True])
def test_onnx_shapes_survive_pads_resizes_and_reshapes(
    torch, torch_model, tmp_path, opset, has_dynamic_batch
):
    path, x = tmp_path / "model.onnx", torch.ones(2, 3, 21, 24)
    options = {"dynamic_axes": {"x": {0: "batch"}}} if has_dynamic_batch else {}
    torch.onnx.export(
        torch_model, (x,), path, input_names=["x"], opset_version=opset, dynamo=False, **options
    )
    first_axis = int(has_dynamic_batch)
    for node, (input_shape, output_shape) in zip(
        inspect_model(path), record_torch_shapes(torch_model, x), strict=True
    ):
        assert node.input_shape[first_axis:] == input_shape[first_axis:]
        assert node.output_shape[first_axis:] == output_shape[first_axis:]


def save_onnx_text(write_file, body):
    import onnx.parser

    header = '<ir_version: 10, opset_import: ["": 22, "custom": 1, "com.microsoft": 1]>'
    return write_file("model.onnx", onnx.parser.parse_model(header + body).SerializeToString())


def test_onnx_lost_shape_can_be_supplied(write_file):
    body = """g (float[1,2,8,8] x) => (float y) {
        [warp] a = custom.Warp(x)
        b = Relu(a)
        y = MaxPool<kernel_shape=[2,2]>(b) }"""
    path = save_onnx_text(write_file, body)
    assert "lost at node warp (Warp); supply it with --input a=" in inspect_model(path)[0].problem
    assert inspect_model(path, inputs={"a": (1, 2, 5, 6)})[0].output_shape == (1, 2, 4, 5)


def test_onnx_shapes_survive_quantized_ops_and_unpooling(write_file):
    body = """g (uint8[1,2,9,8] x) => (float y) <float s = {0.5}, uint8 z = {0}> {
        a = com.microsoft.QLinearAveragePool<kernel_shape=[2,2], strides=[2,2]>(x, s, z, s, z)
        b = com.microsoft.QLinearAdd(a, s, z, a, s, z, s, z)
        c = DequantizeLinear(b, s, z)
        d, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(d, i) }"""
    nodes = inspect_model(save_onnx_text(write_file, body))
    assert [node.output_shape for node in nodes] == [(1, 2, 4, 4), (1, 2, 2, 2), (1, 2, 4, 4)]
    assert nodes[2].layer.is_unpooling and nodes[2].problem is None


def make_tflite_operators(tflite):
    convolution = {"stride_w": 2, "stride_h": 1, "dilation_h_factor": 2, "padding": "VALID"}
    weights = [np.ones((4, 3, 2, 3), np.float32), np.ones(4, np.float32)]
    return [
        tflite.make_operator("CONV_2D", "Conv2DOptions", weights, **convolution),
        tflite.make_operator("PAD", None, [[[0, 0], [1, 2], [0, 1], [0, 0]]]),
        tflite.make_pool("MAX_POOL_2D", 3, 2, "SAME", fused_activation_function="RELU6"),
        tflite.make_operator("RESHAPE", None, [[1, -1, 2, 2]]),
        tflite.make_pool("L2_POOL_2D", 2, 2, "VALID"),
        tflite.make_operator("RESIZE_BILINEAR", "ResizeBilinearOptions", [[5, 7]]),
        tflite.make_operator("MEAN", "ReducerOptions", [[1, 2]], keep_dims=False),
    ]


@pytest.mark.parametrize("shape", [(1, 12, 11, 3), (1, 17, 20, 3)])
def test_tflite_shapes_equal_the_interpreters(tflite, write_file, shape):
    content = tflite.build_model(make_tflite_operators(tflite), (1, 12, 11, 3))
    _, expected = tflite.run_model(content, np.ones(shape, np.float32))
    nodes = inspect_model(write_file("model.tflite", content), inputs={"x": shape})
    assert get_shapes(nodes) == [(expected[f"t{i - 1}"], expected[f"t{i}"]) for i in (2, 4, 6)]
    assert [node.layer.op for node in nodes] == ["MAX_POOL_2D", "L2_POOL_2D", "MEAN"]
    assert dict(nodes[0].layer.params)["fused_activation_function"] == "RELU6"


def test_tflite_unknown_sizes_are_reported(tflite, write_file):
    operators = [tflite.make_operator("Warp"), tflite.make_pool("MAX_POOL_2D", 2, 2, "VALID")]
    path = write_file("model.tflite", tflite.build_model(operators, (1, 8, 8, 2)))
    assert "lost at node t0 (Warp); supply it with --input t0=" in inspect_model(path)[0].problem
    assert inspect_model(path, inputs={"t0": (1, 6, 6, 2)})[0].output_shape == (1, 3, 3, 2)
    path.write_bytes(tflite.build_model(operators[1:], (1, 1, 1, 2), signature=[1, -1, -1, 2]))
    assert inspect_model(path)[0].problem == "its input has an unknown height and width"


def build_keras_model(keras, shape):
    """Return a model with nested and shared layers, and the tensors of each pooling call."""
    layers, calls = keras.layers, []

    def call_pooling(layer, x):
        calls.append((x, layer(x)))
        return calls[-1][1]

    inputs = keras.Input(shape, name="image")
    stem = keras.Sequential([layers.Conv2D(4, (3, 2), strides=2), layers.ZeroPadding2D((1, 2))])
    shared = layers.MaxPooling2D(3, 2, "same")
    x = call_pooling(shared, stem(inputs))
    x = layers.Conv2DTranspose(2, 3, strides=2)(layers.UpSampling2D((1, 2))(x))
    x = call_pooling(
        shared, layers.Concatenate()([x, layers.DepthwiseConv2D(1, depth_multiplier=2)(x)])
    )
    x = layers.Permute((3, 1, 2))(layers.Cropping2D(((1, 0), (0, 2)))(x))
    x = call_pooling(layers.AveragePooling2D(2, data_format="channels_first"), x)
    x = call_pooling(layers.GlobalMaxPooling1D(), layers.Reshape((-1, 3))(x))
    shapes = [tuple(("?", *tensor.shape[1:]) for tensor in call) for call in calls]
    return keras.Model(inputs, x), shapes


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".json"])
def test_keras_shapes_equal_those_of_keras(keras, tmp_path, suffix):
    path, (model, expected) = tmp_path / f"model{suffix}", build_keras_model(keras, (21, 18, 3))
    if suffix == ".json":
        path.write_text(
            json.dumps(json.loads(model.to_json()), indent=1), "utf-8-sig", newline="\r\n"
        )
    else:
        model.save(path)
    assert get_shapes(inspect_model(path)) == expected
    # With another input, no shape in the file applies.
    nodes = inspect_model(path, inputs={"image": (1, 30, 41, 3)})
    assert [node.output_shape[1:] for node in nodes] == [
        output_shape[1:] for _, output_shape in build_keras_model(keras, (30, 41, 3))[1]
    ]


def test_keras_2_configuration_is_read(write_file):
    def make_layer(class_name, name, inbound_nodes, **config):
        return {
            "class_name": class_name,
            "name": name,
            "config": config,
            "inbound_nodes": inbound_nodes,
        }

    paddings = {"paddings": [[0, 0], [1, 1], [0, 2], [0, 0]]}
    window = {"ksize": 2, "strides": 1, "padding": "VALID"}
    layers = [
        make_layer("InputLayer", "x", [], batch_input_shape=[None, 8, 8, 3]),
        make_layer("TFOpLambda", "pad", [["x", 0, 0, paddings]], function="compat.v1.pad"),
        make_layer("MaxPooling2D", "first", [[["pad", 0, 0, {}]]], pool_size=[2, 2]),
        make_layer("TFOpLambda", "second", [["first", 0, 0, window]], function="nn.max_pool2d"),
    ]
    config = {"layers": layers, "input_layers": [["x", 0, 0]], "output_layers": [["second", 0, 0]]}
    path = write_file("model.json", json.dumps({"class_name": "Model", "config": config}))
    assert [node.output_shape for node in inspect_model(path)] == [("?", 5, 5, 3), ("?", 4, 4, 3)]


def test_keras_lambda_is_not_run(keras, write_file):
    layers = keras.layers
    warp = layers.Lambda(
        lambda x: x[:, ::2], output_shape=lambda s: (s[0], s[1] and s[1] // 2, 2), name="warp"
    )
    model = keras.Sequential([keras.Input((None, 2), name="x"), warp, layers.MaxPooling1D()])
    path = write_file("model.json", model.to_json())
    (node,) = inspect_model(path, inputs={"x": (1, 12, 2)})
    assert "lost at node warp (Lambda); supply it with --input warp=SIZES" in node.problem
    assert inspect_model(path, inputs={"warp": (1, 6, 2)})[0].output_shape == (1, 3, 2)


@pytest.fixture
def model_contents(keras, tflite, torch_archive, write_file, tmp_path):
    model = build_keras_model(keras, (21, 18, 3))[0]
    model.save(tmp_path / "model.keras")
    model.save(tmp_path / "model.h5")
    onnx_body = "g (float[1,2,8,8] x) => (float y) { y = GlobalMaxPool(x) }"
    return {
        ".prototxt": CAFFE_NET.encode(),
        ".json": model.to_json().encode(),
        ".keras": (tmp_path / "model.keras").read_bytes(),
        ".h5": (tmp_path / "model.h5").read_bytes(),
        ".pt2": torch_archive.read_bytes(),
        ".tflite": tflite.build_model(make_tflite_operators(tflite), (1, 12, 11, 3)),
        ".onnx": save_onnx_text(write_file, onnx_body).read_bytes(),
    }


def test_truncated_file_gets_one_line_with_the_cause(model_contents, write_file):
    for suffix, content in model_contents.items():
        for fraction in (0.21, 0.5, 0.75):
            path = write_file(f"cut{suffix}", content[: int(len(content) * fraction)])
            with pytest.raises(InvalidArgumentError) as error:
                inspect_model(path)
            assert re.fullmatch(r"model=.*: is not .*truncated.*", str(error.value))


def test_corrupt_file_raises_only_pool_errors(model_contents, write_file):
    generator, error_count = np.random.default_rng(0), 0
    for suffix in (".prototxt", ".json", ".tflite", ".onnx"):
        for _ in range(40):
            content = np.frombuffer(model_contents[suffix], np.uint8).copy()
            content[generator.integers(len(content), size=2)] = generator.choice(
                list(b"\0 -019a"), 2
            )
            try:
                inspect_model(write_file(f"corrupt{suffix}", content.tobytes()))
            except InvalidArgumentError:
                error_count += 1
    assert 0 < error_count < 160


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("model.pth", "", "is a pickle, which is never loaded"),
        ("model.caffemodel", "", "pass the network's .prototxt"),
        ("solver.prototxt", "base_lr: 0.01", "has no `layer` or `layers` block"),
        ("model.json", '{"class_name": "Net", "config": {}}', "class Net stores no layers"),
        ("model.json", "{}", "it lacks 'config'"),
        ("model.txt", "layer {}", "need one of the suffixes .prototxt"),
        ("model.prototxt", "a {" * 5000, "recursion"),
    ],
    ids=lambda value: value[:20],
)
def test_other_file_is_rejected_with_the_cause(write_file, name, content, expected):
    with pytest.raises(InvalidArgumentError, match=expected):
        inspect_model(write_file(name, content))


def test_missing_package_names_the_extra(write_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InvalidArgumentError, match=r"h5py package: install poolserve\[keras\]"):
        inspect_model(write_file("model.h5", ""))
