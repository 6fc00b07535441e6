"""`poolserve inspect` reports every pooling node of a model."""

import json

import click
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import AttributeProto, TensorProto, helper

from poolserve.cli.inspect import command

SHAPE = (1, 16, 8, 8)
WINDOW_ATTRIBUTES = {"kernel_shape": [2, 2], "strides": [2, 2]}
DOMAINS = ("local", "com.microsoft", "com.microsoft.nchwc", "org.pytorch.aten")


def make_opsets(opset):
    return [helper.make_opsetid("", opset), *(helper.make_opsetid(name, 1) for name in DOMAINS)]


def make_node(op, inputs=("x",), **attributes):
    return helper.make_node(op, inputs, ["y"], **attributes)


def make_function(name, node, opset=22, defaults=(), references=()):
    """Return a function of one node. `references` maps the node's attributes to the function's."""
    for attribute, reference in dict(references).items():
        node.attribute.add(name=attribute, ref_attr_name=reference, type=AttributeProto.INT)
    protos = [helper.make_attribute(*item) for item in dict(defaults).items()]
    required = sorted(set(dict(references).values()) - dict(defaults).keys())
    opsets = make_opsets(opset)
    return helper.make_function("local", name, ["x"], ["y"], [node], opsets, required, protos)


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def save_model(model_path):
    def save_nodes(
        *nodes, shape=SHAPE, dtype=TensorProto.FLOAT, opset=22, functions=(), weights=()
    ):
        x = helper.make_tensor_value_info("x", dtype, shape)
        y = helper.make_tensor_value_info("y", dtype, None)
        graph = helper.make_graph(nodes, "graph", [x], [y], weights)
        opsets = make_opsets(opset)
        model = helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)
        onnx.save(model, model_path)

    return save_nodes


@pytest.fixture
def run_inspect(model_path):
    """Return the exit code and the output, which is the list of nodes with --json."""

    def run_command(*flags):
        arguments = [str(model_path), *flags]
        result = CliRunner().invoke(
            command, arguments, standalone_mode=False, catch_exceptions=False
        )
        output = json.loads(result.stdout)["nodes"] if "--json" in flags else result.stdout
        return result.return_value, output

    return run_command


def assert_not_checked(run_inspect, reason):
    exit_code, (node,) = run_inspect("--to", "torch", "--json")
    assert exit_code == 1
    assert reason in node["problem"]
    exit_code, output = run_inspect("--to", "torch")
    assert exit_code == 1
    assert f"not checked: {node['problem']}" in output
    assert "1 pooling node; 0 can be ported to torch; 1 not checked." in output
    return node


@pytest.mark.parametrize(
    ("op", "domain", "attributes"),
    [
        ("QLinearAveragePool", "com.microsoft", WINDOW_ATTRIBUTES),
        ("QLinearGlobalAveragePool", "com.microsoft", {}),
        ("QLinearReduceMean", "com.microsoft", {"axes": [2, 3]}),
        ("NhwcMaxPool", "com.microsoft", WINDOW_ATTRIBUTES),
        ("MaxpoolWithMask", "com.microsoft", WINDOW_ATTRIBUTES),
        ("MaxPool", "com.microsoft.nchwc", WINDOW_ATTRIBUTES),
        ("GlobalAveragePool", "com.microsoft.nchwc", {}),
        ("ATen", "org.pytorch.aten", {"operator": "adaptive_avg_pool2d"}),
        ("MaxRoiPool", "", {"pooled_shape": [2, 2]}),
        ("RoiAlign", "", {}),
        ("MaxUnpool", "", WINDOW_ATTRIBUTES),
    ],
)
def test_unsupported_pooling_is_listed(save_model, run_inspect, op, domain, attributes):
    save_model(make_node(op, ["x"] * 3, domain=domain, **attributes))
    assert assert_not_checked(run_inspect, attributes.get("operator", op))["op"] == op


