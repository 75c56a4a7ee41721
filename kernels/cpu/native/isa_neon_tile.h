// NEON's products of a tile of rows and one panel, in registers. It is included by isa_neon.h.
//
// A word is 32 bits of one row or column: two bfloat16 terms, or four bytes. The dot-product
// instructions take a row's word from any lane of a register, so one load serves two rows for two
// words. The matrix instructions multiply those by two columns at once. BFMMLA is defined as two
// BFDOTs in order, so a row has the same bits whichever of them it gets.
//
// The products are volatile assembly, which keeps GCC from reordering them and spilling sums.
#pragma once

// Loads the low half of a vector.
inline Ints load_two_words(const void* from) {
  return vcombine_s32(load<int32x2_t>(from), int32x2_t{});
}

// Widens term 0 or 1 of each bfloat16 word. Every vector unit runs TRN, and only half run shifts.
inline Floats widen_term(Ints words, int term) {
  Int16s zeros = {};
  return Floats(term ? vtrn2q_s16(zeros, Int16s(words)) : vtrn1q_s16(zeros, Int16s(words)));
}

// Adds each column's product with the word in lane LANE of `rows`.
template <int LANE>
[[gnu::always_inline]] inline void add_lane_products(Ints& sums, Ints columns, Ints rows) {
  asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums) : "w"(columns), "w"(rows), "i"(LANE));
}

// The same for a float, with widened columns.
template <int LANE>
[[gnu::always_inline]] inline void add_lane_products(Floats& sums, Floats columns, Ints rows) {
  asm volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(sums) : "w"(columns), "w"(rows), "i"(LANE));
}

#if HAS_BF16_DOT

template <int LANE>
[[gnu::always_inline]] inline void add_lane_products(Floats& sums, Ints columns, Ints rows) {
  asm volatile("bfdot %0.4s, %1.8h, %2.2h[%3]" : "+w"(sums) : "w"(columns), "w"(rows), "i"(LANE));
}

// Adds the products of two rows and two columns, of two words each, to sums[row][column].
[[gnu::always_inline]] inline void add_matrix_products(Ints& sums, Ints rows, Ints columns) {
  asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
}

[[gnu::always_inline]] inline void add_matrix_products(Floats& sums, Ints rows, Ints columns) {
  asm volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(rows), "w"(columns));
}

#endif

// Multiplies lanes FIRST and FIRST + 1 of `rows` by b[half][0] and b[half][1].
template <int FIRST, class Sum, class Columns>
[[gnu::always_inline]] inline void add_row(Sum (&sums)[2], Ints rows, const Columns (&b)[2][2]) {
  add_lane_products<FIRST>(sums[0], b[0][0], rows);
  add_lane_products<FIRST>(sums[1], b[1][0], rows);
  add_lane_products<FIRST + 1>(sums[0], b[0][1], rows);
  add_lane_products<FIRST + 1>(sums[1], b[1][1], rows);
}

// Multiplies two words of each row by b[half][word]. The terms are bytes if the sums are integers,
// and otherwise bfloat16. Two rows' words are adjacent, and such pairs are `stride` bytes apart.
// Call order_sums before reading the sums.
template <int ROWS, class Sum>
[[gnu::always_inline]] inline void add_two_words(Sum (&sums)[ROWS][2], const void* a, long stride,
                                                 const Ints (&b)[2][2]) {
  auto pair_at = [=](int row) { return static_cast<const char*>(a) + row / 2 * stride; };
  if constexpr (ROWS % 2) add_row<0>(sums[ROWS - 1], load_two_words(pair_at(ROWS - 1)), b);
#if HAS_BF16_DOT
  Ints left[2], right[2];  // the first and the last two columns of each half
#pragma GCC unroll 2
  for (int half = 0; half < 2; half++)
    left[half] = vzip1q_s32(b[half][0], b[half][1]),
    right[half] = vzip2q_s32(b[half][0], b[half][1]);
#endif
#pragma GCC unroll 6
  for (int row = 0; row + 1 < ROWS; row += 2) {
    Ints rows = load<Ints>(pair_at(row));
#if HAS_BF16_DOT
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
      add_matrix_products(sums[row][half], rows, left[half]);
      add_matrix_products(sums[row + 1][half], rows, right[half]);
    }
#else
    add_row<0>(sums[row], rows, b);
    add_row<2>(sums[row + 1], rows, b);
#endif
  }
}

// Gives each row its own sums. The matrix instructions leave two rows' in each vector.
template <int ROWS, class Sum>
[[gnu::always_inline]] inline void order_sums(Sum (&sums)[ROWS][2]) {
#pragma GCC unroll 6
  for (int row = 0; HAS_BF16_DOT && row + 1 < ROWS; row += 2)
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
      auto left = int64x2_t(sums[row][half]), right = int64x2_t(sums[row + 1][half]);
      sums[row][half] = Sum(vzip1q_s64(left, right));
      sums[row + 1][half] = Sum(vzip2q_s64(left, right));
    }
}

// Multiplies one step of each row, as floats, by the bfloat16 words b[half][word]. It takes a word
// at a time, because a whole step's widened weights would leave no registers for a full tile.
template <int ROWS>
[[gnu::always_inline]] inline void add_four_floats(Floats (&sums)[ROWS][2], const float* a,
                                                   const Ints (&b)[2][2]) {
#pragma GCC unroll 2
  for (int word = 0; word < 2; word++) {
    Floats widened[2][2] = {{widen_term(b[0][word], 0), widen_term(b[0][word], 1)},
                            {widen_term(b[1][word], 0), widen_term(b[1][word], 1)}};
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++)
      add_row<0>(sums[row], load_two_words(a + row * LANES + 2 * word), widened);
  }
}
