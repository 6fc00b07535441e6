"""Runs NVIDIA's perf_analyzer, from the environment of the perf-analyzer dependency group.

That group has the last build that runs on glibc 2.36. It also needs Debian's package libb64-0d.
"""

import csv
import os
import subprocess
import tempfile
from pathlib import Path

from .load_generator import TIMEOUT_SECONDS

ENVIRONMENT_DIRECTORY = Path(__file__).parents[2] / ".venv-perf-analyzer"
WINDOW_COUNT = 3  # perf_analyzer reports the mean of its last three windows.


def measure_inference_rate(target, model_name, seconds, *options):
    """Call `model_name` at `target` over gRPC for about `seconds`. Return the calls per second."""
    (cuda_directory,) = ENVIRONMENT_DIRECTORY.glob("lib/*/site-packages/nvidia/cuda_runtime/lib")
    with tempfile.NamedTemporaryFile("r") as report:
        command = [ENVIRONMENT_DIRECTORY / "bin" / "perf_analyzer", "-i", "grpc", "-u", target]
        command += ["-m", model_name, "-f", report.name, "--stability-percentage=999"]
        command += [f"--measurement-interval={round(1000 * seconds / WINDOW_COUNT)}", *options]
        result = subprocess.run(
            command,
            env=os.environ | {"LD_LIBRARY_PATH": str(cuda_directory)},
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        if result.returncode:
            raise RuntimeError(f"perf_analyzer failed: {result.stdout}{result.stderr}")
        (row,) = csv.DictReader(report)
    return float(row["Inferences/Second"])
