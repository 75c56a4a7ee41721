"""What the scheduler tells the runner to do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_server.encoders.geometry import Grid
from vlm_server.types.request import SampledToken, Span
from vlm_server.types.sampling import SamplingParams

PADDING_PAGE = 0  # never given to a request, so that padding rows have somewhere to write
Collect = Callable[[], list[list[SampledToken]]]  # waits for a step, and gives each chunk's draws


class SamplingRow(NamedTuple):
    """All that choosing a sequence's next token depends on, besides its logits."""

    sampling: SamplingParams
    logprobs: int | None = None
    forced_token: int | None = None  # it is scored, and nothing is chosen
    noise: float = 0
    history: NDArray[np.int32] | None = None  # given when there are penalties
    prompt_length: int = 0
    banned_token_ids: tuple[int, ...] = ()
    token_bitmask: bytes | None = None  # a bit for each token, lowest first


class View(NamedTuple):
    digest: bytes
    grid: Grid
    patches: NDArray[np.uint8]


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, to be computed in this step."""

    request_id: int
    start: int
    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    pages: list[int]
    spans: list[Span]  # those that overlap it
    sampling_rows: list[
        SamplingRow
    ]  # for its last rows; usually none while more of the prompt follows
    is_decode: bool = False  # an answer's newest token, and any guesses at those after it
    num_draft_tokens: int = 0
    source_chunk: int | None = None  # the last step's chunk, not yet read, whose draw is its token

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    def piece(self, start: int, end: int) -> "Chunk":
        rows = slice(start - self.start, end - self.start)
        spans = [span for span in self.spans if span.overlaps(start, end)]
        tokens, positions = self.token_ids[rows], self.positions[rows]
        return Chunk(self.request_id, start, tokens, positions, self.pages, spans, [])


@dataclass
class StepPlan:
    evict: list[bytes] = field(default_factory=list)  # features to drop, by digest
    encode: list[View] = field(default_factory=list)  # begins a round, in place of any other
    encode_until: float = 0  # the share of the round to reach; at 1 its features are there
    chunks: list[Chunk] = field(default_factory=list)  # those to decode come first

    @property
    def tokens(self) -> int:
        return sum(len(chunk.token_ids) for chunk in self.chunks)
