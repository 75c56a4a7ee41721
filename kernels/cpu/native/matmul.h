// The matrix multiplication of a linear layer: packed activations times packed weights.
#pragma once

#ifdef __AMX_BF16__
#include "amx_matmul.h"
#else
#include "vector_matmul.h"
#endif

// Multiplies `a` by the layer, applies scales and bias, and calls put(row, panel, left, right) with
// the two vectors of each row and panel. Some time before that, it may call prefetch_out(row,
// panel), so that the caller can prefetch what `put` will touch.
template <class Weight>
void multiply(ThreadPool& pool, const auto& a, long rows, const Linear& layer, auto put,
              auto prefetch_out) {
  auto epilogue = [=, bias = layer.bias, scales = layer.scales](long row, long panel,
                                                                Floats* sums) {
    auto result = [&](int half) {
      Floats x = a.dequantize(row, sums[half]);
      if constexpr (std::is_same_v<Weight, W8A8Pair> || std::is_same_v<Weight, int16_t>)
        x *= load_term(scales + panel * PANEL, half);
      return bias ? x + load(bias + panel * PANEL + half * LANES) : x;
    };
    put(row, panel, result(0), result(1));
  };
  multiply_panels<Weight>(pool, a, rows, layer, epilogue, prefetch_out);
}
