// Weights that are stored in four or eight bits with a scale for each group of terms, as
// grouped_packing.py lays them out.
#pragma once

#include "packed_linear.h"

constexpr long STORED_STEP = 64;  // a panel's terms are padded to a multiple of this
constexpr int RUN_TERMS = 32;     // a group's terms are a multiple of this

// Returns how many terms share an integer sum. Longer sums take fewer float operations.
inline long summed_terms(const Linear& layer) {
  return layer.group_size % STORED_STEP == 0 ? STORED_STEP : RUN_TERMS;
}

// Returns the scales in a vector of StoredPanel::group_scales.
template <Storage STORAGE>
Floats scales_in(Ints words) {
  return Floats(STORAGE == FP8 ? words : words & ~0xff);
}

// Returns the zero points in a vector of StoredPanel::group_scales.
inline Ints zero_points_in(Ints words) { return words & 0xff; }

// The scales and zero points of one group, for the two halves of a panel.
struct GroupScales {
  Floats scales[2], zero_points[2];
};

// A view of one stored panel. Integers are [term / (32 / bits)][half][column] words of 32 bits. A
// word has four terms in its bytes, or eight: the first four in the bytes' low nibbles, and the
// next four in their high nibbles. With SIGNED_BYTES, values of eight bits are stored less 128. FP8
// is [term][half][column].
//
// A GROUPED_A16 layer's bytes are [term / 2][column / 4][half][column % 4][term % 2] instead, which
// is the order that join_bytes takes. Its FP8 bytes have the bits that fp8s_as_int16s describes.
struct StoredPanel {
  const char* values;
  // [group][half][column] float32 scales. With integers, a scale's low byte is replaced by the zero
  // point, which counts sixteenths if the values have four bits.
  const uint32_t* group_scales;
  long bytes;

  StoredPanel(const Linear& layer, long index)
      : bytes(round_up(layer.terms, STORED_STEP) * PANEL / (layer.storage == UINT4 ? 2 : 1)) {
    values = static_cast<const char*>(layer.weight) + index * bytes;
    group_scales = layer.group_scales + index * layer.groups * PANEL;
  }

  template <Storage STORAGE>
  static constexpr long TERM_BYTES = STORAGE == UINT4 ? PANEL / 2 : PANEL;

  // Returns four terms of each column, one in each byte. `eight` is the address of a run of eight
  // terms, and `second` selects its last four.
  template <Storage STORAGE>
  static Ints four_terms(const char* eight, bool second, int half) {
    if (STORAGE == UINT8) return load<Ints>(eight + (2 * second + half) * sizeof(Ints));
    return nibbles_of(load<Ints>(eight + half * sizeof(Ints)), second);
  }

  // Returns the address of a group's scales, and prefetches a later group's.
  const uint32_t* scale_words(long group) const {
    constexpr long GROUPS_AHEAD = 8;
    prefetch(group_scales + (group + GROUPS_AHEAD) * PANEL, PANEL * sizeof(uint32_t));
    return group_scales + group * PANEL;
  }

  template <Storage STORAGE>
  GroupScales scales_of(long group) const {
    const uint32_t* both_words = scale_words(group);
    GroupScales both;
    for (int half = 0; half < 2; half++) {
      Ints words = load<Ints>(both_words + half * LANES);
      both.scales[half] = scales_in<STORAGE>(words);
      if (STORAGE == FP8) both.scales[half] *= FP8_LOAD_DIVISOR;
      Ints points = zero_points_in(words);
      both.zero_points[half] = STORAGE == UINT4 ? from_sixteenths(points) : to_floats(points);
      if (SIGNED_BYTES && STORAGE == UINT8) both.zero_points[half] -= 128;
    }
    return both;
  }

  // Returns one term of a run of eight, minus its zero point and without its scale.
  template <Storage STORAGE>
  static Floats unscaled(const char* eight, int term, int half, const GroupScales& group) {
    if (STORAGE == FP8) return load_fp8s(eight + term * PANEL + half * LANES);
    long word = STORAGE == UINT8 ? term / 4 * 2 + half : half;
    int shift = term % 4 * 8 + (STORAGE == UINT4 ? term / 4 * 4 : 0);
    Ints value = load<Ints>(eight + word * sizeof(Ints)) >> shift & (STORAGE == UINT4 ? 0xf : 0xff);
    if (SIGNED_BYTES && STORAGE == UINT8) value = value << 24 >> 24;
    return to_floats(value) - group.zero_points[half];
  }
};
