"""Decodes chosen frames of an animated GIF, WebP, PNG or AVIF with Pillow."""

import contextlib
import io
import itertools
import struct
from array import array
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from vlm_server.prompt.media.colours import to_srgb
from vlm_server.prompt.media.containers import (
    CUT_SHORT,
    GIF,
    gif_blocks,
    mp4_leaves,
    png_chunks,
    riff_chunks,
)
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.formats import PNG
from vlm_server.prompt.media.video_limits import (
    MAX_ANIMATION_FRAMES,
    check_frame_count,
    check_frame_size,
)
from vlm_server.prompt.media.video_timeline import Timeline

# Browsers show a frame that asks for 10 ms or less for 100 ms.
SHORTEST_DELAY, DEFAULT_DELAY = 0.01, 0.1
MAX_COMMENT_BLOCKS = 8192  # Pillow joins a GIF's comment blocks in quadratic time
MAX_WEBP_PIXELS = 4096 * 2304  # Pillow holds the GIL while it decodes a frame of WebP
WEBP_FLAGS, WEBP_HAS_ALPHA = 20, 0x10
BYTES_PER_PIXEL = {"GIF": 36, "PNG": 36, "WEBP": 48, "AVIF": 100}


class AnimationReader:
    first = 0  # the first frame that can be decoded

    def __init__(self, data: bytes, check: Callable[[], None]) -> None:
        self._data, self._check = data, check
        if data.startswith(GIF):
            self._format, delays = "GIF", _gif_delays(data, check)
        elif data.startswith(PNG):
            check_frame_size(*struct.unpack_from(">II", data, 16))  # opening may fill a canvas
            self._format, delays = "PNG", _png_delays(data, check)
        elif data.startswith(b"RIFF"):
            width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
            check_frame_size(width, height, MAX_WEBP_PIXELS)
            self._format, delays = "WEBP", _webp_delays(data, check)
        else:
            self._format, delays = "AVIF", _avif_delays(data, check)
        self.timeline = _timeline(delays)
        with self._opened() as image:
            width, height = image.size
            check_frame_size(width, height)
            exif, self._orientation = Image.Exif(), 1
            with contextlib.suppress(Exception):  # browsers ignore damaged metadata
                exif.load(image.info.get("exif", b""))
                self._orientation = exif[ExifTags.Base.Orientation]
        self.size = (height, width) if self._orientation in (5, 6, 7, 8) else (width, height)
        self.peak_bytes = BYTES_PER_PIXEL[self._format] * width * height + 3 * len(data) + (8 << 20)

    def decoded_pixels(self, wanted: NDArray[np.int64]) -> int:
        """Counts the pixels to decode. Each frame is drawn over the last, so none is skipped."""
        return (int(wanted.max(initial=0)) + 1) * self.size[0] * self.size[1]

    def images(self, wanted: NDArray[np.int64]) -> Iterator[Image.Image]:
        """Yields the frames at `wanted`, which must be sorted and distinct."""
        with self._opened() as image:
            offset = int(image.info.get("default_image", 0))  # a fallback image for old viewers
            profile, reached = image.info.get("icc_profile"), -1
            for number in wanted:
                while reached < number:
                    self._check()
                    reached += 1
                    image.seek(reached + offset)
                    image.load()
                yield self._upright(image.copy(), profile)

    def _upright(self, frame: Image.Image, profile: bytes | None) -> Image.Image:
        frame.info["icc_profile"] = profile
        frame = to_srgb(frame)
        frame.info = {}
        frame.getexif()[ExifTags.Base.Orientation] = self._orientation
        ImageOps.exif_transpose(frame, in_place=True)
        return frame

    def _opened(self) -> Image.Image:
        file = io.BytesIO(self._data)
        if self._format == "WEBP":  # without this flag, the canvas around a frame comes out black
            file.getbuffer()[WEBP_FLAGS] |= WEBP_HAS_ALPHA
        try:
            return Image.open(file, formats=[self._format])
        except OSError:
            raise MediaError(f"the animated {self._format} is damaged") from None


def _timeline(delays: Iterator[float]) -> Timeline:
    edges = array("d", [0])
    for delay in delays:
        check_frame_count(len(edges), MAX_ANIMATION_FRAMES)
        edges.append(edges[-1] + (delay if delay > SHORTEST_DELAY else DEFAULT_DELAY))
    if len(edges) == 1:
        raise MediaError("the animation has no frames")
    return Timeline(np.array(edges[:-1]), edges[-1])


def _gif_delays(data: bytes, check: Callable[[], None]) -> Iterator[float]:
    width, height = struct.unpack_from("<HH", data, 6)
    delay, is_comment, comment_blocks, is_first = 0.0, False, 0, True
    for kind, at in gif_blocks(data):
        check()
        if kind:
            is_comment = data[at : at + 2] == b"!\xfe"
        if (comment_blocks := comment_blocks + is_comment) > MAX_COMMENT_BLOCKS:
            raise MediaError(f"the GIF's comments have more than {MAX_COMMENT_BLOCKS:,} blocks")
        if kind == b"!" and data[at + 1] == 0xF9:
            delay = int.from_bytes(data[at + 4 : at + 6], "little") / 100
        elif kind == b",":
            left, top, across, down = struct.unpack_from("<4H", data, at + 1)
            if not is_first and (left + across > width or top + down > height):
                raise MediaError("the GIF is damaged: a frame lies outside its canvas")
            width, height = max(width, left + across), max(height, top + down)
            check_frame_size(width, height)
            yield delay
            delay, is_first = 0.0, False


def _png_delays(data: bytes, check: Callable[[], None]) -> Iterator[float]:
    missing = 0
    for kind, start, end in png_chunks(data):
        check()
        if kind == b"acTL":
            missing = int.from_bytes(data[start : start + 4])
        elif kind == b"fcTL" and missing and end + 12 < len(data):
            missing -= 1
            numerator, denominator = struct.unpack_from(">HH", data, start + 20)
            yield numerator / (denominator or 100)
    if missing:
        raise MediaError(CUT_SHORT)


def _webp_delays(data: bytes, check: Callable[[], None]) -> Iterator[float]:
    for kind, start, _ in riff_chunks(data, 12):
        check()
        if kind == b"ANMF":
            yield int.from_bytes(data[start + 12 : start + 15], "little") / 1000


def _avif_delays(data: bytes, check: Callable[[], None]) -> Iterator[float]:
    """Yields each frame's duration in seconds, from the first track's sample table."""
    scale = 1
    for kind, start, end in mp4_leaves(data, check):
        if kind == b"mdhd":
            (scale,) = struct.unpack_from(">I", data, start + (20 if data[start] else 12))
        elif kind == b"stts":
            for count, ticks in struct.iter_unpack(">II", memoryview(data)[start + 8 : end]):
                check()
                yield from itertools.repeat(ticks / max(1, scale), count)
            return
