// How the two sides of a product lie in memory.
#pragma once

#include "groups.h"

// The right side of a product is made of blocks of LANES terms for LANES columns. The terms come in
// pairs: [LANES / 2][column / ABREAST][2][ABREAST]. The BF16 instruction takes a column's two terms
// side by side, and AVX2 widens four columns of each half vector as it loads them. Only keys and
// values have a block's pairs next to one another; for weights, see PanelHalf.
constexpr int BLOCK = LANES * LANES;
constexpr int ABREAST = LANES == 16 ? 1 : 4;
constexpr long in_block(long term, long column) {
  return term / 2 * 2 * LANES + (column / ABREAST * 2 + term % 2) * ABREAST + column % ABREAST;
}

// The blocks that hold the same terms for N vectors of columns.
template <size_t N, class Block = const Bf16*>
using Blocks = std::array<Block, N>;

// A block of a layer's weights. A panel's halves take turns, pair by pair, so that a tile reads
// them in the order of memory.
template <class Value>
struct PanelHalf {
  const Value* values;
};

// Where the pair of terms that begins with `first` lies.
template <class Value>
const Value* pair_in(const Value* block, int first) {
  return block + first * LANES;
}
template <class Value>
const Value* pair_in(PanelHalf<Value> block, int first) {
  return block.values + first * PANEL;
}

// Two terms of a byte each. On both sides of a product they take a Bf16's place.
struct Twins {
  int8_t first, second;
};

// `term` is 0 or 1.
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

// Where a step lies among `count` neighbours that take turns, DEPTH steps at a time.
constexpr long in_turns(size_t step, long neighbour, long count) {
  return (step / DEPTH * count + neighbour) * DEPTH + step % DEPTH;
}

// The left side of a product: [tile][step / DEPTH][TILE_ROWS][DEPTH][a step's terms].
template <class Value = Operand>
struct Operands {
  static constexpr long PER_STEP = IS_TERM_GROUP<Value> ? 1 : LANES;
  static constexpr long TERMS_PER_STEP = std::is_same_v<Value, Twins> ? 2 * LANES : LANES;
  Value* values;
  long steps;
  long height = TILE_ROWS;  // the rows of a tile that are used

  static constexpr long size(long rows, long steps) {
    return round_up(rows, TILE_ROWS) * steps * PER_STEP;
  }
  static constexpr long offset(long step) { return in_turns(step, 0, TILE_ROWS) * PER_STEP; }
  Floats restore(long, Floats sums) const { return sums; }
  Value* at(long row, long step = 0) const {
    long own = HAS_AMX ? TILE_ROWS : height;  // a constant saves the divisions
    return values + (row / own * steps * TILE_ROWS + row % own * DEPTH) * PER_STEP + offset(step);
  }
};
