// The activations of the W8A8 product, in which int8 activations are multiplied by int8 weights.
// multiply_rows multiplies them, and packing.py quantizes the weights.
//
// Each 32 channels first get a Hadamard transform. It distributes an outlier over those channels,
// so that one scale suits a whole row. packing.py applies the inverse transform to the weights.
#pragma once

#include "operands.h"

#if HAS_W8A8

// Multiplies two vectors by `inverse`, adds the zero point, and stores them rounded to
// bytes, as one step. Returns the sum of those bytes as signed values, by lane.
inline Ints store_w8a8(W8A8Pair* to, const Floats* values, float inverse, float zero_point = 0) {
  Ints total = {};
  for (int half = 0; half < 2; half++) {
    Ints rounded = Ints(fma(values[half], splat(inverse), splat(ROUNDING_BIAS + zero_point)));
    store_low_bytes(to + half * LANES / 2, rounded);
    total += rounded << 24 >> 24;
  }
  return total;
}

// Returns what to subtract from a row's sums, because the right side is stored with a zero point of
// 128 unless the product takes signed bytes.
inline int32_t zero_point_correction(Ints total) {
  return SIGNED_BYTES ? 0 : 128 * int32_t(reduce_sum(to_floats(total)));
}

// The activations of a W8A8 product: int8, with one scale for each row.
struct W8A8Operands : Operands<W8A8Pair> {
  struct Row {
    float scale;
    int32_t correction;
  }* rows;

  Floats dequantize(long row, Floats sums) const {
    return to_floats(Ints(sums) - rows[row].correction) * rows[row].scale;
  }
};

// Normalises, transforms and quantizes rows. `row_at(row)` returns the address of a row.
W8A8Operands pack_w8a8(Context& ctx, long rows, long width, InputScaling scaling, auto row_at) {
  long steps = w8a8_steps(width), size = Operands<W8A8Pair>::size(rows, steps);
  W8A8Pair* buffer = ctx.scratch.get<W8A8Pair>(size + rows * sizeof(W8A8Operands::Row));
  W8A8Operands a{{buffer, steps, even_height(rows)}, (W8A8Operands::Row*)(buffer + size)};
  ctx.pool.run_rows(rows, rows_per_packing_task(width, 2 * TILE_ROWS), [&](long row) {
    Floats values[2 * steps], maximum = splat(1e-30f), nans = {};
    // The transform runs during the first pass, which also prefetches the next row.
    auto transform = [&](size_t i, Floats vec) {
      constexpr int LAST = HADAMARD_VECTORS - 1;
      if (i / LANES % HADAMARD_VECTORS != LAST) return void(values[i / LANES] = vec);
      Floats run[HADAMARD_VECTORS], *stored = values + i / LANES - LAST;
      for (int n = 0; n <= LAST; n++) run[n] = n < LAST ? stored[n] : vec;
      hadamard(run);
      for (int n = 0; n <= LAST; n++) stored[n] = run[n];
      for (int n = 0; n < LAST; n += 2)
        maximum = max(maximum, max(max(run[n], -run[n]), max(run[n + 1], -run[n + 1])));
      nans += run[0] - run[0];  // the transform has carried any NaN to every vector
    };
    for_each_vector(row_at(row), width, scaling, transform);
    for (long i = ceil_div(width, LANES); i < 2 * steps; i++) transform(i * LANES, Floats{});
    float scale = reduce_max(maximum) / 127 + reduce_sum(nans);
    Ints total = {};
    W8A8Pair* first = a.at(row);
    for (long step = 0; step < steps; step++)
      total += store_w8a8(first + a.offset(step), values + 2 * step, 1 / scale);
    a.rows[row] = {scale, zero_point_correction(total)};
  });
  return a;
}

#endif
