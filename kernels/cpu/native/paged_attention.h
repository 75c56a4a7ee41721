// The decoder's paged attention, and the op that writes the KV cache.
#pragma once

#include "attention.h"
#include "context.h"
#include "norm.h"
#include "prefetch.h"
#include "rope.h"

// The number of KV pages in a page group, within which each head's keys and values are contiguous.
// If the cache were ordered by page and then by head, one head's data would map to only a few sets
// of the CPU's caches.
constexpr long PAGE_GROUP = 16;

struct KvCache {
  void* values;  // [page group][head][page][token group][keys, values][LANES * head_dim]
  long pages, heads, page_size, head_dim, is_fp8;

  template <class Stored>
  TokenGroup<Stored> group(size_t page, size_t token, long head) const {
    long position = (page / PAGE_GROUP * heads + head) * PAGE_GROUP + page % PAGE_GROUP;
    Stored* keys = (Stored*)values + 2 * (position * page_size + token / LANES * LANES) * head_dim;
    return {keys, keys + LANES * head_dim};
  }

  template <class Stored>
  TokenGroup<Stored> group(long slot, long head) const {
    return group<Stored>(slot / page_size, slot % page_size, head);
  }
};

// Applies the optional QK norm and RoPE, stores keys and values in the cache, and outputs the
// queries.
struct RotateAndCacheOp {
  float* queries;
  const float *qkv, *rotations;
  const int32_t* slots;
  long query_heads;
  Norm query_norm, key_norm;
  KvCache cache;

  void run(Context& ctx, long rows) const {
    cache.is_fp8 ? store_as<Fp8>(ctx, rows) : store_as<Bf16>(ctx, rows);
  }

  template <class Stored>
  void store_as(Context& ctx, long rows) const {
    long head_dim = cache.head_dim;
    // Zero the values of each new token group, which may hold NaNs from the page's previous
    // sequence.
    for (long row = 0; row < rows; row++)
      for (long head = 0; slots[row] % LANES == 0 && head < cache.heads; head++)
        std::fill_n(cache.group<Stored>(slots[row], head).values, LANES * head_dim, Stored{});

    constexpr long FEW_ROWS = 32;
    // With few rows, as in decoding, each row misses the CPU cache, so each gets its own task. A
    // prompt's rows write to the same token groups, so a task takes several.
    ctx.pool.run_rows(rows, rows <= FEW_ROWS ? 1 : FEW_ROWS, [&](long row) {
      for (long head = 0; rows <= FEW_ROWS && head < cache.heads; head++)
        prefetch(cache.group<Stored>(slots[row], head).keys, LANES * head_dim * sizeof(Stored));
      long width = (query_heads + 2 * cache.heads) * head_dim;
      const float* x = qkv + row * width;
      if (rows <= FEW_ROWS) prefetch(x, width * sizeof(float));
      auto apply_rope = [&](const float* head, const Norm& norm, float* out) {
        float normed[MAX_HEAD_DIM];
        if (norm.weight) norm.apply(head, [&](long i, Floats vec) { store(normed + i, vec); });
        rotate(norm.weight ? normed : head, rotations + row * head_dim, head_dim, out);
      };
      for (long head = 0; head < query_heads; head++, x += head_dim)
        apply_rope(x, query_norm, queries + (row * query_heads + head) * head_dim);
      for (long head = 0; head < cache.heads; head++, x += head_dim) {
        float key[MAX_HEAD_DIM];
        apply_rope(x, key_norm, key);
        cache.group<Stored>(slots[row], head)
            .put(slots[row] % LANES, key, x + cache.heads * head_dim, head_dim);
      }
    });
  }
};

// Attention of a ragged batch of queries over the KV cache. Padding rows get no result.
struct PagedAttentionOp {
  float* out;
  const float* queries;
  const int32_t *page_table, *query_starts, *key_bounds;  // see PagedBatch in kernels/backend.py
  long num_heads, num_sequences, table_width;
  double scale;
  KvCache cache;

  // A sequence that has rows in this call. For each KV head, its queries are ordered by token and
  // then by query head, and every QUERIES_PER_TASK of them form a task.
  struct Sequence {
    const int32_t* pages;
    long first_row, num_queries, first_task, tasks_per_head;
    KeyRange keys;  // covers the keys of all its rows
  };

  // One KV head of one sequence.
  struct KvHead {
    const Sequence* sequence;
    long index;
  };

