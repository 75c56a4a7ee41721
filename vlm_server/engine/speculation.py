"""Speculative decoding: proposes draft tokens, so that one step can verify several tokens."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


class Proposer(Protocol):
    def propose(self, request_id: int, tokens: Tokens, max_drafts: int) -> Tokens:
        """Returns draft tokens to follow `tokens`. Wrong drafts cost time, but change no output."""


@dataclass(frozen=True)
class NgramProposer:
    """Prompt lookup: finds an earlier occurrence of the last n tokens, and proposes what followed.

    The longest n-gram wins, and then the latest occurrence.
    """

    min_length: int
    max_length: int

    def propose(self, request_id: int, tokens: Tokens, max_drafts: int) -> Tokens:
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        matched = 1 if len(ends) else 0
        while 0 < matched < self.max_length:
            longer = ends[ends >= matched]
            if not len(longer := longer[tokens[longer - matched] == tokens[-1 - matched]]):
                break
            ends, matched = longer, matched + 1
        if matched < self.min_length:
            return tokens[:0]
        # If fewer tokens followed than are wanted, the text is looping: np.resize repeats them.
        return np.resize(tokens[ends[-1] + 1 :][:max_drafts], max_drafts)
