"""Control-group limits, read from the files of both versions."""

import math

import pytest

from poolserve.engine import cgroup
from poolserve.engine.cpu import get_default_thread_count

VERSION_1 = "4:memory:/pod/app\n2:cpu,cpuacct:/pod/app\n0::/\n"
LAYOUTS = {
    "version 2": ("0::/\n", {"memory.max": 2**30, "cpu.max": "150000 100000"}, 2**30, 1.5),
    "version 2, no limit": (
        "0::/\n",
        {"memory.max": "max", "cpu.max": "max 100000"},
        math.inf,
        math.inf,
    ),
    "version 2, ancestor": (
        "0::/pod/app\n",
        {"pod/app/memory.max": "max", "pod/memory.max": 2**31, "pod/cpu.max": "50000 100000"},
        2**31,
        0.5,
    ),
    "version 1, group mounted as the root": (
        VERSION_1,
        {
            "memory/memory.limit_in_bytes": 2**30,
            "cpu/cpu.cfs_quota_us": 3000,
            "cpu/cpu.cfs_period_us": 1000,
        },
        2**30,
        3,
    ),
    "version 1, no limit": (
        VERSION_1,
        {
            "memory/pod/app/memory.limit_in_bytes": 2**63 - 4096,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 1000,
        },
        math.inf,
        math.inf,
    ),
}


@pytest.mark.parametrize(("membership", "files", "memory", "cores"), LAYOUTS.values(), ids=LAYOUTS)
def test_limits_are_read_from_the_group_and_its_ancestors(
    tmp_path, monkeypatch, membership, files, memory, cores
):
    for name, contents in (files | {"cgroup": membership.strip()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    monkeypatch.setattr(cgroup, "MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(cgroup, "MOUNT_DIRECTORY", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("POOLSERVE_THREADS", raising=False)
    assert (cgroup.read_memory_limit(), cgroup.read_cpu_limit()) == (memory, cores)
    assert get_default_thread_count() == math.ceil(min(cores, 64))
