// Attention in integers, for queries that all see every key. Queries and keys have 16 bits or are
// Twins; the softmax's weights and the values have 16 bits.
#pragma once

#include "attention.h"
#include "integer_heads.h"

// Added to the weights before they are rounded, so that many equal ones do not all err one way.
alignas(CACHE_LINE) constexpr auto DITHER = [] {
  std::array<float, STRETCH> offsets;
  for (int key = 0; key < STRETCH; key++) offsets[key] = (key * 159 % 256 - 127.5f) / 256;
  return offsets;
}();

template <class Term>
class IntegerAttention {
 public:
  IntegerAttention(long head_dim, const Floats* query_factors)
      : head_dim_(head_dim),
        factors_(query_factors),
        queries_{query_values_, Head<Term>::steps_for(head_dim)} {}

  void add_query(const float* query, KeyRange, float* out) {
    Head<Term> own(query, factors_, head_dim_);
    float scale = own.least_scale();
    excesses_[count_] = own.put_query(1 / scale, [&](long i) { return queries_.at(count_, i); });
    scales_[count_] = scale * LOG2_E / std::sqrt(float(head_dim_));
    rows_[count_++].begin(head_dim_, out);
  }

  void run(const Stretch<Term>* stretches, long count) {
    for (auto* stretch = stretches; stretch < stretches + count; stretch++)
      for (long top = 0; top < count_; top += TILE_ROWS)
        attend(top, std::min<long>(TILE_ROWS, count_ - top), *stretch);
    for (long row = 0; row < count_; row++) rows_[row].finish(head_dim_);
  }

 private:
  void attend(long top, long height, const Stretch<Term>& stretch) {
    long groups = stretch.groups(), steps = queries_.steps;
    for (long i = 0; i < groups; i += 2) {
      auto blocks = [=, keys = stretch.keys + i * steps * BLOCK](long step) {
        return Blocks<2, const Term*>{keys + step * BLOCK, keys + (steps + step) * BLOCK};
      };
      multiply_tile(height, queries_.at(top), steps, blocks, (float*)(scores_[0] + i), STRETCH);
    }
    float highests[TILE_ROWS], fades[TILE_ROWS], gains[TILE_ROWS];
    for (long i = 0; i < height; i++) highests[i] = to_exponents(scores_[i], top + i, stretch);
    for (long i = 0; i < height; i++) {
      Mixture& row = rows_[top + i];
      float own = highests[i];
      Floats total = weigh(i, own, stretch);
      Floats shrink = exp2(splat(-std::abs(own - row.highest)));
      fades[i] = own > row.highest ? shrink[0] : 1, gains[i] = own > row.highest ? 1 : shrink[0];
      row.total = fma(row.total, splat(fades[i]), total * gains[i]);
      row.highest = std::max(row.highest, own);
    }
    for (long step = 0, last = (head_dim_ - 1) / LANES; step <= last; step += 2) {
      long next = std::min(step + 1, last);
      auto blocks = [=, values = stretch.values](long i) {
        return Blocks<2, const int16_t*>{values + (step * groups + i) * BLOCK,
                                         values + (next * groups + i) * BLOCK};
      };
      Floats sums[TILE_ROWS][2];
      multiply_tile(height, weights_, ceil_div(stretch.count, LANES), blocks, (float*)sums, PANEL);
      for (long row = 0; row < height; row++)
        for (long half = 0; half <= next - step; half++) {
          float* mix = rows_[top + row].mix + (step + half) * LANES;
          Floats more = to_floats(Ints(sums[row][half])) * stretch.channel_scales[step + half];
          store(mix, fma(load(mix), splat(fades[row]), more * gains[row]));
        }
    }
  }

  // Turns a query's integer scores into the logarithms of what each token adds to its result: its
  // weight times its value's size. Gives the highest.
  float to_exponents(Floats* scores, long query, const Stretch<Term>& stretch) const {
    Floats scale = splat(scales_[query]), highests[] = {splat(-INFINITY), splat(-INFINITY)};
    int32_t excess = std::is_same_v<Term, Twins> ? excesses_[query] : 0;
    for (long pair = 0, groups = stretch.groups(); pair < groups; pair += 2)
#pragma GCC unroll 2
      for (long half = 0; half < 2; half++) {
        long i = pair + half;
        Floats score = to_floats(Ints(scores[i]) - excess) * stretch.key_scales[i];
        highests[half] = max(highests[half], scores[i] = fma(score, scale, stretch.log_sizes[i]));
      }
    return lane_max(max(highests[0], highests[1]));
  }

  // Weights are relative to the token that adds most in their stretch. So an attention sink, whose
  // value is small, costs the others no bits. Gives the softmax's total, lane by lane.
  Floats weigh(long row, float highest, const Stretch<Term>& stretch) {
    Floats totals[2] = {};
    auto weights_at = [&](long i, Floats& total) {
      Floats weights = rough_exp2(scores_[row][i] - highest, LARGEST_WEIGHT);
      total = fma(weights, stretch.inverse_sizes[i], total);
      return weights + load(&DITHER[i * LANES]);
    };
#pragma GCC unroll 2
    for (long i = 0, groups = stretch.groups(); i < groups; i += 2)
      store_rounded(weights_ + (i * TILE_ROWS + row) * LANES, TILE_ROWS * LANES,
                    weights_at(i, totals[0]), weights_at(i + 1, totals[1]));
    return totals[0] + totals[1];
  }

  long head_dim_, count_ = 0;
  const Floats* factors_;
  Operands<Term> queries_;
  float scales_[QUERIES_PER_TASK];
  int32_t excesses_[QUERIES_PER_TASK];
  Mixture rows_[QUERIES_PER_TASK];
  alignas(CACHE_LINE) Term query_values_[QUERIES_PER_TASK * MAX_HEAD_DIM];
  alignas(CACHE_LINE) int16_t weights_[TILE_ROWS * STRETCH];
  Floats scores_[TILE_ROWS][STRETCH / LANES];
};
