// Widens stored weights to bfloat16, for layers that have no grouped product.
#pragma once

#include "context.h"
#include "stored_weights.h"

// Rounds two terms of LANES columns to a pair of bfloat16 terms, in the order of block_index.
inline Ints bf16_pair(const Floats* values) {
  auto rounded = [&](int i) { return Ints(values[i]) + 0x8000; };
  Int16s side_by_side = Int16s((rounded(0) >> 16 & 0xffff) | (rounded(1) & ~0xffff));
  constexpr auto ORDER = [] {
    std::array<int16_t, PANEL> order;
    for (int i = 0; i < PANEL; i++) order[block_index(i % 2, i / 2)] = i;
    return order;
  }();
  return Ints(__builtin_shuffle(side_by_side, load<Int16s>(ORDER.data())));
}

// Writes panel `index` of a stored layer to the memory of `to`.
template <Storage STORAGE, class Panel>
[[gnu::noinline]] void widen_panel(const Linear& layer, long index, Panel to) {
  constexpr long EIGHT_BYTES = 8 * StoredPanel::TERM_BYTES<STORAGE>, AHEAD_BYTES = 4 << 10;
  StoredPanel from(layer, index);
  const char* eight = from.values;
  long terms = round_up(layer.terms, STORED_STEP), group_size = layer.group_size;
  for (long first = 0, group = 0; first < terms; group++) {
    GroupScales both = from.scales_of<STORAGE>(group);
    for (long end = std::min(first + group_size, terms); first < end; first += 8) {
      prefetch(eight + AHEAD_BYTES, EIGHT_BYTES);
#pragma GCC unroll 4
      for (int term = 0; term < 8; term += 2)
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
          Floats values[2];
          for (int i = 0; i < 2; i++)
            values[i] =
                StoredPanel::unscaled<STORAGE>(eight, term + i, half, both) * both.scales[half];
          Ints pair = bf16_pair(values);
          std::memcpy(const_cast<Bf16*>(to.at(first + term, half)), &pair, sizeof pair);
        }
      eight += EIGHT_BYTES;
    }
  }
}

// Gives a task the panel that it multiplies. If the layer is stored in fewer bits than it is
// multiplied in, the panel is first widened into the thread's buffer.
template <class Weight, class Panel>
class PanelSource {
  static constexpr long PLANES = 16;  // as in amx_matmul.h; other layouts use the same bytes

 public:
  PanelSource(Context& ctx, const Linear& layer) : layer_(layer) {
    if (!layer.is_widened()) return;
    // The extra line puts AMX's planes in different cache sets.
    plane_bytes_ = round_up(layer.terms, STORED_STEP) * PANEL * 2 / PLANES + CACHE_LINE;
    buffers_ = ctx.panel_scratch.get<char>(ctx.pool.threads() * PLANES * plane_bytes_);
  }

  Panel operator()(long index, int thread) const {
    if constexpr (std::is_same_v<Weight, Bf16>)
      if (buffers_) return widened(index, buffers_ + thread * PLANES * plane_bytes_);
    return Panel(layer_, index);
  }

 private:
  Panel widened(long index, char* buffer) const {
    Linear buffered = layer_;
    buffered.weight = buffer, buffered.plane_bytes = plane_bytes_;
    Panel to(buffered, 0);
    if (layer_.storage == UINT4) widen_panel<UINT4>(layer_, index, to);
    if (layer_.storage == UINT8) widen_panel<UINT8>(layer_, index, to);
    if (layer_.storage == FP8) widen_panel<FP8>(layer_, index, to);
    return to;
  }

  const Linear& layer_;
  long plane_bytes_ = 0;
  char* buffers_ = nullptr;
};
