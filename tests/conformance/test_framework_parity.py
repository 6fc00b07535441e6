"""Parity with the installed frameworks, on newly recorded cases and on PyTorch tensors."""

import gzip
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import poolserve
from poolserve_client import Client
from poolserve_client.arrays import as_host_array
from support import golden

TEST_DIRECTORY = Path(__file__).parents[1]
TOSA_PYTHON = (
    os.environ.get("POOLSERVE_TEST_TOSA_PYTHON") or TEST_DIRECTORY.parent / ".venv-tosa/bin/python"
)
SEED = int(os.environ.get("POOLSERVE_TEST_SEED") or random.randrange(10**6))


@pytest.mark.live
@pytest.mark.parametrize("seed", range(SEED, SEED + 3))
@pytest.mark.parametrize(
    "system", ["torch", "onnx", "onnxruntime", "tflite", "tosa", "tensorflow", "keras"]
)
def test_outputs_match_installed_framework(tmp_path, system, seed):
    python, path = TOSA_PYTHON if system == "tosa" else sys.executable, tmp_path / "cases.jsonl.gz"
    command = [python, TEST_DIRECTORY / "vectors" / f"record_{system}.py", str(seed), path]
    # With gdb on PATH, the TOSA model takes seconds to print a backtrace for each error.
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PATH": ""})
    cases = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    golden.check_cases(poolserve, system, cases)
    print(f"{system}, seed {seed}: {len(cases)} cases match")


@pytest.mark.live
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_tensor_is_imported_without_copy(dtype):
    torch = pytest.importorskip("torch")
    x = torch.rand(2, 3, 8, 8, dtype=getattr(torch, dtype), requires_grad=True)
    with torch.no_grad():
        assert as_host_array("x", x).ctypes.data == x.data_ptr()
        expected = torch.nn.functional.max_pool2d(x, 2)
        assert poolserve.max_pool(x, 2).tolist() == expected.tolist()


@pytest.mark.live
def test_negated_pytorch_view_is_rejected():
    view = pytest.importorskip("torch").tensor([[[1 + 1j, 1 + 2j]]]).conj().imag
    with pytest.raises(poolserve.InvalidArgumentError, match=r"^x is a negated view"):
        poolserve.max_pool(view, 2)
    assert poolserve.max_pool(view.resolve_neg(), 2).item() == -1


@pytest.fixture(params=["local", "remote"])
def api(request):
    if request.param == "local":
        yield poolserve
        return
    with Client(request.getfixturevalue("server").address) as client:
        yield client


@pytest.mark.live
def test_tensor_that_requires_grad_is_rejected(api):
    torch = pytest.importorskip("torch")
    x, y = torch.rand(1, 1, 4), torch.rand(1, 1, 2)
    pooling = poolserve.Descriptor(reduction="max", window=2)
    for field, call in {
        "x": lambda: api.pool(torch.nn.Parameter(x), pooling),
        "grad_y": lambda: api.pool_backward(x, torch.nn.Parameter(y), pooling),
        "out": lambda: api.pool(x, pooling, out=torch.nn.Parameter(y)),
    }.items():
        with pytest.raises(poolserve.InvalidArgumentError, match=f"^{field} has requires_grad"):
            call()
        with torch.no_grad():
            call()


@pytest.mark.live
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_autograd_detects_a_write_to_out(api, dtype):
    torch = pytest.importorskip("torch")
    x, out = (torch.rand(1, 1, width, dtype=getattr(torch, dtype)) for width in (4, 2))
    loss = (torch.ones(1, requires_grad=True) * out).sum()
    api.max_pool(x, 2, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(api.max_pool(x, 2, out=torch.empty_like(out)), out)
