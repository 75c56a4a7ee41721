"""The cache's folder, which several servers may use at once without a lock.

A file appears by a rename and never changes. Deleting it does not affect a server that has it
loaded. Its modification time is the time of its last use.
"""

import contextlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from vlm_server.runner.weight_cache.file import Contents, DamagedFile, Entry, read_entries

COMPLETE, PARTIAL = ".weights", ".partial"
ABANDONED_SECONDS = 120  # a partial file that nothing has written to for this long is deleted
RESERVED_DISK_BYTES = 1 << 30  # the cache leaves this much of the disk free

log = logging.getLogger("vlm_server.engine")


class CacheFolder:
    """Loads and saves the files of one key. A failure is logged, and never stops a start."""

    def __init__(self, path: Path, max_bytes: int, key: str) -> None:
        self._path, self._max_bytes, self._key = path, max_bytes, key

    def load(self, name: str) -> dict[str, Entry]:
        """Returns a file's entries, or none if it is absent or unusable."""
        path = self._file(name)
        try:
            with path.open("rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    raise PermissionError("it belongs to another user")
                entries = read_entries(file)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, DamagedFile) as error:
            log.warning("Packing the weights again, because %s cannot be used: %s", path, error)
            with contextlib.suppress(OSError):
                path.unlink()
            return {}
        with contextlib.suppress(OSError):  # the disk may be read-only
            os.utime(path)
            self._evict(self._max_bytes)  # no later save may come to delete an abandoned file
        log.info("Loaded packed weights from %s", path)
        return entries

    def save(self, name: str, contents: Contents) -> None:
        path = self._file(name)
        try:
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # it lacked some layers
            self._make_room(contents.size)
            self._write(path, contents)
            self._evict(self._max_bytes)  # another server may have saved a file meanwhile
        except OSError as error:
            log.warning("The packed weights are not cached in %s: %s", self._path, error)
        else:
            log.info("Saved packed weights to %s", path)

    def _file(self, name: str) -> Path:
        return self._path / f"{self._key}-{name}{COMPLETE}"

    def _write(self, path: Path, contents: Contents) -> None:
        """Writes without fsync: the checksum finds a file that a power cut has left incomplete."""
        descriptor, partial = tempfile.mkstemp(PARTIAL, f"{path.stem}-", self._path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.truncate(contents.size)  # so that other servers count all of it
                contents.write(file)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """Evicts files so that `size` more bytes fit. If they cannot, it raises and evicts none."""
        files = dict(self._files())
        needed = size + sum(s.st_size for path, s in files.items() if self._is_kept(path, s))
        if needed > self._max_bytes:
            raise OSError(f"they need a --weight-cache-bytes of at least {needed}")
        used = sum(status.st_size for status in files.values())
        disk = used + shutil.disk_usage(self._path).free - RESERVED_DISK_BYTES
        if needed > disk:
            raise OSError("the disk is nearly full")
        self._evict(min(self._max_bytes, disk) - size)

    def _evict(self, max_bytes: int) -> None:
        """Deletes abandoned files, and the least recently used ones beyond `max_bytes`."""
        files = sorted(self._files(), key=lambda file: file[1].st_mtime_ns)
        used = sum(status.st_size for _, status in files)
        for path, status in files:
            is_surplus = used > max_bytes and not self._is_kept(path, status)
            if is_surplus or _is_abandoned(path, status):
                path.unlink(missing_ok=True)
                used -= status.st_size

    def _is_kept(self, path: Path, status: os.stat_result) -> bool:
        """A key's files never evict each other, or a large model would write at each start."""
        return path.name.startswith(self._key) and not _is_abandoned(path, status)

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self._path.iterdir():
            if path.suffix in (COMPLETE, PARTIAL):
                with contextlib.suppress(FileNotFoundError):  # another server has removed it
                    yield path, path.stat()


def _is_abandoned(path: Path, status: os.stat_result) -> bool:
    return path.suffix == PARTIAL and time.time() - status.st_mtime > ABANDONED_SECONDS
