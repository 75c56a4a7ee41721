// Rows of activations, normalised and laid out as the left side of a product.
#pragma once

#include "norm.h"
#include "tile.h"
#include "workshop.h"

inline long even_height(long rows) {  // a low tile runs at half speed
  return ceil_div(rows, ceil_div(rows, TILE_ROWS));
}

// Calls put(index, values) for each vector of a row, and fetches the next row.
inline void each_vector(const float* row, long width, const Norm& norm, auto put) {
  auto pass = [=](long i, Floats some) { prefetch(row + width + i, 1), put(i, some); };
  if (norm.weight)
    for (long piece = 0; piece < width; piece += norm.width)
      norm.apply(row + piece, [=](long i, Floats some) { pass(piece + i, some); });
  else
    for (long i = 0; i < width; i += LANES)
      pass(i, width - i >= LANES ? load(row + i) : load_first(row + i, width - i));
}

// `row_at` says where each row lies.
Operands<> to_operands(Workshop& shop, long rows, long width, const Norm& norm, auto row_at) {
  Operand* room = shop.scratch.take<Operand>(Operands<>::size(rows, width));
  Operands<> a{room, ceil_div(width, LANES), even_height(rows)};
  shop.pool.run_rows(rows, 2 * TILE_ROWS, [&](long row) {
    each_vector(row_at(row), width, norm, [first = a.at(row)](long i, Floats some) {
      store_operands(first + i * TILE_ROWS, some);
    });
  });
  return a;
}

inline Operands<> to_operands(Workshop& shop, const float* x, long rows, long width,
                              const Norm& norm) {
  return to_operands(shop, rows, width, norm, [=](long row) { return x + row * width; });
}

#ifdef __AVX512F__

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

// Rows rounded to bytes, each with a scale of its own.
struct ByteOperands : Operands<Twins> {
  struct Row {
    float scale;
    int32_t excess;  // what its sums gain because the weights are stored with 128 added
  } * rows;

  Floats restore(long row, Floats sums) const {
    return __builtin_convertvector(Ints(sums) - rows[row].excess, Floats) * rows[row].scale;
  }
};

inline ByteOperands to_bytes(Workshop& shop, const float* x, long rows, long width,
                             const Norm& norm) {
  long steps = ceil_div(width, 2 * LANES), size = Operands<Twins>::size(rows, steps * LANES);
  Twins* room = shop.scratch.take<Twins>(size + rows * sizeof(ByteOperands::Row));
  ByteOperands a{{room, steps, even_height(rows)}, (ByteOperands::Row*)(room + size)};
  shop.pool.run_rows(rows, 2 * TILE_ROWS, [&](long row) {
    Floats values[2 * steps], highest = splat(1e-30f);
    values[2 * steps - 1] = Floats{};
    each_vector(x + row * width, width, norm,
                [&](long i, Floats some) { values[i / LANES] = some; });
    for (Floats* pair = values; pair < values + 2 * steps; pair += 2) {
      spread(pair[0], pair[1]);
      highest = max(highest, max(max(pair[0], -pair[0]), max(pair[1], -pair[1])));
    }
    float scale = lane_max(highest) / 127;
    Floats shrink = splat(1 / scale), rounder = splat(3 << 22), total = {};
    Twins* first = a.at(row);
    for (size_t i = 0, end = 2 * steps; i < end; i++) {
      Floats whole = fma(values[i], shrink, rounder);  // the integer is in its lowest bits
      Bytes bytes = __builtin_convertvector(Ints(whole), Bytes);
      std::memcpy(first + i / 2 * TILE_ROWS * LANES + i % 2 * LANES / 2, &bytes, LANES);
      total += whole - rounder;
    }
    a.rows[row] = {scale, 128 * int32_t(lane_sum(total))};
  });
  return a;
}

#endif
