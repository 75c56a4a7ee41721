// The vision encoder's attention over packed segments of rows, such as images or windows. Each row
// attends to all rows of its own segment.
#pragma once

#include <span>
#include <vector>

#include "attention.h"
#include "context.h"
#include "rope.h"

#if HAS_INTEGER_ATTENTION
#include "integer_attention.h"
#endif

struct Segment {
  long first, count;

  long kv_tiles() const { return ceil_div(count, KV_TILE); }
};

// The segments that are attended to together, and a range of their heads.
struct SegmentBatch {
  std::vector<Segment> segments;
  long first_head, num_heads;
};

struct PackedAttentionOp {
  float* out;
  const float *qkv, *rotations;
  const int32_t* bounds;
  long heads, head_dim, int8_scores;
  Norm query_norm, key_norm, value_norm;  // each is optional

  // Each part takes a range of heads, so no state is kept between parts. A batch has only as many
  // segments as the threads need, so that its packed keys and values stay in the CPU's caches.
  void run(Context& ctx, long rows, Part part) const {
    auto [first_head, num_heads] = part.range(heads);
    for (long first = 0; num_heads && first < rows;) {
      SegmentBatch batch{{}, first_head, num_heads};
      for (long tiles = 0; first < rows && tiles < TASKS_PER_THREAD * ctx.pool.threads();) {
        Segment segment = batch.segments.emplace_back(first, bounds[2 * first + 1] - first);
        tiles += num_heads * segment.kv_tiles(), first += segment.count;
      }
      attend(ctx, batch);
    }
  }

  void attend(Context& ctx, const SegmentBatch& batch) const {
#if HAS_W8A8 && HAS_INTEGER_ATTENTION
    if (int8_scores) return attend_in_integers<W8A8Pair>(ctx, batch);
#endif
#if HAS_W16A16
    attend_in_integers<int16_t>(ctx, batch);
#else
    attend_in_bfloat16(ctx, batch);
#endif
  }

  void attend_in_bfloat16(Context& ctx, const SegmentBatch& batch) const {
    RaggedTasks groups(batch.segments, [](Segment each) { return ceil_div(each.count, LANES); });
    long first_head = batch.first_head, end = first_head + batch.num_heads;
    long size = round_up(head_dim, LANES) * LANES, count = groups.count();
    Bf16* memory = ctx.scratch.get<Bf16>(batch.num_heads * 2 * count * size);
    auto group_at = [=](long head, long index) {
      Bf16* keys = memory + 2 * ((head - first_head) * count + index) * size;
      return TokenGroup<>{keys, keys + size};
    };
    ctx.pool.run(count, [&](long task) {
      static constexpr float ZEROS[MAX_PACKED_HEAD_DIM] = {};
      auto [index, group] = groups.locate(task);
      Segment segment = batch.segments[index];
      for (long head = first_head; head < end; head++) {
        for (long token = 0, row = segment.first + group * LANES; token < LANES; token++, row++) {
          bool exists = row < segment.first + segment.count, is_last = head + 1 == end;
          prefetch_kv(is_last ? row + LANES : row, is_last ? first_head : head + 1);
          float buffers[2][MAX_PACKED_HEAD_DIM];
          const float* key = exists ? key_of(row, head, buffers[0]) : ZEROS;
          const float* value = exists ? value_of(row, head, buffers[1]) : ZEROS;
          group_at(head, task).put(token, key, value, head_dim);
        }
      }
    });
    for_each_task(ctx, batch, [&](long segment, long head, auto add_queries) {
      Attention attention(head_dim, LOG2_E / std::sqrt(float(head_dim)));
      add_queries(attention);
      long first = groups.first_of(segment);
      attention.run([&](long index) { return group_at(head, first + index); }, [](long, auto&) {});
    });
  }

#if HAS_INTEGER_ATTENTION
  // One segment's head, with quantized keys and values.
  template <class Term>
  struct IntegerHead {
    Segment segment;
    long index;
    QuantizedKvTile<Term>* kv_tiles;
    ChannelStats* factors;
    bool needs_bf16 = false;
  };

  // Computes attention with quantized queries, keys and values. A head for which integers would be
  // too imprecise falls back to bfloat16.
  template <class Term>
  void attend_in_integers(Context& ctx, const SegmentBatch& batch) const {
    std::vector<IntegerHead<Term>> list = quantize<Term>(ctx, batch);
    for_each_task(ctx, batch, [&](long segment, long index, auto add_queries) {
      const IntegerHead<Term>& head = list[segment * batch.num_heads + index - batch.first_head];
      if (head.needs_bf16) return;
      IntegerAttention<Term> attention(head_dim, head.factors->queries);
      add_queries(attention);
      attention.run(head.kv_tiles, head.segment.kv_tiles());
    });
    for (const IntegerHead<Term>& head : list)
      if (head.needs_bf16) attend_in_bfloat16(ctx, {{head.segment}, head.index, 1});
  }

