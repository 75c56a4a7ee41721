// The layout of keys and values in memory.
#pragma once

#include <climits>

#include "fp8.h"
#include "layout.h"

constexpr int MAX_HEAD_DIM = 512, MAX_PACKED_HEAD_DIM = 256;  // the decoder's and the encoder's
constexpr int KV_TILE = 256;  // the number of keys in one step of the online softmax

// Stores one column of a block: LANES channels of one token's key.
template <class Stored>
void put_column(Stored* block, long column, Floats terms) {
  Stored narrowed[LANES], *first = block + block_index(0, column);
  for (int i = 0; i < LANES; i++) narrow_to(narrowed[i], terms[i]);
  for (int i = 0; i < LANES; i++) first[block_index(i, 0)] = narrowed[i];
}

// Stores one term of a block: LANES channels of one token's value.
template <class Stored>
void put_term(Stored* block, long term, Floats columns) {
  Stored narrowed[LANES], *first = block + block_index(term, 0);
  for (int i = 0; i < LANES; i++) narrow_to(narrowed[i], columns[i]);
  for (int i = 0; i < LANES; i++) first[block_index(0, i)] = narrowed[i];
}

#if HAS_BF16_DOT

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
// The values of tokens that are not stored yet must be zero. They get a zero softmax weight, but
// zero times a stale NaN would be NaN. The values directly follow the keys, so that AMX, which may
// read one step past the keys, finds finite numbers.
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
  bool is_empty() const { return first >= end; }
  // Returns how many panels at the start of a KV tile come before the range.
  long skipped_panels(long first_key) const { return std::max(first - first_key, 0L) / PANEL; }
  KeyRange operator&(KeyRange other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
  KeyRange operator|(KeyRange other) const {
    return {std::min(first, other.first), std::max(end, other.end)};
  }
};

// Returns the smallest range that covers the keys of `count` rows.
inline KeyRange keys_of(const auto* rows, long count) {
  KeyRange all = {LONG_MAX, 0};
  for (long row = 0; row < count; row++) all = all | rows[row].keys;
  return all;
}

// Looks up the token groups of the KV tile that starts at `first_key`. A group outside `keys` may
// belong to another sequence, so it is replaced by the tile's first or last group inside `keys`.
// The softmax masks these replacements.
inline void find_groups(TokenGroup<> (&groups)[KV_TILE / LANES], long first_key, KeyRange keys,
                        auto group_at) {
  long base = first_key / LANES, first = std::max(keys.first_group() - base, 0L);
  long end = std::min<long>(keys.end_group() - base, KV_TILE / LANES);
  for (long i = first; i < end; i++) groups[i] = group_at(base + i);
  std::fill(groups, groups + first, groups[first]);
  std::fill(groups + end, std::end(groups), groups[end - 1]);
}

// Loads one step of a head, padded with zeros past `head_dim`.
inline Floats load_step(const float* head, long step, long head_dim) {
  return load_up_to(head + step * LANES, head_dim - step * LANES);
}
