// Splits a linear layer's matmul into tasks and prefetches its weights, for vector units.
#pragma once

#include "context.h"
#include "packed_linear.h"
#include "prefetch.h"
#include "tile.h"
#include "widening.h"

constexpr long OPERAND_BYTES_IN_L2 = 384 << 10;
constexpr long STREAM_AHEAD_BYTES = 4 << 10, NON_TEMPORAL_AHEAD_BYTES = 7 << 10;
constexpr long SCALES_AHEAD_STEPS = 16;
// Three panels that take turns are prefetched further ahead than THREE_STREAM_LEAD.
constexpr long TURNS_AHEAD_BYTES = 1 << 10;

constexpr long one_stream_lead(Hint hint) {
  return hint == NON_TEMPORAL ? NON_TEMPORAL_AHEAD_BYTES : STREAM_AHEAD_BYTES;
}

// A view of one panel of a packed layer.
template <class Weight>
struct Panel {
  static constexpr bool IS_INT8 = std::is_same_v<Weight, int8_t>;
  static constexpr bool IS_INT16 = std::is_same_v<Weight, int16_t>;
  static constexpr bool IN_GROUPS = IS_INT8 || IS_INT16;
  // The number of weights of one column in a step.
  static constexpr long STEP = IS_INT8 ? Int8Block::TERMS : IS_INT16 ? Int16Block::TERMS : LANES;
  static constexpr long TERM_BYTES = PANEL * sizeof(Weight), STEP_BYTES = STEP * TERM_BYTES;
  static constexpr long ADJACENT = ADJACENT_TERMS<Weight>;
  const Weight* weights;
  const Bf16* scales = nullptr;

  Panel(const Linear& layer, long index) {
    long steps =
        std::is_same_v<Weight, W8A8Pair> ? w8a8_steps(layer.terms) : ceil_div(layer.terms, STEP);
    weights = static_cast<const Weight*>(layer.weight) + index * steps * STEP * PANEL;
    if (IN_GROUPS) scales = layer.scales + index * (IS_INT8 ? steps : 1) * PANEL;
  }

  // Returns the address of the weights from `term`, a multiple of ADJACENT, in one half.
  const Weight* at(long term, int half = 0) const {
    return pair_at(PanelHalf<Weight>{weights + half * ADJACENT * LANES}, term);
  }

  auto block(long step, int half) const {
    PanelHalf<Weight> first{at(step * STEP, half)};
    if constexpr (IS_INT8)
      return Int8Block{first, load_term(scales + step * PANEL, half)};
    else if constexpr (IS_INT16)
      return Int16Block{first};
    else
      return first;
  }

  // Returns one weight as a float, for embedding lookups.
  float value(long term, long output) const {
    long half = output / LANES, column = output % LANES, group = IS_INT8 ? term / STEP : 0;
    const Weight* pair = at(term / ADJACENT * ADJACENT, half);
    if constexpr (IN_GROUPS)
      return pair[ADJACENT * column + term % ADJACENT] *
             load_term(scales + group * PANEL, half)[column];
    else
      return widen(pair[block_index(term % 2, column)]);
  }

  void prefetch_scales(long step) const {
    if (IS_INT8) prefetch(scales + (step + SCALES_AHEAD_STEPS) * PANEL, 1);
  }

  // Prefetches the start of the panel, for a thread that has not just read the previous panel.
  void prefetch_start() const {
    if (IS_INT8) prefetch(scales, SCALES_AHEAD_STEPS * PANEL * sizeof(Bf16));
    prefetch<NON_TEMPORAL>(weights, NON_TEMPORAL_AHEAD_BYTES);
  }
};

// Supplies weight blocks to multiply_tile when all rows fit in one tile, as in decoding. Each
// weight is read once, from COUNT panels at a time. Prefetches are issued between terms and not in
// bursts. With three panels, a short distance is fastest, because the hardware prefetcher fetches
// further ahead.
template <class Weight, int COUNT, Hint HINT,
          long AHEAD = COUNT == 1 ? one_stream_lead(HINT) : THREE_STREAM_LEAD<Weight>>
struct StreamedPanels {
  std::array<Panel<Weight>, COUNT> panels;

  // Returns one of the panels, for a tile that takes a step in each in turn.
  auto turn_of(int index) const {
    return StreamedPanels<Weight, 1, HINT, TURNS_AHEAD_BYTES>{panels[index]};
  }

