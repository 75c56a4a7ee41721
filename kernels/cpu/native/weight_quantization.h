// Load-time passes over a layer's weights, for equalization.py and packing.py.
#pragma once

#include "operands.h"

// Returns the approximate geometric mean of the nonzero magnitudes, which outliers hardly affect.
inline float geometric_mean(const Bf16* weights, long count) {
  constexpr int SMALLEST_NORMAL = 0x80;
  uint32_t logarithms = 0, nonzero = 0;  // a float's bits approximate its logarithm
  for (long i = 0; i < count; i++) {
    uint16_t magnitude = weights[i] & 0x7fff, is_nonzero = magnitude >= SMALLEST_NORMAL;
    logarithms += uint16_t(magnitude * is_nonzero), nonzero += is_nonzero;
  }
  return nonzero ? widen(logarithms / nonzero) : 1;
}

// Adds each column's squares to `sums`, after dividing each row by its geometric mean.
inline void add_squares(const Bf16* weights, long rows, long inputs, float* sums) {
  for (const Bf16* row = weights; row < weights + rows * inputs; row += inputs) {
    float inverse = 1 / geometric_mean(row, inputs);
    for (long i = 0; i < inputs; i++) {
      float weight = widen(row[i]) * inverse;
      sums[i] += weight * weight;
    }
  }
}

// Quantizes a row of finite weights to int16, after multiplying it by `factors` if given, and pads
// it with zeros to whole groups. Returns the scale. That is a power of two, so only weights far
// smaller than the row's largest lose any bits.
inline Bf16 round_row(const Bf16* row, long inputs, const float* factors, int16_t* out) {
  // The limits of a group's L2 norm and of one weight. See group_scale in operands.h.
  constexpr float MAX_NORM = 65400, MAX_WEIGHT = 32700;
  constexpr float MIN_SCALE = 1e-20f;  // the squares of smaller weights underflow
  constexpr long GROUP = Int16Block::TERMS;
  long padded = round_up(inputs, GROUP);
  Floats vectors[padded / LANES], maximum = {};
  float *values = reinterpret_cast<float*>(vectors), min_scale = MIN_SCALE;
  for (long i = 0; i < inputs; i++) values[i] = widen(row[i]) * (factors ? factors[i] : 1);
  std::fill(values + inputs, values + padded, 0.f);
  for (long i = 0; i < padded; i += GROUP)
    min_scale = std::max(min_scale, scale_for_norm(vectors + i / LANES, GROUP / LANES, MAX_NORM));
  for (Floats vec : vectors) maximum = max(maximum, abs(vec));
  min_scale = std::max(min_scale, reduce_max(maximum) / MAX_WEIGHT);
  // The scale is rounded up to a power of two.
  Bf16 scale = (std::bit_cast<uint32_t>(min_scale) + 0x7fffff) >> 23 << 7;
  Floats inverse = splat(1 / widen(scale));
  for (long i = 0; i < padded; i += LANES) store_rounded(out + i, vectors[i / LANES] * inverse);
  return scale;
}
