// Vector types, and the operations that differ between instruction sets.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __AVX512F__
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Int16s = int16_t __attribute__((vector_size(4 * LANES)));
using Bf16 = uint16_t;

#ifdef __AMX_BF16__
constexpr bool HAS_AMX = true;
#else
constexpr bool HAS_AMX = false;
#endif

// The most rows of a tile: as many as the registers can hold sums for.
constexpr int TILE_ROWS = HAS_AMX ? 32 : LANES == 16 ? 12 : 6;
constexpr int PANEL = 2 * LANES;  // the number of columns of a tile
// The number of steps that one tile instruction multiplies.
constexpr int DEPTH = HAS_AMX ? 2 : 1;
constexpr long CACHE_LINE = 64;
constexpr float LOG2_E = 1.44269504f;

constexpr long ceil_div(long count, long step) { return (count + step - 1) / step; }
constexpr long round_up(long count, long step) { return ceil_div(count, step) * step; }

inline float widen(Bf16 x) { return std::bit_cast<float>(uint32_t(x) << 16); }

inline Bf16 narrow(float x) {  // rounds to nearest, ties to even
  uint32_t bits = std::bit_cast<uint32_t>(x);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void narrow_to(Bf16& to, float x) { to = narrow(x); }

template <class Vector = Floats>
inline Vector load(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
inline Floats splat(float x) { return x - Floats{}; }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
inline Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

// Returns a mask that is all ones in the first `count` lanes.
inline Ints first_lanes(long count) {
  static constexpr int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(indices) < int32_t(count);
}

#ifdef __AVX512F__

inline __mmask16 mask_of(long count) { return (1u << std::clamp<long>(count, 0, LANES)) - 1; }
inline Floats load_first(const float* x, long n) { return _mm512_maskz_loadu_ps(mask_of(n), x); }
inline void store_first(float* to, long n, Floats x) { _mm512_mask_storeu_ps(to, mask_of(n), x); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Int16s load_int8s(const void* x) { return Int16s(_mm512_cvtepi8_epi16(load<__m256i>(x))); }
inline bool any_above(Floats x, float limit) {
  return _mm512_cmp_ps_mask(x, splat(limit), _CMP_GT_OQ);
}
inline float reduce_sum(Floats x) { return _mm512_reduce_add_ps(x); }
inline float reduce_max(Floats x) { return _mm512_reduce_max_ps(x); }
inline Floats fraction_of(Floats x) { return _mm512_reduce_ps(x, _MM_FROUND_FLOOR); }
inline Floats times_exp2_floor(Floats x, Floats power) { return _mm512_scalef_ps(x, power); }

inline void store_low_bytes(void* to, Ints x) {
  // GCC's generic vector conversion would go one lane at a time.
  __m128i bytes = _mm512_cvtepi32_epi8(__m512i(x));
  std::memcpy(to, &bytes, sizeof bytes);
}

#ifdef __AVX512VNNI__
inline void add_pair_products(Ints& sums, Int16s a, Ints b) {
  sums = Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
inline void add_byte_products(Ints& sums, Ints unsigned_bytes, Ints signed_bytes) {
  sums = Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(unsigned_bytes), __m512i(signed_bytes)));
}
#else
inline void add_pair_products(Ints& sums, Int16s a, Ints b) {
  sums += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#ifdef __AVX512VL__
  asm("" : "+v"(sums));  // keeps GCC from reordering the additions and spilling registers
#endif
}
#endif

#else

inline __m256i mask_of(long count) { return __m256i(first_lanes(count)); }
inline Floats load_first(const float* x, long n) { return _mm256_maskload_ps(x, mask_of(n)); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline void add_pair_products(Ints& sums, Int16s a, Ints b) {
  // Assembly keeps GCC from reordering the additions and spilling registers.
  Ints products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(b), "xm"(a));
}
inline Int16s load_int8s(const void* x) { return Int16s(_mm256_cvtepi8_epi16(load<__m128i>(x))); }

inline void store_first(float* to, long n, Floats x) {
  if (n >= LANES) return store(to, x);  // masked stores are slow on AMD
  _mm256_maskstore_ps(to, mask_of(n), x);
}

inline float reduce_lanes(Floats x, auto combine) {
  x = combine(x, __builtin_shuffle(x, Ints{4, 5, 6, 7, 0, 1, 2, 3}));
  x = combine(x, __builtin_shuffle(x, Ints{2, 3, 0, 1, 6, 7, 4, 5}));
  return combine(x, __builtin_shuffle(x, Ints{1, 0, 3, 2, 5, 4, 7, 6}))[0];
}

inline float reduce_sum(Floats x) {
  return reduce_lanes(x, [](Floats a, Floats b) { return a + b; });
}
inline float reduce_max(Floats x) {
  return reduce_lanes(x, [](Floats a, Floats b) { return max(a, b); });
}

// Clamps a power of two to the range whose ends encode zero and infinity. A NaN passes through,
// because min and max return their second operand for it.
inline Floats clamp_exponent(Floats power) {
  return _mm256_min_ps(splat(128), max(splat(-127), power));
}
inline Floats fraction_of(Floats x) {
  return clamp_exponent(x) - _mm256_floor_ps(clamp_exponent(x));
}

inline Floats times_exp2_floor(Floats x, Floats power) {
  Ints exponent = __builtin_convertvector(Floats(_mm256_floor_ps(clamp_exponent(power))), Ints);
  return x * Floats((exponent + 127) << 23);
}

#endif

// Returns 2^x with a relative error below 3e-6. It is exact at 0 and at both infinities.
inline Floats exp2(Floats x) {
  Floats fraction = fraction_of(x), series = splat(0.0134266885f);
  for (float term : {0.0522424653f, 0.241280213f, 0.693044841f, 1.f})
    series = fma(series, fraction, splat(term));
  return times_exp2_floor(series, x);
}

inline Floats fast_exp2_series(Floats fraction, float factor) {
  Floats series = splat(0.0770670420f * factor);
  for (float term : {0.227644991f, 0.695116786f, 1.f})
    series = fma(series, fraction, splat(term * factor));
  return series;
}

// Returns factor * 2^x with a relative error below 9e-5, which is enough for results that are then
// rounded to 16 bits. A constant factor is folded into the coefficients.
inline Floats fast_exp2(Floats x, float factor = 1) {
#ifdef __AVX512F__
  return times_exp2_floor(fast_exp2_series(fraction_of(x), factor), x);
#else  // valid only for x <= 0, which saves two instructions
  x = max(splat(-120), x);
  Floats floor = _mm256_floor_ps(x);
  return Floats(Ints(fast_exp2_series(x - floor, factor)) +
                (Ints(_mm256_cvtps_epi32(floor)) << 23));
#endif
}

enum Hint {
  TO_L1,
  TO_L2,
  // Takes ownership of the lines early, so that later stores do not wait for other cores.
  FOR_WRITE,
  // On AMD the lines bypass the L3 cache. Intel treats this hint differently.
  NON_TEMPORAL,
};

// Prefetches a range of memory. It uses assembly because GCC removes calls of a function that only
// contains __builtin_prefetch.
template <Hint HINT = TO_L1>
inline void prefetch(const void* first, long bytes) {
  for (long byte = 0; byte < bytes; byte += CACHE_LINE) {
    const char* line = static_cast<const char*>(first) + byte;
    if constexpr (HINT == TO_L1) asm volatile("prefetcht0 %a0" ::"p"(line));
    if constexpr (HINT == TO_L2) asm volatile("prefetcht1 %a0" ::"p"(line));
    if constexpr (HINT == FOR_WRITE) asm volatile("prefetchw %a0" ::"p"(line));
    if constexpr (HINT == NON_TEMPORAL) asm volatile("prefetchnta %a0" ::"p"(line));
  }
}
