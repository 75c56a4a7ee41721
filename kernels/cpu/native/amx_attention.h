// attention.h on the matrix unit, where the softmax takes longer than the products.
//
// So a panel of scores is weighed while the next is multiplied. The weights are not relative to the
// highest score, but to a base that is raised only when one of the query's goes far beyond it.
#pragma once

#include "amx.h"
#include "heads.h"

constexpr int QUERIES_PER_TASK = 8 * TILE_ROWS;

class Attention {
 public:
  Attention(long head_dim, float log2_scale)
      : head_dim_(head_dim), scale_(log2_scale), queries_{query_values_, steps_for(head_dim)} {}

  void add_query(const float* query, KeyRange keys, float* out) {
    for (long i = 0; i < head_dim_; i += PANEL) {
      auto some = [&](long first) { return load_first(query + first, head_dim_ - first); };
      store_operands(queries_.at(count_, i / LANES), some(i), some(i + LANES));
      std::fill_n(mix(count_, i), PANEL, 0);
    }
    rows_[count_++] = {Floats{}, NO_BASE, keys, out};
  }

  void run(auto group_at, auto find_next) {
    KeyRange keys = keys_of(rows_, count_);
    for (long first_key = keys.first_stretch_key(); first_key < keys.end; first_key += STRETCH) {
      find_groups(groups_, first_key, keys, group_at);
      find_next(first_key, next_keys_);
      paired_groups_ = 0;
      for (long top = 0; top < count_; top += TILE_ROWS)
        attend(top, std::min<long>(TILE_ROWS, count_ - top), first_key);
    }
    for (long row = 0; row < count_; row++) {
      float scale = 1 / lane_sum(rows_[row].total);
      for (long i = 0; i < head_dim_; i += LANES)
        store_first(rows_[row].out + i, head_dim_ - i, load(mix(row, i)) * scale);
    }
  }

 private:
  static constexpr float NO_BASE = -1e30f, HEAVIEST = 0x1p30f;

  struct Row {
    Floats total;  // of its weights, exp2(score - base), lane by lane
    float base;
    KeyRange keys;
    float* out;
  };

  // The weighted values: [tile][panel][TILE_ROWS][PANEL].
  float* mix(size_t row, size_t dim) {
    size_t panel = row / TILE_ROWS * queries_.steps / DEPTH + dim / PANEL;
    return mixes_ + (panel * TILE_ROWS + row % TILE_ROWS) * PANEL + dim % PANEL;
  }

  void attend(long top, long height, long first_key) {
    KeyRange range = keys_of(rows_ + top, height);
    long keys = std::min<long>(STRETCH, range.end - first_key);
    if (keys <= 0 || range.first >= first_key + STRETCH) return;
    long panels = ceil_div(keys, PANEL), steps = ceil_div(head_dim_, LANES);
    long rows_per_turn = ceil_div(height, queries_.steps / DEPTH);
    for (long panel = 0; panel < panels; panel++) {
      const Group<>* now = groups_ + 2 * panel;
      long weighed = 0;
      auto blocks = [&](long step) {
        if (!top) fetch(2 * panel, 2 * panels, step);
        return Blocks<2>{now[0].keys + step * BLOCK, now[1].keys + step * BLOCK};
      };
      auto meanwhile = [&] {
        long first = std::exchange(weighed, std::min(height, weighed + rows_per_turn));
        if (panel) weigh(top, first, weighed, panel - 1, first_key);
      };
      multiply_tile(height, queries_.at(top), queries_.steps, {CACHE_LINE, false}, blocks,
                    meanwhile, scores_[panel % 2][0]);
    }
    pair_values(2 * panels, steps);
    weigh(top, 0, height, panels - 1, first_key);
    for (long step = 0; step < steps; step += 2) {
      auto blocks = [&](long group) {
        const Bf16* values = paired_ + group * steps * BLOCK;
        return Blocks<2>{values + step * DEPTH * BLOCK,
                         values + std::min(step + 1, steps - 1) * DEPTH * BLOCK};
      };
      multiply_tile(
          height, weights_[0][0], 2 * panels, {CACHE_LINE, true}, blocks, [] {},
          mix(top, step * LANES));
    }
  }

