// Linear layers and MLPs, with the norm before them and the residual after.
#pragma once

#include "norm.h"
#include "tile.h"
#include "workshop.h"

struct Linear {
  const Bf16* weight;  // [panel][step][2][BLOCK]; when gated, a gate's block and then its value's
  const float* bias;   // [panel][PANEL], or null
  long inputs, outputs;

  long steps() const { return ceil_div(inputs, LANES); }
  const Bf16* panel(long index) const { return weight + index * steps() * 2 * BLOCK; }
};

enum Activation : long { GELU, GELU_TANH, GATED_SILU };

constexpr long OPERAND_BYTES_IN_L2 = 384 << 10;
constexpr long STREAM_AHEAD_BYTES = 1 << 10;
constexpr long STEP_BYTES = 2 * BLOCK * sizeof(Bf16);  // of one panel

inline Operands to_operands(Workshop& shop, const float* x, long rows, long width,
                            const Norm& norm) {
  long even_height = ceil_div(rows, ceil_div(rows, TILE_ROWS));  // a low tile runs at half speed
  Operand* room = shop.scratch.take<Operand>(Operands::size(rows, width));
  Operands a{room, ceil_div(width, LANES), even_height};
  shop.pool.run_rows(rows, 2 * TILE_ROWS, [&](long row) {
    const float* values = x + row * width;
    Operand* first = a.at(row);
    auto put = [&](long i, Floats some) { store_operands(first + i * TILE_ROWS, some); };
    if (!norm.weight)
      for (long i = 0; i < width; i += LANES) put(i, load_first(values + i, width - i));
    else
      for (long piece = 0; piece < width; piece += norm.width)
        norm.apply(values + piece, [&](long i, Floats some) { put(piece + i, some); });
  });
  return a;
}

// Few rows wait on memory and on their own sums, so they take two panels at once.
void multiply_few(Pool& pool, Operands a, long rows, const Linear& layer, auto finish) {
  long panels = ceil_div(layer.outputs, PANEL), half = ceil_div(panels, 2);
  pool.run(half, [&](long panel) {
    long other = std::min(panel + half, panels - 1);
    auto blocks = [weights = std::array{layer.panel(panel), layer.panel(other)}](long step) {
      const Bf16 *first = weights[0] + 2 * step * BLOCK, *second = weights[1] + 2 * step * BLOCK;
      prefetch((const char*)first + STREAM_AHEAD_BYTES, STEP_BYTES);
      prefetch((const char*)second + STREAM_AHEAD_BYTES, STEP_BYTES);
      return Blocks<4>{first, first + BLOCK, second, second + BLOCK};
    };
    Floats sums[WIDE_TILE_ROWS][4];
    multiply_tile(rows, a.values, a.steps, blocks, reinterpret_cast<float*>(sums), 2 * PANEL);
    for (long row = 0; row < rows; row++) {
      finish(row, panel, sums[row]);
      if (other == panel + half) finish(row, other, sums[row] + 2);
    }
  });
}

// A band of operands stays in the cache while the panels go by.
void multiply_many(Pool& pool, Operands a, long rows, const Linear& layer, auto finish) {
  long panels = ceil_div(layer.outputs, PANEL), tiles = ceil_div(rows, a.height);
  long operand_bytes = Operands::size(rows, layer.inputs) * sizeof(Operand);
  long bands = std::min(tiles, ceil_div(operand_bytes, OPERAND_BYTES_IN_L2));
  pool.run(bands * panels, [&](long task) {
    long band = task / panels, panel = task % panels;
    long first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
    const Bf16* weights = layer.panel(panel);
    // The band's tiles fetch the next panel between them. A lone tile looks less far ahead.
    long fetch_bytes = round_up(ceil_div(STEP_BYTES, count), CACHE_LINE);
    auto ahead = (const char*)weights + (count > 1 ? a.steps * STEP_BYTES : 2 * STREAM_AHEAD_BYTES);
    for (long tile = first; tile < first + count; tile++, ahead += a.steps * fetch_bytes) {
      long top = tile * a.height, height = std::min(a.height, rows - top);
      auto blocks = [=](long step) {
        prefetch(ahead + step * fetch_bytes, fetch_bytes);
        return Blocks<2>{weights + 2 * step * BLOCK, weights + (2 * step + 1) * BLOCK};
      };
      Floats sums[TILE_ROWS][2];
      multiply_tile(height, a.at(top), a.steps, blocks, reinterpret_cast<float*>(sums), PANEL);
      for (long row = 0; row < height; row++) finish(top + row, panel, sums[row]);
    }
  });
}

// Calls put(row, panel, left, right) with each row's two vectors of each panel of the result.
void multiply(Pool& pool, Operands a, long rows, const Linear& layer, auto put) {
  auto finish = [=, bias = layer.bias](long row, long panel, const Floats* sums) {
    if (!bias) return put(row, panel, sums[0], sums[1]);
    const float* own = bias + panel * PANEL;
    put(row, panel, sums[0] + load(own), sums[1] + load(own + LANES));
  };
  if (rows <= WIDE_TILE_ROWS) return multiply_few(pool, a, rows, layer, finish);
  multiply_many(pool, a, rows, layer, finish);
}

inline void project(Pool& pool, Operands a, long rows, const Linear& layer, const float* residual,
                    float* out) {
  multiply(pool, a, rows, layer,
           [=, width = layer.outputs](long row, long panel, Floats left, Floats right) {
             auto put = [&](long column, Floats sums) {
               long at = row * width + column;
               if (residual) sums += load_first(residual + at, width - column);
               store_first(out + at, width - column, sums);
             };
             put(panel * PANEL, left);
             put(panel * PANEL + LANES, right);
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

struct LinearOp {
  float* out;
  const float *x, *residual;
  Norm norm;
  Linear layer;

  void run(Workshop& shop, long rows) const {
    project(shop.pool, to_operands(shop, x, rows, layer.inputs, norm), rows, layer, residual, out);
  }
};

struct MlpOp {
  float* out;
  const float *x, *residual;
  Norm norm;
  Linear up, down;
  Activation activation;

  void run(Workshop& shop, long rows) const {
    Operands a = to_operands(shop, x, rows, up.inputs, norm);
    Operands hidden{shop.more_scratch.take<Operand>(Operands::size(rows, down.inputs)),
                    down.steps(), a.height};
    multiply(shop.pool, a, rows, up,
             [=, kind = activation](long row, long panel, Floats left, Floats right) {
               if (kind == GATED_SILU)
                 return store_operands(hidden.at(row, panel), times_sigmoid(left, left) * right);
               store_operands(hidden.at(row, 2 * panel), gelu(left, kind));
               if (2 * panel + 1 < hidden.steps)
                 store_operands(hidden.at(row, 2 * panel + 1), gelu(right, kind));
             });
    project(shop.pool, hidden, rows, down, residual, out);
  }
};
