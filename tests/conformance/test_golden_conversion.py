"""Converting a golden layer to any system preserves its output or yields a counterexample."""

import collections
import random
import re

import numpy as np
import pytest

import poolserve
from poolserve.porting import format_source
from poolserve.porting.semantics import keep_spatial_axes
from poolserve_client.dialects import SYSTEMS
from support import golden

QUICK_CASE_COUNT, EXTENDED_CASE_COUNT = 3, 15  # Per system.


def replace_extreme_values(x):
    return np.where(np.abs(x.astype(np.float64)) < 1e30, x, x.dtype.type(1))


def assert_same_result(layer, x, converted, run_layer=poolserve.pool, exact_arithmetic=True):
    """Assert that `layer` and `converted` differ on `x` only in what `compare` lists."""
    layer, converted = keep_spatial_axes(layer), keep_spatial_axes(converted)
    comparison = poolserve.compare(layer, converted, shape=x.shape, dtype=x.dtype)
    assert comparison.equivalent
    reported_rules = {difference.rule for difference in comparison.differences}
    if x.dtype.kind not in "iu" and (reported_rules & {"nan", "infinity"} or not exact_arithmetic):
        x = replace_extreme_values(x)
    expected = poolserve.pool(x, layer)
    order = comparison.transpose
    actual = run_layer(x.transpose(order), converted).transpose(np.argsort(order))
    if "rounding" not in reported_rules:
        golden.assert_matches(actual, expected)
    elif x.dtype.kind in "iu":
        np.testing.assert_allclose(actual.astype(int), expected.astype(int), rtol=0, atol=1)
    else:  # A float16 sum has an error proportional to the window size, and can overflow.
        finite_mask = np.isfinite(actual) & np.isfinite(expected)
        tolerance = 0.02 * np.abs(replace_extreme_values(x).astype(float)).max()
        np.testing.assert_allclose(
            actual[finite_mask], expected[finite_mask], rtol=0, atol=tolerance
        )


def assert_valid_counterexample(layer, target, counterexample):
    assert counterexample.nearest.system == target
    layer, nearest = keep_spatial_axes(layer), keep_spatial_axes(counterexample.nearest)
    assert counterexample.x.size <= 512
    expected = poolserve.pool(counterexample.x, layer)
    np.testing.assert_array_equal(expected.astype(float), counterexample.expected.astype(float))
    try:
        shape, dtype = counterexample.x.shape, counterexample.x.dtype
        comparison = poolserve.compare(layer, nearest, shape=shape, dtype=dtype)
    except poolserve.InvalidArgumentError:
        assert counterexample.actual is None
        return
    assert not comparison.equivalent
    order = comparison.transpose
    actual = poolserve.pool(counterexample.x.transpose(order), nearest)
    actual = actual.transpose(np.argsort(order)).astype(float)
    assert not np.array_equal(actual, expected.astype(float), equal_nan=True)


def check_conversion(layer, x, target):
    try:
        converted = poolserve.convert(layer, to=target, shape=x.shape, dtype=x.dtype)
    except poolserve.NotPortableError as error:
        assert error.rule in str(error)
        if layer.is_unpooling:
            return "not portable: unpooling"
        assert_valid_counterexample(layer, target, error.counterexample)
        return f"not portable: {error.rule}"
    assert converted.system == target
    assert format_source(converted)
    if target == layer.system:
        assert converted == layer
        return "unchanged"
    assert_same_result(layer, x, converted)
    return "converted"


def check_conversions(cases):
    counts = collections.Counter()
    for layer, x in cases:
        for target in SYSTEMS:
            try:
                counts[check_conversion(layer, x, target)] += 1
            except Exception as error:
                error.add_note(f"{layer} on {x.dtype}{x.shape} to {target}")
                raise
    print(dict(counts))
    assert counts["converted"]


def sample_cases(system):
    return random.Random(0).sample(list(golden.load_valid_cases(system)), EXTENDED_CASE_COUNT)


@pytest.mark.parametrize("system", golden.SYSTEMS)
def test_convert_is_correct_on_quick_sample(system):
    check_conversions(sample_cases(system)[:QUICK_CASE_COUNT])


@pytest.mark.extended
@pytest.mark.parametrize("system", golden.SYSTEMS)
def test_convert_is_correct_on_extended_sample(system):
    check_conversions(sample_cases(system)[QUICK_CASE_COUNT:])


@pytest.mark.slow
@pytest.mark.parametrize("system", golden.SYSTEMS)
def test_convert_is_correct_on_all_golden_cases(system):
    check_conversions(golden.load_valid_cases(system))


def generate_conversions(target):
    for system in golden.SYSTEMS:
        for layer, x in golden.load_valid_cases(system) if system != target else ():
            try:
                yield layer, x, poolserve.convert(layer, to=target, shape=x.shape, dtype=x.dtype)
            except poolserve.NotPortableError:
                continue


def check_in_framework(target, run_layer, get_skip_reason):
    counts = collections.Counter()
    for layer, x, converted in generate_conversions(target):
        order = poolserve.compare(layer, converted, shape=x.shape, dtype=x.dtype).transpose
        if reason := get_skip_reason(converted, x.transpose(order)):
            counts[reason] += 1
            continue
        try:
            assert_same_result(layer, x, converted, run_layer, exact_arithmetic=False)
        except Exception as error:
            error.add_note(f"{layer} on {x.dtype}{x.shape} as {converted}")
            raise
        counts["matched"] += 1
    print(dict(counts))
    assert counts["matched"] > 300


@pytest.mark.live
def test_exported_source_matches_in_pytorch():
    torch = pytest.importorskip("torch")

    def run_layer(x, layer):
        # With 16-bit floats, PyTorch's Lp rounds at each step and its 3-D average is unsupported.
        upcast_x = x.astype(np.float32) if "float16" in x.dtype.name else x
        y = eval(format_source(layer), {"torch": torch, "x": torch.from_numpy(upcast_x.copy())})
        return (y[0] if isinstance(y, tuple) else y).numpy().astype(x.dtype)

    check_in_framework("torch", run_layer, lambda layer, x: None)


@pytest.mark.live
@pytest.mark.parametrize("opset", ["minimum", "maximum"])
@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_exported_source_matches_in_onnx_runtime(target, opset):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4

    def run_layer(x, layer):
        code = format_source(layer, x.dtype.name)
        version = 21 if layer.op == "GlobalLpPool" else 22
        if opset == "minimum":
            version = int(re.search(r"Requires opset (\d+)", code)[1])
        element_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        value_infos = [
            [onnx.helper.make_tensor_value_info(name, element_type, None)] for name in "xy"
        ]
        graph = onnx.helper.make_graph([eval(code, {"onnx": onnx})], "pool", *value_infos)
        opsets = [onnx.helper.make_opsetid("", version)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
        session = runtime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        return session.run(None, {"x": np.ascontiguousarray(x)})[0]

    def get_runtime_difference_rule(layer, x):
        """Return the rule of the runtime difference that `compare` reports for `layer`."""
        differences = dict(
            poolserve.compare(layer, layer, shape=x.shape, dtype=x.dtype).differences
        )
        detail = differences.get("onnxruntime", "") if target == "onnx" else ""
        if "rejected in onnxruntime" in detail:
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                run_layer(x, layer)
        return detail.partition(":")[0]

    check_in_framework(target, run_layer, get_runtime_difference_rule)
