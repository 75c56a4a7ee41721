"""A request as the engine gets it, the messages that control it, and its output for a token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_server.encoders.geometry import Grid
from vlm_server.types.sampling import SamplingParams

FinishReason = Literal["stop", "length", "grammar_failed", "all_banned", "no_token"]
PatchesByDigest = Mapping[bytes, NDArray[np.uint8]]


@dataclass(frozen=True)
class Span:
    """The prompt's placeholder tokens for one view: a whole image, or one of its tiles."""

    offset: int
    grid: Grid
    digest: bytes  # equal digests give equal features

    @property
    def end(self) -> int:
        return self.offset + self.grid.tokens

    def overlaps(self, start: int, end: int) -> bool:
        return self.offset < end and self.end > start


class DraftText(NamedTuple):
    """Text that the answer may repeat. The model never sees it: it only supplies draft tokens."""

    token_ids: NDArray[np.int32]  # the request's `prediction`, then its PDF pages' text layers
    prediction_length: int = 0


@dataclass(frozen=True)
class Prompt:
    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]  # [tokens, 3]
    spans: tuple[Span, ...] = ()
    salt: bytes = b""  # prompts with different salts share nothing in any cache
    # Each view's pixel patches, by digest. An image that was seen before is left out, because the
    # engine probably has its features cached. If not, `other_patches` decodes the image again.
    patches: PatchesByDigest = field(default_factory=dict)
    other_patches: Callable[[], PatchesByDigest] = dict  # stays in the front end
    media_ends: tuple[int, ...] = ()  # where each image's or video's last span ends
    last_turn_end: int = 0  # the number of tokens up to and including the last end-of-turn token
    last_query_end: int = 0  # the same for the last user message, if other messages follow it
    adapter: int = 0  # the LoRA adapter, counted from 1, or 0 for none. It is part of `salt`.
    draft_text: DraftText | None = None

    @property
    def image_tokens(self) -> int:
        return sum(span.grid.tokens for span in self.spans)

    def without_patches(self) -> "Prompt":
        """Returns a copy whose patches are all sent only if the engine asks for them."""
        return replace(
            self, patches={}, other_patches=lambda: {**self.patches, **self.other_patches()}
        )


class ReasoningSpec(NamedTuple):
    """The tokens that delimit a request's reasoning, and the reasoning's token budget."""

    # Whether the prompt has opened the reasoning. If not, the first output token may open it.
    is_open: bool
    open_id: int
    close_id: int
    close_tag: bytes  # the closing tag's text, since the model may spell it in ordinary tokens
    gap_id: int | None  # the white space token that usually follows the closing tag
    budget: int | None
    # The start of a tool call that also ends the reasoning, as text and as its usual tokens.
    call_start: bytes = b""
    call_start_ids: tuple[int, ...] = ()


class TokenLimits(NamedTuple):
    """A request's `allowed_token_ids` and `bad_words`."""

    allowed_bitmask: bytes | None = None  # a bit for each token of the vocabulary, lowest first
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the output may not complete


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Prompt
    sampling: SamplingParams
    max_tokens: int  # already limited to the space left in the context
    stop_token_ids: frozenset[int]  # includes the model's EOS tokens, unless ignore_eos is set
    banned_token_ids: tuple[int, ...] = ()
    reasoning: ReasoningSpec | None = None
    grammar: str | None = None  # an llguidance grammar, which applies after the reasoning
    trigger: bytes | None = None  # if set, the grammar applies only after each such tag
    token_limits: TokenLimits | None = None


class Cancel(NamedTuple):
    request_id: int


class Profile(NamedTuple):
    on: bool


class Pause(NamedTuple):
    """Pauses a request whose client reads slowly. It leaves the batch and frees its KV pages."""

    request_id: int


class Resume(NamedTuple):
    request_id: int


class ImagePatches(NamedTuple):
    """The patches that a prompt left out, sent after the engine has asked for them."""

    request_id: int
    patches: PatchesByDigest


class SampledToken(NamedTuple):
    token_id: int  # negative if no token could be sampled
    logprobs: tuple[tuple[int, float], ...] = ()  # the sampled token's, then the top tokens'
    pooled: NDArray[np.float32] | None = None  # a pooling model's result; it samples no token


class EngineOutput(NamedTuple):
    """The engine's output for one token of one request."""

    request_id: int
    sampled: SampledToken
    cached_tokens: int
    finish_reason: FinishReason | None
    admitted_at: float = 0  # on the monotonic clock, which processes share
    # Sent with the first token, if requested: one entry for each prompt token after token 0.
    prompt_logprobs: tuple[SampledToken, ...] = ()
    is_first: bool = False
    is_constrained: bool = False  # whether the grammar constrained this token
    # How many draft tokens from the request's `prediction` have been accepted, and rejected.
    prediction_counts: tuple[int, int] = (0, 0)
