// The matmul micro-kernel for vector registers, used by linear layers and by attention. Layers with
// int16 activations use integer_tile.h instead, NEON uses lane_tile.h, and AMX uses isa_amx.h.
//
// Each sum is accumulated in one lane, in the order of its terms. So a result has the same bits in
// any tile, batch or thread.
#pragma once

#include <array>
#include <utility>

#include "layout.h"

#if HAS_LANE_PRODUCTS
#include "lane_tile.h"
#else
#include "integer_tile.h"

// Accumulates a pair of terms with one dot-product instruction for each vector of sums. The terms
// are bfloat16, int16, or W8A8 pairs with an unsigned right side.
template <int ROWS, size_t N, class Sum, class Value, class Block>
inline void add_two_terms(Sum (&sums)[ROWS][N], const Value* a, Blocks<N, Block> b, int first) {
  Ints pairs[N];
#pragma GCC unroll 8
  for (size_t i = 0; i < N; i++) pairs[i] = load<Ints>(pair_at(b[i], first));
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; row++) {
    auto terms = Ints{} + load<int32_t>(a + row * LANES + first);
#pragma GCC unroll 8
    for (size_t i = 0; i < N; i++)
      if constexpr (std::is_same_v<Value, W8A8Pair>)
        add_byte_products(sums[row][i], pairs[i], terms);
      else if constexpr (std::is_same_v<Value, Bf16>)
        add_bf16_products(sums[row][i], terms, pairs[i]);
      else
        add_pair_products(sums[row][i], Int16s(pairs[i]), terms);
  }
}

// Accumulates a pair of terms on processors without a BF16 instruction. The right side is widened
// to floats one term at a time.
template <int ROWS, size_t N, class Block>
inline void add_two_terms(Floats (&sums)[ROWS][N], const float* a, Blocks<N, Block> b, int first) {
#pragma GCC unroll 2
  for (int term = 0; term < 2; term++) {
    // This barrier makes GCC load the pairs again for each term, which frees registers.
    compiler_barrier();
    Floats widened[N];
#pragma GCC unroll 8
    for (size_t i = 0; i < N; i++) widened[i] = load_term(pair_at(b[i], first), term);
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++) {
      Floats factor = splat(a[row * LANES + first + term]);
#pragma GCC unroll 8
      for (size_t i = 0; i < N; i++) sums[row][i] = fma(factor, widened[i], sums[row][i]);
    }
  }
}

template <int ROWS, size_t N, class Value, class Source>
void multiply_rows(const Value* a, long steps, const Source& source, float* out, long stride) {
  Source blocks_at = source;  // a local copy can stay in registers
  std::conditional_t<std::is_same_v<Value, Operand>, Floats, Ints> sums[ROWS][N] = {};
  for (long step = 0; step < steps; step++, a += TILE_ROWS * LANES) {
    auto b = blocks_at(step);
#pragma GCC unroll 8
    for (int term = 0; term < LANES; term += 2) {
      if constexpr (requires { blocks_at.fetch(step, 0, term); }) {
        blocks_at.fetch(step, 0, term);
      }
      add_two_terms(sums, a, b, term);
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 8
    for (size_t i = 0; i < N; i++) store(out + row * stride + i * LANES, Floats(sums[row][i]));
}

#endif

// Returns the most rows of a tile that is `panels` wide. Wider tiles need more registers per row,
// unless the sums leave the registers after each group, so that the panels can take turns.
template <class Value>
constexpr int max_rows(int panels) {
  return panels == 1 || (THREE_STREAM_TILES && IS_QUANTIZED_GROUP<Value>) ? TILE_ROWS : 1;
}

// Computes out[rows][N * LANES]: one tile of operands times the blocks that `source(step)` returns.
template <class Value, class Source>
void multiply_tile(long rows, const Value* a, long steps, const Source& source, float* out,
                   long stride) {
  constexpr size_t N = std::tuple_size_v<decltype(source(0))>;
  static constexpr auto by_rows = []<int... ROW>(std::integer_sequence<int, ROW...>) {
    if constexpr (IS_QUANTIZED_GROUP<Value>)
      return std::array{multiply_groups<ROW + 1, N, Value, Source>...};
    else
      return std::array{multiply_rows<ROW + 1, N, Value, Source>...};
  }(std::make_integer_sequence<int, max_rows<Value>(N / 2)>());
  if constexpr (IS_QUANTIZED_GROUP<Value>)
    by_rows[rows - 1](a, steps, source, out);  // no stride: linear layers' sums are contiguous
  else
    by_rows[rows - 1](a, steps, source, out, stride);
}
