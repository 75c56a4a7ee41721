// Gated DeltaNet's convolution of each channel along its sequence's tokens, followed by SiLU.
#pragma once

#include "activation.h"
#include "state_batch.h"

struct CausalConvOp {
  static constexpr long MAX_TAPS = 8;
  static constexpr long BLOCK = 256;  // a task takes this many channels of one sequence
  static constexpr long ROWS_AHEAD = 2;

  float* out;
  const float *x, *taps;  // taps is [num_taps][channels], the current token's last
  float* history;         // [slot][num_taps - 1][channels], the oldest input first
  long channels, num_taps;
  StateBatch batch;

  void run(Context& ctx, long rows) const {
    auto sequences = batch.sequences(ctx.scratch, rows);
    long blocks = ceil_div(channels, BLOCK);
    ctx.pool.run(sequences.size() * blocks, [=, *this](long task) {
      long first = task % blocks * BLOCK;
      convolve(sequences[task / blocks], first, std::min(BLOCK, channels - first));
    });
  }

  void convolve(const StateSequence& sequence, long first, long width) const {
    long depth = num_taps - 1, bytes = width * sizeof(float);
    auto stored = [&](long slot, long tap) {
      return history + (slot * depth + tap) * channels + first;
    };
    for (long tap = 0; tap < num_taps; tap++) prefetch(taps + tap * channels + first, bytes);
    // The history is copied, because a save may overwrite it while later rows still need it.
    alignas(CACHE_LINE) float before[MAX_TAPS][BLOCK];
    const float* window[MAX_TAPS];
    for (long tap = 0; tap < depth; tap++) {
      if (sequence.initial_slot)
        std::copy_n(stored(sequence.initial_slot, tap), width, before[tap]);
      else
        std::fill_n(before[tap], width, 0);
      window[tap] = before[tap];
    }
    const Save* save = sequence.saves;
    for (long row = sequence.first_row; row < sequence.end_row; row++) {
      long at = row * channels + first, ahead = at + ROWS_AHEAD * channels;
      bool has_ahead = row + ROWS_AHEAD < sequence.end_row;
      window[depth] = x + at;
      for (long i = 0; i < width; i += LANES) {
        if (has_ahead) prefetch(x + ahead + i, 1), prefetch<FOR_WRITE>(out + ahead + i, 1);
        Floats sum = {};
        for (long tap = 0; tap < num_taps; tap++)
          sum = fma(load(window[tap] + i), load(taps + tap * channels + first + i), sum);
        store(out + at + i, times_sigmoid(sum, sum));
      }
      for (long tap = 0; tap < depth; tap++) window[tap] = window[tap + 1];
      for (; save < sequence.saves_end && save->row == row; save++)
        for (long tap = 0; tap < depth; tap++)
          std::copy_n(window[tap], width, stored(save->slot, tap));
    }
  }
};
