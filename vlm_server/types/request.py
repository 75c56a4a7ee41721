"""What the front end and the engine say to each other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_server.encoders.geometry import Grid
from vlm_server.types.sampling import SamplingParams

FinishReason = Literal["stop", "length", "grammar_failed", "no_token"]
PatchesByDigest = Mapping[bytes, NDArray[np.uint8]]


@dataclass(frozen=True)
class Span:
    """The run of prompt tokens that stands for one view: a whole image, or one of its tiles."""

    offset: int
    grid: Grid
    digest: bytes  # equal digests give equal features

    @property
    def end(self) -> int:
        return self.offset + self.grid.tokens

    def overlaps(self, start: int, end: int) -> bool:
        return self.offset < end and self.end > start


@dataclass(frozen=True)
class Prompt:
    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]  # [tokens, 3]
    spans: tuple[Span, ...] = ()
    salt: bytes = b""  # prompts with different salts share nothing in any cache
    # Pictures seen before are not decoded unless the engine asks, which it seldom needs to.
    patches: PatchesByDigest = field(default_factory=dict)
    other_patches: Callable[[], PatchesByDigest] = dict  # stays in the front end

    @property
    def image_tokens(self) -> int:
        return sum(span.grid.tokens for span in self.spans)

    def without_patches(self) -> "Prompt":
        """All of them are then sent only if the engine asks."""
        return replace(
            self, patches={}, other_patches=lambda: {**self.patches, **self.other_patches()}
        )


class ReasoningSpec(NamedTuple):
    is_open: bool  # else the model may open it with its first token
    open_id: int
    close_id: int
    gap_id: int | None  # the blank line after it
    budget: int | None


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Prompt
    sampling: SamplingParams
    max_tokens: int  # fits the context
    stop_token_ids: frozenset[int]  # with the model's own, unless they are ignored
    banned_token_ids: tuple[int, ...] = ()
    reasoning: ReasoningSpec | None = None
    grammar: str | None = None  # for llguidance; it begins after the thought
    trigger: bytes | None = None  # if given, the grammar holds only after each use of this tag


class Cancel(NamedTuple):
    request_id: int


class Profile(NamedTuple):
    on: bool


class Pause(NamedTuple):
    """Its reader lags. It gives up its place and its pages until it is resumed."""

    request_id: int


class Resume(NamedTuple):
    request_id: int


class ImagePatches(NamedTuple):
    """A prompt's other patches."""

    request_id: int
    patches: PatchesByDigest


class SampledToken(NamedTuple):
    token_id: int  # negative if none could be drawn
    logprobs: tuple[tuple[int, float], ...] = ()  # the drawn token's, then the likeliest tokens'


class EngineOutput(NamedTuple):
    """A request's next token."""

    request_id: int
    sampled: SampledToken
    cached_tokens: int
    finish_reason: FinishReason | None
    admitted_at: float = 0  # on the monotonic clock, which processes share
    prompt_logprobs: tuple[
        SampledToken, ...
    ] = ()  # with the first token, if asked for: all but token 0
    is_first: bool = False
    is_constrained: bool = False  # the token is part of the grammar's sentence
