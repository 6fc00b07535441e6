"""Anonymous files of a fixed size, which back the memory that is shared with clients.

The constants are Linux's. Python builds that target an old glibc, such as conda-forge's, export
neither them nor `os.memfd_create`.
"""

import contextlib
import ctypes
import errno
import os
import sys
from collections.abc import Iterator

MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_ADD_SEALS = 1033
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 4
IS_SUPPORTED = sys.platform == "linux"


@contextlib.contextmanager
def open_sealed_memfd(size: int) -> Iterator[int]:
    """Yield the descriptor of a zero-filled file of `size` bytes that no process can resize.

    Raises OSError if the system cannot create or seal it.
    """
    if not IS_SUPPORTED:
        raise OSError(errno.ENOSYS, f"memfd_create requires Linux, not {sys.platform}")
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = _check_result(libc.memfd_create(b"poolserve", MFD_CLOEXEC | MFD_ALLOW_SEALING))
    try:
        os.ftruncate(descriptor, size)
        seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL
        _check_result(libc.fcntl(descriptor, F_ADD_SEALS, seals))
        yield descriptor
    finally:
        os.close(descriptor)


def _check_result(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
