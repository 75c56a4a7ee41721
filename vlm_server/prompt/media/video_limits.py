"""The limits on one video: its frames, their size, and the processor time that it may take."""

import contextlib
import time
from collections.abc import Callable, Iterator

from vlm_server.prompt.media.failures import MediaError

MAX_FRAMES = 1_000_000
MAX_ANIMATION_FRAMES = 50_000  # each frame is processed in Python, and none can be skipped
MAX_MP4_PACKETS = 3_000_000  # summed over all tracks; FFmpeg indexes every packet on opening
MAX_FRAME_PIXELS = 8192 * 4352
BASE_SECONDS = 20
SECONDS_PER_MIB = 4
MAX_SECONDS = 300


def check_frame_count(frames: int, limit: int = MAX_FRAMES) -> None:
    if frames > limit:
        raise MediaError(f"the video has more than {limit:,} frames")


def check_frame_size(width: int, height: int, limit: int = MAX_FRAME_PIXELS) -> None:
    if not 0 < width * height <= limit:
        raise MediaError(f"a frame must have from 1 to {limit:,} pixels")


class Deadline:
    """Limits a video's processor time. Wall time would refuse more videos on a busy machine."""

    def __init__(self, file_bytes: int, check_cancelled: Callable[[], None]) -> None:
        self.seconds = min(MAX_SECONDS, BASE_SECONDS + SECONDS_PER_MIB * (file_bytes >> 20))
        self._check_cancelled = check_cancelled
        self._spent = self._started = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Counts the time spent in the block. Between blocks, the work may change threads."""
        self._started = time.thread_time()
        try:
            yield
        finally:
            self._spent += time.thread_time() - self._started

    def check(self) -> None:
        self._check_cancelled()
        if self._spent + time.thread_time() - self._started > self.seconds:
            raise MediaError(f"the video takes more than {self.seconds} s to decode")
