// The linear and MLP ops, fused with the preceding norm and the residual addition.
#pragma once

#include "matmul.h"
#include "operands.h"
#include "w8a8.h"

// In the order of `Activation` in kernels/backend.py.
enum Activation : long { GELU, GELU_TANH, GATED_SILU, QUICK_GELU };

struct Rows {
  const float* first;
  long stride;

  const float* operator()(long row) const { return first + row * stride; }
};

// Packs the normalised rows for a BF16 layer, and calls use(operands).
void with_operands(Context& ctx, long rows, long width, const Norm& norm, auto row_at, auto use) {
  InputScaling scaling{norm, nullptr};
  if constexpr (!HAS_AMX)
    if (ctx.tuning.private_tiles && rows <= TILE_ROWS)
      return use(private_tiles<Operands<>>(ctx, rows, width, scaling, row_at));
  use(pack_operands(ctx, rows, width, scaling, row_at));
}

// Normalises the rows, packs them in the format that the layer's weights need, and multiplies.
void apply_layer(Context& ctx, long rows, auto row_at, const Norm& norm, const Linear& layer,
                 auto put, auto prefetch_out) {
  auto multiply_by = [&]<class Weight>(Weight, const auto& a) {
    multiply<Weight>(ctx, a, rows, layer, put, prefetch_out);
  };
  long width = layer.inputs;
  InputScaling scaling{norm, layer.input_scales};
  auto in_groups = [&]<class Weight>(Weight weight) {
    using Quantized =
        std::conditional_t<sizeof weight == 1, Int8Operands, GroupOperands<Int16Block>>;
    if constexpr (!HAS_AMX)
      if (ctx.tuning.private_tiles && rows <= TILE_ROWS)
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
  with_operands(ctx, rows, width, norm, row_at, [&](const auto& a) { multiply_by(Bf16{}, a); });
}

inline Floats times_sigmoid(Floats x, Floats y) { return x / (1 + exp2(y * -LOG2_E)); }

inline Floats gelu(Floats x, Activation kind) {
  if (kind == QUICK_GELU) return times_sigmoid(x, x * 1.702f);
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  if (kind == GELU_TANH)
    return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
  for (int lane = 0; lane < LANES; lane++) x[lane] *= std::erfc(x[lane] * -0.707106781f) / 2;
  return x;
}

constexpr auto no_prefetch = [](long, long) {};

// An MLP or one expert. `apply` passes its output to `put`, as `multiply` in matmul.h does.
struct Mlp {
  Norm norm;
  Linear up, down;
  Activation activation;

  void apply(Context& ctx, long rows, auto row_at, auto put, auto prefetch_out) const {
    long vectors = ceil_div(down.inputs, LANES);
    // Makes the up projection's epilogue, which calls store_hidden(row, vector index, values).
    auto activated = [=, kind = activation](auto store_hidden) {
      return [=](long row, long panel, Floats left, Floats right) {
        if (kind == GATED_SILU) return store_hidden(row, panel, times_sigmoid(left, left) * right);
        store_hidden(row, 2 * panel, gelu(left, kind));
        if (2 * panel + 1 < vectors) store_hidden(row, 2 * panel + 1, gelu(right, kind));
      };
    };
    if (up.format == BF16 && down.format == BF16) {
      auto hidden = new_operands<Operand>(ctx.extra_scratch, rows, steps_for(down.inputs));
      for (long row = 0; vectors < hidden.steps && row < rows; row++)
        store_operands(hidden.at(row, vectors), Floats{});
      auto store_hidden = [=](long row, long i, Floats vec) {
        store_operands(hidden.at(row, i), vec);
      };
      auto prefetch_hidden = [=, step = activation == GATED_SILU ? 1 : 2](long row, long panel) {
        if (rows <= TILE_ROWS) prefetch<FOR_WRITE>(hidden.at(row, panel * step), 1);
      };
      with_operands(ctx, rows, up.inputs, norm, row_at, [&](const auto& a) {
        multiply<Bf16>(ctx, a, rows, up, activated(store_hidden), prefetch_hidden);
      });
      return multiply<Bf16>(ctx, hidden, rows, down, put, prefetch_out);
    }
    // A quantization scale needs a whole group or row of values, so the hidden activations are
    // stored as floats, and quantized when the down projection packs them.
    float* hidden = ctx.extra_scratch.get<float>(rows * vectors * LANES);
    auto store_hidden = [=](long row, long i, Floats vec) {
      store(hidden + (row * vectors + i) * LANES, vec);
    };
    auto prefetch_hidden = [=, kind = activation](long row, long panel) {
      long step = kind == GATED_SILU ? LANES : PANEL;
      prefetch<FOR_WRITE>(hidden + row * vectors * LANES + panel * step, step * sizeof(float));
    };
    apply_layer(ctx, rows, row_at, norm, up, activated(store_hidden), prefetch_hidden);
    apply_layer(ctx, rows, Rows{hidden, vectors * LANES}, Norm{}, down, put, prefetch_out);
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

  void run(Context& ctx, long all_rows, Part part) const {
    auto [first, rows] = part.range(all_rows);
    RowIo slice = io.from(first, layer.inputs, layer.outputs);
    apply_layer(ctx, rows, Rows{slice.x, layer.inputs}, norm, layer, slice.writer(layer.outputs),
                slice.prefetcher(layer.outputs));
  }
};

struct MlpOp {
  RowIo io;
  Mlp mlp;

  void run(Context& ctx, long all_rows, Part part) const {
    auto [first, rows] = part.range(all_rows);
    long inputs = mlp.up.inputs, outputs = mlp.down.outputs;
    RowIo slice = io.from(first, inputs, outputs);
    mlp.apply(ctx, rows, Rows{slice.x, inputs}, slice.writer(outputs), slice.prefetcher(outputs));
  }
};