  void fetch(long group, long groups, long step) const {
    for (long i = group; i < group + 2; i++) {
      if (i + 2 < groups)
        prefetch(groups_[i + 2].keys + step * BLOCK, DEPTH * BLOCK * sizeof(Bf16));
      prefetch(groups_[i].values + step * BLOCK, DEPTH * BLOCK * sizeof(Bf16));
    }
  }

  // The unit takes two groups' values at once, and their pages may lie anywhere.
  void pair_values(long groups, long steps) {
    for (long i = paired_groups_; i < groups; i++)
      for (long step = 0; step < steps; step++) {
        if (next_keys_[i]) prefetch(next_keys_[i] + step * BLOCK, BLOCK * sizeof(Bf16));
        auto from = reinterpret_cast<const float*>(groups_[i].values + step * BLOCK);
        auto to = reinterpret_cast<float*>(paired_ + in_turns(i, step, steps) * BLOCK);
#pragma GCC unroll 8
        for (long at = 0; at < BLOCK / 2; at += LANES) store(to + at, load(from + at));
      }
    paired_groups_ = std::max(paired_groups_, groups);
  }

  // Turns a panel of scores into weights, for the tile's rows from `first` to `end`.
  [[gnu::always_inline]] void weigh(long top, long first, long end, long panel, long first_key) {
    Floats scale = splat(scale_), none = splat(-INFINITY);
    for (long index = first; index < end; index++) {
      Row& row = rows_[top + index];
      const float* scores = scores_[panel % 2][index];
      Floats left = load(scores), right = load(scores + LANES);
      long start = first_key + panel * PANEL;
      if (long hidden = row.keys.first - start; hidden > 0) [[unlikely]] {
        left = first_lanes(hidden) ? none : left;
        right = first_lanes(hidden - LANES) ? none : right;
      }
      if (long visible = row.keys.end - start; visible < PANEL) [[unlikely]] {
        left = first_lanes(visible) ? left : none;
        right = first_lanes(visible - LANES) ? right : none;
      }
      auto weight = [&](Floats some) { return rough_exp2(fma(some, scale, splat(-row.base))); };
      Floats low = weight(left), high = weight(right);
      if (any_above(low + high, HEAVIEST)) [[unlikely]] {
        raise_base(top + index, panel, lane_max(max(left, right)) * scale_);
        low = weight(left), high = weight(right);
      }
      store_operands(weights_[panel][index], low, high);
      row.total += low + high;
    }
  }

  [[gnu::noinline]] void raise_base(long index, long panels, float base) {
    Row& row = rows_[index];
    float old = std::exchange(row.base, base);
    if (old == NO_BASE) return;
    Floats fade = exp2(splat(old - base));
    row.total *= fade;
    for (long i = 0; i < head_dim_; i += LANES) store(mix(index, i), load(mix(index, i)) * fade);
    for (long panel = 0; panel < panels; panel++)
      for (Bf16& weight : weights_[panel][index % TILE_ROWS])
        weight = narrow(widen(weight) * fade[0]);
  }

  long head_dim_, count_ = 0, paired_groups_ = 0;
  float scale_;
  Operands<> queries_;
  Group<> groups_[STRETCH / LANES];
  const Bf16* next_keys_[STRETCH / LANES] = {};
  Row rows_[QUERIES_PER_TASK];
  alignas(CACHE_LINE) float scores_[2][TILE_ROWS][PANEL];
  alignas(CACHE_LINE) Bf16 weights_[STRETCH / PANEL][TILE_ROWS][PANEL];
  alignas(CACHE_LINE) Bf16 paired_[STRETCH * MAX_HEAD_DIM];
  alignas(CACHE_LINE) Bf16 query_values_[QUERIES_PER_TASK * MAX_HEAD_DIM];
  alignas(CACHE_LINE) float mixes_[QUERIES_PER_TASK * MAX_HEAD_DIM];
};
