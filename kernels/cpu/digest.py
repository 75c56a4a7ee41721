"""Identifies the C++ sources that a library was built from. setup.py runs this file too."""

import hashlib
from pathlib import Path


def source_digest(folder: Path) -> int:
    """Returns a hash of the folder's C++ sources, in 63 bits so that it fits a C long."""
    sources = sorted([*folder.glob("[!.]*.h"), *folder.glob("[!.]*.cpp")])
    digest = hashlib.sha256(b"\0".join(source.read_bytes() for source in sources))
    return int.from_bytes(digest.digest()[:8]) >> 1
