// The small ops that process each row independently: embedding, addition, gather and RoPE tables.
#pragma once

#include "matmul.h"

constexpr long ROWS_PER_TASK = 32;

// Looks up rows of a packed table, and sums them weighted by `coefficients`.
struct EmbedOp {
  float* out;
  const int32_t* ids;
  const float *coefficients, *residual;
  long ids_per_row;
  double scale;  // multiplies the coefficients
  Linear table;

  void run(Context& ctx, long rows) const {
    long width = table.inputs;
    for_each_row(ctx, rows, ids_per_row * width, [&](long row) {
      float* sums = out + row * width;
      for (long i = 0; i < width; i++) sums[i] = residual ? residual[row * width + i] : 0;
      for (long at = row * ids_per_row; at < (row + 1) * ids_per_row; at++) {
        if (coefficients[at] == 0) continue;
        float coefficient = coefficients[at] * float(scale);
        for (long i = 0; i < width; i++) sums[i] += coefficient * value(ids[at], i);
      }
    });
  }

  float value(long id, long i) const {
    float stored = with_weight_type(table.format, [&]<class Weight>(Weight) {
      return Panel<Weight>(table, id / PANEL).value(i, id % PANEL);
    });
    return table.input_scales ? stored * table.input_scales[i] : stored;
  }
};

struct AddOp {
  float* out;
  const float *x, *y;
  long width;

  void run(Context& ctx, long rows) const {
    for_each_row(ctx, rows, width, [&](long row) {
      for (long i = row * width; i < (row + 1) * width; i++) out[i] = x[i] + y[i];
    });
  }
};

struct GatherRowsOp {
  float* out;
  const float* x;
  const int32_t* indices;
  long width;

  void run(Context& ctx, long rows) const {
    for_each_row(ctx, rows, width, [&](long row) {
      std::copy_n(x + indices[row] * width, width, out + row * width);
    });
  }
};

// Computes each row's RoPE cosines and sines. `axes` gives the M-RoPE axis of each frequency.
struct RotationsOp {
  float* out;
  const int32_t* positions;
  long axis_count;
  const float* frequencies;
  const int32_t* axes;
  double scale;
  long half;

  void run(Context& ctx, long rows) const {
    ctx.pool.run_rows(rows, ROWS_PER_TASK, [&](long row) {
      for (long i = 0; i < half; i++) {
        float angle = positions[row * axis_count + axes[i]] * frequencies[i];
        out[2 * row * half + i] = std::cos(angle) * float(scale);
        out[(2 * row + 1) * half + i] = std::sin(angle) * float(scale);
      }
    });
  }
};
