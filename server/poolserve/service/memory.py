"""The allocator's settings, and the guard that keeps a worker below its memory limit.

Admission counts a message only once it has arrived. gRPC reports neither the size nor the progress
of a message that it is still receiving, so those bytes are visible only in the resident size.
"""

import ctypes
import math
import platform
from collections.abc import Callable

import psutil

from ..engine.cgroup import read_memory_limit
from .settings import MIB, Settings

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -2, -3, -8
MAX_GROWTH_BYTES_PER_SECOND = 4 << 30  # Determines how soon the resident size is sampled again.
MIN_CHECK_INTERVAL_SECONDS = 0.01
IDLE_TRIM_SECONDS = 5.0
SAFETY_MARGIN = 1 / 8  # Of the memory limit.

_process = psutil.Process()
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_allocator(settings: Settings) -> None:
    """Make free() keep large buffers. Otherwise every request would page-fault them in again."""
    if _glibc:
        retained_bytes = min(256 * MIB, max(settings.max_queued_bytes // 8, 32 * MIB))
        _glibc.mallopt(M_MMAP_THRESHOLD, 32 * MIB)
        _glibc.mallopt(M_TRIM_THRESHOLD, retained_bytes)  # For each arena.
        _glibc.mallopt(M_TOP_PAD, 16 * MIB)
        _glibc.mallopt(M_ARENA_MAX, 4)


def release_free_memory() -> None:
    """Return the allocator's free pages to the system."""
    if _glibc:
        _glibc.malloc_trim(0)


def read_resident_bytes() -> int:
    return int(_process.memory_info().rss)


def compute_max_resident_bytes(settings: Settings) -> int:
    """Return the resident size above which a worker drops the messages that it is receiving."""
    limit = min(read_memory_limit(), psutil.virtual_memory().total) / settings.workers
    # grpcio makes two more copies of a message while it delivers it.
    return int(max(limit * (1 - SAFETY_MARGIN) - 2 * settings.max_message_bytes, limit * 3 / 4))


class MemoryGuard:
    """Calls `shed_load` while the resident size exceeds `max_resident_bytes`.

    `shed_load` receives the number of consecutive checks that have found it too high.
    """

    def __init__(self, max_resident_bytes: int, shed_load: Callable[[int], None]) -> None:
        self._max_resident_bytes, self._shed_load = max_resident_bytes, shed_load
        self._failed_check_count = self._request_count = 0
        self._trim_time = math.inf

    def trim_if_idle(self, request_count: int, now: float) -> None:
        """Release free memory once `request_count` has not changed for IDLE_TRIM_SECONDS."""
        if request_count != self._request_count:
            self._request_count, self._trim_time = request_count, now + IDLE_TRIM_SECONDS
        elif now > self._trim_time:
            self._trim_time = math.inf
            release_free_memory()

    def check_memory(self) -> float:
        """Check the resident size. Return the seconds for which it cannot exceed the maximum."""
        try:
            free_bytes = self._measure_free_bytes()
        except OSError:  # The process is out of file descriptors.
            return MIN_CHECK_INTERVAL_SECONDS
        self._failed_check_count = self._failed_check_count + 1 if free_bytes < 0 else 0
        if self._failed_check_count:
            self._shed_load(self._failed_check_count)
        return max(free_bytes / MAX_GROWTH_BYTES_PER_SECOND, MIN_CHECK_INTERVAL_SECONDS)

    def _measure_free_bytes(self) -> int:
        if (resident_bytes := read_resident_bytes()) > self._max_resident_bytes:
            release_free_memory()
            resident_bytes = read_resident_bytes()
        return self._max_resident_bytes - resident_bytes
