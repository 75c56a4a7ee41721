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

// `count` is a multiple of LANES.
inline void widen_all(const Fp8* from, long count, Bf16* to) {
  using Halves = Bf16 __attribute__((vector_size(2 * LANES)));
  for (long i = 0; i < count; i += LANES) {
    Ints bytes = load_bytes(from + i);
    Floats normal = Floats(((bytes & 0x7f) << 20) + FP8_EXPONENT_GAP);
    Floats small = fma(normal, splat(2), splat(-FP8_LEAST_NORMAL));  // lower just where it is right
    Ints bits = Ints(small < normal ? small : normal) | (bytes & INT32_MIN);
    Halves halves = __builtin_convertvector(bits >> 16, Halves);
    std::memcpy(to + i, &halves, sizeof halves);
  }
}
