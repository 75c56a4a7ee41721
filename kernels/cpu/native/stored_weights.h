// Weights that are stored in four or eight bits with a scale for each group of terms, as
// grouped_packing.py lays them out, and their widening to the 16-bit formats.
#pragma once

#include "context.h"
#include "packed_linear.h"

constexpr long STORED_STEP = 64;  // a panel's terms are padded to a multiple of this

// Stands for a weight of a GROUPED_A8 layer, in templates that take a weight's type.
struct GroupedWeight {};

// The scales and zero points of one group, for the two halves of a panel.
struct GroupScales {
  Floats scales[2], zero_points[2];
};

// A view of one stored panel. Integers are [term / (32 / bits)][half][column] words of 32 bits. A
// word has four terms in its bytes, or eight: the first four in the bytes' low nibbles, and the
// next four in their high nibbles. With SIGNED_BYTES, values of eight bits are stored less 128. FP8
// is [term][half][column].
struct StoredPanel {
  const char* values;
  // [group][half][column] float32 scales. With integers, a scale's low byte is replaced by the zero
  // point, which counts sixteenths if the values have four bits.
  const uint32_t* group_scales;
  long bytes;

  StoredPanel(const Linear& layer, long index)
      : bytes(round_up(layer.terms, STORED_STEP) * PANEL / (layer.storage == UINT4 ? 2 : 1)) {
    values = static_cast<const char*>(layer.weight) + index * bytes;
    group_scales = layer.group_scales + index * layer.groups * PANEL;
  }

  template <Storage STORAGE>
  static constexpr long TERM_BYTES = STORAGE == UINT4 ? PANEL / 2 : PANEL;

  // Returns four terms of each column, one in each byte. `eight` is the address of a run of eight
  // terms, and `second` selects its last four.
  template <Storage STORAGE>
  static Ints four_terms(const char* eight, bool second, int half) {
    if (STORAGE == UINT8) return load<Ints>(eight + (2 * second + half) * sizeof(Ints));
    return nibbles_of(load<Ints>(eight + half * sizeof(Ints)), second);
  }

  // Copies four-bit values to `buffer`, in the eight-bit layout, and returns a view of the copy.
  StoredPanel unpacked(char* buffer) const {
    Ints* to = reinterpret_cast<Ints*>(buffer);
    for (const char *eight = values, *end = values + bytes; eight < end; eight += 2 * sizeof(Ints))
      for (bool second : {false, true})
        for (int half = 0; half < 2; half++) *to++ = four_terms<UINT4>(eight, second, half);
    StoredPanel copy = *this;
    copy.values = buffer, copy.bytes = 2 * bytes;
    return copy;
  }

  template <Storage STORAGE>
  GroupScales scales_of(long group) const {
    constexpr long GROUPS_AHEAD = 8;
    prefetch(group_scales + (group + GROUPS_AHEAD) * PANEL, PANEL * sizeof(uint32_t));
    GroupScales both;
    for (int half = 0; half < 2; half++) {
      Ints words = load<Ints>(group_scales + group * PANEL + half * LANES);
      both.scales[half] = STORAGE == FP8 ? Floats(words) * FP8_LOAD_DIVISOR : Floats(words & ~0xff);
      both.zero_points[half] =
          STORAGE == UINT4 ? from_sixteenths(words & 0xff) : to_floats(words & 0xff);
      if (SIGNED_BYTES && STORAGE == UINT8) both.zero_points[half] -= 128;
    }
    return both;
  }

  // Returns one term of a run of eight, minus its zero point and without its scale.
  template <Storage STORAGE>
  static Floats unscaled(const char* eight, int term, int half, const GroupScales& group) {
    if (STORAGE == FP8) return load_fp8s(eight + term * PANEL + half * LANES);
    long word = STORAGE == UINT8 ? term / 4 * 2 + half : half;
    int shift = term % 4 * 8 + (STORAGE == UINT4 ? term / 4 * 4 : 0);
    Ints value = load<Ints>(eight + word * sizeof(Ints)) >> shift & (STORAGE == UINT4 ? 0xf : 0xff);
    if (SIGNED_BYTES && STORAGE == UINT8) value = value << 24 >> 24;
    return to_floats(value) - group.zero_points[half];
  }
};

// Scales two terms of LANES columns, and rounds them to a pair of int16 terms.
inline Ints widened_pair(int16_t, const Floats* values, const Floats* scales) {
  auto rounded = [&](int i) { return Ints(fma(values[i], scales[i], splat(ROUNDING_BIAS))); };
  return (rounded(0) & 0xffff) | rounded(1) << 16;
}

