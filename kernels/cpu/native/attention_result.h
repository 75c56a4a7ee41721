// Stores a query's attention result, or merges the results of several ranges of its keys.
#pragma once

#include "vector.h"

// A softmax's denominator, total * 2^base. It is zero before the first key.
struct Denominator {
  float base = 0, total = 0;
};

struct AttentionResult {
  float* values;
  Denominator* so_far;  // covers the keys that `values` has; null if there is one range

  // Adds the result of one range of keys. value_at(i) returns its channels from i, normalised.
  void add(Denominator added, long head_dim, auto value_at) const {
    if (!so_far || so_far->total == 0) {
      for (long i = 0; i < head_dim; i += LANES) store_first(values + i, head_dim - i, value_at(i));
      if (so_far) *so_far = added;
      return;
    }
    float base = std::max(so_far->base, added.base);
    auto rebased = [=](Denominator part) { return part.total * exp2(splat(part.base - base))[0]; };
    float before = rebased(*so_far), after = rebased(added), total = before + after;
    Floats kept = splat(before / total), gained = splat(after / total);
    for (long i = 0; i < head_dim; i += LANES) {
      Floats merged = fma(load_up_to(values + i, head_dim - i), kept, value_at(i) * gained);
      store_first(values + i, head_dim - i, merged);
    }
    *so_far = {base, total};
  }
};
