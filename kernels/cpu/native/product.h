// Operands times a layer's weights, shared out between the threads.
#pragma once

#ifdef __AMX_BF16__
#include "amx_product.h"
#else
#include "vector_product.h"
#endif

// Calls put(row, panel, left, right) with each row's two vectors of each panel of the result.
// A while before, it may call expect(row, panel), to fetch the memory that `put` will need.
template <class Weight>
void multiply(Pool& pool, const auto& a, long rows, const Linear& layer, auto put, auto expect) {
  auto finish = [=, bias = layer.bias, scales = layer.scales](long row, long panel, Floats* sums) {
    auto whole = [&](int half) {
      Floats x = a.restore(row, sums[half]);
      if constexpr (std::is_same_v<Weight, Twins> || std::is_same_v<Weight, int16_t>)
        x *= load_term(scales + panel * PANEL, half);
      return bias ? x + load(bias + panel * PANEL + half * LANES) : x;
    };
    put(row, panel, whole(0), whole(1));
  };
  multiply_panels<Weight>(pool, a, rows, layer, finish, expect);
}
