// The MLP op, fused with the preceding norm and the residual addition.
#pragma once

#include "activation.h"
#include "linear.h"

struct MlpOp {
  RowIo io;
  Norm norm;
  Linear up, down;
  Activation activation;
  Lora up_lora, down_lora, gate_lora;
  Linear gate;  // has no weight unless the gate is a layer of its own

  void run(Context& ctx, long all_rows, Part part) const {
    auto [first, rows] = part.range(all_rows);
    RowIo slice = io.from(first, up.inputs, down.outputs);
    const Floats* gates = gate.weight ? activated_gates(ctx, first, rows, slice) : nullptr;
    bool down_takes_floats = down.input_order || down.input_scales || down_lora.adapters;
    if (up.format == BF16 && down.format == BF16 && !down_takes_floats)
      run_through_operands(ctx, first, rows, slice, gates);
    else
      run_through_floats(ctx, first, rows, slice, gates);
  }

 private:
  long hidden_vectors() const { return ceil_div(down.inputs, LANES); }

  // Returns how many hidden vectors one panel of `up` gives. It is one if half the panel is gates.
  long vectors_per_panel() const { return is_gated(activation) && !gate.weight ? 1 : 2; }

  // Returns [panel][row][half], so that both products go through the gates sequentially.
  const Floats* activated_gates(Context& ctx, long first, long rows, RowIo slice) const {
    Floats* gates = ctx.gate_scratch.get<Floats>(2 * gate.panels() * rows);
    auto put = [=, kind = activation](long row, long panel, Floats left, Floats right) {
      Floats* to = gates + 2 * (panel * rows + row);
      to[0] = activate(left, kind), to[1] = activate(right, kind);
    };
    apply_layer(ctx, rows, Rows{slice.x, up.inputs}, norm, gate, gate_lora.from(first), put,
                no_prefetch);
    return gates;
  }

  // Makes the up projection's epilogue, which calls store_hidden(row, vector index, values).
  auto activating(long rows, const Floats* gates, auto store_hidden) const {
    long vectors = hidden_vectors(), per_panel = vectors_per_panel();
    return [=, kind = activation](long row, long panel, Floats left, Floats right) {
      if (per_panel == 1) return store_hidden(row, panel, activate(left, kind) * right);
      const Floats* pair = gates ? gates + 2 * (panel * rows + row) : nullptr;
      store_hidden(row, 2 * panel, pair ? pair[0] * left : activate(left, kind));
      if (2 * panel + 1 < vectors)
        store_hidden(row, 2 * panel + 1, pair ? pair[1] * right : activate(right, kind));
    };
  }

  // The up projection's epilogue packs the hidden activations as the down projection's operands.
  void run_through_operands(Context& ctx, long first, long rows, RowIo slice,
                            const Floats* gates) const {
    long vectors = hidden_vectors(), per_panel = vectors_per_panel();
    auto hidden = new_operands<Operand>(ctx.extra_scratch, rows, steps_for(down.inputs));
    for (long row = 0; vectors < hidden.steps && row < rows; row++)
      store_operands(hidden.at(row, vectors), Floats{});
    auto store_hidden = [=, bounds = down.input_bounds()](long row, long i, Floats vec) {
      store_operands(hidden.at(row, i), clamp_to(bounds, vec));
    };
    auto prefetch_hidden = [=](long row, long panel) {
      if (rows <= TILE_ROWS) prefetch<FOR_WRITE>(hidden.at(row, panel * per_panel), 1);
      if (gates) prefetch(gates + 2 * (panel * rows + row), 2 * sizeof(Floats));
    };
    Rows x{slice.x, up.inputs};
    ShrunkRows shrunk = shrink_for(ctx, rows, x, norm, up, up_lora.from(first));
    with_operands(ctx, rows, norm, up, x, [&](const auto& a) {
      multiply<Bf16>(ctx, a, rows, up, activating(rows, gates, store_hidden), prefetch_hidden,
                     shrunk);
    });
    multiply<Bf16>(ctx, hidden, rows, down, slice.writer(down.outputs),
                   slice.prefetcher(down.outputs), {});
  }

  // A quantization scale needs a whole group or row of values, so the hidden activations are stored
  // as floats, and quantized when the down projection packs them.
  void run_through_floats(Context& ctx, long first, long rows, RowIo slice,
                          const Floats* gates) const {
    long width = hidden_vectors() * LANES, per_panel = vectors_per_panel() * LANES;
    float* hidden = ctx.extra_scratch.get<float>(rows * width);
    auto store_hidden = [=](long row, long i, Floats vec) {
      store(hidden + row * width + i * LANES, vec);
    };
    auto prefetch_hidden = [=](long row, long panel) {
      prefetch<FOR_WRITE>(hidden + row * width + panel * per_panel, per_panel * sizeof(float));
    };
    apply_layer(ctx, rows, Rows{slice.x, up.inputs}, norm, up, up_lora.from(first),
                activating(rows, gates, store_hidden), prefetch_hidden);
    apply_layer(ctx, rows, Rows{hidden, width}, Norm{}, down, down_lora.from(first),
                slice.writer(down.outputs), slice.prefetcher(down.outputs));
  }
};
