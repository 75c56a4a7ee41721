// Eight-bit floats with four bits of exponent, as a KV cache may hold them.
#pragma once

#include "vector.h"

enum class Fp8 : uint8_t {};

constexpr float FP8_LEAST_NORMAL = 1.f / 64;
constexpr int FP8_EXPONENT_GAP = (127 - 7) << 23;

inline void narrow_to(Fp8& to, float x) {  // to the nearest, ties to even, and at most 448
  float size = std::min(std::abs(x), 448.f);
  uint32_t bits = std::bit_cast<uint32_t>(size) - FP8_EXPONENT_GAP;
  uint32_t normal = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  uint32_t small = std::bit_cast<uint32_t>(size + (1 << 14));  // the sum's last bit is worth 2^-9
  to = Fp8(std::signbit(x) << 7 | ((size < FP8_LEAST_NORMAL ? small : normal) & 0x7f));
}

inline Halves lesser(Halves a, Halves b) { return a < b ? a : b; }

// `count` is a multiple of 2 * LANES.
inline void widen_all(const Fp8* from, long count, Bf16* to) {
  for (long i = 0; i < count; i += 2 * LANES) {
    Halves bytes = to_halves(from + i), size = bytes & 0x7f;
    Halves normal = (size << 4) + (FP8_EXPONENT_GAP >> 16);
    // Below the least normal, the values 1, 2-3 and 4-7 each lie on a line of their own.
    Halves small = lesser(lesser((size << 7) + 0x3a80, (size << 6) + 0x3b00), (size << 5) + 0x3b80);
    Halves bits = (lesser(small, normal) & (size != 0)) | (bytes & INT16_MIN);
    std::memcpy(to + i, &bits, sizeof bits);
  }
}
