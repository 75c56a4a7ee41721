"""What the scheduler tells the runner to do."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_server.types.request import Span
from vlm_server.types.sampling import SamplingParams

PADDING_PAGE = 0  # never given to a request, so that padding rows have somewhere to write


class Draw(NamedTuple):
    """All that choosing a sequence's next token depends on, besides its logits."""

    sampling: SamplingParams
    noise: float
    history: NDArray[np.int32]
    prompt_length: int


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, to be computed in this step."""

    request_id: int
    start: int
    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    pages: list[int]
    spans: list[Span]  # those that overlap it
    draw: Draw | None  # None while more of the prompt follows

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass
class StepPlan:
    evict: list[bytes] = field(default_factory=list)  # features to drop, by digest
    encode: list[Span] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
