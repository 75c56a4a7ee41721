// The decoder's attention: a ragged batch of queries over the KV cache.
//
// A decode step has few heads for many threads. So keys are split at multiples of SPLIT_KEYS, and
// the splits' results are merged in order, as in Flash-Decoding. That is done in every batch, to
// keep the bits the same. Splits are tasks of their own only where the threads need that.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "attention.h"
#include "kv_cache.h"
#include "prefetch.h"

constexpr long SPLIT_KEYS = 2 * KV_TILE;
constexpr long MAX_SPLIT_RESULT_BYTES = 32 << 20;

// Padding rows get no result.
struct PagedAttentionOp {
  float* out;
  const float* queries;
  const int32_t *page_table, *query_starts, *key_bounds;  // see PagedBatch in kernels/batches.py
  long num_heads, num_sequences, table_width;
  double scale;
  KvCache cache;

  // A sequence that has rows in this call. Each KV head's queries are ordered by token and then by
  // query head, and cut into parts. Its tasks are [KV head][part][split].
  struct Sequence {
    const int32_t* pages;
    long first_row, num_queries;  // the queries of one KV head
    KeyRange keys;                // covers the keys of all its rows
    long part_size = 0, parts = 0;
    long splits = 1;  // 1 if each task goes through all splits
    long first_task = 0, first_result = 0;
  };

  // One KV head of one sequence.
  struct KvHead {
    const Sequence* sequence;
    long index;
  };

  // How far a task may prefetch: to the end of its keys, or on into the thread's next task.
  struct Lookahead {
    const Sequence* end;
    long end_key;
    bool expects_next;
  };

  // The results of the splits that are tasks. A sequence's are [split][KV head][query].
  struct SplitResults {
    float* values;
    Denominator* denominators;
    std::atomic<int>* finished;  // counts a part's finished splits, at the number of its first task
  };

  void run(Context& ctx, long rows) const {
    Sequence* first = ctx.scratch.get<Sequence>(num_sequences);
    std::span sequences(first, list_sequences(rows, first));
    auto [tasks, count] = plan_tasks(sequences, ctx.pool.threads());
    std::vector<Denominator> denominators(count);
    std::vector<std::atomic<int>> finished(count ? tasks : 0);
    SplitResults results{ctx.extra_scratch.get<float>(count * cache.head_dim), denominators.data(),
                         finished.data()};
    const Sequence* end = first + sequences.size();
    ctx.pool.run(tasks, [=, this](long task, TaskInfo info) {
      auto has_begun = [=](const Sequence& each) { return each.first_task <= task; };
      const Sequence* sequence = std::partition_point<const Sequence*>(first, end, has_begun) - 1;
      auto [whole, split] = std::div(task - sequence->first_task, sequence->splits);
      auto [index, part] = std::div(whole, sequence->parts);
      KvHead head{sequence, index};
      if (sequence->splits == 1) return attend_to_all(head, part, end, info);
      attend_to_split(head, part, split, results, end, info);
      if (++results.finished[task - split] == sequence->splits) merge(head, part, results);
    });
  }

  // Lists the sequences in the first `rows` rows. Returns the end of the list.
  Sequence* list_sequences(long rows, Sequence* end) const {
    for (long i = 0; i < num_sequences && query_starts[i] < rows; i++) {
      long first = query_starts[i], count = std::min<long>(query_starts[i + 1], rows) - first;
      if (count <= 0) continue;
      KeyRange keys = keys_of_row(first);
      for (long row = first + 1; row < first + count; row++) keys = keys | keys_of_row(row);
      *end++ = {page_table + i * table_width, first, count * heads_per_kv(), keys};
    }
    return end;
  }

  // Chooses each sequence's parts and splits. Returns the numbers of tasks and of split results.
  std::pair<long, long> plan_tasks(std::span<Sequence> sequences, long threads) const {
    long wanted = TASKS_PER_THREAD * threads, most = queries_per_task(cache.head_dim);
    long all_queries = 0, all_work = 0, tasks = 0, results = 0;
    for (const Sequence& each : sequences) all_queries += cache.heads * each.num_queries;
    long even_size = std::min(most, round_up(ceil_div(all_queries, wanted), TILE_ROWS));
    auto work_of_part = [](const Sequence& each) {
      return round_up(each.part_size, TILE_ROWS) * (each.keys.end - each.keys.first);
    };
    for (Sequence& each : sequences) {
      // Queries that fit in one task stay together, so that their keys are read once.
      each.part_size = each.num_queries <= most ? each.num_queries : even_size;
      each.parts = ceil_div(each.num_queries, each.part_size);
      all_work += cache.heads * each.parts * work_of_part(each);
    }
    for (Sequence& each : sequences) {
      each.first_task = tasks, each.first_result = results;
      long splits = count_splits(each.keys), more = splits * cache.heads * each.num_queries;
      bool fits = (results + more) * cache.head_dim * long(sizeof(float)) <= MAX_SPLIT_RESULT_BYTES;
      if (threads > 1 && splits > 1 && work_of_part(each) * wanted > all_work && fits)
        each.splits = splits, results += more;
      tasks += cache.heads * each.parts * each.splits;
    }
    return {tasks, results};
  }

