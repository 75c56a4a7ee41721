// The vector operations for AVX-512, with its optional VNNI and BF16 extensions. vector.h says what
// each one does.
#pragma once

#ifdef __AVX512VNNI__
#define HAS_INT8_DOT 1
#else
#define HAS_INT8_DOT 0
#endif

#ifdef __AVX512BF16__
#define HAS_BF16_DOT 1
#else
#define HAS_BF16_DOT 0
#endif

#ifndef HAS_AMX  // isa_amx.h builds on this header, with tiles of its own
#define HAS_AMX 0
constexpr int TILE_ROWS = 12, DEPTH = 1;
constexpr bool PREFETCH_ACROSS_PAGES = true, THREE_STREAM_TILES = false;
#endif

constexpr int LANES = 16;

#include "vector_types.h"
// isa_x86.h uses vector_types.h, so it must come second.
#include "isa_x86.h"

constexpr int INTERLEAVE = 1;  // the BF16 instruction needs a column's two terms side by side
template <class Weight>
constexpr long THREE_STREAM_LEAD = 256;

inline __mmask16 mask_of(long count) { return (1u << std::clamp<long>(count, 0, LANES)) - 1; }
inline Floats load_first(const float* x, long n) { return _mm512_maskz_loadu_ps(mask_of(n), x); }
inline void store_first(float* to, long n, Floats x) { _mm512_mask_storeu_ps(to, mask_of(n), x); }
inline Int16s load_int8s(const void* x) { return Int16s(_mm512_cvtepi8_epi16(load<__m256i>(x))); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline float reduce_sum(Floats x) { return _mm512_reduce_add_ps(x); }
inline float reduce_max(Floats x) { return _mm512_reduce_max_ps(x); }

inline Floats load_term(const Bf16* pair, int term) {
  Ints pairs = load<Ints>(pair);
  return Floats(term ? pairs & ~0xffff : pairs << 16);
}

inline void store_rounded(int16_t* to, long stride, Floats first, Floats second) {
  store_rounded(to, first), store_rounded(to + stride, second);
}

// GCC's generic vector conversion would go one lane at a time.
inline void store_low_bytes(void* to, Ints x) {
  __m128i bytes = _mm512_cvtepi32_epi8(__m512i(x));
  std::memcpy(to, &bytes, sizeof bytes);
}

inline Ints look_up(const ByteTable& table, Ints indices) {
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

inline Int16s join_bytes(Ints low, Ints high, bool last) {
  __m512i a = __m512i(low), b = __m512i(high);
  return Int16s(last ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b));
}

inline Int16s multiply_q15(Int16s a, Int16s b) {
  return Int16s(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
}

inline Floats load_fp8s(const void* x) {
  using Halves = int16_t __attribute__((vector_size(32)));
  Halves bits = Halves(_mm256_cvtepi8_epi16(load<__m128i>(x))) << 7;
  return _mm512_cvtph_ps(__m256i(bits & ~0x4000));
}

inline void add_pair_products(Ints& sums, Int16s a, Ints b) {
#if HAS_INT8_DOT
  sums = Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#else
  sums += Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#ifdef __AVX512VL__  // the tests' emulation has no vector registers to name
  asm("" : "+v"(sums));  // keeps GCC from reordering the additions and spilling registers
#endif
#endif
}

// Without this barrier, GCC keeps the float sums in registers beside the integer sums, runs out of
// registers, and spills.
[[gnu::always_inline]] inline void end_integer_group() { compiler_barrier(); }

inline Floats exp2_with(Floats x, auto polynomial) {
  return _mm512_scalef_ps(polynomial(_mm512_reduce_ps(x, _MM_FROUND_FLOOR)), x);
}

inline Floats exp2_nonpositive_with(Floats x, auto polynomial) { return exp2_with(x, polynomial); }

#if HAS_INT8_DOT

// Adds the products of four bytes to each lane.
inline void add_byte_products(Ints& sums, Ints unsigned_bytes, Ints signed_bytes) {
  sums = Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(unsigned_bytes), __m512i(signed_bytes)));
}

inline void add_nibble_products(Ints& sums, Ints nibbles, Ints bytes) {
  add_byte_products(sums, nibbles, bytes);
#ifdef __AVX512VL__
  asm("" : "+v"(sums));  // keeps GCC from copying the sums between registers
#endif
}

inline Ints total_of_nibble_products(Ints sums) { return sums; }

#else

// Each lane holds two int16 sums, which wrap around.
inline void add_nibble_products(Ints& sums, Ints nibbles, Ints bytes) {
  sums = Ints(Int16s(sums) + Int16s(_mm512_maddubs_epi16(__m512i(nibbles), __m512i(bytes))));
#ifdef __AVX512VL__
  asm("" : "+v"(sums));  // as in add_pair_products
#endif
}

inline Ints total_of_nibble_products(Ints sums) {
  return Ints(_mm512_madd_epi16(__m512i(sums), __m512i(Int16s{} + 1)));
}

#endif

#if HAS_BF16_DOT

// Adds the products of two bfloat16 terms to each lane.
inline void add_bf16_products(Floats& sums, Ints a, Ints b) {
  sums = _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
}

// Rounds one vector to bfloat16, and stores it.
inline void store_bf16(Bf16* to, Floats x) {
  __m256bh narrowed = _mm512_cvtneps_pbh(x);
  std::memcpy(to, &narrowed, sizeof narrowed);
}

// Rounds two vectors to bfloat16, and stores one after the other.
inline void store_bf16(Bf16* to, Floats first, Floats second) {
  __m512bh narrowed = _mm512_cvtne2ps_pbh(second, first);
  std::memcpy(to, &narrowed, sizeof narrowed);
}

#endif
