// Rows of activations, normalised and laid out as the left side of a product.
#pragma once

#include "layout.h"
#include "norm.h"
#include "workshop.h"

inline long even_height(long rows) {  // a low tile runs at half speed
  return HAS_AMX ? TILE_ROWS : ceil_div(rows, ceil_div(rows, TILE_ROWS));
}

// What is applied to a row before it is rounded. Both parts are optional.
struct Scaling {
  Norm norm;
  const float* input_scales;
};

// Calls put(index, values) for each vector of a row, and fetches the next row.
inline void each_vector(const float* row, long width, const Scaling& scaling, auto put) {
  auto pass = [=, scales = scaling.input_scales](long i, Floats some) {
    prefetch(row + width + i, 1);
    put(i, scales ? some * load(scales + i) : some);
  };
  const Norm& norm = scaling.norm;
  if (norm.weight)
    for (long piece = 0; piece < width; piece += norm.width)
      norm.apply(row + piece, [=](long i, Floats some) { pass(piece + i, some); });
  else
    for (long i = 0; i < width; i += LANES)
      pass(i, width - i >= LANES ? load(row + i) : load_first(row + i, width - i));
}

template <class Value>
Operands<Value> blank_operands(Scratch& scratch, long rows, long steps) {
  return {scratch.take<Value>(Operands<Value>::size(rows, steps)), steps, even_height(rows)};
}

inline void put_row(const Operands<>& a, long row, const float* x, long width, Scaling scaling) {
  if (DEPTH > 1) store_operands(a.at(row, a.steps - 1), Floats{});
  each_vector(x, width, scaling, [first = a.at(row)](size_t i, Floats some) {
    store_operands(first + Operands<>::offset(i / LANES), some);
  });
}

// `row_at` says where each row lies.
Operands<> to_operands(Workshop& shop, long rows, long width, Scaling scaling, auto row_at) {
  auto a = blank_operands<Operand>(shop.scratch, rows, steps_for(width));
  shop.pool.run_rows(rows, 2 * TILE_ROWS / DEPTH,
                     [&](long row) { put_row(a, row, row_at(row), width, scaling); });
  return a;
}

constexpr float ROUNDER = 3 << 22;  // once this is added, the nearest integer is in the lowest bits

inline void store_low_halves(int16_t* to, Ints x) {
  using Terms = int16_t __attribute__((vector_size(2 * LANES)));
  Terms terms = __builtin_convertvector(x, Terms);
  std::memcpy(to, &terms, sizeof terms);
}

inline void store_rounded(int16_t* to, Floats x) { store_low_halves(to, Ints(x + ROUNDER)); }

// Two vectors, `stride` apart. AVX2 narrows two at the cost of one.
inline void store_rounded(int16_t* to, long stride, Floats first, Floats second) {
#ifdef __AVX512F__
  store_rounded(to, first), store_rounded(to + stride, second);
#else
  __m256i both = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
  _mm256_storeu2_m128i((__m128i*)(to + stride), (__m128i*)to, _mm256_permute4x64_epi64(both, 0xd8));
#endif
}

// For values whose squares overflow.
[[gnu::cold, gnu::noinline]] inline float scale_for_huge(const Floats* values, long count,
                                                         float length) {
  Floats squares = {};
  for (long i = 0; i < count; i++) squares += (values[i] * 0x1p-80f) * (values[i] * 0x1p-80f);
  return std::sqrt(lane_sum(squares)) / length * 0x1p80f;
}

// What the values must be divided by to have this length. Never zero.
inline float scale_for_length(const Floats* values, long count, float length) {
  Floats squares[] = {splat(1e-35f), {}};
  for (long i = 0; i < count; i++) squares[i % 2] = fma(values[i], values[i], squares[i % 2]);
  float sum = lane_sum(squares[0] + squares[1]);
  return sum == INFINITY ? scale_for_huge(values, count, length) : std::sqrt(sum) * (1 / length);
}

// Never zero.
inline float largest_of(const Floats* values, long count) {
  Floats highest = splat(1e-30f), nans = {};
  for (long i = 0; i < count; i++)
    highest = max(highest, max(values[i], -values[i])), nans += values[i] - values[i];
  return lane_max(highest) + lane_sum(nans);  // no integer could carry a NaN
}

