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
  const int32_t *page_table, *starts;
  long query_heads, rows_per_sequence, table_width;
  Cache cache;

  void run(Workshop& shop, long rows) const {
    // A task's queries are the heads that share a KV head, token after token.
    long sharers = query_heads / cache.heads;
    long count = std::min(rows, rows_per_sequence) * sharers,
         parts = ceil_div(count, QUERIES_PER_TASK);
    shop.pool.run(
        ceil_div(rows, rows_per_sequence) * cache.heads * parts, [&](long task, Turn turn) {
          long part = task % parts, head = task / parts % cache.heads,
               sequence = task / parts / cache.heads;
          if (FETCHES_ACROSS_PAGES && rows_per_sequence == 1 && !cache.is_fp8 && !turn.follows)
            fetch_first_stretch(sequence, head);
          Attention attention(cache.head_dim);
          for (long i = part * QUERIES_PER_TASK; i < std::min(count, (part + 1) * QUERIES_PER_TASK);
               i++) {
            long token = i / sharers, row = sequence * rows_per_sequence + token;
            long at = (row * query_heads + head * sharers + i % sharers) * cache.head_dim;
            attention.add_query(queries + at, starts[sequence] + token + 1, out + at);
          }
          attend(attention, sequence, head, rows, turn.leads);
        });
  }

  template <class Stored = Bf16>
  Group<Stored> group_of(long sequence, long head, uint32_t token) const {
    uint32_t size = cache.page_size;  // dividing is slow enough to show
    return cache.group<Stored>(page_table[sequence * table_width + token / size], token % size,
                               head);
  }

  void fetch_first_stretch(long sequence, long head) const {
    for (long token = 0; token < STRETCH && token <= starts[sequence]; token += LANES)
      prefetch(group_of(sequence, head, token).keys, 2 * LANES * cache.head_dim * sizeof(Bf16));
  }

  // Decoding reads each key once, so it fetches the next stretch, or the next task's first.
  void find_next(long sequence, long head, long first_key, long rows, auto& keys) const {
    if ((first_key += STRETCH) > starts[sequence]) {
      first_key = 0;
      if (++head == cache.heads) head = 0, sequence++;
    }
    for (const Bf16*& some : keys) {
      bool exists = sequence < rows && first_key <= starts[sequence];
      some = exists ? group_of(sequence, head, first_key).keys : nullptr;
      first_key += LANES;
    }
  }

  // As many groups as the thread reads now, a whole stretch further on, so that short stretches
  // leave no gap in the fetching. They may be those of later tasks in the first `rows` rows, so
  // with 0 they are its own task's.
  void find_a_stretch_on(long sequence, long head, long first_key, long rows, auto& keys) const {
    auto groups_of = [this](long sequence) { return starts[sequence] / LANES + 1; };
    long left = groups_of(sequence) - first_key / LANES, index = (first_key + STRETCH) / LANES;
    for (const Bf16*& some : keys) {
      while (left > 0 && index >= groups_of(sequence)) {
        index -= groups_of(sequence);
        if (++head == cache.heads) head = 0, sequence++;
        if (sequence >= rows) left = 0;
      }
      some = left-- > 0 ? group_of(sequence, head, index++ * LANES).keys : nullptr;
    }
  }

  void attend(Attention& attention, long sequence, long head, long rows, bool leads) const {
    if (!cache.is_fp8)
      return attention.run([&](long index) { return group_of(sequence, head, index * LANES); },
                           [&](long first_key, auto& keys) {
                             if (rows_per_sequence > 1) return;
                             if (FETCHES_ACROSS_PAGES)
                               find_a_stretch_on(sequence, head, first_key, leads ? rows : 0, keys);
                             else
                               find_next(sequence, head, first_key, rows, keys);
                           });
    long size = LANES * cache.head_dim;
    alignas(CACHE_LINE) Bf16 stretch[2 * STRETCH * MAX_HEAD_DIM];
    auto widened = [&](long index) {
      Group<Fp8> stored = group_of<Fp8>(sequence, head, index * LANES);
      Bf16* keys = stretch + index % (STRETCH / LANES) * 2 * size;
      prefetch(stored.keys, size), prefetch(stored.values, size);
      widen_all(stored.keys, size, keys);
      widen_all(stored.values, size, keys + size);
      return Group<>{keys, keys + size};
    };
    attention.run(widened, [](long, auto&) {});
  }
};
