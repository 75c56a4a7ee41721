// Which tiles meet which panels, and on which thread, where the matrix unit holds the sums.
#pragma once

#include "panel.h"
#include "tile.h"
#include "workshop.h"

#ifndef BAND
#define BAND 1024
#endif
#ifndef AHEAD
#define AHEAD 4
#endif
constexpr long OPERAND_BYTES_IN_L2 = BAND << 10;
constexpr long STREAM_AHEAD_BYTES = AHEAD << 10;

// Int8 weights as bfloat16. The unit waits for recent stores, so they are widened a little early.
struct Widener {
  static constexpr long SLOT = DEPTH * 2 * BLOCK, LEAD = 2, FEW_SLOTS = 4, MOST_SLOTS = 256;
  Panel<int8_t> panel;
  long groups;
  Bf16* room;
  size_t slots;  // a power of two
  long done = 0;

  Blocks<2> operator()(long step) {
    long group = step / DEPTH;
    if (!group && slots < size_t(groups)) done = 0;
    for (; done < std::min(group + 1 + LEAD, groups); done++) widen_group(done);
    return {slot(group), slot(group) + SLOT / 2};
  }

  Bf16* slot(long group) const { return room + (group & (slots - 1)) * SLOT; }

  void widen_group(long group) const {
    constexpr Ints TWICE = {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
    panel.fetch_scales(group);
    for (int half = 0; half < 2; half++) {
      auto [values, scales] = panel.block(group, half);
      Floats low = __builtin_shuffle(scales, TWICE), high = __builtin_shuffle(scales, TWICE + 8);
      Bf16* to = slot(group) + half * SLOT / 2;
#pragma GCC unroll 16
      for (int term = 0; term < Int8Block::TERMS; term += 2) {
        const int8_t* pair = values + term * PANEL;
        store_operands(to + term * LANES, to_floats(pair) * low, to_floats(pair + LANES) * high);
      }
    }
  }
};

// A band of operands stays in the cache while the panels go by. The vector units are free while a
// tile is multiplied, so between its steps they finish the rows of the tile before.
template <class Weight>
void multiply_panels(Pool& pool, const auto& a, long rows, const Linear& layer, auto finish,
                     auto expect) {
  constexpr long TURN_BYTES = DEPTH * LANES * Panel<Weight>::TERM_BYTES;
  long panels = layer.panels(), tiles = ceil_div(rows, TILE_ROWS), turns = a.steps / DEPTH;
  long operand_bytes = a.size(rows, a.steps) * sizeof(*a.values);
  long bands = std::min(tiles, ceil_div(operand_bytes, OPERAND_BYTES_IN_L2));
  long rows_per_turn = ceil_div(TILE_ROWS, turns);

  auto run = [&](long band, long panel, auto&& blocks_at) {
    long first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
    long finished = first * TILE_ROWS, expected = finished;
    long end = std::min(rows, finished + count * TILE_ROWS);
    long lead = count > 1 ? turns * TURN_BYTES : STREAM_AHEAD_BYTES;
    long fetch_bytes = round_up(ceil_div(TURN_BYTES, count), CACHE_LINE);
    auto ahead = reinterpret_cast<const char*>(Panel<Weight>(layer, panel).weights) + lead;
    Floats sums[2 * TILE_ROWS][2];
    auto finish_up_to = [&](long row) {
      for (; finished < row; finished++) finish(finished, panel, sums[finished % size_t(2 * TILE_ROWS)]);
    };
    for (long top = finished; top < end; top += TILE_ROWS) {
      auto meanwhile = [&](long step) {
        prefetch_to_l2(std::exchange(ahead, ahead + fetch_bytes), fetch_bytes);
        finish_up_to(std::min(top, finished + rows_per_turn));
        for (long last = std::min({end, top + TILE_ROWS, expected + rows_per_turn}); expected < last;)
          expect(expected++, panel);
        return blocks_at(step);
      };
      auto own = reinterpret_cast<float*>(sums[top % (2 * TILE_ROWS)]);
      multiply_tile(end - top, a.at(top), a.steps, meanwhile, own, PANEL);
    }
    finish_up_to(end);
  };

  pool.run(bands * panels, [&](long task) {
    long band = task / panels, index = task % panels;
    Panel<Weight> panel(layer, index);
    if constexpr (Panel<Weight>::IS_INT8) {
      bool kept = tiles > 1 && turns <= Widener::MOST_SLOTS;
      size_t slots = kept ? std::bit_ceil(size_t(turns)) : Widener::FEW_SLOTS;
      Floats room[slots * Widener::SLOT * sizeof(Bf16) / sizeof(Floats)];
      run(band, index, Widener{panel, turns, reinterpret_cast<Bf16*>(room), slots});
    } else {
      run(band, index, [=](long step) { return std::array{panel.block(step, 0), panel.block(step, 1)}; });
    }
  });
}
