// The vision tower's attention: each row sees all the rows of its own view.
#pragma once

#include <vector>

#include "attention.h"
#include "workshop.h"

#ifndef __AMX_BF16__
#include "integer_attention.h"
#endif

// Some heads of one view.
struct ViewPart {
  long first, count, first_head, own_heads;
};

struct PackedAttentionOp {
  float* out;
  const float *qkv, *rotations;
  const int32_t* bounds;
  long heads, head_dim, scores_in_bytes;

  // A part is some of the heads, so nothing has to be kept between parts.
  void run(Workshop& shop, long rows, Part part) const {
    auto [first_head, own_heads] = part.of(heads);
    for (long first = 0; own_heads && first < rows; first = bounds[2 * first + 1])
      attend(shop, {first, bounds[2 * first + 1] - first, first_head, own_heads});
  }

  void attend(Workshop& shop, ViewPart view) const {
#if defined(__AVX512VNNI__) && !defined(__AMX_BF16__)
    if (scores_in_bytes) return attend_in_integers<Twins>(shop, view);
#endif
#ifdef __AVX512BF16__
    attend_in_bfloat16(shop, view);
#else
    attend_in_integers<int16_t>(shop, view);
#endif
  }

  void attend_in_bfloat16(Workshop& shop, ViewPart view) const {
    auto [first, count, first_head, own_heads] = view;
    long groups = ceil_div(count, LANES), size = round_up(head_dim, LANES) * LANES;
    Bf16* memory = shop.scratch.take<Bf16>(own_heads * 2 * groups * size);
    auto group_at = [=](long head, long index) {
      Bf16* keys = memory + 2 * ((head - first_head) * groups + index) * size;
      return Group<>{keys, keys + size};
    };
    shop.pool.run(groups, [&](long index) {
      static constexpr float NOTHING[MAX_HEAD_DIM] = {};
      long top = first + index * LANES, end = first_head + own_heads;
      for (long head = first_head; head < end; head++) {
        float room[LANES][MAX_HEAD_DIM];
        const float *keys[LANES], *values[LANES];
        for (long token = 0, row = top; token < LANES; token++, row++) {
          bool exists = row < first + count, is_last = head + 1 == end;
          fetch_key_and_value(is_last ? row + LANES : row, is_last ? first_head : head + 1);
          keys[token] = exists ? turned(row, heads + head, room[token]) : NOTHING;
          values[token] = exists ? head_of(row, 2 * heads + head) : NOTHING;
        }
        put_group(group_at(head, index), keys, values, head_dim);
      }
    });
    share_queries(shop, view, [&](long head, auto add_queries) {
      Attention attention(head_dim, LOG2_E / std::sqrt(float(head_dim)));
      add_queries(attention);
      attention.run([&](long index) { return group_at(head, index); }, [](long, auto&) {});
    });
  }

#ifndef __AMX_BF16__
  // A head that integers would make too coarse is computed in bfloat16 instead.
  template <class Term>
  void attend_in_integers(Workshop& shop, ViewPart view) const {
    auto [first, count, first_head, own_heads] = view;
    long each = ceil_div(count, STRETCH), size = round_up(head_dim, LANES) * STRETCH;
    auto* stretches = shop.more_scratch.take<Stretch<Term>>(own_heads * each);
    int16_t* memory = shop.scratch.take<int16_t>(own_heads * each * 2 * size);
    shop.pool.run(own_heads * each, [&](long task) {
      long head = first_head + task / each, top = first + task % each * STRETCH;
      Stretch<Term>& stretch = stretches[task];
      stretch.count = std::min<long>(STRETCH, first + count - top), stretch.squares = {};
      stretch.values = memory + 2 * task * size, stretch.keys = (Term*)(stretch.values + size);
      for (long row = top; row < top + stretch.count; row++) {
        float query[MAX_HEAD_DIM], key[MAX_HEAD_DIM];
        prefetch(head_of(row + 4, head), head_dim * sizeof(float));
        fetch_key_and_value(row + 4, head);
        stretch.squares.add_squares(turned(row, head, query), turned(row, heads + head, key),
                                    head_dim);
      }
      stretch.put_values(head_dim, [&](long i) { return head_of(top + i, 2 * heads + head); });
    });
    std::vector<Channels> factors(own_heads);
    std::vector<bool> is_coarse(own_heads);
    for (long task = 0; task < own_heads * each; task++) {
      factors[task / each].add(stretches[task].squares);
      if (stretches[task].is_coarse) is_coarse[task / each] = true;
    }
    for (long own = 0; own < own_heads; own++) {
      if (!factors[own].are_finite()) is_coarse[own] = true;
      factors[own] = factors[own].balance();
    }
    shop.pool.run(own_heads * each, [&](long task) {
      long index = heads + first_head + task / each, top = first + task % each * STRETCH;
      stretches[task].put_keys([&](long token) {
        float key[MAX_HEAD_DIM];
        prefetch(head_of(top + token + 4, index), head_dim * sizeof(float));
        return Head<Term>(turned(top + token, index, key), factors[task / each].keys, head_dim);
      });
    });
    share_queries(shop, view, [&](long head, auto add_queries) {
      long own = head - first_head;
      if (is_coarse[own]) return;
      IntegerAttention<Term> attention(head_dim, factors[own].queries);
      add_queries(attention);
      attention.run(stretches + own * each, each);
    });
    for (long own = 0; own < own_heads; own++)
      if (is_coarse[own]) attend_in_bfloat16(shop, {first, count, first_head + own, 1});
  }
#endif

  // Calls attend(head, add_queries) for each task; add_queries(attention) adds that task's queries.
  void share_queries(Workshop& shop, ViewPart view, auto attend) const {
    auto [first, count, first_head, own_heads] = view;
    long parts = ceil_div(count, QUERIES_PER_TASK);
    shop.pool.run(own_heads * parts, [&](long task) {
      long head = first_head + task / parts, top = first + task % parts * QUERIES_PER_TASK;
      long end = std::min(first + count, top + QUERIES_PER_TASK), bytes = head_dim * sizeof(float);
      attend(head, [&](auto& attention) {
        for (long row = top; row < end; row++) prefetch(head_of(row, head), bytes);
        for (long row = top; row < end; row++) {
          float query[MAX_HEAD_DIM], *result = out + (row * heads + head) * head_dim;
          prefetch(result, bytes);
          attention.add_query(turned(row, head, query), {0, count}, result);
        }
      });
    });
  }

  void fetch_key_and_value(long row, long head) const {
    for (long third = 1; third < 3; third++)
      prefetch(head_of(row, third * heads + head), head_dim * sizeof(float));
  }

  const float* head_of(long row, long index) const {
    return qkv + (row * 3 * heads + index) * head_dim;
  }

  const float* turned(long row, long index, float* room) const {
    if (!rotations) return head_of(row, index);
    rotate(head_of(row, index), rotations + row * head_dim, head_dim, room);
    return room;
  }
};
