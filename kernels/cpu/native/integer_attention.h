// Attention in integers, for queries that all see every key. Queries and keys have 16 bits or are
// Twins; the softmax's weights and the values have 16 bits.
//
// A sum of products is at most the product of its sides' lengths. So each side of 16 bits is scaled
// by its length, and no 32-bit sum can overflow. Sums of bytes stay far below that.
#pragma once

#include "attention.h"
#include "operands.h"

constexpr float KEY_LENGTH = 32700;    // a query's too, so that the gap between two scores fits
constexpr float COLUMN_LENGTH = 8170;  // of a stretch's values
constexpr float WEIGHT_BITS = 14;      // so the length of a stretch's weights is at most 2^18
static_assert(STRETCH <= 256);
// Rounding adds at most 8 to the length of 256 terms.
static_assert(2 * (KEY_LENGTH + 8) * (KEY_LENGTH + 8) < 0x1p31);
static_assert((COLUMN_LENGTH + 8) * ((16 << int(WEIGHT_BITS)) + 8) < 0x1p31);

// A query or a key on its way to integers.
template <class Term>
struct Head {
  Floats vectors[MAX_HEAD_DIM / LANES];
  long steps;

  static long steps_for(long head_dim) { return ceil_div(head_dim, LANES); }

  Head(const float* x, long head_dim) : steps(steps_for(head_dim)) {
    for (long i = 0; i < steps; i++) vectors[i] = load_first(x + i * LANES, head_dim - i * LANES);
  }

  float least_scale() const { return length_of(vectors, steps) / KEY_LENGTH; }
  void put_key(long step, float shrink, Term* to) const {
    store_rounded(to, vectors[step] * shrink);
  }

  // Gives what each of its scores has too much.
  int32_t put_query(float shrink, auto step_at) const {
    for (long step = 0; step < steps; step++) put_key(step, shrink, step_at(step));
    return 0;
  }
};

#ifdef __AVX512VNNI__

// Both sides are spread, which leaves their product as it is. Keys are stored with 128 added.
template <>
struct Head<Twins> {
  Floats vectors[MAX_HEAD_DIM / LANES];
  long steps;

  static long steps_for(long head_dim) { return ceil_div(head_dim, 2 * LANES); }

  Head(const float* x, long head_dim) : steps(steps_for(head_dim)) {
    auto some = [=](long i) {
      return load_first(x + i * LANES, head_dim - i * LANES) * KEEPS_LENGTH;
    };
    for (long i = 0; i < 2 * steps; i += 2)
      spread(vectors[i] = some(i), vectors[i + 1] = some(i + 1));
  }

  float least_scale() const { return largest_of(vectors, 2 * steps) / 127; }
  void put_key(long step, float shrink, Twins* to) const {
    store_twins(to, vectors + 2 * step, shrink, 128);
  }

  int32_t put_query(float shrink, auto step_at) const {
    Ints total = {};
    for (long step = 0; step < steps; step++)
      total += store_twins(step_at(step), vectors + 2 * step, shrink);
    return excess_of(total);
  }
};

#endif

// A stretch of one head's keys and values, in blocks of [LANES / 2][column][2 terms].
template <class Term>
struct Stretch {
  long count;
  Term* keys;       // [group][step], in whole panels
  int16_t* values;  // [step][group], likewise
  float key_scale;
  float value_scales[MAX_HEAD_DIM];

  long groups() const { return ceil_div(count, PANEL) * 2; }

  // The last key stands in for missing ones, which leaves the highest score as it is.
  void put_keys(auto key_at) {
    float largest = 0, nans = 0;
    for (long token = 0; token < count; token++) {
      float scale = key_at(token).least_scale();
      largest = std::max(largest, scale), nans += scale - scale;
    }
    key_scale = largest + nans;
    for (long token = 0; token < groups() * LANES; token++) {
      Head<Term> key = key_at(std::min(token, count - 1));
      for (long step = 0; step < key.steps; step++) {
        Term terms[LANES], *block = keys + (token / LANES * key.steps + step) * BLOCK;
        key.put_key(step, 1 / key_scale, terms);
        for (int term = 0; term < LANES; term += 2)
          std::memcpy(block + term * LANES + token % LANES * 2, terms + term, 2 * sizeof *terms);
      }
    }
  }

