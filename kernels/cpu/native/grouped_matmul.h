// The GROUPED_A8 product: four- or eight-bit weights times int8 activations. Each group of 32 or 64
// terms is summed exactly in integers, and then scaled and accumulated in float32.
#pragma once

#include "byte_operands.h"
#include "stored_weights.h"
#include "vector_matmul.h"

// The two prefetchers are called before each run of eight terms, with the address of its 32-term
// run and its offset in that. This one serves a single tile, which reads each weight once.
template <Hint HINT>
struct FetchStream {
  template <long BYTES>
  void eight_terms(const char* run, long offset) {
    constexpr long PAGES_RUN = 8 * CACHE_LINE;
    if constexpr (PREFETCH_ACROSS_PAGES && HINT != NON_TEMPORAL)
      for (long byte = offset; byte < offset + BYTES; byte += CACHE_LINE)
        prefetch_across_pages<PAGES_RUN>(run + byte / PAGES_RUN * PAGES_RUN,
                                         byte % PAGES_RUN / CACHE_LINE);
    else
      prefetch<HINT>(
          run + offset + (HINT == NON_TEMPORAL ? NON_TEMPORAL_AHEAD_BYTES : STREAM_AHEAD_BYTES),
          BYTES);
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

// Adds the products of RUN_TERMS terms to the sums.
template <Storage STORAGE, int ROWS>
[[gnu::always_inline]] inline void add_run(Ints (&sums)[ROWS][2], const ByteStep* a, long first,
                                           const char* run, auto& fetch) {
  constexpr long EIGHT_BYTES = 8 * StoredPanel::TERM_BYTES<STORAGE>;
#if HAS_LANE_PRODUCTS
  const int8_t* pairs = a[size_t(first) / RUN_TERMS].terms;
#pragma GCC unroll 4
  for (int term = 0; term < RUN_TERMS; term += PAIRED_TERMS) {
    long offset = term / 8 * EIGHT_BYTES;
    fetch.template eight_terms<EIGHT_BYTES>(run, offset);
    Ints weights[2][2];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
      weights[i % 2][i / 2] = StoredPanel::four_terms<STORAGE>(run + offset, i / 2, i % 2);
    add_two_words(sums, pairs + 2 * term, 2 * sizeof *a, weights);
  }
#else
#pragma GCC unroll 8
  for (int term = 0; term < RUN_TERMS; term += 4) {
    long offset = term / 8 * EIGHT_BYTES;
    if (term % 8 == 0) fetch.template eight_terms<EIGHT_BYTES>(run, offset);
    compiler_barrier();  // keeps GCC from unpacking later weights early, and spilling sums
    Ints weights[2];
    for (int half = 0; half < 2; half++)
      weights[half] = StoredPanel::four_terms<STORAGE>(run + offset, term % 8, half);
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++) {
      Ints terms = Ints{} + load<int32_t>(a[row].terms + first + term);
      for (int half = 0; half < 2; half++)
        add_nibble_products(sums[row][half], weights[half], terms);
    }
  }
#endif
}

// Multiplies a tile of rows by one panel, into out[ROWS][2].
template <Storage STORAGE, int ROWS, bool IS_UNPACKED, class Fetch>
void multiply_stored(const ByteStep* a, long steps, const Linear& layer, StoredPanel panel,
                     Fetch fetch, Floats (*out)[2]) {
  constexpr Storage LAYOUT = IS_UNPACKED ? UINT8 : STORAGE;
  constexpr long RUN_BYTES = RUN_TERMS * StoredPanel::TERM_BYTES<LAYOUT>;
  long group_size = layer.group_size, terms_per_sum = activation_group(layer);
  long group = 0, left_in_group = group_size;
  const char* run = panel.values;
  for (int row = 0; row < ROWS; row++) out[row][0] = out[row][1] = Floats{};
  for (long step = 0; step < steps; step++, a += TILE_ROWS)
    for (long first = 0; first < STORED_STEP;) {
      Ints sums[ROWS][2] = {};
      long end = first + terms_per_sum;
#if !HAS_INT8_DOT
#pragma GCC unroll 12
      for (int row = 0; row < ROWS; row++)
        sums[row][0] = sums[row][1] =
            Ints{} + load<int32_t>(a[row].initial_sums[size_t(end) / RUN_TERMS - 1]);
#endif
#pragma GCC unroll 1
      do {
        add_run<LAYOUT>(sums, a, first, run, fetch);
        first += RUN_TERMS, run += RUN_BYTES;
      } while (first < end);
#if HAS_LANE_PRODUCTS
      order_sums(sums);
      hide_value(out);  // or GCC keeps each row's address in a register, and spills others
#endif
      compiler_barrier();
      GroupScales both = panel.scales_of<STORAGE>(group);
      if (!HAS_INT8_DOT) both.zero_points[0] -= NIBBLE_CENTER, both.zero_points[1] -= NIBBLE_CENTER;
      size_t last_run = size_t(first) / RUN_TERMS - 1;
#pragma GCC unroll 12
      for (int row = 0; row < ROWS; row++)
        for (int half = 0; half < 2; half++) {
          Floats sum = to_floats(total_of_nibble_products(sums[row][half]));
          sum = fma(-both.zero_points[half], splat(a[row].sums[last_run]), sum);
          out[row][half] =
              fma(sum * both.scales[half], splat(a[row].scales[last_run]), out[row][half]);
        }
      if ((left_in_group -= terms_per_sum) == 0) group++, left_in_group = group_size;
    }
}

// Returns the multiply_stored for a layer and a number of rows.
template <class Fetch, bool IS_UNPACKED = false>
auto stored_kernel(const Linear& layer, long rows) {
  constexpr Storage WIDEST = HAS_INT8_DOT ? UINT8 : UINT4;
  static constexpr auto kernels = []<int... ROW>(std::integer_sequence<int, ROW...>) {
    return std::array{std::array{multiply_stored<UINT4, ROW + 1, IS_UNPACKED, Fetch>...},
                      std::array{multiply_stored<WIDEST, ROW + 1, IS_UNPACKED, Fetch>...}};
  }(std::make_integer_sequence<int, TILE_ROWS>());
  return kernels[layer.storage != UINT4][rows - 1];
}

// Multiplies at most one tile of rows, as in decoding.
void multiply_stored_tile(Context& ctx, const auto& a, long rows, const Linear& layer,
                          auto epilogue, auto prefetch_out) {
  const Tuning& tuning = ctx.tuning;
  bool non_temporal = tuning.non_temporal_tile || (tuning.non_temporal_row && rows == 1);
  ctx.pool.run(layer.panels(), [=](long panel, TaskInfo info) {
    const ByteStep* tile = a.values;
    if constexpr (requires { a.tile_for(info); }) tile = a.tile_for(info);
    for (long row = 0; row < rows; row++) prefetch_out(row, panel);
    Floats sums[TILE_ROWS][2];
    auto multiply_with = [&]<class Fetch>(Fetch fetch) {
      stored_kernel<Fetch>(layer, rows)(tile, a.steps, layer, {layer, panel}, fetch, sums);
    };
    non_temporal ? multiply_with(FetchStream<NON_TEMPORAL>{}) : multiply_with(FetchStream<TO_L1>{});
    for (long row = 0; row < rows; row++) epilogue(row, panel, sums[row]);
  });
}

// Without HAS_INT8_DOT, a task unpacks its panel to bytes if at least this many tiles read it.
constexpr long MIN_TILES_TO_UNPACK = 4;

// Multiplies many rows, in bands that fit in the L2 cache.
void multiply_stored_bands(Context& ctx, const ByteOperands& a, long rows, const Linear& layer,
                           auto epilogue, auto prefetch_out) {
  long panels = layer.panels(), tiles = ceil_div(rows, a.height);
  long operand_bytes = a.size(rows, a.steps) * sizeof(ByteStep);
  long bands = count_bands(ctx.pool.threads(), tiles, panels, operand_bytes, OPERAND_BYTES_IN_L2);
  bool unpacks = !HAS_INT8_DOT && tiles / bands >= MIN_TILES_TO_UNPACK;
  long unpacked_bytes = unpacks ? a.steps * STORED_STEP * PANEL : 0;
  char* buffers = ctx.panel_scratch.get<char>(ctx.pool.threads() * unpacked_bytes);
  ctx.pool.run(bands * panels, [&](long task, TaskInfo info) {
    long band = task / panels, panel = task % panels;
    long first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
    StoredPanel weights(layer, panel), next(layer, panel + 1);
    if (unpacks) weights = weights.unpacked(buffers + info.thread * unpacked_bytes);
    long calls = a.steps * STORED_STEP / 8;
    FetchNextPanel fetch{next.values, ceil_div(next.bytes, calls * count)};
    for (long tile = first; tile < first + count; tile++) {
      long top = tile * a.height, height = std::min(a.height, rows - top);
      Floats sums[TILE_ROWS][2];
      for (long row = 0; row < height; row++) prefetch_out(top + row, panel);
      auto kernel = unpacks ? stored_kernel<FetchNextPanel, !HAS_INT8_DOT>(layer, height)
                            : stored_kernel<FetchNextPanel>(layer, height);
      kernel(a.at(top), a.steps, layer, weights, fetch, sums);
      for (long row = 0; row < height; row++) epilogue(top + row, panel, sums[row]);
      fetch.ahead += calls * fetch.bytes_per_call;
    }
  });
}

// Multiplies with the kernel that suits this number of rows. Both give bit-identical results.
void multiply_stored_panels(Context& ctx, const auto& a, long rows, const Linear& layer,
                            auto epilogue, auto prefetch_out) {
  if constexpr (!requires { a.tile_for(TaskInfo{}); })  // PrivateTiles have at most one tile
    if (rows > TILE_ROWS) return multiply_stored_bands(ctx, a, rows, layer, epilogue, prefetch_out);
  multiply_stored_tile(ctx, a, rows, layer, epilogue, prefetch_out);
}
