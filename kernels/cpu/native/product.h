// Operands times a layer's weights, shared out between the threads.
#pragma once

#include "tile.h"
#include "workshop.h"

// int8 weights meet the usual operands, and Twins meet operands that are bytes too.
enum Format : long { BF16, INT8, TWINS };

struct Linear {
  const void* weight;  // [panel][step][2][BLOCK]; when gated, a gate's block and then its value's
  const float* bias;   // [panel][PANEL], or null
  long inputs, outputs;
  const float* scales;  // like the bias, for weights that are integers
  Format format;

  long panels() const { return ceil_div(outputs, PANEL); }

  template <class Weight>
  const Weight* panel(long index, long steps) const {
    return static_cast<const Weight*>(weight) + index * steps * 2 * BLOCK;
  }
};

constexpr long OPERAND_BYTES_IN_L2 = 384 << 10;
constexpr long STREAM_AHEAD_BYTES = 1 << 10;

template <class Weight>
constexpr long STEP_BYTES = 2 * BLOCK * sizeof(Weight);  // of one panel

template <class Weight>
struct TwoPanels {
  const Weight *first, *second;

  Blocks<4, Weight> operator()(long step) const {
    const Weight *left = first + 2 * step * BLOCK, *right = second + 2 * step * BLOCK;
    prefetch((const char*)left + STREAM_AHEAD_BYTES, STEP_BYTES<Weight>);
    prefetch((const char*)right + STREAM_AHEAD_BYTES, STEP_BYTES<Weight>);
    return {left, left + BLOCK, right, right + BLOCK};
  }
};

template <class Weight>
struct OnePanel {
  const Weight* weights;
  const char* ahead;
  long fetch_bytes;  // in each step

  Blocks<2, Weight> operator()(long step) const {
    prefetch(ahead + step * fetch_bytes, fetch_bytes);
    return {weights + 2 * step * BLOCK, weights + (2 * step + 1) * BLOCK};
  }
};

// Few rows wait on memory and on their own sums, so they take two panels at once.
template <class Weight>
void multiply_few(Pool& pool, const auto& a, long rows, const Linear& layer, auto finish) {
  long panels = layer.panels(), half = ceil_div(panels, 2);
  pool.run(half, [&](long panel) {
    long other = std::min(panel + half, panels - 1);
    TwoPanels<Weight> blocks{layer.panel<Weight>(panel, a.steps),
                             layer.panel<Weight>(other, a.steps)};
    Floats sums[WIDE_TILE_ROWS][4];
    multiply_tile(rows, a.values, a.steps, blocks, reinterpret_cast<float*>(sums), 2 * PANEL);
    for (long row = 0; row < rows; row++) {
      finish(row, panel, sums[row]);
      if (other == panel + half) finish(row, other, sums[row] + 2);
    }
  });
}

// A band of operands stays in the cache while the panels go by.
template <class Weight>
void multiply_many(Pool& pool, const auto& a, long rows, const Linear& layer, auto finish) {
  long panels = layer.panels(), tiles = ceil_div(rows, a.height);
  long operand_bytes = a.size(rows, a.steps * LANES) * sizeof(*a.values);
  long bands = std::min(tiles, ceil_div(operand_bytes, OPERAND_BYTES_IN_L2));
  pool.run(bands * panels, [&](long task) {
    long band = task / panels, panel = task % panels;
    long first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
    const Weight* weights = layer.panel<Weight>(panel, a.steps);
    // The band's tiles fetch the next panel between them. A lone tile looks less far ahead.
    long lead = count > 1 ? a.steps * STEP_BYTES<Weight> : 2 * STREAM_AHEAD_BYTES;
    OnePanel<Weight> blocks{weights, (const char*)weights + lead,
                            round_up(ceil_div(STEP_BYTES<Weight>, count), CACHE_LINE)};
    for (long tile = first; tile < first + count; tile++) {
      long top = tile * a.height, height = std::min(a.height, rows - top);
      Floats sums[TILE_ROWS][2];
      multiply_tile(height, a.at(top), a.steps, blocks, reinterpret_cast<float*>(sums), PANEL);
      for (long row = 0; row < height; row++) finish(top + row, panel, sums[row]);
      blocks.ahead += a.steps * blocks.fetch_bytes;
    }
  });
}

template <class Weight>
void multiply_as(Pool& pool, const auto& a, long rows, const Linear& layer, auto put) {
  auto finish = [=, bias = layer.bias, scales = layer.scales](long row, long panel, Floats* sums) {
    auto whole = [&](int half) {
      Floats x = a.restore(row, sums[half]);
      long column = panel * PANEL + half * LANES;
      if constexpr (!std::is_same_v<Weight, Bf16>) x *= load(scales + column);
      return bias ? x + load(bias + column) : x;
    };
    put(row, panel, whole(0), whole(1));
  };
  if (rows <= WIDE_TILE_ROWS) return multiply_few<Weight>(pool, a, rows, layer, finish);
  multiply_many<Weight>(pool, a, rows, layer, finish);
}

// Calls put(row, panel, left, right) with each row's two vectors of each panel of the result.
void multiply(Pool& pool, const auto& a, long rows, const Linear& layer, auto put) {
  if constexpr (std::is_same_v<decltype(a.values), Twins*>)
    multiply_as<Twins>(pool, a, rows, layer, put);
  else if (layer.format == INT8)
    multiply_as<int8_t>(pool, a, rows, layer, put);
  else
    multiply_as<Bf16>(pool, a, rows, layer, put);
}
