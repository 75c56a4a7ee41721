// Where a ragged batch's recurrent states are read and saved: StateBatch in kernels/batches.py.
#pragma once

#include <span>

#include "context.h"

struct Save {
  int32_t row, slot;
};

// A sequence that has rows in this call.
struct StateSequence {
  long first_row, end_row, initial_slot;
  const Save *saves, *saves_end;
};

struct StateBatch {
  const int32_t *query_starts, *initial_slots;
  const Save* saves;
  long num_sequences, num_saves;

  // Lists the sequences in the first `rows` rows, in `scratch`.
  std::span<const StateSequence> sequences(Scratch& scratch, long rows) const {
    StateSequence *list = scratch.get<StateSequence>(num_sequences), *end = list;
    const Save* save = saves;
    for (long i = 0; i < num_sequences && query_starts[i] < rows; i++) {
      long first_row = query_starts[i], end_row = std::min<long>(query_starts[i + 1], rows);
      const Save* first_save = save;
      while (save < saves + num_saves && save->slot && save->row < end_row) save++;
      if (first_row < end_row) *end++ = {first_row, end_row, initial_slots[i], first_save, save};
    }
    return {list, end};
  }
};
