// The GROUPED_A8 micro-kernel: four- or eight-bit integers times int8 activations. Each group of 32
// or 64 terms is summed exactly in integers, and then scaled and accumulated in float32.
#pragma once

#include "byte_operands.h"
#include "stored_weights.h"

// Adds the products of RUN_TERMS terms to the sums.
template <Storage STORAGE, int ROWS>
[[gnu::always_inline]] inline void add_run(Ints (&sums)[ROWS][2], const ByteStep* a, long first,
                                           const char* run, auto& fetch) {
  constexpr long EIGHT_BYTES = 8 * StoredPanel::TERM_BYTES<STORAGE>;
#if HAS_LANE_PRODUCTS
  const int8_t* pairs = a[size_t(first) / RUN_TERMS].terms;
#pragma GCC unroll 4
  for (int term = 0; term < RUN_TERMS; term += PAIRED_TERMS) {
    long offset = term / 8 * EIGHT_BYTES;
    fetch.template eight_terms<EIGHT_BYTES>(run, offset);
    Ints weights[2][2];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
      weights[i % 2][i / 2] = StoredPanel::four_terms<STORAGE>(run + offset, i / 2, i % 2);
    add_two_words(sums, pairs + 2 * term, 2 * sizeof *a, weights);
  }
#else
#pragma GCC unroll 8
  for (int term = 0; term < RUN_TERMS; term += 4) {
    long offset = term / 8 * EIGHT_BYTES;
    if (term % 8 == 0) fetch.template eight_terms<EIGHT_BYTES>(run, offset);
    compiler_barrier();  // keeps GCC from unpacking later weights early, and spilling sums
    Ints weights[2];
    for (int half = 0; half < 2; half++)
      weights[half] = StoredPanel::four_terms<STORAGE>(run + offset, term % 8, half);
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++) {
      Ints terms = Ints{} + load<int32_t>(a[row].terms + first + term);
      for (int half = 0; half < 2; half++)
        add_nibble_products(sums[row][half], weights[half], terms);
    }
  }
#endif
}

// grouped_matmul.h says what each member is for.
struct GroupedA8 {
  using Step = ByteStep;
  using Unpacked = uint8_t;
  static constexpr Storage STORAGES[] = {UINT4, HAS_INT8_DOT ? UINT8 : UINT4};
  static constexpr long MIN_TILES_TO_UNPACK = HAS_INT8_DOT ? 0 : 4;

  // Copies four-bit values to `buffer`, in the eight-bit layout.
  static void unpack(const Linear&, StoredPanel panel, Unpacked* buffer) {
    Ints* to = reinterpret_cast<Ints*>(buffer);
    for (long eight = 0; eight < panel.bytes; eight += 2 * sizeof(Ints))
      for (bool second : {false, true})
        for (int half = 0; half < 2; half++)
          *to++ = StoredPanel::four_terms<UINT4>(panel.values + eight, second, half);
  }

  template <Storage STORAGE, int ROWS, bool IS_UNPACKED>
  [[gnu::always_inline]] static void add_sum(const Step* a, long first, long end,
                                             StoredPanel& panel, long group, auto& fetch,
                                             Floats (*out)[2]) {
    constexpr Storage LAYOUT = IS_UNPACKED ? UINT8 : STORAGE;
    Ints sums[ROWS][2] = {};
#if !HAS_INT8_DOT
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++)
      sums[row][0] = sums[row][1] =
          Ints{} + load<int32_t>(a[row].initial_sums[size_t(end) / RUN_TERMS - 1]);
#endif
#pragma GCC unroll 1
    do {
      add_run<LAYOUT>(sums, a, first, panel.values, fetch);
      first += RUN_TERMS, panel.values += RUN_TERMS * StoredPanel::TERM_BYTES<LAYOUT>;
    } while (first < end);
#if HAS_LANE_PRODUCTS
    order_sums(sums);
    hide_value(out);  // or GCC keeps each row's address in a register, and spills others
#endif
    compiler_barrier();
    GroupScales both = panel.scales_of<STORAGE>(group);
    if (!HAS_INT8_DOT) both.zero_points[0] -= NIBBLE_CENTER, both.zero_points[1] -= NIBBLE_CENTER;
    size_t last_run = size_t(first) / RUN_TERMS - 1;
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++)
      for (int half = 0; half < 2; half++) {
        Floats sum = to_floats(total_of_nibble_products(sums[row][half]));
        sum = fma(-both.zero_points[half], splat(a[row].sums[last_run]), sum);
        out[row][half] =
            fma(sum * both.scales[half], splat(a[row].scales[last_run]), out[row][half]);
      }
  }
};
