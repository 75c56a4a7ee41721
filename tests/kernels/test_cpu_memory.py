"""Where the native back end puts what it allocates."""

from collections import Counter

from vlm_server.kernels.memory import HUGE_PAGE


def test_layers_caches_reach_fresh_huge_pages_at_different_tokens(backends):
    ops = backends[0]
    caches = [ops.new_kv_cache(400, 3, 16, 64, ops.dtype) for _ in range(30)]
    tenths = Counter(cache.data_ptr() % HUGE_PAGE * 10 // HUGE_PAGE for cache in caches)
    assert max(tenths.values()) <= 4
