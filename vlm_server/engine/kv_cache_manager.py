"""The KV cache manager: gives sequences pages in all cache groups at once.

Layers whose caches have one kind and shape form a group, with its own pool, prefix cache and page
tables. Every allocation succeeds in all groups or in none, and a prefix hit ends at a token from
which all groups can resume. The scheduler therefore need not know how many groups there are.
"""

import math
from functools import partial

from vlm_server.engine.cache_kinds import MANAGER_BY_KIND, PageKey
from vlm_server.engine.sequence import Sequence
from vlm_server.settings.limits import Limits

PagesByGroup = list[list[int]]


class KVCacheManager:
    def __init__(self, limits: Limits) -> None:
        self.groups = [MANAGER_BY_KIND[type(group.spec)](group) for group in limits.cache_groups]
        self._page_size, self._prefix_caching = limits.page_size, limits.prefix_caching

    def page_counts(self) -> tuple[int, int, int]:
        """Returns the numbers of held, free and evictable pages, summed over the groups."""
        held = free = evictable = 0
        for group in self.groups:
            held += len(group.pool.ref_counts)
            free += len(group.pool.free)
            evictable += len(group.pool.prefix_cache.evictable)
        return held, free, evictable

    def admit(self, sequence: Sequence) -> bool:
        """Gives a sequence pages for all its tokens, reusing those in the prefix cache.

        Returns False, and allocates nothing, if too few pages are available.
        """
        hits, length = self._find_hits(sequence), math.ceil(sequence.length / self._page_size)
        for group, pages in zip(self.groups, hits, strict=True):
            if group.num_pages_needed(pages, length) > group.pool.num_available(pages):
                return False
        sequence.page_tables = tuple([] for _ in self.groups)
        self._adopt(sequence, hits)
        self._allocate(sequence, length)
        return True

    def grow(self, sequence: Sequence, lookahead: int = 0) -> bool:
        """Allocates pages until a sequence has space for its tokens and `lookahead` more.

        Returns False, and allocates nothing, if too few pages are available.
        """
        if (num_tokens := sequence.length + lookahead) <= sequence.num_slots:
            return True
        length = math.ceil(num_tokens / self._page_size)
        for group, table in zip(self.groups, sequence.page_tables, strict=True):
            if group.num_pages_needed(table, length) > group.pool.num_available():
                return False
        self._allocate(sequence, length)
        return True

    def adopt_new_hits(self, sequence: Sequence) -> None:
        """Replaces a sequence's unfilled pages by any that others have cached since admission."""
        self._adopt(sequence, self._find_hits(sequence))

    def commit(self, sequence: Sequence, first_token: int) -> None:
        """Records the pages that the tokens from `first_token` on have filled, and caches them."""
        start = first_token // self._page_size
        if (end := sequence.num_computed_tokens // self._page_size) > start:
            page_key = self._page_key(sequence) if self._prefix_caching else None
            for group, table in zip(self.groups, sequence.page_tables, strict=True):
                group.commit(table, page_key, start, end)

    def uncache(self, sequence: Sequence) -> None:
        """Removes all of a sequence's pages from the prefix cache."""
        for group, table in zip(self.groups, sequence.page_tables, strict=True):
            for page in table:
                group.pool.prefix_cache.discard(page)

    def release(self, sequence: Sequence) -> None:
        """Takes all pages from a sequence. To go on, it must be admitted and computed again."""
        for group, table in zip(self.groups, sequence.page_tables, strict=True):
            group.pool.release(table)
        sequence.page_tables, sequence.num_slots, sequence.num_computed_tokens = (), 0, 0

    def _allocate(self, sequence: Sequence, length: int) -> None:
        for group, table in zip(self.groups, sequence.page_tables, strict=True):
            group.grow(table, length)
        sequence.num_slots = length * self._page_size

    def _find_hits(self, sequence: Sequence) -> PagesByGroup:
        """Returns each group's prefix-cache hits for the pages that a sequence has yet to compute.

        All groups get the same number of hits. The hits end before the first token whose logits
        are needed, because that token must be computed.
        """
        start = end = sequence.num_computed_tokens // self._page_size
        if self._prefix_caching and sequence.uses_prefix_cache:
            end = sequence.logits_start // self._page_size
        while True:
            hits = [group.find_hits(self._page_key(sequence), start, end) for group in self.groups]
            if (shortest := min(map(len, hits))) == max(map(len, hits)):
                return hits
            # The groups are asked again, because not every kind can resume from a shorter prefix.
            end = start + shortest

    def _adopt(self, sequence: Sequence, hits: PagesByGroup) -> None:
        """Puts cached pages in a sequence's page tables, and skips their tokens."""
        if not hits[0]:
            return
        start = sequence.num_computed_tokens // self._page_size
        end = start + len(hits[0])
        for group, table, pages in zip(self.groups, sequence.page_tables, hits, strict=True):
            group.pool.acquire(pages)
            group.pool.release(table[start:end])
            table[start:end] = pages
        sequence.skip_cached_prefix(end * self._page_size)

    def _page_key(self, sequence: Sequence) -> PageKey:
        return partial(sequence.page_key, page_size=self._page_size)
