// A linear layer's packed weights, as packing.py lays them out. A panel is PANEL output columns.
#pragma once

#include "layout.h"

// A layer's number format, named by the bit widths of its weights (W) and activations (A). All
// formats but BF16 are integers. The last two take stored weights (stored_weights.h).
enum PackedFormat : long { BF16, W8A16, W8A8, W16A16, GROUPED_A8, GROUPED_A16 };

// How the weights lie in memory. For all but the first, see stored_weights.h.
enum Storage : long { AS_MULTIPLIED, UINT4, UINT8, FP8 };

struct Linear {
  // [panel][step]. In a gated layer, each panel holds LANES gates and then their LANES values.
  const void* weight;
  const float* bias;  // [panel][PANEL], or null
  long inputs, outputs;
  // The weights' scales, as [panel][group]. A panel's two halves are interleaved like a pair of
  // terms, so that load_term(scales, half) loads one half. Only W8A16 has more than one group.
  const Bf16* scales;
  // [terms], padded to whole groups, or null. See equalization.py.
  const float* input_scales;
  const float* clamps;  // the lowest and highest input, then the lowest and highest output, or null
  PackedFormat format;
  long plane_bytes;  // the distance between planes; only used with AMX
  Storage storage;
  const uint32_t* group_scales;
  long groups, group_size;
  const int32_t* input_order;  // [terms]: each term's input, or -1 for a zero; or null
  long terms;                  // equal to `inputs` unless there is an order
  long hadamard;               // whether stored weights expect Hadamard-transformed inputs

  // Whether each panel is widened to bfloat16 before it is multiplied.
  bool is_widened() const { return storage != AS_MULTIPLIED && format == BF16; }
  long panels() const { return ceil_div(outputs, PANEL); }
  const float* input_bounds() const { return clamps; }
  const float* output_bounds() const { return clamps ? clamps + 2 : nullptr; }
};

// Calls use(Weight{}), where Weight is the C++ type of one weight in `format`. W8A8 is not handled,
// because the callers (embedding tables and experts) never have that format.
auto with_weight_type(PackedFormat format, auto use) {
#if HAS_W16A16
  if (format == W16A16) return use(int16_t{});
#endif
  return format == W8A16 ? use(int8_t{}) : use(Bf16{});
}
