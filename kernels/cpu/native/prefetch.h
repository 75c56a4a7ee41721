// Software prefetching from several 4 KiB pages at once. Intel's hardware prefetcher follows each
// page separately, so reading eight pages at once is about 25% faster than reading one.
#pragma once

#include "kv_layout.h"

// Prefetches one cache line for code that reads memory sequentially, in runs of RUN_BYTES. The
// reader calls it once for each `line` of each `run`. Line i prefetches from the page i + 1 pages
// ahead, at an offset chosen so that every line of memory is prefetched once.
template <size_t RUN_BYTES>
void prefetch_across_pages(const void* run, size_t line) {
  constexpr size_t PAGE = 4096, PAGES = RUN_BYTES / CACHE_LINE, SLICE = PAGE / PAGES;
  size_t within = size_t(run) % PAGE;
  prefetch((const char*)run - within + (line + 1) * (PAGE - SLICE) + within / PAGES, 1);
}

// Prefetches the token groups that a thread will read next. It cycles through the groups, and
// prefetches a piece of one before it moves to the next.
struct KvPrefetcher {
  static constexpr long PIECE = 2 * PANEL;  // the values that a tile reads for one pair of terms
  const Bf16* keys[KV_TILE / LANES] = {};
  long count = 0, group = 0, done = 0, size = 0;

  void begin(long head_dim) {
    count = std::find(keys, std::end(keys), nullptr) - keys;
    group = done = 0;
    size = 2 * LANES * head_dim;
  }

  void prefetch_piece() {
    if (done >= size) return;
    prefetch(keys[group] + done, PIECE * sizeof(Bf16));
    if (++group == count) group = 0, done += PIECE;
  }
};

// Wraps a tile's block source, so that the tile prefetches a piece after each pair of terms.
template <class Source>
struct WithKvPrefetch : Source {
  KvPrefetcher* next;

  void fetch(long, long, int) const { next->prefetch_piece(); }
};
