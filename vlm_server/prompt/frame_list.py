"""A video that was sent as a list of images."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image

from vlm_server.encoders.frame_sampling import MAX_SAMPLED_FRAMES
from vlm_server.encoders.options import Options
from vlm_server.prompt.media.failures import MediaError
from vlm_server.prompt.media.images import Picture
from vlm_server.prompt.media.isolation import Call
from vlm_server.prompt.media.video_timeline import Positions

MAX_LIST_PIXELS = 2_000_000_000  # over all frames: about a thousand of 1080p


class FrameList:
    """A list of frames with the same methods as a `Video`. Its size is its largest frame's."""

    def __init__(
        self,
        sources: Sequence[bytes | Image.Image],
        options: Options,
        default_fps: float,
        check: Callable[[], None],
        call: Call,
    ) -> None:
        """Reads the headers. `check` raises to cancel, and `call` runs a parser in a worker."""
        if not 0 < len(sources) <= MAX_SAMPLED_FRAMES:
            raise MediaError(f"a list must have from 1 to {MAX_SAMPLED_FRAMES} frames")
        self._check, self.frame_count = check, len(sources)
        self._times, self.seconds = _timing(len(sources), options, default_fps)
        self._pictures = [self._opened(source, n, call) for n, source in enumerate(sources)]
        self.size = max((picture.size for picture in self._pictures), key=math.prod)
        self.source_pixels = math.prod(self.size) * len(sources)
        if self.source_pixels > MAX_LIST_PIXELS:
            raise MediaError(
                f"its frames, padded to the largest, have more than {MAX_LIST_PIXELS:,} pixels"
            )
        is_uneven = any(picture.size != self.size for picture in self._pictures)
        padding_bytes = 8 * math.prod(self.size) * is_uneven
        self.decode_bytes = max(picture.decode_bytes for picture in self._pictures) + padding_bytes

    def sample(self, count: int) -> Positions:
        return np.linspace(0, self.frame_count - 1, min(count, self.frame_count)).round()

    def times(self, positions: Positions) -> list[float]:
        return [self._times[int(position)] for position in positions]

    def frames(self, positions: Positions) -> Iterator[Image.Image]:
        """Yields the frames. One with another aspect ratio is padded with black to match."""
        for position in positions:
            self._check()
            picture = self._pictures[int(position)]
            (width, height), (video_width, video_height) = picture.size, self.size
            if width * video_height == height * video_width:
                yield picture.pixels()
            else:
                scale = min(video_width / width, video_height / height)
                inner = max(1, round(width * scale)), max(1, round(height * scale))
                left, top = (video_width - inner[0]) // 2, (video_height - inner[1]) // 2
                box = -left, -top, video_width - left, video_height - top
                yield picture.pixels().resize(inner).crop(box)

    def _opened(self, source: bytes | Image.Image, index: int, call: Call) -> Picture:
        self._check()
        try:
            return Picture(source, call)
        except MediaError as error:
            raise MediaError(f"frame {index}: {error}") from None


def _timing(count: int, options: Options, default_fps: float) -> tuple[list[float], float]:
    """Returns each frame's timestamp and the video's duration, in seconds."""
    fps = options.raw_fps or options.sample_fps or options.fps or default_fps
    indices = range(count) if options.frames_indices is None else options.frames_indices
    if len(indices) != count:
        raise MediaError(f"frames_indices has {len(indices)} numbers for {count} frames")
    if list(indices) != sorted(indices):
        raise MediaError("frames_indices must not decrease")
    source_frames = options.total_num_frames or max(indices) + 1
    seconds = options.duration or source_frames / fps
    if max(seconds, max(indices) / fps) > 1e9:
        raise MediaError("its fps is too low for its number of frames")
    return [index / fps for index in indices], seconds
