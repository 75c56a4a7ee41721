// The memory layouts of both sides of a matrix multiplication.
//
// A term is one index of the summed (K) dimension, and a step is LANES terms. The operands are the
// left side (activations, queries or softmax weights). The right side is weights, keys or values.
#pragma once

#include <array>

#include "vector.h"

// The right side is made of blocks of LANES terms by LANES columns, with the terms in pairs:
// [LANES / 2][column / INTERLEAVE][2][INTERLEAVE]. A block of keys or values is contiguous; for
// weights, see PanelHalf.
constexpr int BLOCK = LANES * LANES;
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

// The number of a column's terms that lie side by side in a panel of integer weights.
template <class Weight>
constexpr int ADJACENT_TERMS = HAS_LANE_PRODUCTS && sizeof(Weight) == 1 ? 4 : 2;

// With HAS_LANE_PRODUCTS, two rows of byte operands alternate in runs of this many terms.
constexpr int PAIRED_TERMS = 8;

// Returns the address of the terms `first` and `first + 1` in a block of keys or values.
template <class Value>
const Value* pair_at(const Value* block, long first) {
  return block + first * LANES;
}

// Returns the address of the terms `first` and `first + 1` in a block of weights. All vector
// kernels find the weights of a term through this function.
template <class Value>
const Value* pair_at(PanelHalf<Value> block, long first) {
  return block.values + first * PANEL;
}

// One quantization group of int8 weights for LANES columns, with their scales. Integer weights
// always have ADJACENT_TERMS of a column side by side, whatever INTERLEAVE is.
struct Int8Block : PanelHalf<int8_t> {
  static constexpr int TERMS = 64;
  Floats scales;

  Int16s load_pair(int term) const { return load_int8s(pair_at(*this, term)); }
  Floats scaled(Floats sums) const { return sums * scales; }
};

// One quantization group of int16 weights for LANES columns. It holds no scales: a column has one
// scale for all its groups, which the epilogue applies.
struct Int16Block : PanelHalf<int16_t> {
  static constexpr int TERMS = 64;

  Int16s load_pair(int term) const { return load<Int16s>(pair_at(*this, term)); }
  Floats scaled(Floats sums) const { return sums; }
};

// One group of a row's activations, as int16 with a scale. With HAS_LANE_PRODUCTS, the terms' high
// bytes and their low bytes are stored as two rows that alternate.
template <class Block>
struct alignas(HAS_LANE_PRODUCTS ? sizeof(Ints) : sizeof(float)) QuantizedGroup {
  static constexpr int TERMS = Block::TERMS;
  int16_t terms[TERMS];
  float scale;
};

template <class Value>
constexpr bool IS_QUANTIZED_GROUP = requires(Value group) { group.terms; };

// Two int8 terms of a W8A8 product. On both sides, a pair takes the place of one bfloat16 term.
struct W8A8Pair {
  int8_t first, second;
};

// The type of the operands that are multiplied with bfloat16.
#if HAS_BF16_DOT
using Operand = Bf16;
inline void store_operands(Operand* to, Floats x) { store_bf16(to, x); }
#else
using Operand = float;
inline void store_operands(Operand* to, Floats x) { store(to, x); }
#endif

constexpr long steps_for(long terms) { return round_up(ceil_div(terms, LANES), DEPTH); }

// Returns where step `step` of array `index` is stored, when `count` arrays are interleaved in runs
// of DEPTH steps.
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