// What a group of activations is divided by before it is rounded.
inline float scale_of(const Floats* values, Int8Block) {
  constexpr float LARGEST = 127 * 256;  // two signed bytes can hold it
  return largest_of(values, Int8Block::TERMS / LANES) / LARGEST;
}

// A sum of products is at most the product of its sides' lengths. The weights' is below 2^16, and
// this one below 2^15, so no sum overflows.
inline float scale_of(const Floats* values, Int16Block) {
  constexpr float LENGTH = 32700;
  return scale_for_length(values, Int16Block::TERMS / LANES, LENGTH);
}

template <class Kind>
struct GroupOperands : Operands<TermGroup<Kind>> {
  using Block = Kind;
  static constexpr long TERMS_PER_STEP = Block::TERMS;

  GroupOperands() = default;
  GroupOperands(Scratch& scratch, long rows, long groups)
      : Operands<TermGroup<Block>>(blank_operands<TermGroup<Block>>(scratch, rows, groups)) {}

  auto writer(long row) const {
    return [first = this->at(row)](long group, float scale, long i, Ints whole) {
      store_low_halves(first[group * TILE_ROWS].terms + i * LANES, whole);
      first[group * TILE_ROWS].scale = scale;
    };
  }
};

#ifdef __AMX_BF16__

// The matrix unit multiplies bytes, so a row's high and low bytes become two rows.
struct Int8Operands : Operands<Twins> {
  using Block = Int8Block;
  float* scales;  // [row][group]

  Int8Operands(Scratch& scratch, long rows, long groups) {
    steps = DEPTH * groups, height = TILE_ROWS / 2;
    values = scratch.take<Twins>(size(2 * rows, steps) + rows * groups * 2);
    scales = reinterpret_cast<float*>(values + size(2 * rows, steps));
  }

  auto writer(long row) const {
    return [first = at(2 * row), own = scales + row * steps / DEPTH](long group, float scale,
                                                                     long i, Ints whole) {
      char* bytes = reinterpret_cast<char*>(first + offset(DEPTH * group)) + i * LANES;
      store_low_bytes(bytes, (whole + 128) >> 8);
      store_low_bytes(bytes + CACHE_LINE, whole);
      own[group] = scale;
    };
  }
};

#else
using Int8Operands = GroupOperands<Int8Block>;
#endif

template <class Rounded, class Block = typename Rounded::Block>
void put_row(const Rounded& a, long row, const float* x, long width, Scaling scaling) {
  constexpr long VECTORS = Block::TERMS / LANES;
  long groups = ceil_div(width, Block::TERMS);
  Floats values[groups * VECTORS];
  float scales[groups];
  std::fill_n(values + (groups - 1) * VECTORS, VECTORS, Floats{});
  each_vector(x, width, scaling, [&](long i, Floats some) { values[i / LANES] = some; });
  auto put = a.writer(row);
  for (long group = 0; group < groups; group++)  // apart, so that their divisions overlap
    scales[group] = scale_of(values + group * VECTORS, Block{});
  for (long group = 0; group < groups; group++) {
    Floats shrink = splat(1 / scales[group]);
    for (int i = 0; i < VECTORS; i++) {
      Floats whole = fma(values[group * VECTORS + i], shrink, splat(ROUNDER));
      put(group, scales[group], i, Ints(whole));
    }
  }
}

template <class Rounded>
Rounded to_groups(Workshop& shop, long rows, long width, Scaling scaling, auto row_at) {
  Rounded a(shop.scratch, rows, ceil_div(width, Rounded::Block::TERMS));
  shop.pool.run_rows(rows, a.height,
                     [&](long row) { put_row(a, row, row_at(row), width, scaling); });
  return a;
}

// At most a tile of rows, which each thread lays out for itself. That is quicker than fetching them
// from another core.
template <class Tile, class RowAt>
struct OwnTiles : Tile {
  long rows, width, room;
  Scaling scaling;
  RowAt row_at;

  const auto* tile_for(Turn turn) const {
    Tile own = *this;
    own.values = decltype(own.values)((char*)own.values + turn.thread * room);
    if (!turn.is_first) return own.values;
    if (scaling.norm.weight) prefetch(scaling.norm.weight, scaling.norm.width * sizeof(float));
    if (scaling.input_scales) prefetch(scaling.input_scales, width * sizeof(float));
    prefetch(row_at(0), width * sizeof(float));
    for (long row = 0; row < rows; row++) put_row(own, row, row_at(row), width, scaling);
    return own.values;
  }
};

