"""Drafts from a text that the answer may repeat: a prediction, or a PDF's text layer."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vlm_server.engine.speculation import Draft, Tokens
from vlm_server.types.request import DraftText

END = -1  # follows the text and the output, and matches no token
MAX_MATCH = 8  # a longer match says no more about what follows
SURE_MATCH = 3  # a match of this many tokens in the text shows how far the answer has come
NEARBY = 16  # how many of the text's tokens the answer may skip or respell, as at a line's end
# How often the next token is right after a match of 0 to MAX_MATCH tokens, until it is measured.
PRIORS = (0.1, 0.3, 0.5, 0.6, 0.7, 0.7, 0.7, 0.7, 0.85)
PRIOR_WEIGHT = 1.5  # in guesses
DECAY = 0.97  # the weight of earlier guesses
MIN_ACCEPT_PROB = 0.1
# A full batch asks for no drafts, so thousands of tokens may be unread when a row comes free. Only
# this many of the last are followed, because each may cost a search while every request waits.
MAX_FOLLOWED = 16


class HitRates:
    """How often recent guesses of each kind were right."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def record(self, kind: Hashable, is_hit: bool) -> None:
        hits, guesses = self._counts.get(kind, (0, 0))
        self._counts[kind] = DECAY * hits + is_hit, DECAY * guesses + 1

    def estimate(self, kind: Hashable, prior: float) -> float:
        hits, guesses = self._counts.get(kind, (0, 0))
        return (hits + PRIOR_WEIGHT * prior) / (guesses + PRIOR_WEIGHT)


class TextLookup:
    """Follows the answer through the text, and proposes what comes next there.

    The answer so far is searched too, because it has the markup that the text lacks. Every output
    token is compared with the *guess*, the token at the current position, whether or not that was
    drafted. So acceptance rates cost no rows to measure, and drafts from a wrong text soon stop.
    """

    def __init__(self, text: DraftText, prompt_length: int, max_tokens: int) -> None:
        self._text, self._max_tokens = text, max_tokens
        self._output_start = self._end = len(text.token_ids) + 1
        self._num_read = prompt_length
        self._position = 0  # of the guess for the next token
        self._matched = 0  # how many tokens before it equal the last ones of the output
        self._anchor = 0  # how far the answer has come in the text
        self._previous = END
        self._by_match, self._by_token = HitRates(), HitRates()

    @cached_property
    def _corpus(self) -> Tokens:
        """The text and then the output. It is made on first use, to keep queued requests small."""
        return np.pad(self._text.token_ids, (0, self._max_tokens + 2), constant_values=END)

    def propose(self, tokens: Tokens, max_drafts: int) -> Draft:
        if len(unread := tokens[self._num_read :]) > MAX_FOLLOWED:
            self._skip(unread[:-MAX_FOLLOWED])
        for token_id in unread[-MAX_FOLLOWED:].tolist():
            self._read(token_id)
        self._num_read = len(tokens)
        start, previous, prob = self._position, self._previous, 1.0
        drafts, accept_probs = list[int](), list[float]()
        in_text = start < self._output_start
        following = self._corpus[start : start + max_drafts].tolist()
        for matched, token_id in enumerate(following, self._matched):
            length = min(matched, MAX_MATCH)
            prior = self._by_match.estimate((in_text, length), PRIORS[length])
            prob *= self._by_token.estimate((in_text, previous), prior)
            if token_id == END or prob < MIN_ACCEPT_PROB:
                break
            drafts.append(previous := token_id)
            accept_probs.append(prob)
        return Draft(drafts, accept_probs, start < self._text.prediction_length)

    def _skip(self, tokens: Tokens) -> None:
        """Adds output tokens to the corpus without a search. The next `_read` finds the place."""
        self._corpus[self._end : self._end + len(tokens)] = tokens
        self._end += len(tokens)
        self._previous, self._matched = tokens.item(-1), 0

    def _read(self, token_id: int) -> None:
        """Scores the guess for an output token, and finds the next guess."""
        in_text = self._position < self._output_start
        is_hit = self._corpus.item(self._position) == token_id
        self._by_match.record((in_text, min(self._matched, MAX_MATCH)), is_hit)
        self._by_token.record((in_text, self._previous), is_hit)
        self._corpus[self._end] = self._previous = token_id
        self._end += 1
        self._position += 1
        self._matched = self._matched + 1 if is_hit else 0
        if self._matched < SURE_MATCH:
            self._search(token_id)
        if self._matched >= SURE_MATCH and self._position < self._output_start:
            self._anchor = self._position

    def _search(self, token_id: int) -> None:
        """Moves to the longest match of the output's last tokens, if it beats the present one.

        A short match just after the anchor counts for more. With no match at all, the token is
        taken to replace the guess, as a changed number would, and the position stays.
        """
        corpus, last = self._corpus, self._end - 1
        if not len(hits := np.flatnonzero(corpus[:last] == token_id)):
            return
        ends, matched = hits, 1
        while matched < min(MAX_MATCH, self._end - self._output_start):
            longer = ends[corpus[ends - matched] == corpus[last - matched]]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        nearest = self._first_from_anchor(hits)
        if matched < SURE_MATCH and nearest is not None and nearest < self._anchor + NEARBY:
            is_longest = nearest in ends
            self._position, self._matched = nearest + 1, SURE_MATCH if is_longest else 1
        elif matched > self._matched:
            best = self._first_from_anchor(ends)
            self._position, self._matched = 1 + (ends.item(-1) if best is None else best), matched

    def _first_from_anchor(self, positions: NDArray[np.intp]) -> int | None:
        """Returns the first of the ascending positions that is in the rest of the text."""
        index = positions.searchsorted(self._anchor)
        is_found = index < len(positions) and positions[index] < self._output_start
        return int(positions[index]) if is_found else None
