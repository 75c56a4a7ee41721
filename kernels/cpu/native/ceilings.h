// Work that does nothing but read, or nothing but multiply, to find this machine's limits.
#pragma once

#include "across_pages.h"
#include "layout.h"
#include "workshop.h"

constexpr long CEILING_TASKS = 256;

// Several streams at once, as the matrix kernel reads. Gives the bytes that were read.
inline long read_through(Workshop& shop, const char* memory, long bytes) {
  constexpr long STREAMS = ALWAYS_ACROSS_PAGES ? 1 : 4, RUN = ALWAYS_ACROSS_PAGES ? 8 : 1;
  constexpr long RUN_BYTES = RUN * sizeof(Ints);
  long stream_bytes = bytes / CEILING_TASKS / STREAMS / RUN_BYTES * RUN_BYTES;
  shop.pool.run(CEILING_TASKS, [=](long task) {
    Ints seen = {};
    for (long at = 0; at < stream_bytes; at += RUN_BYTES)
      for (long stream = 0; stream < STREAMS; stream++)
        for (long i = 0; i < RUN; i++) {
          const char* run = memory + (stream * CEILING_TASKS + task) * stream_bytes + at;
          if constexpr (ALWAYS_ACROSS_PAGES) fetch_across_pages<8 * CACHE_LINE>(run, i);
          seen |= load<Ints>(run + i * sizeof(Ints));
        }
    [[maybe_unused]] volatile Ints kept = seen;
  });
  return CEILING_TASKS * STREAMS * stream_bytes;
}

// Independent sums that never leave the registers. Gives the operations that were done.
inline long multiply_in_registers(Workshop& shop, long rounds) {
#ifdef __AMX_BF16__
  shop.pool.run(CEILING_TASKS, [=](long) {
    for (long round = 0; round < rounds / 8; round++) {
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  });
  return CEILING_TASKS * (rounds / 8) * TILE_ROWS * PANEL * DEPTH * LANES * 2;
#else
  constexpr int SUMS = 12, TERMS = sizeof(float) / sizeof(Operand);
  shop.pool.run(CEILING_TASKS, [=](long) {
    volatile Floats unknown = splat(0.01f);
    Floats x = unknown, sums[SUMS];
    for (Floats& sum : sums) sum = unknown;
    for (long round = 0; round < rounds; round++)
#pragma GCC unroll 12
      for (Floats& sum : sums)
#ifdef __AVX512BF16__
        sum = _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x));
#else
        sum = fma(x, x, sum);
#endif
    for (Floats sum : sums) unknown = sum;
  });
  return CEILING_TASKS * rounds * SUMS * TERMS * LANES * 2;
#endif
}
