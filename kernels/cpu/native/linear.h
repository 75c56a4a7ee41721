// Linear layers and MLPs, with the norm before them and the residual after.
#pragma once

#include "operands.h"
#include "product.h"

enum Activation : long { GELU, GELU_TANH, GATED_SILU };

void project(Pool& pool, const auto& a, long rows, const Linear& layer, const float* residual,
             float* out) {
  multiply(
      pool, a, rows, layer,
      [=, width = layer.outputs](long row, long panel, Floats left, Floats right) {
        auto put = [&](long column, Floats sums) {
          long at = row * width + column;
          if (residual) sums += load_first(residual + at, width - column);
          store_first(out + at, width - column, sums);
        };
        put(panel * PANEL, left);
        put(panel * PANEL + LANES, right);
      },
      [=, width = layer.outputs](long row, long panel) {
        prefetch(out + row * width + panel * PANEL, PANEL * sizeof(float));
        if (residual) prefetch(residual + row * width + panel * PANEL, PANEL * sizeof(float));
      });
}

inline Floats times_sigmoid(Floats x, Floats of) { return x / (1 + exp2(of * -LOG2_E)); }

inline Floats gelu(Floats x, Activation kind) {
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  if (kind == GELU_TANH)
    return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
  for (int lane = 0; lane < LANES; lane++) x[lane] *= std::erfc(x[lane] * -0.707106781f) / 2;
  return x;
}

// Calls put(row, index, values) with each of a row's `vectors` vectors of an MLP's hidden layer.
void activate(Pool& pool, const auto& a, long rows, const Linear& up, Activation kind, long vectors,
              auto put) {
  multiply(
      pool, a, rows, up,
      [=](long row, long panel, Floats left, Floats right) {
        if (kind == GATED_SILU) return put(row, panel, times_sigmoid(left, left) * right);
        put(row, 2 * panel, gelu(left, kind));
        if (2 * panel + 1 < vectors) put(row, 2 * panel + 1, gelu(right, kind));
      },
      [](long, long) {});
}

// The rows that go into a layer and come out of it.
struct Flow {
  float* out;
  const float *x, *residual;

  Flow from(long row, long inputs, long outputs) const {
    return {out + row * outputs, x + row * inputs, residual ? residual + row * outputs : nullptr};
  }
};

struct LinearOp {
  Flow flow;
  Norm norm;
  Linear layer;

  void run(Workshop& shop, long all_rows, Part part) const {
    auto [first, rows] = part.of(all_rows);
    auto [out, x, residual] = flow.from(first, layer.inputs, layer.outputs);
#ifdef __AVX512F__
    if (layer.format == TWINS)
      return project(shop.pool, to_bytes(shop, x, rows, layer.inputs, norm), rows, layer, residual,
                     out);
#endif
    project(shop.pool, to_operands(shop, x, rows, layer.inputs, norm), rows, layer, residual, out);
  }
};

struct MlpOp {
  Flow flow;
  Norm norm;
  Linear up, down;
  Activation activation;

  void run(Workshop& shop, long all_rows, Part part) const {
    auto [first, rows] = part.of(all_rows);
    auto [out, x, residual] = flow.from(first, up.inputs, down.outputs);
    long vectors = ceil_div(down.inputs, LANES);
#ifdef __AVX512F__
    if (up.format == TWINS) {  // a row's scale is only known once all of it is there
      float* hidden = shop.more_scratch.take<float>(rows * vectors * LANES);
      activate(shop.pool, to_bytes(shop, x, rows, up.inputs, norm), rows, up, activation, vectors,
               [=](long row, long i, Floats some) {
                 store(hidden + (row * vectors + i) * LANES, some);
               });
      ByteOperands bytes = to_bytes(shop, hidden, rows, vectors * LANES, Norm{});
      return project(shop.pool, bytes, rows, down, residual, out);
    }
#endif
    Operands<> a = to_operands(shop, x, rows, up.inputs, norm);
    Operands<> hidden{shop.more_scratch.take<Operand>(a.size(rows, down.inputs)), vectors,
                      a.height};
    activate(shop.pool, a, rows, up, activation, vectors,
             [=](long row, long i, Floats some) { store_operands(hidden.at(row, i), some); });
    project(shop.pool, hidden, rows, down, residual, out);
  }
};
