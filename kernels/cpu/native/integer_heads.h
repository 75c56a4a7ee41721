// Queries, keys and values as integers, scaled so that an outlier does not coarsen the others.
//
// A sum of products is at most the product of its sides' lengths. So each side of 16 bits is scaled
// by its length, and no 32-bit sum can overflow. Sums of bytes stay far below that.
#pragma once

#include "heads.h"
#include "operands.h"

constexpr int MAX_STEPS = MAX_HEAD_DIM / LANES;
constexpr float KEY_LENGTH = 32700;      // a query's too
constexpr float COLUMN_LENGTH = 8170;    // of a stretch's values
constexpr int LARGEST_WEIGHT = 1 << 14;  // so the length of a stretch's weights is at most 2^18
static_assert(STRETCH <= 256);
// Rounding adds at most 8 to the length of 256 terms, and 16 with dither.
static_assert((KEY_LENGTH + 8) * (KEY_LENGTH + 8) < 0x1p31);
static_assert((COLUMN_LENGTH + 8) * (16 * (LARGEST_WEIGHT + 2) + 16) < 0x1p31);
constexpr float TINY = 1e-30f;  // keeps a channel of zeros from dividing by zero

// A number for each channel of one head's queries, and of its keys.
struct Channels {
  Floats queries[MAX_STEPS] = {}, keys[MAX_STEPS] = {};

  void add_squares(const float* query, const float* key, long head_dim) {
    for (long i = 0; i * LANES < head_dim; i++) {
      Floats q = vector_of(query, i, head_dim), k = vector_of(key, i, head_dim);
      queries[i] = fma(q, q, queries[i]), keys[i] = fma(k, k, keys[i]);
    }
  }

  void add(const Channels& more) {
    for (long i = 0; i < MAX_STEPS; i++) queries[i] += more.queries[i], keys[i] += more.keys[i];
  }

  bool are_finite() const {
    Floats sum = {};
    for (long i = 0; i < MAX_STEPS; i++) sum += queries[i] + keys[i];
    return lane_sum(sum) < INFINITY;
  }

  // Turns sums of squares into factors that make each channel as large in the queries as in the
  // keys. That keeps the scores, and minimises the lengths that their errors grow with.
  Channels balance() const {
    auto root = [](float squares) { return std::sqrt(std::sqrt(squares + TINY)); };
    Channels factors;
    for (long i = 0; i < MAX_STEPS; i++) {
      for (int n = 0; n < LANES; n++)
        factors.queries[i][n] = root(keys[i][n]) / root(queries[i][n]);
      factors.keys[i] = 1 / factors.queries[i];
    }
    return factors;
  }
};

// A query or a key on its way to integers.
template <class Term>
struct Head {
  Floats vectors[MAX_STEPS];
  long steps;

  static long steps_for(long head_dim) { return ceil_div(head_dim, LANES); }

  Head(const float* x, const Floats* factors, long head_dim) : steps(steps_for(head_dim)) {
    for (long i = 0; i < steps; i++) vectors[i] = vector_of(x, i, head_dim) * factors[i];
  }

  float least_scale() const { return scale_for_length(vectors, steps, KEY_LENGTH); }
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
  Floats vectors[MAX_STEPS];
  long steps;

  static long steps_for(long head_dim) { return ceil_div(head_dim, 2 * LANES); }

  Head(const float* x, const Floats* factors, long head_dim) : steps(steps_for(head_dim)) {
    auto some = [=](long i) { return vector_of(x, i, head_dim) * factors[i] * KEEPS_LENGTH; };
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
  bool is_coarse;   // whether a value is so large that the rest of its channel lost too many bits
  Channels squares;
  Floats key_scales[STRETCH / LANES], channel_scales[MAX_STEPS];
  // Each token's value is divided by its size, and its weight is multiplied by it.
  Floats log_sizes[STRETCH / LANES], inverse_sizes[STRETCH / LANES];

  long groups() const { return ceil_div(count, PANEL) * 2; }

  // The last key stands in for missing ones, which get no weight.
  void put_keys(auto key_at) {
    for (long token = 0; token < groups() * LANES; token++) {
      Head<Term> key = key_at(std::min(token, count - 1));
      float scale = key_scales[token / LANES][token % LANES] = key.least_scale();
      for (long step = 0; step < key.steps; step++) {
        Term terms[LANES], *block = keys + (token / LANES * key.steps + step) * BLOCK;
        key.put_key(step, 1 / scale, terms);
        for (int term = 0; term < LANES; term += 2)
          std::memcpy(block + term * LANES + token % LANES * 2, terms + term, 2 * sizeof *terms);
      }
    }
  }

  void put_values(long head_dim, auto value_at) {
    long steps = ceil_div(head_dim, LANES);
    Floats rows[count * steps], means[MAX_STEPS] = {}, shrinks[MAX_STEPS];
    for (long token = 0; token < count; token++) {
      const float* value = value_at(token);
      for (long i = 0; i < steps; i++)
        means[i] += abs(rows[token * steps + i] = vector_of(value, i, head_dim));
    }
    for (long i = 0; i < steps; i++)
      means[i] = means[i] / float(count) + TINY, shrinks[i] = 1 / means[i];
    float token_sizes[STRETCH] = {};
    for (long token = 0; token < count; token++) {
      Floats sum = {};
      for (long i = 0; i < steps; i++) sum += abs(rows[token * steps + i] *= shrinks[i]);
      token_sizes[token] = lane_sum(sum) / head_dim + 0x1p-30f;
    }
    for (long i = 0; i < groups(); i++) {
      // A float's bits are close enough to its logarithm.
      Floats logs = to_floats(load<Ints>(token_sizes + i * LANES)) * 0x1p-23f - 127;
      Ints exists = first_lanes(count - i * LANES);
      log_sizes[i] = exists ? logs : splat(-INFINITY);
      inverse_sizes[i] = exists ? exp2(-logs) : Floats{};
    }
    is_coarse = false;
    for (long i = 0; i < steps; i++)
      channel_scales[i] = put_channels(i, rows + i, steps) * means[i];
  }

 private:
  // Rounds LANES channels of the values, and gives their scales.
  Floats put_channels(long step, const Floats* rows, long stride) {
    // With a length of more times its usual value, a channel is coarser than in bfloat16.
    constexpr float MOST_OVER_USUAL = 80;
    auto some = [&](size_t token) {
      if (long(token) >= count) return Floats{};
      return rows[token * stride] * inverse_sizes[token / LANES][token % LANES];
    };
    Floats squared = {}, sum = {}, largest = {}, lengths;
    for (long token = 0; token < count; token++) {
      Floats size = abs(some(token));
      squared = fma(size, size, squared), sum += size, largest = max(largest, size);
    }
    for (int i = 0; i < LANES; i++) lengths[i] = std::sqrt(squared[i]);
    is_coarse |= lane_max(lengths * float(count - 1) - (sum - largest) * MOST_OVER_USUAL) > 0;
    Floats scales = (lengths + 1e-17f) / COLUMN_LENGTH, shrink = 1 / scales;
    auto whole = [&](long token) { return Ints(fma(some(token), shrink, splat(ROUNDER))); };
    for (long token = 0; token < groups() * LANES; token += 2) {
      Ints pairs = (whole(token) & 0xffff) | whole(token + 1) << 16;
      std::memcpy(values + (step * LANES * groups() + token) * LANES, &pairs, sizeof pairs);
    }
    return scales;
  }
};
