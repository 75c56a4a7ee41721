// The AVX-512 and AMX instructions that the kernels use, for processors without them.
// This tests the kernels' layouts and rounding at 16 lanes, not the compiler's code for them.
#pragma once

#include <pmmintrin.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m256i = int8_t __attribute__((vector_size(32)));
using __m256bh = uint16_t __attribute__((vector_size(32)));
using __mmask16 = uint16_t;

#define _MM_FROUND_FLOOR 1
#define _CMP_GT_OQ 30
#define BY_LANE(Vector, value)                    \
  Vector out;                                     \
  for (int i = 0; i < 16; i++) out[i] = (value);  \
  return out

inline __m512 _mm512_maskz_loadu_ps(__mmask16 mask, const float* x) {
  BY_LANE(__m512, mask >> i & 1 ? x[i] : 0);
}

inline void _mm512_mask_storeu_ps(float* to, __mmask16 mask, __m512 x) {
  for (int i = 0; i < 16; i++)
    if (mask >> i & 1) to[i] = x[i];
}

inline __m512i _mm512_set1_epi32(int32_t x) { BY_LANE(__m512i, x); }

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  BY_LANE(__m512, std::fma(a[i], b[i], c[i]));
}

inline __m512 _mm512_max_ps(__m512 a, __m512 b) { BY_LANE(__m512, a[i] > b[i] ? a[i] : b[i]); }

inline float _mm512_reduce_add_ps(__m512 x) {
  for (int half = 8; half; half /= 2)
    for (int i = 0; i < half; i++) x[i] += x[i + half];
  return x[0];
}

inline float _mm512_reduce_max_ps(__m512 x) {
  for (int i = 1; i < 16; i++) x[0] = x[0] > x[i] ? x[0] : x[i];
  return x[0];
}

inline __m512 _mm512_reduce_ps(__m512 x, int) {
  BY_LANE(__m512, std::isinf(x[i]) ? 0 : x[i] - std::floor(x[i]));
}

inline __m512 _mm512_scalef_ps(__m512 x, __m512 power) {
  BY_LANE(__m512, x[i] * std::exp2(double(std::floor(power[i]))));
}

inline __m256bh _mm512_cvtneps_pbh(__m512 x) {
  __m512i bits = __m512i(x);
  BY_LANE(__m256bh, (uint32_t(bits[i]) + 0x7fff + (bits[i] >> 16 & 1)) >> 16);
}

inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  auto wide = [](uint16_t x) { return std::bit_cast<float>(uint32_t(x) << 16); };
  auto add = [&](int term, float sum) { return std::fma(wide(a[term]), wide(b[term]), sum); };
  BY_LANE(__m512, add(2 * i, add(2 * i + 1, sums[i])));
}

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  BY_LANE(__m512i, int16_t(a[i]) * int16_t(b[i]) + (a[i] >> 16) * (b[i] >> 16));
}

inline __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  return sums + _mm512_madd_epi16(a, b);
}

inline __m512i _mm512_cvtepi8_epi16(__m256i x) {
  __m512bh out;
  for (int i = 0; i < 32; i++) out[i] = x[i];
  return __m512i(out);
}

inline __m256i _mm256_cvtepi8_epi16(__m128i x) {
  __m256bh out;
  for (int i = 0; i < 16; i++) out[i] = ((const int8_t*)&x)[i];
  return __m256i(out);
}

inline __m512 _mm512_cvtph_ps(__m256i x) {
  auto wide = [](uint16_t bits) {
    int exponent = bits >> 10 & 31, mantissa = bits & 1023;
    float size = exponent ? std::ldexp(1024.f + mantissa, exponent - 25) : mantissa * 0x1p-24f;
    return bits >> 15 ? -size : size;
  };
  BY_LANE(__m512, wide(__m256bh(x)[i]));
}

