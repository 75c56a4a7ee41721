// Stores a query's attention result, or merges the results of its splits of keys.
#pragma once

#include "vector.h"

// A softmax's denominator, total * 2^base. It is zero before the first key.
struct Denominator {
  float base = 0, total = 0;
};

struct AttentionResult {
  float* values;
  Denominator* denominator;  // of the keys that are merged into `values`; null without splits

  // Merges in the result of one split. value_at(i) returns its normalised channels from i.
  void add(Denominator added, long head_dim, auto value_at) const {
    if (!denominator || denominator->total == 0) {
      for (long i = 0; i < head_dim; i += LANES) store_first(values + i, head_dim - i, value_at(i));
      if (denominator) *denominator = added;
      return;
    }
    float base = std::max(denominator->base, added.base);
    auto rebased = [=](Denominator part) { return part.total * exp2(splat(part.base - base))[0]; };
    float old_sum = rebased(*denominator), new_sum = rebased(added), total = old_sum + new_sum;
    Floats old_share = splat(old_sum / total), new_share = splat(new_sum / total);
    for (long i = 0; i < head_dim; i += LANES) {
      Floats merged = fma(load_up_to(values + i, head_dim - i), old_share, value_at(i) * new_share);
      store_first(values + i, head_dim - i, merged);
    }
    *denominator = {base, total};
  }
};
