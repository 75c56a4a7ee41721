// The tile on Intel's matrix unit. Each of its eight registers holds 16 rows of 64 bytes: 0 to 3
// have the sums, 4 and 5 the upper and lower operands, and 6 and 7 the two halves of a panel.
#pragma once

#include "layout.h"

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

// A register's number is part of the instruction's text.
#define ADD_PRODUCT(Value, sums, left, right) \
  if constexpr (std::is_same_v<Value, Bf16>)  \
    _tile_dpbf16ps(sums, left, right);        \
  else                                        \
    _tile_dpbssd(sums, left, right)

struct TileOptions {
  long stride;  // in bytes, between the rows of a block
  bool adds;    // to what `out` holds
};

// out[rows][PANEL] = one tile of operands, times the two blocks that `blocks_at(step)` gives.
// It takes 16 rows or 32, whatever stale operands those hold. The vector units are free while it
// multiplies, so it calls `meanwhile` at each turn.
template <class Value>
[[gnu::always_inline]] inline void multiply_tile(long rows, const Value* a, long steps,
                                                 TileOptions options, const auto& blocks_at,
                                                 const auto& meanwhile, void* out) {
  constexpr long ROW = PANEL * sizeof(float);
  char *upper = static_cast<char*>(out), *lower = upper + LANES * ROW;
  bool tall = rows > LANES;
  asm volatile("" ::: "memory");  // GCC does not know that the loads read memory
  if (options.adds) {
    _tile_loadd(0, upper, ROW);
    _tile_loadd(1, upper + CACHE_LINE, ROW);
    if (tall) _tile_loadd(2, lower, ROW);
    if (tall) _tile_loadd(3, lower + CACHE_LINE, ROW);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (long step = 0; step < steps; step += DEPTH, a += TILE_ROWS * DEPTH * LANES) {
    auto [left, right] = blocks_at(step);
    _tile_stream_loadd(6, left, options.stride);  // a panel would overflow the first cache
    _tile_loadd(4, a, CACHE_LINE);
    ADD_PRODUCT(Value, 0, 4, 6);
    _tile_stream_loadd(7, right, options.stride);
    ADD_PRODUCT(Value, 1, 4, 7);
    if (tall) {
      _tile_loadd(5, a + LANES * DEPTH * LANES, CACHE_LINE);
      ADD_PRODUCT(Value, 2, 5, 6);
      ADD_PRODUCT(Value, 3, 5, 7);
    }
    meanwhile();
  }
  _tile_stored(0, upper, ROW);
  _tile_stored(1, upper + CACHE_LINE, ROW);
  if (tall) _tile_stored(2, lower, ROW);
  if (tall) _tile_stored(3, lower + CACHE_LINE, ROW);
}