@pytest.mark.parametrize("axes_source", ["attribute", "initializer", "tensor", "ints"])
@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("ReduceMean", "onnx GlobalAveragePool"),
        ("ReduceMax", "onnx GlobalMaxPool"),
        ("ReduceL2", "onnx GlobalLpPool p=2"),
    ],
)
def test_spatial_reduction_is_checked(save_model, run_inspect, op, expected, axes_source):
    axes = onnx.numpy_helper.from_array(np.array([-1, 2]), "axes")
    if axes_source == "attribute":
        save_model(make_node(op, axes=[-1, 2]), opset=17)
    elif axes_source == "initializer":
        save_model(make_node(op, ["x", "axes"]), weights=[axes])
    else:
        value = {"value": axes} if axes_source == "tensor" else {"value_ints": [-1, 2]}
        constant = helper.make_node("Constant", [], ["axes"], **value)
        save_model(constant, make_node(op, ["x", "axes"]))
    exit_code, (node,) = run_inspect("--to", "torch", "--json")
    assert (exit_code, node["op"], node["words"]) == (0, op, expected)
    assert node["output_shape"] == [1, 16, 1, 1]


def test_reduction_without_keepdims_has_a_note(save_model, run_inspect):
    save_model(make_node("ReduceMean", axes=[2, 3], keepdims=0), opset=17)
    output = run_inspect("--to", "caffe")[1]
    assert "1x16x8x8 -> 1x16\n  ReduceMean, checked as onnx GlobalAveragePool\n" in output
    assert "note: keepdims=0" in output


@pytest.mark.parametrize(
    ("node", "opset", "shape", "reason"),
    [
        (make_node("ReduceMean", axes=[1, 2]), 17, SHAPE, "axes=[1, 2]"),
        (make_node("ReduceMean", axes=[3]), 17, SHAPE, "axes=[3]"),
        (make_node("ReduceMean", axes=[2, 3]), 17, None, "shape cannot be inferred"),
        (make_node("ReduceMean", ["x", "x"]), 22, SHAPE, "not a constant"),
        (make_node("ReduceSum", axes=[2, 3]), 11, SHAPE, "ReduceSum"),
    ],
)
def test_other_spatial_reduction_is_listed(save_model, run_inspect, node, opset, shape, reason):
    save_model(node, opset=opset, shape=shape)
    assert_not_checked(run_inspect, reason)


@pytest.mark.parametrize(
    ("axes", "shape"),
    [(None, SHAPE), ([1], SHAPE), ([-4, 2, 3], SHAPE), ([1, 2, 3], SHAPE), ([-1], (4, 8))],
)
def test_reduction_over_batch_or_channels_is_omitted(save_model, run_inspect, axes, shape):
    save_model(make_node("ReduceMean", axes=axes), opset=17, shape=shape)
    assert run_inspect("--to", "torch", "--json") == (0, [])


@pytest.mark.parametrize("callee", ["Inner", "Outer"])
def test_function_of_another_opset_is_listed(save_model, run_inspect, callee):
    functions = [
        make_function("Inner", make_node("MaxPool", name="stem", **WINDOW_ATTRIBUTES), opset=17),
        make_function("Outer", make_node("Inner", domain="local")),
    ]
    save_model(make_node(callee, domain="local"), opset=22, functions=functions)
    assert assert_not_checked(run_inspect, "function Inner")["name"].endswith("/stem")


def test_function_of_another_opset_does_not_hide_other_nodes(save_model, run_inspect):
    functions = [
        make_function("Activation", make_node("Relu"), opset=17),
        make_function("Stem", make_node("MaxPool", **WINDOW_ATTRIBUTES)),
    ]
    activation = helper.make_node("Activation", ["x"], ["activated"], domain="local")
    save_model(activation, make_node("Stem", ["activated"], domain="local"), functions=functions)
    exit_code, (node,) = run_inspect("--to", "torch", "--json")
    assert (exit_code, node["output_shape"]) == (0, [1, 16, 4, 4])


def test_malformed_axes_tensor_is_rejected(save_model, run_inspect):
    axes = TensorProto(name="axes", dims=[2], data_type=TensorProto.INT64, raw_data=b"short")
    save_model(make_node("ReduceMean", ["x", "axes"]), weights=[axes])
    with pytest.raises(click.ClickException, match=r"^model=.*is not valid"):
        run_inspect()


def test_recursive_function_is_rejected(save_model, run_inspect):
    call = make_node("Cycle", domain="local")
    save_model(call, functions=[make_function("Cycle", call)])
    with pytest.raises(click.ClickException, match="a function is recursive"):
        run_inspect()


