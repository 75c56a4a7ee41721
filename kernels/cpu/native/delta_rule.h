// Gated DeltaNet's recurrence. It goes token by token, so that no result depends on the chunking:
//   delta = beta * (v - decay * k S),   S = decay * S + outer(k, delta),   output = q S
//
// The columns of a head's state S are independent. A task takes one panel of them through all of a
// sequence's rows, so the panel stays in the L1 cache.
#pragma once

#include "activation.h"
#include "norm.h"
#include "state_batch.h"

struct DeltaRuleOp {
  static constexpr long MAX_KEY_DIM = 256;
  static constexpr long PREPARED_ROWS_PER_TASK = 4;
  static constexpr long ROWS_AHEAD = 4;
  static constexpr float L2_EPS = 1e-6f;

  float* out;
  const float *qkv, *zba, *decay_rates, *dt_bias;
  float* state;  // [slot][value head][panel][key_dim][the panel's columns]
  long key_heads, value_heads, key_dim, value_dim;
  Norm norm;
  StateBatch batch;

  struct Gates {
    float decay, beta;
  };

  // What all panels of a head share. Each head's rows are contiguous.
  struct Prepared {
    float* queries_and_keys;  // [key head][row][query, key][key_dim], normalised
    Gates* gates;             // [value head][row]
    long rows;
  };

  struct Task {
    const StateSequence* sequence;
    long head, column;
  };

  long value_width() const { return value_heads * value_dim; }
  long qkv_width() const { return 2 * key_heads * key_dim + value_width(); }
  const float* z_of(long row) const { return zba + row * (value_width() + 2 * value_heads); }

  float* panel_in(long slot, const Task& task) const {
    return state + ((slot * value_heads + task.head) * value_dim + task.column) * key_dim;
  }

  void run(Context& ctx, long rows) const {
    auto sequences = batch.sequences(ctx.scratch, rows);
    if (sequences.empty()) return;
    rows = sequences.back().end_row;
    long count = rows * 2 * key_heads * key_dim;
    float* memory = ctx.extra_scratch.get<float>(count + rows * 2 * value_heads);
    Prepared prepared{memory, reinterpret_cast<Gates*>(memory + count), rows};
    ctx.pool.run_rows(rows, PREPARED_ROWS_PER_TASK, [&](long row) { prepare(row, prepared); });

    long panels = ceil_div(value_dim, PANEL), tasks = sequences.size() * value_heads * panels;
    ctx.pool.run(tasks, [=, *this](long index, TaskInfo info) {
      auto task_at = [&](long n) {
        return Task{&sequences[n / panels / value_heads], n / panels % value_heads,
                    n % panels * PANEL};
      };
      Task task = task_at(index), next = task_at(index + info.expects_next);
      const float* upcoming = panel_in(next.sequence->initial_slot, next);
      if (value_dim - task.column >= PANEL)
        recur<2>(task, prepared, upcoming);
      else
        recur<1>(task, prepared, upcoming);
    });
    ctx.pool.run_rows(rows, PREPARED_ROWS_PER_TASK, [&](long row) { norm_and_gate(row); });
  }

  void prepare(long row, const Prepared& prepared) const {
    for (long n = 0; n < 2 * key_heads; n++) {
      long is_key = n >= key_heads, head = n - is_key * key_heads;
      const float* x = qkv + row * qkv_width() + n * key_dim;
      float* to = prepared.queries_and_keys + ((head * prepared.rows + row) * 2 + is_key) * key_dim;
      Floats squares = {};
      for (long i = 0; i < key_dim; i += LANES) squares = fma(load(x + i), load(x + i), squares);
      float scale = 1 / std::sqrt((reduce_sum(squares) + L2_EPS) * (is_key ? 1 : key_dim));
      for (long i = 0; i < key_dim; i += LANES) store(to + i, load(x + i) * scale);
    }
    // These use std::exp, because exp2's error would add up over the many decays of a long memory.
    const float *b = z_of(row) + value_width(), *a = b + value_heads;
    for (long head = 0; head < value_heads; head++) {
      float step = a[head] + dt_bias[head];
      float softplus = step > 20 ? step : std::log1p(std::exp(step));
      prepared.gates[head * prepared.rows + row] = {std::exp(-decay_rates[head] * softplus),
                                                    1 / (1 + std::exp(-b[head]))};
    }
  }

