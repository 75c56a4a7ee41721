// The Hadamard transform, which spreads an outlier over its neighbours before they are quantized.
#pragma once

#include "vector.h"

constexpr int HADAMARD_SIZE = 32, HADAMARD_VECTORS = HADAMARD_SIZE / LANES;

// Returns the number of steps of a W8A8 product, whose rows are padded to whole transforms.
constexpr long w8a8_steps(long terms) {
  return ceil_div(terms, HADAMARD_SIZE) * (HADAMARD_VECTORS / 2);
}

// Applies an unnormalised 32-point transform to HADAMARD_VECTORS vectors, in place.
inline void hadamard(Floats* values) {
#pragma GCC unroll 4
  for (int bit = 1; bit < HADAMARD_VECTORS; bit *= 2)
#pragma GCC unroll 8
    for (int i = 0; i < HADAMARD_VECTORS; i++) {
      if (i & bit) continue;
      Floats low = values[i], high = values[i + bit];
      values[i] = low + high, values[i + bit] = low - high;
    }
  Ints lane = lane_indices();
#pragma GCC unroll 4
  for (int bit = 1; bit < LANES; bit *= 2)
#pragma GCC unroll 8
    for (Floats* x = values; x < values + HADAMARD_VECTORS; x++)
      *x = fma(*x, lane & bit ? splat(-1) : splat(1), __builtin_shuffle(*x, lane ^ bit));
}
