// The vector operations that the kernels use. Intrinsics, assembly and tests of the instruction set
// belong in the isa_*.h headers, and this file selects one of them.
//
// Besides vector_types.h, each header provides:
//   TILE_ROWS               the most rows of a matmul tile, limited by the registers for its sums
//   DEPTH                   the number of steps that one tile instruction multiplies
//   INTERLEAVE              the number of adjacent columns with the same term in a block (layout.h)
//   PREFETCH_ACROSS_PAGES   whether decoding prefetches from several pages at once (prefetch.h)
//   THREE_STREAM_LEAD<W>    the prefetch distance in bytes, when three panels are read side by side
//   THREE_STREAM_TILES      whether a whole tile of int16 rows may read three panels, or one row
//   load_first, store_first load or store only the first n lanes; the other lanes load as zero
//   load_int8s              sign-extends 2 * LANES bytes
//   load_fp8s               converts LANES FP8 E4M3 values, and divides them by FP8_LOAD_DIVISOR
//   store_low_bytes         stores the low byte of each lane
//   nibbles_of              returns the low or the high four bits of each byte
//   from_sixteenths         converts each lane to a float, and divides it by 16
//   load_term               widens term 0 or 1 of a pair of bfloat16 terms, for LANES columns
//   fma, max                `max` returns its second argument if either is NaN
//   reduce_sum, reduce_max  combine the lanes, in a fixed order
//   total_of_nibble_products  turns the sums of add_nibble_products into int32
//   exp2_with               returns polynomial(x - floor(x)) * 2^floor(x)
//   exp2_nonpositive_with   does the same, but may assume x <= 0
//   prefetch_line, spin_pause, FlushDenormals, MatrixUnit, read_processor    see isa_x86.h
//
// These macros are 0 or 1, and announce optional operations:
//   HAS_INT8_DOT            products of whole bytes
//   HAS_INT16_DOT           add_pair_products adds the products of two int16 terms to each lane;
//                           store_rounded rounds two vectors to int16, and stores them `stride`
//                           apart; end_integer_group is called before a group's sums are scaled;
//                           look_up replaces each byte, below 16, by that entry of a table;
//                           join_bytes makes int16s of the first or last eight of every 16 bytes;
//                           multiply_q15 multiplies int16s, and shifts right by 15 with rounding
//   HAS_BF16_DOT            products of bfloat16 terms, and store_bf16
//   HAS_AMX                 multiply_tile, multiply_tile_registers, any_above
//   HAS_LANE_PRODUCTS       the products of a whole tile in isa_neon_tile.h, and hide_value
//
// Without HAS_LANE_PRODUCTS, the kernels broadcast a row's terms and call these:
//   add_byte_products, add_bf16_products    if their macros are 1
//   add_nibble_products     adds the products of four unsigned bytes and four signed ones to each
//                           lane. Without HAS_INT8_DOT, the unsigned ones must be below 16
#pragma once

#if defined(__AMX_BF16__)
#include "isa_amx.h"
#elif defined(__AVX512F__)
#include "isa_avx512.h"
#elif defined(__AVX2__)
#include "isa_avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "isa_neon.h"
#else
#error "no isa_*.h header matches the compiler's target"
#endif

// Without a BF16 instruction, int16 products are faster than float32 ones.
#define HAS_W16A16 (HAS_INT16_DOT && !HAS_BF16_DOT)
// The vision encoder's integer attention multiplies its softmax weights and values as int16.
#define HAS_INTEGER_ATTENTION (HAS_INT16_DOT && !HAS_AMX)
// With AMX, quantizing the activations would cost more time than int8 products save.
#define HAS_W8A8 (HAS_INT8_DOT && !HAS_AMX)
// With AMX, scaling each group's sums would take longer than a BF16 product.
#define HAS_GROUPED_A8 (!HAS_AMX)
#define HAS_GROUPED_A16 (HAS_INT16_DOT && !HAS_AMX)

// Whether products of bytes take signed weights. Otherwise they take unsigned ones.
constexpr bool SIGNED_BYTES = HAS_LANE_PRODUCTS;

// Returns 2^x with a relative error below 3e-6. It is exact at 0 and at both infinities.
inline Floats exp2(Floats x) {
  return exp2_with(x, [](Floats fraction) {
    Floats series = splat(0.0134266885f);
    for (float term : {0.0522424653f, 0.241280213f, 0.693044841f, 1.f})
      series = fma(series, fraction, splat(term));
    return series;
  });
}

// Returns factor * 2^x with a relative error below 9e-5, which is enough for results that are then
// rounded to 16 bits. A constant factor is folded into the coefficients. Except with AMX, x must
// not be positive.
inline Floats fast_exp2(Floats x, float factor = 1) {
  return exp2_nonpositive_with(x, [=](Floats fraction) {
    Floats series = splat(0.0770670420f * factor);
    for (float term : {0.227644991f, 0.695116786f, 1.f})
      series = fma(series, fraction, splat(term * factor));
    return series;
  });
}

// Loads the first `count` lanes, like load_first. It avoids a masked load for a whole vector.
inline Floats load_up_to(const float* x, long count) {
  return count >= LANES ? load(x) : load_first(x, count);
}

// Limits x to the range from bounds[0] to bounds[1], unless `bounds` is null. A NaN stays NaN.
inline Floats clamp_to(const float* bounds, Floats x) {
  if (!bounds) return x;
  Floats highest = splat(bounds[1]);
  x = max(splat(bounds[0]), x);
  return highest < x ? highest : x;
}

// Prefetches every cache line of a range of memory.
template <Hint HINT = TO_L1>
inline void prefetch(const void* first, long bytes) {
  for (long byte = 0; byte < bytes; byte += CACHE_LINE)
    prefetch_line<HINT>(static_cast<const char*>(first) + byte);
}
