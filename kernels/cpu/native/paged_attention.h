// The decoder's attention: a ragged batch of queries over the KV cache.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "context.h"
#include "kv_reader.h"

// The paged attention op. It leaves the output of padding rows unwritten.
struct PagedAttentionOp {
  float* out;
  const float* queries;
  const int32_t *page_table, *query_starts, *key_bounds;  // see PagedBatch in kernels/batches.py
  long num_heads, num_sequences, table_width;
  double scale;
  KvCache cache;

  // The results of the splits that are tasks. A sequence's are [split][KV head][query].
  struct SplitResults {
    float* values;
    Denominator* denominators;
    std::atomic<int>* finished;  // counts a part's finished splits, at the number of its first task
  };

  void run(Context& ctx, long rows) const {
    PagedSequence* first = ctx.scratch.get<PagedSequence>(num_sequences);
    std::span sequences(first, list_sequences(rows, first));
    auto [tasks, num_results] = plan_tasks(sequences, cache, ctx.pool.threads());
    std::vector<Denominator> denominators(num_results);
    std::vector<std::atomic<int>> finished(num_results ? tasks : 0);
    SplitResults results{ctx.extra_scratch.get<float>(num_results * cache.head_dim),
                         denominators.data(), finished.data()};
    const PagedSequence* end = first + sequences.size();
    ctx.pool.run(tasks, [=, this](long task, TaskInfo info) {
      auto has_begun = [=](const PagedSequence& each) { return each.first_task <= task; };
      const PagedSequence* sequence =
          std::partition_point<const PagedSequence*>(first, end, has_begun) - 1;
      auto [head_and_part, split] = std::div(task - sequence->first_task, sequence->splits);
      auto [index, part] = std::div(head_and_part, sequence->parts);
      KvHead head{sequence, index};
      if (sequence->splits == 1) return attend_to_all(head, part, end, info);
      attend_to_split(head, part, split, results, end, info);
      if (++results.finished[task - split] == sequence->splits) merge(head, part, results);
    });
  }

  // Lists the sequences in the first `rows` rows. Returns the end of the list.
  PagedSequence* list_sequences(long rows, PagedSequence* end) const {
    for (long i = 0; i < num_sequences && query_starts[i] < rows; i++) {
      long first = query_starts[i], count = std::min<long>(query_starts[i + 1], rows) - first;
      if (count <= 0) continue;
      KeyRange keys = keys_of_row(first);
      for (long row = first + 1; row < first + count; row++) keys = keys | keys_of_row(row);
      *end++ = {page_table + i * table_width, first, count * heads_per_kv(), keys};
    }
    return end;
  }

  // Calls function(index in its KV head, offset in `queries` and `out`, keys) for each query of a
  // part that has keys in `range`.
  void for_each_query(KvHead head, long part, KeyRange range, auto function) const {
    const PagedSequence& sequence = *head.sequence;
    long first = part * sequence.part_size, group = heads_per_kv();
    for (long i = first; i < std::min(sequence.num_queries, first + sequence.part_size); i++) {
      long row = sequence.first_row + i / group, query_head = head.index * group + i % group;
      if (KeyRange keys = keys_of_row(row) & range; !keys.is_empty())
        function(i, (row * num_heads + query_head) * cache.head_dim, keys);
    }
  }

  AttentionResult split_result(const SplitResults& all, KvHead head, long split, long query) const {
    const PagedSequence& sequence = *head.sequence;
    long index = sequence.first_result + (split * cache.heads + head.index) * sequence.num_queries;
    return {all.values + (index + query) * cache.head_dim, all.denominators + index + query};
  }

  // Attends to all splits in turn, and merges each one's results as it ends.
  void attend_to_all(KvHead head, long part, const PagedSequence* end, TaskInfo info) const {
    KeyRange keys = head.sequence->keys;
    Denominator running[QUERIES_PER_TASK];
    long first = part * head.sequence->part_size;
    KvReader reader(cache, head, keys, end, info);
    for (long split = 0; split < count_splits(keys); split++)
      attend(head, part, split_of(keys, split), reader, [&](long i, long offset) {
        return AttentionResult{out + offset, &running[i - first]};
      });
  }

  void attend_to_split(KvHead head, long part, long split, const SplitResults& results,
                       const PagedSequence* end, TaskInfo info) const {
    KeyRange keys = split_of(head.sequence->keys, split);
    attend(head, part, keys, KvReader(cache, head, keys, end, info),
           [&](long i, long) { return split_result(results, head, split, i); });
  }

  // Merges a part's splits in order. The thread that finishes the last one does it, which saves a
  // hand-over.
  void merge(KvHead head, long part, const SplitResults& results) const {
    const PagedSequence& sequence = *head.sequence;
    Denominator running[QUERIES_PER_TASK];
    for (long split = 0; split < sequence.splits; split++)
      for_each_query(
          head, part, split_of(sequence.keys, split), [&](long i, long offset, KeyRange) {
            AttentionResult from = split_result(results, head, split, i);
            AttentionResult{out + offset, &running[i - part * sequence.part_size]}.add(
                *from.denominator, cache.head_dim, [=](long at) { return load(from.values + at); });
          });
  }

  long heads_per_kv() const { return num_heads / cache.heads; }
  KeyRange keys_of_row(long row) const { return {key_bounds[2 * row], key_bounds[2 * row + 1]}; }

  // Attends to one split. result_of(query index, offset) says where a query's result goes.
  void attend(KvHead head, long part, KeyRange split, const KvReader& reader,
              auto result_of) const {
    // Dividing by 1 / scale makes the usual scale, 1 / sqrt(head_dim), round exactly as it does in
    // packed_attention.h.
    Attention attention(cache.head_dim, LOG2_E / float(1 / scale));
    for_each_query(head, part, split, [&](long i, long offset, KeyRange keys) {
      attention.add_query(queries + offset, keys, result_of(i, offset));
    });
    reader.run(attention);
  }
};
