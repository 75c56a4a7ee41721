// Attention with an online softmax, for a set of queries that share one KV head.
//
// Keys are processed in KV tiles that are aligned to key 0 of the sequence, and a masked key adds
// an exact zero. So a query's result does not depend on the other queries of its task.
#pragma once

#include "attention_result.h"

#if HAS_AMX
#include "amx_attention.h"
#else

#include "kv_layout.h"
#include "prefetch.h"
#include "tile.h"

constexpr int QUERIES_PER_TASK = 4 * TILE_ROWS;

// Returns the most queries that an Attention takes.
constexpr long queries_per_task(long /*head_dim*/) { return QUERIES_PER_TASK; }

// The online softmax state of one query.
struct SoftmaxState {
  float acc[MAX_HEAD_DIM];  // the sum of the values, weighted by exp2(score - maximum)
  Floats total;             // the sum of those weights, by lane
  float maximum;
  AttentionResult out;

  void begin(long head_dim, AttentionResult result) {
    for (long i = 0; i < head_dim; i += LANES) store(acc + i, Floats{});
    total = Floats{}, maximum = -INFINITY, out = result;
  }

  void finish(long head_dim) const {
    float sum = reduce_sum(total), scale = 1 / sum;
    out.add({maximum, sum}, head_dim, [&](long i) { return load(acc + i) * scale; });
  }
};

class Attention {
 public:
  // `log2_scale` is the softmax's scale times log2(e). It must be positive.
  Attention(long head_dim, float log2_scale)
      : head_dim_(head_dim),
        scale_(log2_scale),
        queries_{query_values_, ceil_div(head_dim, LANES)},
        steps_inverse_(ceil_div(INVERSE_UNIT, queries_.steps)) {}

  void add_query(const float* query, KeyRange keys, AttentionResult out) {
    for (long i = 0; i < head_dim_; i += LANES)
      store_operands(queries_.at(count_, i / LANES), load_first(query + i, head_dim_ - i));
    rows_[count_].keys = keys;
    rows_[count_++].begin(head_dim_, out);
  }

  // Computes and stores all results. `group_at(index)` returns the TokenGroup that starts at token
  // index * LANES. `find_next(first_key, addresses)` may list the groups to prefetch while the KV
  // tile at `first_key` is processed.
  void run(auto group_at, auto find_next) {
    KeyRange keys = keys_of(rows_, count_);
    for (long first_key = keys.first_tile_key(); first_key < keys.end; first_key += KV_TILE) {
      find_groups(groups_, first_key, keys, group_at);
      find_next(first_key, next_.keys);
      if (PREFETCH_ACROSS_PAGES) next_.begin(head_dim_);
      for (long top = 0; top < count_; top += TILE_ROWS)
        attend(top, std::min<long>(TILE_ROWS, count_ - top), first_key);
    }
    for (long row = 0; row < count_; row++) rows_[row].finish(head_dim_);
  }

 private:
  struct Row : SoftmaxState {
    KeyRange keys;
  };

