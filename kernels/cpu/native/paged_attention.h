// The decoder's attention, over the KV cache.
#pragma once

#include "across_pages.h"
#include "attention.h"
#include "norm.h"
#include "workshop.h"

// Within a shelf, a head's pages are neighbours. A whole page apart, they would compete for the
// same few sets of the processor's caches.
constexpr long SHELF_PAGES = 16;

struct Cache {
  void* values;  // [shelf][head][page][group][keys, values][LANES * head_dim]
  long pages, heads, page_size, head_dim, is_fp8;

  template <class Stored>
  Group<Stored> group(size_t page, size_t token, long head) const {
    long place = (page / SHELF_PAGES * heads + head) * SHELF_PAGES + page % SHELF_PAGES;
    Stored* keys = (Stored*)values + 2 * (place * page_size + token / LANES * LANES) * head_dim;
    return {keys, keys + LANES * head_dim};
  }

  template <class Stored>
  Group<Stored> group(long slot, long head) const {
    return group<Stored>(slot / page_size, slot % page_size, head);
  }

  // Pages are first used in rising order. A shelf's second page asks for the next shelf, since
  // page 0 only takes padding.
  template <class Stored>
  void prepare_next_shelf(Pool& pool, long slot) const {
    if (slot % (SHELF_PAGES * page_size) != page_size) return;
    long first = slot / page_size - 1 + SHELF_PAGES;
    if (first + SHELF_PAGES > pages) return;
    char* shelf = (char*)group<Stored>(first, 0, 0).keys;
    long bytes = SHELF_PAGES * heads * 2 * page_size * head_dim * sizeof(Stored);
    for (long at = bytes - 1; at >= 0; at -= HUGE_PAGE) pool.touch_soon(shelf + at);
  }
};

struct RotateAndCacheOp {
  float* queries;
  const float *qkv, *rotations;
  const int32_t* slots;
  long query_heads;
  Norm query_norm, key_norm;
  Cache cache;

  void run(Workshop& shop, long rows) const {
    cache.is_fp8 ? store_as<Fp8>(shop, rows) : store_as<Bf16>(shop, rows);
  }

  template <class Stored>
  void store_as(Workshop& shop, long rows) const {
    long head_dim = cache.head_dim;
    for (long row = 0; row < rows; row++)  // a group may hold what its last owner left
      for (long head = 0; slots[row] % LANES == 0 && head < cache.heads; head++)
        std::fill_n(cache.group<Stored>(slots[row], head).values, LANES * head_dim, Stored{});
    for (long row = 0; row < rows; row++) cache.prepare_next_shelf<Stored>(shop.pool, slots[row]);

    constexpr long FEW = 32;
    // Rows of different sequences each wait for memory, and a prompt's rows share theirs.
    shop.pool.run_rows(rows, rows <= FEW ? 1 : FEW, [&](long row) {
      for (long head = 0; rows <= FEW && head < cache.heads; head++)
        prefetch(cache.group<Stored>(slots[row], head).keys, LANES * head_dim * sizeof(Stored));
      long width = (query_heads + 2 * cache.heads) * head_dim;
      const float* x = qkv + row * width;
      if (rows <= FEW) prefetch(x, width * sizeof(float));
      auto turn = [&](const float* head, const Norm& norm, float* out) {
        float normed[MAX_HEAD_DIM];
        if (norm.weight) norm.apply(head, [&](long i, Floats some) { store(normed + i, some); });
        rotate(norm.weight ? normed : head, rotations + row * head_dim, head_dim, out);
      };
      for (long head = 0; head < query_heads; head++, x += head_dim)
        turn(x, query_norm, queries + (row * query_heads + head) * head_dim);
      for (long head = 0; head < cache.heads; head++, x += head_dim) {
        float key[MAX_HEAD_DIM];
        turn(x, key_norm, key);
        cache.group<Stored>(slots[row], head)
            .put(slots[row] % LANES, key, x + cache.heads * head_dim, head_dim);
      }
    });
  }
};

struct PagedAttentionOp {
  float* out;
  const float* queries;
  const int32_t *page_table, *query_starts, *key_bounds;  // see PagedBatch in kernels/backend.py
  long num_heads, num_sequences, table_width;
  double scale;
  Cache cache;

  // A sequence that has rows in this call. For each KV head its queries are the heads that share
  // it, token after token, and each QUERIES_PER_TASK of them are a task.
  struct Sequence {
    const int32_t* pages;
    long first_row, num_queries, first_task, tasks_per_head;
    KeyRange keys;  // of all its rows
  };

  // One KV head of one sequence.
  struct KvHead {
    const Sequence* sequence;
    long index;
  };

