// The vision tower's attention: each row sees all the rows of its own view.
#pragma once

#include "attention.h"
#include "workshop.h"

struct PackedAttentionOp {
  float* out;
  const float *qkv, *rotations;
  const int32_t* bounds;
  long heads, head_dim;

  // A part is some of the heads, so nothing has to be kept between parts.
  void run(Workshop& shop, long rows, Part part) const {
    auto [first_head, own_heads] = part.of(heads);
    for (long first = 0; own_heads && first < rows; first = bounds[2 * first + 1])
      attend_within(shop, first, bounds[2 * first + 1] - first, first_head, own_heads);
  }

  void attend_within(Workshop& shop, long first, long count, long first_head,
                     long own_heads) const {
    long groups = ceil_div(count, LANES), size = round_up(head_dim, LANES) * LANES;
    Bf16* memory = shop.scratch.take<Bf16>(own_heads * 2 * groups * size);
    auto group_at = [&](long head, long index) {
      Bf16* keys = memory + 2 * ((head - first_head) * groups + index) * size;
      return Group<>{keys, keys + size};
    };

    shop.pool.run(groups, [&](long index) {
      long tokens = std::min<long>(LANES, count - index * LANES), end = first_head + own_heads;
      for (long head = first_head; tokens < LANES && head < end; head++)
        std::fill_n(group_at(head, index).values, size, 0);
      for (long token = 0, row = first + index * LANES; token < tokens; token++, row++)
        for (long head = first_head; head < end; head++) {
          float key[MAX_HEAD_DIM];
          for (long third = 1; third < 3; third++)
            prefetch(head_of(row + 1, third * heads + head), head_dim * sizeof(float));
          group_at(head, index)
              .put(token, turned(row, heads + head, key), head_of(row, 2 * heads + head), head_dim);
        }
    });

    long parts = ceil_div(count, QUERIES_PER_TASK);
    shop.pool.run(own_heads * parts, [&](long task) {
      long head = first_head + task / parts, top = first + task % parts * QUERIES_PER_TASK;
      Attention attention(head_dim);
      long end = std::min(first + count, top + QUERIES_PER_TASK), bytes = head_dim * sizeof(float);
      for (long row = top; row < end; row++) prefetch(head_of(row, head), bytes);
      for (long row = top; row < end; row++) {
        prefetch(out + (row * heads + head) * head_dim, bytes);
        float query[MAX_HEAD_DIM];
        attention.add_query(turned(row, head, query), count, out + (row * heads + head) * head_dim);
      }
      attention.run([&](long index) { return group_at(head, index); }, [](long, auto&) {});
    });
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
