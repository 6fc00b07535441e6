"""Real server processes on loopback, for tests and benchmarks."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

POOLSERVE_COMMAND = [sys.executable, "-m", "poolserve"]
EPHEMERAL_PORT_FLAGS = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]


class Server:
    """A `poolserve serve` process with `flags`, on ephemeral ports unless `flags` sets them.

    It compiles kernels only on demand, so that an idle server uses no CPU time.
    """

    def __init__(self, *flags, env=None, program=None):
        command = [
            *(program or POOLSERVE_COMMAND),
            "serve",
            "--device",
            "cpu",
            *EPHEMERAL_PORT_FLAGS,
            *map(str, flags),
        ]
        environment = os.environ | {"POOLSERVE_NO_PRECOMPILE": "true"} | (env or {})
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
        self.log_lines = []
        for line in self.process.stderr:
            self.log_lines.append(line)
            if '"event": "serving"' in line:
                break
        else:
            raise RuntimeError(f"the server did not start: {''.join(self.log_lines)}")
        serving_event = json.loads(self.log_lines[-1])
        self.address, self.metrics_address = serving_event["listen"], serving_event["metrics"]
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.process.terminate()
        try:
            return self.process.wait(40)
        finally:
            self.process.kill()
            self._log_reader.join(5)

    def suspend_process(self):
        """Suspend the process until it receives SIGCONT."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def http_get(self, path):
        """Return the response body of the admin endpoint at `path`."""
        return fetch_url(f"http://{self.metrics_address}{path}")

    def get_metric(self, name, **labels):
        """Return the sum of the samples of poolserve_`name` that match `labels`."""
        samples = [
            sample.value
            for family in text_string_to_metric_families(self.http_get("/metrics"))
            for sample in family.samples
            if sample.name == f"poolserve_{name}" and labels.items() <= sample.labels.items()
        ]
        assert samples, f"no sample of poolserve_{name} matches {labels}"
        return sum(samples)

    def get_log_records(self, *levels):
        """Return the parsed log lines so far. With `levels`, only those that have one of them."""
        records = [json.loads(line) for line in self.log_lines]
        return [record for record in records if not levels or record["level"] in levels]

    def is_idle(self):
        """Return whether every gauge of in-flight work is 0."""
        gauges = ("queue_depth", "queued_bytes", "streams", "shared_bytes")
        return not any(map(self.get_metric, gauges))

    def _read_log(self):
        with contextlib.closing(self.process.stderr) as lines:
            for line in lines:
                self.log_lines.append(line)


def fetch_url(url):
    """Return the response body of a GET request to `url`, bypassing any configured proxy."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=10) as response:
        return response.read().decode()


def wait_until(condition, timeout_seconds=30):
    """Poll `condition` and return its first truthy result. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"wait_until timed out after {timeout_seconds} s: {condition!r} returned {result!r}"
        )
        time.sleep(0.02)
    return result


def run_python(function, *arguments, env=None):
    """Call `function` with `arguments` as strings in a new interpreter, and assert success."""
    code = f"import sys, {function.__module__} as module; module.{function.__name__}(*sys.argv[1:])"
    environment = os.environ | (env or {})
    search_path = [
        str(Path(function.__code__.co_filename).parent),
        str(Path(__file__).parents[1]),
        environment.get("PYTHONPATH"),
    ]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result
