// The vector operations for 64-bit ARM with dot products, and its optional BF16 and I8MM
// extensions. vector.h says what each one does.
#pragma once

#include <arm_neon.h>

#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && defined(__ARM_FEATURE_MATMUL_INT8)
#define HAS_BF16_DOT 1
#else
#define HAS_BF16_DOT 0
#endif

#define HAS_INT8_DOT 1
#define HAS_INT16_DOT 0  // SMLAL has half the throughput of FMLA on Neoverse cores
#define HAS_LANE_PRODUCTS 1
#define HAS_AMX 0

constexpr int LANES = 4;

#include "vector_types.h"

constexpr int TILE_ROWS = 12, DEPTH = 1;
constexpr int INTERLEAVE = 1;
constexpr bool PREFETCH_ACROSS_PAGES = false, THREE_STREAM_TILES = false;
template <class Weight>
constexpr long THREE_STREAM_LEAD = 768;  // three of these are about what a core reads in 100 ns

// An FP8 value's bits, moved into a float16, stand for the value divided by this.
constexpr float FP8_LOAD_DIVISOR = 256;

// isa_neon_tile.h uses the constants above.
#include "isa_neon_tile.h"

inline Int16s load_int8s(const void* x) { return vmovl_s8(load<int8x8_t>(x)); }
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }  // FMAX treats NaN differently
inline float reduce_sum(Floats x) { return vaddvq_f32(x); }
inline float reduce_max(Floats x) { return vmaxvq_f32(x); }
inline Floats from_sixteenths(Ints x) { return vcvtq_n_f32_s32(x, 4); }
inline Ints total_of_nibble_products(Ints sums) { return sums; }

inline Floats load_first(const float* x, long n) {
  if (n >= LANES) [[likely]]
    return load(x);
  return Floats{n > 0 ? x[0] : 0, n > 1 ? x[1] : 0, n > 2 ? x[2] : 0};
}

inline void store_first(float* to, long n, Floats x) {
  if (n >= LANES) [[likely]]
    return store(to, x);
  if (n > 0) to[0] = x[0];
  if (n > 1) to[1] = x[1];
  if (n > 2) to[2] = x[2];
}

inline Floats load_term(const Bf16* pair, int term) { return widen_term(load<Ints>(pair), term); }

inline Floats load_fp8s(const void* x) {
  int8x8_t bytes = int8x8_t(int32x2_t{load<int32_t>(x)});
  int16x4_t bits = vget_low_s16(vshll_n_s8(bytes, 7)) & ~0x4000;
  return vcvt_f32_f16(float16x4_t(bits));
}

inline void store_low_bytes(void* to, Ints x) {
  uint8x8_t bytes = vqtbl1_u8(uint8x16_t(x), uint8x8_t{0, 4, 8, 12});
  std::memcpy(to, &bytes, LANES);
}

inline Ints nibbles_of(Ints words, bool high) {
  return Ints(high ? uint8x16_t(words) >> 4 : uint8x16_t(words) & 0xf);
}

// x is clamped to [-127, 128], the exponents that encode zero and infinity. FMIN and FMAX keep a
// NaN.
inline Floats exp2_with(Floats x, auto polynomial) {
  x = vminq_f32(vmaxq_f32(x, splat(-127)), splat(128));
  Floats floor = vrndmq_f32(x);
  // An addition leaves the exponent in the low bits, and is faster than a conversion.
  return polynomial(x - floor) * Floats(Ints(floor + (ROUNDING_BIAS + 127)) << 23);
}

inline Floats exp2_nonpositive_with(Floats x, auto polynomial) { return exp2_with(x, polynomial); }

#if HAS_BF16_DOT

// Rounds one vector to bfloat16, and stores it.
inline void store_bf16(Bf16* to, Floats x) {
  bfloat16x4_t narrowed = vcvt_bf16_f32(x);
  std::memcpy(to, &narrowed, sizeof narrowed);
}

#endif

// This uses assembly because GCC removes calls of a function that only contains __builtin_prefetch.
template <Hint HINT>
inline void prefetch_line(const char* line) {
  if constexpr (HINT == TO_L1) asm volatile("prfm pldl1keep, %a0" ::"p"(line));
  if constexpr (HINT == TO_L2) asm volatile("prfm pldl2keep, %a0" ::"p"(line));
  if constexpr (HINT == FOR_WRITE) asm volatile("prfm pstl1keep, %a0" ::"p"(line));
  if constexpr (HINT == NON_TEMPORAL) asm volatile("prfm pldl1strm, %a0" ::"p"(line));
}

// Keeps the compiler from knowing a pointer's value, and so from reusing what it derived from it.
inline void hide_value(auto*& pointer) { asm volatile("" : "+r"(pointer)); }

// Delays a spin loop. YIELD would not, on a core that runs a single thread.
inline void spin_pause() { asm volatile("isb"); }

// Makes this thread treat denormal numbers as zero while it is in scope.
struct FlushDenormals {
  static constexpr uint64_t FLUSH_TO_ZERO = 1 << 24;  // in FPCR; it covers inputs and results
  uint64_t saved;

  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved));
    set(saved | FLUSH_TO_ZERO);
  }
  ~FlushDenormals() { set(saved); }
  static void set(uint64_t control) { asm volatile("msr fpcr, %0" ::"r"(control) : "memory"); }
};

struct MatrixUnit {};

// No tuning depends on which ARM core this is, so all have one vendor and family.
inline long read_processor(char* vendor) {
  std::strcpy(vendor, "ARM");
  return 0;
}
