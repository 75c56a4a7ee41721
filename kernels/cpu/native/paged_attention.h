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
  long heads, page_size, head_dim, is_fp8;

  template <class Stored>
  Group<Stored> group(long slot, long head) const {
    long page = slot / page_size, first = slot % page_size / LANES * LANES;
    long place = (page / SHELF_PAGES * heads + head) * SHELF_PAGES + page % SHELF_PAGES;
    Stored* keys = (Stored*)values + 2 * (place * page_size + first) * head_dim;
    return {keys, keys + LANES * head_dim};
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

    constexpr long FEW = 32;
    // Rows of different sequences each wait for memory, and a prompt's rows share theirs.
    shop.pool.run_rows(rows, rows <= FEW ? 1 : FEW, [&](long row) {
      for (long head = 0; rows <= FEW && head < cache.heads; head++)
        prefetch(cache.group<Stored>(slots[row], head).keys, LANES * head_dim * sizeof(Stored));
      const float* x = qkv + row * (query_heads + 2 * cache.heads) * head_dim;
      auto turn = [&](const float* head, const Norm& norm, float* out) {
        if (norm.weight) norm.apply(head, [&](long i, Floats some) { store(out + i, some); });
        rotate(norm.weight ? out : head, rotations + row * head_dim, head_dim, out);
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
  const int32_t *page_table, *starts;
  long query_heads, rows_per_sequence, table_width;
  Cache cache;

  void run(Workshop& shop, long rows) const {
    // A task's queries are the heads that share a KV head, token after token.
    long sharers = query_heads / cache.heads;
    long count = std::min(rows, rows_per_sequence) * sharers,
         parts = ceil_div(count, QUERIES_PER_TASK);
    shop.pool.run(ceil_div(rows, rows_per_sequence) * cache.heads * parts, [&](long task) {
      long part = task % parts, head = task / parts % cache.heads,
           sequence = task / parts / cache.heads;
      Attention attention(cache.head_dim);
      for (long i = part * QUERIES_PER_TASK; i < std::min(count, (part + 1) * QUERIES_PER_TASK);
           i++) {
        long token = i / sharers, row = sequence * rows_per_sequence + token;
        long at = (row * query_heads + head * sharers + i % sharers) * cache.head_dim;
        attention.add_query(queries + at, starts[sequence] + token + 1, out + at);
      }
      attend(attention, sequence, head, rows);
    });
  }

  long slot_of(long sequence, long token) const {
    long page = page_table[sequence * table_width + token / cache.page_size];
    return page * cache.page_size + token % cache.page_size;
  }

  // Decoding reads each key once, so it fetches the next stretch, or the next task's first.
  void find_next(long sequence, long head, long first_key, long rows, auto& keys) const {
    if ((first_key += STRETCH) > starts[sequence]) {
      first_key = 0;
      if (++head == cache.heads) head = 0, sequence++;
    }
    for (const Bf16*& some : keys) {
      bool exists = sequence < rows && first_key <= starts[sequence];
      some = exists ? cache.group<Bf16>(slot_of(sequence, first_key), head).keys : nullptr;
      first_key += LANES;
    }
  }

  // As many groups as the thread reads now, a whole stretch further on, so that short stretches
  // leave no gap in the fetching.
  void find_a_stretch_on(long sequence, long head, long first_key, long rows, auto& keys) const {
    auto groups_of = [this](long sequence) { return starts[sequence] / LANES + 1; };
    long left = groups_of(sequence) - first_key / LANES, index = (first_key + STRETCH) / LANES;
    for (const Bf16*& some : keys) {
      while (sequence < rows && index >= groups_of(sequence)) {
        index -= groups_of(sequence);
        if (++head == cache.heads) head = 0, sequence++;
      }
      bool exists = sequence < rows && left-- > 0;
      some = exists ? cache.group<Bf16>(slot_of(sequence, index++ * LANES), head).keys : nullptr;
    }
  }

  void attend(Attention& attention, long sequence, long head, long rows) const {
    if (!cache.is_fp8)
      return attention.run(
          [&](long index) { return cache.group<Bf16>(slot_of(sequence, index * LANES), head); },
          [&](long first_key, auto& keys) {
            if (rows_per_sequence > 1) return;
            if (FETCHES_ACROSS_PAGES)
              find_a_stretch_on(sequence, head, first_key, rows, keys);
            else
              find_next(sequence, head, first_key, rows, keys);
          });
    long size = LANES * cache.head_dim;
    alignas(CACHE_LINE) Bf16 stretch[2 * STRETCH * MAX_HEAD_DIM];
    auto widened = [&](long index) {
      Group<Fp8> stored = cache.group<Fp8>(slot_of(sequence, index * LANES), head);
      Bf16* keys = stretch + index % (STRETCH / LANES) * 2 * size;
      prefetch(stored.keys, size), prefetch(stored.values, size);
      widen_all(stored.keys, size, keys);
      widen_all(stored.values, size, keys + size);
      return Group<>{keys, keys + size};
    };
    attention.run(widened, [](long, auto&) {});
  }
};
