// Vector types, and the operations that are the same for every instruction set.
//
// An isa_*.h header defines LANES, the number of floats in a vector, and then includes this file.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Int16s = int16_t __attribute__((vector_size(4 * LANES)));
using ByteTable = int8_t[16];
using Bf16 = uint16_t;

constexpr int PANEL = 2 * LANES;  // the number of columns of a tile
constexpr long CACHE_LINE = 64;
constexpr float LOG2_E = 1.44269504f;
// Adding this to a float x rounds x to an integer, and leaves that in the low bits of the sum.
constexpr float ROUNDING_BIAS = 3 << 22;

// Where a prefetch puts its cache line.
enum Hint {
  TO_L1,
  TO_L2,
  FOR_WRITE,     // takes ownership early, so that later stores do not wait for other cores
  NON_TEMPORAL,  // bypasses the L3 cache on AMD; Intel treats this hint differently
};

constexpr long ceil_div(long count, long step) { return (count + step - 1) / step; }
constexpr long round_up(long count, long step) { return ceil_div(count, step) * step; }

// Keeps the compiler from carrying values of memory in registers across this point.
[[gnu::always_inline]] inline void compiler_barrier() { asm volatile("" ::: "memory"); }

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

inline Ints lane_indices() {
  static constexpr int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(indices);
}

// Returns a mask that is all ones in the first `count` lanes.
inline Ints first_lanes(long count) { return lane_indices() < int32_t(count); }

// Stores the low 16 bits of each lane.
inline void store_low_int16s(int16_t* to, Ints x) {
  using Terms = int16_t __attribute__((vector_size(2 * LANES)));
  Terms terms = __builtin_convertvector(x, Terms);
  std::memcpy(to, &terms, sizeof terms);
}

// Rounds each lane to the nearest int16, and stores it.
inline void store_rounded(int16_t* to, Floats x) { store_low_int16s(to, Ints(x + ROUNDING_BIAS)); }
