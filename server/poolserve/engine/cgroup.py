"""The CPU and memory limits of this process's control group, version 1 or 2."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_DIRECTORY = Path("/sys/fs/cgroup")
UNLIMITED_BYTES = 1 << 62  # Version 1 reports no limit as a number near 2**63.


def read_cpu_limit() -> float:
    """Return the CPU quota in cores, or infinity."""
    quotas = [
        *_read_files("", "cpu.max"),
        *_read_files("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    cores = [int(quota) / int(period) for quota, period in quotas if quota.isdecimal()]
    return min(cores, default=math.inf)


def read_memory_limit() -> float:
    """Return the memory limit in bytes, or infinity."""
    limits = [*_read_files("", "memory.max"), *_read_files("memory", "memory.limit_in_bytes")]
    sizes = [int(size) for (size,) in limits if size.isdecimal()]
    return min([size for size in sizes if size < UNLIMITED_BYTES], default=math.inf)


def _read_files(controller: str, *file_names: str) -> Iterator[list[str]]:
    """Yield the fields of `file_names` for the group and each ancestor, whose limits also apply.

    `controller` is empty for version 2. A container may mount its own group as the root, in which
    case only the last ancestor exists.
    """
    for line in MEMBERSHIP_FILE.read_text().splitlines() if MEMBERSHIP_FILE.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = MOUNT_DIRECTORY / controller / ancestor
            with contextlib.suppress(OSError):
                yield " ".join((directory / name).read_text() for name in file_names).split()
