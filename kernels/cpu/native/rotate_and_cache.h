// The ops that prepare the decoder's queries, keys and values.
#pragma once

#include "context.h"
#include "kv_cache.h"
#include "rope.h"

// Applies the optional head norms and RoPE, stores keys and values in the cache, and outputs the
// queries.
struct RotateAndCacheOp {
  float* queries;
  const float *qkv, *rotations;
  const int32_t* slots;
  long query_heads, rotary_dim;
  Norm query_norm, key_norm, value_norm;
  KvCache cache;

  void run(Context& ctx, long rows) const {
    cache.is_fp8 ? store_as<Fp8>(ctx, rows) : store_as<Bf16>(ctx, rows);
  }

  template <class Stored>
  void store_as(Context& ctx, long rows) const {
    // Zero the values of each new token group, which may hold NaNs from the page's previous
    // sequence.
    for_each_row(ctx, rows, cache.heads * cache.head_dim, [this](long row) {
      for (long head = 0; slots[row] % LANES == 0 && head < cache.heads; head++)
        std::fill_n(cache.group<Stored>(slots[row], head).values, LANES * cache.head_dim, Stored{});
    });

    // With few rows, as in decoding, each row misses the CPU cache, so each gets its own task. A
    // prompt's rows write to the same token groups, so a task takes several.
    constexpr long FEW_ROWS = 32;
    long batch = rows <= FEW_ROWS ? 1 : FEW_ROWS, batches = ceil_div(rows, batch);
    // If that leaves most threads idle, the heads are split too.
    long parts = 2 * batches < ctx.pool.threads() ? cache.heads : 1;
    ctx.pool.run(batches * parts, [=, this](long task) {
      for (long row = task / parts * batch, end = std::min(rows, row + batch); row < end; row++)
        store_row<Stored>(row, {task % parts, parts}, batch == 1);
    });
  }

  // Handles one part of a row's KV heads, and the same part of its query heads.
  template <class Stored>
  void store_row(long row, Part part, bool is_cold) const {
    long head_dim = cache.head_dim, bytes = head_dim * sizeof(float);
    auto [first_query, num_queries] = part.range(query_heads);
    auto [first, count] = part.range(cache.heads);
    const float* x = qkv + row * (query_heads + 2 * cache.heads) * head_dim;
    const float *keys = x + query_heads * head_dim, *values = keys + cache.heads * head_dim;
    if (is_cold) {
      for (long head = first; head < first + count; head++)
        prefetch(cache.group<Stored>(slots[row], head).keys, LANES * head_dim * sizeof(Stored));
      prefetch(x + first_query * head_dim, num_queries * bytes);
      for (const float* heads : {keys, values}) prefetch(heads + first * head_dim, count * bytes);
    }
    auto apply_rope = [&](const float* head, const Norm& norm, float* out) {
      norm_and_rotate(head, head_dim, norm, rotations + row * rotary_dim, rotary_dim, out);
    };
    for (long head = first_query; head < first_query + num_queries; head++)
      apply_rope(x + head * head_dim, query_norm, queries + (row * query_heads + head) * head_dim);
    for (long head = first; head < first + count; head++) {
      float key[MAX_HEAD_DIM], buffer[MAX_HEAD_DIM];
      apply_rope(keys + head * head_dim, key_norm, key);
      const float* value = value_norm.applied(values + head * head_dim, buffer);
      cache.group<Stored>(slots[row], head).put(slots[row] % LANES, key, value, head_dim);
    }
  }
};

// Applies a norm and RoPE to each head, for a layer that attends over another layer's cache.
struct RotateOp {
  float* out;
  const float *x, *rotations;
  long heads, rotary_dim;
  Norm norm;  // as wide as a head

  void run(Context& ctx, long rows) const {
    for_each_row(ctx, rows, heads * norm.width, [*this](long row) {
      const float* rotation = rotations + row * rotary_dim;
      for (long at = row * heads * norm.width, n = 0; n < heads; n++, at += norm.width)
        norm_and_rotate(x + at, norm.width, norm, rotation, rotary_dim, out + at);
    });
  }
};
