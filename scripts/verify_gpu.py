"""Checks and times poolserve on this machine's GPU, and writes one report.

Each stage has a timeout, and a failure does not stop the later stages. The source tree is used as
it is, so the interpreter needs only the dependencies, CuPy, PyTorch and pytest with xdist.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PYTHON = shlex.quote(sys.executable)
PYTEST = f"{PYTHON} -m pytest -m gpu --quiet --tb=short -rs -p no:cacheprovider"
PARALLEL = "--numprocesses auto --maxprocesses 12 --dist worksteal"
SANITIZER = "compute-sanitizer --error-exitcode 1 --target-processes all"
KERNEL_TESTS = f"{PYTEST} {PARALLEL} tests/unit/test_kernels.py"


class Stage(NamedTuple):
    command: str
    timeout_seconds: int


STAGES = {  # The timeouts add up to less than ten minutes.
    "demo": Stage(f"{PYTHON} examples/demo.py --device cuda", 30),
    "tests": Stage(f"{PYTEST} {PARALLEL}", 130),
    "memcheck": Stage(f"{SANITIZER} --tool memcheck {KERNEL_TESTS}", 100),
    "racecheck": Stage(f"{SANITIZER} --tool racecheck {KERNEL_TESTS} -k staging", 60),
    "host": Stage(f"{PYTHON} -m benchmarks.gpu.host", 50),
    "service": Stage(f"{PYTHON} -m benchmarks.gpu.service --rounds 1", 70),
    "kernels": Stage(f"{PYTHON} -m benchmarks.gpu.kernels --sample 48", 150),
}


def run_stage(stage):
    """Return the stage's status and output. On a timeout, its child processes are killed too."""
    paths = [ROOT / "client", ROOT / "server", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONUNBUFFERED": "1",
    }
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            stage.command, shell=True, cwd=ROOT, env=environment, start_new_session=True, **streams
        )
        try:
            exit_code = process.wait(stage.timeout_seconds)
            status = f"failed with exit code {exit_code}" if exit_code else "passed"
        except subprocess.TimeoutExpired:
            status = f"timed out after {stage.timeout_seconds} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output.seek(0)
        return status, output.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    arguments = parser.parse_args()
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    summary, sections, has_failure = (
        ["| Stage | Status | Seconds |", "| --- | --- | --- |"],
        [],
        False,
    )
    for name in arguments.stages:
        start_time = time.monotonic()
        status, output = run_stage(STAGES[name])
        has_failure |= status != "passed"
        summary.append(f"| {name} | {status} | {time.monotonic() - start_time:.0f} |")
        print(summary[-1], flush=True)
        sections.append(f"\n## {name}\n\n````text\n$ {STAGES[name].command}\n{output}````")
        arguments.report.write_text("\n".join(["# GPU report\n", *summary, *sections, ""]))
    print(f"wrote {arguments.report}")
    sys.exit(has_failure)


if __name__ == "__main__":
    main()
