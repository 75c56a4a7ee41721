// Quantizes and packs activations as int8 in groups, for the GROUPED_A8 product.
#pragma once

#include "operands.h"
#include "stored_weights.h"

constexpr int RUNS = STORED_STEP / RUN_TERMS;

// Without HAS_INT8_DOT, a lane holds two int16 sums, each of 32 products in a group of 64 terms.
// Those of 15 * 127 would overflow. So a sum starts at -NIBBLE_CENTER times its activations' sum,
// which leaves products of at most 8 * 127. It may wrap around on the way, but is exact at the end.
constexpr int NIBBLE_CENTER = 8;
static_assert(STORED_STEP / 2 * NIBBLE_CENTER * 127 <= INT16_MAX);

// One step of a row's activations. A group's scale and sum are stored with its last run of terms.
struct ByteStep {
  int8_t terms[STORED_STEP];
  float scales[RUNS], sums[RUNS];  // a sum of the integers, which the zero point multiplies
#if !HAS_INT8_DOT
  int16_t initial_sums[RUNS][2];  // see NIBBLE_CENTER
#endif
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
#if !HAS_INT8_DOT
    // Of every four terms, the first two go to a lane's low sum and the others to its high sum.
    float high = reduce_sum(lane_indices() & 2 ? total : Floats{});
    auto initial = [](float sum) {  // a cast would be undefined for a NaN
      return int16_t(std::bit_cast<int32_t>(ROUNDING_BIAS - NIBBLE_CENTER * sum));
    };
    step.initial_sums[last_run][0] = initial(step.sums[last_run] - high);
    step.initial_sums[last_run][1] = initial(high);
#endif
  }
}

// Quantizes and packs rows for a GROUPED_A8 layer.
ByteOperands pack_bytes(Context& ctx, long rows, long width, InputScaling scaling, auto row_at) {
  ByteOperands a{new_operands<ByteStep>(ctx.scratch, rows, ceil_div(width, STORED_STEP))};
  ctx.pool.run_rows(rows, rows_per_packing_task(width, a.height),
                    [&](long row) { pack_row(a, row, row_at(row), width, scaling); });
  return a;
}
