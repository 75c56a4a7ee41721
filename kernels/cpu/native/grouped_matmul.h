// The GROUPED_A8 product: four- or eight-bit weights times int8 activations. Each group of 32 or 64
// terms is summed exactly in integers, and then scaled and accumulated in float32.
#pragma once

#include "operands.h"
#include "stored_weights.h"
#include "vector_matmul.h"

constexpr int RUN_TERMS = 32, RUNS = STORED_STEP / RUN_TERMS;

// One step of a row's activations. A group's scale and sum are stored with its last run of terms.
struct ByteStep {
  int8_t terms[STORED_STEP];
  float scales[RUNS], sums[RUNS];  // a sum of the integers, which the zero point multiplies
};

// Returns where a term of a row's step is stored. With HAS_LANE_PRODUCTS, an even row of a tile and
// the next share their two ByteSteps: each holds one run of both, in alternation.
inline int8_t* term_in(ByteStep* step, size_t term, bool is_odd_row) {
  if (!HAS_LANE_PRODUCTS) return step->terms + term;
  size_t within = term % PAIRED_TERMS, before = term % RUN_TERMS - within;
  return (step - is_odd_row + term / RUN_TERMS)->terms + 2 * before + is_odd_row * PAIRED_TERMS +
         within;
}

struct ByteOperands : Operands<ByteStep> {
  static constexpr long TERMS_PER_STEP = STORED_STEP;
};

// Returns how many activations share a scale. Longer groups take fewer float operations.
inline long activation_group(const Linear& layer) {
  return NIBBLE_SUM_TERMS >= STORED_STEP && layer.group_size % STORED_STEP == 0 ? STORED_STEP
                                                                                : RUN_TERMS;
}

inline void pack_row(const ByteOperands& a, long row, const float* x, long width,
                     InputScaling scaling) {
  constexpr long STEP_VECTORS = STORED_STEP / LANES;
  long vectors = scaling.group / LANES, groups = a.steps * STORED_STEP / scaling.group;
  Floats values[a.steps * STEP_VECTORS];
  float scales[groups];
  scale_row(x, width, scaling, values, a.steps * STEP_VECTORS);
  // All scales are computed first, so that their divisions overlap.
  for (long group = 0; group < groups; group++)
    scales[group] = abs_max(values + group * vectors, vectors) * (1.f / 127);
  ByteStep* first_step = a.at(row);
  bool is_odd_row = row % a.height % 2;
  for (size_t group = 0, first = 0; group < size_t(groups); group++, first += scaling.group) {
    ByteStep& step = first_step[first / STORED_STEP * TILE_ROWS];
    Floats inverse = splat(1 / scales[group]), total = {};
    for (long i = 0; i < vectors; i++) {
      Floats rounded = fma(values[first / LANES + i], inverse, splat(ROUNDING_BIAS));
      store_low_bytes(term_in(&step, first % STORED_STEP + i * LANES, is_odd_row), Ints(rounded));
      total += rounded - ROUNDING_BIAS;
    }
    long last_run = (first + scaling.group - 1) % STORED_STEP / RUN_TERMS;
    step.scales[last_run] = scales[group], step.sums[last_run] = reduce_sum(total);
  }
}

// Quantizes and packs rows for a GROUPED_A8 layer.
ByteOperands pack_bytes(Context& ctx, long rows, long width, InputScaling scaling, auto row_at) {
  ByteOperands a{new_operands<ByteStep>(ctx.scratch, rows, ceil_div(width, STORED_STEP))};
  ctx.pool.run_rows(rows, rows_per_packing_task(width, a.height),
                    [&](long row) { pack_row(a, row, row_at(row), width, scaling); });
  return a;
}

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
template <Storage STORAGE, int ROWS, class Fetch>
void multiply_stored(const ByteStep* a, long steps, const Linear& layer, long index, Fetch fetch,
                     Floats (*out)[2]) {
  constexpr long RUN_BYTES = RUN_TERMS * StoredPanel::TERM_BYTES<STORAGE>;
  StoredPanel panel(layer, index);
  long group_size = layer.group_size, terms_per_sum = activation_group(layer);
  long group = 0, left_in_group = group_size;
  const char* run = panel.values;
  for (int row = 0; row < ROWS; row++) out[row][0] = out[row][1] = Floats{};
  for (long step = 0; step < steps; step++, a += TILE_ROWS)
    for (long first = 0; first < STORED_STEP;) {
      Ints sums[ROWS][2] = {};
      long end = first + terms_per_sum;
#pragma GCC unroll 1
      do {
        add_run<STORAGE>(sums, a, first, run, fetch);
        first += RUN_TERMS, run += RUN_BYTES;
      } while (first < end);
#if HAS_LANE_PRODUCTS
      order_sums(sums);
      hide_value(out);  // or GCC keeps each row's address in a register, and spills others
#endif
      compiler_barrier();
      GroupScales both = panel.scales_of<STORAGE>(group);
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
template <class Fetch>
auto stored_kernel(const Linear& layer, long rows) {
  constexpr Storage WIDEST = HAS_INT8_DOT ? UINT8 : UINT4;
  static constexpr auto kernels = []<int... ROW>(std::integer_sequence<int, ROW...>) {
    return std::array{std::array{multiply_stored<UINT4, ROW + 1, Fetch>...},
                      std::array{multiply_stored<WIDEST, ROW + 1, Fetch>...}};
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
      stored_kernel<Fetch>(layer, rows)(tile, a.steps, layer, panel, fetch, sums);
    };
    non_temporal ? multiply_with(FetchStream<NON_TEMPORAL>{}) : multiply_with(FetchStream<TO_L1>{});
    for (long row = 0; row < rows; row++) epilogue(row, panel, sums[row]);
  });
}

// Multiplies many rows, in bands that fit in the L2 cache.
void multiply_stored_bands(Context& ctx, const ByteOperands& a, long rows, const Linear& layer,
                           auto epilogue, auto prefetch_out) {
  long panels = layer.panels(), tiles = ceil_div(rows, a.height);
  long operand_bytes = a.size(rows, a.steps) * sizeof(ByteStep);
  long bands = count_bands(ctx.pool.threads(), tiles, panels, operand_bytes, OPERAND_BYTES_IN_L2);
  ctx.pool.run(bands * panels, [&](long task) {
    long band = task / panels, panel = task % panels;
    long first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
    StoredPanel next(layer, panel + 1);
    long calls = a.steps * STORED_STEP / 8;
    FetchNextPanel fetch{next.values, ceil_div(next.bytes, calls * count)};
    for (long tile = first; tile < first + count; tile++) {
      long top = tile * a.height, height = std::min(a.height, rows - top);
      Floats sums[TILE_ROWS][2];
      for (long row = 0; row < height; row++) prefetch_out(top + row, panel);
      stored_kernel<FetchNextPanel>(layer, height)(a.at(top), a.steps, layer, panel, fetch, sums);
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
