"""The engine's state of one request: its tokens, how many are computed, and its KV pages."""

import hashlib
import random
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vlm_server.engine.constraints import Constraints
from vlm_server.engine.masks import GrammarMatcher
from vlm_server.engine.resume_points import ResumePoints
from vlm_server.engine.speculation import Draft, HeadProposer, Proposer
from vlm_server.engine.token_filter import TokenFilter, bans_every_token
from vlm_server.text_decoder.positions import text_positions
from vlm_server.types.request import EngineOutput, FinishReason, Request, SampledToken, Span
from vlm_server.types.step import Chunk, History, SamplingRow, View


class Sequence:
    def __init__(
        self, request: Request, grammar: GrammarMatcher | None, page_size: int, has_draft_head: bool
    ) -> None:
        prompt, seed = request.prompt, request.sampling.seed
        self.request = request
        self.prompt_length = self.length = len(prompt.token_ids)
        self.num_computed_tokens = 0  # tokens whose keys and values are in the KV cache
        self.num_cached_tokens = 0  # prompt tokens that were prefix-cache hits
        self.uses_prefix_cache, self.had_prefix_hit = True, False
        self.page_tables: tuple[list[int], ...] = ()  # one for each paged group, while it runs
        self.num_allocated_tokens = 0  # how far all its page tables reach
        self.head_proposer = HeadProposer() if has_draft_head else None
        # A draft head's keys and values for a token also depend on the token after it.
        self._key_lookahead = int(has_draft_head)
        self.resume_points = ResumePoints(prompt, page_size, self._key_lookahead)
        self.patches = dict(prompt.patches)
        self._max_computed = 0  # the highest `num_computed_tokens` so far; preemption keeps it
        # The index of the first token whose logits are still needed.
        self.logits_start = self.length - 1 if request.sampling.prompt_logprobs is None else 0
        self._prompt_logprobs: list[SampledToken] = []
        self._tokens = np.pad(prompt.token_ids, (0, request.max_tokens))
        self.admitted_at = 0.0
        self.constraints = Constraints(request.reasoning, grammar, request.trigger)
        # Whether the request has a grammar that could not be compiled.
        self._grammar_failed = request.grammar is not None and grammar is None
        self._page_size = page_size
        self._page_keys: list[bytes] = []
        self._rng = random.Random(None if seed is None else seed % 2**64)
        # The random number that samples each output token. It is kept, so that a position that is
        # sampled again, as after a rejected draft, uses the same number.
        self._noise: list[float] = []
        has_budget = request.reasoning and request.reasoning.budget is not None
        self._filter = TokenFilter(request.token_limits) if request.token_limits else None
        has_long_bad_words = self._filter and self._filter.reads_output
        # These rule out async scheduling, because what they allow depends on the token before,
        # which must be read first.
        self.allows_async = not (request.grammar or has_budget or has_long_bad_words)
        self.proposers: list[Proposer] = [self.head_proposer] if self.head_proposer else []
        self._draft_constraints: list[Constraints] = []  # as they would be after each draft token
        self._drafts_prediction = False  # the current draft is from the request's `prediction`
        self._prediction_counts = 0, 0  # as in `EngineOutput`

    @cached_property
    def _positions(self) -> NDArray[np.int32]:
        """All tokens' rotary positions, computed on first use to keep queued requests small."""
        prompt = self.request.prompt
        output = text_positions(int(prompt.positions.max()) + 1, self.request.max_tokens)
        return np.concatenate([prompt.positions, output])

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self._tokens[: self.length]

    @property
    def is_decoding(self) -> bool:
        """Whether all tokens are computed except the newest output token."""
        return self.prompt_length <= self.num_computed_tokens == self.length - 1

    @property
    def max_lookahead(self) -> int:
        """How many tokens beyond the known ones may be scheduled, as drafts or asynchronously."""
        return len(self._tokens) - self.length - 1

    @property
    def has_no_allowed_token(self) -> bool:
        """Whether `allowed_token_ids` and `bad_words` leave no token to sample next."""
        return self._filter is not None and bans_every_token(self._sampling_row(self.length))

    def set_draft(self, draft: Draft, mask_deadline: float) -> int:
        """Puts draft tokens after the known tokens for the next chunk, and returns their number.

        Under a grammar, it takes those that are allowed and have their masks by `mask_deadline`.
        """
        count, self._drafts_prediction = len(draft.tokens), draft.is_prediction
        if not self.allows_async:
            self._draft_constraints = self.constraints.after_drafts(draft.tokens, mask_deadline)
            count = len(self._draft_constraints)
        self._tokens[self.length : self.length + count] = draft.tokens[:count]
        return count

    def skip_cached_prefix(self, end: int) -> None:
        """Marks the tokens before `end` as computed, after a prefix-cache hit.

        `num_cached_tokens` leaves out tokens that this sequence already had before a preemption.
        """
        if not self.had_prefix_hit:
            self.had_prefix_hit, self.resume_points.hit = True, end // self._page_size
        self.num_cached_tokens += max(0, end - self._max_computed)
        self.num_computed_tokens, self._max_computed = end, max(end, self._max_computed)

    def spans_within(self, start: int, end: int) -> list[Span]:
        if start >= self.prompt_length:
            return []
        return [span for span in self.request.prompt.spans if span.overlaps(start, end)]

    def view(self, span: Span) -> View:
        return View(span.digest, span.grid, self.patches[span.digest], self.request.prompt.adapter)

    def next_chunk(self, end: int, is_decode: bool = False) -> Chunk:
        """Returns the chunk from the first uncomputed token up to `end`."""
        start = self.num_computed_tokens
        return Chunk(
            self.request.id,
            start,
            self._tokens[start:end],
            self._positions[start:end],
            self.page_tables,
            self.spans_within(start, end),
            [self._sampling_row(index + 1) for index in range(self.logits_start, end)],
            is_decode,
            max(0, end - self.length),
            adapter=self.request.prompt.adapter,
            next_token=int(self._tokens[end]) if end < self.length else None,
        )

    def async_chunk(self, source_chunk: int) -> Chunk:
        """Returns a decode chunk for the token that the step in flight is still sampling."""
        start, end = self.length, self.length + 1
        return Chunk(
            self.request.id,
            start,
            self._tokens[start:end],  # a placeholder: the runner takes the token from the device
            self._positions[start:end],
            self.page_tables,
            [],
            [self._sampling_row(end, source_chunk)],
            is_decode=True,
            source_chunk=source_chunk,
            adapter=self.request.prompt.adapter,
        )

    def update(self, chunk: Chunk, results: list[SampledToken]) -> list[EngineOutput]:
        """Records the results of a chunk's sampling rows, and returns the new output tokens.

        A draft token is accepted only if the row before it sampled that same token. So
        speculation changes no output, whether sampled or greedy.
        """
        self.num_computed_tokens = chunk.end - chunk.num_draft_tokens
        num_scored = min(len(results), self.length - 1 - self.logits_start)
        self._prompt_logprobs += results[:num_scored]
        self.logits_start += num_scored
        outputs = []
        for sampled in results[num_scored:]:
            self.num_computed_tokens = self.length
            matches_draft = self._tokens[self.length] == sampled.token_id
            if self._drafts_prediction and (unchecked := chunk.end - self.length):
                accepted, rejected = self._prediction_counts
                self._prediction_counts = (
                    (accepted + 1, rejected) if matches_draft else (accepted, rejected + unchecked)
                )
            outputs.append(self._append(sampled))
            if outputs[-1].finish_reason or not matches_draft:
                break
        self._max_computed = max(self._max_computed, self.num_computed_tokens)
        self._drafts_prediction = False
        return outputs

    def failure(self, reason: FinishReason) -> EngineOutput:
        """Returns the output that ends the request when no token could be sampled."""
        reason = "grammar_failed" if self.constraints.failed else reason
        return EngineOutput(self.request.id, SampledToken(-1), self.num_cached_tokens, reason)

    def _append(self, sampled: SampledToken) -> EngineOutput:
        self._tokens[self.length] = sampled.token_id
        self.logits_start, self.length = self.length, self.length + 1
        prompt_logprobs, self._prompt_logprobs = tuple(self._prompt_logprobs), []
        reason = self._finish_reason(sampled.token_id)
        is_first = self.length == self.prompt_length + 1
        is_constrained = reason in (None, "length") and self.constraints.accept(sampled.token_id)
        return EngineOutput(
            self.request.id,
            sampled,
            self.num_cached_tokens,
            reason,
            self.admitted_at,
            prompt_logprobs,
            is_first,
            is_constrained,
            self._prediction_counts,
        )

    def _sampling_row(self, index: int, source_chunk: int | None = None) -> SamplingRow:
        """Returns how to sample the token at `index`, or how to score it if it is known."""
        request, sampling = self.request, self.request.sampling
        if index < self.length:
            return SamplingRow(sampling, sampling.prompt_logprobs, int(self._tokens[index]))
        output_index, banned = index - self.prompt_length, request.banned_token_ids
        if output_index == len(self._noise):
            self._noise.append(self._rng.random())
        constraints = self.constraints
        if index > self.length and not self.allows_async:
            constraints = self._draft_constraints[index - self.length - 1]
        if output_index < sampling.min_tokens or constraints.must_not_stop:
            banned = (*banned, *request.stop_token_ids)
        history = None
        if sampling.has_penalties or sampling.logit_bias:
            history = History(request.id, self._tokens[:index], self.prompt_length, source_chunk)
        row = SamplingRow(
            sampling,
            sampling.logprobs,
            constraints.forced_token(),
            self._noise[output_index],
            history,
            banned,
            constraints.token_bitmask(),
        )
        if self._filter:
            return self._filter.apply(row, self._tokens[self.prompt_length : index])
        return row

    def _finish_reason(self, token_id: int) -> FinishReason | None:
        if self.constraints.failed or self._grammar_failed:
            return "grammar_failed"
        if token_id in self.request.stop_token_ids:
            return "stop"
        return "length" if self.length == len(self._tokens) else None

    @property
    def num_keyed_pages(self) -> int:
        """The number of pages whose keys depend only on known tokens."""
        return (self.length - self._key_lookahead) // self._page_size

    def page_key(self, index: int) -> bytes:
        """Returns a full page's prefix-cache key: a hash of all that its contents depend on."""
        keys, prompt, page_size = self._page_keys, self.request.prompt, self._page_size
        while len(keys) <= index:
            start = len(keys) * page_size
            key = hashlib.sha256(keys[-1] if keys else prompt.salt)
            key.update(self._tokens[start : start + page_size + self._key_lookahead].tobytes())
            # All images have the same placeholder tokens, so the key needs their digests. The
            # same video frames get other time positions at another frame rate.
            for span in self.spans_within(start, start + page_size):
                key.update(span.digest + span.offset.to_bytes(4))
                key.update(prompt.positions[span.offset].tobytes())
            keys.append(key.digest())
        return keys[index]
