"""NVIDIA's perf_analyzer, unmodified, against the Open Inference Protocol."""

import re

import pytest

from benchmarks.serving.perf_analyzer import ENVIRONMENT_DIRECTORY, measure_inference_rate
from support.inference_helpers import MANUAL_MODEL_FILE_TEXT, MANUAL_TEXT
from support.servers import Server, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not ENVIRONMENT_DIRECTORY.exists(),
        reason=".venv-perf-analyzer does not exist: `make test-slow` creates it",
    ),
]
MODEL_FILE_TEXT = """
[models.argmax]
pooling = { reduction = "max", window = 2 }
operation = "pool_with_indices"
shapes = [[1, 8, 16, 16]]
dtypes = ["int8"]
"""


@pytest.mark.parametrize(
    "arguments",
    [
        "argmax",
        "argmax --async --streaming --concurrency-range=8",
        "onnx.MaxPool --shape=x:1,8,16,16 --request-parameter=kernel_shape:3,2:string",
        *re.findall(r"^perf_analyzer .* -m (.*)", MANUAL_TEXT, re.M),
    ],
)
def test_every_call_of_perf_analyzer_succeeds(tmp_path, arguments):
    (tmp_path / "models.toml").write_text(MODEL_FILE_TEXT + MANUAL_MODEL_FILE_TEXT)
    model_name, *options = arguments.split()
    with Server("--models", tmp_path / "models.toml") as server:
        assert measure_inference_rate(server.address, model_name, 3, *options) > 0
        wait_until(server.is_idle)
        assert server.get_metric("requests_total", code="OK") > 0
        assert server.get_log_records("warning", "error") == []