  // Quantizes the keys and values. Returns the heads as [segment][head].
  template <class Term>
  std::vector<IntegerHead<Term>> quantize(Context& ctx, const SegmentBatch& batch) const {
    std::vector<IntegerHead<Term>> list;
    for (Segment segment : batch.segments)
      for (long i = 0; i < batch.num_heads; i++) list.push_back({segment, batch.first_head + i});
    RaggedTasks tiles(list, [](const auto& head) { return head.segment.kv_tiles(); });
    long size = round_up(head_dim, LANES) * KV_TILE;
    auto* kv_tiles = ctx.extra_scratch.get<QuantizedKvTile<Term>>(tiles.count());
    int16_t* memory = ctx.scratch.get<int16_t>(tiles.count() * 2 * size);
    auto for_each_tile = [&](auto function) {
      ctx.pool.run(tiles.count(), [&](long task) {
        auto [index, tile] = tiles.locate(task);
        function(list[index], list[index].segment.first + tile * KV_TILE, task);
      });
    };
    for_each_tile([&](const IntegerHead<Term>& head, long top, long task) {
      QuantizedKvTile<Term>& kv_tile = kv_tiles[task];
      kv_tile.count = std::min<long>(KV_TILE, head.segment.first + head.segment.count - top);
      kv_tile.values = memory + 2 * task * size, kv_tile.keys = (Term*)(kv_tile.values + size);
      kv_tile.squares = {};
      for (long row = top; row < top + kv_tile.count; row++) {
        float query[MAX_PACKED_HEAD_DIM], key[MAX_PACKED_HEAD_DIM];
        prefetch(head_of(row + 4, head.index), head_dim * sizeof(float));
        prefetch_kv(row + 4, head.index);
        kv_tile.squares.add_squares(query_of(row, head.index, query), key_of(row, head.index, key),
                                    head_dim);
      }
      float value[MAX_PACKED_HEAD_DIM];
      kv_tile.put_values(head_dim, [&](long i) { return value_of(top + i, head.index, value); });
    });
    // A head's factors replace the squares of its first tile.
    ctx.pool.run(list.size(), [&](long index) {
      IntegerHead<Term>& head = list[index];
      head.kv_tiles = kv_tiles + tiles.first_of(index), head.factors = &head.kv_tiles->squares;
      ChannelStats squares;
      for (auto& kv_tile : std::span(head.kv_tiles, head.segment.kv_tiles()))
        squares.add(kv_tile.squares), head.needs_bf16 |= kv_tile.needs_bf16;
      head.needs_bf16 |= !squares.are_finite();
      *head.factors = squares.balance();
    });
    for_each_tile([&](const IntegerHead<Term>& head, long top, long task) {
      kv_tiles[task].put_keys([&](long token) {
        float key[MAX_PACKED_HEAD_DIM];
        prefetch(head_of(top + token + 4, heads + head.index), head_dim * sizeof(float));
        return QuantizedHead<Term>(key_of(top + token, head.index, key), head.factors->keys,
                                   head_dim);
      });
    });
    return list;
  }
#endif

  // Calls attend(segment index, head, add_queries) for each task. add_queries(attention) adds that
  // task's queries.
  void for_each_task(Context& ctx, const SegmentBatch& batch, auto attend) const {
    auto parts_of = [](Segment segment) { return ceil_div(segment.count, QUERIES_PER_TASK); };
    RaggedTasks tasks(batch.segments,
                      [&](Segment each) { return batch.num_heads * parts_of(each); });
    ctx.pool.run(tasks.count(), [&](long task) {
      auto [index, within] = tasks.locate(task);
      Segment segment = batch.segments[index];
      long head = batch.first_head + within / parts_of(segment), bytes = head_dim * sizeof(float);
      long top = segment.first + within % parts_of(segment) * QUERIES_PER_TASK;
      long end = std::min(segment.first + segment.count, top + QUERIES_PER_TASK);
      attend(index, head, [&](auto& attention) {
        for (long row = top; row < end; row++) prefetch(head_of(row, head), bytes);
        for (long row = top; row < end; row++) {
          float query[MAX_PACKED_HEAD_DIM], *result = out + (row * heads + head) * head_dim;
          prefetch(result, bytes);
          attention.add_query(query_of(row, head, query), {0, segment.count}, {result, nullptr});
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
