// The linear and MLP ops, fused with the preceding norm and the residual addition.
#pragma once

#include "activation.h"
#include "matmul.h"
#include "operands.h"
#include "w8a8.h"

struct Rows {
  const float* first;
  long stride;

  const float* operator()(long row) const { return first + row * stride; }
};

inline InputScaling scaling_for(const Norm& norm, const Linear& layer) {
  return {norm,         layer.input_bounds(), layer.input_scales, layer.input_order,
          layer.inputs, bool(layer.hadamard)};
}

// Every thread packs all rows of a private tile. Above this many threads, only one row is worth
// that.
constexpr long MAX_PRIVATE_TILE_THREADS = 4;

inline bool uses_private_tiles(const Context& ctx, long rows, const Linear& layer) {
  long most_rows = ctx.pool.threads() <= MAX_PRIVATE_TILE_THREADS ? TILE_ROWS : 1;
  return ctx.tuning.private_tiles && rows <= most_rows && !layer.is_widened();
}

// Packs the scaled rows for a BF16 layer, and calls use(operands).
void with_operands(Context& ctx, long rows, const Norm& norm, const Linear& layer, auto row_at,
                   auto use) {
  InputScaling scaling = scaling_for(norm, layer);
  if constexpr (!HAS_AMX)
    if (uses_private_tiles(ctx, rows, layer))
      return use(private_tiles<Operands<>>(ctx, rows, layer.terms, scaling, row_at));
  use(pack_operands(ctx, rows, layer.terms, scaling, row_at));
}

ShrunkRows shrink_for(Context& ctx, long rows, auto row_at, const Norm& norm, const Linear& layer,
                      const Lora& lora) {
  return shrink(ctx, lora, rows, layer.inputs, {norm, layer.input_bounds()}, row_at);
}

// Normalises the rows, packs them in the format that the layer's weights need, and multiplies.
void apply_layer(Context& ctx, long rows, auto row_at, const Norm& norm, const Linear& layer,
                 const Lora& lora, auto put, auto prefetch_out) {
  ShrunkRows shrunk = shrink_for(ctx, rows, row_at, norm, layer, lora);
  auto multiply_by = [&]<class Weight>(Weight, const auto& a) {
    multiply<Weight>(ctx, a, rows, layer, put, prefetch_out, shrunk);
  };
  long width = layer.terms;
  InputScaling scaling = scaling_for(norm, layer);
  auto in_groups = [&]<class Weight>(Weight weight) {
    using Quantized =
        std::conditional_t<sizeof weight == 1, Int8Operands, GroupOperands<Int16Block>>;
    if constexpr (!HAS_AMX)
      if (uses_private_tiles(ctx, rows, layer))
        return multiply_by(weight, private_tiles<Quantized>(ctx, rows, width, scaling, row_at));
    multiply_by(weight, pack_groups<Quantized>(ctx, rows, width, scaling, row_at));
  };
  if (layer.format == W8A16) return in_groups(int8_t{});
#if HAS_W16A16
  if (layer.format == W16A16) return in_groups(int16_t{});
#endif
#if HAS_W8A8
  if (layer.format == W8A8)
    return multiply_by(W8A8Pair{}, pack_w8a8(ctx, rows, width, scaling, row_at));
#endif
#if HAS_GROUPED_A8
  if (layer.format == GROUPED_A8) {
    scaling.group = activation_group(layer);
    if (uses_private_tiles(ctx, rows, layer))
      return multiply_by(GroupedWeight{},
                         private_tiles<ByteOperands>(ctx, rows, width, scaling, row_at));
    return multiply_by(GroupedWeight{}, pack_bytes(ctx, rows, width, scaling, row_at));
  }
#endif
  with_operands(ctx, rows, norm, layer, row_at, [&](const auto& a) { multiply_by(Bf16{}, a); });
}

constexpr auto no_prefetch = [](long, long) {};

// An MLP. `apply` passes its output to `put`, as `multiply` in matmul.h does.
struct Mlp {
  Norm norm;
  Linear up, down;
  Activation activation;

