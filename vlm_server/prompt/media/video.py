"""Reads chosen frames of a clip, one at a time."""

import contextlib
import io
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from vlm_server.prompt.media.containers import is_animation, is_clip
from vlm_server.prompt.media.failures import MediaError, require_extra

__all__ = ["Clip", "is_animation", "is_clip"]

# Named, because FFmpeg's playlist formats would open other files and links.
CONTAINERS = "mov,matroska,avi,gif,apng"
MAX_FRAME_PIXELS = 8192 * 4352
MAX_FRAMES = 1_000_000
MAX_DECODED_PIXELS = 500_000_000_000  # two hours of 1080p at 30 frames a second


class Clip:
    def __init__(self, data: bytes, check: Callable[[], None] = lambda: None) -> None:
        """Whatever `check` raises ends the decoding."""
        require_extra("video", "av")
        self._data, self._check = data, check
        with self._opened() as (container, stream):
            self._stamps, self._keys = _index(container, stream)
            self._tick = float(stream.time_base)
            stretch = float(stream.sample_aspect_ratio or 1)
        with self._opened() as (container, stream):
            if (first := next(container.decode(stream), None)) is None:
                raise MediaError("the video has no frame that can be decoded")
            width, height = max(1, round(first.width * stretch)), first.height
            self._pixels_per_frame = first.width * first.height
            self._rotation = round(first.rotation / 90) * 90
        self.size = (height, width) if self._rotation % 180 else (width, height)
        self.decode_bytes = 8 * self._pixels_per_frame  # a frame, and the same turned
        frames, span = len(self._stamps), float(self._stamps[-1] - self._stamps[0]) * self._tick
        self.frame_count = frames
        # The last frame lasts as long as the others. A container rounds its times to milliseconds.
        self.seconds = span * frames / max(1, frames - 1) + 0.002

    def sample(self, count: int) -> NDArray[np.int64]:
        """The indices of evenly spaced frames."""
        frames = len(self._stamps)
        indices = np.linspace(0, frames - 1, min(count, frames)).round().astype(np.int64)
        starts = np.maximum(self._key_before(indices), [0, *indices[:-1]])
        if int((indices - starts).sum()) * self._pixels_per_frame > MAX_DECODED_PIXELS:
            raise MediaError("the video has too few key frames for its length")
        return indices

    def times(self, indices: NDArray[np.int64]) -> list[float]:
        return [float(self._stamps[index] - self._stamps[0]) * self._tick for index in indices]

    def frames(self, indices: NDArray[np.int64]) -> Iterator[Image]:
        with self._opened() as (container, stream):
            decoded, reached = container.decode(stream), -1
            # Their time stamps are not to be trusted.
            can_seek = container.format.name not in ("avi", "gif")
            for index, key in zip(indices, self._key_before(indices), strict=True):
                if can_seek and key > reached + 1:
                    container.seek(int(self._stamps[key]), stream=stream)
                    decoded = container.decode(stream)
                while reached < index:
                    self._check()
                    frame: Any = next(decoded, None)
                    if frame is None:
                        raise MediaError("the video is damaged or cut short")
                    reached = self._stamps.searchsorted(frame.pts) if can_seek else reached + 1
                yield frame.to_image().rotate(self._rotation, expand=True)

    def _key_before(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._keys[self._keys.searchsorted(indices, "right") - 1]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        import av

        limits = {"max_pixels": str(MAX_FRAME_PIXELS)}
        try:
            container: Any = av.open(
                io.BytesIO(self._data),
                "r",
                options=limits,
                container_options={"format_whitelist": CONTAINERS, "protocol_whitelist": "none"},
                metadata_errors="ignore",
            )
        except av.FFmpegError:
            raise MediaError("the data is not a whole MP4, MOV, WebM, MKV, AVI or GIF") from None
        with container:
            if (stream := container.streams.best("video")) is None:
                raise MediaError("the file holds no video, or is cut short")
            if (codec := stream.codec_context) is None:
                raise MediaError("the video's codec is not supported")
            if not 0 < codec.width * codec.height <= MAX_FRAME_PIXELS:
                raise MediaError(f"a frame must have from 1 to {MAX_FRAME_PIXELS:,} pixels")
            codec.options = limits
            yield container, stream


def _index(container: Any, stream: Any) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Every frame's time stamp in order, and the key frames' indices. Nothing is decoded."""
    stamps, keys = array("q"), array("q")
    for packet in container.demux(stream):
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is None or not packet.size or packet.is_discard:
            continue
        stamps.append(stamp)
        if packet.is_keyframe:
            keys.append(stamp)
        if len(stamps) > MAX_FRAMES:
            raise MediaError(f"the video has more than {MAX_FRAMES:,} frames")
    if not stamps:
        raise MediaError("the video has no frames")
    ordered = np.unique(stamps)
    return ordered, np.unique([0, *ordered.searchsorted(keys)])
