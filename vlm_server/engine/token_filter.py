"""Applies a request's allowed tokens and bad words at each position of its output."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from vlm_server.types.request import TokenLimits
from vlm_server.types.step import SamplingRow


class TokenFilter:
    def __init__(self, limits: TokenLimits) -> None:
        self._allowed = limits.allowed_bitmask
        self._single_tokens = tuple(word[0] for word in limits.bad_words if len(word) == 1)
        self._longer_words = defaultdict[int, list[list[int]]](list)  # by their last token but one
        for word in limits.bad_words:
            if len(word) > 1:
                self._longer_words[word[-2]].append(list(word))

    @property
    def reads_output(self) -> bool:
        """Whether the banned tokens depend on the tokens that came before."""
        return bool(self._longer_words)

    def apply(self, row: SamplingRow, output: NDArray[np.int32]) -> SamplingRow:
        """Narrows the choice of the token that follows `output`."""
        words = self._longer_words.get(int(output[-1]), ()) if len(output) else ()
        endings = (word[-1] for word in words if output[1 - len(word) :].tolist() == word[:-1])
        bitmask = self._allowed or row.token_bitmask
        if self._allowed and row.token_bitmask:
            both = _bits(self._allowed) & _bits(row.token_bitmask)
            bitmask = both.to_bytes(len(self._allowed), "little")
        banned = *row.banned_token_ids, *self._single_tokens, *endings
        return row._replace(banned_token_ids=banned, token_bitmask=bitmask)


def bans_every_token(row: SamplingRow) -> bool:
    """Says whether a row's mask allows no token that is not banned."""
    if row.token_bitmask is None:
        return False
    allowed = _bits(row.token_bitmask)
    banned = sum(allowed >> n & 1 for n in set(row.banned_token_ids) if n >= 0)
    return allowed.bit_count() == banned


def _bits(bitmask: bytes) -> int:
    return int.from_bytes(bitmask, "little")
