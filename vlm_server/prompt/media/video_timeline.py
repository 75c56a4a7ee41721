"""Holds the times of a video's frames, and samples them evenly."""

import numpy as np
from numpy.typing import NDArray

# A muxer often guesses the last frame's duration. An error within these seconds is ignored.
LAST_FRAME_SLACK = 0.5

# A position is a frame's index, plus the part of that frame's duration that has passed.
Positions = NDArray[np.float64]


class Timeline:
    def __init__(self, starts: NDArray[np.float64], end: float) -> None:
        """`starts` and the last frame's `end` are in seconds from the first frame's start."""
        self.frame_count = frames = len(starts)
        span = float(starts[-1])
        step, last = span / max(1, frames - 1), max(0.0, end - span)
        drift = np.abs(starts - step * np.arange(frames)).max()
        self._is_constant = frames == 1 or bool(
            drift <= step / 4 and abs(last - step) <= max(step / 4, LAST_FRAME_SLACK)
        )
        if self._is_constant:
            self._usual_step, last = step, step or last
        else:
            self._usual_step = float(np.median(np.diff(starts)))
            last = last or self._usual_step
        self._edges = np.append(starts, span + last)
        self.seconds = span + last + 0.002  # a container rounds its times to milliseconds

    def sample(self, count: int, first: int = 0) -> Positions:
        """Positions at even intervals of time, from frame `first` to the last frame."""
        last = self.frame_count - 1
        if self._is_constant:  # the same frame indices that transformers samples
            return np.linspace(first, last, min(count, self.frame_count - first)).round()
        start, end = self._edges[first], self._edges[-1]
        stop = max(self._edges[last], end - min(self._usual_step, (end - start) / max(1, count)))
        times = np.linspace(start, stop, count)
        # Rounded, so that a time at a frame's very start does not fall on the frame before.
        positions = np.interp(times, self._edges, np.arange(last + 2)).round(9)
        return positions.clip(max=np.nextafter(last + 1, 0))

    def times(self, positions: Positions) -> list[float]:
        seconds = np.interp(positions, np.arange(len(self._edges)), self._edges)
        return [float(time) for time in seconds]
