// Normalises, quantizes and packs rows of activations as the left side of a matmul.
#pragma once

#include "context.h"
#include "hadamard.h"
#include "layout.h"
#include "norm.h"

// Returns a tile height that splits the rows evenly. A last tile of few rows would run at half
// speed.
inline long even_height(long rows) {
  return HAS_AMX ? TILE_ROWS : ceil_div(rows, ceil_div(rows, TILE_ROWS));
}

// Returns how many rows one task packs: `most`, or fewer if they are wide.
inline long rows_per_packing_task(long width, long most) {
  return std::min(most, ceil_div(VALUES_PER_TASK / 4, width));
}

// What is applied to a row before packing: the norm, a reordering, the clamp, the equalization
// scales and the Hadamard transform, in that order. Each is optional.
struct InputScaling {
  Norm norm;
  const float *bounds, *input_scales;
  const int32_t* order = nullptr;  // as Linear::input_order
  long inputs = 0;                 // the row's width before it is reordered
  bool hadamard = false;
  long group = 0;  // the terms that share a scale, for GROUPED_A8
};

// Normalises a row, and writes its `terms` reordered values to `out`.
[[gnu::noinline]] inline void reorder(const float* row, long terms, const InputScaling& scaling,
                                      float* out) {
  const Norm& norm = scaling.norm;
  float normalised[scaling.inputs + LANES];
  for (long start = 0; norm.weight && start < scaling.inputs; start += norm.width)
    norm.applied(row + start, normalised + start);
  if (norm.weight) row = normalised;
  for (long i = 0; i < terms; i++) out[i] = scaling.order[i] < 0 ? 0 : row[scaling.order[i]];
}

// Calls put(index, values) for each vector of the scaled row, and prefetches the next row.
inline void for_each_vector(const float* row, long width, const InputScaling& scaling, auto put) {
  float reordered[scaling.order ? width : 1];
  if (scaling.order) reorder(row, width, scaling, reordered), row = reordered;
  auto emit = [=, bounds = scaling.bounds, scales = scaling.input_scales](long i, Floats vec) {
    prefetch(row + width + i, 1);
    vec = clamp_to(bounds, vec);
    put(i, scales ? vec * load(scales + i) : vec);
  };
  const Norm& norm = scaling.norm;
  if (norm.weight && !scaling.order)
    for (long start = 0; start < width; start += norm.width)
      norm.apply(row + start, [=](long i, Floats vec) { emit(start + i, vec); });
  else
    for (long i = 0; i < width; i += LANES) emit(i, load_up_to(row + i, width - i));
}

// Writes the scaled row to `count` vectors, padded with zeros, with the transform if there is one.
inline void scale_row(const float* row, long width, const InputScaling& scaling, Floats* values,
                      long count) {
  std::fill(values + width / LANES, values + count, Floats{});
  for_each_vector(row, width, scaling, [=](long i, Floats vec) { values[i / LANES] = vec; });
  for (long i = 0; scaling.hadamard && i < count; i += HADAMARD_VECTORS) hadamard(values + i);
}

template <class Value>
Operands<Value> new_operands(Scratch& scratch, long rows, long steps) {
  return {scratch.get<Value>(Operands<Value>::size(rows, steps)), steps, even_height(rows)};
}

inline void pack_row(const Operands<>& a, long row, const float* x, long width,
                     InputScaling scaling) {
  if (HAS_AMX && scaling.hadamard) {  // elsewhere, such layers are GROUPED_A8
    Floats values[a.steps];
    scale_row(x, width, scaling, values, a.steps);
    for (long step = 0; step < a.steps; step++) store_operands(a.at(row, step), values[step]);
    return;
  }
  if (DEPTH > 1) store_operands(a.at(row, a.steps - 1), Floats{});
  for_each_vector(x, width, scaling, [first = a.at(row)](size_t i, Floats vec) {
    store_operands(first + Operands<>::offset(i / LANES), vec);
  });
}

