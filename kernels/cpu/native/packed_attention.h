// The vision encoder's attention over packed segments of rows, such as images or windows. Each row
// attends to all rows of its own segment.
#pragma once

#include <vector>

#include "attention.h"
#include "context.h"
#include "rope.h"

#if !HAS_AMX
#include "integer_attention.h"
#endif

// The rows of one segment, and a range of its heads.
struct Segment {
  long first, count, first_head, num_heads;
};

struct PackedAttentionOp {
  float* out;
  const float *qkv, *rotations;
  const int32_t* bounds;
  long heads, head_dim, int8_scores;
  Norm query_norm, key_norm, value_norm;  // each is optional

  // Each part takes a range of heads, so no state is kept between parts.
  void run(Context& ctx, long rows, Part part) const {
    auto [first_head, num_heads] = part.range(heads);
    for (long first = 0; num_heads && first < rows; first = bounds[2 * first + 1])
      attend(ctx, {first, bounds[2 * first + 1] - first, first_head, num_heads});
  }

  void attend(Context& ctx, Segment segment) const {
#if HAS_W8A8
    if (int8_scores) return attend_in_integers<W8A8Pair>(ctx, segment);
#endif
#if HAS_BF16_DOT
    attend_in_bfloat16(ctx, segment);
#else
    attend_in_integers<int16_t>(ctx, segment);
#endif
  }

  void attend_in_bfloat16(Context& ctx, Segment segment) const {
    auto [first, count, first_head, num_heads] = segment;
    long groups = ceil_div(count, LANES), size = round_up(head_dim, LANES) * LANES;
    Bf16* memory = ctx.scratch.get<Bf16>(num_heads * 2 * groups * size);
    auto group_at = [=](long head, long index) {
      Bf16* keys = memory + 2 * ((head - first_head) * groups + index) * size;
      return TokenGroup<>{keys, keys + size};
    };
    ctx.pool.run(groups, [&](long index) {
      static constexpr float ZEROS[MAX_PACKED_HEAD_DIM] = {};
      long top = first + index * LANES, end = first_head + num_heads;
      for (long head = first_head; head < end; head++) {
        for (long token = 0, row = top; token < LANES; token++, row++) {
          bool exists = row < first + count, is_last = head + 1 == end;
          prefetch_kv(is_last ? row + LANES : row, is_last ? first_head : head + 1);
          float buffers[2][MAX_PACKED_HEAD_DIM];
          const float* key = exists ? key_of(row, head, buffers[0]) : ZEROS;
          const float* value = exists ? value_of(row, head, buffers[1]) : ZEROS;
          group_at(head, index).put(token, key, value, head_dim);
        }
      }
    });
    for_each_task(ctx, segment, [&](long head, auto add_queries) {
      Attention attention(head_dim, LOG2_E / std::sqrt(float(head_dim)));
      add_queries(attention);
      attention.run([&](long index) { return group_at(head, index); }, [](long, auto&) {});
    });
  }

#if !HAS_AMX
  // Computes a segment's attention with quantized queries, keys and values. A head for which
  // integers would be too imprecise falls back to bfloat16.
  template <class Term>
  void attend_in_integers(Context& ctx, Segment segment) const {
    auto [first, count, first_head, num_heads] = segment;
    long tiles = ceil_div(count, KV_TILE), size = round_up(head_dim, LANES) * KV_TILE;
    auto* kv_tiles = ctx.extra_scratch.get<QuantizedKvTile<Term>>(num_heads * tiles);
    int16_t* memory = ctx.scratch.get<int16_t>(num_heads * tiles * 2 * size);
    ctx.pool.run(num_heads * tiles, [&](long task) {
      long head = first_head + task / tiles, top = first + task % tiles * KV_TILE;
      QuantizedKvTile<Term>& kv_tile = kv_tiles[task];
      kv_tile.count = std::min<long>(KV_TILE, first + count - top), kv_tile.squares = {};
      kv_tile.values = memory + 2 * task * size, kv_tile.keys = (Term*)(kv_tile.values + size);
      for (long row = top; row < top + kv_tile.count; row++) {
        float query[MAX_PACKED_HEAD_DIM], key[MAX_PACKED_HEAD_DIM];
        prefetch(head_of(row + 4, head), head_dim * sizeof(float));
        prefetch_kv(row + 4, head);
        kv_tile.squares.add_squares(query_of(row, head, query), key_of(row, head, key), head_dim);
      }
      float value[MAX_PACKED_HEAD_DIM];
      kv_tile.put_values(head_dim, [&](long i) { return value_of(top + i, head, value); });
    });
    std::vector<ChannelStats> factors(num_heads);
    std::vector<bool> needs_bf16(num_heads);
    for (long task = 0; task < num_heads * tiles; task++) {
      factors[task / tiles].add(kv_tiles[task].squares);
      if (kv_tiles[task].needs_bf16) needs_bf16[task / tiles] = true;
    }
    for (long offset = 0; offset < num_heads; offset++) {
      if (!factors[offset].are_finite()) needs_bf16[offset] = true;
      factors[offset] = factors[offset].balance();
    }
    ctx.pool.run(num_heads * tiles, [&](long task) {
      long head = first_head + task / tiles, top = first + task % tiles * KV_TILE;
      kv_tiles[task].put_keys([&](long token) {
        float key[MAX_PACKED_HEAD_DIM];
        prefetch(head_of(top + token + 4, heads + head), head_dim * sizeof(float));
        return QuantizedHead<Term>(key_of(top + token, head, key), factors[task / tiles].keys,
                                   head_dim);
      });
    });
    for_each_task(ctx, segment, [&](long head, auto add_queries) {
      long offset = head - first_head;
      if (needs_bf16[offset]) return;
      IntegerAttention<Term> attention(head_dim, factors[offset].queries);
      add_queries(attention);
      attention.run(kv_tiles + offset * tiles, tiles);
    });
    for (long offset = 0; offset < num_heads; offset++)
      if (needs_bf16[offset]) attend_in_bfloat16(ctx, {first, count, first_head + offset, 1});
  }
#endif

