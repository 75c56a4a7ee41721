// The state that all kernels share: the thread pool, the tuning record and scratch memory.
#pragma once

#include <sys/mman.h>

#include <new>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "thread_pool.h"
#include "tuning.h"

constexpr long HUGE_PAGE = 2 << 20;

class Scratch {
 public:
  ~Scratch() { std::free(memory_); }

  // Returns a buffer for `count` values. It is valid until the next call.
  template <class Value>
  Value* get(long count) {
    if (long bytes = round_up(count * sizeof(Value), HUGE_PAGE); bytes > bytes_) {
      std::free(memory_);
      memory_ = std::aligned_alloc(HUGE_PAGE, bytes);
      bytes_ = memory_ ? bytes : 0;
      if (!memory_) throw std::bad_alloc();
      madvise(memory_, bytes, MADV_HUGEPAGE);
    }
#ifdef __SANITIZE_ADDRESS__
    ASAN_POISON_MEMORY_REGION(memory_, bytes_);
    ASAN_UNPOISON_MEMORY_REGION(memory_, count * sizeof(Value));
#endif
    return static_cast<Value*>(memory_);
  }

 private:
  void* memory_ = nullptr;
  long bytes_ = 0;
};

struct Context {
  Context(int threads, Tuning tuning) : pool(threads), tuning(tuning) {}

  ThreadPool pool;
  const Tuning tuning;
  Scratch scratch, extra_scratch, gate_scratch, panel_scratch, lora_scratch;
  long private_tile_bytes = 0;  // the largest size that one thread's PrivateTiles have needed
};

// A task of a light op takes about this many values. Fewer take less time than handing them over.
constexpr long VALUES_PER_TASK = 16 << 10;

// Calls function(row) for each row, in parallel if the rows have enough values.
void for_each_row(Context& ctx, long rows, long width, const auto& function) {
  ctx.pool.run_rows(rows, ceil_div(VALUES_PER_TASK, width), function);
}

// One of the equal parts that a resumable op is split into. Other graphs may run between parts.
struct Part {
  long index, count;

  // Returns the first item of this part, and its number of items.
  std::pair<long, long> range(long items) const {
    long first = items * index / count;
    return {first, items * (index + 1) / count - first};
  }
};
