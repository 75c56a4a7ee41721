"""Reads the outer structure of video and animation files. Nothing is decoded."""

import re
from collections.abc import Callable, Iterator
from itertools import islice

from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.formats import PNG

EBML = b"\x1a\x45\xdf\xa3"
GIF = (b"GIF87a", b"GIF89a")
IMAGE_BRANDS = {b"mif1", b"mif2", b"msf1", b"miaf", b"heic", b"heix", b"avif", b"avis"}
QUICKTIME_BOXES = (b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot")
MP4_PARENTS = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"moof", b"traf")
SEGMENT, CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
BLOCKS = (b"\xa3", b"\xa0")  # the Matroska elements that hold frames
NOT_ZERO = re.compile(rb"[^\0]")
CUT_SHORT = "the video is cut short: the end of its file is missing"
MAX_SNIFFED_BLOCKS = 2_000_000  # more than a GIF of 256 MiB has, with blocks of the usual size


def is_video(data: object) -> bool:
    """Whether a file's first bytes are those of an MP4, MOV, WebM, MKV or AVI."""
    if not isinstance(data, bytes):
        return False
    if data[4:8] == b"ftyp":  # HEIC and AVIF pictures have MP4's container too
        return not _brands(data) & IMAGE_BRANDS
    if data[4:8] in QUICKTIME_BOXES:  # an old MOV has no ftyp; text can spell these names too
        return data[0] < 0x20 and data[0] not in b"\t\n\r"
    return data[:4] == EBML or (data[:4], data[8:12]) == (b"RIFF", b"AVI ")


def is_animation(data: object) -> bool:
    """Whether a file is a GIF, WebP, PNG or AVIF with more than one frame."""
    if not isinstance(data, bytes):
        return False
    if data.startswith(GIF):
        frames = 0
        for count, (kind, _) in enumerate(gif_blocks(data)):
            frames += kind == b","
            if frames > 1 or count > MAX_SNIFFED_BLOCKS:
                return True
    elif (data[:4], data[8:16]) == (b"RIFF", b"WEBPVP8X"):
        return sum(kind == b"ANMF" for kind, _, _ in islice(riff_chunks(data, 12), 64)) > 1
    elif data.startswith(PNG):
        for kind, start, _ in islice(png_chunks(data), MAX_SNIFFED_BLOCKS):
            if kind in (b"acTL", b"IDAT"):
                return kind == b"acTL" and int.from_bytes(data[start : start + 4]) > 1
    return data[4:8] == b"ftyp" and b"avis" in _brands(data)


def check_whole(data: bytes, check: Callable[[], None]) -> None:
    """Refuses a file that ends inside one of its own parts. FFmpeg would report no error."""
    ends: Iterator[int]
    if data.startswith(GIF):
        ends = (at for _, at in gif_blocks(data))
    elif data.startswith(PNG):
        ends = (end for kind, _, end in png_chunks(data) if kind in (b"IDAT", b"fdAT"))
    elif data.startswith(b"RIFF"):
        ends = _riff_ends(data)
    elif data.startswith(EBML):
        ends = _matroska_ends(data)
    else:
        ends = _mp4_ends(data)
    for end in ends:
        check()
        if end > len(data):
            raise MediaError(CUT_SHORT)


def mp4_packet_count(data: bytes, check: Callable[[], None]) -> int:
    """Counts the packets that an MP4's tracks declare. A few bytes can claim millions."""
    count, is_audio, is_raw = 0, False, False
    for kind, start, _ in mp4_leaves(data, check):
        second, third, fourth = (data[at : at + 4] for at in range(start + 4, start + 16, 4))
        if kind == b"tkhd":
            is_audio = is_raw = False
        elif kind == b"hdlr" and third in (b"soun", b"vide"):
            is_audio = third == b"soun"
        elif kind == b"stts":  # uncompressed audio counts its samples, and is indexed by chunks
            is_raw = int.from_bytes(second) == int.from_bytes(fourth) == 1
        elif kind in (b"stsz", b"stz2"):
            count += int.from_bytes(third) // (1024 if is_audio and is_raw else 1)
        elif kind == b"trun":
            count += int.from_bytes(second)
    return count