  auto operator()(long step) const {
    Blocks<2 * COUNT, decltype(panels[0].block(0, 0))> blocks;
#pragma GCC unroll 8
    for (int i = 0; i < 2 * COUNT; i++) blocks[i] = panels[i / 2].block(step, i % 2);
    for (auto& panel : panels) panel.prefetch_scales(step);
    return blocks;
  }

  // Prefetches ahead of term `first + term` of the step. Only `term` is a compile-time constant.
  void fetch(long step, long first, int term) const {
    constexpr long TERM_BYTES = Panel<Weight>::TERM_BYTES;
    if constexpr (PREFETCH_ACROSS_PAGES && COUNT == 1 && HINT != NON_TEMPORAL) {
      constexpr long RUN = 8;  // the terms in one run of prefetch_across_pages
      long start = step * Panel<Weight>::STEP + first + term / RUN * RUN;
      for (long byte = 0; byte < 2 * TERM_BYTES; byte += CACHE_LINE)
        for (auto& panel : panels)
          prefetch_across_pages<RUN * TERM_BYTES>(panel.at(start),
                                                  (term % RUN * TERM_BYTES + byte) / CACHE_LINE);
      return;
    }
    if (term * TERM_BYTES % CACHE_LINE) return;
    for (auto& panel : panels) {
      const Weight* now = panel.at(step * panel.STEP + first + term);
      prefetch<HINT>((const char*)now + AHEAD, 2 * TERM_BYTES);
    }
  }
};

// Supplies weight blocks to multiply_tile when several tiles of rows read the same panel. Each tile
// prefetches a part of the next panel.
template <class Weight>
struct SharedPanel {
  Panel<Weight> panel;
  const char* ahead;
  long bytes_per_step;  // how much to prefetch in each step

  // A step of one cache line prefetches one line, which several steps then share.
  static constexpr bool IS_SHORT = Panel<Weight>::STEP_BYTES <= CACHE_LINE;

  // Returns `bytes_per_step` for `tiles` tiles that together prefetch `bytes` for each step.
  static long share_of(long bytes, long tiles) {
    return round_up(ceil_div(bytes, tiles), IS_SHORT ? 1 : CACHE_LINE);
  }

  auto operator()(long step) const {
    if (!Panel<Weight>::IN_GROUPS)
      prefetch(ahead + step * bytes_per_step, IS_SHORT ? 1 : bytes_per_step);
    panel.prefetch_scales(step);
    return std::array{panel.block(step, 0), panel.block(step, 1)};
  }

  // Prefetches between terms, for integer formats only. Their steps are long, so issuing all of a
  // step's prefetches at once would stall it.
  void fetch(long step, long first, int term) const {
    constexpr long STEP = Panel<Weight>::STEP;
    if (Panel<Weight>::IN_GROUPS && term % 4 == 0)
      prefetch(ahead + size_t((step * STEP + first + term) * bytes_per_step) / STEP, 1);
  }
};

// Splits a layer's panels into COUNT ranges. Each task takes one panel from each range.
template <int COUNT>
struct PanelRanges {
  long panels, tasks = ceil_div(panels, COUNT);

  // Returns views of a task's panels. Where a range is too short, the last panel stands in.
  template <class View>
  std::array<View, COUNT> views(const Linear& layer, long task) const {
    return [&]<int... RANGE>(std::integer_sequence<int, RANGE...>) {
      return std::array{View(layer, std::min(task + RANGE * tasks, panels - 1))...};
    }(std::make_integer_sequence<int, COUNT>());
  }

  // Calls visit(row, panel, range) for each of a task's results.
  void for_each(long task, long rows, auto visit) const {
    for (long row = 0; row < rows; row++)
      for (long range = 0; range < COUNT && task + range * tasks < panels; range++)
        visit(row, task + range * tasks, range);
  }
};

// Multiplies at most one tile of rows. The lambda captures by value, so that a worker fetches all
// its arguments at once and follows no pointers into the caller's stack.
template <class Weight, int COUNT, Hint HINT>
void multiply_one_tile(ThreadPool& pool, const auto& a, long rows, const Linear& layer,
                       auto epilogue, auto prefetch_out) {
  PanelRanges<COUNT> ranges{layer.panels()};
  pool.run(ranges.tasks, [=](long task, TaskInfo info) {
    const auto* tile = a.values;
    if constexpr (requires { a.tile_for(info); })
      tile = a.tile_for(info);
    else if (info.is_first)  // prefetch the operands, since other cores packed many of them
      for (long step = 0; step < a.steps; step++)
        prefetch(tile + a.offset(step), rows * a.PER_STEP * sizeof *tile);
    if (HINT == NON_TEMPORAL && COUNT == 1 && !info.ran_previous)
      Panel<Weight>(layer, task).prefetch_start();
    ranges.for_each(task, rows, [&](long row, long panel, long) { prefetch_out(row, panel); });
    StreamedPanels<Weight, COUNT, HINT> blocks{ranges.template views<Panel<Weight>>(layer, task)};
    Floats sums[TILE_ROWS][COUNT][2];
    multiply_tile(rows, tile, a.steps, blocks, reinterpret_cast<float*>(sums), COUNT * PANEL);
    ranges.for_each(task, rows, [&](long row, long panel, long range) {
      epilogue(row, panel, sums[row][range]);
    });
  });
}