  // Calls attend(head, add_queries) for each task. add_queries(attention) adds that task's queries.
  void for_each_task(Context& ctx, Segment segment, auto attend) const {
    auto [first, count, first_head, num_heads] = segment;
    long parts = ceil_div(count, QUERIES_PER_TASK);
    ctx.pool.run(num_heads * parts, [&](long task) {
      long head = first_head + task / parts, top = first + task % parts * QUERIES_PER_TASK;
      long end = std::min(first + count, top + QUERIES_PER_TASK), bytes = head_dim * sizeof(float);
      attend(head, [&](auto& attention) {
        for (long row = top; row < end; row++) prefetch(head_of(row, head), bytes);
        for (long row = top; row < end; row++) {
          float query[MAX_PACKED_HEAD_DIM], *result = out + (row * heads + head) * head_dim;
          prefetch(result, bytes);
          attention.add_query(query_of(row, head, query), {0, count}, {result, nullptr});
        }
      });
    });
  }

  void prefetch_kv(long row, long head) const {
    for (long third = 1; third < 3; third++)
      prefetch(head_of(row, third * heads + head), head_dim * sizeof(float));
  }

  const float* head_of(long row, long index) const {
    return qkv + (row * 3 * heads + index) * head_dim;
  }

  // These three return a head after its norm and RoPE. They use `buffer` unless it needs neither.
  const float* query_of(long row, long head, float* buffer) const {
    return rotated(row, head, query_norm, buffer);
  }

  const float* key_of(long row, long head, float* buffer) const {
    return rotated(row, heads + head, key_norm, buffer);
  }

  const float* value_of(long row, long head, float* buffer) const {
    return value_norm.applied(head_of(row, 2 * heads + head), buffer);
  }

  const float* rotated(long row, long index, const Norm& norm, float* buffer) const {
    if (!rotations) return norm.applied(head_of(row, index), buffer);
    float normed[MAX_PACKED_HEAD_DIM];
    rotate(norm.applied(head_of(row, index), normed), rotations + row * head_dim, head_dim, buffer);
    return buffer;
  }
};
