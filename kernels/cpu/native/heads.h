// Heads of attention: how they turn, and how keys and values lie in memory.
#pragma once

#include "fp8.h"
#include "layout.h"

constexpr int MAX_HEAD_DIM = 256;
constexpr int STRETCH = 256;  // keys that are read together

template <class Stored>
void put_column(Stored* block, long column, Floats terms) {
  Stored narrowed[LANES], *first = block + in_block(0, column);
  for (int i = 0; i < LANES; i++) narrow_to(narrowed[i], terms[i]);
  for (int i = 0; i < LANES; i++) first[in_block(i, 0)] = narrowed[i];
}

template <class Stored>
void put_term(Stored* block, long term, Floats columns) {
  Stored narrowed[LANES], *first = block + in_block(term, 0);
  for (int i = 0; i < LANES; i++) narrow_to(narrowed[i], columns[i]);
  for (int i = 0; i < LANES; i++) first[in_block(0, i)] = narrowed[i];
}

#ifdef __AVX512BF16__

inline void put_column(Bf16* block, long column, Floats terms) {
  Bf16 narrowed[LANES];
  store_operands(narrowed, terms);
  for (int i = 0; i < LANES; i += 2) std::memcpy(block + in_block(i, column), narrowed + i, 4);
}

inline void put_term(Bf16* block, long term, Floats columns) {
  Bf16 narrowed[LANES], *first = block + in_block(term, 0);
  store_operands(narrowed, columns);
  for (int i = 0; i < LANES; i++) first[in_block(0, i)] = narrowed[i];
}

#endif

// One head's keys and values for LANES tokens. Both are rows of blocks: the keys' columns are
// tokens, and the values' terms are. A token that is not there yet must have zeros as its values.
// The values follow the keys, so that a step past the keys' end still meets numbers.
template <class Stored = Bf16>
struct Group {
  Stored *keys, *values;

  void put(long token, const float* key, const float* value, long head_dim) const {
    for (long first = 0; first < head_dim; first += LANES) {
      put_column(keys + first * LANES, token, load_first(key + first, head_dim - first));
      put_term(values + first * LANES, token, load_first(value + first, head_dim - first));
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
