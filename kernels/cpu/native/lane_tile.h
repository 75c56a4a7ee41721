// The matmul micro-kernels for instruction sets that multiply by one lane of a register. They take
// the place of those in tile.h and integer_tile.h, and keep the same order of summation.
//
// They are flattened, because a call in their loops would spill every sum.
#pragma once

#include "layout.h"

// The words of two blocks, as [half][word], from term `first` of a step.
struct PanelWords {
  Ints words[2][2];

  [[gnu::always_inline]] PanelWords(const auto* blocks, long first) {
    constexpr long TERMS = sizeof(int32_t) / sizeof *pair_at(blocks[0], 0);
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
      words[i % 2][i / 2] = load<Ints>(pair_at(blocks[i % 2], first + i / 2 * TERMS));
  }
};

// Multiplies a tile of floats, bfloat16 values or W8A8 pairs, into out[ROWS][N * LANES].
template <int ROWS, size_t N, class Value, class Source>
[[gnu::flatten, gnu::noinline]] void multiply_rows(const Value* a, long steps, const Source& source,
                                                   float* out, long stride) {
  constexpr int PANELS = N / 2;
  Source blocks_at = source;  // a local copy can stay in registers
  std::conditional_t<std::is_same_v<Value, Operand>, Floats, Ints> sums[PANELS][ROWS][2] = {};
  for (long step = 0; step < steps; step++, a += TILE_ROWS * LANES) {
    auto blocks = blocks_at(step);
    if constexpr (requires { blocks_at.fetch(step, 0, 0); }) blocks_at.fetch(step, 0, 0);
#pragma GCC unroll 3
    for (int panel = 0; panel < PANELS; panel++) {
      PanelWords b(&blocks[2 * panel], 0);
      if constexpr (std::is_same_v<Value, float>)
        add_four_floats(sums[panel], a, b.words);
      else
        add_two_words(sums[panel], a, 2 * LANES * sizeof *a, b.words);
    }
  }
#pragma GCC unroll 3
  for (int panel = 0; panel < PANELS; panel++) {
    order_sums(sums[panel]);
#pragma GCC unroll 24
    for (int i = 0; i < 2 * ROWS; i++)
      store(out + i / 2 * stride + panel * PANEL + i % 2 * LANES,
            Floats(sums[panel][i / 2][i % 2]));
  }
}

// Multiplies a tile of W8A16 rows by the weights from `source`, into out[ROWS][N * LANES]. A row's
// high bytes and its low bytes are multiplied as a pair of rows, so it needs twice the registers.
template <int ROWS, size_t N, class Value, class Source>
[[gnu::flatten, gnu::noinline]] void multiply_groups(const Value* a, long steps,
                                                     const Source& source, float* out) {
  if constexpr (2 * ROWS > TILE_ROWS) {
    constexpr int UPPER = ROWS / 2;
    multiply_groups<UPPER, N>(a, steps, source, out);
    multiply_groups<ROWS - UPPER, N>(a + UPPER, steps, source, out + UPPER * N * LANES);
  } else {
    constexpr int PANELS = N / 2;
    Source blocks_at = source;
    for (size_t i = 0; i < ROWS * N; i++) store(out + i * LANES, Floats{});
    for (long step = 0; step < steps; step++, a += TILE_ROWS) {
      auto blocks = blocks_at(step);
      Ints sums[PANELS][2 * ROWS][2] = {};
#pragma GCC unroll 8
      for (int first = 0; first < Value::TERMS; first += PAIRED_TERMS) {
        blocks_at.fetch(step, first, 0);
#pragma GCC unroll 3
        for (int panel = 0; panel < PANELS; panel++)
          add_two_words(sums[panel], a->terms + first, sizeof *a,
                        PanelWords(&blocks[2 * panel], first).words);
      }
      compiler_barrier();  // keeps the float sums out of the registers
#pragma GCC unroll 3
      for (int panel = 0; panel < PANELS; panel++) order_sums(sums[panel]);
#pragma GCC unroll 12
      for (size_t i = 0; i < ROWS * N; i++) {
        size_t row = i / N, block = i % N;
        auto& bytes = sums[block / 2];
        Ints sum = (bytes[2 * row][block % 2] << 8) + bytes[2 * row + 1][block % 2];
        Floats group = blocks[block].scaled(to_floats(sum));
        store(out + i * LANES, fma(group, splat(a[row].scale), load(out + i * LANES)));
      }
    }
  }
}
