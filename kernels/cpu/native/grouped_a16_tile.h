// The GROUPED_A16 micro-kernel: eight-bit integers or FP8 values times int16 activations. The
// weights become int16 in registers, exactly, and are multiplied as in integer_tile.h.
#pragma once

#include "stored_weights.h"
#include "tile.h"

#if HAS_GROUPED_A16

// Returns 64 times each FP8 value in one half of a panel. fp8_integers.py has made those products
// integers. A value's low nibble is its exponent, and its high nibble its sign and mantissa.
inline Int16s fp8s_as_int16s(Ints bytes, int half) {
  // The product of (8 + mantissa) << 11 and 1 << exponent, shifted right by 15, is the result. Both
  // factors are negated, because only a negative int16 reaches 1 << 15.
  static constexpr ByteTable SIGNIFICANDS = {-64, -72, -80, -88, -96, -104, -112, -120,
                                             64,  72,  80,  88,  96,  104,  112,  120};
  static constexpr ByteTable POWERS_LOW = {0, -2, -4, -8, -16, -32, -64, -128};
  static constexpr ByteTable POWERS_HIGH = {0,  -1, -1, -1, -1,  -1,  -1,  -1,
                                            -1, -2, -4, -8, -16, -32, -64, -128};
  Ints exponents = nibbles_of(bytes, false);
  Int16s powers = join_bytes(look_up(POWERS_LOW, exponents), look_up(POWERS_HIGH, exponents), half);
  Int16s significands = join_bytes(Ints{}, look_up(SIGNIFICANDS, nibbles_of(bytes, true)), half);
  return multiply_q15(significands, powers);
}

// One group of one half of a stored panel, as a block for add_group.
template <Storage STORAGE, bool IS_UNPACKED>
struct StoredBlock {
  static constexpr int TERMS = STORED_STEP;
  const char* values;  // load_pair counts terms from here
  int half;
  Floats scales;
  Int16s zero_points;

  StoredBlock(const char* values, const uint32_t* group_scales, int half)
      : values(values), half(half) {
    Ints words = load<Ints>(group_scales + half * LANES);
    scales = scales_in<STORAGE>(words);
    zero_points = Int16s(zero_points_in(words) | zero_points_in(words) << 16);
  }

  Int16s load_pair(long term) const {
    if (IS_UNPACKED) return load<Int16s>(values + (term + half) * sizeof(Int16s));
    Ints bytes = load<Ints>(values + term * PANEL);
    return STORAGE == FP8 ? fp8s_as_int16s(bytes, half)
                          : join_bytes(bytes, Ints{}, half) - zero_points;
  }

  Floats scaled(Floats sums) const { return sums * scales; }
};

// Writes the terms from `first` to `end` of one group to the same terms of `to`, which is
// [term / 2][half]. Their zero points are subtracted.
template <Storage STORAGE>
[[gnu::always_inline]] inline void unpack_terms(const char* values, const uint32_t* scale_words,
                                                long first, long end, Int16s* to) {
  StoredBlock<STORAGE, false> left(values, scale_words, 0), right(values, scale_words, 1);
#pragma GCC unroll 4
  for (long term = first; term < end; term += 2) {
    Int16s pairs[] = {left.load_pair(term), right.load_pair(term)};
    to[term] = pairs[0], to[term + 1] = pairs[1];
  }
}

// grouped_matmul.h says what each member is for.
struct GroupedA16 {
  using Step = QuantizedGroup<Int16Block>;
  using Unpacked = int16_t;
  static constexpr Storage STORAGES[] = {FP8, HAS_INT8_DOT ? FP8 : UINT8};  // or GroupedA8 has it
  static constexpr long MIN_TILES_TO_UNPACK = 2;

  static void unpack(const Linear& layer, StoredPanel panel, Unpacked* buffer) {
    Int16s* to = reinterpret_cast<Int16s*>(buffer);
    long terms = panel.bytes / PANEL, group_size = layer.group_size;
    for (long first = 0, group = 0; first < terms; first += group_size, group++) {
      long end = std::min(first + group_size, terms);
      if (layer.storage == FP8)
        unpack_terms<FP8>(panel.values, panel.scale_words(group), first, end, to);
      else
        unpack_terms<UINT8>(panel.values, panel.scale_words(group), first, end, to);
    }
  }

  template <Storage STORAGE, int ROWS, bool IS_UNPACKED>
  [[gnu::always_inline]] static void add_sum(const Step* a, long first, long end,
                                             StoredPanel& panel, long group, auto& fetch,
                                             Floats (*out)[2]) {
    // With many rows, the sums leave too few registers to convert FP8 in the same loop.
    constexpr bool CONVERTS_FIRST = STORAGE == FP8 && !IS_UNPACKED && 3 * ROWS > 2 * TILE_ROWS;
    using Block = StoredBlock<STORAGE, IS_UNPACKED || CONVERTS_FIRST>;
    const char* step = panel.values;
    const uint32_t* scale_words = panel.scale_words(group);
    Int16s converted[STORED_STEP];
    if (CONVERTS_FIRST) unpack_terms<FP8>(step, scale_words, first, end, converted);
    const char* values = CONVERTS_FIRST ? reinterpret_cast<const char*>(converted) : step;
    auto fetch_eight = [&](size_t eight, int term) {
      if (term == 0) fetch.template eight_terms<8 * PANEL>(step, eight * PANEL);
    };
    std::array blocks{Block(values, scale_words, 0), Block(values, scale_words, 1)};
    add_group<ROWS, PANEL>(a, blocks, fetch_eight, reinterpret_cast<float*>(out), first, end);
    if (end == STORED_STEP)
      panel.values += STORED_STEP * PANEL * (IS_UNPACKED ? sizeof(Unpacked) : 1);
  }
};

#endif
