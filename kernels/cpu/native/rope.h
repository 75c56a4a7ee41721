// Rotary position embedding (RoPE) of one head.
#pragma once

#include "kv_layout.h"
#include "norm.h"

// Applies RoPE, rotating element i with element i + head_dim / 2. `rotation` holds the cosines and
// then the sines. `out` must not overlap `x`.
inline void rotate(const float* x, const float* rotation, long head_dim, float* out) {
  long half = head_dim / 2;
  for (long first = 0; first < half; first += LANES) {
    // If `half` is no multiple of LANES, the last vector is moved back to overlap the previous one.
    // That is faster than a masked load.
    long i = std::max(0L, std::min(first, half - LANES));
    auto vec = [&](const float* values) { return load_step(values + i, 0, half - i); };
    Floats low = vec(x), high = vec(x + half), cos = vec(rotation), sin = vec(rotation + half);
    store_first(out + i, half - i, low * cos - high * sin);
    store_first(out + half + i, half - i, high * cos + low * sin);
  }
}

// Applies the optional norm to a head, and then RoPE to its first `rotary_dim` channels.
inline void norm_and_rotate(const float* x, long head_dim, const Norm& norm, const float* rotation,
                            long rotary_dim, float* out) {
  float buffer[MAX_HEAD_DIM];
  const float* normed = norm.applied(x, buffer);
  rotate(normed, rotation, rotary_dim, out);
  std::copy(normed + rotary_dim, normed + head_dim, out + rotary_dim);
}
