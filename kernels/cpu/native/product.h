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
constexpr long STREAM_AHEAD_BYTES = 4 << 10;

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

  void fetch_scales(unsigned long step) const {
    if (IS_INT8) prefetch(scales + (step * LANES / INT8_GROUP + 8) * PANEL, 1);
  }

  // The blocks for many tiles, which share the cost of widening int8 into `room`.
  auto shared(long steps, Operand* room) const {
    if constexpr (IS_INT8) {
      for (long i = 0; i < 2 * steps; i++) {
        Int8Block narrow = block(i / 2, i % 2);
        fetch_scales(i / 2);
#pragma GCC unroll 8
        for (int term = 0; term < LANES; term += 2) widen_two_terms(narrow, term, room + i * BLOCK);
      }
      return static_cast<const Operand*>(room);
    } else {
      return weights;
    }
  }
};

// For a lone tile, which reads each weight once. Its fetches are spread over the terms.
template <class Weight, int COUNT>
struct Streams {
  Panel<Weight> panels[COUNT];

  auto operator()(long step) const {
    Blocks<2 * COUNT, decltype(panels[0].block(0, 0))> blocks;
#pragma GCC unroll 4
    for (int i = 0; i < 2 * COUNT; i++) blocks[i] = panels[i / 2].block(step, i % 2);
    for (auto& panel : panels) panel.fetch_scales(step);
    return blocks;
  }

  void fetch(long step, int term) const {
    constexpr long TERM_BYTES = PANEL * sizeof(Weight);
    if (term * TERM_BYTES % CACHE_LINE) return;
    for (auto& panel : panels) {
      const char* now = (const char*)panel.weights + (step * LANES + term) * TERM_BYTES;
      prefetch(now + STREAM_AHEAD_BYTES, 2 * TERM_BYTES);
    }
  }
};

// For one of a band's tiles, which fetch the next panel between them.
template <class Weight>
struct SharedPanel {
  const Weight* blocks;
  const char* ahead;
  long fetch_bytes;  // in each step

  auto operator()(long step) const {
    prefetch(ahead + step * fetch_bytes, fetch_bytes);
    return std::array{blocks + 2 * step * BLOCK, blocks + (2 * step + 1) * BLOCK};
  }
};

// Very few rows wait on their own sums as well as on memory, so they take two panels at once.
template <class Weight>
void multiply_few(Pool& pool, const auto& a, long rows, const Linear& layer, auto finish) {
  long panels = layer.panels(), half = ceil_div(panels, 2);
  if (rows > WIDE_TILE_ROWS)
    return pool.run(panels, [&](long panel) {
      Floats sums[TILE_ROWS][2];
      Streams<Weight, 1> blocks{{{layer, panel}}};
      multiply_tile(rows, a.values, a.steps, blocks, reinterpret_cast<float*>(sums), PANEL);
      for (long row = 0; row < rows; row++) finish(row, panel, sums[row]);
    });
  pool.run(half, [&](long panel) {
    long other = std::min(panel + half, panels - 1);
    Streams<Weight, 2> blocks{{{layer, panel}, {layer, other}}};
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
void multiply_many(Pool& pool, const auto& a, long rows, const Linear& layer, auto finish,
                   auto expect) {
  long panels = layer.panels(), tiles = ceil_div(rows, a.height);
  long operand_bytes = a.size(rows, a.steps * LANES) * sizeof(*a.values);
  long bands = std::min(tiles, ceil_div(operand_bytes, OPERAND_BYTES_IN_L2));
  pool.run(bands * panels, [&](long task) {
    long band = task / panels, panel = task % panels;
    long first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
    constexpr long STEP_BYTES = Panel<Weight>::STEP_BYTES;
    alignas(CACHE_LINE) Operand room[Panel<Weight>::IS_INT8 ? a.steps * 2 * BLOCK : 1];
    SharedPanel blocks{Panel<Weight>(layer, panel).shared(a.steps, room),
                       (const char*)Panel<Weight>(layer, panel + 1).weights,
                       round_up(ceil_div(STEP_BYTES, count), CACHE_LINE)};
    for (long tile = first; tile < first + count; tile++) {
      long top = tile * a.height, height = std::min(a.height, rows - top);
      Floats sums[TILE_ROWS][2];
      for (long row = 0; row < height; row++) expect(top + row, panel);
      multiply_tile(height, a.at(top), a.steps, blocks, reinterpret_cast<float*>(sums), PANEL);
      for (long row = 0; row < height; row++) finish(top + row, panel, sums[row]);
      blocks.ahead += a.steps * blocks.fetch_bytes;
    }
  });
}

template <class Weight>
void multiply_as(Pool& pool, const auto& a, long rows, const Linear& layer, auto put, auto expect) {
  auto finish = [=, bias = layer.bias, scales = layer.scales](long row, long panel, Floats* sums) {
    auto whole = [&](int half) {
      Floats x = a.restore(row, sums[half]);
      if constexpr (std::is_same_v<Weight, Twins>) x *= load_term(scales + panel * PANEL, half);
      return bias ? x + load(bias + panel * PANEL + half * LANES) : x;
    };
    put(row, panel, whole(0), whole(1));
  };
  if (rows <= TILE_ROWS) return multiply_few<Weight>(pool, a, rows, layer, finish);
  multiply_many<Weight>(pool, a, rows, layer, finish, expect);
}

// Calls put(row, panel, left, right) with each row's two vectors of each panel of the result.
// A while before, it may call expect(row, panel), to fetch the memory that `put` will need.
void multiply(Pool& pool, const auto& a, long rows, const Linear& layer, auto put, auto expect) {
  if constexpr (std::is_same_v<decltype(a.values), Twins*>)
    multiply_as<Twins>(pool, a, rows, layer, put, expect);
  else if (layer.format == INT8)
    multiply_as<int8_t>(pool, a, rows, layer, put, expect);
  else
    multiply_as<Bf16>(pool, a, rows, layer, put, expect);
}
