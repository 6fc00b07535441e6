"""Starts a poolserve server on free loopback ports."""

import collections
import contextlib
import json
import subprocess
import sys
import threading
from typing import NamedTuple

POOLSERVE_COMMAND = [sys.executable, "-m", "poolserve"]
LISTEN_FLAGS = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]


class ServerProcess(NamedTuple):
    address: str
    device: str
    pid: int


@contextlib.contextmanager
def start_server(device, program=POOLSERVE_COMMAND):
    """Run `program serve --device DEVICE` until the context exits. Yield it once it listens."""
    command = [*program, "serve", "--device", device, "--no-precompile", *LISTEN_FLAGS]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        record = read_startup_record(process.stderr)
        # Discard the rest of the log, because a full pipe would block the server.
        threading.Thread(target=collections.deque, args=(process.stderr, 0), daemon=True).start()
        yield ServerProcess(record["listen"], record["device"], process.pid)
    finally:
        process.terminate()
        process.wait()


def read_startup_record(log):
    lines = []
    for line in log:
        if '"event": "serving"' in line:
            return json.loads(line)
        lines.append(line)
    raise RuntimeError(f"the server exited during startup: {''.join(lines)}")
