// The matrix multiplication of a linear layer: packed activations times packed weights.
#pragma once

#include "lora.h"
#include "vector.h"

#if HAS_AMX
#include "amx_matmul.h"
#else
#include "grouped_matmul.h"
#include "vector_matmul.h"
#endif

// Multiplies `a` by the layer, applies scales, adapters, bias and clamp, and calls put(row, panel,
// left, right) with the two vectors of each row and panel. Some time before that, it may call
// prefetch_out(row, panel), so that the caller can prefetch what `put` will touch.
template <class Weight>
void multiply(Context& ctx, const auto& a, long rows, const Linear& layer, auto put,
              auto prefetch_out, const ShrunkRows& shrunk) {
  const ShrunkRows* lora = shrunk.values ? &shrunk : nullptr;
  auto epilogue = [=, bias = layer.bias, scales = layer.scales, bounds = layer.output_bounds()](
                      long row, long panel, Floats* sums) {
    Floats update[2];
    if (lora) lora->expand(row, panel, update);
    auto result = [&](int half) {
      Floats x = a.dequantize(row, sums[half]);
      if constexpr (std::is_same_v<Weight, W8A8Pair> || std::is_same_v<Weight, int16_t>)
        x *= load_term(scales + panel * PANEL, half);
      if (lora) x += update[half];
      return clamp_to(bounds, bias ? x + load(bias + panel * PANEL + half * LANES) : x);
    };
    put(row, panel, result(0), result(1));
  };
  auto prefetch_if_tuned = [=, enabled = ctx.tuning.prefetch_outputs](long row, long panel) {
    if (enabled) prefetch_out(row, panel);
    if (lora) lora->prefetch_b(row, panel);
  };
#if !HAS_AMX
  if constexpr (requires { typename Weight::Step; })  // GroupedA8 or GroupedA16
    multiply_stored_panels<Weight>(ctx, a, rows, layer, epilogue, prefetch_if_tuned);
  else
#endif
    multiply_panels<Weight>(ctx, a, rows, layer, epilogue, prefetch_if_tuned);
}
