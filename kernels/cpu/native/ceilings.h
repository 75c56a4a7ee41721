// Microbenchmarks of this machine's peak memory bandwidth and peak arithmetic rate, for `bench`.
#pragma once

#include "context.h"
#include "layout.h"
#include "prefetch.h"

constexpr long CEILING_TASKS = 256;

// Reads memory as four streams per task, or with ACROSS_PAGES as one stream that uses
// prefetch_across_pages. Returns the number of bytes read.
template <bool ACROSS_PAGES>
long read_streams(Context& ctx, const char* memory, long bytes) {
  constexpr long STREAMS = ACROSS_PAGES ? 1 : 4, RUN = ACROSS_PAGES ? 8 : 1;
  constexpr long RUN_BYTES = RUN * sizeof(Ints);
  long stream_bytes = bytes / CEILING_TASKS / STREAMS / RUN_BYTES * RUN_BYTES;
  ctx.pool.run(CEILING_TASKS, [=](long task) {
    Ints seen = {};
    for (long at = 0; at < stream_bytes; at += RUN_BYTES)
      for (long stream = 0; stream < STREAMS; stream++)
        for (long i = 0; i < RUN; i++) {
          const char* run = memory + (stream * CEILING_TASKS + task) * stream_bytes + at;
          if constexpr (ACROSS_PAGES) prefetch_across_pages<8 * CACHE_LINE>(run, i);
          seen |= load<Ints>(run + i * sizeof(Ints));
        }
    [[maybe_unused]] volatile Ints kept = seen;
  });
  return CEILING_TASKS * STREAMS * stream_bytes;
}

// Reads memory in the pattern that suits this processor. Returns the number of bytes read.
inline long read_memory(Context& ctx, const char* memory, long bytes) {
  if (PREFETCH_ACROSS_PAGES && !ctx.tuning.three_streams)
    return read_streams<true>(ctx, memory, bytes);
  return read_streams<false>(ctx, memory, bytes);
}

// Runs independent multiply-adds in registers. Returns the number of floating-point operations.
inline long multiply_in_registers(Context& ctx, long rounds) {
#if HAS_AMX
  ctx.pool.run(CEILING_TASKS, [=](long) {
    for (long round = 0; round < rounds / 8; round++) multiply_tile_registers();
  });
  return CEILING_TASKS * (rounds / 8) * TILE_ROWS * PANEL * DEPTH * LANES * 2;
#else
  // NEON has up to four vector units, and its matrix instruction does the work of two dot products.
  constexpr int SUMS = HAS_LANE_PRODUCTS ? 24 : 12;
  constexpr int TERMS = !HAS_BF16_DOT ? 1 : HAS_LANE_PRODUCTS ? 4 : 2;
  ctx.pool.run(CEILING_TASKS, [=](long) {
    volatile Floats unknown = splat(0.01f);
    Floats x = unknown, sums[SUMS];
    for (Floats& sum : sums) sum = unknown;
    for (long round = 0; round < rounds; round++)
#pragma GCC unroll 24
      for (Floats& sum : sums)
#if HAS_BF16_DOT && HAS_LANE_PRODUCTS
        add_matrix_products(sum, Ints(x), Ints(x));
#elif HAS_BF16_DOT
        add_bf16_products(sum, Ints(x), Ints(x));
#else
        sum = fma(x, x, sum);
#endif
    for (Floats sum : sums) unknown = sum;
  });
  return CEILING_TASKS * rounds * SUMS * TERMS * LANES * 2;
#endif
}
