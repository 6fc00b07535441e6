"""The convert, explain, inspect and run commands, invoked through `main`."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import poolserve
from poolserve import Descriptor
from poolserve.cli import main, options
from poolserve.cli import run as run_command
from poolserve.cli.chunks import split_pooling
from poolserve.porting.semantics import ResolvedPooling
from poolserve_client.core.dtypes import DTYPES
from support.servers import POOLSERVE_COMMAND

LAYER_ARGUMENTS = "torch max_pool2d kernel_size=3 stride=2"
LAYER = options.parse_layer(tuple(LAYER_ARGUMENTS.split()))


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """A function that runs a command in an empty directory, returning (code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def invoke_main(command_line):
        monkeypatch.setattr(sys, "argv", ["poolserve", *shlex.split(command_line)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        exit_code, (stdout, stderr) = exit_info.value.code, capsys.readouterr()
        if isinstance(exit_code, str):  # The interpreter would print it, and exit with 1.
            return 1, stdout, f"{stderr}{exit_code}\n"
        return exit_code or 0, stdout, stderr

    return invoke_main


def assert_one_line_error(result, expected_message):
    exit_code, stdout, stderr = result
    assert exit_code and not stdout
    assert stderr.startswith("poolserve: ") and stderr.count("\n") == 1
    assert expected_message in stderr


@pytest.mark.parametrize("name", ["convert", "explain", "inspect", "run"])
def test_help_has_examples(run_cli, name):
    assert f"Examples:\n    poolserve {name} " in run_cli(f"{name} --help")[1]


@pytest.mark.parametrize(
    "arguments",
    [
        "torch max_pool2d ceil_mode=true kernel_size=3,2 stride=[2]",
        "torch lp_pool2d kernel_size=2 norm_type=-inf",
        "torch adaptive_avg_pool2d output_size=null,3",
        "paddle max_pool2d kernel_size=2 padding=[[0,0],[0,0],[1,0],[0,1]]",
        "paddle_legacy pool pool_type=max-projection size_x=2",
        "tflite MAX_POOL_2D filter_height=1 filter_width=1 fused_activation_function=NONE "
        "stride_h=1 stride_w=1",
    ],
)
def test_layer_arguments_round_trip(arguments):
    assert options.format_layer(options.parse_layer(tuple(arguments.split()))) == arguments


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("explain torch --shape 1,1,4,4", "SYSTEM OP"),
        ("explain torch max_pool2d 3 --shape 1,1,4,4", "'3' is not NAME=VALUE"),
        (f"explain {LAYER_ARGUMENTS} stride=1 --shape 1,1,4,4", "'stride' is given twice"),
        ("explain torch max_pool2d kernel=3 --shape 1,1,4,4", "did you mean kernel_size"),
        ("explain torch max_pool2d kernel_size={1} --shape 1,1,4,4", "kernel_size="),
        (f"explain {LAYER_ARGUMENTS} --shape 1,a", "'1,a' is not a shape"),
        (f"explain {LAYER_ARGUMENTS} --shape 1,1,2,2", "does not fit"),
        (f"explain {LAYER_ARGUMENTS} --shape 1,1,4,4 --dtype text", "dtype="),
        (f"convert {LAYER_ARGUMENTS} --shape 1,1,4,4 --to mxnet", "mxnet"),
        (f"convert {LAYER_ARGUMENTS} --shape 1,1,4,4", "--to"),
        (f"convert {LAYER_ARGUMENTS} dilation=2 --shape 1,1,9,9 --to caffe", "dilation"),
        (f"run missing.npy out.npy {LAYER_ARGUMENTS}", "missing.npy"),
    ],
)
def test_invalid_arguments_print_one_line_error(run_cli, command_line, expected_message):
    assert_one_line_error(run_cli(command_line), expected_message)


def test_convert_prints_code_to_stdout_and_notes_to_stderr(run_cli):
    exit_code, stdout, stderr = run_cli(
        f"convert {LAYER_ARGUMENTS} --shape 1x64x112x112 --to Caffe"
    )
    assert exit_code == 0
    assert stdout.startswith("layer {") and "round_mode: FLOOR" in stdout
    assert "note: nan: propagated in torch, but skipped in caffe" in stderr


@pytest.mark.parametrize(
    ("pasted", "documented"),
    [
        ("torch 'MaxPool2d(kernel_size=3, stride=2)'", LAYER_ARGUMENTS),
        ("'MaxPool2d(3, 2)'", LAYER_ARGUMENTS),
        ("torch MaxPool2d kernel_size=3, stride=2,", LAYER_ARGUMENTS),
        ("caffe Pooling pool: MAX kernel_size: 3", "caffe Pooling pool=MAX kernel_size=3"),
        ("caffe 'pool: 0 kernel_size: 3'", "caffe Pooling pool=MAX kernel_size=3"),
    ],
)
@pytest.mark.parametrize("shape", ["'torch.Size([1, 3, 8, 8])'", "-1,3,8,8", "'(None, 3, 8, 8)'"])
def test_pasted_layer_and_shape_equal_the_documented_ones(run_cli, pasted, documented, shape):
    expected = run_cli(f"explain {documented} --shape 1,3,8,8")
    assert expected[0] == 0
    assert run_cli(f"explain {pasted} --shape {shape}") == expected


def test_convert_offers_a_sequence_where_no_layer_is_equivalent(run_cli):
    command_line = f"convert {LAYER_ARGUMENTS} padding=1 --shape 1,64,112,112 --to tflite"
    exit_code, offered_code, stderr = run_cli(command_line)
    assert exit_code == 1 and "a sequence is equivalent (pad, pool); see --sequence" in stderr
    exit_code, code, stderr = run_cli(f"{command_line} --sequence")
    assert (exit_code, code) == (0, offered_code) and "PADV2" in code and "note: layout" in stderr
    report = json.loads(run_cli(f"{command_line} --json")[1])
    assert not report["portable"] and report["sequence"]["code"] == code.rstrip()
    result = run_cli(f"{command_line} dilation=2 --sequence")
    assert_one_line_error(result, "no sequence of tflite ops is equivalent")


def test_run_drops_the_spatial_axes_of_a_global_keras_layer(run_cli):
    np.save("in.npy", x := np.arange(48, dtype=np.float32).reshape(2, 2, 4, 3))
    result = run_cli("run in.npy out.npy keras GlobalMaxPooling2D --chunk-bytes 32")
    assert result[:2] == (0, "out.npy: float32 2x3\n")
    np.testing.assert_array_equal(np.load("out.npy"), x.max((1, 2)), strict=True)


def test_convert_reports_counterexample_as_json(run_cli):
    exit_code, stdout, _ = run_cli(
        "convert torch lp_pool2d norm_type=3 kernel_size=2 --shape 1,1,2,2 --to onnx --json"
    )
    report = json.loads(stdout, parse_constant=pytest.fail)
    assert (exit_code, report["portable"], report["rule"]) == (1, False, "reduction")
    assert report["counterexample"]["expected"] == [[[["nan"]]]]


def test_explain_compares_system_defaults(run_cli):
    command_line = f"explain {LAYER_ARGUMENTS} --shape 1,64,112,112 --compare"
    rows = json.loads(run_cli(f"{command_line} --json")[1])["compare"]
    sizes = {row["layer"]["system"]: row["output_size"] for row in rows}
    assert (sizes["torch"], sizes["caffe"], sizes["tosa"]) == ([55, 55], [56, 56], None)
    stdout = run_cli(command_line)[1]
    assert "1x64x55x55" in stdout and "caffe          56x56" in stdout
    assert "Window 55 is dropped: the size rounds down." in stdout


def test_explain_draws_padding_overhang_and_divisors(run_cli):
    command_line = "explain caffe Pooling pool=AVE kernel_size=3 stride=2 pad=1 --shape 1,1,6,6"
    stdout = run_cli(command_line)[1]
    assert "input  o # # # # # # o ~\n      0  o # #\n" in stdout
    assert "row 3  6         6         4" in stdout


def test_explain_finds_empty_windows_on_a_very_large_axis(run_cli):
    command_line = "explain onnx AveragePool kernel_shape=2 pads=100,0 --shape 1,1,1000000000000"
    stdout = run_cli(command_line)[1]
    assert "Windows 0 to 98 are empty." in stdout and "The first empty window gives 0." in stdout
    assert len(stdout.splitlines()) < 25


def save_model(nodes, shape, opset=22):
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper
    x, y = (
        helper.make_tensor_value_info(name, 1, dims) for name, dims in (("x", shape), ("y", None))
    )
    graph = helper.make_graph(
        [helper.make_node(*args, **attributes) for *args, attributes in nodes], "g", [x], [y]
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), "model.onnx"
    )