template <class Tile, class RowAt>
auto to_own_tiles(Workshop& shop, long rows, long width, Scaling scaling, RowAt row_at) {
  long steps = ceil_div(width, Tile::TERMS_PER_STEP);
  long bytes = Tile::size(TILE_ROWS, steps + 1) * sizeof(*Tile::values);
  // A thread's room is whole cache lines, and stays in one place from layer to layer.
  long room = shop.tile_bytes = std::max(shop.tile_bytes, round_up(bytes, CACHE_LINE));
  char* all = shop.scratch.take<char>(shop.pool.threads() * room);
  Tile first;
  first.values = decltype(first.values)(all), first.steps = steps;
  return OwnTiles<Tile, RowAt>{first, rows, width, room, scaling, row_at};
}

#ifdef __AVX512VNNI__

// Hadamard's transform. It spreads an outlier over its 32 neighbours, so that one scale suits a
// whole row. The weights were given the inverse.
inline void spread(Floats& low, Floats& high) {
  constexpr Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Floats both[] = {low + high, low - high};
#pragma GCC unroll 4
  for (int bit = 1; bit < LANES; bit *= 2)
#pragma GCC unroll 2
    for (Floats& x : both)
      x = fma(x, LANE & bit ? splat(-1) : splat(1), __builtin_shuffle(x, LANE ^ bit));
  low = both[0], high = both[1];
}

constexpr float KEEPS_LENGTH = 0.176776695f;  // spreading makes a length sqrt(32) times as great

// Rounds two vectors to a step of bytes, and gives the sum of those as signed, lane by lane.
inline Ints store_twins(Twins* to, const Floats* values, float shrink, float added = 0) {
  Ints total = {};
  for (int half = 0; half < 2; half++) {
    Ints whole = Ints(fma(values[half], splat(shrink), splat(ROUNDER + added)));
    store_low_bytes(to + half * LANES / 2, whole);
    total += whole << 24 >> 24;
  }
  return total;
}

// What a row's sums gain because the other side is stored with 128 added.
inline int32_t excess_of(Ints total) { return 128 * int32_t(lane_sum(to_floats(total))); }

// Rows rounded to bytes, each with a scale of its own.
struct ByteOperands : Operands<Twins> {
  struct Row {
    float scale;
    int32_t excess;
  }* rows;

  Floats restore(long row, Floats sums) const {
    return to_floats(Ints(sums) - rows[row].excess) * rows[row].scale;
  }
};

ByteOperands to_bytes(Workshop& shop, long rows, long width, Scaling scaling, auto row_at) {
  long steps = ceil_div(width, 2 * LANES), size = Operands<Twins>::size(rows, steps);
  Twins* room = shop.scratch.take<Twins>(size + rows * sizeof(ByteOperands::Row));
  ByteOperands a{{room, steps, even_height(rows)}, (ByteOperands::Row*)(room + size)};
  shop.pool.run_rows(rows, 2 * TILE_ROWS, [&](long row) {
    Floats values[2 * steps], highest = splat(1e-30f), nans = {};
    auto keep = [&](size_t i, Floats some) {  // the next row arrives meanwhile
      if (i % PANEL == 0) return void(values[i / LANES] = some);
      Floats low = values[i / LANES - 1];
      spread(low, some);
      values[i / LANES - 1] = low, values[i / LANES] = some;
      highest = max(highest, max(max(low, -low), max(some, -some)));
      nans += low - low;  // a NaN in `some` has spread to it too
    };
    each_vector(row_at(row), width, scaling, keep);
    if (ceil_div(width, LANES) % 2) keep(round_up(width, LANES), Floats{});
    float scale = lane_max(highest) / 127 + lane_sum(nans);
    Ints total = {};
    Twins* first = a.at(row);
    for (long step = 0; step < steps; step++)
      total += store_twins(first + a.offset(step), values + 2 * step, 1 / scale);
    a.rows[row] = {scale, excess_of(total)};
  });
  return a;
}

#endif
