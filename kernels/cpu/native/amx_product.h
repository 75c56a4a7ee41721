// Which tiles meet which panels, and on which thread, where the matrix unit holds the sums.
#pragma once

#include "amx.h"
#include "layer.h"
#include "workshop.h"

constexpr long OPERAND_BYTES_IN_L2 = 1 << 20;
constexpr long STREAM_AHEAD_BYTES = 256;  // in each plane
constexpr long PLANES = 16, TURN_BYTES = 2 * CACHE_LINE;

// A block's rows lie in planes of [panel][turn][half][CACHE_LINE]. Memory delivers so many
// streams a fifth faster than one.
template <class Weight>
struct Panel {
  static constexpr bool IS_BF16 = std::is_same_v<Weight, Bf16>;
  static constexpr long UNIT = IS_BF16 ? 2 : 4;  // a column's terms in one row of a block
  long turns, plane_bytes;
  const char* weights;
  const Bf16* scales = nullptr;

  Panel(const Linear& layer, long index)
      : turns(ceil_div(layer.inputs, PLANES * UNIT)),
        plane_bytes(layer.plane_bytes),
        weights(static_cast<const char*>(layer.weight) + index * turns * TURN_BYTES) {
    if (!IS_BF16) scales = layer.scales + index * turns * PANEL;
  }

  auto operator()(size_t step) const {
    const char* left = weights + step / DEPTH * TURN_BYTES;
    return std::array{left, left + CACHE_LINE};
  }

  float value(size_t term, size_t output) const {
    size_t turn = term / UNIT / PLANES, plane = term / UNIT % PLANES;
    const char* row = weights + plane * plane_bytes + turn * TURN_BYTES;
    Weight stored = reinterpret_cast<const Weight*>(row)[output * UNIT + term % UNIT];
    if constexpr (IS_BF16) return widen(stored);
    return stored * load_term(scales + turn * PANEL, output / LANES)[output % LANES];
  }
};

// A lone tile fetches just ahead of itself. Several that share a panel fetch the next between them.
struct Fetcher {
  const char* ahead;
  long plane_bytes, tiles, credit = 0;

  Fetcher(const auto& panel, long tiles)
      : ahead(panel.weights + (tiles > 1 ? panel.turns * TURN_BYTES : STREAM_AHEAD_BYTES)),
        plane_bytes(panel.plane_bytes),
        tiles(tiles) {}

  void turn() {
    for (credit += 2; credit >= tiles; credit -= tiles, ahead += CACHE_LINE)
#pragma GCC unroll 16
      for (long plane = 0; plane < PLANES; plane++) {
        const char* line = ahead + plane * plane_bytes;
        tiles > 1 ? prefetch<TO_L2>(line, 1) : prefetch(line, 1);
      }
  }
};

// Each tile's rows are finished while the next tile is multiplied.
void multiply_band(const auto& a, long first, long end, Panel<Bf16> panel, auto finish,
                   auto expect) {
  Fetcher fetcher(panel, ceil_div(end - first, TILE_ROWS));
  Floats sums[2 * TILE_ROWS][2];
  long rows_per_turn = ceil_div(TILE_ROWS, panel.turns), done = first, expected = first;
  auto finish_up_to = [&](long row) {
    for (; done < row; done++) finish(done, sums[done % std::size(sums)]);
  };
  for (long top = first; top < end; top += TILE_ROWS) {
    auto meanwhile = [&] {
      fetcher.turn();
      finish_up_to(std::min(top, done + rows_per_turn));
      long last = std::min({end, top + TILE_ROWS, expected + rows_per_turn});
      while (expected < last) expect(expected++);
    };
    multiply_tile(end - top, a.at(top), a.steps, {panel.plane_bytes, false}, panel, meanwhile,
                  sums[top % std::size(sums)]);
  }
  finish_up_to(end);
}

// The same sums as groups.h. Each group's are scaled while the next is multiplied.
void multiply_band(const auto& a, long first, long end, Panel<int8_t> panel, auto finish,
                   auto expect) {
  constexpr long HEIGHT = TILE_ROWS / 2;
  Fetcher fetcher(panel, ceil_div(end - first, HEIGHT));
  for (long top = first; top < end; top += HEIGHT) {
    long rows = std::min(HEIGHT, end - top), groups = panel.turns;
    Ints whole[2][HEIGHT][2][2];  // [group % 2][row][high, low][half]
    Floats sums[HEIGHT][2];
    for (long row = 0; row < rows; row++) sums[row][0] = sums[row][1] = Floats{}, expect(top + row);
    auto add = [&](long group) {
      const Bf16* both = panel.scales + group * PANEL;
      Floats scales[] = {load_term(both, 0), load_term(both, 1)};
      prefetch(both + 16 * PANEL, 1);
      for (long row = 0; row < rows; row++)
        for (int half = 0; half < 2; half++) {
          auto& [high, low] = whole[group % 2][row];
          Floats sum = __builtin_convertvector(high[half] * 256 + low[half], Floats);
          Floats own = splat(a.scales[(top + row) * groups + group]);
          sums[row][half] = fma(sum * scales[half], own, sums[row][half]);
        }
    };
    for (long group = 0; group < groups; group++) {
      auto meanwhile = [&] {
        fetcher.turn();
        if (group) add(group - 1);
      };
      multiply_tile(
          2 * rows, a.at(2 * top, DEPTH * group), DEPTH, {panel.plane_bytes, false},
          [&](long) { return panel(DEPTH * group); }, meanwhile, whole[group % 2]);
    }
    add(groups - 1);
    for (long row = 0; row < rows; row++) finish(top + row, sums[row]);
  }
}

// A band of operands stays in the cache while the panels go by.
template <class Weight>
void multiply_panels(Pool& pool, const auto& a, long rows, const Linear& layer, auto finish,
                     auto expect) {
  long panels = layer.panels(), tiles = ceil_div(rows, TILE_ROWS);
  long operand_bytes = a.size(rows, a.steps) * sizeof(*a.values) * TILE_ROWS / a.height;
  long bands = std::min(tiles, ceil_div(operand_bytes, OPERAND_BYTES_IN_L2));
  pool.run(bands * panels, [&](long task) {
    long band = task / panels, panel = task % panels;
    long first = tiles * band / bands * TILE_ROWS, end = tiles * (band + 1) / bands * TILE_ROWS;
    multiply_band(
        a, first, std::min(end, rows), Panel<Weight>(layer, panel),
        [=](long row, Floats* sums) { finish(row, panel, sums); },
        [=](long row) { expect(row, panel); });
  });
}
