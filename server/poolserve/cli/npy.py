"""Memory-mapped .npy files."""

import contextlib
import os
import secrets
import shutil
import tokenize
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

from poolserve_client.core.dtypes import Array, Shape
from poolserve_client.core.errors import make_invalid_argument_error


def open_memory_map(path: Path) -> Array:
    """Return a read-only memory map of the .npy file at `path`. Nothing is ever unpickled.

    Raise InvalidArgumentError if it is not a regular, complete .npy file with a numeric dtype.
    """
    if not path.is_file():
        raise make_invalid_argument_error("input", str(path), "must be a regular file")
    try:
        array = np.asarray(open_memmap(path, mode="r"))
    except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        reason = f"is not a complete numeric .npy file ({str(error).splitlines()[0][:120]})"
        raise make_invalid_argument_error("input", str(path), reason) from error
    if array.dtype == "V2":
        raise make_invalid_argument_error(
            "input",
            str(path),
            "has the opaque dtype V2: .npy cannot store bfloat16; save it as float32",
        )
    return array


@contextlib.contextmanager
def write_atomically(path: Path, shape: Shape, dtype: str) -> Iterator[Array]:
    """Yield a writable array of `shape` and `dtype`, and rename its file to `path` on success.

    On an exception, `path` is unchanged. Raise InvalidArgumentError if `path` is not a regular file
    or its parent directory does not exist.
    """
    target_path = Path(os.path.realpath(path))
    if target_path.exists() and not target_path.is_file():
        raise make_invalid_argument_error("output", str(path), "must be a regular file")
    if not target_path.parent.is_dir():
        raise make_invalid_argument_error(
            "output", str(path), f"parent directory {str(target_path.parent)!r} does not exist"
        )
    temporary_path = target_path.with_name(f".poolserve-{secrets.token_hex(8)}.partial")
    try:
        with temporary_path.open("xb") as file:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            array = open_memmap(temporary_path, "w+", dtype, shape)
            if hasattr(os, "posix_fallocate"):  # On a full disk, raise OSError instead of SIGBUS.
                os.posix_fallocate(file.fileno(), 0, temporary_path.stat().st_size)
            yield np.asarray(array)
            array.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