// Packs rows for a BF16 layer. `row_at(row)` returns the address of a row.
Operands<> pack_operands(Context& ctx, long rows, long width, InputScaling scaling, auto row_at) {
  auto a = new_operands<Operand>(ctx.scratch, rows, steps_for(width));
  ctx.pool.run_rows(rows, rows_per_packing_task(width, 2 * TILE_ROWS / DEPTH),
                    [&](long row) { pack_row(a, row, row_at(row), width, scaling); });
  return a;
}

// The slow path of scale_for_norm, for values whose squares overflow.
[[gnu::cold, gnu::noinline]] inline float scale_for_huge(const Floats* values, long count,
                                                         float norm) {
  Floats squares = {};
  for (long i = 0; i < count; i++) squares += (values[i] * 0x1p-80f) * (values[i] * 0x1p-80f);
  return std::sqrt(reduce_sum(squares)) / norm * 0x1p80f;
}

// Returns the divisor that gives the values this L2 norm. It is never zero.
inline float scale_for_norm(const Floats* values, long count, float norm) {
  Floats squares[] = {splat(1e-35f), {}};
  for (long i = 0; i < count; i++) squares[i % 2] = fma(values[i], values[i], squares[i % 2]);
  float sum = reduce_sum(squares[0] + squares[1]);
  return sum == INFINITY ? scale_for_huge(values, count, norm) : std::sqrt(sum) * (1 / norm);
}

// Returns the largest magnitude, or NaN if a value is not finite. It is never zero.
inline float abs_max(const Floats* values, long count) {
  Floats maximum = splat(1e-30f), nans = {};
  for (long i = 0; i < count; i++)
    maximum = max(maximum, max(values[i], -values[i])), nans += values[i] - values[i];
  // A NaN must be carried by the scale, because the quantized integers cannot hold it.
  return reduce_max(maximum) + reduce_sum(nans);
}

// Returns the quantization scale of a group of activations, for W8A16.
inline float group_scale(const Floats* values, Int8Block) {
  constexpr float MAX_VALUE = 127 * 256;  // AMX and NEON split each value into two signed bytes
  return abs_max(values, Int8Block::TERMS / LANES) / MAX_VALUE;
}

// Returns the quantization scale of a group of activations, for W16A16 and GROUPED_A16. It keeps
// the group's L2 norm below 2^15, and the weights' norm is below 2^16. A dot product is at most the
// product of the two norms (Cauchy-Schwarz), so an int32 sum cannot overflow.
inline float group_scale(const Floats* values, Int16Block) {
  constexpr float MAX_NORM = 32700;
  return scale_for_norm(values, Int16Block::TERMS / LANES, MAX_NORM);
}

// Stores each int16 as two signed bytes, such that it equals 256 * high + low.
inline void store_high_and_low_bytes(char* high, char* low, Ints rounded) {
  store_low_bytes(high, (rounded + 128) >> 8);
  store_low_bytes(low, rounded);
}

// Operands that are quantized in groups, as int16.
template <class Kind>
struct GroupOperands : Operands<QuantizedGroup<Kind>> {
  using Block = Kind;
  static constexpr long TERMS_PER_STEP = Block::TERMS;

  GroupOperands() = default;
  GroupOperands(Scratch& scratch, long rows, long groups)
      : Operands<QuantizedGroup<Block>>(
            new_operands<QuantizedGroup<Block>>(scratch, rows, groups)) {}

  auto writer(long row) const {
    return [first = this->at(row)](long group, float scale, long i, Ints rounded) {
      int16_t* terms = first[group * TILE_ROWS].terms;
      if constexpr (HAS_LANE_PRODUCTS) {
        size_t term = i * LANES, within = term % PAIRED_TERMS;
        char* high = reinterpret_cast<char*>(terms + term - within) + within;
        store_high_and_low_bytes(high, high + PAIRED_TERMS, rounded);
      } else {
        store_low_int16s(terms + i * LANES, rounded);
      }
      first[group * TILE_ROWS].scale = scale;
    };
  }
};

#if HAS_AMX

// The int16 activations of a W8A16 layer. AMX has no int16 product, so each row is packed as two
// rows: its high bytes and its low bytes.
struct Int8Operands : Operands<W8A8Pair> {
  using Block = Int8Block;
  float* scales;  // [row][group]

