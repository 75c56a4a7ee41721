// Which tiles meet which panels, and on which thread, where vector registers hold the sums.
#pragma once

#include "across_pages.h"
#include "layer.h"
#include "tile.h"
#include "workshop.h"

constexpr long OPERAND_BYTES_IN_L2 = 384 << 10;
constexpr long STREAM_AHEAD_BYTES = 4 << 10, ONE_USE_AHEAD_BYTES = 7 << 10, SCALES_AHEAD_STEPS = 16;

template <class Weight>
struct Panel {
  static constexpr bool IS_INT8 = std::is_same_v<Weight, int8_t>;
  static constexpr bool IS_INT16 = std::is_same_v<Weight, int16_t>;
  static constexpr bool IN_GROUPS = IS_INT8 || IS_INT16;
  // Weights of one column.
  static constexpr long STEP = IS_INT8 ? Int8Block::TERMS : IS_INT16 ? Int16Block::TERMS : LANES;
  static constexpr long TERM_BYTES = PANEL * sizeof(Weight), STEP_BYTES = STEP * TERM_BYTES;
  const Weight* weights;
  const Bf16* scales = nullptr;

  Panel(const Linear& layer, long index) {
    long steps = ceil_div(layer.inputs, std::is_same_v<Weight, Twins> ? 2 * STEP : STEP);
    weights = static_cast<const Weight*>(layer.weight) + index * steps * STEP * PANEL;
    if (IN_GROUPS) scales = layer.scales + index * (IS_INT8 ? steps : 1) * PANEL;
  }

  auto block(long step, int half) const {
    const Weight* first = weights + step * STEP * PANEL + half * 2 * LANES;
    if constexpr (IS_INT8)
      return Int8Block{first, load_term(scales + step * PANEL, half)};
    else if constexpr (IS_INT16)
      return Int16Block{first};
    else
      return PanelHalf<Weight>{first};
  }

  float value(long term, long output) const {
    long half = output / LANES, column = output % LANES;
    if constexpr (IN_GROUPS) {
      long own = term % STEP, group = IS_INT8 ? term / STEP : 0;
      return block(term / STEP, half).values[own / 2 * 2 * PANEL + 2 * column + own % 2] *
             load_term(scales + group * PANEL, half)[column];
    } else {
      return widen(pair_in(block(0, half), term / 2 * 2)[in_block(term % 2, column)]);
    }
  }

  void fetch_scales(long step) const {
    if (IS_INT8) prefetch(scales + (step + SCALES_AHEAD_STEPS) * PANEL, 1);
  }

  // What a stream would have fetched by now, had it come through the previous panel.
  void start_one_use() const {
    if (IS_INT8) prefetch(scales, SCALES_AHEAD_STEPS * PANEL * sizeof(Bf16));
    prefetch<ONE_USE>(weights, ONE_USE_AHEAD_BYTES);
  }
};

// For a lone tile, which reads each weight once. Its fetches are spread over the terms.
template <class Weight, int COUNT, Hint HINT = TO_L1>
struct Streams {
  Panel<Weight> panels[COUNT];

  auto operator()(long step) const {
    Blocks<2 * COUNT, decltype(panels[0].block(0, 0))> blocks;
#pragma GCC unroll 8
    for (int i = 0; i < 2 * COUNT; i++) blocks[i] = panels[i / 2].block(step, i % 2);
    for (auto& panel : panels) panel.fetch_scales(step);
    return blocks;
  }

  // For the step's term `first + term`, of which only `term` is known to the compiler.
  void fetch(long step, long first, int term) const {
    constexpr long TERM_BYTES = Panel<Weight>::TERM_BYTES;
    if constexpr (FETCHES_ACROSS_PAGES && COUNT <= 2 && HINT != ONE_USE) {
      constexpr long RUN = 8;  // terms
      long start = step * Panel<Weight>::STEP + first + term / RUN * RUN;
      for (long byte = 0; byte < 2 * TERM_BYTES; byte += CACHE_LINE)
        for (auto& panel : panels)
          fetch_across_pages<RUN * TERM_BYTES>(panel.weights + start * PANEL,
                                               (term % RUN * TERM_BYTES + byte) / CACHE_LINE);
      return;
    }
    // With three streams, the processor's own prefetching does best after a short lead.
    constexpr long SHORT = LANES == 16 ? 256 : Panel<Weight>::IS_INT8 ? 768 : 384;
    long ahead = COUNT > 2 ? SHORT : HINT == ONE_USE ? ONE_USE_AHEAD_BYTES : STREAM_AHEAD_BYTES;
    if (term * TERM_BYTES % CACHE_LINE) return;
    for (auto& panel : panels) {
      const Weight* now = panel.weights + (step * panel.STEP + first + term) * PANEL;
      prefetch<HINT>((const char*)now + ahead, 2 * TERM_BYTES);
    }
  }
};

// For one of several tiles that read the same weights, and fetch the next ones between them.
template <class Weight>
struct SharedPanel {
  Panel<Weight> panel;
  const char* ahead;
  long fetch_bytes;  // in each step

  auto operator()(long step) const {
    if (!Panel<Weight>::IN_GROUPS) prefetch(ahead + step * fetch_bytes, fetch_bytes);
    panel.fetch_scales(step);
    return std::array{panel.block(step, 0), panel.block(step, 1)};
  }

