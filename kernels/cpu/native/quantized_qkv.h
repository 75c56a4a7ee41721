// Quantizes queries, keys and values for integer attention, with scales that confine an outlier's
// effect to its own token or channel.
//
// A dot product is at most the product of the L2 norms. So each int16 vector is scaled to a fixed
// norm, and no int32 sum can overflow. Sums of int8 products stay far below that limit.
#pragma once

#include "kv_layout.h"
#include "operands.h"
#include "w8a8.h"

constexpr int MAX_STEPS = MAX_PACKED_HEAD_DIM / LANES;
constexpr float KEY_NORM = 32700;    // the L2 norm of a quantized key or query
constexpr float COLUMN_NORM = 8170;  // the L2 norm of one channel of a KV tile's values
// The largest softmax weight. The L2 norm of a KV tile's weights is then at most 2^18.
constexpr int MAX_WEIGHT = 1 << 14;
static_assert(KV_TILE <= 256);
// Rounding adds at most 8 to the norm of 256 terms, or 16 with dither.
static_assert((KEY_NORM + 8) * (KEY_NORM + 8) < 0x1p31);
static_assert((COLUMN_NORM + 8) * (16 * (MAX_WEIGHT + 2) + 16) < 0x1p31);
constexpr float TINY = 1e-30f;  // avoids dividing by zero for a channel of zeros

// One number for each channel of a head's queries and keys: a sum of squares, or a scale factor.
struct ChannelStats {
  Floats queries[MAX_STEPS] = {}, keys[MAX_STEPS] = {};

  void add_squares(const float* query, const float* key, long head_dim) {
    for (long i = 0; i * LANES < head_dim; i++) {
      Floats q = load_step(query, i, head_dim), k = load_step(key, i, head_dim);
      queries[i] = fma(q, q, queries[i]), keys[i] = fma(k, k, keys[i]);
    }
  }

  void add(const ChannelStats& other) {
    for (long i = 0; i < MAX_STEPS; i++) queries[i] += other.queries[i], keys[i] += other.keys[i];
  }

  bool are_finite() const {
    Floats sum = {};
    for (long i = 0; i < MAX_STEPS; i++) sum += queries[i] + keys[i];
    return reduce_sum(sum) < INFINITY;
  }

  // Turns sums of squares into factors that make each channel equally large in queries and keys.
  // The factors leave the scores unchanged. They minimise the product of the query and key norms,
  // which the rounding error is proportional to.
  ChannelStats balance() const {
    auto root = [](float squares) { return std::sqrt(std::sqrt(squares + TINY)); };
    ChannelStats factors;
    for (long i = 0; i < MAX_STEPS; i++) {
      for (int n = 0; n < LANES; n++)
        factors.queries[i][n] = root(keys[i][n]) / root(queries[i][n]);
      factors.keys[i] = 1 / factors.queries[i];
    }
    return factors;
  }
};

// A query or a key, multiplied by its channel factors and ready to be rounded to `Term`.
template <class Term>
struct QuantizedHead {
  Floats vectors[MAX_STEPS];
  long steps;

  static long steps_for(long head_dim) { return ceil_div(head_dim, LANES); }

  QuantizedHead(const float* x, const Floats* factors, long head_dim) : steps(steps_for(head_dim)) {
    for (long i = 0; i < steps; i++) vectors[i] = load_step(x, i, head_dim) * factors[i];
  }

  float min_scale() const { return scale_for_norm(vectors, steps, KEY_NORM); }
  void put_key(long step, float inverse, Term* to) const {
    store_rounded(to, vectors[step] * inverse);
  }

  // Stores the query. Returns the zero-point correction to subtract from each of its scores.
  int32_t put_query(float inverse, auto step_at) const {
    for (long step = 0; step < steps; step++) put_key(step, inverse, step_at(step));
    return 0;
  }
};

#if HAS_W8A8

constexpr float HADAMARD_NORM = 0.176776695f;  // 1 / sqrt(32) makes the transform orthonormal

inline void hadamard(Floats& low, Floats& high) {
  Floats both[HADAMARD_VECTORS] = {low, high};
  hadamard(both);
  low = both[0], high = both[1];
}

// A query or a key that is ready to be rounded to int8. Both get an orthonormal Hadamard transform,
// which preserves their dot product. Keys are stored with a zero point of 128.
template <>
struct QuantizedHead<W8A8Pair> {
  Floats vectors[MAX_STEPS];
  long steps;

  static long steps_for(long head_dim) { return ceil_div(head_dim, 2 * LANES); }

  QuantizedHead(const float* x, const Floats* factors, long head_dim) : steps(steps_for(head_dim)) {
    auto vec = [=](long i) { return load_step(x, i, head_dim) * factors[i] * HADAMARD_NORM; };
    for (long i = 0; i < 2 * steps; i += 2)
      hadamard(vectors[i] = vec(i), vectors[i + 1] = vec(i + 1));
  }

