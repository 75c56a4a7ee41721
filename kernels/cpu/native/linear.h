// The linear op, fused with the preceding norm and the residual addition.
#pragma once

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
        std::conditional_t<std::is_same_v<Weight, int8_t>, Int8Operands, GroupOperands<Int16Block>>;
    if constexpr (!HAS_AMX)
      if (uses_private_tiles(ctx, rows, layer))
        return multiply_by(weight, private_tiles<Quantized>(ctx, rows, width, scaling, row_at));
    multiply_by(weight, pack_groups<Quantized>(ctx, rows, width, scaling, row_at));
  };
  if (layer.format == W8A16) return in_groups(int8_t{});
#if HAS_W16A16
  if (layer.format == W16A16) return in_groups(int16_t{});
#endif
#if HAS_GROUPED_A16
  if (layer.format == GROUPED_A16) return in_groups(GroupedA16{});
#endif
#if HAS_W8A8
  if (layer.format == W8A8)
    return multiply_by(W8A8Pair{}, pack_w8a8(ctx, rows, width, scaling, row_at));
#endif
#if HAS_GROUPED_A8
  if (layer.format == GROUPED_A8) {
    scaling.group = summed_terms(layer);
    if (uses_private_tiles(ctx, rows, layer))
      return multiply_by(GroupedA8{},
                         private_tiles<ByteOperands>(ctx, rows, width, scaling, row_at));
    return multiply_by(GroupedA8{}, pack_bytes(ctx, rows, width, scaling, row_at));
  }
#endif
  with_operands(ctx, rows, norm, layer, row_at, [&](const auto& a) { multiply_by(Bf16{}, a); });
}

constexpr auto no_prefetch = [](long, long) {};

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
