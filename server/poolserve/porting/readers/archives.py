"""Bounded reading of the members of a zip archive."""

import zipfile

_MAX_MEMBER_BYTES = 2**30


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Return the member `name`. Raise ValueError if it is missing or too large."""
    if name not in archive.NameToInfo:
        raise ValueError(f"the archive has no {name}")
    if (size := archive.getinfo(name).file_size) > _MAX_MEMBER_BYTES:
        raise ValueError(f"its {name} has {size} bytes, but the limit is {_MAX_MEMBER_BYTES}")
    return archive.read(name)
