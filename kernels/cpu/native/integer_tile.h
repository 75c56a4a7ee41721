// The matmul micro-kernel for int16 activations. Each group of 64 terms is summed exactly in int32,
// and then scaled and accumulated in float32.
#pragma once

#include "layout.h"

// Multiplies one quantization group of each row of `a` by the weight blocks `b`, and adds the
// scaled sums to out[ROWS][STRIDE]. `begin` and `end` may select some of the group's terms.
template <int ROWS, size_t STRIDE, class Value, class Block, size_t N>
[[gnu::always_inline]] inline void add_group(const Value* a, const std::array<Block, N>& b,
                                             auto fetch, float* out, size_t begin = 0,
                                             size_t end = Block::TERMS) {
  constexpr int UNROLLED = 8;  // unrolling more terms is slower
  constexpr long TILE_BYTES_PER_TERM = ceil_div(TILE_ROWS * sizeof(Value), Block::TERMS);
  Ints group_sums[ROWS][N] = {};
#pragma GCC unroll 1
  for (size_t first = begin; first < end; first += UNROLLED)
#pragma GCC unroll 8
    for (int term = 0; term < UNROLLED; term += 2) {
      fetch(first, term);
      if (ROWS > 8)
        prefetch((const char*)(a + TILE_ROWS) + (first + term) * TILE_BYTES_PER_TERM, 1);
      Int16s pairs[N];
#pragma GCC unroll 8
      for (size_t i = 0; i < N; i++) pairs[i] = b[i].load_pair(first + term);
#pragma GCC unroll 12
      for (int row = 0; row < ROWS; row++) {
        Ints terms = Ints{} + load<int32_t>(a[row].terms + first + term);
#pragma GCC unroll 8
        for (size_t i = 0; i < N; i++) add_pair_products(group_sums[row][i], pairs[i], terms);
      }
    }
  end_integer_group();
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 8
    for (size_t i = 0; i < N; i++) {
      float* sums = out + row * STRIDE + i * LANES;
      Floats group = b[i].scaled(to_floats(group_sums[row][i]));
      store(sums, fma(group, splat(a[row].scale), load(sums)));
    }
}

// Multiplies a tile of quantized rows by the weights from `source`, into out[ROWS][N * LANES].
template <int ROWS, size_t N, class Value, class Source>
void multiply_groups(const Value* a, long steps, const Source& source, float* out) {
  Source blocks_at = source;
  for (int row = 0; row < ROWS; row++)
    for (size_t i = 0; i < N; i++) store(out + (row * N + i) * LANES, Floats{});
  for (long step = 0; step < steps; step++, a += TILE_ROWS) {
    auto add = [&](const auto& panels, float* sums) __attribute__((always_inline)) {
      auto fetch = [&](size_t first, int term) { panels.fetch(step, first, term); };
      add_group<ROWS, N * LANES>(a, panels(step), fetch, sums);
    };
    if constexpr (ROWS * N <= 2 * TILE_ROWS)
      add(blocks_at, out);
    else  // the registers hold the sums of one panel, so the panels take turns
#pragma GCC unroll 1
      for (size_t i = 0; i < N / 2; i++) add(source.turn_of(i), out + i * PANEL);
  }
}
