"""Finds a video's largest frame from its headers, and estimates its decoder's memory."""

import contextlib
from typing import Any

import av

from vlm_server.prompt.media.video_limits import check_frame_size

# With these options, a decoder reads a key frame's header and stops before its pixels.
SKIP, ONE_PIXEL_LIMIT = {"skip_frame": "all", "max_pixels": str(1 << 28)}, {"max_pixels": "1"}
HEADER_ONLY = {"h264": ONE_PIXEL_LIMIT, "hevc": ONE_PIXEL_LIMIT} | dict.fromkeys(
    ["vp8", "vp9", "av1", "mpeg4", "mjpeg", "png"], SKIP
)
VP9_HEADER_BYTES = 24  # the VP9 decoder ignores skip_frame, so it is given only the header
# The frames that a decoder keeps, with the one that it works on.
KEPT_FRAMES = {"h264": 17, "hevc": 17, "av1": 11, "vp9": 9, "vp8": 5}
OTHER_KEPT_FRAMES = 4
# For H.264 and HEVC: the offset of the level byte in the extradata, that byte's value for level
# 5.2, and the most pixels that the reference frames may hold at that level.
LEVEL_5_2 = {"h264": (3, 52, 47_185_920), "hevc": (12, 156, 53_477_376)}


class FrameSizes:
    """Tracks the largest frame. Video calls and screen recordings change size at key frames."""

    def __init__(self, decoder: Any) -> None:
        self.largest: tuple[int, int] = (0, 0)
        self._probe: Any = None
        if (name := decoder.codec.canonical_name) in HEADER_ONLY:
            self._probe = av.CodecContext.create(name, "r")
            self._probe.extradata, self._probe.thread_count = decoder.extradata, 1
            self._probe.options = dict(HEADER_ONLY[name])

    def add_key_frame(self, packet: Any) -> None:
        if self._probe is None:
            return
        if self._probe.name == "vp9":
            packet = av.Packet(bytes(memoryview(packet)[:VP9_HEADER_BYTES]))
        with contextlib.suppress(av.FFmpegError):
            self._probe.decode(packet)
        self.add(self._probe.width, self._probe.height)

    def add(self, width: int, height: int) -> None:
        if width * height > self.largest[0] * self.largest[1]:
            check_frame_size(width, height)
            self.largest = width, height


def padded_pixels(size: tuple[int, int]) -> int:
    """The pixels that a decoder allocates for a frame, which it pads to whole blocks."""
    return (size[0] + 192) * max(size[1] + 64, 320)  # MPEG-4 has a scratch buffer of 280 rows


def decoder_bytes(decoder: Any, pixel_format: Any, size: tuple[int, int], frames: int) -> int:
    """Returns an upper estimate of a decoder's memory for `frames` frames of up to `size`."""
    name, pixels = decoder.codec.canonical_name, padded_pixels(size)
    kept = KEPT_FRAMES.get(name, OTHER_KEPT_FRAMES)
    if name in LEVEL_5_2:
        at, level, max_reference_pixels = LEVEL_5_2[name]
        header = decoder.extradata or b""
        if header[:1] == b"\x01" and len(header) > at and header[at] <= level:
            kept = min(kept, max(6, max_reference_pixels // (size[0] * size[1])) + 1)
    kept = min(kept + 2, frames + 1)  # the reader holds two more
    # Per pixel, motion vectors take up to 1 byte in each kept frame, and other tables 2 in total.
    return int(pixels * (kept * (pixel_format.padded_bits_per_pixel / 8 + 1) + 2))
