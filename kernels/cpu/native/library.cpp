// What Python calls. Compiled once for each instruction set.

#include "ceilings.h"
#include "experts.h"
#include "linear.h"
#include "packed_attention.h"
#include "paged_attention.h"
#include "rows.h"
#include "sample.h"
#include "weights.h"

// One op of a recording. Every field of an op is eight bytes wide.
struct Record {
  void (*kernel)(Workshop&, long rows, Part, const void* fields);
  long bucket_rows;
  long fields[30];
};

#define EXPORT extern "C" __attribute__((visibility("default")))

template <class Op>
void run(const Op& op, Workshop& shop, long rows, Part part) {
  if constexpr (requires { op.run(shop, rows, part); })
    op.run(shop, rows, part);
  else if (part.index == 0)
    op.run(shop, rows);
}

#define KERNEL(name, Op)                                                                \
  static_assert(sizeof(Op) <= sizeof(Record::fields));                                  \
  EXPORT void kernel_##name(Workshop& shop, long rows, Part part, const void* fields) { \
    run(load<Op>(fields), shop, rows, part);                                            \
  }

KERNEL(embed, EmbedOp)
KERNEL(linear, LinearOp)
KERNEL(mlp, MlpOp)
KERNEL(experts, ExpertsOp)
KERNEL(add, AddOp)
KERNEL(gather_rows, GatherRowsOp)
KERNEL(rotations, RotationsOp)
KERNEL(rotate_and_cache, RotateAndCacheOp)
KERNEL(paged_attention, PagedAttentionOp)
KERNEL(packed_attention, PackedAttentionOp)
KERNEL(sample, SampleOp)

EXPORT long source_digest() { return SOURCE_DIGEST; }  // see digest.py
EXPORT long lanes() { return LANES; }
EXPORT Workshop* open_workshop(long threads) { return new Workshop(threads); }
EXPORT void close_workshop(Workshop* shop) { delete shop; }

// `sums` is [blocks][inputs], for equal blocks of the rows.
EXPORT void add_column_squares(Workshop* shop, const Bf16* weights, long rows, long inputs,
                               float* sums, long blocks) {
  KernelMode mode;
  shop->pool.run(blocks, [=](long block) {
    auto [first, count] = Part{block, blocks}.of(rows);
    add_squares(weights + first * inputs, count, inputs, sums + block * inputs);
  });
}

EXPORT void round_to_int16(Workshop* shop, const Bf16* weights, long rows, long inputs,
                           const float* factors, int16_t* out, Bf16* scales) {
  KernelMode mode;
  long padded = round_up(inputs, Int16Block::TERMS);
  shop->pool.run_rows(rows, ROWS_PER_TASK, [=](long row) {
    scales[row] = round_row(weights + row * inputs, inputs, factors, out + row * padded);
  });
}

EXPORT long measure_reading(Workshop* shop, const char* memory, long bytes) {
  return read_through(*shop, memory, bytes);
}
EXPORT long measure_arithmetic(Workshop* shop, long rounds) {
  KernelMode mode;
  return multiply_in_registers(*shop, rounds);
}

// Runs a part of each op on the first `real` of every `bucket` rows. False when memory ran out.
EXPORT bool replay(Workshop* shop, const Record* records, long count, long real, long bucket,
                   long part, long parts) try {
  KernelMode mode;
  for (const Record* record = records; record < records + count; record++)
    record->kernel(*shop, ceil_div(record->bucket_rows * real, bucket), {part, parts},
                   record->fields);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// The same, and notes the time before each op and after the last, in nanoseconds since 1970.
EXPORT bool timed_replay(Workshop* shop, const Record* records, long count, long real, long bucket,
                         long part, long parts, long* times) {
  for (long i = 0;; i++) {
    times[i] = std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
    if (i == count) return true;
    if (!replay(shop, records + i, 1, real, bucket, part, parts)) return false;
  }
}
