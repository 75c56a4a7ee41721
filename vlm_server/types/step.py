"""The step plan: what the scheduler tells the runner to compute."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_server.encoders.geometry import Grid
from vlm_server.types.request import SampledToken, Span
from vlm_server.types.sampling import SamplingParams

PADDING_PAGE = 0  # no request gets this page of any pool, so padding rows can write to it
EMPTY_SLOT = PADDING_PAGE  # the slot of recurrent states that no request gets; it reads as zeros
MAX_SNAPSHOTS_PER_CHUNK = 4
# Waits for a launched step, and returns each chunk's sampled tokens, followed by any drafts.
Collect = Callable[[], list[list[SampledToken]]]


class History(NamedTuple):
    """The tokens before a sampled one."""

    request_id: int
    tokens: NDArray[np.int32]
    prompt_length: int
    source_chunk: int | None = None  # as in `Chunk`; if given, the last token is a placeholder


class SamplingRow(NamedTuple):
    """Everything besides the logits that is needed to sample or score one token."""

    sampling: SamplingParams
    logprobs: int | None = None  # the number of top logprobs to return
    forced_token: int | None = None  # if given, this token is scored and nothing is sampled
    noise: float = 0  # a uniform random number that picks the token
    history: History | None = None  # given only for penalties or a logit bias
    banned_token_ids: tuple[int, ...] = ()
    token_bitmask: bytes | None = None  # the tokens that a grammar allows, lowest bit first


class View(NamedTuple):
    """One input of the vision encoder: a whole image, a tile, or frames of a video."""

    digest: bytes
    grid: Grid
    patches: NDArray[np.uint8]
    adapter: int = 0  # as in `Prompt`; the views of an encoder batch all have the same


class StateSave(NamedTuple):
    """Tells the recurrent layers to save their state after a sequence's first `end` tokens."""

    end: int
    slot: int


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, to be computed in this step."""

    request_id: int
    start: int  # the index of its first token in the sequence
    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    page_tables: tuple[list[int], ...]  # the sequence's pages in each of `Limits.paged_groups`
    spans: list[Span]  # the image spans that overlap the chunk
    # One row for each token whose logits are needed; those are always the chunk's last tokens.
    # Without prompt logprobs, only a prompt's final chunk has one.
    sampling_rows: list[SamplingRow]
    is_decode: bool = False  # it holds the newest output token, followed by any draft tokens
    num_draft_tokens: int = 0
    # With async scheduling, the input token is still on the device. This is the index, in the
    # previous step's plan, of the chunk that samples it.
    source_chunk: int | None = None
    state_slot: int = EMPTY_SLOT  # holds the recurrent state before the chunk's first token
    # The ends ascend strictly, and the last is the chunk's end. A decode chunk has a save for each
    # row, and any other has at most MAX_SNAPSHOTS_PER_CHUNK before the last.
    state_saves: tuple[StateSave, ...] = ()
    adapter: int = 0  # as in `Prompt`
    next_token: int | None = None  # the token after the chunk, if it is known
    # If it is not 0, a draft head goes on from the chunk's last accepted row, up to this index. The
    # sequence has pages for that.
    draft_end: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    def piece(self, start: int, end: int) -> "Chunk":
        """Returns the chunk's tokens from `start` to `end`, without sampling rows.

        Pieces must run in order, in separate graphs. They pass the recurrent state on in the slot
        of the chunk's last save.
        """
        rows = slice(start - self.start, end - self.start)
        spans = [span for span in self.spans if span.overlaps(start, end)]
        tokens, positions = self.token_ids[rows], self.positions[rows]
        piece = Chunk(self.request_id, start, tokens, positions, self.page_tables, spans, [])
        following = int(self.token_ids[rows.stop]) if end < self.end else self.next_token
        piece = piece._replace(adapter=self.adapter, next_token=following)
        if not self.state_saves:
            return piece
        slots, last = {self.start: self.state_slot, **dict(self.state_saves)}, self.state_saves[-1]
        inner = (save for save in self.state_saves if start < save.end < end)
        saves = *inner, StateSave(end, slots.get(end, last.slot))
        return piece._replace(state_slot=slots.get(start, last.slot), state_saves=saves)


@dataclass
class StepPlan:
    """One step's work: a part of an encoder batch, then the decoder's chunks."""

    evict: list[bytes] = field(default_factory=list)  # digests to drop from the encoder cache
    encode: list[View] = field(default_factory=list)  # starts an encoder batch, replacing any other
    encode_until: float = 0  # the fraction of the encoder batch to reach; 1 completes it
    chunks: list[Chunk] = field(default_factory=list)  # decode chunks come before prefill chunks

    @property
    def tokens(self) -> int:
        return sum(len(chunk.token_ids) for chunk in self.chunks)