  Int8Operands(Scratch& scratch, long rows, long groups) {
    steps = DEPTH * groups, height = TILE_ROWS / 2;
    values = scratch.get<W8A8Pair>(size(2 * rows, steps) + rows * groups * 2);
    scales = reinterpret_cast<float*>(values + size(2 * rows, steps));
  }

  auto writer(long row) const {
    return [first = at(2 * row), row_scales = scales + row * steps / DEPTH](long group, float scale,
                                                                            long i, Ints rounded) {
      char* bytes = reinterpret_cast<char*>(first + offset(DEPTH * group)) + i * LANES;
      store_high_and_low_bytes(bytes, bytes + CACHE_LINE, rounded);
      row_scales[group] = scale;
    };
  }
};

#else
using Int8Operands = GroupOperands<Int8Block>;
#endif

template <class Quantized, class Block = typename Quantized::Block>
void pack_row(const Quantized& a, long row, const float* x, long width, InputScaling scaling) {
  constexpr long VECTORS = Block::TERMS / LANES;
  long groups = ceil_div(width, Block::TERMS);
  Floats values[groups * VECTORS];
  float scales[groups];
  std::fill_n(values + (groups - 1) * VECTORS, VECTORS, Floats{});
  for_each_vector(x, width, scaling, [&](long i, Floats vec) { values[i / LANES] = vec; });
  auto put = a.writer(row);
  // All scales are computed first, so that their divisions overlap.
  for (long group = 0; group < groups; group++)
    scales[group] = group_scale(values + group * VECTORS, Block{});
  for (long group = 0; group < groups; group++) {
    Floats inverse = splat(1 / scales[group]);
    for (int i = 0; i < VECTORS; i++) {
      Floats rounded = fma(values[group * VECTORS + i], inverse, splat(ROUNDING_BIAS));
      put(group, scales[group], i, Ints(rounded));
    }
  }
}

// Quantizes and packs rows for a W16A16, W8A16 or GROUPED_A16 layer.
template <class Quantized>
Quantized pack_groups(Context& ctx, long rows, long width, InputScaling scaling, auto row_at) {
  Quantized a(ctx.scratch, rows, ceil_div(width, Quantized::Block::TERMS));
  ctx.pool.run_rows(rows, rows_per_packing_task(width, a.height),
                    [&](long row) { pack_row(a, row, row_at(row), width, scaling); });
  return a;
}

// Operands of at most one tile, of which each thread packs a private copy. That is faster than
// reading a shared copy from another core's cache.
template <class Tile, class RowAt>
struct PrivateTiles : Tile {
  long rows, width, stride;
  InputScaling scaling;
  RowAt row_at;

  const auto* tile_for(TaskInfo info) const {
    Tile tile = *this;
    tile.values = decltype(tile.values)((char*)tile.values + info.thread * stride);
    if (!info.is_first) return tile.values;
    if (scaling.norm.weight) prefetch(scaling.norm.weight, scaling.norm.width * sizeof(float));
    if (scaling.input_scales) prefetch(scaling.input_scales, width * sizeof(float));
    prefetch(row_at(0), width * sizeof(float));
    for (long row = 0; row < rows; row++) pack_row(tile, row, row_at(row), width, scaling);
    info.end_setup();
    return tile.values;
  }
};

template <class Tile, class RowAt>
auto private_tiles(Context& ctx, long rows, long width, InputScaling scaling, RowAt row_at) {
  long steps = ceil_div(width, Tile::TERMS_PER_STEP);
  long bytes = Tile::size(TILE_ROWS, steps + 1) * sizeof(*Tile::values);
  // Each thread's buffer is whole cache lines and keeps its address from layer to layer, so that it
  // stays in that core's cache.
  long stride = std::max(ctx.private_tile_bytes, round_up(bytes, CACHE_LINE));
  ctx.private_tile_bytes = stride;
  char* all = ctx.scratch.get<char>(ctx.pool.threads() * stride);
  Tile first;
  first.values = decltype(first.values)(all), first.steps = steps;
  return PrivateTiles<Tile, RowAt>{first, rows, width, stride, scaling, row_at};
}
