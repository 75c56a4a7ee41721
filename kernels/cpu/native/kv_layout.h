// The layout of keys and values in memory, and RoPE.
#pragma once

#include "fp8.h"
#include "layout.h"

constexpr int MAX_HEAD_DIM = 256;
constexpr int KV_TILE = 256;  // the number of keys in one step of the online softmax

template <class Stored>
void put_column(Stored* block, long column, Floats terms) {
  Stored narrowed[LANES], *first = block + block_index(0, column);
  for (int i = 0; i < LANES; i++) narrow_to(narrowed[i], terms[i]);
  for (int i = 0; i < LANES; i++) first[block_index(i, 0)] = narrowed[i];
}

template <class Stored>
void put_term(Stored* block, long term, Floats columns) {
  Stored narrowed[LANES], *first = block + block_index(term, 0);
  for (int i = 0; i < LANES; i++) narrow_to(narrowed[i], columns[i]);
  for (int i = 0; i < LANES; i++) first[block_index(0, i)] = narrowed[i];
}

#ifdef __AVX512BF16__

inline void put_column(Bf16* block, long column, Floats terms) {
  Bf16 narrowed[LANES];
  store_operands(narrowed, terms);
  for (int i = 0; i < LANES; i += 2) std::memcpy(block + block_index(i, column), narrowed + i, 4);
}

inline void put_term(Bf16* block, long term, Floats columns) {
  Bf16 narrowed[LANES], *first = block + block_index(term, 0);
  store_operands(narrowed, columns);
  for (int i = 0; i < LANES; i++) first[block_index(0, i)] = narrowed[i];
}

#endif

// One head's keys and values for LANES consecutive tokens, each as a row of blocks. Tokens are the
// columns of the key blocks and the terms of the value blocks.
//
// The values of tokens that are not stored yet must be zero, because they are multiplied by a zero
// weight. The values directly follow the keys, so that AMX, which may read one step past the keys,
// finds finite numbers.
template <class Stored = Bf16>
struct TokenGroup {
  Stored *keys, *values;

  void put(long token, const float* key, const float* value, long head_dim) const {
    for (long first = 0; first < head_dim; first += LANES) {
      put_column(keys + first * LANES, token, load_first(key + first, head_dim - first));
      put_term(values + first * LANES, token, load_first(value + first, head_dim - first));
    }
  }
};

// The keys that a query attends to, as indices into its sequence.
struct KeyRange {
  long first, end;

  long first_group() const { return first / LANES; }
  long end_group() const { return ceil_div(end, LANES); }
  long first_tile_key() const { return first / KV_TILE * KV_TILE; }
  KeyRange operator|(KeyRange other) const {
    return {std::min(first, other.first), std::max(end, other.end)};
  }
};

// The smallest range that covers the keys of `count` rows.
inline KeyRange keys_of(const auto* rows, long count) {
  KeyRange all = rows[0].keys;
  for (long row = 1; row < count; row++) all = all | rows[row].keys;
  return all;
}

// Looks up the token groups of the KV tile that starts at `first_key`. A group outside `keys` may
// belong to another sequence, so the nearest one inside takes its place, and is masked.
inline void find_groups(TokenGroup<> (&groups)[KV_TILE / LANES], long first_key, KeyRange keys,
                        auto group_at) {
  long base = first_key / LANES, first = std::max(keys.first_group() - base, 0L);
  long end = std::min<long>(keys.end_group() - base, KV_TILE / LANES);
  for (long i = first; i < end; i++) groups[i] = group_at(base + i);
  std::fill(groups, groups + first, groups[first]);
  std::fill(groups + end, std::end(groups), groups[end - 1]);
}

#ifdef __AVX512BF16__

// Transposes a 16 by 16 matrix with four rounds of perfect shuffles.
inline void transpose(Ints (&rows)[LANES]) {
  constexpr Ints LOW = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
#pragma GCC unroll 4
  for (int round = 0; round < 4; round++) {
    Ints mixed[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
      mixed[i] = __builtin_shuffle(rows[i / 2], rows[LANES / 2 + i / 2], LOW + i % 2 * LANES / 2);
    std::memcpy(rows, mixed, sizeof mixed);
  }
}

// Stores all tokens of a group. It moves whole vectors, where TokenGroup::put moves single values.
inline void put_group(TokenGroup<> group, const float* const (&keys)[LANES],
                      const float* const (&values)[LANES], long head_dim) {
  auto vec = [=](const float* head, long first) {
    return load_first(head + first, head_dim - first);
  };
  for (long first = 0; first < head_dim; first += 2 * LANES) {
    Ints pairs[LANES];
    for (int token = 0; token < LANES; token++)
      store_operands((Bf16*)&pairs[token], vec(keys[token], first),
                     vec(keys[token], first + LANES));
    transpose(pairs);
    std::memcpy(group.keys + first * LANES, pairs, sizeof pairs / 2);
    if (first + LANES < head_dim)
      std::memcpy(group.keys + first * LANES + BLOCK, pairs + LANES / 2, sizeof pairs / 2);
  }
  constexpr Int16s INTERLEAVED = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                               8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  for (int token = 0; token < LANES; token += 2)
    for (long first = 0; first < head_dim; first += LANES) {
      Int16s both;
      store_operands((Bf16*)&both, vec(values[token], first), vec(values[token + 1], first));
      both = __builtin_shuffle(both, INTERLEAVED);
      std::memcpy(group.values + (first + token) * LANES, &both, sizeof both);
    }
}

#else

inline void put_group(TokenGroup<> group, const float* const (&keys)[LANES],
                      const float* const (&values)[LANES], long head_dim) {
  for (int token = 0; token < LANES; token++)
    group.put(token, keys[token], values[token], head_dim);
}

#endif

// Loads one step of a head, padded with zeros past `head_dim`.
inline Floats load_step(const float* head, long step, long head_dim) {
  long remaining = head_dim - step * LANES;
  return remaining >= LANES ? load(head + step * LANES)
                            : load_first(head + step * LANES, remaining);
}

// Applies RoPE, rotating element i with element i + head_dim / 2. `rotation` holds the cosines and
// then the sines. `out` must not overlap `x`.
inline void rotate(const float* x, const float* rotation, long head_dim, float* out) {
  long half = head_dim / 2;
  for (long first = 0; first < half; first += LANES) {
    // The last vector overlaps the one before, which is faster than a mask.
    long i = std::max(0L, std::min(first, half - LANES));
    auto vec = [&](const float* values) { return load_step(values + i, 0, half - i); };
    Floats low = vec(x), high = vec(x + half), cos = vec(rotation), sin = vec(rotation + half);
    store_first(out + i, half - i, low * cos - high * sin);
    store_first(out + half + i, half - i, high * cos + low * sin);
  }
}
