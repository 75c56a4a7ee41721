"""The pool of one cache group's KV pages (vLLM's blocks) or state slots, with reference counts."""

from collections import Counter, OrderedDict

from vlm_server.engine.prefix_cache import PrefixCache
from vlm_server.types.stats import PoolStats
from vlm_server.types.step import PADDING_PAGE

MISSED_FRACTION = 1 / 32  # of a pool's pages; after that many misses, `retention` is all of it


class PagePool:
    """A page is held by sequences, or evictable (unheld, but in the prefix cache), or free.

    On a CPU, a page takes memory only once it is written. So when `retention` pages are evictable,
    one of them is reused before an unwritten one. `retention` starts as a fraction of the pool, and
    becomes all of it once enough pages that were reused in that way have been missed. Growing by
    only the missed pages would never catch up with chats, which are longer at each turn.
    """

    def __init__(self, num_pages: int, initial_retention: float) -> None:
        self.ref_counts: Counter[int] = Counter()  # how many sequences hold each held page
        self.prefix_cache = PrefixCache()
        # The free list is a stack, so pages that the OS has already backed with memory are reused
        # before pages that were never written.
        self.free = [page for page in reversed(range(num_pages)) if page != PADDING_PAGE]
        self.retention = int(num_pages * initial_retention)
        self._num_pages, self._num_unwritten = num_pages, len(self.free)
        self._num_misses = 0
        self._evicted_early: OrderedDict[bytes, None] = OrderedDict()  # keys, the oldest first

    def stats(self) -> PoolStats:
        return PoolStats(len(self.ref_counts), len(self.free), len(self.prefix_cache.evictable))

    def num_available(self, hits: list[int] | None = None) -> int:
        """Counts the pages that can be allocated, after the cached pages `hits` are acquired."""
        evictable = self.prefix_cache.evictable
        return len(self.free) + len(evictable) - sum(page in evictable for page in hits or ())

    def allocate(self) -> int:
        """Returns a page for one sequence to write."""
        if not self.free:
            _, page = self.prefix_cache.evict()
        elif len(self.free) > self._num_unwritten:
            page = self.free.pop()
        elif len(self.prefix_cache.evictable) > self.retention:
            page = self._evict_early()
        else:
            page, self._num_unwritten = self.free.pop(), self._num_unwritten - 1
        self.ref_counts[page] = 1
        return page

    def _evict_early(self) -> int:
        key, page = self.prefix_cache.evict()
        self._evicted_early[key] = None
        if len(self._evicted_early) > self._num_pages:  # too old to fit even a full pool
            self._evicted_early.popitem(last=False)
        return page

    def acquire(self, pages: list[int]) -> None:
        """Adds a reference to each of these cached pages."""
        for page in pages:
            self.prefix_cache.evictable.pop(page, None)
            self.ref_counts[page] += 1

    def touch(self, pages: list[int]) -> None:
        """Marks these cached pages as just used, so that they are evicted last."""
        self.acquire(pages)
        self.release(pages)

    def cache(self, key: bytes, page: int) -> None:
        """Caches a held page. It replaces an evictable one with that key, which would go sooner."""
        if self.prefix_cache.get(key) in self.prefix_cache.evictable:
            self.uncache(key)
        self.count_miss(key)
        self.prefix_cache.add(key, page)

    def count_miss(self, key: bytes) -> None:
        """Notes that a key is needed and not cached, which counts if it was evicted early."""
        if key in self._evicted_early:
            del self._evicted_early[key]
            self._num_misses += 1
            if self._num_misses >= MISSED_FRACTION * self._num_pages:
                self.retention = self._num_pages

    def uncache(self, key: bytes) -> None:
        """Removes a key from the prefix cache, and frees its page unless a sequence holds it."""
        if (page := self.prefix_cache.get(key)) is None:
            return
        if page in self.prefix_cache.evictable:
            del self.prefix_cache.evictable[page]
            self.free.append(page)
        self.prefix_cache.discard(page)

    def release(self, pages: list[int]) -> None:
        """Drops a reference to each page.

        A sequence's last pages are queued for eviction first, because a prefix hit cannot use a
        page without all the pages before it.
        """
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            del self.ref_counts[page]
            if page in self.prefix_cache:
                self.prefix_cache.evictable[page] = None
            else:
                self.free.append(page)
