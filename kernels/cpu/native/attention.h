// Attention for some queries that share their keys, with a running softmax.
//
// Keys are taken in stretches that are counted from the first key, and a masked key adds an exact
// zero. So a query's result does not depend on which other queries come with it.
#pragma once

#include "fp8.h"
#include "tile.h"

constexpr int MAX_HEAD_DIM = 256;
constexpr int QUERIES_PER_TASK = 4 * TILE_ROWS;
constexpr int STRETCH = 256;

// One head's keys and values for LANES tokens. Both are rows of blocks: the keys' columns are
// tokens, and the values' terms are. A token that is not there yet must have zeros as its values.
// The values follow the keys, so that a step past the keys' end meets numbers with its zeros.
template <class Stored = Bf16>
struct Group {
  Stored *keys, *values;

  void put(long token, const float* key, const float* value, long head_dim) const {
    for (long first = 0; first < head_dim; first += LANES) {
      Stored narrow_key[LANES], narrow_value[LANES];
      Floats some_key = load_first(key + first, head_dim - first);
      Floats some_value = load_first(value + first, head_dim - first);
      for (int i = 0; i < LANES; i++)
        narrow_to(narrow_key[i], some_key[i]), narrow_to(narrow_value[i], some_value[i]);
      Stored* key_column = keys + first * LANES + in_block(0, token);
      Stored* value_term = values + first * LANES + in_block(token, 0);
      for (int i = 0; i < LANES; i++) key_column[in_block(i, 0)] = narrow_key[i];
      for (int i = 0; i < LANES; i++) value_term[in_block(0, i)] = narrow_value[i];
    }
  }
};

// Value i turns with value i + head_dim / 2. `rotation` is the cosines, then the sines.
inline void rotate(const float* x, const float* rotation, long head_dim, float* out) {
  long half = head_dim / 2;
  for (long i = 0; i < half; i += LANES) {
    auto some = [&](const float* values) { return load_first(values + i, half - i); };
    Floats low = some(x), high = some(x + half), cos = some(rotation), sin = some(rotation + half);
    store_first(out + i, half - i, low * cos - high * sin);
    store_first(out + half + i, half - i, high * cos + low * sin);
  }
}

class Attention {
 public:
  explicit Attention(long head_dim)
      : head_dim_(head_dim), queries_{query_values_, steps_for(head_dim)} {}

  // The query sees the first `keys` keys, and no fewer than the query before it.
  void add_query(const float* query, long keys, float* out) {
    for (long i = 0; i < queries_.steps * LANES; i += LANES) {
      store_operands(queries_.at(count_, i / LANES), load_first(query + i, head_dim_ - i));
      store(rows_[count_].mix + i, Floats{});
    }
    Row& row = rows_[count_++];
    row.total = Floats{}, row.highest = -INFINITY, row.keys = keys, row.out = out;
  }

  // `group_at(index)` gives the Group of tokens index * LANES onwards.
  // `find_next(first_key, addresses)` may name the keys that are read after that key's stretch.
  void run(auto group_at, auto find_next) {
    long keys = rows_[count_ - 1].keys, last_group = (keys - 1) / LANES;
    for (long first_key = 0; first_key < keys; first_key += STRETCH) {
      // A panel is two groups. Past the end the last one stands in, and is masked.
      for (long i = 0, index = first_key / LANES; i < STRETCH / LANES; i++, index++)
        groups_[i] = index <= last_group ? group_at(index) : groups_[i - 1];
      find_next(first_key, next_keys_);
      paired_groups_ = 0;
      for (long top = 0; top < count_; top += TILE_ROWS)
        attend(top, std::min<long>(TILE_ROWS, count_ - top), first_key);
    }
    for (Row* row = rows_; row < rows_ + count_; row++) {
      float scale = 1 / lane_sum(row->total);
      for (long i = 0; i < head_dim_; i += LANES)
        store_first(row->out + i, head_dim_ - i, load(row->mix + i) * scale);
    }
  }

 private:
  struct Row {
    float mix[MAX_HEAD_DIM];  // values, weighted by exp2(score - highest)
    Floats total;             // of those weights, lane by lane
    float highest;
    long keys;
    float* out;
  };