inline __m512i _mm512_maddubs_epi16(__m512i unsigned_bytes, __m512i signed_bytes) {
  auto product = [&](int i) {
    return ((const uint8_t*)&unsigned_bytes)[i] * ((const int8_t*)&signed_bytes)[i];
  };
  __m512bh out;
  for (int i = 0; i < 32; i++) out[i] = product(2 * i) + product(2 * i + 1);
  return __m512i(out);
}

using Bytes64 = uint8_t __attribute__((vector_size(64)));

inline __m512i _mm512_broadcast_i32x4(__m128i x) { BY_LANE(__m512i, __v4si(x)[i % 4]); }

inline __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
  Bytes64 out, at = Bytes64(indices);
  for (int i = 0; i < 64; i++) out[i] = at[i] >> 7 ? 0 : Bytes64(table)[i / 16 * 16 + at[i] % 16];
  return __m512i(out);
}

inline __m512i interleave_bytes(__m512i a, __m512i b, int first) {
  Bytes64 out;
  for (int i = 0; i < 64; i++) out[i] = Bytes64(i % 2 ? b : a)[i / 16 * 16 + first + i % 16 / 2];
  return __m512i(out);
}

inline __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) { return interleave_bytes(a, b, 0); }
inline __m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) { return interleave_bytes(a, b, 8); }

inline __m512i _mm512_mulhrs_epi16(__m512i a, __m512i b) {
  __m512bh out;
  for (int i = 0; i < 32; i++)
    out[i] = (int16_t(__m512bh(a)[i]) * int16_t(__m512bh(b)[i]) + 0x4000) >> 15;
  return __m512i(out);
}

inline __m128i _mm512_cvtepi32_epi8(__m512i x) {
  using Bytes = int8_t __attribute__((vector_size(16)));
  return __m128i(__builtin_convertvector(x, Bytes));
}

inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
  for (int i = 0; i < 64; i++)
    sums[i / 4] += ((const uint8_t*)&unsigned_bytes)[i] * ((const int8_t*)&signed_bytes)[i];
  return sums;
}

inline __mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int) {
  __mmask16 out = 0;
  for (int i = 0; i < 16; i++) out |= (a[i] > b[i]) << i;
  return out;
}

inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  __m256bh halves[] = {_mm512_cvtneps_pbh(low), _mm512_cvtneps_pbh(high)};
  return std::bit_cast<__m512bh>(halves);
}

// As on the processor, a thread must configure its registers before it uses one.
inline thread_local struct {
  bool configured;
  __m512i rows[8][16];

  auto& operator[](int tile) {
    if (!configured) __builtin_trap();
    return rows[tile];
  }
} tiles;

inline void _tile_loadconfig(const void*) { tiles.configured = true; }
inline void _tile_release() { tiles.configured = false; }
inline void _tile_zero(int tile) { std::memset(tiles[tile], 0, sizeof tiles[tile]); }

inline void _tile_loadd(int tile, const void* from, long stride) {
  for (int row = 0; row < 16; row++)
    std::memcpy(&tiles[tile][row], (const char*)from + row * stride, 64);
}
#define _tile_stream_loadd _tile_loadd

inline void _tile_stored(int tile, void* to, long stride) {
  for (int row = 0; row < 16; row++) std::memcpy((char*)to + row * stride, &tiles[tile][row], 64);
}

inline void _tile_dpbf16ps(int sums, int left, int right) {
  for (int row = 0; row < 16; row++)
    for (int pair = 0; pair < 16; pair++) {
      __m512i own = _mm512_set1_epi32(tiles[left][row][pair]), other = tiles[right][pair];
      __m512 first = __m512(own << 16) * __m512(other << 16);
      __m512 second = __m512(own & ~0xffff) * __m512(other & ~0xffff);
      tiles[sums][row] = __m512i(__m512(tiles[sums][row]) + first + second);
    }
}

inline void _tile_dpbssd(int sums, int left, int right) {
  for (int row = 0; row < 16; row++)
    for (int term = 0; term < 64; term++) {
      int shift = 24 - term % 4 * 8;
      int own = tiles[left][row][term / 4] << shift >> 24;
      tiles[sums][row] += own * (tiles[right][term / 4] << shift >> 24);
    }
}
