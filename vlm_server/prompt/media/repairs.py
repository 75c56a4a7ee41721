"""Repairs flaws in image files that browsers ignore and Pillow refuses. No pixel changes."""

import re
import struct
import zlib
from collections.abc import Iterator

from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.formats import JPEG, PNG, is_animated_png
from vlm_server.prompt.media.splice import Part

MAX_CHUNKS = 100_000
USED_CHUNKS = (b"PLTE", b"tRNS", b"iCCP", b"eXIf", b"pHYs")  # a PNG has at most one of each
ANIMATION_CHUNKS = (b"acTL", b"fcTL", b"fdAT")

MAX_SCANS = 100  # each is a pass over the whole picture, and encoders write about ten
MAX_SEGMENTS = 10_000
SEARCH_BYTES = 1 << 20  # markers are searched for in slices, because a regex search holds the GIL
MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
PROGRESSIVE_FRAMES, START_OF_SCAN, END_OF_IMAGE = (0xC2, 0xCA), 0xDA, 0xD9
END_MARKER = b"\xff\xd9"


def repaired(data: bytes) -> list[Part]:
    """Returns the repaired file as a list of buffers."""
    if data.startswith(PNG):
        return _without_needless_chunks(data)
    if data.startswith(JPEG) and not data.endswith(END_MARKER):
        # Append zeros, because the decoder reads a little past the data. Appending an end marker
        # instead would make it accept truncated files too.
        return [data, bytes(16)]
    return [data]


def lacks_only_end_marker(data: bytes) -> bool:
    """Whether a progressive JPEG begins every scan that it needs, but has no end marker."""
    unfinished: set[tuple[int, int]] = set()  # component and coefficient
    scans = 0
    for kind, body in _segments(data):
        if kind == END_OF_IMAGE:
            return False
        if kind in PROGRESSIVE_FRAMES:
            unfinished = {(component, k) for component in body[6:18:3] for k in range(64)}
        elif kind == START_OF_SCAN and len(body) >= 6:
            if (scans := scans + 1) > MAX_SCANS:
                raise MediaError(f"the JPEG has more than {MAX_SCANS} scans")
            first, last, bits = body[-3:]
            if not bits & 15:  # the scan holds the lowest bit
                unfinished -= {(c, k) for c in body[1:-3:2][:4] for k in range(first, last + 1)}
    return not unfinished


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 2
    for _ in range(MAX_SEGMENTS):
        while not (marker := MARKER.search(data, at, at + SEARCH_BYTES + 1)):
            if (at := at + SEARCH_BYTES) >= len(data):
                return
        start = marker.end()
        at = start + int.from_bytes(data[start : start + 2])
        yield marker[0][1], data[start + 2 : at]
    raise MediaError(f"the JPEG has more than {MAX_SEGMENTS:,} segments")


def _without_needless_chunks(data: bytes) -> list[Part]:
    """Drops a PNG's unused or damaged metadata chunks. Design tools write megabytes of text."""
    view, parts = memoryview(data), list[Part]()
    unseen = {*USED_CHUNKS}
    always = (b"IHDR", b"IDAT", b"IEND", *(ANIMATION_CHUNKS if is_animated_png(data) else ()))
    start, at = 0, len(PNG)  # `start` is the first byte that is kept and not yet in `parts`
    for _ in range(MAX_CHUNKS):
        if at + 12 > len(data):
            break
        length, kind = struct.unpack_from(">I4s", data, at)
        end = at + 12 + length
        if kind in unseen and (kind == b"PLTE" or _is_intact(view[at:end])):
            unseen.remove(kind)
        elif kind not in always:
            if start < at:
                parts.append(view[start:at])
            start = end
        at = end
        if kind == b"IEND":
            break
    else:
        raise MediaError(f"the PNG has more than {MAX_CHUNKS:,} chunks")
    return [*parts, view[start:at]]


def _is_intact(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
