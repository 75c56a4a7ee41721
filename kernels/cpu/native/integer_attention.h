// Unmasked attention in integers, for the vision encoder. Queries and keys are int16 or int8. The
// softmax weights and the values are int16.
#pragma once

#include "attention.h"
#include "quantized_qkv.h"

// Offsets that are added to the softmax weights before rounding, so that the rounding errors of
// many equal weights cancel.
alignas(CACHE_LINE) constexpr auto DITHER = [] {
  std::array<float, KV_TILE> offsets;
  for (int key = 0; key < KV_TILE; key++) offsets[key] = (key * 159 % 256 - 127.5f) / 256;
  return offsets;
}();

template <class Term>
class IntegerAttention {
 public:
  IntegerAttention(long head_dim, const Floats* query_factors)
      : head_dim_(head_dim),
        factors_(query_factors),
        queries_{query_values_, QuantizedHead<Term>::steps_for(head_dim)} {}

  void add_query(const float* query, KeyRange, AttentionResult out) {
    QuantizedHead<Term> head(query, factors_, head_dim_);
    float scale = head.min_scale();
    corrections_[count_] =
        head.put_query(1 / scale, [&](long i) { return queries_.at(count_, i); });
    scales_[count_] = scale * LOG2_E / std::sqrt(float(head_dim_));
    rows_[count_++].begin(head_dim_, out);
  }

  void run(const QuantizedKvTile<Term>* kv_tiles, long count) {
    for (auto* kv_tile = kv_tiles; kv_tile < kv_tiles + count; kv_tile++)
      for (long top = 0; top < count_; top += TILE_ROWS)
        attend(top, std::min<long>(TILE_ROWS, count_ - top), *kv_tile);
    for (long row = 0; row < count_; row++) rows_[row].finish(head_dim_);
  }

 private:
  void attend(long top, long height, const QuantizedKvTile<Term>& kv_tile) {
    long groups = kv_tile.groups(), steps = queries_.steps;
    for (long i = 0; i < groups; i += 2) {
      auto blocks = [=, keys = kv_tile.keys + i * steps * BLOCK](long step) {
        return Blocks<2, const Term*>{keys + step * BLOCK, keys + (steps + step) * BLOCK};
      };
      multiply_tile(height, queries_.at(top), steps, blocks, (float*)(scores_[0] + i), KV_TILE);
    }
    float maxima[TILE_ROWS], rescales[TILE_ROWS], gains[TILE_ROWS];
    for (long i = 0; i < height; i++) maxima[i] = to_exponents(scores_[i], top + i, kv_tile);
    for (long i = 0; i < height; i++) {
      SoftmaxState& row = rows_[top + i];
      float tile_max = maxima[i];
      Floats total = softmax(i, tile_max, kv_tile);
      Floats ratio = exp2(splat(-std::abs(tile_max - row.maximum)));
      rescales[i] = tile_max > row.maximum ? ratio[0] : 1;
      gains[i] = tile_max > row.maximum ? 1 : ratio[0];
      row.total = fma(row.total, splat(rescales[i]), total * gains[i]);
      row.maximum = std::max(row.maximum, tile_max);
    }
    for (long step = 0, last = (head_dim_ - 1) / LANES; step <= last; step += 2) {
      long next = std::min(step + 1, last);
      auto blocks = [=, values = kv_tile.values](long i) {
        return Blocks<2, const int16_t*>{values + (step * groups + i) * BLOCK,
                                         values + (next * groups + i) * BLOCK};
      };
      Floats sums[TILE_ROWS][2];
      multiply_tile(height, weights_, ceil_div(kv_tile.count, LANES), blocks, (float*)sums, PANEL);
      for (long row = 0; row < height; row++)
        for (long half = 0; half <= next - step; half++) {
          float* acc = rows_[top + row].acc + (step + half) * LANES;
          Floats added = to_floats(Ints(sums[row][half])) * kv_tile.channel_scales[step + half];
          store(acc, fma(load(acc), splat(rescales[row]), added * gains[row]));
        }
    }
  }

  // Replaces a query's integer scores by the log2 of each token's contribution: its softmax weight
  // times its value's mean magnitude (see QuantizedKvTile::log_sizes). Returns the maximum.
  float to_exponents(Floats* scores, long query, const QuantizedKvTile<Term>& kv_tile) const {
    Floats scale = splat(scales_[query]), maxima[] = {splat(-INFINITY), splat(-INFINITY)};
    int32_t correction = std::is_same_v<Term, W8A8Pair> ? corrections_[query] : 0;
    for (long pair = 0, groups = kv_tile.groups(); pair < groups; pair += 2)
#pragma GCC unroll 2
      for (long half = 0; half < 2; half++) {
        long i = pair + half;
        Floats score = to_floats(Ints(scores[i]) - correction) * kv_tile.key_scales[i];
        maxima[half] = max(maxima[half], scores[i] = fma(score, scale, kv_tile.log_sizes[i]));
      }
    return reduce_max(max(maxima[0], maxima[1]));
  }

  // Quantizes the softmax weights relative to the largest contribution in the KV tile. So an
  // attention sink, whose value is small, costs the other tokens no precision. Returns the softmax
  // denominator, by lane.
  Floats softmax(long row, float maximum, const QuantizedKvTile<Term>& kv_tile) {
    Floats totals[2] = {};
    auto weights_at = [&](long i, Floats& total) {
      Floats weights = fast_exp2(scores_[row][i] - maximum, MAX_WEIGHT);
      total = fma(weights, kv_tile.inverse_sizes[i], total);
      return weights + load(&DITHER[i * LANES]);
    };
#pragma GCC unroll 2
    for (long i = 0, groups = kv_tile.groups(); i < groups; i += 2)
      store_rounded(weights_ + (i * TILE_ROWS + row) * LANES, TILE_ROWS * LANES,
                    weights_at(i, totals[0]), weights_at(i + 1, totals[1]));
    return totals[0] + totals[1];
  }

  long head_dim_, count_ = 0;
  const Floats* factors_;
  Operands<Term> queries_;
  float scales_[QUERIES_PER_TASK];
  int32_t corrections_[QUERIES_PER_TASK];
  SoftmaxState rows_[QUERIES_PER_TASK];
  alignas(CACHE_LINE) Term query_values_[QUERIES_PER_TASK * MAX_PACKED_HEAD_DIM];
  alignas(CACHE_LINE) int16_t weights_[TILE_ROWS * KV_TILE];
  Floats scores_[TILE_ROWS][KV_TILE / LANES];
};