  void attend(long top, long height, long first_key) {
    long keys = std::min<long>(STRETCH, rows_[top + height - 1].keys - first_key);
    if (keys <= 0) return;
    long groups = steps_for(keys), steps = ceil_div(head_dim_, LANES);
    for (long i = 0; i < groups; i += 2) {
      const Group<>*now = groups_ + i, *next = groups_ + std::min(i + 2, (groups - 1) & ~1);
      auto blocks = [=, cold = top == 0](long step) {
        for (int half = 0; cold && half < 2; half++) {
          prefetch(next[half].keys + step * BLOCK, DEPTH * BLOCK * sizeof(Bf16));
          prefetch(now[half].values + step * BLOCK, DEPTH * BLOCK * sizeof(Bf16));
        }
        return Blocks<2>{now[0].keys + step * BLOCK, now[1].keys + step * BLOCK};
      };
      multiply_tile(height, queries_.at(top), steps, blocks, scores_[0] + i * LANES, STRETCH);
    }
    float fades[TILE_ROWS];
    for (long row = 0; row < height; row++)
      fades[row] = weigh(rows_[top + row], row, groups, first_key);
    if (HAS_AMX) pair_values(groups, steps);
    for (long step = 0; step < steps; step += 2) {
      long next = std::min(step + 1, steps - 1);
      auto blocks = [=, this, cold = top == 0](long i) {
        for (long own = i; cold && own < i + DEPTH; own++) fetch_next_keys(step / 2 * groups + own);
        const Bf16* values = HAS_AMX ? paired_ + i * steps * BLOCK : groups_[i].values;
        return Blocks<2>{values + step * DEPTH * BLOCK, values + next * DEPTH * BLOCK};
      };
      Floats sums[TILE_ROWS][2];
      multiply_tile(height, weights_, groups, blocks, reinterpret_cast<float*>(sums), PANEL);
      for (long row = 0; row < height; row++)
        for (long half = 0; half <= next - step; half++) {
          float* mix = rows_[top + row].mix + (step + half) * LANES;
          store(mix, fma(load(mix), splat(fades[row]), sums[row][half]));
        }
    }
  }

  // The matrix unit takes two groups' values at once, and their pages may lie anywhere.
  void pair_values(long groups, long steps) {
    for (long& i = paired_groups_; i < groups; i++)
      for (long step = 0; step < steps; step++)
        for (long at = 0; at < BLOCK; at += 2 * LANES)
          store((float*)(paired_ + in_turns(i, step, steps) * BLOCK + at),
                load(groups_[i].values + step * BLOCK + at));
  }

  // Two blocks at each turn, in the order that they lie in memory.
  void fetch_next_keys(unsigned turn) const {
    unsigned turns_per_group = ceil_div(queries_.steps, 2);
    if (const Bf16* keys = next_keys_[turn / turns_per_group])
      prefetch(keys + turn % turns_per_group * 2 * BLOCK, 2 * BLOCK * sizeof(Bf16));
  }

  // Turns a row of scores into weights, and gives the factor by which the earlier ones shrink.
  float weigh(Row& row, long index, long groups, long first_key) {
    float* scores = scores_[index];
    long visible = std::max(0L, row.keys - first_key);
    for (long i = visible / LANES * LANES; i < groups * LANES; i += LANES)
      store(scores + i, first_lanes(visible - i) ? load(scores + i) : splat(-INFINITY));
    Floats highests = splat(-INFINITY), total = {}, scale = splat(scale_);
    for (long i = 0; i < groups; i += 2)
      highests = max(highests, max(load(scores + i * LANES),
                                   load(scores + std::min(i + 1, groups - 1) * LANES)));
    float highest = std::max(row.highest, lane_max(highests) * scale_);
    for (long i = 0; i < groups; i++) {
      Floats weights = exp2(fma(load(scores + i * LANES), scale, splat(-highest)));
      store_operands(weights_ + in_turns(i, index, TILE_ROWS) * LANES, weights);
      total += weights;
    }
    Floats fade = exp2(splat(row.highest - highest));
    row.total = fma(row.total, fade, total);
    row.highest = highest;
    return fade[0];
  }

  long head_dim_, count_ = 0, paired_groups_;
  float scale_ = LOG2_E / std::sqrt(float(head_dim_));
  Operands<> queries_;
  Group<> groups_[STRETCH / LANES];
  const Bf16* next_keys_[STRETCH / LANES] = {};
  Row rows_[QUERIES_PER_TASK];
  alignas(CACHE_LINE) Operand
      query_values_[Operands<>::size(QUERIES_PER_TASK, MAX_HEAD_DIM / LANES)];
  alignas(CACHE_LINE) Operand weights_[Operands<>::size(TILE_ROWS, STRETCH / LANES)];
  alignas(CACHE_LINE) Bf16 paired_[HAS_AMX ? STRETCH * MAX_HEAD_DIM : 1];
  alignas(CACHE_LINE) float scores_[TILE_ROWS][STRETCH];
};