@pytest.mark.parametrize(
    ("callee", "call_attributes", "outer_defaults", "expected"),
    [
        ("Inner", {}, {}, 1),
        ("Inner", {"inner_flag": 0}, {}, 0),
        ("Outer", {}, {}, 1),
        ("Outer", {}, {"outer_flag": 0}, 0),
        ("Outer", {"outer_flag": 1}, {"outer_flag": 0}, 1),
    ],
)
@pytest.mark.parametrize("in_subgraph", [False, True])
def test_function_attribute_defaults_apply(
    save_model, run_inspect, callee, call_attributes, outer_defaults, expected, in_subgraph
):
    pool = make_node("AveragePool", kernel_shape=[3, 3], pads=[1] * 4)
    inner = make_function(
        "Inner", pool, defaults={"inner_flag": 1}, references={"count_include_pad": "inner_flag"}
    )
    outer = make_function(
        "Outer",
        make_node("Inner", domain="local"),
        defaults=outer_defaults,
        references={"inner_flag": "outer_flag"},
    )
    call = make_node(callee, domain="local", **call_attributes)
    if in_subgraph:
        call.output[0] = "branch_output"
        output = helper.make_tensor_value_info("branch_output", TensorProto.FLOAT, None)
        branch = helper.make_graph([call], "branch", [], [output])
        call = make_node("If", ["condition"], then_branch=branch, else_branch=branch)
    condition = onnx.numpy_helper.from_array(np.array(True), "condition")
    save_model(call, functions=[inner, outer], weights=[condition])
    exit_code, nodes = run_inspect("--to", "torch", "--json")
    assert (exit_code, len(nodes)) == (0, 1 + in_subgraph)
    for node in nodes:
        assert node["layer"]["params"]["count_include_pad"] == expected
        assert ("count_include_pad=False" in node["port"]["code"]) == (not expected)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (TensorProto.BFLOAT16, "bfloat16"),
        (TensorProto.FLOAT16, "float16"),
        (TensorProto.FLOAT8E4M3FN, "float8_e4m3fn"),
    ],
)
def test_dtype_is_reported_exactly(save_model, run_inspect, dtype, expected):
    save_model(make_node("MaxPool", **WINDOW_ATTRIBUTES), dtype=dtype)
    exit_code, (node,) = run_inspect("--to", "caffe", "--json")
    assert (exit_code, node["dtype"]) == (1, expected)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 3, None, None), "its input has an unknown height and width"),
        ((1, 3, "rows", 8), "its input has an unknown height (rows)"),
    ],
)
def test_unknown_size_names_its_axes(save_model, run_inspect, shape, expected):
    save_model(make_node("MaxPool", **WINDOW_ATTRIBUTES), shape=shape)
    assert assert_not_checked(run_inspect, expected)["problem"] == expected


@pytest.mark.parametrize("flags", [(), ("--to", "torch"), ("--to", "tosa")])
def test_runtime_difference_is_reported(save_model, run_inspect, flags):
    attributes = {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "VALID", "ceil_mode": 1}
    save_model(make_node("MaxPool", **attributes))
    expected = "output size: 3x3 in onnx, but 4x4 in onnxruntime"
    output = run_inspect(*flags)[1]
    assert output.count(f"note: onnxruntime: {expected}") == 1
    assert output.endswith("onnxruntime differs from onnx on 1.\n")
    assert expected in run_inspect(*flags, "--json")[1][0]["runtime_difference"]


def test_sequence_is_offered_where_no_layer_is_equivalent(save_model, run_inspect):
    save_model(make_node("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    exit_code, output = run_inspect("--to", "tflite")
    assert exit_code == 1
    assert "  an equivalent sequence of ops (pad, pool):\n" in output and "// PADV2" in output
    (node,) = run_inspect("--to", "tflite", "--json")[1]
    assert node["port"]["sequence"]["steps"] == ["pad", "pool"]


def test_unchecked_node_names_are_escaped(save_model, run_inspect):
    save_model(make_node("\x1b[2JPool", name="\x1b[31m", domain="local"))
    output = run_inspect()[1]
    assert "\\x1b[2JPool" in output and "\x1b" not in output


@pytest.mark.live
def test_nchwc_node_from_onnx_runtime_is_not_checked(save_model, run_inspect, model_path):
    runtime = pytest.importorskip("onnxruntime")
    save_model(make_node("MaxPool", **WINDOW_ATTRIBUTES))
    options = runtime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(model_path), 4
    runtime.InferenceSession(model_path.read_bytes(), options, ["CPUExecutionProvider"])
    if "com.microsoft.nchwc" not in {node.domain for node in onnx.load(model_path).graph.node}:
        pytest.skip("ONNX Runtime has no NCHWc kernels for this CPU")
    assert_not_checked(run_inspect, "com.microsoft.nchwc")
