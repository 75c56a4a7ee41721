// What every kernel works with: threads, and scratch memory.
#pragma once

#include <sys/mman.h>

#include <new>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "pool.h"

constexpr long HUGE_PAGE = 2 << 20;

class Scratch {
 public:
  ~Scratch() { std::free(memory_); }

  // Room for `count` values, until the next call.
  template <class Value>
  Value* take(long count) {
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

struct Workshop {
  explicit Workshop(int threads) : pool(threads) {}

  Pool pool;
  Scratch scratch, more_scratch;
  long tile_bytes = 0;  // the most that OwnTiles have needed
};

// One of the equal parts that an op is run in, with pauses between them.
struct Part {
  long index, count;

  // The first of the things that fall to it, and how many.
  std::pair<long, long> of(long things) const {
    long first = things * index / count;
    return {first, things * (index + 1) / count - first};
  }
};