  // `gates` is [panel][row][half]: the activated gates, if they are not part of `up`.
  void apply(Context& ctx, long rows, auto row_at, auto put, auto prefetch_out,
             const Floats* gates = nullptr, const Lora& up_lora = {},
             const Lora& down_lora = {}) const {
    long vectors = ceil_div(down.inputs, LANES);
    long per_panel = is_gated(activation) && !gates ? 1 : 2;  // hidden vectors from one panel
    // Makes the up projection's epilogue, which calls store_hidden(row, vector index, values).
    auto activated = [=, kind = activation](auto store_hidden) {
      return [=](long row, long panel, Floats left, Floats right) {
        if (per_panel == 1) return store_hidden(row, panel, activate(left, kind) * right);
        const Floats* gate = gates ? gates + 2 * (panel * rows + row) : nullptr;
        store_hidden(row, 2 * panel, gate ? gate[0] * left : activate(left, kind));
        if (2 * panel + 1 < vectors)
          store_hidden(row, 2 * panel + 1, gate ? gate[1] * right : activate(right, kind));
      };
    };
    bool down_takes_floats = down.input_order || down.input_scales || down_lora.adapters;
    if (up.format == BF16 && down.format == BF16 && !down_takes_floats) {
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
      ShrunkRows shrunk = shrink_for(ctx, rows, row_at, norm, up, up_lora);
      with_operands(ctx, rows, norm, up, row_at, [&](const auto& a) {
        multiply<Bf16>(ctx, a, rows, up, activated(store_hidden), prefetch_hidden, shrunk);
      });
      return multiply<Bf16>(ctx, hidden, rows, down, put, prefetch_out, {});
    }
    // A quantization scale needs a whole group or row of values, so the hidden activations are
    // stored as floats, and quantized when the down projection packs them.
    float* hidden = ctx.extra_scratch.get<float>(rows * vectors * LANES);
    auto store_hidden = [=](long row, long i, Floats vec) {
      store(hidden + (row * vectors + i) * LANES, vec);
    };
    auto prefetch_hidden = [=](long row, long panel) {
      long step = per_panel * LANES;
      prefetch<FOR_WRITE>(hidden + row * vectors * LANES + panel * step, step * sizeof(float));
    };
    apply_layer(ctx, rows, row_at, norm, up, up_lora, activated(store_hidden), prefetch_hidden);
    apply_layer(ctx, rows, Rows{hidden, vectors * LANES}, Norm{}, down, down_lora, put,
                prefetch_out);
  }
};

// The input, output and optional residual rows of an op.
struct RowIo {
  float* out;
  const float *x, *residual;

  RowIo from(long row, long inputs, long outputs) const {
    return {out + row * outputs, x + row * inputs, residual ? residual + row * outputs : nullptr};
  }

  auto writer(long width) const {
    return [=, *this](long row, long panel, Floats left, Floats right) {
      auto put = [&](long column, Floats sums) {
        long at = row * width + column;
        if (residual) sums += load_first(residual + at, width - column);
        store_first(out + at, width - column, sums);
      };
      put(panel * PANEL, left);
      put(panel * PANEL + LANES, right);
    };
  }

  auto prefetcher(long width) const {
    return [=, *this](long row, long panel) {
      prefetch<FOR_WRITE>(out + row * width + panel * PANEL, PANEL * sizeof(float));
      if (residual) prefetch(residual + row * width + panel * PANEL, PANEL * sizeof(float));
    };
  }
};

struct LinearOp {
  RowIo io;
  Norm norm;
  Linear layer;
  Lora lora;

  void run(Context& ctx, long all_rows, Part part) const {
    auto [first, rows] = part.range(all_rows);
    RowIo slice = io.from(first, layer.inputs, layer.outputs);
    apply_layer(ctx, rows, Rows{slice.x, layer.inputs}, norm, layer, lora.from(first),
                slice.writer(layer.outputs), slice.prefetcher(layer.outputs));
  }
};

struct MlpOp {
  RowIo io;
  Mlp mlp;
  Lora up_lora, down_lora, gate_lora;
  Linear gate;  // has no weight unless the gate is a layer of its own

  void run(Context& ctx, long all_rows, Part part) const {
    auto [first, rows] = part.range(all_rows);
    long inputs = mlp.up.inputs, outputs = mlp.down.outputs;
    RowIo slice = io.from(first, inputs, outputs);
    Rows x{slice.x, inputs};
    const Floats* gates = gate.weight ? activated_gates(ctx, first, rows, x) : nullptr;
    mlp.apply(ctx, rows, x, slice.writer(outputs), slice.prefetcher(outputs), gates,
              up_lora.from(first), down_lora.from(first));
  }

  // The gates are stored by panel, so that both products go through them sequentially.
  const Floats* activated_gates(Context& ctx, long first, long rows, Rows x) const {
    Floats* gates = ctx.gate_scratch.get<Floats>(2 * gate.panels() * rows);
    auto put = [=, kind = mlp.activation](long row, long panel, Floats left, Floats right) {
      Floats* to = gates + 2 * (panel * rows + row);
      to[0] = activate(left, kind), to[1] = activate(right, kind);
    };
    apply_layer(ctx, rows, x, mlp.norm, gate, gate_lora.from(first), put, no_prefetch);
    return gates;
  }
};