NODES = [
    ("MaxPool", ["x"], ["a"], {"name": "stem", "kernel_shape": [3, 3], "strides": [2, 2]}),
    ("Relu", ["a"], ["b"], {}),
    ("AveragePool", ["b"], ["y"], {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER"}),
]


def test_inspect_reports_portability_of_each_node(run_cli):
    save_model(NODES, ["batch", 64, 112, 112])
    exit_code, stdout, _ = run_cli("inspect model.onnx --to caffe")
    assert exit_code == 1
    assert "stem: float32 [batch]x64x112x112 -> [batch]x64x55x55" in stdout
    assert "round_mode: FLOOR" in stdout and "(divisor: " in stdout
    assert stdout.endswith("2 pooling nodes; 1 can be ported to caffe.\n")
    assert run_cli("inspect model.onnx --to torch")[0] == 0
    average = json.loads(run_cli("inspect model.onnx --json")[1])["nodes"][1]
    assert "torch" in average["ports_to"] and average["refused_by"]["caffe"] == "divisor"


def test_inspect_resolves_symbolic_dimensions(run_cli):
    save_model(NODES, [1, 3, "side", "side"])
    assert "Input x is 1x3x[side]x[side]: size it with" in run_cli("inspect model.onnx")[1]
    for flag in ("--dim side=9", "--input x=1,3,9,9"):
        nodes = json.loads(run_cli(f"inspect model.onnx {flag} --json")[1])["nodes"]
        assert [node["output_shape"] for node in nodes] == [[1, 3, 4, 4]] * 2
    assert_one_line_error(run_cli("inspect model.onnx --dim sied=9"), "did you mean side")
    assert_one_line_error(run_cli("inspect model.onnx --dim side=0"), "side=0")
    assert_one_line_error(run_cli("inspect model.onnx --input x=9,9"), "4 axes")


@pytest.mark.parametrize(
    ("attributes", "sizes"),
    [
        ({"kernel_shape": [2], "pads": [1, 1], "ceil_mode": 1}, [5, 3, 2]),
        ({"kernel_shape": [3], "pads": [0, 0], "auto_pad": "SAME_UPPER"}, [13, 7, 4]),
        ({"kernel_shape": [2], "auto_pad": "VALID", "ceil_mode": 1}, [11, 5, 2]),
    ],
)
def test_inspect_propagates_correct_shapes_when_onnx_inference_is_wrong(run_cli, attributes, sizes):
    pools = [
        ("MaxPool", [input_name], [output_name], attributes | {"strides": [2]})
        for input_name, output_name in ("xa", "bc")
    ]
    nodes = [pools[0], ("Relu", ["a"], ["b"], {}), pools[1], ("GlobalMaxPool", ["c"], ["y"], {})]
    save_model(nodes, ["batch", 1, sizes[0]], opset=17)
    node_reports = json.loads(run_cli("inspect model.onnx --json")[1])["nodes"]
    assert [node["input_shape"][-1] for node in node_reports] == sizes
    assert node_reports[0]["layer"] == node_reports[1]["layer"]


def test_inspect_escapes_control_characters_in_names(run_cli):
    save_model([("GlobalMaxPool", ["x"], ["y"], {"name": "\x1b[2J[red]\n"})], [1, 1, 4, 4])
    assert run_cli("inspect model.onnx")[1].startswith("\\x1b[2J[red]\\n: float32")


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_inspect_rejects_non_onnx_files(run_cli, tmp_path, content):
    pytest.importorskip("onnx")
    (tmp_path / "model.onnx").write_bytes(content)
    assert_one_line_error(run_cli("inspect model.onnx"), "is not an ONNX file")


def create_input(shape=(3, 4, 21, 17)):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    "transform", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x[:0]]
)
@pytest.mark.parametrize("output_name", ["out.npy", "in.npy"])
def test_run_pools_a_file(run_cli, transform, output_name):
    x = transform(create_input())
    np.save("in.npy", x)
    assert run_cli(f"run in.npy {output_name} {LAYER_ARGUMENTS} --chunk-bytes 500")[0] == 0
    np.testing.assert_array_equal(np.load(output_name), poolserve.pool(x, LAYER), strict=True)
    assert {path.name for path in Path().iterdir()} == {"in.npy", output_name}


