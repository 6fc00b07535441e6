"""Loads the golden vectors, and applies the matching rule of vectors/README.md."""

import base64
import functools
import gzip
import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from poolserve import PoolError, layer, output_shape
from poolserve_client.core.dtypes import DTYPES

VECTOR_DIRECTORY = Path(__file__).parents[1] / "vectors"
SYSTEMS = sorted(path.name.split(".")[0] for path in VECTOR_DIRECTORY.glob("*.jsonl.gz"))


@functools.cache
def load_cases(system):
    with gzip.open(VECTOR_DIRECTORY / f"{system}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def decode_tensor(record):
    dtype = DTYPES[record["dtype"]]
    return np.frombuffer(base64.b64decode(record["data"]), dtype).reshape(record["shape"])


def assert_matches(actual, expected, *, exact=False, eps=None):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "iu":
        np.testing.assert_array_equal(actual, expected)
        return
    eps = eps or float(ml_dtypes.finfo(expected.dtype).eps)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=0 if exact else 8 * eps * max_magnitude
    )


def is_max_pool(case):
    params = case["params"]
    pool_type = (
        params.get("pool_type")
        or params.get("pooling_type")
        or (params.get("pool", "MAX") if case["op"] == "Pooling" else "")
    )
    return "max" in (pool_type or case["op"]).lower()


def is_unspecified(system, case):
    """Return whether any output, or a PoolError, is acceptable for `case`."""
    tags = case.get("tags", [])
    uses_scan_kernel = system == "onnx" or (
        case["op"].startswith("max_pool") and "indices" not in case
    )
    depends_on_order = system in ("onnx", "paddle") and uses_scan_kernel and is_max_pool(case)
    return (
        "upstream-bug" in tags or "scan-order" in tags or ("nonfinite" in tags and depends_on_order)
    )


def has_keras_tie_rule(case):
    """Return whether `case` has a gradient whose rule for ties no descriptor expresses."""
    return "grad_input" in case and re.match("GlobalMaxPooling|AdaptiveMaxPooling[23]", case["op"])


def load_valid_cases(system):
    """Yield each golden layer of `system` that accepts its input, with that input."""
    for case in load_cases(system):
        x = decode_tensor(case["input"])
        try:
            pooling = layer(system, case["op"], **case["params"])
            output_shape(x.shape, pooling, x.dtype)
        except PoolError:
            needs_indices = system == "onnxruntime" and "indices" in case
            assert "error" in case or needs_indices or is_unspecified(system, case)
        else:
            yield pooling, x


def run_case(api, system, case):
    """Run `case` through `api`, and return the output tensors by name."""
    pooling, x = layer(system, case["op"], **case["params"]), decode_tensor(case["input"])
    grad = decode_tensor(case["grad_output"]) if "grad_output" in case else None
    if pooling.is_unpooling:
        indices = decode_tensor(case["indices"])
        results = {"output": api.unpool(x, indices, pooling)}
        if grad is not None:
            results["grad_input"] = api.unpool_backward(grad, indices, pooling)
        return results
    has_indices = "indices" in case or case.get("needs_indices")
    results = {}
    if not (has_indices and system == "onnxruntime"):  # The no-indices kernel is stricter.
        results["output"] = api.pool(x, pooling)
    if has_indices:
        results["output_with_indices"], results["indices"] = api.pool_with_indices(x, pooling)
    if grad is not None:
        results["grad_input"] = api.pool_backward(x, grad, pooling)
    return results


def check_case(api, system, case):
    if has_keras_tie_rule(case):
        with pytest.raises(PoolError, match="is not supported"):
            run_case(api, system, case)
        return
    try:
        results = run_case(api, system, case)
    except PoolError:
        if "error" in case or is_unspecified(system, case):
            return
        raise
    if is_unspecified(system, case):
        return
    if "error" in case:
        assert case["error"] == "unsupported dtype", f"expected a PoolError: {case['error']}"
        return
    eps = float(np.finfo(np.float32).eps) if system == "paddle" else None
    for name, result in results.items():
        if name != "indices":
            expected = decode_tensor(case["grad_input" if name == "grad_input" else "output"])
            assert_matches(
                result, expected, exact=is_max_pool(case) and name != "grad_input", eps=eps
            )
        elif not (
            system in ("torch", "onnx", "onnxruntime") and "empty-window" in case.get("tags", [])
        ):
            np.testing.assert_array_equal(
                result, decode_tensor(case["indices"]).astype(np.int64), strict=True
            )


def check_cases(api, system, cases):
    for case in cases:
        try:
            check_case(api, system, case)
        except Exception as error:
            error.add_note(f"{case['id']}: {case['op']} {case['params']} {case.get('tags')}")
            raise