  void run(Workshop& shop, long rows) const {
    long heads_per_kv = num_heads / cache.heads, tasks = 0;
    Sequence *sequences = shop.scratch.take<Sequence>(num_sequences), *end = sequences;
    for (long i = 0; i < num_sequences && query_starts[i] < rows; i++) {
      long first = query_starts[i], count = std::min<long>(query_starts[i + 1], rows) - first;
      if (count <= 0) continue;
      KeyRange keys = keys_of_row(first);
      for (long row = first + 1; row < first + count; row++) keys = keys | keys_of_row(row);
      long parts = ceil_div(count * heads_per_kv, QUERIES_PER_TASK);
      *end++ = {page_table + i * table_width, first, count * heads_per_kv, tasks, parts, keys};
      tasks += cache.heads * parts;
    }
    shop.pool.run(tasks, [=, this](long task, Turn turn) {
      auto has_begun = [=](const Sequence& each) { return each.first_task <= task; };
      const Sequence* sequence = std::partition_point(sequences, end, has_begun) - 1;
      auto [index, part] = std::div(task - sequence->first_task, sequence->tasks_per_head);
      KvHead head{sequence, index};
      if (FETCHES_ACROSS_PAGES && is_read_once(sequence) && !cache.is_fp8 && !turn.follows)
        fetch_first_stretch(head);
      // The usual scale is 1 / sqrt(head_dim). Dividing by the root rounds as packed attention does.
      Attention attention(cache.head_dim, LOG2_E / float(1 / scale));
      long last = std::min(sequence->num_queries, (part + 1) * QUERIES_PER_TASK);
      for (long i = part * QUERIES_PER_TASK; i < last; i++) {
        long row = sequence->first_row + i / heads_per_kv;
        long at = (row * num_heads + index * heads_per_kv + i % heads_per_kv) * cache.head_dim;
        attention.add_query(queries + at, keys_of_row(row), out + at);
      }
      attend(attention, head, end, turn.leads);
    });
  }

  KeyRange keys_of_row(long row) const { return {key_bounds[2 * row], key_bounds[2 * row + 1]}; }

  // Whether one task reads all keys of a head, as in decoding with or without draft tokens. Those
  // keys come from memory, so they are prefetched.
  static bool is_read_once(const Sequence* sequence) { return sequence->tasks_per_head == 1; }

  // Moves to the next task's head. Returns false if there is none before `end` to prefetch.
  bool advance(KvHead& head, const Sequence* end) const {
    if (++head.index == cache.heads) head = {head.sequence + 1, 0};
    return head.sequence < end && is_read_once(head.sequence);
  }

  template <class Stored = Bf16>
  Group<Stored> group_of(KvHead head, long group) const {
    uint32_t token = group * LANES, size = cache.page_size;  // dividing is slow enough to show
    return cache.group<Stored>(head.sequence->pages[token / size], token % size, head.index);
  }

  void fetch_first_stretch(KvHead head) const {
    KeyRange keys = head.sequence->keys;
    long end = std::min(keys.end_group(), keys.first_group() + STRETCH / LANES);
    for (long group = keys.first_group(); group < end; group++)
      prefetch(group_of(head, group).keys, 2 * LANES * cache.head_dim * sizeof(Bf16));
  }

  // Lists the groups of the next stretch, or the first groups of the next task.
  void find_next(KvHead head, long first_key, const Sequence* end, auto& addresses) const {
    long group = (first_key + STRETCH) / LANES, end_group = head.sequence->keys.end_group();
    if (group >= end_group && advance(head, end))
      group = head.sequence->keys.first_group(), end_group = head.sequence->keys.end_group();
    for (const Bf16*& address : addresses)
      address = group < end_group ? group_of(head, group++).keys : nullptr;
  }

  // Lists as many groups as the thread reads now, a whole stretch further on, so that short
  // stretches leave no gap in the prefetching. They may be of later tasks, in sequences before `end`.
  void find_a_stretch_on(KvHead head, long first_key, const Sequence* end, auto& addresses) const {
    KeyRange keys = head.sequence->keys;
    long now = std::max(first_key / LANES, keys.first_group()), group = now + STRETCH / LANES;
    long left = std::min(keys.end_group(), (first_key + STRETCH) / LANES) - now;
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

  void attend(Attention& attention, KvHead head, const Sequence* end, bool leads) const {
    auto list_next = [&](long first_key, auto& addresses) {
      if (!is_read_once(head.sequence)) return;
      if (FETCHES_ACROSS_PAGES)
        find_a_stretch_on(head, first_key, leads ? end : head.sequence, addresses);
      else
        find_next(head, first_key, end, addresses);
    };
    if (!cache.is_fp8)
      return attention.run([&](long index) { return group_of(head, index); }, list_next);
    long size = LANES * cache.head_dim;
    alignas(CACHE_LINE) Bf16 stretch[2 * STRETCH * MAX_HEAD_DIM];
    auto widened = [&](long index) {
      Group<Fp8> stored = group_of<Fp8>(head, index);
      Bf16* keys = stretch + index % (STRETCH / LANES) * 2 * size;
      prefetch(stored.keys, size), prefetch(stored.values, size);
      widen_all(stored.keys, size, keys);
      widen_all(stored.values, size, keys + size);
      return Group<>{keys, keys + size};
    };
    attention.run(widened, [](long, auto&) {});
  }
};