  // A step of integers is long, and a burst of fetches would stall it.
  void fetch(long step, long first, int term) const {
    constexpr long STEP = Panel<Weight>::STEP;
    if (Panel<Weight>::IN_GROUPS && term % 4 == 0)
      prefetch(ahead + size_t((step * STEP + first + term) * fetch_bytes) / STEP, 1);
  }
};

// The panels are dealt into COUNT runs, and a task takes one from each. It captures by value, so
// that another core fetches all that it needs at once.
template <class Weight, int COUNT, Hint HINT = TO_L1>
void multiply_few(Pool& pool, const auto& a, long rows, const Linear& layer, auto finish,
                  auto expect) {
  long panels = layer.panels(), tasks = ceil_div(panels, COUNT);
  pool.run(tasks, [=](long task, Turn turn) {
    const auto* tile = a.values;
    if constexpr (requires { a.tile_for(turn); })
      tile = a.tile_for(turn);
    else if (turn.is_first)  // other cores wrote much of it
      for (long step = 0; step < a.steps; step++)
        prefetch(tile + a.offset(step), rows * a.PER_STEP * sizeof *tile);
    if (HINT == ONE_USE && COUNT == 1 && !turn.follows) Panel<Weight>(layer, task).start_one_use();
    for (long row = 0; row < rows; row++)
      for (long panel = task; panel < panels; panel += tasks) expect(row, panel);
    auto blocks = [&]<int... RUN>(std::integer_sequence<int, RUN...>) {
      return Streams<Weight, COUNT, HINT>{{{layer, std::min(task + RUN * tasks, panels - 1)}...}};
    }(std::make_integer_sequence<int, COUNT>());
    Floats sums[most_rows(COUNT)][COUNT][2];
    multiply_tile(rows, tile, a.steps, blocks, reinterpret_cast<float*>(sums), COUNT * PANEL);
    for (long row = 0; row < rows; row++)
      for (long run = 0; run < COUNT && task + run * tasks < panels; run++)
        finish(row, task + run * tasks, sums[row][run]);
  });
}

// Two tiles of integers still read the weights as one stream. They are equally high, so with an odd
// count a stale row is multiplied and dropped.
template <class Weight, class Value>
void multiply_two_tiles(Pool& pool, const Operands<Value>& a, long rows, const Linear& layer,
                        auto finish, auto expect) {
  using Source = Streams<Weight, 1>;
  static constexpr auto by_height = []<int... MORE>(std::integer_sequence<int, MORE...>) {
    return std::array{multiply_groups<TILE_ROWS - MORE, 2, Value, Source, 2>...};
  }(std::make_integer_sequence<int, TILE_ROWS / 2>());
  pool.run(layer.panels(), [=](long panel) {
    for (long row = 0; row < rows; row++) expect(row, panel);
    Floats sums[2 * TILE_ROWS][2];
    by_height[TILE_ROWS - a.height](a.values, a.steps, Source{{{layer, panel}}},
                                    reinterpret_cast<float*>(sums));
    for (long row = 0; row < rows; row++) finish(row, panel, sums[row]);
  });
}

// A band of operands stays in the cache while the panels go by.
template <class Weight>
void multiply_many(Pool& pool, const auto& a, long rows, const Linear& layer, auto finish,
                   auto expect) {
  long panels = layer.panels(), tiles = ceil_div(rows, a.height);
  long operand_bytes = a.size(rows, a.steps) * sizeof(*a.values);
  long bands = std::min(tiles, ceil_div(operand_bytes, OPERAND_BYTES_IN_L2));
  pool.run(bands * panels, [&](long task) {
    long band = task / panels, panel = task % panels;
    long first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
    SharedPanel<Weight> blocks{{layer, panel},
                               (const char*)Panel<Weight>(layer, panel + 1).weights,
                               round_up(ceil_div(Panel<Weight>::STEP_BYTES, count), CACHE_LINE)};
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
void multiply_panels(Pool& pool, const auto& a, long rows, const Linear& layer, auto finish,
                     auto expect) {
  // So that the KV cache and Python stay cached. Many cores' caches could hold weights as well.
  [[maybe_unused]] bool bypasses_cache = pool.threads() <= 4 && __builtin_cpu_is("amd");
#ifdef __AVX512BF16__
  if (bypasses_cache && rows <= TILE_ROWS && prefers_one_stream())
    return multiply_few<Weight, 1, ONE_USE>(pool, a, rows, layer, finish, expect);
#endif
  // Very few rows wait on their own sums as well as on memory, so they take more panels at once.
  if constexpr (!ALWAYS_ACROSS_PAGES) {
    if (rows == 1 && bypasses_cache)
      return multiply_few<Weight, 3, ONE_USE>(pool, a, rows, layer, finish, expect);
    if (rows == 1) return multiply_few<Weight, 3>(pool, a, rows, layer, finish, expect);
  }
  if constexpr (!FETCHES_ACROSS_PAGES || Panel<Weight>::IS_INT8)  // eight pages are enough
    if (rows <= most_rows(2)) return multiply_few<Weight, 2>(pool, a, rows, layer, finish, expect);
  static_assert(most_rows(1) == TILE_ROWS, "only multiply_few fills OwnTiles");
  if (rows <= most_rows(1)) return multiply_few<Weight, 1>(pool, a, rows, layer, finish, expect);
  if constexpr (LANES == 8 && Panel<Weight>::IN_GROUPS)
    if (rows <= 2 * TILE_ROWS)
      return multiply_two_tiles<Weight>(pool, a, rows, layer, finish, expect);
  multiply_many<Weight>(pool, a, rows, layer, finish, expect);
}
