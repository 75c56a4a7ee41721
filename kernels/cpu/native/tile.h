// The one matrix kernel, behind every linear layer and both halves of attention.
//
// Each sum runs over its terms in order, in one lane. So a result has the same bits whichever tile,
// batch or thread it is computed in.
#pragma once

#include <array>
#include <utility>

#include "vector.h"

constexpr int TILE_ROWS = LANES == 16 ? 12 : 6;  // as many as the registers hold
constexpr int PANEL = 2 * LANES;                 // a tile's columns

// The right side of a product is made of blocks of LANES terms for LANES columns. The terms come in
// pairs, as the BF16 instruction takes them: [LANES / 2][column][2].
constexpr int BLOCK = LANES * LANES;
constexpr long in_block(long term, long column) {
  return term / 2 * 2 * LANES + column * 2 + term % 2;
}

struct BlockPair {
  const Bf16 *left, *right;
};

#ifdef __AVX512BF16__

using Operand = Bf16;

inline void store_operands(Operand* to, Floats x) {
  __m256bh narrowed = _mm512_cvtneps_pbh(x);
  std::memcpy(to, &narrowed, sizeof narrowed);
}

template <int ROWS>
inline void add_two_terms(Floats (&sums)[ROWS][2], const Operand* a, BlockPair b) {
  __m512bh left = load<__m512bh>(b.left), right = load<__m512bh>(b.right);
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; row++) {
    __m512bh terms = __m512bh(_mm512_set1_epi32(load<int32_t>(a + row * LANES)));
    sums[row][0] = _mm512_dpbf16_ps(sums[row][0], terms, left);
    sums[row][1] = _mm512_dpbf16_ps(sums[row][1], terms, right);
  }
}

#else

using Operand = float;

inline void store_operands(Operand* to, Floats x) { store(to, x); }

template <int ROWS>
inline void add_two_terms(Floats (&sums)[ROWS][2], const Operand* a, BlockPair b) {
#pragma GCC unroll 2
  for (int term = 0; term < 2; term++) {
    asm("" ::: "memory");  // loading again is cheaper than the registers that would hold the pairs
    auto widened = [&](Ints pairs) { return Floats(term ? pairs & ~0xffff : pairs << 16); };
    Floats left = widened(load<Ints>(b.left)), right = widened(load<Ints>(b.right));
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++) {
      Floats factor = splat(a[row * LANES + term]);
      sums[row][0] = fma(factor, left, sums[row][0]);
      sums[row][1] = fma(factor, right, sums[row][1]);
    }
  }
}

#endif

// The left side of a product: [tile][step][TILE_ROWS][LANES terms].
struct Operands {
  Operand* values;
  long steps;

  static constexpr long size(long rows, long terms) {
    return round_up(rows, TILE_ROWS) * round_up(terms, LANES);
  }
  Operand* at(long row, long step = 0) const {
    return values + ((row / TILE_ROWS * steps + step) * TILE_ROWS + row % TILE_ROWS) * LANES;
  }
};

template <int ROWS, class Blocks>
void multiply_rows(const Operand* a, long steps, const Blocks& blocks_at, float* out, long stride) {
  Blocks blocks = blocks_at;
  Floats sums[ROWS][2] = {};
  for (long step = 0; step < steps; step++, a += TILE_ROWS * LANES) {
    BlockPair b = blocks(step);
#pragma GCC unroll 8
    for (int term = 0; term < LANES; term += 2)
      add_two_terms(sums, a + term, {b.left + term * LANES, b.right + term * LANES});
  }
#pragma GCC unroll 12
  for (int row = 0; row < ROWS; row++) {
    store(out + row * stride, sums[row][0]);
    store(out + row * stride + LANES, sums[row][1]);
  }
}

// out[rows][PANEL] = one tile of operands, times the blocks that `blocks(step)` points to.
template <class Blocks>
void multiply_tile(long rows, const Operand* a, long steps, const Blocks& blocks, float* out,
                   long stride) {
  static constexpr auto by_rows = []<int... N>(std::integer_sequence<int, N...>) {
    return std::array{multiply_rows<N + 1, Blocks>...};
  }(std::make_integer_sequence<int, TILE_ROWS>());
  by_rows[rows - 1](a, steps, blocks, out, stride);
}

constexpr long CACHE_LINE = 64;

inline void prefetch(const void* first, long bytes) {
  for (long byte = 0; byte < bytes; byte += CACHE_LINE)
    _mm_prefetch(static_cast<const char*>(first) + byte, _MM_HINT_T1);
}
