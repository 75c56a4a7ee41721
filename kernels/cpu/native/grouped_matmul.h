// Splits the matmul of a GROUPED_A8 or GROUPED_A16 layer into tasks, and prefetches its weights.
//
// `Product` is GroupedA8 or GroupedA16. Each provides:
//   Step                 one step of a row's packed activations
//   STORAGES             the two kinds of stored weights that it takes, which may be the same
//   add_sum              multiplies the terms from `first` to `end` of a step, adds their scaled
//                        sums to out[ROWS][2], and advances panel.values
//   unpack, Unpacked     writes a copy of a panel that is faster to multiply; the copy's type
//   MIN_TILES_TO_UNPACK  how many tiles must read a panel to be worth that, or 0 for never
#pragma once

#include "grouped_a16_tile.h"
#include "grouped_a8_tile.h"
#include "vector_matmul.h"

// The two prefetchers are called before each run of eight terms, with the address of a longer run
// and their offset in that. This one serves a single tile, which reads each weight once.
template <int COUNT, Hint HINT>
struct FetchStream {
  static constexpr long AHEAD = COUNT == 1 ? one_stream_lead(HINT) : TURNS_AHEAD_BYTES;

  template <long BYTES>
  void eight_terms(const char* run, long offset) {
    constexpr long PAGES_RUN = 8 * CACHE_LINE;
    if constexpr (PREFETCH_ACROSS_PAGES && COUNT == 1 && HINT != NON_TEMPORAL)
      for (long byte = offset; byte < offset + BYTES; byte += CACHE_LINE)
        prefetch_across_pages<PAGES_RUN>(run + byte / PAGES_RUN * PAGES_RUN,
                                         byte % PAGES_RUN / CACHE_LINE);
    else
      prefetch<HINT>(run + offset + AHEAD, BYTES);
  }
};

// Serves tiles that share a panel: each prefetches a part of the next one.
struct FetchNextPanel {
  const char* ahead;
  long bytes_per_call;

  template <long BYTES>
  void eight_terms(const char*, long) {
    prefetch<TO_L2>(ahead, 1);
    ahead += bytes_per_call;
  }
};

// Multiplies a tile of rows by COUNT panels, into out[COUNT][ROWS][2].
template <class Product, Storage STORAGE, int ROWS, size_t COUNT, bool IS_UNPACKED, class Fetch>
void multiply_stored(const typename Product::Step* a, long steps, const Linear& layer,
                     std::array<StoredPanel, COUNT> panels, Fetch fetch, Floats (*out)[2]) {
  long group_size = layer.group_size, terms_per_sum = summed_terms(layer);
  long group = 0, left_in_group = group_size;
  for (size_t i = 0; i < COUNT * ROWS; i++) out[i][0] = out[i][1] = Floats{};
  for (long step = 0; step < steps; step++, a += TILE_ROWS)
    for (long first = 0; first < STORED_STEP; first += terms_per_sum) {
#pragma GCC unroll 3
      for (size_t i = 0; i < COUNT; i++)
        Product::template add_sum<STORAGE, ROWS, IS_UNPACKED>(
            a, first, first + terms_per_sum, panels[i], group, fetch, out + i * ROWS);
      if ((left_in_group -= terms_per_sum) == 0) group++, left_in_group = group_size;
    }
}

// Returns the multiply_stored for a layer and a number of rows.
template <class Product, size_t COUNT, bool IS_UNPACKED, class Fetch>
auto stored_kernel(const Linear& layer, long rows) {
  constexpr Storage FIRST = Product::STORAGES[0], SECOND = Product::STORAGES[1];
  static constexpr auto kernels = []<int... ROW>(std::integer_sequence<int, ROW...>) {
    return std::array{
        std::array{multiply_stored<Product, FIRST, ROW + 1, COUNT, IS_UNPACKED, Fetch>...},
        std::array{multiply_stored<Product, SECOND, ROW + 1, COUNT, IS_UNPACKED, Fetch>...}};
  }(std::make_integer_sequence<int, COUNT == 1 ? TILE_ROWS : 1>());
  return kernels[layer.storage != FIRST][rows - 1];
}

