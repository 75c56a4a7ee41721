// The memory layouts of both sides of a matrix multiplication.
//
// A term is one index of the summed (K) dimension, and a step is LANES terms. The operands are the
// left side (activations, queries or softmax weights). The right side is weights, keys or values.
#pragma once

#include "integer_tile.h"

// The right side is made of blocks of LANES terms by LANES columns, with the terms in pairs: [LANES
// / 2][column / INTERLEAVE][2][INTERLEAVE]. INTERLEAVE is 1 for AVX-512, whose BF16 instruction
// needs a column's two terms side by side. It is 4 for AVX2, which then widens a term with one
// unpack instruction. A block of keys or values is contiguous; for weights, see PanelHalf.
constexpr int BLOCK = LANES * LANES;
constexpr int INTERLEAVE = LANES == 16 ? 1 : 4;
constexpr long block_index(long term, long column) {
  return term / 2 * 2 * LANES + (column / INTERLEAVE * 2 + term % 2) * INTERLEAVE +
         column % INTERLEAVE;
}

// N blocks with the same terms and different columns.
template <size_t N, class Block = const Bf16*>
using Blocks = std::array<Block, N>;

// A block of weights: the left or right half of a panel. The halves alternate after each pair of
// terms, so that a tile reads the panel sequentially.
template <class Value>
struct PanelHalf {
  const Value* values;
};

// Returns the address of the terms `first` and `first + 1` in a block.
template <class Value>
const Value* pair_at(const Value* block, int first) {
  return block + first * LANES;
}
template <class Value>
const Value* pair_at(PanelHalf<Value> block, int first) {
  return block.values + first * PANEL;
}

// Two int8 terms of a W8A8 product. On both sides, a pair takes the place of one bfloat16 term.
struct W8A8Pair {
  int8_t first, second;
};

// Loads term 0 or 1 of a pair, for LANES columns, as floats.
inline Floats load_term(const Bf16* pair, int term) {
#ifdef __AVX512F__
  Ints pairs = load<Ints>(pair);
  return Floats(term ? pairs & ~0xffff : pairs << 16);
#else
  __m256i zeros = {}, pairs = load<__m256i>(pair);
  return Floats(term ? _mm256_unpackhi_epi16(zeros, pairs) : _mm256_unpacklo_epi16(zeros, pairs));
#endif
}

#ifdef __AVX512BF16__

using Operand = Bf16;

inline void store_operands(Operand* to, Floats x) {
  __m256bh narrowed = _mm512_cvtneps_pbh(x);
  std::memcpy(to, &narrowed, sizeof narrowed);
}

inline void store_operands(Operand* to, Floats first, Floats second) {
  __m512bh narrowed = _mm512_cvtne2ps_pbh(second, first);
  std::memcpy(to, &narrowed, sizeof narrowed);
}

#else

using Operand = float;

inline void store_operands(Operand* to, Floats x) { store(to, x); }

#endif

constexpr long steps_for(long terms) { return round_up(ceil_div(terms, LANES), DEPTH); }

// Returns the position of a step of sequence `index`, when `count` sequences are interleaved in
// runs of DEPTH steps.
constexpr long interleaved(size_t step, long index, long count) {
  return (step / DEPTH * count + index) * DEPTH + step % DEPTH;
}

// The packed left side of a product: [tile][step / DEPTH][TILE_ROWS][DEPTH][terms of a step].
template <class Value = Operand>
struct Operands {
  static constexpr long PER_STEP = IS_QUANTIZED_GROUP<Value> ? 1 : LANES;
  static constexpr long TERMS_PER_STEP = std::is_same_v<Value, W8A8Pair> ? 2 * LANES : LANES;
  Value* values;
  long steps;
  long height = TILE_ROWS;  // the number of rows used in each tile

  static constexpr long size(long rows, long steps) {
    return round_up(rows, TILE_ROWS) * steps * PER_STEP;
  }
  static constexpr long offset(long step) { return interleaved(step, 0, TILE_ROWS) * PER_STEP; }
  Floats dequantize(long, Floats sums) const { return sums; }
  Value* at(long row, long step = 0) const {
    long rows_per_tile = HAS_AMX ? TILE_ROWS : height;  // a constant avoids two divisions
    long first = row / rows_per_tile * steps * TILE_ROWS + row % rows_per_tile * DEPTH;
    return values + first * PER_STEP + offset(step);
  }
};
