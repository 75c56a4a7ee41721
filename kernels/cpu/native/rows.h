// The small ops, which treat each row alone.
#pragma once

#include "product.h"

constexpr long ROWS_PER_TASK = 32;

struct EmbedOp {
  float* out;
  const int32_t* ids;
  const float *shares, *residual;
  long mixed;
  Linear table;

  void run(Workshop& shop, long rows) const {
    long width = table.inputs;
    shop.pool.run_rows(rows, ROWS_PER_TASK, [&](long row) {
      float* sums = out + row * width;
      for (long i = 0; i < width; i++) sums[i] = residual ? residual[row * width + i] : 0;
      for (long at = row * mixed; at < (row + 1) * mixed; at++) {
        if (shares[at] == 0) continue;
        for (long i = 0; i < width; i++) sums[i] += shares[at] * value(ids[at], i);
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

  void run(Workshop& shop, long rows) const {
    shop.pool.run_rows(rows, ROWS_PER_TASK, [&](long row) {
      for (long i = row * width; i < (row + 1) * width; i++) out[i] = x[i] + y[i];
    });
  }
};

struct GatherRowsOp {
  float* out;
  const float* x;
  const int32_t* indices;
  long width;

  void run(Workshop& shop, long rows) const {
    shop.pool.run_rows(rows, ROWS_PER_TASK, [&](long row) {
      std::copy_n(x + indices[row] * width, width, out + row * width);
    });
  }
};

struct RotationsOp {
  float* out;
  const int32_t* positions;
  long axis_count;
  const float* frequencies;
  const int32_t* axes;
  double scale;
  long half;

  void run(Workshop& shop, long rows) const {
    shop.pool.run_rows(rows, ROWS_PER_TASK, [&](long row) {
      for (long i = 0; i < half; i++) {
        float angle = positions[row * axis_count + axes[i]] * frequencies[i];
        out[2 * row * half + i] = std::cos(angle) * float(scale);
        out[(2 * row + 1) * half + i] = std::sin(angle) * float(scale);
      }
    });
  }
};