def _mp4_ends(data: bytes) -> Iterator[int]:
    """Yields the end offset of each MP4 box that holds frames or their index, and 0 for others.

    The others are ignored because phones append data that is not a valid box.
    """
    for kind, _, end in mp4_boxes(data, 0, len(data)):
        if kind == b"moof":
            yield end + 8  # its mdat must follow
        else:
            yield end if kind in (b"mdat", b"moov") else 0


def _riff_ends(data: bytes) -> Iterator[int]:
    """Yields the end offset of each top-level RIFF chunk.

    An AVI that was written to a pipe has no total size, so its frames' chunks are used instead.
    """
    if data[4:8] not in (bytes(4), b"\xff" * 4):
        return (end if kind == b"RIFF" else 0 for kind, _, end in riff_chunks(data, 0))
    chunks = riff_chunks(data, data.find(b"movi") + 4)
    return (end if kind[:2].isdigit() else 0 for kind, _, end in chunks)


def _matroska_ends(data: bytes) -> Iterator[int]:
    """Yields the end offset of each Matroska segment, cluster and block that it reaches.

    It steps into elements of unknown size, such as a live recording's segment and clusters.
    """
    at = 0
    while at < len(data) and data[at] >= 0x10:  # a smaller byte begins no element
        size_at = at + 9 - data[at].bit_length()
        if size_at >= len(data) or not data[size_at]:
            return
        name, width = data[at:size_at], 9 - data[size_at].bit_length()
        unknown, at = (1 << 7 * width) - 1, size_at + width
        if (size := int.from_bytes(data[size_at:at]) & unknown) != unknown:
            at += size
        yield at if name in (SEGMENT, CLUSTER, *BLOCKS) else 0
        if name == SEGMENT and size != unknown:
            return


def _brands(data: bytes) -> set[bytes]:
    return {data[at : at + 4] for at in range(8, min(256, int.from_bytes(data[:4])), 4)}


def gif_blocks(data: bytes) -> Iterator[tuple[bytes, int]]:
    """Yields each GIF block's type byte and offset. For a sub-block, the type is b"".

    The last position is past the end of a file that ends inside a block.
    """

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
        # Skip the stray zeros that some encoders write. Zeros up to the end mean a truncated file.
        if data[at : at + 1] == b"\0":
            after = NOT_ZERO.search(data, at)
            at = after.start() if after else len(data) + 1
    yield b";", at


def mp4_boxes(data: bytes, at: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yields each box's name, and where its content starts and ends."""
    while at + 8 <= end:
        size, header = int.from_bytes(data[at : at + 4]) or end - at, 8
        if size == 1:
            size, header = int.from_bytes(data[at + 8 : at + 16]), 16
        if size < header:
            return
        yield data[at + 4 : at + 8], at + header, at + size
        at += size


def mp4_leaves(data: bytes, check: Callable[[], None]) -> Iterator[tuple[bytes, int, int]]:
    """Yields boxes like `mp4_boxes`, but replaces each of `MP4_PARENTS` with the boxes in it."""
    levels = [mp4_boxes(data, 0, len(data))]
    while levels:
        check()
        if (box := next(levels[-1], None)) is None:
            levels.pop()
        elif box[0] in MP4_PARENTS and len(levels) <= len(MP4_PARENTS):
            levels.append(mp4_boxes(data, box[1], min(box[2], len(data))))
        else:
            yield box


def riff_chunks(data: bytes, at: int) -> Iterator[tuple[bytes, int, int]]:
    """Yields each chunk's name, and where its content starts and ends."""
    while at + 8 <= len(data):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        yield data[at : at + 4], at + 8, at + 8 + size
        at += 8 + size + size % 2


def png_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yields each chunk's name, and where its content starts and ends."""
    at = len(PNG)
    while at + 8 <= len(data):
        size = int.from_bytes(data[at : at + 4])
        yield data[at + 4 : at + 8], at + 8, at + 8 + size
        at += 12 + size
