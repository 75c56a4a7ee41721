"""Samples a video's or an animation's frames evenly in time, and decodes them one by one."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Image

from vlm_server.prompt.media.containers import GIF, check_whole, is_animation, mp4_packet_count
from vlm_server.prompt.media.failures import MediaError, require_extra
from vlm_server.prompt.media.video_animations import AnimationReader
from vlm_server.prompt.media.video_limits import MAX_MP4_PACKETS, Deadline
from vlm_server.prompt.media.video_timeline import Positions

if TYPE_CHECKING:
    from vlm_server.prompt.media.video_reader import VideoReader

# The most pixels to decode for each second of a video's deadline. More is refused at once.
VIDEO_PIXELS_PER_SECOND = 5_000_000_000
ANIMATION_PIXELS_PER_SECOND = 500_000_000
MAX_DECODED_PIXELS = 500_000_000_000  # two hours of 1080p at 30 frames a second


class Video:
    """A video or an animation.

    `size` is upright and has square pixels. `decode_bytes` is an upper estimate of the memory that
    `frames` takes.
    """

    def __init__(self, data: bytes, check: Callable[[], None] = lambda: None) -> None:
        """Indexes the file. `check` is called often, and raises to cancel the work."""
        self._deadline = Deadline(len(data), check)
        with self._deadline.running():
            check_whole(data, self._deadline.check)
            self._reader = _reader(data, self._deadline.check)
        self._timeline = self._reader.timeline
        self.size, self.decode_bytes = self._reader.size, self._reader.peak_bytes
        self.seconds, self.frame_count = self._timeline.seconds, self._timeline.frame_count

    def sample(self, count: int) -> Positions:
        """Returns positions for `times` and `frames`, evenly spaced in time.

        At a constant frame rate, no frame is taken twice, so there may be fewer than `count`.
        """
        positions = self._timeline.sample(count, self._reader.first)
        max_pixels = min(MAX_DECODED_PIXELS, VIDEO_PIXELS_PER_SECOND * self._deadline.seconds)
        cause = "the video has too few key frames for its length"
        if isinstance(self._reader, AnimationReader):
            max_pixels = ANIMATION_PIXELS_PER_SECOND * self._deadline.seconds
            cause = "the animation has too many frames for its size"
        if self._reader.decoded_pixels(positions.astype(np.int64)) > max_pixels:
            raise MediaError(f"{cause}: more than {max_pixels:,} pixels would have to be decoded")
        return positions

    def times(self, positions: Positions) -> list[float]:
        """Returns each position's time, in seconds from the video's start."""
        return self._timeline.times(positions)

    def frames(self, positions: Positions) -> Iterator[Image]:
        """Yields the frame at each position, in sRGB. A frame may be smaller than `size`."""
        wanted, repeats = np.unique(np.asarray(positions, np.int64), return_counts=True)
        images = self._reader.images(wanted)
        for count in repeats:
            with self._deadline.running():
                image = next(images)
            yield from [image] * count


def _reader(data: bytes, check: Callable[[], None]) -> "AnimationReader | VideoReader":
    if data.startswith(GIF) or is_animation(data):
        return AnimationReader(data, check)
    require_extra("video", "av")
    if mp4_packet_count(data, check) > MAX_MP4_PACKETS:
        raise MediaError(f"the video's tracks have more than {MAX_MP4_PACKETS:,} packets")
    from vlm_server.prompt.media.video_reader import VideoReader  # av is an extra, and slow to load

    return VideoReader(data, check)
