// LayerNorm with a bias, RMSNorm without.
#pragma once

#include "vector.h"

struct Norm {
  const float *weight, *bias;
  long width;
  double eps;

  // Calls put(index, values) for each vector of the result. Lanes past the width are zero.
  void apply(const float* x, auto put) const {
    float mean = bias ? sum(x, 0, [](Floats some) { return some; }) / width : 0;
    float variance = sum(x, mean, [](Floats some) { return some * some; }) / width;
    float scale = 1 / std::sqrt(variance + float(eps));
    for (long i = 0; i < width; i += LANES) {
      auto some = [=, left = width - i](const float* values) {
        return left >= LANES ? load(values + i) : load_first(values + i, left);
      };
      put(i, fma((some(x) - mean) * scale, some(weight), bias ? some(bias) : Floats{}));
    }
  }

  // Four sums at once, since each addition waits for the last.
  float sum(const float* x, float mean, auto term) const {
    Floats sums[4] = {};
    long i = 0;
    for (; i + 4 * LANES <= width; i += 4 * LANES)
      for (int n = 0; n < 4; n++) sums[n] += term(load(x + i + n * LANES) - mean);
    for (; i < width; i += LANES)
      sums[0] += first_lanes(width - i) ? term(load_first(x + i, width - i) - mean) : Floats{};
    return lane_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
  }
};
