"""Who holds which KV page, and the prefix cache.

A page is in one of three states: held by running sequences, idle (held by none, but still findable
by its key), or free. Only full, computed pages have keys, so a shared page is never written.
"""

import math
from collections import Counter, OrderedDict

from vlm_server.engine.sequence import Sequence
from vlm_server.settings.limits import Limits
from vlm_server.types.step import PADDING_PAGE


class PagePool:
    def __init__(self, limits: Limits) -> None:
        self._page_size = limits.page_size
        self._caching = limits.prefix_caching
        self.holders: Counter[int] = Counter()
        self.idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        # A stack: memory that was touched is reused before any that was not.
        self.free = [page for page in reversed(range(limits.num_pages)) if page != PADDING_PAGE]
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    def admit(self, sequence: Sequence) -> bool:
        """Gives a sequence pages for all its tokens, cached ones where there are, or none."""
        hits = self._hits(sequence)
        spare = len(self.free) + len(self.idle) - sum(page in self.idle for page in hits)
        if math.ceil(sequence.length / self._page_size) - len(hits) > spare:
            return False
        self._take(sequence, hits)
        return self.grow(sequence)

    def catch_up(self, sequence: Sequence) -> None:
        """Swaps pages that a sequence has yet to fill for any that others have filled since."""
        self._take(sequence, self._hits(sequence))

    def _take(self, sequence: Sequence, hits: list[int]) -> None:
        if not hits:
            return
        for page in hits:
            self.idle.pop(page, None)
            self.holders[page] += 1
        first = sequence.num_computed_tokens // self._page_size
        self._let_go(sequence.pages[first : first + len(hits)])
        sequence.pages[first : first + len(hits)] = hits
        sequence.skip_cached_prefix((first + len(hits)) * self._page_size)

    def grow(self, sequence: Sequence, guesses: int = 0) -> bool:
        """Whether the sequence could be given a slot for each of its tokens."""
        while len(sequence.pages) * self._page_size < sequence.length + guesses:
            if self.free:
                page = self.free.pop()
            elif self.idle:
                page, _ = self.idle.popitem(last=False)
                del self._page_by_key[self._key_by_page.pop(page)]
            else:
                return False
            self.holders[page] = 1
            sequence.pages.append(page)
        return True

    def publish(self, sequence: Sequence, start: int) -> None:
        """Makes the pages that were filled since token `start` findable."""
        if not self._caching:
            return
        for index in range(
            start // self._page_size, sequence.num_computed_tokens // self._page_size
        ):
            key, page = sequence.page_key(index, self._page_size), sequence.pages[index]
            if self._page_by_key.setdefault(key, page) == page:
                self._key_by_page[page] = key

    def forget(self, sequence: Sequence) -> None:
        """Makes its pages unfindable."""
        for page in sequence.pages:
            if key := self._key_by_page.pop(page, None):
                del self._page_by_key[key]

    def release(self, sequence: Sequence) -> None:
        self._let_go(sequence.pages)
        sequence.pages, sequence.num_computed_tokens = [], 0

    def _hits(self, sequence: Sequence) -> list[int]:
        """Those that follow its computed pages. A token whose logits are needed is never a hit."""
        if not (self._caching and sequence.uses_prefix_cache):
            return []
        size, hits = self._page_size, []
        for index in range(sequence.num_computed_tokens // size, sequence.logits_start // size):
            page = self._page_by_key.get(sequence.page_key(index, size))
            if page is None:
                break
            hits.append(page)
        return hits

    def _let_go(self, pages: list[int]) -> None:
        # Last page first: a prefix is of use without its end, but not the other way round.
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if page in self._key_by_page:
                self.idle[page] = None
            else:
                self.free.append(page)
