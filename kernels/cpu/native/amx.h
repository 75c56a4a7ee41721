// The tile on Intel's matrix unit. Each of its eight registers holds 16 rows of 64 bytes: 0 to 3
// have the sums, 4 and 5 the upper and lower operands, and 6 and 7 the two halves of a panel.
#pragma once

#include "vector.h"

// The registers' shapes belong to a thread, and torch may have left its own.
struct MatrixUnit {
  MatrixUnit() {
    static constexpr struct alignas(CACHE_LINE) {
      uint8_t palette[16] = {1};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } SHAPES;
    _tile_loadconfig(&SHAPES);
  }
  ~MatrixUnit() { _tile_release(); }
};

// Registers are named in the instruction's text. Bytes are signed on the left only.
#define ADD_PRODUCT(Value, sums, left, right) \
  if constexpr (std::is_same_v<Value, Bf16>)  \
    _tile_dpbf16ps(sums, left, right);        \
  else                                        \
    _tile_dpbsud(sums, left, right)

// It writes 16 rows, or 32 if TALL, whatever stale operands those hold. A panel overflows the first
// cache, so the loads pass it by.
template <bool TALL, class Value>
void multiply_in_unit(const Value* a, long steps, const auto& blocks_at, float* out, long stride) {
  _tile_zero(0);
  _tile_zero(1);
  if (TALL) {
    _tile_zero(2);
    _tile_zero(3);
  }
  for (long step = 0; step < steps; step += DEPTH, a += TILE_ROWS * DEPTH * LANES) {
    auto [left, right] = blocks_at(step);
    asm volatile("" ::: "memory");  // GCC does not know that the loads read memory
    _tile_stream_loadd(6, left, CACHE_LINE);
    _tile_stream_loadd(4, a, CACHE_LINE);
    ADD_PRODUCT(Value, 0, 4, 6);
    _tile_stream_loadd(7, right, CACHE_LINE);
    ADD_PRODUCT(Value, 1, 4, 7);
    if (!TALL) continue;
    _tile_stream_loadd(5, a + LANES * DEPTH * LANES, CACHE_LINE);
    ADD_PRODUCT(Value, 2, 5, 6);
    ADD_PRODUCT(Value, 3, 5, 7);
  }
  _tile_stored(0, out, stride * sizeof(float));
  _tile_stored(1, out + LANES, stride * sizeof(float));
  if (!TALL) return;
  _tile_stored(2, out + LANES * stride, stride * sizeof(float));
  _tile_stored(3, out + LANES * stride + LANES, stride * sizeof(float));
}

// out[rows][PANEL] = one tile of operands, times the two blocks that `source(step)` gives.
void multiply_tile(long rows, const auto* a, long steps, const auto& source, float* out,
                   long stride) {
  rows > LANES ? multiply_in_unit<true>(a, steps, source, out, stride)
               : multiply_in_unit<false>(a, steps, source, out, stride);
}
