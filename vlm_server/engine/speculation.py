"""Speculative decoding: proposes draft tokens, so that one step can verify several tokens."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


class Draft(NamedTuple):
    tokens: list[int]
    # For each token, the probability that it is accepted, which never rises along the draft.
    # Without them, the draft is verified whenever rows are free.
    accept_probs: list[float] | None = None
    is_prediction: bool = False  # it comes from the request's `prediction`

    def first(self, count: int) -> "Draft":
        return Draft(
            self.tokens[:count], self.accept_probs and self.accept_probs[:count], self.is_prediction
        )


class Proposer(Protocol):
    """A source of one sequence's drafts."""

    def propose(self, tokens: Tokens, max_drafts: int) -> Draft:
        """Returns draft tokens to follow `tokens`. Wrong drafts cost time, but change no output."""


class HeadProposer:
    """Holds what a learned head has drafted in the runner, until the sequence's next step."""

    def __init__(self) -> None:
        self._tokens, self._length = list[int](), 0

    def record(self, tokens: list[int], length: int) -> None:
        """Takes the draft that follows a sequence's first `length` tokens."""
        self._tokens, self._length = tokens, length

    def propose(self, tokens: Tokens, max_drafts: int) -> Draft:
        return Draft(self._tokens[:max_drafts] if len(tokens) == self._length else [])


@dataclass(frozen=True)
class NgramProposer:
    """Prompt lookup: finds an earlier occurrence of the last n tokens, and proposes what followed.

    The longest n-gram wins, and then the latest occurrence.
    """

    min_length: int
    max_length: int

    def propose(self, tokens: Tokens, max_drafts: int) -> Draft:
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        matched = 1 if len(ends) else 0
        while 0 < matched < self.max_length:
            longer = ends[ends >= matched]
            if not len(longer := longer[tokens[longer - matched] == tokens[-1 - matched]]):
                break
            ends, matched = longer, matched + 1
        if matched < self.min_length:
            return Draft([])
        # If fewer tokens followed than are wanted, the text is looping: np.resize repeats them.
        return Draft(np.resize(tokens[ends[-1] + 1 :][:max_drafts], max_drafts).tolist())
