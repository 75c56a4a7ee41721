"""A read-only file made of parts of other buffers, so that a repair needs no copy of an upload."""

import bisect
import io
import itertools
import math
from collections.abc import Sequence

from vlm_server.prompt.media.failures import MediaError

Part = bytes | memoryview


class SplicedFile(io.BufferedIOBase):
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        self._position = 0
        self.limit()

    def limit(self, reads: float = math.inf, size: float = math.inf) -> None:
        """Limits the number and total size of further reads. With no arguments, lifts the limit.

        This bounds the cost of a header, which Pillow parses in Python and keeps in memory.
        """
        self._reads_left, self._bytes_left = reads, size

    def read(self, size: int | None = -1) -> bytes:
        left = self._starts[-1] - self._position
        size = left if size is None or size < 0 else min(size, left)
        self._reads_left -= 1
        self._bytes_left -= size
        if min(self._reads_left, self._bytes_left) < 0:
            raise MediaError("the image has too much metadata before its pixels")
        pieces = []
        while size > 0:
            index = bisect.bisect_right(self._starts, self._position) - 1
            start = self._position - self._starts[index]
            pieces.append(piece := self._parts[index][start : start + size])
            self._position += len(piece)
            size -= len(piece)
        return b"".join(pieces)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._starts[-1])[whence])
        return self._position
