// Splits a linear layer's matmul into tasks and prefetches its weights, for AMX.
#pragma once

#include "context.h"
#include "packed_linear.h"
#include "widening.h"

constexpr long OPERAND_BYTES_IN_L2 = 1 << 20;
constexpr long STREAM_AHEAD_BYTES = 256;  // the prefetch distance in each plane
constexpr long PLANES = 16, CHUNK_BYTES = 2 * CACHE_LINE;

// A view of one panel (32 output columns) of a packed layer. A chunk is the inputs that one tile
// instruction multiplies. The weights are split into 16 arrays, called planes, each laid out as
// [panel][chunk][half][CACHE_LINE], where a half is 16 columns. A tile loads one cache line from
// each plane, because reading 16 streams from memory is about 20% faster than reading one.
template <class Weight>
struct Panel {
  static constexpr bool IS_BF16 = std::is_same_v<Weight, Bf16>;
  static constexpr long UNIT = IS_BF16 ? 2 : 4;  // the terms of one column in one row of a block
  long chunks, plane_bytes;
  const char* weights;
  const Bf16* scales = nullptr;

  Panel(const Linear& layer, long index)
      : chunks(ceil_div(layer.terms, PLANES * UNIT)),
        plane_bytes(layer.plane_bytes),
        weights(static_cast<const char*>(layer.weight) + index * chunks * CHUNK_BYTES) {
    if (!IS_BF16) scales = layer.scales + index * chunks * PANEL;
  }

  auto operator()(size_t step) const {
    const char* left = weights + step / DEPTH * CHUNK_BYTES;
    return std::array{left, left + CACHE_LINE};
  }

  // Returns the cache line that holds `term` for one half of the panel.
  const Weight* at(size_t term, int half = 0) const {
    size_t chunk = term / UNIT / PLANES, plane = term / UNIT % PLANES;
    const char* line = weights + plane * plane_bytes + chunk * CHUNK_BYTES + half * CACHE_LINE;
    return reinterpret_cast<const Weight*>(line);
  }

  float value(size_t term, size_t output) const {
    size_t chunk = term / UNIT / PLANES;
    Weight stored = at(term)[output * UNIT + term % UNIT];
    if constexpr (IS_BF16) return widen(stored);
    return stored * load_term(scales + chunk * PANEL, output / LANES)[output % LANES];
  }
};

// Prefetches weights. A single tile prefetches just ahead of its own reads. When several tiles
// share a panel, each prefetches a part of the next panel.
struct Prefetcher {
  const char* ahead;
  long plane_bytes, tiles, credit = 0;

  Prefetcher(const auto& panel, long tiles)
      : ahead(panel.weights + (tiles > 1 ? panel.chunks * CHUNK_BYTES : STREAM_AHEAD_BYTES)),
        plane_bytes(panel.plane_bytes),
        tiles(tiles) {}

  void next_chunk() {
    for (credit += 2; credit >= tiles; credit -= tiles, ahead += CACHE_LINE)
#pragma GCC unroll 16
      for (long plane = 0; plane < PLANES; plane++) {
        const char* line = ahead + plane * plane_bytes;
        tiles > 1 ? prefetch<TO_L2>(line, 1) : prefetch(line, 1);
      }
  }
};

// Multiplies a band of rows by a BF16 panel. Each tile's epilogue overlaps the next tile's product.
void multiply_band(const auto& a, long first, long end, Panel<Bf16> panel, auto epilogue,
                   auto prefetch_out) {
  Prefetcher prefetcher(panel, ceil_div(end - first, TILE_ROWS));
  Floats sums[2 * TILE_ROWS][2];
  long rows_per_chunk = ceil_div(TILE_ROWS, panel.chunks), done = first, prefetched = first;
  auto finish_up_to = [&](long row) {
    for (; done < row; done++) epilogue(done, sums[done % std::size(sums)]);
  };
  for (long top = first; top < end; top += TILE_ROWS) {
    auto overlapped = [&] {
      prefetcher.next_chunk();
      finish_up_to(std::min(top, done + rows_per_chunk));
      long last = std::min({end, top + TILE_ROWS, prefetched + rows_per_chunk});
      while (prefetched < last) prefetch_out(prefetched++);
    };
    multiply_tile(end - top, a.at(top), a.steps, {panel.plane_bytes, false}, panel, overlapped,
                  sums[top % std::size(sums)]);
  }
  finish_up_to(end);
}

// Multiplies a band of rows by a W8A16 panel, with the same per-group sums as integer_tile.h. Each
// group's int32 sums are scaled while AMX multiplies the next group.
void multiply_band(const auto& a, long first, long end, Panel<int8_t> panel, auto epilogue,
                   auto prefetch_out) {
  constexpr long HEIGHT = TILE_ROWS / 2;
  Prefetcher prefetcher(panel, ceil_div(end - first, HEIGHT));
  for (long top = first; top < end; top += HEIGHT) {
    long rows = std::min(HEIGHT, end - top), groups = panel.chunks;
    Ints group_sums[2][HEIGHT][2][2];  // [group % 2][row][high, low][half]
    Floats sums[HEIGHT][2];
    for (long row = 0; row < rows; row++)
      sums[row][0] = sums[row][1] = Floats{}, prefetch_out(top + row);
    auto add = [&](long group) {
      const Bf16* both = panel.scales + group * PANEL;
      Floats scales[] = {load_term(both, 0), load_term(both, 1)};
      prefetch(both + 16 * PANEL, 1);
      for (long row = 0; row < rows; row++)
        for (int half = 0; half < 2; half++) {
          auto& [high, low] = group_sums[group % 2][row];
          Floats sum = __builtin_convertvector(high[half] * 256 + low[half], Floats);
          Floats row_scale = splat(a.scales[(top + row) * groups + group]);
          sums[row][half] = fma(sum * scales[half], row_scale, sums[row][half]);
        }
    };
    for (long group = 0; group < groups; group++) {
      auto overlapped = [&] {
        prefetcher.next_chunk();
        if (group) add(group - 1);
      };
      multiply_tile(
          2 * rows, a.at(2 * top, DEPTH * group), DEPTH, {panel.plane_bytes, false},
          [&](long) { return panel(DEPTH * group); }, overlapped, group_sums[group % 2]);
    }
    add(groups - 1);
    for (long row = 0; row < rows; row++) epilogue(top + row, sums[row]);
  }
}

// Splits the rows into bands that fit in the L2 cache, and multiplies each band by every panel.
template <class Weight>
void multiply_panels(Context& ctx, const auto& a, long rows, const Linear& layer, auto epilogue,
                     auto prefetch_out) {
  long panels = layer.panels(), tiles = ceil_div(rows, TILE_ROWS);
  long operand_bytes = a.size(rows, a.steps) * sizeof(*a.values) * TILE_ROWS / a.height;
  long bands = count_bands(ctx.pool.threads(), tiles, panels, operand_bytes, OPERAND_BYTES_IN_L2);
  PanelSource<Weight, Panel<Weight>> source(ctx, layer);
  ctx.pool.run(bands * panels, [&](long task, TaskInfo info) {
    long band = task / panels, panel = task % panels;
    long first = tiles * band / bands * TILE_ROWS, end = tiles * (band + 1) / bands * TILE_ROWS;
    multiply_band(
        a, first, std::min(end, rows), source(panel, info.thread),
        [=](long row, Floats* sums) { epilogue(row, panel, sums); },
        [=](long row) { prefetch_out(row, panel); });
  });
}
