// A vector of floats, and the few operations that differ between instruction sets.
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
using Halves = int16_t __attribute__((vector_size(4 * LANES)));
using Bf16 = uint16_t;

#ifdef __AMX_BF16__
constexpr bool HAS_AMX = true;
#else
constexpr bool HAS_AMX = false;
#endif

constexpr int TILE_ROWS = HAS_AMX ? 32 : LANES == 16 ? 12 : 6;  // as many as the registers hold
constexpr int PANEL = 2 * LANES;                                // a tile's columns
constexpr int DEPTH = HAS_AMX ? 2 : 1;  // the steps of LANES terms that a tile takes at once
constexpr long CACHE_LINE = 64;
constexpr float LOG2_E = 1.44269504f;

constexpr long ceil_div(long count, long step) { return (count + step - 1) / step; }
constexpr long round_up(long count, long step) { return ceil_div(count, step) * step; }

inline float widen(Bf16 x) { return std::bit_cast<float>(uint32_t(x) << 16); }

inline Bf16 narrow(float x) {  // to the nearest, ties to even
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

// All ones in the first `count` lanes.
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
inline Halves to_halves(const void* x) { return Halves(_mm512_cvtepi8_epi16(load<__m256i>(x))); }
inline bool any_above(Floats x, float limit) {
  return _mm512_cmp_ps_mask(x, splat(limit), _CMP_GT_OQ);
}
inline float lane_sum(Floats x) { return _mm512_reduce_add_ps(x); }
inline float lane_max(Floats x) { return _mm512_reduce_max_ps(x); }
inline Floats above_floor(Floats x) { return _mm512_reduce_ps(x, _MM_FROUND_FLOOR); }
inline Floats times_two_to_floor(Floats x, Floats power) { return _mm512_scalef_ps(x, power); }

inline void store_low_bytes(void* to, Ints x) {
  __m128i bytes = _mm512_cvtepi32_epi8(__m512i(x));  // GCC's own conversion takes a lane at a time
  std::memcpy(to, &bytes, sizeof bytes);
}

#ifdef __AVX512VNNI__
inline void add_pair_products(Ints& sums, Halves a, Ints b) {
  sums = Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
inline void add_byte_products(Ints& sums, Ints unsigned_bytes, Ints signed_bytes) {
  sums = Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(unsigned_bytes), __m512i(signed_bytes)));
}
#else
inline void add_pair_products(Ints& sums, Halves a, Ints b) {
  sums += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#ifdef __AVX512VL__
  asm("" : "+v"(sums));  // or GCC reorders the additions, and runs out of registers
#endif
}
#endif

#else

inline __m256i mask_of(long count) { return __m256i(first_lanes(count)); }
inline Floats load_first(const float* x, long n) { return _mm256_maskload_ps(x, mask_of(n)); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline void add_pair_products(Ints& sums, Halves a, Ints b) {
  Ints products;  // as assembly, or GCC reorders the additions and runs out of registers
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(b), "xm"(a));
}
inline Halves to_halves(const void* x) { return Halves(_mm256_cvtepi8_epi16(load<__m128i>(x))); }

inline void store_first(float* to, long n, Floats x) {
  if (n >= LANES) return store(to, x);  // AMD's masked store is slow
  _mm256_maskstore_ps(to, mask_of(n), x);
}

inline float fold_lanes(Floats x, auto join) {
  x = join(x, __builtin_shuffle(x, Ints{4, 5, 6, 7, 0, 1, 2, 3}));
  x = join(x, __builtin_shuffle(x, Ints{2, 3, 0, 1, 6, 7, 4, 5}));
  return join(x, __builtin_shuffle(x, Ints{1, 0, 3, 2, 5, 4, 7, 6}))[0];
}

inline float lane_sum(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) { return a + b; });
}
inline float lane_max(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) { return max(a, b); });
}

// Within these, the ends give the exponents of zero and infinity. A NaN stays if it comes second.
inline Floats bounded(Floats power) { return _mm256_min_ps(splat(128), max(splat(-127), power)); }
inline Floats above_floor(Floats x) { return bounded(x) - _mm256_floor_ps(bounded(x)); }

inline Floats times_two_to_floor(Floats x, Floats power) {
  Ints exponent = __builtin_convertvector(Floats(_mm256_floor_ps(bounded(power))), Ints);
  return x * Floats((exponent + 127) << 23);
}

#endif

// Within 3e-6 of the truth, and exact at 0 and at both infinities.
inline Floats exp2(Floats x) {
  Floats fraction = above_floor(x), series = splat(0.0134266885f);
  for (float term : {0.0522424653f, 0.241280213f, 0.693044841f, 1.f})
    series = fma(series, fraction, splat(term));
  return times_two_to_floor(series, x);
}

inline Floats rough_series(Floats fraction, float factor) {
  Floats series = splat(0.0770670420f * factor);
  for (float term : {0.227644991f, 0.695116786f, 1.f})
    series = fma(series, fraction, splat(term * factor));
  return series;
}

// Within 9e-5, for what is then rounded to 16 bits. It is multiplied by a constant for free.
inline Floats rough_exp2(Floats x, float factor = 1) {
#ifdef __AVX512F__
  return times_two_to_floor(rough_series(above_floor(x), factor), x);
#else  // only for x <= 0, which saves two instructions
  x = max(splat(-120), x);
  Floats floor = _mm256_floor_ps(x);
  return Floats(Ints(rough_series(x - floor, factor)) + (Ints(_mm256_cvtps_epi32(floor)) << 23));
#endif
}

enum Hint {
  TO_L1,
  TO_L2,
  TO_WRITE,  // takes the lines from other cores, so that the stores to come need not wait in turn
  ONE_USE,   // AMD keeps the lines out of the last cache; it means other things to Intel
};

// As assembly, because GCC drops a call of any function that does nothing but prefetch.
template <Hint HINT = TO_L1>
inline void prefetch(const void* first, long bytes) {
  for (long byte = 0; byte < bytes; byte += CACHE_LINE) {
    const char* line = static_cast<const char*>(first) + byte;
    if constexpr (HINT == TO_L1) asm volatile("prefetcht0 %a0" ::"p"(line));
    if constexpr (HINT == TO_L2) asm volatile("prefetcht1 %a0" ::"p"(line));
    if constexpr (HINT == TO_WRITE) asm volatile("prefetchw %a0" ::"p"(line));
    if constexpr (HINT == ONE_USE) asm volatile("prefetchnta %a0" ::"p"(line));
  }
}
