// The vector operations for AVX2 with FMA and F16C. vector.h says what each one does.
#pragma once

#define HAS_INT8_DOT 0
#define HAS_BF16_DOT 0
#define HAS_AMX 0

constexpr int LANES = 8;

#include "vector_types.h"
// isa_x86.h uses vector_types.h, so it must come second.
#include "isa_x86.h"

constexpr int TILE_ROWS = 6, DEPTH = 1;
constexpr int INTERLEAVE = 4;  // so that load_term is one unpack instruction
constexpr bool PREFETCH_ACROSS_PAGES = false, THREE_STREAM_TILES = true;
template <class Weight>
constexpr long THREE_STREAM_LEAD = sizeof(Weight) == 1 ? 768 : 384;

inline __m256i mask_of(long count) { return __m256i(first_lanes(count)); }
inline Floats load_first(const float* x, long n) { return _mm256_maskload_ps(x, mask_of(n)); }
inline Int16s load_int8s(const void* x) { return Int16s(_mm256_cvtepi8_epi16(load<__m128i>(x))); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }

inline void store_first(float* to, long n, Floats x) {
  if (n >= LANES) return store(to, x);  // masked stores are slow on AMD
  _mm256_maskstore_ps(to, mask_of(n), x);
}

inline Floats load_term(const Bf16* pair, int term) {
  __m256i zeros = {}, pairs = load<__m256i>(pair);
  return Floats(term ? _mm256_unpackhi_epi16(zeros, pairs) : _mm256_unpacklo_epi16(zeros, pairs));
}

inline void store_rounded(int16_t* to, long stride, Floats first, Floats second) {
  __m256i both = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
  _mm256_storeu2_m128i((__m128i*)(to + stride), (__m128i*)to, _mm256_permute4x64_epi64(both, 0xd8));
}

// Assembly keeps GCC from reordering the additions and spilling registers.
inline void add_pair_products(Ints& sums, Int16s a, Ints b) {
  Ints products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(b), "xm"(a));
}

inline Ints look_up(const ByteTable& table, Ints indices) {
  __m256i repeated = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Ints(_mm256_shuffle_epi8(repeated, __m256i(indices)));
}

inline Int16s join_bytes(Ints low, Ints high, bool last) {
  __m256i a = __m256i(low), b = __m256i(high);
  return Int16s(last ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
}

inline Int16s multiply_q15(Int16s a, Int16s b) {
  return Int16s(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
}

inline Floats load_fp8s(const void* x) {
  __m128i bits = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)x)), 7);
  return _mm256_cvtph_ps(_mm_and_si128(bits, _mm_set1_epi16(~0x4000)));
}

inline void store_low_bytes(void* to, Ints x) {
  __m256i in_halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  Ints joined = __builtin_shuffle(Ints(in_halves), Ints{0, 4});
  std::memcpy(to, &joined, LANES);
}

// Each lane holds two int16 sums, which wrap around.
inline void add_nibble_products(Ints& sums, Ints nibbles, Ints bytes) {
  __m256i products = _mm256_maddubs_epi16(__m256i(nibbles), __m256i(bytes));
  asm("vpaddw %2, %1, %0" : "=x"(sums) : "x"(sums), "x"(products));  // as in add_pair_products
}

inline Ints total_of_nibble_products(Ints sums) {
  return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

inline void end_integer_group() {}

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

// x is clamped to [-127, 128], the exponents that encode zero and infinity. A NaN stays NaN,
// because min and max return their second operand if either is NaN.
inline Floats exp2_with(Floats x, auto polynomial) {
  x = _mm256_min_ps(splat(128), max(splat(-127), x));
  Floats floor = _mm256_floor_ps(x);
  return polynomial(x - floor) * Floats((__builtin_convertvector(floor, Ints) + 127) << 23);
}

// Adds floor(x) directly to the exponent bits. That takes two instructions fewer than exp2_with,
// but could overflow for a large x.
inline Floats exp2_nonpositive_with(Floats x, auto polynomial) {
  x = max(splat(-120), x);
  Floats floor = _mm256_floor_ps(x);
  return Floats(Ints(polynomial(x - floor)) + (Ints(_mm256_cvtps_epi32(floor)) << 23));
}
