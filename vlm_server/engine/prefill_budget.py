"""How much work on prompts a step may hold, going by how long the last steps took."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Literal

from vlm_server.settings.limits import Limits
from vlm_server.types.step import Chunk

Kind = Literal["encode", "prefill"]
Load = tuple[int, int]  # decode steps under the same load take about the same time

# Answers pause for this many decode steps, and a prompt loses one part in as many to them. With
# more prompts waiting, more people pay for each decode step, so the slices grow.
DECODE_STEPS_PER_SLICE = 10
MOST_GROWTH = 3
REMEMBERED_STEPS = 256
SHORT_CONTEXT = 1024  # tokens that add little to a decode step
FADE = 0.8  # of what earlier steps say about the price of work


class PrefillBudget:
    """Without a clock, or without chunked prefill, a step may take any time."""

    def __init__(self, limits: Limits, clock: Callable[[], float] | None) -> None:
        self._clock = clock if limits.chunked_prefill else None
        self._full_step = limits.max_num_batched_tokens * limits.costs.token
        self._decode_seconds = defaultdict[Load, deque[float]](
            lambda: deque(maxlen=REMEMBERED_STEPS)
        )
        self._load: Load | None = None
        self._history: dict[Kind, tuple[float, float]] = {}  # seconds, and multiply-adds
        self._planned: dict[Kind, float] = {}  # multiply-adds
        self._began = self._growth = 0.0

    def begin_step(self, answers: list[Chunk], prompts: int) -> None:
        rows = sum(1 + chunk.num_draft_tokens for chunk in answers)
        contexts = sum(chunk.end for chunk in answers) // SHORT_CONTEXT
        self._load = (rows.bit_length(), contexts.bit_length()) if answers else None
        self._growth = min(math.sqrt(prompts), MOST_GROWTH)
        self._began, self._planned = self._clock() if self._clock else 0, {}

    def room(self, kind: Kind) -> float:
        """The multiply-adds that still fit in this step."""
        if not self._clock:
            return math.inf
        if self._load and self._load not in self._decode_seconds:
            return 0  # it is timed alone once, or prompts would be charged with its time
        seconds = self._full_step * self._price("prefill")
        if self._history and self._decode_seconds:
            seconds = DECODE_STEPS_PER_SLICE * self._growth * self._decode_step()
        return (seconds - self._planned_seconds()) / self._price(kind)

    def spend(self, kind: Kind, work: float) -> None:
        self._planned[kind] = self._planned.get(kind, 0) + work

    def end_step(self) -> None:
        if not self._clock:
            return
        seconds, planned = self._clock() - self._began, self._planned_seconds()
        if not planned:
            if self._load:
                self._decode_seconds[self._load].append(seconds)
        elif (seconds := seconds - (self._decode_step() if self._load else 0)) > 0:
            took = {
                k: seconds * w * self._price(k) / planned for k, w in self._planned.items() if w
            }
            for kind, own in took.items():
                earlier, work = self._history.get(kind, (0, 0))
                self._history[kind] = FADE * earlier + own, FADE * work + self._planned[kind]
        self._load, self._planned = None, {}  # a step that ran ahead has no time of its own

    def _planned_seconds(self) -> float:
        return sum(work * self._price(kind) for kind, work in self._planned.items())

    def _price(self, kind: Kind) -> float:
        """Until a kind of work has been timed, it is taken to cost what the other does."""
        seconds, work = self._history.get(kind) or next(iter(self._history.values()), (1, 1))
        return seconds / work

    def _decode_step(self) -> float:
        """The quickest, since decoding is slowed just when a picture arrives and is resized."""
        return min(self._decode_seconds[self._load or min(self._decode_seconds)])
