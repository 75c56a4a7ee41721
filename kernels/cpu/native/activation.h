// The activation functions.
#pragma once

#include "vector.h"

// In the order of `Activation` in kernels/layers.py.
enum Activation : long { GELU, GELU_TANH, GATED_SILU, QUICK_GELU, GATED_GELU_TANH };

inline bool is_gated(Activation kind) { return kind == GATED_SILU || kind == GATED_GELU_TANH; }

// Returns x * sigmoid(y).
inline Floats times_sigmoid(Floats x, Floats y) { return x / (1 + exp2(y * -LOG2_E)); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
inline Floats gelu_tanh(Floats x) {
  return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

[[gnu::noinline]] inline Floats exact_gelu(Floats x) {
  for (int lane = 0; lane < LANES; lane++) x[lane] *= std::erfc(x[lane] * -0.707106781f) / 2;
  return x;
}

// Applies an activation function. For a gated one, `x` is the gate.
[[gnu::always_inline]] inline Floats activate(Floats x, Activation kind) {
  if (kind == GATED_SILU) return times_sigmoid(x, x);
  if (kind == QUICK_GELU) return times_sigmoid(x, x * 1.702f);
  return kind == GELU ? exact_gelu(x) : gelu_tanh(x);
}
