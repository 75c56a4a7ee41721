"""The capacities that the scheduler keeps to."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class ComputeCosts(NamedTuple):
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
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    num_pages: int  # with the padding page
    prefix_caching: bool = True
    chunked_prefill: bool = True
    min_chunk_tokens: int = 1  # a prompt is not cut finer than this to save time
    num_encoders: int = 1  # copies of the vision tower, which work side by side
    encoder_batch_patches: int = 2048  # in a round, for each encoder; a view alone may be larger
    encoder_cache_tokens: int = 8192
    num_speculative_tokens: int = 0  # speculative tokens for a sequence in a step
    ngram_range: tuple[int, int] = (1, 1)  # of the n-grams that guesses are found by
    async_scheduling: bool = False  # launches a step before the last one is read
    costs: ComputeCosts = ComputeCosts()  # noqa: RUF009

    @property
    def pages_per_context(self) -> int:
        return math.ceil(self.max_model_len / self.page_size)

    @property
    def max_decode_rows(self) -> int:
        """Guesses take the rows that sequences leave, since in a full batch they do not pay."""
        return max(self.max_num_seqs, 1 + self.num_speculative_tokens)
