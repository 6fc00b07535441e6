"""Layers as users paste them give the same layer as the documented spelling."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import poolserve
from poolserve import InvalidArgumentError, layer
from poolserve.porting import format_source
from support import golden

TORCH_LAYER = layer("torch", "max_pool2d", kernel_size=3, stride=2)
CAFFE_LAYER = layer("caffe", "Pooling", pool="AVE", kernel_size=3, round_mode="FLOOR")
KERAS_LAYER = layer("keras", "MaxPooling2D", pool_size=(3, 2), padding="same")
ONNX_LAYER = layer("onnx", "MaxPool", kernel_shape=[3, 2], auto_pad="SAME_UPPER")
CAFFE_TEXT = """\ufefflayer {
  name: "pool#1"  # kernel_size: 5
  type: "Pooling"
  pooling_param {
    pool: AVE  # or MAX
    kernel_size: 3
    round_mode: FLOOR
  }
}""".replace("\n", "\r\n")
X = np.random.default_rng(0).standard_normal((2, 7, 8, 9), np.float32)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["MaxPool2d(kernel_size=3, stride=2)"], TORCH_LAYER),
        (["torch", "maxpool2d(3, 2,),"], TORCH_LAYER),
        (["torch MaxPool2d kernel_size=3, stride=2,"], TORCH_LAYER),
        (["torch", "max_pool2d kernel_size = 3 stride = 2"], TORCH_LAYER),
        (["  (maxpool): MaxPool2d(kernel_size=3, stride=2)\n"], TORCH_LAYER),
        (["self.pool = nn.MaxPool2d(\n    3,  # The window.\n    stride=2,\n)"], TORCH_LAYER),
        (["torch", "x = F.max_pool2d(self.relu(x), 3, 2)"], TORCH_LAYER),
        (["torch.nn.functional.max_pool2d(input=x, kernel_size=3, stride=2)"], TORCH_LAYER),
        (
            ["LPPool1d(-math.inf, kernel_size=torch.Size([2]))"],
            layer("torch", "lp_pool1d", norm_type="-inf", kernel_size=[2]),
        ),
        (["torch", "max_unpool1d(y, indices, 2)"], layer("torch", "max_unpool1d", kernel_size=2)),
        (["paddle.nn.MaxPool2D(3)"], layer("paddle", "max_pool2d", kernel_size=3)),
        (["caffe", "pool: AVE kernel_size: 3 round_mode: FLOOR"], CAFFE_LAYER),
        (["pool: 1, kernel_size: 3; round_mode: 1"], CAFFE_LAYER),
        (["caffe Pooling pool: AVE\nkernel_size:3 round_mode=FLOOR"], CAFFE_LAYER),
        ([CAFFE_TEXT], CAFFE_LAYER),
        (["x = tf.keras.layers.MaxPool2D((3, 2), padding='same', name='p')(x)"], KERAS_LAYER),
        (['MaxPool2D(pool_size=[ 3, 2 ], padding="same")'], KERAS_LAYER),
        (["model.add(MaxPooling2D((3, 2), padding='same'))"], KERAS_LAYER),
        (["keras MaxPooling2D pool_size=( 3 , 2 ) padding=same"], KERAS_LAYER),
        (
            ["tf.nn.max_pool2d(x, 3, 2, 'SAME')"],
            layer("tensorflow", "max_pool2d", ksize=3, strides=2, padding="SAME"),
        ),
        (["MaxPool(kernel_shape=[3, 2], auto_pad='SAME_UPPER')"], ONNX_LAYER),
    ],
)
def test_pasted_text_gives_the_documented_layer(arguments, expected):
    assert layer(*arguments) == expected


@pytest.mark.parametrize("system", ["caffe", "keras", "onnx", "paddle", "tensorflow", "torch"])
def test_printed_source_code_parses_to_the_same_result(system):
    for pooling, x in golden.load_valid_cases(system):
        if pooling.op != "MaxUnpool":  # Its `output_shape` is an input, not an attribute.
            shape, dtype = x.shape, x.dtype.name
            parsed = layer(format_source(pooling, dtype))
            assert parsed.translate(shape, dtype) == pooling.translate(shape, dtype)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["F.max_pool2d(x, 3)"], "valid in paddle and torch: name its system"),
        (["paddle", "torch.nn.MaxPool2d(3)"], "the layer is from torch"),
        (["MaxPool2d(3, 2, 0, 1, True)"], "needs the argument True as NAME=VALUE"),
        (["MaxPool2d(3, kernel_size=2)"], "'kernel_size' is given twice"),
        (["MaxPool2d(3, strides=2)"], "did you mean stride?"),
        (["MaxPool2d(3, **options)"], r"no parameter '\*\*'"),
        (["MaxPool2d(3, stride=2"], "does not start one complete Python call"),
        (["torch", "kernel_size=3"], "a torch layer needs an op"),
        (["torch", "max_pool2d kernel_size=3 2"], "'2' is not NAME=VALUE"),
        (["torch", "max_pool2d kernel_size= stride=2"], "'kernel_size=' is not NAME=VALUE"),
        (["toch max_pool2d kernel_size=3"], "did you mean torch?"),
        (["Conv2d(3, 3, 3)"], "is not an op or a system"),
        ([CAFFE_TEXT * 2], "expected one complete pooling_param, but found 2"),
        (["MaxPool2d(" + "3," * 10**5 + ")"], "exceeds 16384"),
        ([object()], "must be text, or a pooling module"),
    ],
)
def test_ambiguous_or_malformed_text_names_the_cause(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        layer(*arguments)


def test_infinite_exponent_is_printed_as_a_number():
    code = format_source(layer("LPPool1d(math.inf, 2)"))
    assert 'norm_type=float("inf")' in code


def test_variable_is_not_mistaken_for_the_input():
    with pytest.raises(InvalidArgumentError, match="kernel_size='k': must be an integer"):
        poolserve.pool(X, layer("MaxPool2d(k, 2)"))


def test_text_is_never_evaluated(tmp_path):
    path = tmp_path / "created"
    with pytest.raises(InvalidArgumentError, match="must be an integer"):
        poolserve.pool(X, layer(f"MaxPool2d(kernel_size=open({str(path)!r}, 'w').write('abc'))"))
    assert not path.exists()


TOKENS = ["torch ", "MaxPool2d", "make_node", "pooling_param", "stride", "x", "3", "-", "*", "..."]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*TOKENS, *"()[]{}=:,.'# \n\0"]), max_size=12))
def test_any_text_gives_a_layer_or_an_invalid_argument_error(tokens):
    try:
        assert layer("".join(tokens)).spec
    except InvalidArgumentError as error:
        assert str(error).isprintable()


def test_enum_numbers_equal_their_names():
    window = {"stride_w": 1, "stride_h": 1, "filter_width": 2, "filter_height": 2}
    numbered = layer("tflite", "MAX_POOL_2D", padding=1, fused_activation_function=3, **window)
    named = {"padding": "VALID", "fused_activation_function": "RELU6"}
    assert numbered == layer("tflite", "MAX_POOL_2D", **named, **window)
    for value in (2, 3, True):  # 2 is STOCHASTIC.
        with pytest.raises(InvalidArgumentError, match=r"^pool="):
            poolserve.pool(X, layer("caffe", "Pooling", pool=value, kernel_size=2))


def test_onnx_node_and_its_repeated_fields_are_accepted():
    node = onnx.helper.make_node("MaxPool", ["x"], ["y"], **dict(ONNX_LAYER.params))
    auto_pad, kernel_shape = node.attribute
    assert layer(node) == ONNX_LAYER
    assert (
        layer("onnx", "MaxPool", kernel_shape=kernel_shape.ints, auto_pad=auto_pad.s) == ONNX_LAYER
    )
    assert layer("onnxruntime", node).system == "onnxruntime"
    node.domain = "com.microsoft.nchwc"
    with pytest.raises(InvalidArgumentError, match="default domain"):
        layer(node)


@pytest.mark.parametrize("batch_size", [-1, None])
def test_batch_size_may_be_unknown(batch_size):
    arguments = {"to": "tflite", "shape": (batch_size, *X.shape[1:])}
    assert poolserve.compare(TORCH_LAYER, "MaxPool2d(3, 2)", shape=arguments["shape"])
    assert poolserve.convert(TORCH_LAYER, **arguments).op == "MAX_POOL_2D"
    y = poolserve.convert_to_sequence(TORCH_LAYER, **arguments).run(X)
    np.testing.assert_array_equal(y, poolserve.pool(X, TORCH_LAYER))


def test_pytorch_modules_and_tensors_are_accepted():
    import torch
    from torch import nn

    for module in (
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d((3, 2), padding=1, count_include_pad=False),
        nn.AvgPool3d(2, divisor_override=3),
        nn.LPPool2d(2, 3),
        nn.AdaptiveAvgPool2d((None, 4)),
    ):
        expected = module(torch.from_numpy(X)).numpy()
        golden.assert_matches(poolserve.pool(X, layer(module)), expected)
        if "divisor_override" not in vars(module):  # The repr of an average omits parameters.
            golden.assert_matches(poolserve.pool(X, layer(repr(module))), expected)
    window = {"kernel_size": torch.tensor(3), "stride": torch.tensor(2)}
    assert layer("torch", "MaxPool2d", **window) == TORCH_LAYER
    assert poolserve.compare(nn.MaxPool2d(3, 2), TORCH_LAYER, shape=torch.Size([1, 3, 8, 8]))

    class PaddedPool(nn.MaxPool2d):
        def forward(self, x):
            return super().forward(nn.functional.pad(x, [0, 1, 0, 1]))

    with pytest.raises(InvalidArgumentError, match=r"overrides MaxPool2d\.forward"):
        layer(PaddedPool(2))


@pytest.mark.extended
def test_keras_layers_are_accepted(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    import keras

    for keras_layer in (
        keras.layers.MaxPool2D((3, 2), padding="same"),
        keras.layers.AveragePooling2D(3, 2, "same", data_format="channels_first"),
        keras.layers.GlobalAveragePooling2D(),
    ):
        expected = keras.ops.convert_to_numpy(keras_layer(X))
        golden.assert_matches(poolserve.pool(X, layer(keras_layer)), expected)
