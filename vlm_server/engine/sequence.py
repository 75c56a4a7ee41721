"""A request's state: so many tokens, so many of them computed."""

import hashlib
import random
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vlm_server.engine.constraints import Constraints
from vlm_server.engine.masks import GrammarMatcher
from vlm_server.text_decoder.positions import text_positions
from vlm_server.types.request import EngineOutput, FinishReason, Request, SampledToken, Span
from vlm_server.types.step import Chunk, SamplingRow, View


class Sequence:
    def __init__(self, request: Request, grammar: GrammarMatcher | None) -> None:
        prompt, seed = request.prompt, request.sampling.seed
        self.request = request
        self.prompt_length = self.length = len(prompt.token_ids)
        self.computed = 0
        self.cached_tokens = 0  # of the prompt, found in the prefix cache
        self.takes_cached_pages, self.took_cached_pages = True, False
        self.pages: list[int] = []
        self.patches = dict(prompt.patches)
        self._furthest = 0  # that it has been computed to, also before a preemption
        # The first token whose logits have yet to be read.
        self.first_unread = self.length - 1 if request.sampling.prompt_logprobs is None else 0
        self._scored_prompt: list[SampledToken] = []
        self._tokens = np.pad(prompt.token_ids, (0, request.max_tokens))
        self.admitted_at = 0.0
        self.constraints = Constraints(request.reasoning, grammar, request.trigger)
        self._lacks_grammar = request.grammar is not None and grammar is None
        self._page_keys: list[bytes] = []
        self._dice = random.Random(None if seed is None else seed % 2**64)
        self._noise: list[float] = []  # for each token of the answer, however often it is drawn
        steered = request.grammar or (request.reasoning and request.reasoning.budget is not None)
        self._may_guess = not steered  # a guide cannot be wound back

    @cached_property
    def _positions(self) -> NDArray[np.int32]:
        """Only now, since a long queue would hold them for a whole context each."""
        prompt = self.request.prompt
        answer = text_positions(int(prompt.positions.max()) + 1, self.request.max_tokens)
        return np.concatenate([prompt.positions, answer])

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self._tokens[: self.length]

    @property
    def is_answering(self) -> bool:
        return self.prompt_length <= self.computed == self.length - 1

    @property
    def room_for_guesses(self) -> int:
        return len(self._tokens) - self.length - 1 if self._may_guess else 0

    @property
    def may_run_ahead(self) -> bool:
        """Whether a draw can be set up without the token before it."""
        return self._may_guess and not self.request.sampling.has_penalties

    def suppose(self, guesses: NDArray[np.int32]) -> int:
        """Lets the next chunk reach past the known tokens, by as many as it gives."""
        self._tokens[self.length : self.length + len(guesses)] = guesses
        return len(guesses)

    def skip_to(self, cached: int) -> None:
        self.took_cached_pages = True
        self.cached_tokens += max(0, cached - self._furthest)
        self.computed, self._furthest = cached, max(cached, self._furthest)

    def spans_within(self, start: int, end: int) -> list[Span]:
        if start >= self.prompt_length:
            return []
        return [span for span in self.request.prompt.spans if span.overlaps(start, end)]

    def view(self, span: Span) -> View:
        return View(span.digest, span.grid, self.patches[span.digest])

    def next_chunk(self, end: int, is_decode: bool = False) -> Chunk:
        start = self.computed
        tokens, positions = self._tokens[start:end], self._positions[start:end]
        draws = [self._draw(index + 1) for index in range(self.first_unread, end)]
        spans, guesses = self.spans_within(start, end), max(0, end - self.length)
        return Chunk(
            self.request.id,
            start,
            tokens,
            positions,
            (self.pages,),
            spans,
            draws,
            is_decode,
            guesses,
        )

    def chunk_ahead(self, source_chunk: int) -> Chunk:
        """For the token that the running step is drawing."""
        start, end = self.length, self.length + 1
        unknown, positions = self._tokens[start:end], self._positions[start:end]
        draws = [self._draw(end)]
        return Chunk(
            self.request.id,
            start,
            unknown,
            positions,
            (self.pages,),
            [],
            draws,
            True,
            0,
            source_chunk,
        )

    def take(self, chunk: Chunk, results: list[SampledToken]) -> list[EngineOutput]:
        """Takes in what a chunk's draws gave, and gives the new tokens.

        A draw that followed a guess counts only if the draw before it made that same token. So
        guesses change no answer, sampled or greedy.
        """
        self.computed = chunk.end - chunk.num_draft_tokens
        scored = min(len(results), self.length - 1 - self.first_unread)
        self._scored_prompt += results[:scored]
        self.first_unread += scored
        news = []
        for sampled in results[scored:]:
            self.computed = self.length
            was_guessed = self._tokens[self.length] == sampled.token_id
            news.append(self._append(sampled))
            if news[-1].finish_reason or not was_guessed:
                break
        self._furthest = max(self._furthest, self.computed)
        return news

    def failure(self) -> EngineOutput:
        """Its end, when a draw gave no token."""
        ending: FinishReason = "grammar_failed" if self.constraints.failed else "no_token"
        return EngineOutput(self.request.id, SampledToken(-1), self.cached_tokens, ending)

    def _append(self, sampled: SampledToken) -> EngineOutput:
        self._tokens[self.length] = sampled.token_id
        self.first_unread, self.length = self.length, self.length + 1
        scored, self._scored_prompt = tuple(self._scored_prompt), []
        ending, is_first = self._ending(sampled.token_id), self.length == self.prompt_length + 1
        is_constrained = ending in (None, "length") and self.constraints.accept(sampled.token_id)
        return EngineOutput(
            self.request.id,
            sampled,
            self.cached_tokens,
            ending,
            self.admitted_at,
            scored,
            is_first,
            is_constrained,
        )

    def _draw(self, index: int) -> SamplingRow:
        request, sampling = self.request, self.request.sampling
        if index < self.length:
            return SamplingRow(sampling, sampling.prompt_logprobs, int(self._tokens[index]))
        place = index - self.prompt_length
        if place == len(self._noise):
            self._noise.append(self._dice.random())
        too_soon = place < sampling.min_tokens or self.constraints.must_not_stop
        return SamplingRow(
            sampling,
            sampling.logprobs,
            self.constraints.forced_token(),
            self._noise[place],
            self._tokens[:index] if sampling.has_penalties else None,
            self.prompt_length,
            (*request.banned_token_ids, *request.stop_token_ids)
            if too_soon
            else request.banned_token_ids,
            self.constraints.token_bitmask(),
        )

    def _ending(self, token_id: int) -> FinishReason | None:
        if self.constraints.failed or self._lacks_grammar:
            return "grammar_failed"
        if token_id in self.request.stop_token_ids:
            return "stop"
        return "length" if self.length == len(self._tokens) else None

    def page_key(self, index: int, page_size: int) -> bytes:
        """Names a full page by all that its keys and values depend on."""
        keys = self._page_keys
        while len(keys) <= index:
            start = len(keys) * page_size
            key = hashlib.sha256(keys[-1] if keys else self.request.prompt.salt)
            key.update(self._tokens[start : start + page_size].tobytes())
            # Placeholder tokens are the same for every image.
            for span in self.spans_within(start, start + page_size):
                key.update(span.digest + span.offset.to_bytes(4))
                # The same frames get other time positions at another frame rate.
                key.update(self.request.prompt.positions[span.offset].tobytes())
            keys.append(key.digest())
        return keys[index]
