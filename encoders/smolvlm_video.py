"""How SmolVLM2 samples a video, and the text that it was trained to see around the frames."""

from collections.abc import Sequence
from datetime import timedelta
from typing import ClassVar

from vlm_server.encoders.frame_sampling import FrameSampling
from vlm_server.encoders.options import Options

UNITS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


class SmolVLM2Sampling(FrameSampling):
    """Rounds the frame count to the nearest integer, and frame indices down.

    It leaves out the first and the last second of a long video.
    """

    rounds_indices_down: ClassVar[bool] = True

    def margin(self, seconds: float, options: Options) -> float:
        most = options.num_frames or options.max_frames or self.max_frames
        # transformers multiplies by the rate here too, although a duration would divide by it.
        return float(seconds - 2 > most * (options.fps or self.fps))

    def whole_frames(self, frames: float) -> int:
        # Round to two decimals first, so that the 2 ms added to a video's duration does not change
        # which way a count such as 2.5 is rounded.
        return round(round(frames, 2))


def video_prompt(frame_markup: str, times: Sequence[float], seconds: float) -> str:
    count, length = number_to_words(len(times)), timedelta(seconds=int(seconds))
    clocks = (divmod(int(time), 60) for time in times)
    frames = "".join(f"\nFrame from {m:02}:{s:02}:{frame_markup}" for m, s in clocks)
    opening = f"You are provided the following series of {count} frames from a {length} [H:MM:SS]"
    return f"{opening} video.\n{frames}\n\n"


def number_to_words(number: int) -> str:
    """Spells a number below a million as the num2words package does."""
    if number < 20:
        return UNITS[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return TENS[tens - 2] + (f"-{UNITS[rest]}" if rest else "")
    unit, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, unit)
    joint = " and " if rest < 100 else ", "
    return f"{number_to_words(count)} {name}" + (joint + number_to_words(rest) if rest else "")
