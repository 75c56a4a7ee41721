"""Reads the outer structure of video and animation files. Nothing is decoded."""

from collections.abc import Iterator
from itertools import islice

EBML = b"\x1a\x45\xdf\xa3"
PNG = b"\x89PNG\r\n\x1a\n"
GIF = (b"GIF87a", b"GIF89a")
PICTURE_BRANDS = {b"mif1", b"mif2", b"msf1", b"miaf", b"heic", b"heix", b"avif", b"avis"}
QUICKTIME_BOXES = (b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot")
MAX_SNIFFED_BLOCKS = 2_000_000  # more than a GIF of 256 MiB has, with blocks of the usual size


def is_clip(data: object) -> bool:
    """Whether a file's first bytes are those of an MP4, MOV, WebM, MKV or AVI."""
    if not isinstance(data, bytes):
        return False
    if data[4:8] == b"ftyp":  # HEIC and AVIF pictures have MP4's container too
        return not _brands(data) & PICTURE_BRANDS
    if data[4:8] in QUICKTIME_BOXES:  # an old MOV has no ftyp; text can spell these names too
        return data[0] < 0x20 and data[0] not in b"\t\n\r"
    return data[:4] == EBML or (data[:4], data[8:12]) == (b"RIFF", b"AVI ")


def is_animation(data: object) -> bool:
    """Whether a file is a GIF, WebP or PNG with more than one frame."""
    if not isinstance(data, bytes):
        return False
    if data.startswith(GIF):
        frames = 0
        for count, (kind, _) in enumerate(_gif_blocks(data)):
            frames += kind == b","
            if frames > 1 or count > MAX_SNIFFED_BLOCKS:
                return True
    elif (data[:4], data[8:16]) == (b"RIFF", b"WEBPVP8X"):
        return sum(kind == b"ANMF" for kind, _, _ in islice(_riff_chunks(data, 12), 64)) > 1
    elif data.startswith(PNG):
        for kind, start, _ in islice(_png_chunks(data), MAX_SNIFFED_BLOCKS):
            if kind in (b"acTL", b"IDAT"):
                return kind == b"acTL" and int.from_bytes(data[start : start + 4]) > 1
    return False


def _brands(data: bytes) -> set[bytes]:
    return {data[at : at + 4] for at in range(8, min(256, int.from_bytes(data[:4])), 4)}


def _gif_blocks(data: bytes) -> Iterator[tuple[bytes, int]]:
    """Each block's first byte and position. A sub-block, which is part of a block, has b""."""

    def palette_bytes(at: int) -> int:
        flags = int.from_bytes(data[at : at + 1])
        return 6 << (flags & 7) if flags & 0x80 else 0

    at = 13 + palette_bytes(10)
    while (kind := data[at : at + 1]) in (b",", b"!"):
        yield kind, at
        at += 11 + palette_bytes(at + 9) if kind == b"," else 2
        while at < len(data) and data[at]:
            yield b"", at
            at += 1 + data[at]
        at += 1
    yield b";", at


def _riff_chunks(data: bytes, at: int) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's name, and where its content starts and ends."""
    while at + 8 <= len(data):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        yield data[at : at + 4], at + 8, at + 8 + size
        at += 8 + size + size % 2


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's name, and where its content starts and ends."""
    at = len(PNG)
    while at + 8 <= len(data):
        size = int.from_bytes(data[at : at + 4])
        yield data[at + 4 : at + 8], at + 8, at + 8 + size
        at += 12 + size
