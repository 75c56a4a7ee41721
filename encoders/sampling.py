"""Decides how many of a video's frames are sampled."""

from dataclasses import dataclass
from typing import NamedTuple

from vlm_server.encoders.options import Options

MAX_FRAMES = 2048  # sampled from one video, whatever the options say


class ClipInfo(NamedTuple):
    size: tuple[int, int]  # width and height
    seconds: float
    frame_count: int
    is_sampled: bool = False  # true for a list of frames, which the client has already sampled


class TokenBudget(NamedTuple):
    """The number of context tokens that one video may take."""

    default: int  # the model's defaults are scaled down to fit in this
    limit: int  # explicit options that need more than this are refused


@dataclass(frozen=True)
class Sampling:
    """A checkpoint's default frame rate and frame counts."""

    fps: float
    min_frames: int
    max_frames: int
    num_frames: int | None = None
    # Its processor rounds the count to the nearest and the indices down, and trims a long clip.
    is_smolvlm2: bool = False

    def margin(self, seconds: float, options: Options) -> float:
        """Returns the seconds that are left out at each end of a video."""
        most = options.num_frames or options.max_frames or self.max_frames
        return float(self.is_smolvlm2 and seconds - 2 > most * (options.fps or self.fps))

    def count(
        self, clip: ClipInfo, options: Options, budget: TokenBudget, frame_tokens: float
    ) -> int:
        """Returns the number of frames to sample, if each takes at least `frame_tokens` tokens."""
        wanted, name = self._wanted(clip, options)
        default, most = (min(MAX_FRAMES, int(tokens / frame_tokens)) for tokens in budget)
        needed = min(wanted, clip.frame_count) if name else 1
        if name and needed > most:
            limit = "" if most == MAX_FRAMES else " in its share of --max-model-len"
            raise ValueError(
                f"{name} asks for {needed} frames, and a video may have at most {most}{limit}"
            )
        # The count may exceed the video's frames. At a variable rate, one may be sampled twice.
        return max(needed, min(wanted, default))

    def _wanted(self, clip: ClipInfo, options: Options) -> tuple[int, str | None]:
        """Returns the frame count, and the name of the explicit option that asks for it, if any."""
        if options.do_sample_frames is False:
            return clip.frame_count, "do_sample_frames: false"
        if options.num_frames:
            return options.num_frames, "num_frames"
        if clip.is_sampled and not options.do_sample_frames:
            return options.max_frames or clip.frame_count, "the list"
        fps = options.fps or options.sample_fps
        least = options.min_frames or self.min_frames
        most = options.max_frames or max(self.max_frames, options.min_frames or 0)
        if self.num_frames and not fps:
            wanted = min(self.num_frames, options.max_frames or self.num_frames)
            wanted = max(wanted, options.min_frames or 0)
        else:
            frames = clip.seconds * (fps or self.fps)
            # A clip's length has a margin of 2 ms, which must not decide how a half is rounded.
            wanted = round(round(frames, 2)) if self.is_smolvlm2 else int(frames)
            wanted = min(max(wanted, least), most)
        if fps:
            return wanted, "fps"
        return wanted, "min_frames" if wanted == options.min_frames else None
