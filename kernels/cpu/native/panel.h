// A layer's weights, in panels of PANEL outputs.
#pragma once

#include "layout.h"

// INT8 and INT16 meet operands of 16 bits, and Twins meet operands that are bytes too.
// With AMX, INT8 is widened to BF16 on its way.
enum Format : long { BF16, INT8, TWINS, INT16 };

struct Linear {
  const void* weight;  // [panel][step]; when gated, a panel is half gates and half their values
  const float* bias;   // [panel][PANEL], or null
  long inputs, outputs;
  const Bf16* scales;  // [panel][group], the halves laid out as two terms. Only INT8 has groups.
  Format format;

  long panels() const { return ceil_div(outputs, PANEL); }
};

template <class Weight>
struct Panel {
  static constexpr bool IS_INT8 = std::is_same_v<Weight, int8_t>;
  static constexpr bool IS_INT16 = std::is_same_v<Weight, int16_t>;
  static constexpr bool IN_GROUPS = IS_INT8 || IS_INT16;
  // Weights of one column.
  static constexpr long STEP = IS_INT8 ? Int8Block::TERMS : IS_INT16 ? Int16Block::TERMS : LANES;
  static constexpr long TERM_BYTES = PANEL * sizeof(Weight), STEP_BYTES = STEP * TERM_BYTES;
  const Weight* weights;
  const Bf16* scales = nullptr;

  Panel(const Linear& layer, long index) {
    long steps = ceil_div(layer.inputs, std::is_same_v<Weight, Twins> ? 2 * STEP : STEP);
    if (!IN_GROUPS) steps = round_up(steps, DEPTH);
    weights = static_cast<const Weight*>(layer.weight) + index * steps * STEP * PANEL;
    if (IN_GROUPS) scales = layer.scales + index * (IS_INT8 ? steps : 1) * PANEL;
  }

  auto block(long step, int half) const {
    const Weight* first = weights + step * STEP * PANEL;
    if constexpr (IS_INT8)
      return Int8Block{first + half * 2 * LANES, load_term(scales + step * PANEL, half)};
    else if constexpr (IS_INT16)
      return Int16Block{first + half * 2 * LANES};
    else
      return weights + in_turns(step, half, 2) * BLOCK;
  }

  void fetch_scales(long step) const {
    if (IS_INT8) prefetch(scales + (step + 16) * PANEL, 1);
  }
};