  void run(Context& ctx, long rows) const {
    long heads_per_kv = num_heads / cache.heads, tasks = 0;
    Sequence *sequences = ctx.scratch.get<Sequence>(num_sequences), *end = sequences;
    for (long i = 0; i < num_sequences && query_starts[i] < rows; i++) {
      long first = query_starts[i], count = std::min<long>(query_starts[i + 1], rows) - first;
      if (count <= 0) continue;
      KeyRange keys = keys_of_row(first);
      for (long row = first + 1; row < first + count; row++) keys = keys | keys_of_row(row);
      long parts = ceil_div(count * heads_per_kv, QUERIES_PER_TASK);
      *end++ = {page_table + i * table_width, first, count * heads_per_kv, tasks, parts, keys};
      tasks += cache.heads * parts;
    }
    ctx.pool.run(tasks, [=, this](long task, TaskInfo info) {
      auto has_begun = [=](const Sequence& each) { return each.first_task <= task; };
      const Sequence* sequence = std::partition_point(sequences, end, has_begun) - 1;
      auto [index, part] = std::div(task - sequence->first_task, sequence->tasks_per_head);
      KvHead head{sequence, index};
      if (PREFETCH_ACROSS_PAGES && is_read_once(sequence) && !cache.is_fp8 && !info.ran_previous)
        prefetch_first_tile(head);
      // Dividing by 1 / scale makes the usual scale, 1 / sqrt(head_dim), round exactly as it does
      // in packed_attention.h.
      Attention attention(cache.head_dim, LOG2_E / float(1 / scale));
      long last = std::min(sequence->num_queries, (part + 1) * QUERIES_PER_TASK);
      for (long i = part * QUERIES_PER_TASK; i < last; i++) {
        long row = sequence->first_row + i / heads_per_kv;
        long at = (row * num_heads + index * heads_per_kv + i % heads_per_kv) * cache.head_dim;
        attention.add_query(queries + at, keys_of_row(row), out + at);
      }
      attend(attention, head, end, info.expects_next);
    });
  }

  KeyRange keys_of_row(long row) const { return {key_bounds[2 * row], key_bounds[2 * row + 1]}; }

  // Whether one task reads all keys of a head, as in decoding with or without draft tokens. Those
  // keys come from memory, so they are prefetched.
  static bool is_read_once(const Sequence* sequence) { return sequence->tasks_per_head == 1; }

  // Advances `head` to the next task's KV head. Returns whether to prefetch that head: its sequence
  // must come before `end` and satisfy is_read_once.
  bool advance(KvHead& head, const Sequence* end) const {
    if (++head.index == cache.heads) head = {head.sequence + 1, 0};
    return head.sequence < end && is_read_once(head.sequence);
  }

  template <class Stored = Bf16>
  TokenGroup<Stored> group_of(KvHead head, long group) const {
    uint32_t token = group * LANES, size = cache.page_size;  // 32-bit division is measurably faster
    return cache.group<Stored>(head.sequence->pages[token / size], token % size, head.index);
  }

  void prefetch_first_tile(KvHead head) const {
    KeyRange keys = head.sequence->keys;
    long end = std::min(keys.end_group(), keys.first_group() + KV_TILE / LANES);
    for (long group = keys.first_group(); group < end; group++)
      prefetch(group_of(head, group).keys, 2 * LANES * cache.head_dim * sizeof(Bf16));
  }

  // Fills `addresses` with the token groups to prefetch: those of the next KV tile or, after the
  // head's last tile, the first groups of the next task.
  void find_next_tile(KvHead head, long first_key, const Sequence* end, auto& addresses) const {
    long group = (first_key + KV_TILE) / LANES, end_group = head.sequence->keys.end_group();
    if (group >= end_group && advance(head, end))
      group = head.sequence->keys.first_group(), end_group = head.sequence->keys.end_group();
    for (const Bf16*& address : addresses)
      address = group < end_group ? group_of(head, group++).keys : nullptr;
  }

  // Fills `addresses` with the token groups to prefetch: for each group of the current KV tile, the
  // one KV_TILE keys further on. This keeps the prefetch distance constant when a tile is short.
  // The groups may belong to later tasks, in sequences before `end`.
  void find_one_tile_ahead(KvHead head, long first_key, const Sequence* end,
                           auto& addresses) const {
    KeyRange keys = head.sequence->keys;
    long now = std::max(first_key / LANES, keys.first_group()), group = now + KV_TILE / LANES;
    long left = std::min(keys.end_group(), (first_key + KV_TILE) / LANES) - now;
    for (const Bf16*& address : addresses) {
      while (left > 0 && group >= keys.end_group()) {
        group -= keys.end_group();
        if (advance(head, end))
          keys = head.sequence->keys, group += keys.first_group();
        else
          left = 0;
      }
      address = left-- > 0 ? group_of(head, group++).keys : nullptr;
    }
  }

  void attend(Attention& attention, KvHead head, const Sequence* end, bool expects_next) const {
    auto list_next = [&](long first_key, auto& addresses) {
      if (!is_read_once(head.sequence)) return;
      if (PREFETCH_ACROSS_PAGES)
        find_one_tile_ahead(head, first_key, expects_next ? end : head.sequence, addresses);
      else
        find_next_tile(head, first_key, end, addresses);
    };
    if (!cache.is_fp8)
      return attention.run([&](long index) { return group_of(head, index); }, list_next);
    long size = LANES * cache.head_dim;
    alignas(CACHE_LINE) Bf16 kv_tile[2 * KV_TILE * MAX_HEAD_DIM];
    auto widened = [&](long index) {
      TokenGroup<Fp8> stored = group_of<Fp8>(head, index);
      Bf16* keys = kv_tile + index % (KV_TILE / LANES) * 2 * size;
      prefetch(stored.keys, size), prefetch(stored.values, size);
      widen_all(stored.keys, size, keys);
      widen_all(stored.values, size, keys + size);
      return TokenGroup<>{keys, keys + size};
    };
    attention.run(widened, [](long, auto&) {});
  }
};
