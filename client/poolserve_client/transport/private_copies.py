"""Gives a forked child private copies of the arrays that are in shared memory.

The arrays are copied before the fork: a copy-on-write mapping of the shared file would still show
the child what the parent and the server write later.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

from ..core.dtypes import Array
from .fork import register_fork_hooks

MAP_FIXED = 0x10  # Linux's value, which the mmap module does not export.


class Arena(Protocol):
    def get_address_range(self) -> tuple[int, int]: ...
    def get_user_arrays(self) -> Iterable[Array]: ...


# Held across a fork, and to add an arena or an array.
allocation_lock = threading.Lock()
_arenas = weakref.WeakSet[Arena]()
_snapshots: list[tuple[Array, Array]] = []  # Each array, and its copy.


def register_arena(arena: Arena) -> None:
    """Make the user arrays of `arena` private in every child that is forked later."""
    with allocation_lock:
        _arenas.add(arena)


def _take_snapshots() -> None:
    allocation_lock.acquire()
    _snapshots.extend(
        (array, array.copy()) for arena in _arenas for array in arena.get_user_arrays()
    )


def _discard_snapshots() -> None:
    _snapshots.clear()
    allocation_lock.release()


def _restore_snapshots() -> None:
    for arena in _arenas:
        map_private_memory(*arena.get_address_range())
    _arenas.clear()
    for array, snapshot in _snapshots:
        array[...] = snapshot
    _discard_snapshots()


def map_private_memory(address: int, size: int, descriptor: int = -1) -> None:
    """Replace the mapping at `address` with copy-on-write pages of `descriptor`, or of zeros."""
    libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
    libc_mmap.restype = ctypes.c_void_p
    libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    flags = mmap.MAP_PRIVATE | MAP_FIXED | mmap.MAP_ANONYMOUS * (descriptor < 0)
    if libc_mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


register_fork_hooks(
    before=_take_snapshots, after_in_parent=_discard_snapshots, after_in_child=_restore_snapshots
)