  // Runs a panel of VECTORS vectors. Its first two passes each prefetch half of `upcoming`, the
  // next task's panel, so that in decoding the memory is never idle.
  template <int VECTORS>
  void recur(const Task& task, const Prepared& prepared, const float* upcoming) const {
    constexpr long WIDTH = VECTORS * LANES;
    const StateSequence& sequence = *task.sequence;
    const long depth = key_dim, size = depth * WIDTH;
    alignas(CACHE_LINE) float unsaved[MAX_KEY_DIM * WIDTH];
    const float* from = sequence.initial_slot ? panel_in(sequence.initial_slot, task) : unsaved;
    if (!sequence.initial_slot) std::fill_n(unsaved, size, 0);

    long key_head = task.head / (value_heads / key_heads);
    long column = task.head * value_dim + task.column;
    const float* q =
        prepared.queries_and_keys + (key_head * prepared.rows + sequence.first_row) * 2 * depth;
    Floats recalled[VECTORS] = {};  // k S. The pass that updates S sums it again, in the same order
    for (long i = 0; i < depth; i++) {
      prefetch<TO_L2>(upcoming + i * WIDTH / 2, 1);
      for (int n = 0; n < VECTORS; n++)
        recalled[n] = fma(load(from + i * WIDTH + n * LANES), splat(q[depth + i]), recalled[n]);
    }
    upcoming += size / 2;

    const Save* save = sequence.saves;
    for (long row = sequence.first_row; row < sequence.end_row; row++, q += 2 * depth) {
      const float* v = qkv + (row + 1) * qkv_width() - value_width() + column;
      float* output = out + row * value_width() + column;
      if (row + ROWS_AHEAD < sequence.end_row) {
        prefetch(v + ROWS_AHEAD * qkv_width(), WIDTH * sizeof(float));
        prefetch<FOR_WRITE>(output + ROWS_AHEAD * value_width(), WIDTH * sizeof(float));
      }
      auto [decay, beta] = prepared.gates[task.head * prepared.rows + row];
      Floats deltas[VECTORS], outputs[VECTORS] = {};
      for (int n = 0; n < VECTORS; n++) {
        deltas[n] = beta * (load(v + n * LANES) - decay * recalled[n]);
        recalled[n] = Floats{};
      }
      auto is_due = [&] { return save < sequence.saves_end && save->row == row; };
      float* to = is_due() ? panel_in(save++->slot, task) : unsaved;
      const float *k = q + depth, *next_k = row + 1 < sequence.end_row ? k + 2 * depth : k;
#pragma GCC unroll 4
      for (long i = 0; i < depth; i++) {
        prefetch<TO_L2>(upcoming + i * WIDTH / 2, 1);
        Floats query = splat(q[i]), key = splat(k[i]), next_key = splat(next_k[i]);
        for (int n = 0; n < VECTORS; n++) {
          Floats updated = fma(key, deltas[n], load(from + i * WIDTH + n * LANES) * decay);
          store(to + i * WIDTH + n * LANES, updated);
          outputs[n] = fma(updated, query, outputs[n]);
          recalled[n] = fma(updated, next_key, recalled[n]);
        }
      }
      for (int n = 0; n < VECTORS; n++) store(output + n * LANES, outputs[n]);
      while (is_due()) std::memmove(panel_in(save++->slot, task), to, size * sizeof(float));
      from = to;
      upcoming = q + ROWS_AHEAD * 2 * depth;  // later passes prefetch queries and keys instead
    }
  }

  void norm_and_gate(long row) const {
    for (long column = 0; column < value_width(); column += value_dim) {
      float* head = out + row * value_width() + column;
      const float* z = z_of(row) + column;
      norm.apply(head, [&](long i, Floats normed) {
        store(head + i, normed * times_sigmoid(load(z + i), load(z + i)));
      });
    }
  }
};
