"""Divides one memory budget between the pools of a model's cache groups."""

import bisect
import math
from collections import Counter

from vlm_server.kernels.specs import ModelSpec, PoolDemand
from vlm_server.planning.costs import BYTES_PER_VALUE
from vlm_server.settings.limits import CacheGroup, Limits
from vlm_server.types.errors import StartError

# The initial size of the KV cache, summed over all ranks. `memory_fit.py` then fits it to memory.
DEFAULT_KV_BYTES = 4 << 30
# Of a default-sized cache on a CPU, what finished requests may fill until more proves useful.
INITIAL_RETENTION_BYTES = 512 << 20
# The pools are balanced for conversations of this length. Shorter ones run out of recurrent states
# or of windows first, and longer ones out of full attention's pages.
CONVERSATION_TOKENS = 8192
UNLIMITED_PAGES = 1 << 50

Groups = tuple[CacheGroup, ...]


class Pools:
    """Sizes one rank's pools, so that all of them hold the same number of conversations.

    Each kind of cache says what a conversation takes of its pool. No pool is ever smaller than one
    sequence of `max_model_len` tokens needs, even if that exceeds the budget.
    """

    def __init__(self, spec: ModelSpec, limits: Limits, kv_dtype: str) -> None:
        self._limits, itemsize = limits, BYTES_PER_VALUE[kv_dtype]
        self.num_layers = Counter(layer.cache for layer in spec.layers if layer.cache)
        self.page_bytes = {  # of all the layers in each group
            cache: self.num_layers[cache] * cache.page_bytes(limits.page_size, itemsize)
            for cache in spec.cache_groups
        }
        self._padding_bytes = sum(self.page_bytes.values())

    def total_bytes(self, groups: Groups) -> int:
        return sum(num_pages * self.page_bytes[cache] for cache, num_pages in groups)

    def default(self, tp_size: int) -> Groups:
        """Returns the pools of the default size, or those for one full context if it is larger."""
        one_context = self.total_bytes(self._holding(self._limits.pages_per_context))
        return self.within(max(DEFAULT_KV_BYTES // tp_size + self._padding_bytes, one_context))

    def initial_retention(self, groups: Groups, tp_size: int) -> float:
        """Returns `Limits.initial_retention` for a default-sized cache on a CPU."""
        return min(1, INITIAL_RETENTION_BYTES / (tp_size * self.total_bytes(groups)))

    def explicit(self, num_bytes: int) -> Groups:
        """Returns the pools for `kv_cache_memory_bytes`, which leaves out their padding pages."""
        groups = self._largest(num_bytes + self._padding_bytes, UNLIMITED_PAGES)
        if (needed := self.total_bytes(groups) - self._padding_bytes) > num_bytes:
            raise StartError(
                f"kv_cache_memory_bytes is {num_bytes}, but a max_model_len of "
                f"{self._limits.max_model_len} needs {needed}"
            )
        return groups

    def within(self, num_bytes: int) -> Groups:
        """Returns the largest pools that fit, up to the tokens of `max_num_seqs` full contexts."""
        return self._largest(num_bytes, self._limits.max_num_seqs * self._limits.pages_per_context)

    def _largest(self, num_bytes: int, max_pages: int) -> Groups:
        def size(pages: int) -> int:
            return self.total_bytes(self._holding(pages))

        return self._holding(bisect.bisect_right(range(1, max_pages + 1), num_bytes, key=size))

    def _holding(self, pages: int) -> Groups:
        """Returns the pools for conversations whose tokens together fill that many pages."""
        limits = self._limits
        each = min(math.ceil(CONVERSATION_TOKENS / limits.page_size), limits.pages_per_context)
        demand, groups = PoolDemand(pages / each, each, limits.page_size), []
        for cache in self.page_bytes:
            least = limits.pages_per_sequence(cache)
            num_pages = cache.pool_pages(least, demand)
            if not limits.prefix_caching:  # then only running sequences and drafts hold pages
                num_pages = min(num_pages, limits.max_decode_rows * least)
            groups.append(CacheGroup(cache, 1 + num_pages))
        return tuple(groups)
