"""The page policy of each kind of KV cache. `kv_cache_manager.py` combines the groups.

To add a kind, such as a sliding window, add its spec to `kernels/specs.py`, a `GroupManager` here,
and its size to `planning/`. All lengths in this file count pages, not tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from vlm_server.engine.page_pool import PagePool
from vlm_server.kernels.specs import FullAttentionCache
from vlm_server.settings.limits import CacheGroup

PageKey = Callable[[int], bytes]  # returns the prefix-cache key of a sequence's nth page


class GroupManager(ABC):
    """Manages the pool of one cache group, and each sequence's page table in that group."""

    def __init__(self, group: CacheGroup) -> None:
        self.pool = PagePool(group.num_pages)

    @abstractmethod
    def find_hits(self, page_key: PageKey, start: int, end: int) -> list[int]:
        """Looks up a sequence's pages from index `start` up to `end` in the prefix cache.

        Returns the longest run of consecutive pages after which the sequence can resume computing.
        """

    @abstractmethod
    def num_pages_needed(self, table: list[int], length: int) -> int:
        """Counts the pages that `grow` would allocate."""

    @abstractmethod
    def grow(self, table: list[int], length: int) -> None:
        """Extends a page table so that the sequence can be computed up to `length` pages."""

    @abstractmethod
    def commit(self, table: list[int], page_key: PageKey | None, start: int, end: int) -> None:
        """Records that accepted tokens have filled the entries from `start` to `end`.

        `page_key` is None if prefix caching is off.
        """


class FullAttentionManager(GroupManager):
    """Keeps a page for every token. A prefix hit needs all pages from the first one on."""

    def find_hits(self, page_key: PageKey, start: int, end: int) -> list[int]:
        hits = []
        for index in range(start, end):
            if (page := self.pool.prefix_cache.get(page_key(index))) is None:
                break
            hits.append(page)
        return hits

    def num_pages_needed(self, table: list[int], length: int) -> int:
        return length - len(table)

    def grow(self, table: list[int], length: int) -> None:
        table += [self.pool.allocate() for _ in range(length - len(table))]

    def commit(self, table: list[int], page_key: PageKey | None, start: int, end: int) -> None:
        if page_key:
            for index in range(start, end):
                self.pool.prefix_cache.add(page_key(index), table[index])


MANAGER_BY_KIND: dict[type, Callable[[CacheGroup], GroupManager]] = {
    FullAttentionCache: FullAttentionManager
}
