"""Mends the flaws that browsers pass over and Pillow does not. None of them costs a pixel."""

import struct
import zlib

PNG, JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")


def mended(data: bytes) -> bytes:
    if data.startswith(PNG):
        return _without_needless_chunks(data)
    if data.startswith(JPEG) and not data.endswith(b"\xff\xd9"):
        # The decoder reads a little ahead. An end marker would also pass a file that is cut short.
        return data + bytes(16)
    return data


def _without_needless_chunks(data: bytes) -> bytes:
    """Text, of which design tools write many megabytes, and optional chunks that are damaged."""
    view, kept, at = memoryview(data), bytearray(PNG), len(PNG)
    while at + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        chunk = view[at : (at := at + 12 + length)]
        is_damaged = kind[:1].islower() and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:])
        if kind not in TEXT_CHUNKS and not is_damaged:
            kept += chunk
    return bytes(kept)