def test_run_pools_on_a_server(run_cli, server):
    np.save("in.npy", x := create_input())
    stdout = run_cli(
        f"run in.npy out.npy {LAYER_ARGUMENTS} --server {server.address} --chunk-bytes 4KiB --json"
    )[1]
    assert json.loads(stdout) == {"output": "out.npy", "shape": [3, 4, 10, 8], "dtype": "float32"}
    np.testing.assert_array_equal(np.load("out.npy"), poolserve.pool(x, LAYER))


def test_run_reports_plaintext_server_in_one_line(server, tmp_path):
    np.save(input_path := tmp_path / "in.npy", create_input())
    flags = ["--server", server.address, "--tls", "--timeout", "0.5", "--device", "CPU"]
    command = [*POOLSERVE_COMMAND, "run", input_path, input_path, *LAYER_ARGUMENTS.split(), *flags]
    process = subprocess.run(command, capture_output=True, text=True)
    assert_one_line_error((process.returncode, process.stdout, process.stderr), "does not use TLS")


def test_explain_rejects_compare_for_adaptive_pooling(run_cli):
    command_line = "explain torch adaptive_avg_pool2d output_size=5 --shape 1,1,13,13 --compare"
    assert_one_line_error(run_cli(command_line), "adaptive")


SLIDING_WINDOW_FIELDS = st.fixed_dictionaries(
    {
        "window": st.integers(1, 4),
        "stride": st.integers(1, 3),
        "dilation": st.integers(1, 2),
        "padding": st.tuples(st.integers(0, 4), st.integers(0, 4)).map(lambda pair: [pair] * 2),
        "rounding": st.sampled_from(["floor", "ceil"]),
        "count_padding": st.booleans(),
    }
)
ADAPTIVE_WINDOW_FIELDS = st.fixed_dictionaries({"output_size": st.integers(1, 5)})


