// The AMX version of attention.h. Here the softmax takes longer than the two products.
//
// To hide that cost, the softmax of one panel of scores runs while AMX multiplies the next. There
// is no separate pass to find a row's maximum score. Instead, the softmax weights are exp2(score -
// base), and a row's base is raised only when a weight would exceed about MAX_SOFTMAX_WEIGHT.
#pragma once

#include "attention_result.h"
#include "kv_layout.h"

constexpr int QUERIES_PER_TASK = 8 * TILE_ROWS;
constexpr long QUERY_VALUES_PER_TASK = QUERIES_PER_TASK * MAX_PACKED_HEAD_DIM;

// Returns the most queries that an Attention takes. Wide heads would overflow the L2 cache.
constexpr long queries_per_task(long head_dim) {
  return head_dim <= MAX_PACKED_HEAD_DIM ? QUERIES_PER_TASK : QUERY_VALUES_PER_TASK / MAX_HEAD_DIM;
}

// attention.h describes the public methods.
class Attention {
 public:
  Attention(long head_dim, float log2_scale)
      : head_dim_(head_dim), scale_(log2_scale), queries_{query_values_, steps_for(head_dim)} {}

  void add_query(const float* query, KeyRange keys, AttentionResult out) {
    for (long i = 0; i < head_dim_; i += PANEL) {
      auto vec = [&](long first) { return load_first(query + first, head_dim_ - first); };
      store_bf16(queries_.at(count_, i / LANES), vec(i), vec(i + LANES));
      std::fill_n(acc(count_, i), PANEL, 0);
    }
    rows_[count_++] = {Floats{}, NO_BASE, keys, out};
  }

  void run(auto group_at, auto find_next) {
    KeyRange keys = keys_of(rows_, count_);
    for (long first_key = keys.first_tile_key(); first_key < keys.end; first_key += KV_TILE) {
      find_groups(groups_, first_key, keys, group_at);
      find_next(first_key, next_keys_);
      paired_groups_ = 2 * keys.skipped_panels(first_key);
      for (long top = 0; top < count_; top += TILE_ROWS)
        attend(top, std::min<long>(TILE_ROWS, count_ - top), first_key);
    }
    for (long row = 0; row < count_; row++) {
      float total = reduce_sum(rows_[row].total), scale = 1 / total;
      rows_[row].out.add({rows_[row].base, total}, head_dim_,
                         [&](long i) { return load(acc(row, i)) * scale; });
    }
  }

 private:
  static constexpr float NO_BASE = -1e30f, MAX_SOFTMAX_WEIGHT = 0x1p30f;

  struct Row {
    Floats total;  // the sum of its weights, exp2(score - base), by lane
    float base;
    KeyRange keys;
    AttentionResult out;
  };

  // Returns an address in the weighted sums of values: [tile][panel][TILE_ROWS][PANEL].
  float* acc(size_t row, size_t dim) {
    size_t panel = row / TILE_ROWS * queries_.steps / DEPTH + dim / PANEL;
    return accs_ + (panel * TILE_ROWS + row % TILE_ROWS) * PANEL + dim % PANEL;
  }

  void attend(long top, long height, long first_key) {
    KeyRange range = keys_of(rows_ + top, height);
    long keys = std::min<long>(KV_TILE, range.end - first_key);
    if (keys <= 0 || range.first >= first_key + KV_TILE) return;
    long panels = ceil_div(keys, PANEL), steps = ceil_div(head_dim_, LANES);
    long rows_per_chunk = ceil_div(height, queries_.steps / DEPTH);
    // The panels before a sliding window would only add zeros, so they are skipped.
    long skipped = range.skipped_panels(first_key);
    for (long panel = skipped; panel < panels; panel++) {
      const TokenGroup<>* now = groups_ + 2 * panel;
      long done = 0;
      auto blocks = [&](long step) {
        if (!top) prefetch_kv(2 * panel, 2 * panels, step);
        return Blocks<2>{now[0].keys + step * BLOCK, now[1].keys + step * BLOCK};
      };
      auto overlapped = [&] {
        long first = std::exchange(done, std::min(height, done + rows_per_chunk));
        if (panel > skipped) softmax(top, first, done, panel - 1, first_key);
      };
      multiply_tile(height, queries_.at(top), queries_.steps, {CACHE_LINE, false}, blocks,
                    overlapped, scores_[panel % 2][0]);
    }
    pair_values(2 * panels, steps);
    softmax(top, 0, height, panels - 1, first_key);
    for (long step = 0; step < steps; step += 2) {
      auto blocks = [&](long group) {
        const Bf16* values = paired_ + (2 * skipped + group) * steps * BLOCK;
        return Blocks<2>{values + step * DEPTH * BLOCK,
                         values + std::min(step + 1, steps - 1) * DEPTH * BLOCK};
      };
      multiply_tile(
          height, weights_[skipped][0], 2 * (panels - skipped), {CACHE_LINE, true}, blocks, [] {},
          acc(top, step * LANES));
    }
  }

