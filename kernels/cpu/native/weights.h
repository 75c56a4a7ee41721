// The passes over a layer's weights at the start: see equalization.py and packing.py.
#pragma once

#include "operands.h"

// The usual size of the weights that are not zero. A few outliers hardly move it.
inline float geometric_mean(const Bf16* weights, long count) {
  constexpr int SMALLEST_NORMAL = 0x80;
  uint32_t logarithms = 0, nonzero = 0;  // a float's bits are close to its logarithm
  for (long i = 0; i < count; i++) {
    uint16_t size = weights[i] & 0x7fff, counts = size >= SMALLEST_NORMAL;
    logarithms += uint16_t(size * counts), nonzero += counts;
  }
  return nonzero ? widen(logarithms / nonzero) : 1;
}

// Adds the squares of some rows to `sums`, after dividing each row by its usual size.
inline void add_squares(const Bf16* weights, long rows, long inputs, float* sums) {
  for (const Bf16* row = weights; row < weights + rows * inputs; row += inputs) {
    float shrink = 1 / geometric_mean(row, inputs);
    for (long i = 0; i < inputs; i++) {
      float weight = widen(row[i]) * shrink;
      sums[i] += weight * weight;
    }
  }
}

// Rounds a row of finite weights, times `factors` if given, and pads it with zeros to whole groups.
// Its scale is a power of two, so only the weights far below the row's size lose any bits.
inline Bf16 round_row(const Bf16* row, long inputs, const float* factors, int16_t* out) {
  constexpr float LENGTH = 65400, LARGEST = 32700;  // of a group and of a weight: see scale_of
  constexpr float LEAST_SCALE = 1e-20f;             // the squares of smaller weights underflow
  constexpr long GROUP = Int16Block::TERMS;
  long padded = round_up(inputs, GROUP);
  Floats vectors[padded / LANES], highest = {};
  float *values = reinterpret_cast<float*>(vectors), least = LEAST_SCALE;
  for (long i = 0; i < inputs; i++) values[i] = widen(row[i]) * (factors ? factors[i] : 1);
  std::fill(values + inputs, values + padded, 0.f);
  for (long i = 0; i < padded; i += GROUP)
    least = std::max(least, scale_for_length(vectors + i / LANES, GROUP / LANES, LENGTH));
  for (Floats some : vectors) highest = max(highest, abs(some));
  least = std::max(least, lane_max(highest) / LARGEST);
  // Rounded up to a power of two.
  Bf16 scale = (std::bit_cast<uint32_t>(least) + 0x7fffff) >> 23 << 7;
  Floats shrink = splat(1 / widen(scale));
  for (long i = 0; i < padded; i += LANES) store_rounded(out + i, vectors[i / LANES] * shrink);
  return scale;
}
