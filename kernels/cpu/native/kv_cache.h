// Where the KV cache keeps each page's keys and values.
#pragma once

#include "kv_layout.h"

// The number of KV pages in a page group, within which each head's keys and values are contiguous.
// If the cache were ordered by page and then by head, one head's data would map to only a few sets
// of the CPU's caches.
constexpr long PAGE_GROUP = 16;

struct KvCache {
  void* values;  // [page group][head][page][token group][keys, values][LANES * head_dim]
  long pages, heads, page_size, head_dim, is_fp8;

  template <class Stored>
  TokenGroup<Stored> group(size_t page, size_t token, long head) const {
    long position = (page / PAGE_GROUP * heads + head) * PAGE_GROUP + page % PAGE_GROUP;
    Stored* keys = (Stored*)values + 2 * (position * page_size + token / LANES * LANES) * head_dim;
    return {keys, keys + LANES * head_dim};
  }

  template <class Stored>
  TokenGroup<Stored> group(long slot, long head) const {
    return group<Stored>(slot / page_size, slot % page_size, head);
  }
};
