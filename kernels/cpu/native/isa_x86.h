// The instructions that all x86 variants share. It is included after vector_types.h.
#pragma once

#include <cpuid.h>
#include <immintrin.h>

#define HAS_INT16_DOT 1
#define HAS_LANE_PRODUCTS 0

// An FP8 value's bits, moved into a float16, stand for the value divided by this.
constexpr float FP8_LOAD_DIVISOR = 256;

inline Ints nibbles_of(Ints words, bool high) { return words >> 4 * high & 0x0f0f0f0f; }
inline Floats from_sixteenths(Ints x) { return to_floats(x) * (1.f / 16); }

// This uses assembly because GCC removes calls of a function that only contains __builtin_prefetch.
template <Hint HINT>
inline void prefetch_line(const char* line) {
  if constexpr (HINT == TO_L1) asm volatile("prefetcht0 %a0" ::"p"(line));
  if constexpr (HINT == TO_L2) asm volatile("prefetcht1 %a0" ::"p"(line));
  if constexpr (HINT == FOR_WRITE) asm volatile("prefetchw %a0" ::"p"(line));
  if constexpr (HINT == NON_TEMPORAL) asm volatile("prefetchnta %a0" ::"p"(line));
}

// Tells the processor that this thread is in a spin loop.
inline void spin_pause() { _mm_pause(); }

// Makes this thread treat denormal numbers as zero while it is in scope.
struct FlushDenormals {
  unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved); }
};

#if !HAS_AMX
// Sets up this thread's matrix unit while it is in scope. Only AMX has one.
struct MatrixUnit {};
#endif

// Writes the CPUID vendor string, of 12 characters, and returns the CPUID family.
inline long read_processor(char* vendor) {
  unsigned signature, unused[3], name[3];
  __cpuid(0, unused[0], name[0], name[2], name[1]);
  std::memcpy(vendor, name, sizeof name);
  __cpuid(1, signature, unused[0], unused[1], unused[2]);
  long family = signature >> 8 & 0xf, extended_family = signature >> 20 & 0xff;
  return family == 0xf ? family + extended_family : family;
}
