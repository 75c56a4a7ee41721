// The operations for Intel AMX: those of AVX-512, and a matmul micro-kernel on the tile registers.
//
// Each of the eight tile registers holds 16 rows of 64 bytes. Registers 0 to 3 hold the sums, 4 and
// 5 the upper and lower operand rows, and 6 and 7 the two halves of a panel.
#pragma once

#define HAS_AMX 1

constexpr int TILE_ROWS = 32, DEPTH = 2;
constexpr bool PREFETCH_ACROSS_PAGES = false;  // the weights' layout already reads 16 streams

#include "isa_avx512.h"

// Returns whether any lane is greater than `limit`.
inline bool any_above(Floats x, float limit) {
  return _mm512_cmp_ps_mask(x, splat(limit), _CMP_GT_OQ);
}

// Configures the tile registers while it is in scope. The configuration belongs to the thread, and
// torch may have set a different one.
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

// This is a macro because the intrinsics need register numbers as literals.
#define ADD_PRODUCT(Value, sums, left, right) \
  if constexpr (std::is_same_v<Value, Bf16>)  \
    _tile_dpbf16ps(sums, left, right);        \
  else                                        \
    _tile_dpbssd(sums, left, right)

struct TileOptions {
  long stride;      // bytes between the rows of a block
  bool accumulate;  // whether to add to the values in `out`
};

// Computes out[rows][PANEL]: one tile of operands times the two blocks that `blocks_at(step)`
// returns. `rows` is rounded up to 16 or 32, and the extra rows' results are garbage. `overlapped`
// is called after every DEPTH steps, to give the idle vector units work while AMX multiplies.
template <class Value>
[[gnu::always_inline]] inline void multiply_tile(long rows, const Value* a, long steps,
                                                 TileOptions options, const auto& blocks_at,
                                                 const auto& overlapped, void* out) {
  constexpr long ROW = PANEL * sizeof(float);
  char *upper = static_cast<char*>(out), *lower = upper + LANES * ROW;
  bool has_lower = rows > LANES;
  compiler_barrier();  // GCC does not know that tile loads read memory
  if (options.accumulate) {
    _tile_loadd(0, upper, ROW);
    _tile_loadd(1, upper + CACHE_LINE, ROW);
    if (has_lower) _tile_loadd(2, lower, ROW);
    if (has_lower) _tile_loadd(3, lower + CACHE_LINE, ROW);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (long step = 0; step < steps; step += DEPTH, a += TILE_ROWS * DEPTH * LANES) {
    auto [left, right] = blocks_at(step);
    _tile_stream_loadd(6, left, options.stride);  // a panel would overflow the L1 cache
    _tile_loadd(4, a, CACHE_LINE);
    ADD_PRODUCT(Value, 0, 4, 6);
    _tile_stream_loadd(7, right, options.stride);
    ADD_PRODUCT(Value, 1, 4, 7);
    if (has_lower) {
      _tile_loadd(5, a + LANES * DEPTH * LANES, CACHE_LINE);
      ADD_PRODUCT(Value, 2, 5, 6);
      ADD_PRODUCT(Value, 3, 5, 7);
    }
    overlapped();
  }
  _tile_stored(0, upper, ROW);
  _tile_stored(1, upper + CACHE_LINE, ROW);
  if (has_lower) _tile_stored(2, lower, ROW);
  if (has_lower) _tile_stored(3, lower + CACHE_LINE, ROW);
}

// Multiplies whatever the tile registers hold, without touching memory, to measure the peak rate.
inline void multiply_tile_registers() {
  _tile_dpbf16ps(0, 4, 6);
  _tile_dpbf16ps(1, 4, 7);
  _tile_dpbf16ps(2, 5, 6);
  _tile_dpbf16ps(3, 5, 7);
}
