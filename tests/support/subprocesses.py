"""Running and inspecting external programs."""

import contextlib
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"


def requires_programs(*programs):
    """Return a mark that skips the test unless all `programs` are on PATH."""
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not on PATH: {', '.join(missing)}")


def run_command(*command, **options):
    """Run `command`, assert that it exits with 0, and return its standard output."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextlib.contextmanager
def start_process(*command, **options):
    """Yield a process that runs `command`, and terminate it when the block exits."""
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def find_free_ports(port_count):
    """Return `port_count` distinct loopback ports that are currently unused."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(port_count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def find_worker_processes(server):
    """Return the worker child processes of `server`. A single-worker server has none."""
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]