  static long count_splits(KeyRange keys) {
    return ceil_div(keys.end, SPLIT_KEYS) - keys.first / SPLIT_KEYS;
  }

  static KeyRange split_of(KeyRange keys, long split) {
    long first = (keys.first / SPLIT_KEYS + split) * SPLIT_KEYS;
    return keys & KeyRange{first, first + SPLIT_KEYS};
  }

  // Calls function(index in its KV head, offset in `queries` and `out`, keys) for each query of a
  // part that has keys in `range`.
  void for_each_query(KvHead head, long part, KeyRange range, auto function) const {
    const Sequence& sequence = *head.sequence;
    long first = part * sequence.part_size, group = heads_per_kv();
    for (long i = first; i < std::min(sequence.num_queries, first + sequence.part_size); i++) {
      long row = sequence.first_row + i / group, query_head = head.index * group + i % group;
      if (KeyRange keys = keys_of_row(row) & range; !keys.is_empty())
        function(i, (row * num_heads + query_head) * cache.head_dim, keys);
    }
  }

  AttentionResult split_result(const SplitResults& all, KvHead head, long split, long query) const {
    const Sequence& sequence = *head.sequence;
    long index = sequence.first_result + (split * cache.heads + head.index) * sequence.num_queries;
    return {all.values + (index + query) * cache.head_dim, all.denominators + index + query};
  }

  // Goes through the splits in turn, and merges each one's results as it ends.
  void attend_to_all(KvHead head, long part, const Sequence* end, TaskInfo info) const {
    KeyRange keys = head.sequence->keys;
    Denominator so_far[QUERIES_PER_TASK];
    long first = part * head.sequence->part_size;
    prefetch_first_tile(head, keys, info);
    for (long split = 0; split < count_splits(keys); split++)
      attend(
          head, part, split_of(keys, split), {end, keys.end, info.expects_next},
          [&](long i, long offset) { return AttentionResult{out + offset, &so_far[i - first]}; });
  }

  void attend_to_split(KvHead head, long part, long split, const SplitResults& results,
                       const Sequence* end, TaskInfo info) const {
    KeyRange keys = split_of(head.sequence->keys, split);
    prefetch_first_tile(head, keys, info);
    attend(head, part, keys, {end, keys.end, info.expects_next},
           [&](long i, long) { return split_result(results, head, split, i); });
  }

  // Merges a part's splits in order. The thread that finishes the last one does it, which saves a
  // hand-over.
  void merge(KvHead head, long part, const SplitResults& results) const {
    const Sequence& sequence = *head.sequence;
    Denominator so_far[QUERIES_PER_TASK];
    for (long split = 0; split < sequence.splits; split++)
      for_each_query(
          head, part, split_of(sequence.keys, split), [&](long i, long offset, KeyRange) {
            AttentionResult from = split_result(results, head, split, i);
            AttentionResult{out + offset, &so_far[i - part * sequence.part_size]}.add(
                *from.so_far, cache.head_dim, [=](long at) { return load(from.values + at); });
          });
  }

  long heads_per_kv() const { return num_heads / cache.heads; }
  KeyRange keys_of_row(long row) const { return {key_bounds[2 * row], key_bounds[2 * row + 1]}; }

  // Whether only one task reads each key, as in decoding with or without draft tokens. Those keys
  // come from memory, so they are prefetched.
  static bool is_read_once(const Sequence* sequence) { return sequence->parts == 1; }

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

  void prefetch_first_tile(KvHead head, KeyRange keys, TaskInfo info) const {
    if (!PREFETCH_ACROSS_PAGES || info.ran_previous || !is_read_once(head.sequence) || cache.is_fp8)
      return;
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

  // Attends to one split. result_of(query index, offset) says where a query's result goes.
  void attend(KvHead head, long part, KeyRange split, Lookahead ahead, auto result_of) const {
    // Dividing by 1 / scale makes the usual scale, 1 / sqrt(head_dim), round exactly as it does in
    // packed_attention.h.
    Attention attention(cache.head_dim, LOG2_E / float(1 / scale));
    for_each_query(head, part, split, [&](long i, long offset, KeyRange keys) {
      attention.add_query(queries + offset, keys, result_of(i, offset));
    });
    run_attention(attention, head, ahead);
  }

  void run_attention(Attention& attention, KvHead head, Lookahead ahead) const {
    auto list_next = [&](long first_key, auto& addresses) {
      if (!is_read_once(head.sequence)) return;
      const Sequence* end = ahead.expects_next ? ahead.end : head.sequence;
      if (!ahead.expects_next && first_key + KV_TILE >= ahead.end_key)
        std::ranges::fill(addresses, nullptr);  // the next keys are another thread's
      else if (PREFETCH_ACROSS_PAGES)
        find_one_tile_ahead(head, first_key, end, addresses);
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