// Multiplies at most one tile of rows, as in decoding.
template <class Product, int COUNT, Hint HINT>
void multiply_stored_tile(ThreadPool& pool, const auto& a, long rows, const Linear& layer,
                          auto epilogue, auto prefetch_out) {
  using Fetch = FetchStream<COUNT, HINT>;
  PanelRanges<COUNT> ranges{layer.panels()};
  pool.run(ranges.tasks, [=](long task, TaskInfo info) {
    const typename Product::Step* tile = a.values;
    if constexpr (requires { a.tile_for(info); }) tile = a.tile_for(info);
    ranges.for_each(task, rows, [&](long row, long panel, long) { prefetch_out(row, panel); });
    auto weights = ranges.template views<StoredPanel>(layer, task);
    Floats sums[TILE_ROWS][2];  // COUNT panels of one row, or one panel
    stored_kernel<Product, COUNT, false, Fetch>(layer, rows)(tile, a.steps, layer, weights, {},
                                                             sums);
    ranges.for_each(task, rows, [&](long row, long panel, long range) {
      epilogue(row, panel, sums[range * rows + row]);
    });
  });
}

// Multiplies many rows, in bands that fit in the L2 cache. If enough tiles read a panel, its task
// unpacks it once for all of them.
template <class Product>
void multiply_stored_bands(Context& ctx, const auto& a, long rows, const Linear& layer,
                           auto epilogue, auto prefetch_out) {
  constexpr bool CAN_UNPACK = Product::MIN_TILES_TO_UNPACK > 0;
  long panels = layer.panels(), tiles = ceil_div(rows, a.height);
  long operand_bytes = a.size(rows, a.steps) * sizeof *a.values;
  long bands = count_bands(ctx.pool.threads(), tiles, panels, operand_bytes, OPERAND_BYTES_IN_L2);
  bool unpacks = CAN_UNPACK && tiles / bands >= Product::MIN_TILES_TO_UNPACK;
  long buffer_size = unpacks ? a.steps * STORED_STEP * PANEL : 0;
  auto* buffers =
      ctx.panel_scratch.get<typename Product::Unpacked>(ctx.pool.threads() * buffer_size);
  ctx.pool.run(bands * panels, [&](long task, TaskInfo info) {
    long band = task / panels, panel = task % panels;
    long first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
    StoredPanel weights(layer, panel), next(layer, panel + 1);
    if (unpacks) {
      auto* buffer = buffers + info.thread * buffer_size;
      Product::unpack(layer, weights, buffer);
      weights.values = reinterpret_cast<const char*>(buffer);
    }
    long calls = a.steps * STORED_STEP / 8;
    FetchNextPanel fetch{next.values, ceil_div(next.bytes, calls * count)};
    for (long tile = first; tile < first + count; tile++) {
      long top = tile * a.height, height = std::min(a.height, rows - top);
      Floats sums[TILE_ROWS][2];
      for (long row = 0; row < height; row++) prefetch_out(top + row, panel);
      auto kernel = unpacks ? stored_kernel<Product, 1, CAN_UNPACK, FetchNextPanel>(layer, height)
                            : stored_kernel<Product, 1, false, FetchNextPanel>(layer, height);
      kernel(a.at(top), a.steps, layer, {weights}, fetch, sums);
      for (long row = 0; row < height; row++) epilogue(top + row, panel, sums[row]);
      fetch.ahead += calls * fetch.bytes_per_call;
    }
  });
}

// Multiplies with the kernel that suits this number of rows. Both give bit-identical results.
template <class Product>
void multiply_stored_panels(Context& ctx, const auto& a, long rows, const Linear& layer,
                            auto epilogue, auto prefetch_out) {
  if constexpr (!requires { a.tile_for(TaskInfo{}); })  // PrivateTiles have at most one tile
    if (rows > TILE_ROWS)
      return multiply_stored_bands<Product>(ctx, a, rows, layer, epilogue, prefetch_out);
  // With more than one row, arithmetic limits these products, and three streams gain little.
  with_streams(ctx, rows == 1, layer, [&]<int COUNT, Hint HINT> {
    multiply_stored_tile<Product, COUNT, HINT>(ctx.pool, a, rows, layer, epilogue, prefetch_out);
  });
}
