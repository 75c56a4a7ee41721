"""Guesses an answer's next tokens, so that one step can confirm several."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Proposer(Protocol):
    def guess(self, request_id: int, tokens: NDArray[np.int32], most: int) -> NDArray[np.int32]:
        """What may follow `tokens`. A wrong guess costs time, and changes no answer."""


@dataclass(frozen=True)
class NgramProposer:
    """What followed the last time that the text ended as it does now."""

    shortest: int
    longest: int

    def guess(self, request_id: int, tokens: NDArray[np.int32], most: int) -> NDArray[np.int32]:
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        matched = 1 if len(ends) else 0
        while 0 < matched < self.longest:
            longer = ends[ends >= matched]
            if not len(longer := longer[tokens[longer - matched] == tokens[-1 - matched]]):
                break
            ends, matched = longer, matched + 1
        if matched < self.shortest:
            return tokens[:0]
        return np.resize(tokens[ends[-1] + 1 :][:most], most)  # a short loop is taken to go on
