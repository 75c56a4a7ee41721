// Splits paged attention into tasks.
//
// A decode step has few heads for many threads. So keys are split at multiples of SPLIT_KEYS, and
// the splits' results are merged in order, as in Flash-Decoding. That is done in every batch, to
// keep the bits the same. Splits are tasks of their own only where the threads need that.
#pragma once

#include <span>

#include "attention.h"
#include "kv_cache.h"
#include "tasks.h"

constexpr long SPLIT_KEYS = 2 * KV_TILE;
constexpr long MAX_SPLIT_RESULT_BYTES = 32 << 20;

// A sequence that has rows in this call. Each KV head's queries are ordered by token and then by
// query head, and cut into parts. Its tasks are [KV head][part][split].
struct PagedSequence {
  const int32_t* pages;
  long first_row, num_queries;  // the queries of one KV head
  KeyRange keys;                // covers the keys of all its rows
  long part_size = 0, parts = 0;
  long splits = 1;                        // 1 if each task goes through all splits
  long first_task = 0, first_result = 0;  // among all sequences' tasks and split results

  // Whether only one task reads each key, as in decoding with or without draft tokens. Those keys
  // come from memory, so they are prefetched.
  bool is_read_once() const { return parts == 1; }
};

// One KV head of one sequence.
struct KvHead {
  const PagedSequence* sequence;
  long index;
};

inline long count_splits(KeyRange keys) {
  return ceil_div(keys.end, SPLIT_KEYS) - keys.first / SPLIT_KEYS;
}

inline KeyRange split_of(KeyRange keys, long split) {
  long first = (keys.first / SPLIT_KEYS + split) * SPLIT_KEYS;
  return keys & KeyRange{first, first + SPLIT_KEYS};
}

// Chooses each sequence's parts and splits. Returns the numbers of tasks and of split results.
inline std::pair<long, long> plan_tasks(std::span<PagedSequence> sequences, const KvCache& cache,
                                        long threads) {
  long min_tasks = TASKS_PER_THREAD * threads, max_queries = queries_per_task(cache.head_dim);
  long all_queries = 0, all_work = 0, tasks = 0, results = 0;
  for (const PagedSequence& each : sequences) all_queries += cache.heads * each.num_queries;
  long even_size = std::min(max_queries, round_up(ceil_div(all_queries, min_tasks), TILE_ROWS));
  auto work_of_part = [](const PagedSequence& each) {
    return round_up(each.part_size, TILE_ROWS) * (each.keys.end - each.keys.first);
  };
  for (PagedSequence& each : sequences) {
    // Queries that fit in one task stay together, so that their keys are read once.
    each.part_size = each.num_queries <= max_queries ? each.num_queries : even_size;
    each.parts = ceil_div(each.num_queries, each.part_size);
    all_work += cache.heads * each.parts * work_of_part(each);
  }
  for (PagedSequence& each : sequences) {
    each.first_task = tasks, each.first_result = results;
    long splits = count_splits(each.keys), more = splits * cache.heads * each.num_queries;
    bool fits = (results + more) * cache.head_dim * long(sizeof(float)) <= MAX_SPLIT_RESULT_BYTES;
    // Splits become tasks if a whole part would be more than 1 / min_tasks of all the work.
    if (threads > 1 && splits > 1 && work_of_part(each) * min_tasks > all_work && fits)
      each.splits = splits, results += more;
    tasks += cache.heads * each.parts * each.splits;
  }
  return {tasks, results};
}