// Multiplies many rows, as in prefill. The rows are split into bands that fit in the L2 cache, and
// each band is multiplied by every panel.
template <class Weight>
void multiply_in_bands(Context& ctx, const auto& a, long rows, const Linear& layer, auto epilogue,
                       auto prefetch_out) {
  long panels = layer.panels(), tiles = ceil_div(rows, a.height);
  long operand_bytes = a.size(rows, a.steps) * sizeof(*a.values);
  // Each band widens the weights again, so then the bands are taller.
  long band_bytes = OPERAND_BYTES_IN_L2 * (layer.is_widened() ? 2 : 1);
  long bands = count_bands(ctx.pool.threads(), tiles, panels, operand_bytes, band_bytes);
  PanelSource<Weight, Panel<Weight>> source(ctx, layer);
  ctx.pool.run(bands * panels, [&](long task, TaskInfo info) {
    long band = task / panels, panel = task % panels;
    long first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
    SharedPanel<Weight> blocks{source(panel, info.thread),
                               (const char*)Panel<Weight>(layer, panel + 1).weights,
                               SharedPanel<Weight>::share_of(Panel<Weight>::STEP_BYTES, count)};
    if (layer.is_widened()) {  // only the start is prefetched here, and widening fetches the rest
      blocks.ahead = StoredPanel(layer, panel + 1).values;
      blocks.bytes_per_step = blocks.share_of(Panel<Weight>::STEP_BYTES / 8, count);
    }
    for (long tile = first; tile < first + count; tile++) {
      long top = tile * a.height, height = std::min(a.height, rows - top);
      Floats sums[TILE_ROWS][2];
      for (long row = 0; row < height; row++) prefetch_out(top + row, panel);
      multiply_tile(height, a.at(top), a.steps, blocks, reinterpret_cast<float*>(sums), PANEL);
      for (long row = 0; row < height; row++) epilogue(top + row, panel, sums[row]);
      blocks.ahead += a.steps * blocks.bytes_per_step;
    }
  });
}

// Returns whether tasks of three panels give the busiest thread at most 1/16 more than tasks of
// one.
inline bool triples_are_even(long panels, long threads) {
  return 16 * 3 * ceil_div(panels, 3 * threads) <= 17 * ceil_div(panels, threads);
}

// Calls multiply<COUNT, HINT>() with the number of panels that a task of at most one tile of rows
// reads at once, and the kind of its prefetches.
void with_streams(const Context& ctx, bool rows_suit_three, const Linear& layer, auto multiply) {
  const Tuning& tuning = ctx.tuning;
  if (tuning.non_temporal_tile) return multiply.template operator()<1, NON_TEMPORAL>();
  // Three streams read memory faster than one, and give a single row more independent sums.
  if (!tuning.three_streams || !rows_suit_three ||
      !triples_are_even(layer.panels(), ctx.pool.threads()))
    return multiply.template operator()<1, TO_L1>();
  if (tuning.non_temporal_row) return multiply.template operator()<3, NON_TEMPORAL>();
  multiply.template operator()<3, TO_L1>();
}

// Multiplies with the kernel that suits this number of rows. All give bit-identical results.
template <class Weight>
void multiply_panels(Context& ctx, const auto& a, long rows, const Linear& layer, auto epilogue,
                     auto prefetch_out) {
  if constexpr (!requires { a.tile_for(TaskInfo{}); }) {  // PrivateTiles have at most one tile
    if (rows > TILE_ROWS || layer.is_widened())
      return multiply_in_bands<Weight>(ctx, a, rows, layer, epilogue, prefetch_out);
  }
  using Value = std::remove_cvref_t<decltype(*a.values)>;
  with_streams(ctx, rows <= max_rows<Value>(3), layer, [&]<int COUNT, Hint HINT> {
    multiply_one_tile<Weight, COUNT, HINT>(ctx.pool, a, rows, layer, epilogue, prefetch_out);
  });
}
