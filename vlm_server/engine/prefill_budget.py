"""The prefill budget: how much prefill and vision encoding one step may hold.

It bounds the pause that a new prompt causes in the streams that are decoding. The budget is a
time, and the timings of recent steps convert it into multiply-adds.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Literal

from vlm_server.settings.limits import Limits
from vlm_server.types.step import Chunk

Kind = Literal["encode", "prefill"]
# The size class of a decode batch: the bit lengths of its number of rows and of its total context
# in units of SHORT_CONTEXT. Decode steps of the same class take about the same time.
DecodeLoad = tuple[int, int]

# Prefill and encoding may take as long as this many decode steps in each step. Decoding requests
# wait that long between tokens, and their decodes slow a prompt down by about a tenth.
BUDGET_IN_DECODE_STEPS = 10
# The budget is multiplied by the square root of the number of prompts in prefill, up to this
# factor, because the time spent on decoding delays every one of those prompts.
MAX_GROWTH = 3
REMEMBERED_STEPS = 256
SHORT_CONTEXT = 1024  # up to this many tokens of context add little to a decode step's time
DECAY = 0.8  # the weight of earlier steps in the running cost of a multiply-add


class PrefillBudget:
    """The budget is unlimited without a clock, and when chunked prefill is off."""

    def __init__(self, limits: Limits, clock: Callable[[], float] | None) -> None:
        self._clock = clock if limits.chunked_prefill else None
        self._full_step_work = limits.max_num_batched_tokens * limits.costs.token
        self._decode_seconds = defaultdict[DecodeLoad, deque[float]](
            lambda: deque(maxlen=REMEMBERED_STEPS)
        )
        self._load: DecodeLoad | None = None
        self._history: dict[Kind, tuple[float, float]] = {}  # decayed seconds and multiply-adds
        self._planned: dict[Kind, float] = {}  # multiply-adds in the current step
        self._began = self._growth = 0.0

    def begin_step(self, decodes: list[Chunk], num_prefills: int) -> None:
        rows = sum(1 + chunk.num_draft_tokens for chunk in decodes)
        contexts = sum(chunk.end for chunk in decodes) // SHORT_CONTEXT
        self._load = (rows.bit_length(), contexts.bit_length()) if decodes else None
        self._growth = min(math.sqrt(num_prefills), MAX_GROWTH)
        self._began, self._planned = self._clock() if self._clock else 0, {}

    def remaining(self, kind: Kind) -> float:
        """Returns the multiply-adds of this kind that still fit in the step."""
        if not self._clock:
            return math.inf
        if self._load and self._load not in self._decode_seconds:
            return 0  # run one step without prefill, to measure the decode time at this new load
        seconds = self._full_step_work * self._unit_seconds("prefill")
        if self._history and self._decode_seconds:
            seconds = BUDGET_IN_DECODE_STEPS * self._growth * self._decode_step_seconds()
        return (seconds - self._planned_seconds()) / self._unit_seconds(kind)

    def spend(self, kind: Kind, work: float) -> None:
        self._planned[kind] = self._planned.get(kind, 0) + work

    def end_step(self) -> None:
        """Updates the time estimates from the duration of the step that has just ended.

        A decode-only step gives the decode time at its load. Any other step gives the time per
        multiply-add of prefill or encoding, once the decode time is subtracted.
        """
        if not self._clock:
            return
        seconds, expected = self._clock() - self._began, self._planned_seconds()
        if not expected:
            if self._load:
                self._decode_seconds[self._load].append(seconds)
        elif (seconds := seconds - (self._decode_step_seconds() if self._load else 0)) > 0:
            seconds_by_kind = {
                kind: seconds * work * self._unit_seconds(kind) / expected
                for kind, work in self._planned.items()
                if work
            }
            for kind, spent in seconds_by_kind.items():
                earlier, work = self._history.get(kind, (0, 0))
                self._history[kind] = DECAY * earlier + spent, DECAY * work + self._planned[kind]
        self._load, self._planned = None, {}  # an async step skips `begin_step`, and is not timed

    def _planned_seconds(self) -> float:
        return sum(work * self._unit_seconds(kind) for kind, work in self._planned.items())

    def _unit_seconds(self, kind: Kind) -> float:
        """Returns the seconds per multiply-add. Until `kind` is timed, it uses the other kind's."""
        seconds, work = self._history.get(kind) or next(iter(self._history.values()), (1, 1))
        return seconds / work

    def _decode_step_seconds(self) -> float:
        """Returns the shortest recent decode time at the current load, or else the smallest load.

        The latest time would be too high: steps slow down while a new request's image is resized.
        """
        return min(self._decode_seconds[self._load or min(self._decode_seconds)])
