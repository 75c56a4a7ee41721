"""The KV cache manager: gives sequences pages and state slots in all cache groups at once.

Layers whose caches have one kind and shape form a group, with its own pool, prefix cache and page
tables. Every allocation succeeds in all groups or in none, and a prefix hit ends at a token from
which all groups can resume. The scheduler therefore need not know how many groups there are.

To add a kind of cache, add its spec to `kernels/specs.py`, a manager here, and a sequence's need to
`Limits.pages_per_sequence`.
"""

from vlm_server.engine.full_attention import FullAttentionManager
from vlm_server.engine.page_pool import PagePool
from vlm_server.engine.recurrent_state import RecurrentStateManager
from vlm_server.engine.sequence import Sequence
from vlm_server.engine.sliding_window import SlidingWindowManager
from vlm_server.kernels.specs import SlidingWindowCache
from vlm_server.settings.limits import CacheGroup, Limits
from vlm_server.types.stats import PoolStats
from vlm_server.types.step import Chunk


class KVCacheManager:
    def __init__(self, limits: Limits) -> None:
        self._page_size, self._prefix_caching = limits.page_size, limits.prefix_caching
        self.groups = [_paged_manager(group, limits) for group in limits.paged_groups]
        self.states: RecurrentStateManager | None = None
        self._full = [each for each in self.groups if not isinstance(each, SlidingWindowManager)]
        # The groups in which a hit does not imply a hit on every shorter prefix.
        self._sparse: list[FullAttentionManager | RecurrentStateManager] = [
            each for each in self.groups if each not in self._full
        ]
        self.pools = [group.pool for group in self.groups]  # in the order of the cache groups
        if num_slots := limits.num_state_slots:
            slots = PagePool(num_slots, limits.initial_retention)
            self.states = RecurrentStateManager(slots, limits.page_size, limits.prefix_caching)
            self._sparse.append(self.states)
            self.pools.append(self.states.pool)

    def pool_stats(self) -> list[PoolStats]:
        return [pool.stats() for pool in self.pools]

    def admit(self, sequence: Sequence) -> bool:
        """Gives a sequence its pages and its state slot, reusing what the prefix cache has.

        Returns False, and allocates nothing, if too few are available.
        """
        if self.states and not self.states.pool.num_available():
            return False
        hit = self._longest_hit(sequence)
        if not self._skip_to(sequence, tuple([] for _ in self.groups), hit):
            return False
        if self.states:
            self.states.admit(sequence, hit)
        return True

    def adopt_new_hits(self, sequence: Sequence) -> None:
        """Skips any of a sequence's tokens that others have cached since its admission."""
        if (hit := self._longest_hit(sequence)) == sequence.num_computed_tokens // self._page_size:
            return
        if self._skip_to(sequence, sequence.page_tables, hit) and self.states:
            self.states.adopt(sequence, hit)

    def grow(self, sequence: Sequence, lookahead: int = 0) -> bool:
        """Allocates the pages for a sequence's next step, with `lookahead` more tokens.

        Returns False, and allocates nothing, if too few pages are available.
        """
        if sequence.length + lookahead <= sequence.num_allocated_tokens:
            return True
        lengths = self._table_lengths(sequence, sequence.num_computed_tokens, lookahead)
        for group, table, length in zip(self.groups, sequence.page_tables, lengths, strict=True):
            if length - len(table) > group.pool.num_available():
                return False
        self._allocate(sequence, lengths)
        return True

    def commit(self, sequence: Sequence, chunk: Chunk) -> None:
        """Caches what a chunk's accepted tokens have filled, and frees what they leave behind."""
        start = chunk.start // self._page_size
        if (end := sequence.num_computed_tokens // self._page_size) > start:
            for group, table in zip(self.groups, sequence.page_tables, strict=True):
                for index in range(start, end) if self._prefix_caching else ():
                    group.pool.cache(sequence.page_key(index), table[index])
                group.advance(sequence, table, start, end)
        if self.states:
            self.states.commit(sequence, chunk)

    def uncache(self, sequence: Sequence) -> None:
        """Removes the pages and snapshots of all a sequence's prefixes from the prefix cache."""
        for index in range(sequence.num_keyed_pages):
            for pool in self.pools:
                pool.uncache(sequence.page_key(index))

    def release(self, sequence: Sequence) -> None:
        """Takes all pages and slots from a sequence. To go on, it must be admitted again."""
        for group, table in zip(self.groups, sequence.page_tables, strict=True):
            group.release(table)
        if self.states:
            self.states.release(sequence)
        sequence.page_tables = ()
        sequence.num_allocated_tokens = sequence.num_computed_tokens = 0

    def _longest_hit(self, sequence: Sequence) -> int:
        """Returns the number of pages after which all groups let a sequence resume.

        The hit ends before the first token whose logits are needed, because that token must be
        computed. If full attention alone would give more, that place becomes a resume point.
        """
        start = end = sequence.num_computed_tokens // self._page_size
        if self._prefix_caching and sequence.uses_prefix_cache:
            end = sequence.logits_start // self._page_size
        for full in self._full:
            end = full.longest_hit(sequence, start, end)
        matched, is_agreed = end, False
        while not is_agreed:
            proposed = end
            for sparse in self._sparse:
                end = sparse.longest_hit(sequence, start, end)
            is_agreed = end == proposed
        # A gain of one page is not worth a snapshot: different questions often begin alike.
        if end + 1 < matched < (sequence.prompt_length - 1) // self._page_size:
            sequence.resume_points.branch = matched
        return end

    def _skip_to(self, sequence: Sequence, tables: tuple[list[int], ...], end: int) -> bool:
        """Moves a sequence on to a hit of `end` pages, and allocates the pages of its next step.

        Returns False, and changes nothing, if too few pages are available.
        """
        start = sequence.num_computed_tokens // self._page_size
        hits = [group.find_hits(sequence, start, end) for group in self.groups]
        lengths = self._table_lengths(sequence, end * self._page_size, 0)
        for group, table, pages, length in zip(self.groups, tables, hits, lengths, strict=True):
            needed, replaced = length - max(end, len(table)), len(table[start:end])
            if needed - replaced > group.pool.num_available(pages):
                return False
        sequence.page_tables = tables
        if end > start:
            for group, table, pages in zip(self.groups, tables, hits, strict=True):
                group.adopt(table, pages, end)
                group.advance(sequence, table, start, end)
            self._keep_query_windows(sequence)
            sequence.skip_cached_prefix(end * self._page_size)
        self._allocate(sequence, lengths)
        return True

    def _keep_query_windows(self, sequence: Sequence) -> None:
        """Marks the window before `ResumePoints.query` as used, since a longer hit skips it."""
        end = sequence.resume_points.query
        for group in self.groups if end else ():
            if group not in self._full and group.longest_hit(sequence, 0, end) == end:
                group.pool.touch(group.find_hits(sequence, 0, end))

    def _table_lengths(self, sequence: Sequence, num_computed: int, lookahead: int) -> list[int]:
        return [each.table_length(num_computed, sequence.length, lookahead) for each in self.groups]

    def _allocate(self, sequence: Sequence, lengths: list[int]) -> None:
        for group, table, length in zip(self.groups, sequence.page_tables, lengths, strict=True):
            group.grow(table, length)
        sequence.num_allocated_tokens = min(map(len, sequence.page_tables)) * self._page_size


def _paged_manager(group: CacheGroup, limits: Limits) -> FullAttentionManager:
    pool = PagePool(group.num_pages, limits.initial_retention)
    if isinstance(spec := group.spec, SlidingWindowCache):
        step_tokens = limits.max_num_batched_tokens
        return SlidingWindowManager(pool, limits.page_size, spec.window, step_tokens)
    return FullAttentionManager(pool, limits.page_size)