  void attend(long top, long height, long first_key) {
    KeyRange range = keys_of(rows_ + top, height);
    long keys = std::min<long>(KV_TILE, range.end - first_key);
    if (keys <= 0 || range.first >= first_key + KV_TILE) return;
    // The panels before a sliding window would only add zeros, so they are skipped.
    long skipped = 2 * range.skipped_panels(first_key);
    long groups = ceil_div(keys, LANES) - skipped, steps = queries_.steps;
    const TokenGroup<>* tile = groups_ + skipped;
    bool is_cold = top == 0 && !next_.count;
    auto multiply = [&]<class Source>(const Operand* a, long steps, Source blocks, auto... out) {
      if constexpr (PREFETCH_ACROSS_PAGES)
        if (top == 0 && next_.count)
          return multiply_tile(height, a, steps, WithKvPrefetch<Source>{blocks, &next_}, out...);
      multiply_tile(height, a, steps, blocks, out...);
    };
    for (long i = 0; i < groups; i += 2) {
      const TokenGroup<>*now = tile + i, *next = tile + std::min(i + 2, (groups - 1) & ~1);
      auto blocks = [=](long step) {
        // Prefetching in address order also starts the hardware prefetcher.
        long half = 2 * step >= steps, first = 4 * step - half * 2 * steps;
        if (is_cold) prefetch(next[half].keys + first * BLOCK, 4 * BLOCK * sizeof(Bf16));
        return Blocks<2>{now[0].keys + step * BLOCK, now[1].keys + step * BLOCK};
      };
      multiply(queries_.at(top), steps, blocks, scores_[0] + i * LANES, KV_TILE);
    }
    float rescales[TILE_ROWS];
    for (long row = 0; row < height; row++)
      rescales[row] = softmax(rows_[top + row], row, groups, first_key + skipped * LANES);
    for (long step = 0; step < steps; step += 2) {
      long next = std::min(step + 1, steps - 1);
      auto blocks = [=, this](long i) {
        if (is_cold && !PREFETCH_ACROSS_PAGES) prefetch_next_tile(step / 2 * groups + i);
        return Blocks<2>{tile[i].values + step * BLOCK, tile[i].values + next * BLOCK};
      };
      Floats sums[TILE_ROWS][2];
      multiply(weights_, groups, blocks, reinterpret_cast<float*>(sums), PANEL);
      for (long row = 0; row < height; row++)
        for (long half = 0; half <= next - step; half++) {
          float* acc = rows_[top + row].acc + (step + half) * LANES;
          store(acc, fma(load(acc), splat(rescales[row]), sums[row][half]));
        }
    }
  }

  // Prefetches two blocks of the next KV tile. All the calls for one tile together cover the first
  // half of the next.
  void prefetch_next_tile(unsigned call) const {
    unsigned group = call * steps_inverse_ / INVERSE_UNIT, within = call - group * queries_.steps;
    if (const Bf16* keys = next_.keys[group])
      prefetch(keys + within * 2 * BLOCK, 2 * BLOCK * sizeof(Bf16));
  }

  // Turns a row of scores into softmax weights. Returns the factor that rescales the earlier sums.
  float softmax(Row& row, long index, long groups, long first_key) {
    float* scores = scores_[index];
    long masked = row.keys.first - first_key, visible = std::max(0L, row.keys.end - first_key);
    // The row's keys start in a later KV tile, so it has no maximum to subtract yet.
    if (masked >= groups * LANES) {
      for (long i = 0; i < groups; i++)
        store_operands(weights_ + (i * TILE_ROWS + index) * LANES, Floats{});
      return 1;
    }
    for (long i = 0; i < masked; i += LANES)
      store(scores + i, first_lanes(masked - i) ? splat(-INFINITY) : load(scores + i));
    for (long i = visible / LANES * LANES; i < groups * LANES; i += LANES)
      store(scores + i, first_lanes(visible - i) ? load(scores + i) : splat(-INFINITY));
    Floats maxima = splat(-INFINITY), total = {}, scale = splat(scale_);
    for (long i = 0; i < groups; i += 2)
      maxima = max(maxima, max(load(scores + i * LANES),
                               load(scores + std::min(i + 1, groups - 1) * LANES)));
    float maximum = std::max(row.maximum, reduce_max(maxima) * scale_);
    for (long i = 0; i < groups; i++) {
      Floats weights = exp2(fma(load(scores + i * LANES), scale, splat(-maximum)));
      store_operands(weights_ + (i * TILE_ROWS + index) * LANES, weights);
      total += weights;
    }
    Floats rescale = exp2(splat(row.maximum - maximum));
    row.total = fma(row.total, rescale, total);
    row.maximum = maximum;
    return rescale[0];
  }

  long head_dim_, count_ = 0;
  float scale_;
  Operands<> queries_;
  // A division by the steps would take as long as the multiplies of a short step.
  static constexpr unsigned INVERSE_UNIT = 1 << 20;
  unsigned steps_inverse_;
  TokenGroup<> groups_[KV_TILE / LANES];
  KvPrefetcher next_;
  Row rows_[QUERIES_PER_TASK];
  alignas(CACHE_LINE) Operand
      query_values_[Operands<>::size(QUERIES_PER_TASK, MAX_HEAD_DIM / LANES)];
  alignas(CACHE_LINE) Operand weights_[Operands<>::size(TILE_ROWS, KV_TILE / LANES)];
  alignas(CACHE_LINE) float scores_[TILE_ROWS][KV_TILE];
};

#endif
