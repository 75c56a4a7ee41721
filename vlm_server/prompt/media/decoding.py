"""Reads an image file with Pillow, in the server's process or in a worker."""

import hashlib
import io
import itertools
import math
import random
from collections.abc import Callable, Iterable
from typing import IO, cast

from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile

from vlm_server.prompt.media import tiff
from vlm_server.prompt.media.colours import strips, to_srgb
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.formats import HEAD_BYTES, PNG, TIFF, open_image
from vlm_server.prompt.media.headers import Header, read_header
from vlm_server.prompt.media.repairs import END_MARKER, lacks_only_end_marker, repaired
from vlm_server.prompt.media.splice import Part, SplicedFile

Source = bytes | IO[bytes]  # a worker gets a file

MAX_HEADER_READS = 50_000
MAX_HEADER_BYTES = 32 << 20


def read_headers(source: Source, max_pages: int) -> list[Header]:
    """Returns a header for each page. Later frames of an animation or an MPO are not pages."""
    if isinstance(source, bytes):
        return [read_header(_open(source), source[:HEAD_BYTES], len(source))]
    head, file_bytes = source.read(HEAD_BYTES), source.seek(0, io.SEEK_END)
    frames: Iterable[int] = ()
    if head.startswith(TIFF):
        frames = list(itertools.islice(tiff.page_frames(source), max_pages + 1))
    image = _open(source)
    if image.format == "HEIF":
        primary = image.tell()
        frames = sorted(range(getattr(image, "n_frames", 1)), key=lambda frame: frame != primary)
    if len(frames := list(frames) or [0]) > max_pages:
        raise MediaError(
            f"the {image.format} has too many pages: at most {max_pages} more images fit"
        )
    return [read_header(_seek_frame(image, frame), head, file_bytes) for frame in frames]


def decode(source: Source | Image.Image, header: Header, needed_pixels: int) -> Image.Image:
    """Decodes an image to upright sRGB, with white behind any transparency."""
    jpeg_factor, factor = header.reduction(needed_pixels)
    # Each step rebinds `image`, which frees the previous copy. `Header.peak_bytes` relies on that.
    image = source if isinstance(source, Image.Image) else _load(source, header, jpeg_factor)
    image.load()
    image = to_srgb(image, factor)
    if header.stretched != header.stored:
        width, height = (math.ceil(side / jpeg_factor / factor) for side in header.stretched)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    return image if header.transpose is None else image.transpose(header.transpose)


def decode_in_worker(
    file: IO[bytes],
    header: Header,
    needed_pixels: int,
    resize: Callable[[Image.Image], list[Image.Image]],
) -> list[Image.Image]:
    views = resize(decode(file, header, needed_pixels))
    for view in views:
        view.info = {}  # unpickling this metadata could import the parser's library in the server
    return views


def _load(source: Source, header: Header, jpeg_factor: int) -> Image.Image:
    """Tells the JPEG decoder to divide each side by `factor`."""
    image = _seek_frame(_open(source), header.frame)
    if image.info.get("default_image"):  # an animated PNG's fallback for old viewers
        image.seek(1)
    if (
        image.info.get("progressive")
        and isinstance(source, bytes)
        and lacks_only_end_marker(source)
    ):
        return _load_without_end_marker(source, jpeg_factor)
    return _reduced_on_load(image, jpeg_factor)


def _load_without_end_marker(data: bytes, jpeg_factor: int) -> Image.Image:
    """Tells the JPEG decoder to divide each side by `factor`."""
    """Decodes a progressive JPEG that has no end marker, and raises if its data is truncated.

    It decodes with and without noise appended. The results differ only if data is missing.
    """
    body = memoryview(data)[: len(data) - data.endswith(b"\xff")]
    noise = random.Random(0).randbytes(4096).replace(b"\xff", b"")
    noisy = _digest(_reduced_on_load(_open_parts([body, noise, END_MARKER]), jpeg_factor))
    image = _reduced_on_load(_open_parts([body, END_MARKER]), jpeg_factor)
    if _digest(image) != noisy:
        raise OSError("image file is truncated")
    return image


def _digest(image: Image.Image) -> bytes:
    digest = hashlib.sha256()
    for _, strip in strips(image):
        digest.update(strip.tobytes())
    return digest.digest()


def _reduced_on_load(image: Image.Image, factor: int) -> Image.Image:
    """Tells the JPEG decoder to divide each side by `factor`."""
    if factor > 1:
        image.draft(None, (image.width // factor, image.height // factor))
    return image


def _seek_frame(image: Image.Image, frame: int) -> Image.Image:
    if isinstance(image, TiffImageFile):
        tiff.seek_page(image, frame)
    elif frame != image.tell():
        image.seek(frame)
    return image


def _open(source: Source) -> Image.Image:
    if isinstance(source, bytes):
        return _open_parts(repaired(source))
    source.seek(0)
    is_png = source.read(len(PNG)) == PNG
    source.seek(0)
    return _open(source.read()) if is_png else open_image(source)


def _open_parts(parts: list[Part]) -> Image.Image:
    file = SplicedFile(parts)
    file.limit(MAX_HEADER_READS, MAX_HEADER_BYTES)
    image = open_image(cast(IO[bytes], file))
    file.limit()
    return image
