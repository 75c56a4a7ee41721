// A layer's weights. Each PANEL outputs are a panel.
#pragma once

#include "layout.h"

// INT8 and INT16 meet operands of 16 bits, and Twins meet operands that are bytes too.
enum Format : long { BF16, INT8, TWINS, INT16 };

struct Linear {
  const void* weight;  // [panel][step]; when gated, a panel is half gates and half their values
  const float* bias;   // [panel][PANEL], or null
  long inputs, outputs;
  const Bf16* scales;  // [panel][group], the halves laid out as two terms. Only INT8 has groups.
  const float* input_scales;  // [inputs] in whole groups, or null: see equalization.py
  Format format;
  long plane_bytes;  // with AMX

  long panels() const { return ceil_div(outputs, PANEL); }
};

// For the layers that are never TWINS.
auto with_weight_type(Format format, auto use) {
#ifndef __AVX512BF16__
  if (format == INT16) return use(int16_t{});
#endif
  return format == INT8 ? use(int8_t{}) : use(Bf16{});
}
