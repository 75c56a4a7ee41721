"""The capacities and cost estimates that the scheduler works with."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vlm_server.kernels.specs import FullAttentionCache


class WindowCost(NamedTuple):
    """The attention cost of the layers whose queries see at most `window` keys."""

    window: int
    pair: int  # multiply-adds for one query and one key


class ComputeCosts(NamedTuple):
    """Multiply-adds, summed over all layers, for one token or patch and for one query-key pair."""

    token: int = 1
    token_pair: int = 0  # in the layers with full attention
    patch: int = 1
    patch_pair: int = 0  # in the layers with full attention
    token_windows: tuple[WindowCost, ...] = ()
    patch_windows: tuple[WindowCost, ...] = ()

    def of_tokens(self, start: int, end: int) -> float:
        """Returns the decoder's multiply-adds for a sequence's tokens from `start` to `end`."""
        work = (end - start) * (self.token + self.token_pair * (start + end + 1) / 2)
        for window, pair in self.token_windows:
            work += pair * (_causal_pairs(end, window) - _causal_pairs(start, window))
        return work

    def of_view(self, patches: int) -> float:
        """Returns the vision encoder's multiply-adds for one view of that many patches."""
        windowed = sum(pair * min(patches, window) for window, pair in self.patch_windows)
        return patches * (self.patch + self.patch_pair * patches + windowed)


def _causal_pairs(num_tokens: int, window: int) -> int:
    """Counts the query-key pairs of a sequence's first tokens under a sliding window."""
    ramp = min(num_tokens, window)
    return ramp * (ramp + 1) // 2 + (num_tokens - ramp) * window


class CacheGroup(NamedTuple):
    """The layers whose KV caches have one kind and shape. They share a page table and a pool."""

    spec: FullAttentionCache
    num_pages: int  # including the padding page


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int  # tokens in a KV page, in every cache group
    cache_groups: tuple[CacheGroup, ...]  # in the order of `ModelSpec.cache_groups`
    prefix_caching: bool = True
    chunked_prefill: bool = True
    min_chunk_tokens: int = 1  # the prefill budget never cuts a prompt into smaller chunks
    num_encoders: int = 1  # copies of the vision encoder, which run in parallel
    encoder_batch_patches: int = 2048  # for each encoder; a single view may be larger
    encoder_cache_tokens: int = 8192
    num_speculative_tokens: int = 0  # the most draft tokens for one sequence in one step
    ngram_range: tuple[int, int] = (1, 1)  # the shortest and longest n-gram that is looked up
    async_scheduling: bool = False  # launch a step before the previous step's tokens are read
    costs: ComputeCosts = ComputeCosts()  # noqa: RUF009

    @property
    def pages_per_context(self) -> int:
        """The number of pages that `max_model_len` tokens fill."""
        return math.ceil(self.max_model_len / self.page_size)

    @property
    def usable_pages(self) -> int:
        """The number of KV pages that requests can hold, summed over the cache groups."""
        return sum(group.num_pages - 1 for group in self.cache_groups)

    @property
    def kv_cache_tokens(self) -> int:
        """The number of tokens that the KV cache can hold."""
        return (min(group.num_pages for group in self.cache_groups) - 1) * self.page_size

    @property
    def max_decode_rows(self) -> int:
        """The rows of the largest decode graph.

        Draft tokens only use rows that sequences leave free. A full batch gets no extra rows for
        them, because speculation saves no time there.
        """
        return max(self.max_num_seqs, 1 + self.num_speculative_tokens)
