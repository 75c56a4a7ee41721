// Fetching from several 4 KiB pages at once. Intel's prefetcher follows each page on its own, so
// eight of them come a quarter faster than one.
#pragma once

#include "heads.h"

// With AMX, the weights' layout has the same effect.
constexpr bool FETCHES_ACROSS_PAGES = LANES == 16 && !HAS_AMX;

// Even where registers allow three streams or more, which AMD reads faster in order. Only Intel has
// AVX-512 without BF16.
#if defined(__AVX512F__) && !defined(__AVX512BF16__)
constexpr bool ALWAYS_ACROSS_PAGES = true;
#else
constexpr bool ALWAYS_ACROSS_PAGES = false;
#endif

// Zen 5, the first of AMD's with this instruction, reads fastest from one stream in order.
inline bool prefers_one_stream() {
  return LANES == 16 && !ALWAYS_ACROSS_PAGES && __builtin_cpu_is("amd") &&
         __builtin_cpu_supports("avx512vp2intersect");
}

// For a reader that goes through memory in runs, and calls this for each line of a run. Line i
// fetches from i pages ahead, in such a way that every line of memory is fetched once.
template <size_t RUN_BYTES>
void fetch_across_pages(const void* run, size_t line) {
  constexpr size_t PAGE = 4096, PAGES = RUN_BYTES / CACHE_LINE, SLICE = PAGE / PAGES;
  size_t within = size_t(run) % PAGE;
  prefetch((const char*)run - within + (line + 1) * (PAGE - SLICE) + within / PAGES, 1);
}

// The groups of keys and values that a thread will read next. They take turns to be fetched.
struct NextGroups {
  static constexpr long PIECE = 2 * PANEL;  // as much as a tile reads for two terms
  const Bf16* keys[STRETCH / LANES] = {};
  long count = 0, turn = 0, done = 0, turn_length = 0, turn_end = 0, size = 0;

  void begin(long head_dim) {
    count = std::find(keys, std::end(keys), nullptr) - keys;
    turn = done = 0;
    size = 2 * LANES * head_dim;
    turn_end = turn_length = prefers_one_stream() ? size : PIECE;
  }

  void fetch_some() {
    if (done >= size) return;
    prefetch(keys[turn] + done, PIECE * sizeof(Bf16));
    if ((done += PIECE) < turn_end) return;
    if (++turn == count) turn = 0, turn_end += turn_length;
    done = turn_end - turn_length;
  }
};

// A tile's blocks, during whose terms the next groups are fetched.
template <class Source>
struct WithNextGroups : Source {
  NextGroups* next;

  void fetch(long, long, int) const { next->fetch_some(); }
};
