// Operands times a layer's weights, shared out between the threads.
#pragma once

#include "tile.h"
#include "workshop.h"

// int8 weights meet the usual operands, and Twins meet operands that are bytes too.
enum Format : long { BF16, INT8, TWINS };

constexpr long INT8_GROUP = 32;  // terms that share a scale

struct Linear {
  const void* weight;  // [panel][step][2][BLOCK]; when gated, a gate's block and then its value's
  const float* bias;   // [panel][PANEL], or null
  long inputs, outputs;
  const Bf16* scales;  // [panel][group][column][2]. Twins have one group.
  Format format;

  long panels() const { return ceil_div(outputs, PANEL); }
};

constexpr long OPERAND_BYTES_IN_L2 = 384 << 10;
constexpr long STREAM_AHEAD_BYTES = 1 << 10;

template <class Weight>
struct Panel {
  static constexpr bool IS_INT8 = std::is_same_v<Weight, int8_t>;
  static constexpr long STEP_BYTES = 2 * BLOCK * sizeof(Weight);
  const Weight* weights;
  const Bf16* scales = nullptr;

  Panel(const Linear& layer, long index) {
    long groups = ceil_div(layer.inputs, INT8_GROUP), steps = groups * INT8_GROUP / LANES;
    if (!IS_INT8) steps = ceil_div(layer.inputs, std::is_same_v<Weight, Twins> ? 2 * LANES : LANES);
    weights = static_cast<const Weight*>(layer.weight) + index * steps * 2 * BLOCK;
    if (IS_INT8) scales = layer.scales + index * groups * PANEL;
  }

  auto block(unsigned long step, int half) const {
    const Weight* values = weights + (2 * step + half) * BLOCK;
    if constexpr (IS_INT8)
      return Int8Block{values, load_term(scales + step * LANES / INT8_GROUP * PANEL, half)};
    else
      return values;
  }

  void fetch(long step, long lead, long bytes) const {
    prefetch((const char*)weights + lead + step * bytes, bytes);
    if (IS_INT8) prefetch(scales + (step * LANES / INT8_GROUP + 8) * PANEL, 1);
  }
};

template <class Weight>
struct TwoPanels {
  Panel<Weight> a, b;

  auto operator()(long step) const {
    a.fetch(step, STREAM_AHEAD_BYTES, a.STEP_BYTES),
        b.fetch(step, STREAM_AHEAD_BYTES, b.STEP_BYTES);
    return std::array{a.block(step, 0), a.block(step, 1), b.block(step, 0), b.block(step, 1)};
  }
};

template <class Weight>
struct OnePanel {
  Panel<Weight> panel;
  long lead, fetch_bytes;  // in each step

  auto operator()(long step) const {
    panel.fetch(step, lead, fetch_bytes);
    return std::array{panel.block(step, 0), panel.block(step, 1)};
  }
};

// Few rows wait on memory and on their own sums, so they take two panels at once.
template <class Weight>
void multiply_few(Pool& pool, const auto& a, long rows, const Linear& layer, auto finish) {
  long panels = layer.panels(), half = ceil_div(panels, 2);
  pool.run(half, [&](long panel) {
    long other = std::min(panel + half, panels - 1);
    TwoPanels<Weight> blocks{{layer, panel}, {layer, other}};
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
    // The band's tiles fetch the next panel between them. A lone tile looks less far ahead.
    constexpr long STEP_BYTES = Panel<Weight>::STEP_BYTES;
    OnePanel<Weight> blocks{{layer, panel},
                            count > 1 ? a.steps * STEP_BYTES : 2 * STREAM_AHEAD_BYTES,
                            round_up(ceil_div(STEP_BYTES, count), CACHE_LINE)};
    for (long tile = first; tile < first + count; tile++) {
      long top = tile * a.height, height = std::min(a.height, rows - top);
      Floats sums[TILE_ROWS][2];
      multiply_tile(height, a.at(top), a.steps, blocks, reinterpret_cast<float*>(sums), PANEL);
      for (long row = 0; row < height; row++) finish(top + row, panel, sums[row]);
      blocks.lead += a.steps * blocks.fetch_bytes;
    }
  });
}

template <class Weight>
void multiply_as(Pool& pool, const auto& a, long rows, const Linear& layer, auto put) {
  auto finish = [=, bias = layer.bias, scales = layer.scales](long row, long panel, Floats* sums) {
    auto whole = [&](int half) {
      Floats x = a.restore(row, sums[half]);
      if constexpr (std::is_same_v<Weight, Twins>) x *= load_term(scales + panel * PANEL, half);
      return bias ? x + load(bias + panel * PANEL + half * LANES) : x;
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
