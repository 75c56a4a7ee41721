// The state that all kernels share: the thread pool, the tuning record and scratch memory.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "thread_pool.h"
#include "tuning.h"

constexpr long HUGE_PAGE = 2 << 20;

class Scratch {
 public:
  // The memory is aligned to `granule`, and grows in multiples of it.
  explicit Scratch(long granule) : granule_(granule) {}
  ~Scratch() { std::free(memory_); }

  // Returns a buffer for `count` values. It is valid until the next call.
  template <class Value>
  Value* get(long count) {
    if (long bytes = round_up(count * sizeof(Value), granule_); bytes > bytes_) {
      std::free(memory_);
      memory_ = std::aligned_alloc(granule_, bytes);
      bytes_ = memory_ ? bytes : 0;
      if (!memory_) throw std::bad_alloc();
      if (granule_ == HUGE_PAGE) madvise(memory_, bytes, MADV_HUGEPAGE);
    }
#ifdef __SANITIZE_ADDRESS__
    ASAN_POISON_MEMORY_REGION(memory_, bytes_);
    ASAN_UNPOISON_MEMORY_REGION(memory_, count * sizeof(Value));
#endif
    return static_cast<Value*>(memory_);
  }

 private:
  void* memory_ = nullptr;
  long bytes_ = 0, granule_;
};

struct Context {
  Context(int threads, Tuning tuning, long granule = HUGE_PAGE)
      : pool(threads),
        tuning(tuning),
        scratch(granule),
        extra_scratch(granule),
        gate_scratch(granule),
        panel_scratch(granule),
        lora_scratch(granule) {}

  // Runs tasks that are whole ops. Each calls task(index, context), with a context that has one
  // thread and scratch memory of its own.
  void run_nested(long count, const auto& task) {
    constexpr long SMALL_GRANULE = 64 << 10;  // huge pages for every thread would add up
    while (long(nested_.size()) < pool.threads())
      nested_.push_back(std::make_unique<Context>(1, tuning, SMALL_GRANULE));
    std::atomic<bool> is_out_of_memory = false;
    pool.run(count, [&](long index, TaskInfo info) {
      try {
        task(index, *nested_[info.thread]);
      } catch (const std::bad_alloc&) {
        is_out_of_memory = true;
      }
    });
    if (is_out_of_memory) throw std::bad_alloc();
  }

  ThreadPool pool;
  const Tuning tuning;
  Scratch scratch, extra_scratch, gate_scratch, panel_scratch, lora_scratch;
  long private_tile_bytes = 0;  // the largest size that one thread's PrivateTiles have needed

 private:
  std::vector<std::unique_ptr<Context>> nested_;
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
