// The decoder's attention: a ragged batch of queries over the KV cache.
//
// A model with one or two KV heads has too few tasks in a decode step. So its keys are split at
// multiples of SPLIT_KEYS, and the splits' results are merged in order, as in Flash-Decoding. That
// is done in every batch, to keep the bits the same. Only in a small batch are the splits tasks.
#pragma once

#include <span>
#include <vector>

#include "attention.h"
#include "kv_cache.h"
#include "prefetch.h"

constexpr long SPLIT_KEYS = 2 * KV_TILE, MAX_SPLIT_KV_HEADS = 2;
constexpr long MAX_PARALLEL_SPLIT_ROWS = 32;  // bounds the memory for the splits' results

// Padding rows get no result.
struct PagedAttentionOp {
  float* out;
  const float* queries;
  const int32_t *page_table, *query_starts, *key_bounds;  // see PagedBatch in kernels/batches.py
  long num_heads, num_sequences, table_width;
  double scale;
  KvCache cache;

  // A sequence that has rows in this call, or one split of its keys. For each KV head, its queries
  // are ordered by token and then by query head, and every queries_per_task() of them form a task.
  struct Sequence {
    const int32_t* pages;
    long first_row, num_rows, first_task, tasks_per_head;
    KeyRange keys;  // covers the keys of all its rows, within the split
    // Both are [row][head], from its first row. Only a split has denominators.
    float* results;
    Denominator* denominators;
  };

  // One KV head of one sequence.
  struct KvHead {
    const Sequence* sequence;
    long index;
  };

  void run(Context& ctx, long rows) const {
    long heads_per_kv = num_heads / cache.heads, tasks = 0;
    Sequence *sequences = ctx.scratch.get<Sequence>(num_sequences), *end = sequences;
    bool has_splits = false;
    for (long i = 0; i < num_sequences && query_starts[i] < rows; i++) {
      long first = query_starts[i], count = std::min<long>(query_starts[i + 1], rows) - first;
      if (count <= 0) continue;
      KeyRange keys = keys_of_row(first);
      for (long row = first + 1; row < first + count; row++) keys = keys | keys_of_row(row);
      long parts = ceil_div(count * heads_per_kv, queries_per_task(cache.head_dim));
      float* results = out + first * num_heads * cache.head_dim;
      *end++ = {page_table + i * table_width, first, count, tasks, parts, keys, results, nullptr};
      tasks += cache.heads * parts;
      has_splits |= first_split(keys).end < keys.end;
    }
    if (has_splits && tasks < ctx.pool.threads() && rows <= MAX_PARALLEL_SPLIT_ROWS)
      return run_splits_in_parallel(ctx, {sequences, end});
    run_tasks(ctx, tasks, sequences, end);
  }

  // Returns the part of `keys` that is in the same split as its first key.
  KeyRange first_split(KeyRange keys) const {
    if (cache.heads > MAX_SPLIT_KV_HEADS) return keys;
    return {keys.first, std::min(keys.end, round_up(keys.first + 1, SPLIT_KEYS))};
  }

  void for_each_split(KeyRange keys, auto function) const {
    for (; !keys.is_empty(); keys.first = first_split(keys).end) function(first_split(keys));
  }

  void run_splits_in_parallel(Context& ctx, std::span<const Sequence> sequences) const {
    std::vector<Sequence> splits;
    long tasks = 0, count = 0, head_dim = cache.head_dim;
    for (Sequence split : sequences)
      for_each_split(split.keys, [&](KeyRange keys) {
        split.keys = keys, split.first_task = tasks;
        splits.push_back(split);
        tasks += cache.heads * split.tasks_per_head, count += split.num_rows * num_heads;
      });
    float* results = ctx.extra_scratch.get<float>(count * head_dim);
    std::vector<Denominator> denominators(count);
    for (long first = 0; Sequence & split : splits) {
      split.results = results + first * head_dim, split.denominators = &denominators[first];
      first += split.num_rows * num_heads;
    }
    run_tasks(ctx, tasks, splits.data(), splits.data() + splits.size());

    long rows = splits.back().first_row + splits.back().num_rows;
    long values_per_query = ceil_div(count, rows * num_heads) * head_dim;
    for_each_row(ctx, rows * num_heads, values_per_query, [&](long i) { merge(splits, i); });
  }

  // Merges the splits' results for one query, which is numbered by row and then by head.
  void merge(std::span<const Sequence> splits, long query) const {
    long row = query / num_heads, head_dim = cache.head_dim;
    Denominator so_far;
    for (const Sequence& split : splits) {
      if (row < split.first_row || row >= split.first_row + split.num_rows) continue;
      if ((keys_of_row(row) & split.keys).is_empty()) continue;
      long index = query - split.first_row * num_heads;
      auto value_at = [&](long i) { return load(split.results + index * head_dim + i); };
      AttentionResult{out + query * head_dim, &so_far}.add(split.denominators[index], head_dim,
                                                           value_at);
    }
  }

  void run_tasks(Context& ctx, long tasks, const Sequence* sequences, const Sequence* end) const {
    ctx.pool.run(tasks, [=, this](long task, TaskInfo info) {
      auto has_begun = [=](const Sequence& each) { return each.first_task <= task; };
      const Sequence* sequence = std::partition_point(sequences, end, has_begun) - 1;
      auto [index, part] = std::div(task - sequence->first_task, sequence->tasks_per_head);
      KvHead head{sequence, index};
      if (PREFETCH_ACROSS_PAGES && is_read_once(sequence) && !cache.is_fp8 && !info.ran_previous)
        prefetch_first_tile(head);
      run_task(head, part, end, info.expects_next);
    });
  }

  void run_task(KvHead head, long part, const Sequence* end, bool expects_next) const {
    const Sequence& sequence = *head.sequence;
    long head_dim = cache.head_dim, heads_per_kv = num_heads / cache.heads;
    long size = queries_per_task(head_dim), first = part * size;
    long last = std::min(sequence.num_rows * heads_per_kv, first + size);
    const float* first_query = queries + sequence.first_row * num_heads * head_dim;
    Denominator own[QUERIES_PER_TASK];
    for_each_split(sequence.keys, [&](KeyRange split) {
      // Dividing by 1 / scale makes the usual scale, 1 / sqrt(head_dim), round exactly as it does
      // in packed_attention.h.
      Attention attention(head_dim, LOG2_E / float(1 / scale));
      for (long i = first; i < last; i++) {
        long row = i / heads_per_kv;
        long at = row * num_heads + head.index * heads_per_kv + i % heads_per_kv;
        KeyRange keys = keys_of_row(sequence.first_row + row) & split;
        if (keys.is_empty()) continue;
        Denominator* so_far = sequence.denominators ? sequence.denominators + at : &own[i - first];
        attention.add_query(first_query + at * head_dim, keys,
                            {sequence.results + at * head_dim, so_far});
      }
      attend(attention, head, end, expects_next);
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
    if (cache.is_fp8) return attend_in_fp8(attention, head);
    attention.run([&](long index) { return group_of(head, index); }, list_next);
  }

  // This is not inlined, so that only an FP8 cache takes the stack for a widened KV tile.
  [[gnu::noinline]] void attend_in_fp8(Attention& attention, KvHead head) const {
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