@settings(max_examples=50)
@given(
    window_fields=SLIDING_WINDOW_FIELDS | ADAPTIVE_WINDOW_FIELDS,
    layout=st.sampled_from(["NCHW", "NHWC"]),
    max_chunk_bytes=st.sampled_from([300, 1, 2000]),
)
def test_chunked_output_equals_unchunked_output(window_fields, layout, max_chunk_bytes):
    x = create_input((2, 9, 11, 10)).round()
    pooling = Descriptor(reduction="average", layout=layout, **window_fields)
    expected = poolserve.pool(x, pooling)
    y = np.full_like(expected, 99)
    for chunk in split_pooling(ResolvedPooling(pooling, x.shape, "float32"), max_chunk_bytes):
        y[chunk.output_slices] = poolserve.pool(x[chunk.input_slices], chunk.pooling)
    np.testing.assert_array_equal(y, expected)


def test_split_pooling_bounds_chunk_size_within_one_plane():
    chunks = split_pooling(ResolvedPooling(LAYER, (1, 1, 50_000, 50_000), "float32"), 2**24)
    row_slices = [chunk.input_slices[2] for chunk in chunks]
    assert max(rows.stop - rows.start for rows in row_slices) * 50_000 * 4 < 2**25


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--tls", "require --server"),
        ("--tls-key in.npy --server unix:missing.sock", "--tls-cert and --tls-key"),
    ],
)
def test_run_rejects_incomplete_tls_flags(run_cli, flags, expected_message):
    np.save("in.npy", create_input())
    result = run_cli(f"run in.npy out.npy {LAYER_ARGUMENTS} {flags}")
    assert_one_line_error(result, expected_message)


def test_run_rejects_pickled_and_malformed_files(run_cli, tmp_path):
    np.save("objects.npy", np.array([{}], dtype=object))
    np.savez("archive.npz", x=create_input())
    np.save("valid.npy", create_input())
    (tmp_path / "truncated.npy").write_bytes((tmp_path / "valid.npy").read_bytes()[:-8])
    (tmp_path / "empty.npy").touch()
    for name in ("objects.npy", "archive.npz", "truncated.npy", "empty.npy"):
        assert_one_line_error(
            run_cli(f"run {name} out.npy {LAYER_ARGUMENTS}"), "is not a complete numeric .npy file"
        )
    np.save("opaque.npy", create_input().astype(DTYPES["bfloat16"]))
    assert_one_line_error(
        run_cli(f"run opaque.npy out.npy {LAYER_ARGUMENTS}"), "cannot store bfloat16"
    )
    assert_one_line_error(
        run_cli(f"run {os.devnull} out.npy {LAYER_ARGUMENTS}"), "must be a regular file"
    )
    assert_one_line_error(
        run_cli(f"run valid.npy missing/out.npy {LAYER_ARGUMENTS}"), "does not exist"
    )
    assert not (tmp_path / "out.npy").exists()


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)]
)
def test_interrupted_run_preserves_existing_output(
    run_cli, monkeypatch, tmp_path, signal_number, exit_code
):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    np.save("in.npy", create_input())
    (tmp_path / "out.npy").write_text("old")
    monkeypatch.setattr(run_command, "pool", lambda *_, **__: signal.raise_signal(signal_number))
    assert run_cli(f"run in.npy out.npy {LAYER_ARGUMENTS}")[0] == exit_code
    assert sorted(path.name for path in Path().iterdir()) == ["in.npy", "out.npy"]
    assert (tmp_path / "out.npy").read_text() == "old"