  void put_values(long head_dim, auto value_at) {
    for (long first = 0; first < head_dim; first += LANES) {
      auto some = [&](long token) {
        return token < count ? load_first(value_at(token) + first, head_dim - first) : Floats{};
      };
      Floats squares = splat(1e-35f);
      for (long token = 0; token < count; token++) squares += some(token) * some(token);
      for (int i = 0; i < LANES; i++)
        value_scales[first + i] = std::sqrt(squares[i]) / COLUMN_LENGTH;
      auto whole = [&, shrink = 1 / load(value_scales + first)](long token) {
        return Ints(fma(some(token), shrink, splat(ROUNDER)));
      };
      for (long token = 0; token < groups() * LANES; token += 2) {
        Ints pairs = (whole(token) & 0xffff) | whole(token + 1) << 16;
        std::memcpy(values + (first * groups() + token) * LANES, &pairs, sizeof pairs);
      }
    }
  }
};

template <class Term>
class IntegerAttention {
 public:
  explicit IntegerAttention(long head_dim)
      : head_dim_(head_dim), queries_{query_values_, Head<Term>::steps_for(head_dim)} {}

  void add_query(const float* query, long, float* out) {
    Head<Term> own(query, head_dim_);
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
    int32_t highests[TILE_ROWS];
    for (long row = 0; row < height; row++) {
      Ints highest = scores_[row][0];
      for (long i = 0; i < groups; i += 2)
        highest = max(highest, max(scores_[row][i], scores_[row][i + 1]));
      highests[row] = lane_max(highest);
    }
    float fades[TILE_ROWS], gains[TILE_ROWS];
    for (long i = 0; i < height; i++) {
      Mixture& row = rows_[top + i];
      float scale = scales_[top + i] * stretch.key_scale;
      float own = (highests[i] - excesses_[top + i]) * scale;
      Floats total = weigh(i, stretch.count, highests[i], scale);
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
          long at = (step + half) * LANES;
          float* mix = rows_[top + row].mix + at;
          Floats more = to_floats(Ints(sums[row][half])) * load(stretch.value_scales + at);
          store(mix, fma(load(mix), splat(fades[row]), more * gains[row]));
        }
    }
  }

  // Weights are relative to their own stretch's highest, so that one key which draws most of the
  // attention costs only its neighbours their bits. Gives their total, lane by lane.
  Floats weigh(long row, long keys, int32_t highest, float scale) {
    auto weights_at = [&](long i) {
      Floats below = to_floats(scores_[row][i] - highest);
      Floats weights = rough_exp2(fma(below, splat(scale), splat(WEIGHT_BITS)));
      store_rounded(weights_ + (i * TILE_ROWS + row) * LANES, weights);
      return weights;
    };
    Floats total = {};
#pragma GCC unroll 4
    for (long i = 0; i < keys / LANES; i++) total += weights_at(i);
    if (keys % LANES) total += first_lanes(keys % LANES) ? weights_at(keys / LANES) : Floats{};
    return total;
  }

  long head_dim_, count_ = 0;
  Operands<Term> queries_;
  float scales_[QUERIES_PER_TASK];
  int32_t excesses_[QUERIES_PER_TASK];
  Mixture rows_[QUERIES_PER_TASK];
  alignas(CACHE_LINE) Term query_values_[QUERIES_PER_TASK * MAX_HEAD_DIM];
  alignas(CACHE_LINE) int16_t weights_[TILE_ROWS * STRETCH];
  Ints scores_[TILE_ROWS][STRETCH / LANES];
};
