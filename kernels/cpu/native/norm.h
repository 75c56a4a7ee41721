// LayerNorm if there is a bias, and RMSNorm otherwise.
#pragma once

#include "vector.h"

struct Norm {
  const float *weight, *bias;
  long width;
  double eps;

  // Calls put(index, values) for each vector of the normalised row. Lanes past the width are zero.
  void apply(const float* x, auto put) const {
    float mean = bias ? sum(x, 0, [](Floats vec) { return vec; }) / width : 0;
    float variance = sum(x, mean, [](Floats vec) { return vec * vec; }) / width;
    float scale = 1 / std::sqrt(variance + float(eps));
    for (long i = 0; i < width; i += LANES) {
      auto vec = [=, left = width - i](const float* from) { return load_up_to(from + i, left); };
      put(i, fma((vec(x) - mean) * scale, vec(weight), bias ? vec(bias) : Floats{}));
    }
  }

  // Normalises `x` into `buffer`, which takes whole vectors. Without a weight it returns `x`.
  const float* applied(const float* x, float* buffer) const {
    if (!weight) return x;
    apply(x, [=](long i, Floats vec) { store(buffer + i, vec); });
    return buffer;
  }

  // Returns the sum of term(x - mean). Four accumulators hide the latency of the additions.
  float sum(const float* x, float mean, auto term) const {
    Floats sums[4] = {};
    long i = 0;
    for (; i + 4 * LANES <= width; i += 4 * LANES)
      for (int n = 0; n < 4; n++) sums[n] += term(load(x + i + n * LANES) - mean);
    for (; i < width; i += LANES)
      sums[0] += first_lanes(width - i) ? term(load_first(x + i, width - i) - mean) : Floats{};
    return reduce_sum(sums[0] + sums[1] + (sums[2] + sums[3]));
  }
};
