"""The capacities and cost estimates that the scheduler works with."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vlm_server.kernels.specs import (
    CacheSpec,
    FullAttentionCache,
    RecurrentStateCache,
    SlidingWindowCache,
)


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
    """The layers whose caches have one kind and shape. They share a page table and a pool."""

    spec: CacheSpec
    num_pages: int  # including the padding page; a recurrent group's pages are its state slots


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int  # tokens in a KV page, in every cache group
    cache_groups: tuple[CacheGroup, ...]  # in the order of `ModelSpec.cache_groups`
    prefix_caching: bool = True
    initial_retention: float = 1.0  # the fraction of each pool that cached pages fill at first
    chunked_prefill: bool = True
    min_chunk_tokens: int = 1  # the prefill budget never cuts a prompt into smaller chunks
    num_encoders: int = 1  # copies of the vision encoder, which run in parallel
    encoder_batch_patches: int = 2048  # for each encoder; a single view may be larger
    encoder_cache_tokens: int = 8192
    num_speculative_tokens: int = 0  # the most draft tokens for one sequence in one step
    num_lookup_tokens: int = 0  # the most from a `DraftText`, without `speculative_config`
    has_draft_head: bool = False  # a learned head drafts, in place of the n-gram lookup
    min_decode_rows: int = 0  # raises `max_decode_rows`, so that a full batch has rows for drafts
    ngram_range: tuple[int, int] = (1, 1)  # the shortest and longest n-gram that is looked up
    async_scheduling: bool = False  # launch a step before the previous step's tokens are read
    costs: ComputeCosts = ComputeCosts()  # noqa: RUF009

    @property
    def pages_per_context(self) -> int:
        """The number of pages that `max_model_len` tokens fill."""
        return math.ceil(self.max_model_len / self.page_size)

    @property
    def paged_groups(self) -> tuple[CacheGroup, ...]:
        """The cache groups that hold KV pages: all but the recurrent one."""
        return tuple(g for g in self.cache_groups if not isinstance(g.spec, RecurrentStateCache))

    @property
    def num_state_slots(self) -> int:
        """The slots of recurrent states, including the empty one; 0 without recurrent layers."""
        groups = self.cache_groups
        return sum(g.num_pages for g in groups if isinstance(g.spec, RecurrentStateCache))

    @property
    def bidirectional_spans(self) -> bool:
        """Whether an image's tokens attend to one another, so that no chunk may end among them."""
        specs = (group.spec for group in self.cache_groups)
        return any(isinstance(s, SlidingWindowCache) and s.bidirectional_spans for s in specs)

    def pages_per_sequence(self, spec: CacheSpec, step_tokens: int | None = None) -> int:
        """Returns the most pages that a sequence must hold in a group, to compute `step_tokens`.

        The default is a whole step's tokens. A pool needs that many and the padding page, so that
        the oldest sequence can always finish.
        """
        if isinstance(spec, RecurrentStateCache):
            return 1
        if isinstance(spec, FullAttentionCache):
            return self.pages_per_context
        behind = math.ceil((spec.window - 1) / self.page_size)
        ahead = 1 + math.ceil(((step_tokens or self.max_num_batched_tokens) - 1) / self.page_size)
        return min(behind + ahead, self.pages_per_context)

    @property
    def usable_pages(self) -> int:
        """The number of KV pages that requests can hold, summed over the cache groups."""
        return sum(group.num_pages - 1 for group in self.paged_groups)

    @property
    def kv_cache_tokens(self) -> int:
        """The number of tokens that the KV cache can hold for the layers with full attention."""
        full = [group for group in self.cache_groups if isinstance(group.spec, FullAttentionCache)]
        return (min(group.num_pages for group in full or self.paged_groups) - 1) * self.page_size

    @property
    def max_draft_tokens(self) -> int:
        return self.num_speculative_tokens or min(self.num_lookup_tokens, self.max_num_seqs - 1)

    @property
    def max_decode_rows(self) -> int:
        """The rows of the largest decode graph.

        Draft tokens only use rows that sequences leave free. A full batch gets no extra rows for
        them, because speculation saves no time there, except with `min_decode_rows`.
        """
        return max(self.max_num_seqs, 1 + self.num_speculative_tokens, self.min_decode_rows)
