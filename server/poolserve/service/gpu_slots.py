"""Distributes the workers of all servers that share a `--socket-dir` across the host's GPUs."""

import fcntl
import itertools
import os
from pathlib import Path

from poolserve_client.core.errors import make_invalid_argument_error


def acquire_gpu_slot(directory: Path) -> int:
    """Lock the lowest free slot file in `directory` until this process exits. Return its index.

    A worker uses the GPU whose ordinal is its slot index modulo the GPU count. Raises
    InvalidArgumentError if the lock file cannot be opened.
    """
    for slot in itertools.count():
        try:
            descriptor = os.open(
                directory / f"gpu-slot-{slot}.lock", os.O_RDONLY | os.O_CREAT, 0o644
            )
        except OSError as error:
            raise make_invalid_argument_error(
                "--socket-dir", str(directory), error.strerror or str(error)
            ) from error
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(descriptor)
    return slot
