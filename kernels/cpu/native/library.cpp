// The C interface that library.py loads. It is compiled once for each instruction set.

#include "causal_conv.h"
#include "ceilings.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "experts.h"
#include "linear.h"
#include "mlp.h"
#include "packed_attention.h"
#include "paged_attention.h"
#include "rotate_and_cache.h"
#include "row_ops.h"
#include "sample.h"
#include "weight_quantization.h"

// One recorded kernel call. Every field of an op's struct is eight bytes wide.
struct Record {
  void (*kernel)(Context&, long rows, Part, const void* fields);
  long bucket_rows;
  long fields[78];
};

#define EXPORT extern "C" __attribute__((visibility("default")))

// Runs one part of an op. An op that cannot be split does all its work in part 0.
template <class Op>
void run(const Op& op, Context& ctx, long rows, Part part) {
  if constexpr (requires { op.run(ctx, rows, part); })
    op.run(ctx, rows, part);
  else if (part.index == 0)
    op.run(ctx, rows);
}

#define KERNEL(name, Op)                                                              \
  static_assert(sizeof(Op) <= sizeof(Record::fields));                                \
  EXPORT void kernel_##name(Context& ctx, long rows, Part part, const void* fields) { \
    run(load<Op>(fields), ctx, rows, part);                                           \
  }

KERNEL(embed, EmbedOp)
KERNEL(linear, LinearOp)
KERNEL(mlp, MlpOp)
KERNEL(experts, ExpertsOp)
KERNEL(add, AddOp)
KERNEL(normalize, NormalizeOp)
KERNEL(gate, GateOp)
KERNEL(soft_cap, SoftCapOp)
KERNEL(clamp, ClampOp)
KERNEL(average_pool, AveragePoolOp)
KERNEL(columns, ColumnsOp)
KERNEL(concat, ConcatOp)
KERNEL(gather_rows, GatherRowsOp)
KERNEL(causal_conv, CausalConvOp)
KERNEL(delta_rule, DeltaRuleOp)
KERNEL(rotations, RotationsOp)
KERNEL(rotate, RotateOp)
KERNEL(rotate_and_cache, RotateAndCacheOp)
KERNEL(paged_attention, PagedAttentionOp)
KERNEL(packed_attention, PackedAttentionOp)
KERNEL(sample, SampleOp)

EXPORT long source_digest() { return SOURCE_DIGEST; }  // see digest.py
EXPORT long lanes() { return LANES; }
EXPORT long interleave() { return INTERLEAVE; }
EXPORT long has_w16a16() { return HAS_W16A16; }
EXPORT long has_w8a8() { return HAS_W8A8; }
EXPORT long has_int8_scores() { return HAS_W8A8 && HAS_INTEGER_ATTENTION; }
EXPORT long signed_bytes() { return SIGNED_BYTES; }
EXPORT long adjacent_int8_terms() { return ADJACENT_TERMS<int8_t>; }
EXPORT long has_grouped_a16() { return HAS_GROUPED_A16; }
// The most bits of stored integers that GROUPED_A8 takes.
EXPORT long grouped_a8_bits() { return !HAS_GROUPED_A8 ? 0 : HAS_INT8_DOT ? 8 : 4; }
EXPORT long identify_processor(char* vendor) { return read_processor(vendor); }
EXPORT Context* create_context(long threads, const Tuning* tuning) {
  return new Context(threads, *tuning);
}
EXPORT void destroy_context(Context* ctx) { delete ctx; }

// Splits the rows into equal blocks, and adds each block's column squares to sums[block][inputs].
EXPORT void add_column_squares(Context* ctx, const Bf16* weights, long rows, long inputs,
                               float* sums, long blocks) {
  ThreadSetup setup;
  ctx->pool.run(blocks, [=](long block) {
    auto [first, count] = Part{block, blocks}.range(rows);
    add_squares(weights + first * inputs, count, inputs, sums + block * inputs);
  });
}

EXPORT void round_to_int16(Context* ctx, const Bf16* weights, long rows, long inputs,
                           const float* factors, int16_t* out, Bf16* scales) {
  ThreadSetup setup;
  long padded = round_up(inputs, Int16Block::TERMS);
  ctx->pool.run_rows(rows, ROWS_PER_TASK, [=](long row) {
    scales[row] = round_row(weights + row * inputs, inputs, factors, out + row * padded);
  });
}

EXPORT long measure_reading(Context* ctx, const char* memory, long bytes) {
  return read_memory(*ctx, memory, bytes);
}
EXPORT long measure_arithmetic(Context* ctx, long rounds) {
  ThreadSetup setup;
  return multiply_in_registers(*ctx, rounds);
}

// Runs one part of each recorded op, on the fraction `filled / bucket` of its rows. Returns false
// if scratch memory could not be allocated.
EXPORT bool replay(Context* ctx, const Record* records, long count, long filled, long bucket,
                   long part, long parts) try {
  ThreadSetup setup;
  for (const Record* record = records; record < records + count; record++)
    record->kernel(*ctx, ceil_div(record->bucket_rows * filled, bucket), {part, parts},
                   record->fields);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// Like `replay`, and stores the time before each op and after the last, in nanoseconds since 1970.
EXPORT bool timed_replay(Context* ctx, const Record* records, long count, long filled, long bucket,
                         long part, long parts, long* times) {
  for (long i = 0;; i++) {
    times[i] = std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
    if (i == count) return true;
    if (!replay(ctx, records + i, 1, filled, bucket, part, parts)) return false;
  }
}

// Like `timed_replay` for one op, which is split for `threads` threads and run on this one. Returns
// the entries of its TaskLog and stores their number, or stores -1 if memory ran out.
EXPORT const long* log_tasks(Context* ctx, const Record* record, long threads, long filled,
                             long bucket, long part, long parts, long* times, long* count) {
  TaskLog& log = ctx->pool.task_log;
  log.threads = threads, log.entries.clear();
  bool succeeded = timed_replay(ctx, record, 1, filled, bucket, part, parts, times);
  log.threads = 0, *count = succeeded ? long(log.entries.size()) : -1;
  return log.entries.data();
}
