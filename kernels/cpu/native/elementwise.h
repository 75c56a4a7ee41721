// The ops that make one pass over the activations: norms, gates, caps, pooling and column copies.
#pragma once

#include "activation.h"
#include "context.h"
#include "norm.h"

// Stores function(x) for `count` values. Threads may share a row, such as one token's logits.
void map_values(Context& ctx, const float* x, long count, float* out, auto function) {
  ctx.pool.run(ceil_div(count, VALUES_PER_TASK), [=](long task) {
    long end = std::min(count, (task + 1) * VALUES_PER_TASK);
    for (long i = task * VALUES_PER_TASK; i < end; i += LANES)
      store_first(out + i, end - i, function(load_up_to(x + i, end - i)));
  });
}

// Computes (residual + norm(x)) * scale. A norm narrower than the rows is applied in groups.
struct NormalizeOp {
  float* out;
  const float *x, *residual;
  long width;
  Norm norm;
  double scale;

  void run(Context& ctx, long rows) const {
    for_each_row(ctx, rows * (width / norm.width), norm.width, [*this](long group) {
      long first = group * norm.width;
      norm.apply(x + first, [&](long i, Floats vec) {
        prefetch(x + first + norm.width + i, 1);
        if (residual) vec += load_up_to(residual + first + i, norm.width - i);
        store_first(out + first + i, norm.width - i, vec * float(scale));
      });
    });
  }
};

// Computes residual + x * activation(gate). The gate is as wide as x, or one column.
struct GateOp {
  // In the order of `GateActivation` in kernels/layers.py.
  enum Kind : long { SIGMOID, GELU_TANH };

  float* out;
  const float *x, *gate, *residual;
  long width, gate_width;
  Kind kind;

  void run(Context& ctx, long rows) const {
    for_each_row(ctx, rows, width, [*this](long row) {
      for (long i = 0; i < width; i += LANES) {
        auto vec = [&](const float* from) { return load_up_to(from + row * width + i, width - i); };
        Floats gates = gate_width == 1 ? splat(gate[row]) : vec(gate);
        Floats gated = kind == SIGMOID ? times_sigmoid(vec(x), gates) : vec(x) * gelu_tanh(gates);
        store_first(out + row * width + i, width - i, residual ? gated + vec(residual) : gated);
      }
    });
  }
};

// Computes cap * tanh(x / cap).
struct SoftCapOp {
  float* out;
  const float* x;
  long width;
  double cap;

  void run(Context& ctx, long rows) const {
    float limit = cap, slope = 2 / cap;
    // tanh(u) is 2 * sigmoid(2u) - 1.
    map_values(ctx, x, rows * width, out,
               [=](Floats vec) { return times_sigmoid(splat(2 * limit), vec * slope) - limit; });
  }
};

struct ClampOp {
  float* out;
  const float *x, *bounds;
  long width;

  void run(Context& ctx, long rows) const {
    map_values(ctx, x, rows * width, out, [this](Floats vec) { return clamp_to(bounds, vec); });
  }
};

// Computes mean * scale + shift for each `size` consecutive rows.
struct AveragePoolOp {
  float* out;
  const float *x, *scale, *shift;
  long width, size;

  void run(Context& ctx, long rows) const {
    for_each_row(ctx, rows, size * width, [*this](long row) {
      for (long i = 0; i < width; i += LANES) {
        auto vec = [&](const float* from) { return load_up_to(from + i, width - i); };
        Floats sum = {};
        for (long n = row * size; n < (row + 1) * size; n++) sum += vec(x + n * width);
        store_first(out + row * width + i, width - i, sum / float(size) * vec(scale) + vec(shift));
      }
    });
  }
};

// Copies `width` columns of x, from column `start`.
struct ColumnsOp {
  float* out;
  const float* x;
  long x_width, start, width;

  void run(Context& ctx, long rows) const {
    for_each_row(ctx, rows, width, [*this](long row) {
      std::copy_n(x + row * x_width + start, width, out + row * width);
    });
  }
};

// Joins the parts' columns.
struct ConcatOp {
  static constexpr long MAX_PARTS = 8;

  float* out;
  long width;
  struct {
    const float* x;
    long width;
  } parts[MAX_PARTS];  // the unused ones are zero

  void run(Context& ctx, long rows) const {
    for_each_row(ctx, rows, width, [this](long row) {
      float* to = out + row * width;
      for (auto& part : parts)
        if (part.x) to = std::copy_n(part.x + row * part.width, part.width, to);
    });
  }
};
