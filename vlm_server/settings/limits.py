"""The capacities that the scheduler keeps to."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Costs(NamedTuple):
    """Multiply-adds, over all layers."""

    token: int = 1
    token_pair: int = 0  # in attention
    patch: int = 1
    patch_pair: int = 0

    def of_tokens(self, start: int, end: int) -> float:
        return (end - start) * (self.token + self.token_pair * (start + end + 1) / 2)

    def of_view(self, patches: int) -> float:
        return patches * (self.patch + self.patch_pair * patches)


@dataclass(frozen=True)
class Limits:
    context: int
    sequences: int
    step_tokens: int
    page_size: int
    pages: int  # with the padding page
    prefix_caching: bool = True
    chunked_prefill: bool = True
    least_step_tokens: int = 1  # a prompt is not cut finer than this to save time
    encoders: int = 1  # copies of the vision tower, which work side by side
    step_patches: int = 2048  # in a round, for each encoder; a view alone may be larger
    encoder_cache_tokens: int = 8192
    guesses: int = 0  # speculative tokens for a sequence in a step
    lookup_lengths: tuple[int, int] = (1, 1)  # of the n-grams that guesses are found by
    runs_ahead: bool = False  # launches a step before the last one is read
    costs: Costs = Costs()  # noqa: RUF009

    @property
    def context_pages(self) -> int:
        return math.ceil(self.context / self.page_size)

    @property
    def decode_rows(self) -> int:
        """Guesses take the rows that sequences leave, since in a full batch they do not pay."""
        return max(self.sequences, 1 + self.guesses)
