// Attention for some queries that share their keys, with a running softmax.
//
// Keys are taken in stretches that are counted from the first key, and a masked key adds an exact
// zero. So a query's result does not depend on which other queries come with it.
#pragma once

#ifdef __AMX_BF16__
#include "amx_attention.h"
#else

#include "across_pages.h"
#include "heads.h"
#include "tile.h"

constexpr int QUERIES_PER_TASK = 4 * TILE_ROWS;

// One query's result so far.
struct Mixture {
  float mix[MAX_HEAD_DIM];  // values, weighted by exp2(score - highest)
  Floats total;             // of those weights, lane by lane
  float highest;
  float* out;

  void begin(long head_dim, float* where) {
    for (long i = 0; i < head_dim; i += LANES) store(mix + i, Floats{});
    total = Floats{}, highest = -INFINITY, out = where;
  }

  void finish(long head_dim) const {
    float scale = 1 / lane_sum(total);
    for (long i = 0; i < head_dim; i += LANES)
      store_first(out + i, head_dim - i, load(mix + i) * scale);
  }
};

class Attention {
 public:
  // `log2_scale` is the softmax's scale times log2(e). It must be positive.
  Attention(long head_dim, float log2_scale)
      : head_dim_(head_dim),
        scale_(log2_scale),
        queries_{query_values_, ceil_div(head_dim, LANES)} {}

  void add_query(const float* query, KeyRange keys, float* out) {
    for (long i = 0; i < head_dim_; i += LANES)
      store_operands(queries_.at(count_, i / LANES), load_first(query + i, head_dim_ - i));
    rows_[count_].keys = keys;
    rows_[count_++].begin(head_dim_, out);
  }

  // `group_at(index)` gives the Group of tokens index * LANES onwards.
  // `find_next(first_key, addresses)` may name the keys that are read after that key's stretch.
  void run(auto group_at, auto find_next) {
    KeyRange keys = keys_of(rows_, count_);
    for (long first_key = keys.first_stretch_key(); first_key < keys.end; first_key += STRETCH) {
      find_groups(groups_, first_key, keys, group_at);
      find_next(first_key, next_.keys);
      if (FETCHES_ACROSS_PAGES) next_.begin(head_dim_);
      for (long top = 0; top < count_; top += TILE_ROWS)
        attend(top, std::min<long>(TILE_ROWS, count_ - top), first_key);
    }
    for (long row = 0; row < count_; row++) rows_[row].finish(head_dim_);
  }

 private:
  struct Row : Mixture {
    KeyRange keys;
  };

  void attend(long top, long height, long first_key) {
    KeyRange range = keys_of(rows_ + top, height);
    long keys = std::min<long>(STRETCH, range.end - first_key);
    if (keys <= 0 || range.first >= first_key + STRETCH) return;
    long groups = ceil_div(keys, LANES), steps = queries_.steps;
    bool cold = top == 0 && !next_.count;
    auto multiply = [&]<class Source>(const Operand* a, long steps, Source blocks, auto... out) {
      if constexpr (FETCHES_ACROSS_PAGES)
        if (top == 0 && next_.count)
          return multiply_tile(height, a, steps, WithNextGroups<Source>{blocks, &next_}, out...);
      multiply_tile(height, a, steps, blocks, out...);
    };
    for (long i = 0; i < groups; i += 2) {
      const Group<>*now = groups_ + i, *next = groups_ + std::min(i + 2, (groups - 1) & ~1);
      auto blocks = [=](long step) {
        // In the order of memory, which sets the processor's own prefetching going.
        long half = 2 * step >= steps, first = 4 * step - half * 2 * steps;
        if (cold) prefetch(next[half].keys + first * BLOCK, 4 * BLOCK * sizeof(Bf16));
        return Blocks<2>{now[0].keys + step * BLOCK, now[1].keys + step * BLOCK};
      };
      multiply(queries_.at(top), steps, blocks, scores_[0] + i * LANES, STRETCH);
    }
    float fades[TILE_ROWS];
    for (long row = 0; row < height; row++)
      fades[row] = weigh(rows_[top + row], row, groups, first_key);
    for (long step = 0; step < steps; step += 2) {
      long next = std::min(step + 1, steps - 1);
      auto blocks = [=, this](long i) {
        if (cold && !FETCHES_ACROSS_PAGES) fetch_next_stretch(step / 2 * groups + i);
        return Blocks<2>{groups_[i].values + step * BLOCK, groups_[i].values + next * BLOCK};
      };
      Floats sums[TILE_ROWS][2];
      multiply(weights_, groups, blocks, reinterpret_cast<float*>(sums), PANEL);
      for (long row = 0; row < height; row++)
        for (long half = 0; half <= next - step; half++) {
          float* mix = rows_[top + row].mix + (step + half) * LANES;
          store(mix, fma(load(mix), splat(fades[row]), sums[row][half]));
        }
    }
  }

  // Two blocks at each turn, which comes to the first half of the next stretch.
  void fetch_next_stretch(unsigned turn) const {
    unsigned turns_per_group = queries_.steps;
    if (const Bf16* keys = next_.keys[turn / turns_per_group])
      prefetch(keys + turn % turns_per_group * 2 * BLOCK, 2 * BLOCK * sizeof(Bf16));
  }

  // Turns a row of scores into weights, and gives the factor by which the earlier ones shrink.
  float weigh(Row& row, long index, long groups, long first_key) {
    float* scores = scores_[index];
    long hidden = row.keys.first - first_key, visible = std::max(0L, row.keys.end - first_key);
    if (hidden >= STRETCH) {  // its keys start later, so it has no highest score to subtract yet
      for (long i = 0; i < groups; i++)
        store_operands(weights_ + (i * TILE_ROWS + index) * LANES, Floats{});
      return 1;
    }
    for (long i = 0; i < hidden; i += LANES)
      store(scores + i, first_lanes(hidden - i) ? splat(-INFINITY) : load(scores + i));
    for (long i = visible / LANES * LANES; i < groups * LANES; i += LANES)
      store(scores + i, first_lanes(visible - i) ? load(scores + i) : splat(-INFINITY));
    Floats highests = splat(-INFINITY), total = {}, scale = splat(scale_);
    for (long i = 0; i < groups; i += 2)
      highests = max(highests, max(load(scores + i * LANES),
                                   load(scores + std::min(i + 1, groups - 1) * LANES)));
    float highest = std::max(row.highest, lane_max(highests) * scale_);
    for (long i = 0; i < groups; i++) {
      Floats weights = exp2(fma(load(scores + i * LANES), scale, splat(-highest)));
      store_operands(weights_ + (i * TILE_ROWS + index) * LANES, weights);
      total += weights;
    }
    Floats fade = exp2(splat(row.highest - highest));
    row.total = fma(row.total, fade, total);
    row.highest = highest;
    return fade[0];
  }

  long head_dim_, count_ = 0;
  float scale_;
  Operands<> queries_;
  Group<> groups_[STRETCH / LANES];
  NextGroups next_;
  Row rows_[QUERIES_PER_TASK];
  alignas(CACHE_LINE) Operand
      query_values_[Operands<>::size(QUERIES_PER_TASK, MAX_HEAD_DIM / LANES)];
  alignas(CACHE_LINE) Operand weights_[Operands<>::size(TILE_ROWS, STRETCH / LANES)];
  alignas(CACHE_LINE) float scores_[TILE_ROWS][STRETCH];
};

#endif
