// LayerNorm with a bias, RMSNorm without.
#pragma once

#include "vector.h"

struct Norm {
  const float *weight, *bias;
  long width;
  double eps;

  // Calls put(index, values) for each vector of the result. Lanes past the width are zero.
  void apply(const float* x, auto put) const {
    Floats sums = {}, squares = {};
    if (bias)
      for (long i = 0; i < width; i += LANES) sums += load_first(x + i, width - i);
    float mean = lane_sum(sums) / width;
    auto centred = [&](long i) {
      return first_lanes(width - i) ? load_first(x + i, width - i) - mean : Floats{};
    };
    for (long i = 0; i < width; i += LANES) squares = fma(centred(i), centred(i), squares);
    float scale = 1 / std::sqrt(lane_sum(squares) / width + float(eps));
    for (long i = 0; i < width; i += LANES) {
      Floats shift = bias ? load_first(bias + i, width - i) : Floats{};
      put(i, fma(centred(i) * scale, load_first(weight + i, width - i), shift));
    }
  }
};
