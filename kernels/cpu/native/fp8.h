// Conversions to and from FP8 E4M3, for the KV cache.
#pragma once

#include "vector.h"

enum class Fp8 : uint8_t {};

constexpr float FP8_MIN_NORMAL = 1.f / 64;
constexpr int FP8_EXPONENT_GAP = (127 - 7) << 23;

// Rounds to nearest, ties to even, and saturates at 448.
inline void narrow_to(Fp8& to, float x) {
  float magnitude = std::min(std::abs(x), 448.f);
  uint32_t bits = std::bit_cast<uint32_t>(magnitude) - FP8_EXPONENT_GAP;
  uint32_t normal = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  // Adding 2^14 rounds to a multiple of 2^-9, the subnormals' spacing.
  uint32_t subnormal = std::bit_cast<uint32_t>(magnitude + (1 << 14));
  to = Fp8(std::signbit(x) << 7 | ((magnitude < FP8_MIN_NORMAL ? subnormal : normal) & 0x7f));
}

inline Int16s min(Int16s a, Int16s b) { return a < b ? a : b; }

// Converts FP8 values to bfloat16. `count` must be a multiple of 2 * LANES.
inline void widen_all(const Fp8* from, long count, Bf16* to) {
  for (long i = 0; i < count; i += 2 * LANES) {
    Int16s bytes = load_int8s(from + i), magnitude = bytes & 0x7f;
    Int16s normal = (magnitude << 4) + (FP8_EXPONENT_GAP >> 16);
    // For the subnormal codes 1, 2-3 and 4-7, the bfloat16 bits are three linear functions of the
    // code. The smallest of the three is the right one.
    Int16s subnormal =
        min(min((magnitude << 7) + 0x3a80, (magnitude << 6) + 0x3b00), (magnitude << 5) + 0x3b80);
    Int16s bits = (min(subnormal, normal) & (magnitude != 0)) | (bytes & INT16_MIN);
    std::memcpy(to + i, &bits, sizeof bits);
  }
}
