"""Commands that start poolserve under a memory limit."""

import contextlib
import os
import sys
from pathlib import Path

from poolserve.engine import cgroup

from .servers import POOLSERVE_COMMAND, wait_until


def supply_cgroup_files(directory, limit_bytes):
    """Return a command whose server reads `limit_bytes` from files. Nothing enforces it."""
    (directory / "cgroup").write_text("0::/\n")
    (directory / "memory.max").write_text(f"{limit_bytes}\n")
    code = (
        "import pathlib; from poolserve.cli import main; from poolserve.engine import cgroup;"
        f"cgroup.MOUNT_DIRECTORY = pathlib.Path({str(directory)!r});"
        "cgroup.MEMBERSHIP_FILE = cgroup.MOUNT_DIRECTORY / 'cgroup'; main()"
    )
    return [sys.executable, "-c", code]


@contextlib.contextmanager
def create_memory_cgroup(limit_bytes):
    """Yield a command that runs in a new child of this process's cgroup, or None if none can exist.

    Only version 1 allows a group with processes to have limited children.
    """
    lines = [line.split(":", 2) for line in cgroup.MEMBERSHIP_FILE.read_text().splitlines()]
    paths = [Path(path.lstrip("/")) for _, controller, path in lines if controller == "memory"]
    parents = [cgroup.MOUNT_DIRECTORY / "memory" / path for path in paths]
    if not (parents and os.access(parents[0], os.W_OK)):
        yield None
        return
    directory = parents[0] / f"poolserve-test-{os.getpid()}"
    directory.mkdir()
    try:
        (directory / "memory.limit_in_bytes").write_text(str(limit_bytes))
        yield [
            "sh",
            "-c",
            'echo $$ > "$0" && exec "$@"',
            directory / "cgroup.procs",
            *POOLSERVE_COMMAND,
        ]
    finally:
        wait_until(lambda: not (directory / "cgroup.procs").read_text())
        directory.rmdir()