// The same for a pair of bfloat16 terms, in the order of block_index.
inline Ints widened_pair(Bf16, const Floats* values, const Floats* scales) {
  auto rounded = [&](int i) { return Ints(values[i] * scales[i]) + 0x8000; };
  Int16s side_by_side = Int16s((rounded(0) >> 16 & 0xffff) | (rounded(1) & ~0xffff));
  constexpr auto ORDER = [] {
    std::array<int16_t, PANEL> order;
    for (int i = 0; i < PANEL; i++) order[block_index(i % 2, i / 2)] = i;
    return order;
  }();
  return Ints(__builtin_shuffle(side_by_side, load<Int16s>(ORDER.data())));
}

// Writes panel `index` of a stored layer to the memory of `to`, in the layer's 16-bit format.
template <class Weight, Storage STORAGE, bool EQUALIZED, class Panel>
[[gnu::noinline]] void widen_panel(const Linear& layer, long index, Panel to) {
  constexpr long EIGHT_BYTES = 8 * StoredPanel::TERM_BYTES<STORAGE>, AHEAD_BYTES = 4 << 10;
  StoredPanel from(layer, index);
  const char* eight = from.values;
  const float* input_scales = layer.input_scales;
  Floats per_step[] = {splat(1), splat(1)};  // the inverse of each column's int16 scale
  for (int half = 0; half < 2 && std::is_same_v<Weight, int16_t>; half++)
    per_step[half] /= load_term(layer.scales + index * PANEL, half);
  long terms = round_up(layer.terms, STORED_STEP), group_size = layer.group_size;
  for (long first = 0, group = 0; first < terms; group++) {
    GroupScales both = from.scales_of<STORAGE>(group);
    for (int half = 0; half < 2; half++) both.scales[half] *= per_step[half];
    for (long end = std::min(first + group_size, terms); first < end; first += 8) {
      prefetch(eight + AHEAD_BYTES, EIGHT_BYTES);
#pragma GCC unroll 4
      for (int term = 0; term < 8; term += 2)
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
          Floats values[2], scales[2];
          for (int i = 0; i < 2; i++) {
            values[i] = StoredPanel::unscaled<STORAGE>(eight, term + i, half, both);
            scales[i] = both.scales[half];
            if (EQUALIZED) scales[i] *= 1 / input_scales[first + term + i];
          }
          Ints pair = widened_pair(Weight{}, values, scales);
          std::memcpy(const_cast<Weight*>(to.at(first + term, half)), &pair, sizeof pair);
        }
      eight += EIGHT_BYTES;
    }
  }
}

// Gives a task the panel that it multiplies. If the layer is stored in fewer bits than it is
// multiplied in, the panel is first widened into the thread's buffer.
template <class Weight, class Panel>
class PanelSource {
  static constexpr bool IS_INT16 = std::is_same_v<Weight, int16_t>;
  static constexpr bool CAN_WIDEN = IS_INT16 || std::is_same_v<Weight, Bf16>;
  static constexpr long PLANES = 16;  // as in amx_matmul.h; other layouts use the same bytes

 public:
  PanelSource(Context& ctx, const Linear& layer) : layer_(layer) {
    if (!layer.is_widened()) return;
    // The extra line puts AMX's planes in different cache sets.
    plane_bytes_ = round_up(layer.terms, STORED_STEP) * PANEL * 2 / PLANES + CACHE_LINE;
    buffers_ = ctx.panel_scratch.get<char>(ctx.pool.threads() * PLANES * plane_bytes_);
  }

  Panel operator()(long index, int thread) const {
    if constexpr (CAN_WIDEN)
      if (buffers_) return widened(index, buffers_ + thread * PLANES * plane_bytes_);
    return Panel(layer_, index);
  }

 private:
  Panel widened(long index, char* buffer) const {
    Linear buffered = layer_;
    buffered.weight = buffer, buffered.plane_bytes = plane_bytes_;
    Panel to(buffered, 0);
    auto widen_from = [&]<Storage STORAGE>() {
      if (IS_INT16 && layer_.input_scales)
        return widen_panel<Weight, STORAGE, IS_INT16>(layer_, index, to);
      widen_panel<Weight, STORAGE, false>(layer_, index, to);
    };
    if (layer_.storage == UINT4) widen_from.template operator()<UINT4>();
    if (layer_.storage == UINT8) widen_from.template operator()<UINT8>();
    if (layer_.storage == FP8) widen_from.template operator()<FP8>();
    return to;
  }

  const Linear& layer_;
  long plane_bytes_ = 0;
  char* buffers_ = nullptr;
};