  void prefetch_kv(long group, long groups, long step) const {
    for (long i = group; i < group + 2; i++) {
      if (i + 2 < groups)
        prefetch(groups_[i + 2].keys + step * BLOCK, DEPTH * BLOCK * sizeof(Bf16));
      prefetch(groups_[i].values + step * BLOCK, DEPTH * BLOCK * sizeof(Bf16));
    }
  }

  // Copies the token groups' values into `paired_`, with each two groups adjacent. One AMX load
  // reads two groups, and in the KV cache they may be on different pages.
  void pair_values(long groups, long steps) {
    for (long i = paired_groups_; i < groups; i++)
      for (long step = 0; step < steps; step++) {
        if (next_keys_[i]) prefetch(next_keys_[i] + step * BLOCK, BLOCK * sizeof(Bf16));
        auto from = reinterpret_cast<const float*>(groups_[i].values + step * BLOCK);
        auto to = reinterpret_cast<float*>(paired_ + interleaved(i, step, steps) * BLOCK);
#pragma GCC unroll 8
        for (long at = 0; at < BLOCK / 2; at += LANES) store(to + at, load(from + at));
      }
    paired_groups_ = std::max(paired_groups_, groups);
  }

  // Turns a panel of scores into softmax weights, for the tile's rows from `first` to `end`.
  [[gnu::always_inline]] void softmax(long top, long first, long end, long panel, long first_key) {
    Floats scale = splat(scale_), minus_inf = splat(-INFINITY);
    for (long index = first; index < end; index++) {
      Row& row = rows_[top + index];
      const float* scores = scores_[panel % 2][index];
      Floats left = load(scores), right = load(scores + LANES);
      long start = first_key + panel * PANEL;
      if (long masked = row.keys.first - start; masked > 0) [[unlikely]] {
        left = first_lanes(masked) ? minus_inf : left;
        right = first_lanes(masked - LANES) ? minus_inf : right;
      }
      if (long visible = row.keys.end - start; visible < PANEL) [[unlikely]] {
        left = first_lanes(visible) ? left : minus_inf;
        right = first_lanes(visible - LANES) ? right : minus_inf;
      }
      auto weight = [&](Floats vec) { return fast_exp2(fma(vec, scale, splat(-row.base))); };
      Floats low = weight(left), high = weight(right);
      if (any_above(low + high, MAX_SOFTMAX_WEIGHT)) [[unlikely]] {
        raise_base(top + index, panel, reduce_max(max(left, right)) * scale_);
        low = weight(left), high = weight(right);
      }
      store_bf16(weights_[panel][index], low, high);
      row.total += low + high;
    }
  }

  // Raises a row's base, and rescales its sums and the weights of its first `panels` panels.
  [[gnu::noinline]] void raise_base(long index, long panels, float base) {
    Row& row = rows_[index];
    float old = std::exchange(row.base, base);
    if (old == NO_BASE) return;
    Floats rescale = exp2(splat(old - base));
    row.total *= rescale;
    for (long i = 0; i < head_dim_; i += LANES) store(acc(index, i), load(acc(index, i)) * rescale);
    for (long panel = 0; panel < panels; panel++)
      for (Bf16& weight : weights_[panel][index % TILE_ROWS])
        weight = narrow(widen(weight) * rescale[0]);
  }

  long head_dim_, count_ = 0, paired_groups_ = 0;
  float scale_;
  Operands<> queries_;
  TokenGroup<> groups_[KV_TILE / LANES];
  const Bf16* next_keys_[KV_TILE / LANES] = {};
  Row rows_[QUERIES_PER_TASK];
  alignas(CACHE_LINE) float scores_[2][TILE_ROWS][PANEL];
  alignas(CACHE_LINE) Bf16 weights_[KV_TILE / PANEL][TILE_ROWS][PANEL];
  alignas(CACHE_LINE) Bf16 paired_[KV_TILE * MAX_HEAD_DIM];
  alignas(CACHE_LINE) Bf16 query_values_[QUERY_VALUES_PER_TASK];
  alignas(CACHE_LINE) float accs_[QUERY_VALUES_PER_TASK];
};
