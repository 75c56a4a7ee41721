// The tile for integer weights. A group of terms is summed exactly, in integers, and then scaled.
#pragma once

#include <array>

#include "vector.h"

// Two terms of each column lie side by side: [pair][PANEL][2].
struct Int8Block {
  static constexpr int TERMS = 64;
  const int8_t* values;
  Floats scales;

  Halves pair(int term) const { return to_halves(values + term * PANEL); }
  Floats scaled(Floats sums) const { return sums * scales; }
};

// A column has one scale for all of its groups, which is applied at the end.
struct Int16Block {
  static constexpr int TERMS = 64;
  const int16_t* values;

  Halves pair(int term) const { return load<Halves>(values + term * PANEL); }
  Floats scaled(Floats sums) const { return sums; }
};

// What one row brings to a block.
template <class Block>
struct TermGroup {
  static constexpr int TERMS = Block::TERMS;
  int16_t terms[TERMS];
  float scale;
};

template <class Value>
constexpr bool IS_TERM_GROUP = requires(Value group) { group.terms; };

// Adds one group of each row, times the blocks, to out[ROWS][N * LANES].
template <int ROWS, class Value, class Block, size_t N>
[[gnu::always_inline]] inline void add_group(const Value* a, const std::array<Block, N>& b,
                                             auto fetch, float* out) {
  constexpr int UNROLLED = 8;  // terms; a longer loop is slower
  constexpr long TILE_BYTES_A_TERM = ceil_div(TILE_ROWS * sizeof(Value), Block::TERMS);
  Ints whole[ROWS][N] = {};
#pragma GCC unroll 1
  for (size_t first = 0; first < Block::TERMS; first += UNROLLED)
#pragma GCC unroll 8
    for (int term = 0; term < UNROLLED; term += 2) {
      fetch(first, term);
      if (ROWS > 8) prefetch((const char*)(a + TILE_ROWS) + (first + term) * TILE_BYTES_A_TERM, 1);
      Halves pairs[N];
#pragma GCC unroll 8
      for (size_t i = 0; i < N; i++) pairs[i] = b[i].pair(first + term);
#pragma GCC unroll 12
      for (int row = 0; row < ROWS; row++) {
        Ints terms = Ints{} + load<int32_t>(a[row].terms + first + term);
#pragma GCC unroll 8
        for (size_t i = 0; i < N; i++) add_pair_products(whole[row][i], pairs[i], terms);
      }
    }
  if (LANES == 16) asm("" ::: "memory");  // or GCC moves `out` into registers, and spills them
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 8
    for (size_t i = 0; i < N; i++) {
      float* sums = out + (row * N + i) * LANES;
      Floats group = b[i].scaled(to_floats(whole[row][i]));
      store(sums, fma(group, splat(a[row].scale), load(sums)));
    }
}

// Several tiles take turns with each step's blocks, and share its fetches.
template <int ROWS, size_t N, class Value, class Source, int TILES = 1>
void multiply_groups(const Value* a, long steps, const Source& source, float* out) {
  Source blocks_at = source;
  for (int row = 0; row < TILES * ROWS; row++)
    for (size_t i = 0; i < N; i++) store(out + (row * N + i) * LANES, Floats{});
  for (long step = 0; step < steps; step++, a += TILE_ROWS) {
    auto b = blocks_at(step);
#pragma GCC unroll 2
    for (int tile = 0; tile < TILES; tile++) {
      auto fetch = [&](size_t first, int term) {
        if (term % (2 * TILES) == 0)
          blocks_at.fetch(step, (tile * Value::TERMS + first) / TILES, term / TILES);
      };
      add_group<ROWS>(a + tile * steps * TILE_ROWS, b, fetch, out + tile * ROWS * N * LANES);
    }
  }
}