  float min_scale() const { return abs_max(vectors, 2 * steps) / 127; }
  void put_key(long step, float inverse, W8A8Pair* to) const {
    store_w8a8(to, vectors + 2 * step, inverse, 128);
  }

  int32_t put_query(float inverse, auto step_at) const {
    Ints total = {};
    for (long step = 0; step < steps; step++)
      total += store_w8a8(step_at(step), vectors + 2 * step, inverse);
    return zero_point_correction(total);
  }
};

#endif

// One KV tile of a head's quantized keys and values, in blocks of [LANES / 2][column][2 terms].
template <class Term>
struct QuantizedKvTile {
  long count;
  Term* keys;       // [group][step], in whole panels
  int16_t* values;  // [step][group], in whole panels
  // Whether an outlier value leaves the rest of its channel with too few bits.
  bool needs_bf16;
  ChannelStats squares;
  Floats key_scales[KV_TILE / LANES], channel_scales[MAX_STEPS];
  // The log2 and the inverse of each token's size, which is the mean magnitude of its value. The
  // value is divided by the size, and the token's softmax weight is multiplied by it.
  Floats log_sizes[KV_TILE / LANES], inverse_sizes[KV_TILE / LANES];

  long groups() const { return ceil_div(count, PANEL) * 2; }

  // Quantizes the keys. The last key is repeated as padding, which gets zero weight.
  void put_keys(auto key_at) {
    for (long token = 0; token < groups() * LANES; token++) {
      QuantizedHead<Term> key = key_at(std::min(token, count - 1));
      float scale = key_scales[token / LANES][token % LANES] = key.min_scale();
      for (long step = 0; step < key.steps; step++) {
        Term terms[LANES], *block = keys + (token / LANES * key.steps + step) * BLOCK;
        key.put_key(step, 1 / scale, terms);
        for (int term = 0; term < LANES; term += 2)
          std::memcpy(block + term * LANES + token % LANES * 2, terms + term, 2 * sizeof *terms);
      }
    }
  }

  // Quantizes the values, with a scale for each token and one for each channel.
  void put_values(long head_dim, auto value_at) {
    long steps = ceil_div(head_dim, LANES);
    Floats rows[count * steps], means[MAX_STEPS] = {}, inverses[MAX_STEPS];
    for (long token = 0; token < count; token++) {
      const float* value = value_at(token);
      for (long i = 0; i < steps; i++)
        means[i] += abs(rows[token * steps + i] = load_step(value, i, head_dim));
    }
    for (long i = 0; i < steps; i++)
      means[i] = means[i] / float(count) + TINY, inverses[i] = 1 / means[i];
    float token_sizes[KV_TILE] = {};
    for (long token = 0; token < count; token++) {
      Floats sum = {};
      for (long i = 0; i < steps; i++) sum += abs(rows[token * steps + i] *= inverses[i]);
      token_sizes[token] = reduce_sum(sum) / head_dim + 0x1p-30f;
    }
    for (long i = 0; i < groups(); i++) {
      // A float's bits approximate its logarithm well enough here.
      Floats logs = to_floats(load<Ints>(token_sizes + i * LANES)) * 0x1p-23f - 127;
      Ints exists = first_lanes(count - i * LANES);
      log_sizes[i] = exists ? logs : splat(-INFINITY);
      inverse_sizes[i] = exists ? exp2(-logs) : Floats{};
    }
    needs_bf16 = false;
    for (long i = 0; i < steps; i++)
      channel_scales[i] = put_channels(i, rows + i, steps) * means[i];
  }

 private:
  // Quantizes LANES channels of the values, and returns their scales.
  Floats put_channels(long step, const Floats* rows, long stride) {
    // If a channel's norm exceeds its mean magnitude by more than this, int16 is less precise than
    // bfloat16.
    constexpr float MAX_OUTLIER_RATIO = 80;
    auto vec = [&](size_t token) {
      if (long(token) >= count) return Floats{};
      return rows[token * stride] * inverse_sizes[token / LANES][token % LANES];
    };
    Floats squared = {}, sum = {}, largest = {}, norms;
    for (long token = 0; token < count; token++) {
      Floats size = abs(vec(token));
      squared = fma(size, size, squared), sum += size, largest = max(largest, size);
    }
    for (int i = 0; i < LANES; i++) norms[i] = std::sqrt(squared[i]);
    needs_bf16 |= reduce_max(norms * float(count - 1) - (sum - largest) * MAX_OUTLIER_RATIO) > 0;
    Floats scales = (norms + 1e-17f) / COLUMN_NORM, inverse = 1 / scales;
    auto rounded = [&](long token) { return Ints(fma(vec(token), inverse, splat(ROUNDING_BIAS))); };
    for (long token = 0; token < groups() * LANES; token += 2) {
      Ints pairs = (rounded(token) & 0xffff) | rounded(token + 1) << 16;
      std::memcpy(values + (step * LANES * groups() + token) * LANES, &pairs, sizeof pairs);
    }
    return scales;
  }
};
