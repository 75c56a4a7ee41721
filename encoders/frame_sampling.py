"""Decides how many of a video's frames are sampled, and at which times."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_server.encoders.options import Options

MAX_SAMPLED_FRAMES = 2048  # the most frames sampled from one video, whatever the options say
ROUNDING_SECONDS = 2e-3  # a container may round its times to milliseconds


class VideoInfo(NamedTuple):
    size: tuple[int, int]  # width and height
    seconds: float
    frame_count: int
    is_sampled: bool = False  # true for a list of frames, which the client has already sampled
    sampled_seconds: float = 0  # the duration of the part that is sampled, once that is chosen


class TokenBudget(NamedTuple):
    """The number of context tokens that one video may take."""

    default: int  # the model's defaults are scaled down to fit in this
    limit: int  # explicit options that need more than this are refused


@dataclass(frozen=True)
class FrameSampling:
    """A checkpoint's default frame rate and frame counts, and the usual rules for sampling.

    A family whose processor rounds or spaces frames differently subclasses it.
    """

    # If true, a sample time from `moments` selects the frame on screen at that time. If false,
    # an uncut video at a constant frame rate gets evenly spaced indices, rounded to whole frames.
    rounds_indices_down: ClassVar[bool] = False

    fps: float
    min_frames: int
    max_frames: int
    num_frames: int | None = None

    def margin(self, seconds: float, options: Options) -> float:
        """Returns the seconds that are left out at each end of a video."""
        return 0

    def moments(
        self, starts: NDArray[np.float64], first: float, last: float, seconds: float, count: int
    ) -> NDArray[np.float64]:
        """Returns the times of `count` samples from the frames that begin at `starts`.

        The times run from `first` to `last`, and the frames last for `seconds` in all.
        """
        return np.linspace(first, last, count)

    def whole_frames(self, frames: float) -> int:
        """Rounds the product of a duration and a frame rate."""
        return int(frames)

    def count(
        self, video: VideoInfo, options: Options, budget: TokenBudget, frame_tokens: float
    ) -> int:
        """Returns the number of frames to sample, if each takes at least `frame_tokens` tokens."""
        wanted, name = self._wanted(video, options)
        default, most = (min(MAX_SAMPLED_FRAMES, int(tokens / frame_tokens)) for tokens in budget)
        needed = min(wanted, video.frame_count) if name else 1
        if name and needed > most:
            limit = "" if most == MAX_SAMPLED_FRAMES else " in its share of --max-model-len"
            raise ValueError(
                f"{name} asks for {needed} frames, and a video may have at most {most}{limit}"
            )
        # The count may exceed the video's frames. At a variable rate, one may be sampled twice.
        return max(needed, min(wanted, default))

    def _wanted(self, video: VideoInfo, options: Options) -> tuple[int, str | None]:
        """Returns the frame count, and the name of the explicit option that asks for it, if any."""
        if options.do_sample_frames is False:
            return video.frame_count, "do_sample_frames: false"
        if video.is_sampled and not (options.num_frames or options.do_sample_frames):
            return options.max_frames or video.frame_count, "the list"
        return self._sample_size(video, options)

    def _sample_size(self, video: VideoInfo, options: Options) -> tuple[int, str | None]:
        """Computes `_wanted`'s result from `num_frames`, or from the frame rate and the limits."""
        if options.num_frames:
            return options.num_frames, "num_frames"
        fps = options.fps or options.sample_fps
        least = options.min_frames or self.min_frames
        most = options.max_frames or max(self.max_frames, options.min_frames or 0)
        if self.num_frames and not fps:
            wanted = min(self.num_frames, options.max_frames or self.num_frames)
            wanted = max(wanted, options.min_frames or 0)
        else:
            wanted = min(max(self.whole_frames(video.seconds * (fps or self.fps)), least), most)
        if fps:
            return wanted, "fps"
        return wanted, "min_frames" if wanted == options.min_frames else None


class PeriodSampling(FrameSampling):
    """Cuts a video into equal periods, and takes the first frame of each."""

    rounds_indices_down: ClassVar[bool] = True

    def moments(
        self, starts: NDArray[np.float64], first: float, last: float, seconds: float, count: int
    ) -> NDArray[np.float64]:
        # At a constant frame rate, pick frames by index, because containers round timestamps.
        if np.abs(np.diff(starts) - seconds / len(starts)).max() < ROUNDING_SECONDS:
            return starts[np.arange(count) * len(starts) // count]
        return first + np.arange(count) * seconds / count
