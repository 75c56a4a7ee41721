// Threads that share out numbered tasks. They share their cores with the front end, so no thread
// waits for another to wake, and a waiting thread spins only briefly.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <thread>
#include <vector>

#include "errands.h"
#include "vector.h"

#ifdef __AMX_BF16__
#include "amx.h"
#else
struct MatrixUnit {};
#endif

// A number that threads can wait on.
class alignas(64) Signal {
 public:
  uint32_t value() const { return value_; }

  void add(uint32_t amount) {
    value_ += amount;
    if (sleepers_) syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

  // Spins between ops, gives way between steps, and sleeps when there is no next step.
  void wait_while(uint32_t old) {
    using namespace std::chrono;
    auto began = steady_clock::now();
    for (int spins = 1; value_ == old; spins++) {
      _mm_pause();
      if (spins % 32) continue;
      if (auto waited = steady_clock::now() - began; waited > 3ms)
        sleep_while(old);
      else if (waited > 100us)
        std::this_thread::yield();
    }
  }

 private:
  void sleep_while(uint32_t old) {
    sleepers_++;
    while (value_ == old) syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, old, nullptr);
    sleepers_--;
  }

  std::atomic<uint32_t> value_ = 0, sleepers_ = 0;
};

// What a thread sets up to run kernels. Denormal numbers cost some processors 100 cycles each.
struct KernelMode : MatrixUnit {
  unsigned saved = _mm_getcsr();
  KernelMode() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~KernelMode() { _mm_setcsr(saved); }
};

// Which thread has a task. `is_first` is always set on its first of each run, because it reports
// its tasks only when it finds no more, and no run ends before that.
struct Turn {
  int thread;
  bool is_first;
  bool follows = false, leads = false;  // it did the task before; it expects to do the one after
};

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int thread = 1; thread < threads; thread++)
      workers_.emplace_back([=, this] { serve(thread); });
  }

  ~Pool() {
    closing_ = true;
    posted_.add(1);
    for (auto& worker : workers_) worker.join();
  }

  long threads() const { return shares_.size(); }

  void touch_soon(void* address) {
    if (threads() > 1) errands_.add(address);
  }

  // Calls task(0) to task(count - 1), each with its Turn if it takes one. Each thread starts on a
  // run of neighbouring tasks.
  template <class Task>
  void run(long count, const Task& task) {
    if (count == 1) return call<Task>(&task, 0, {0, true});
    const Apart<Task> apart{task};
    for (auto& share : shares_) prefetch<TO_WRITE>(&share, 1);
    prefetch<TO_WRITE>(&posted_, 1);
    for (long thread = 0; thread < threads(); thread++) {
      Share& share = shares_[thread];
      share.task = &apart.task, share.call = call<Task>;
      Range range(ceil_div(count * thread, threads()), ceil_div(count * (thread + 1), threads()));
      share.range.store(range, std::memory_order_release);
    }
    posted_.add(1);
    left_to_workers_ += count - work(0);
    for (uint32_t seen; (seen = finished_.value()) != left_to_workers_;) finished_.wait_while(seen);
  }

  // Calls each(row) for every row, `batch` rows to a task.
  void run_rows(long rows, long batch, const auto& each) {
    run(ceil_div(rows, batch), [&](long index) {
      for (long row = index * batch; row < std::min(rows, (index + 1) * batch); row++) each(row);
    });
  }

 private:
  struct alignas(8) Range {
    uint32_t first, end;
  };
  // One cache line, since each that passes between distant cores takes a quarter of a microsecond.
  struct alignas(CACHE_LINE) Share {
    std::atomic<Range> range;
    const void* task;
    void (*call)(const void*, long, Turn);
  };

  // In lines of its own, which this thread's stack does not keep taking back from the others.
  template <class Task>
  struct alignas(CACHE_LINE) Apart {
    Task task;
  };

  template <class Task>
  static void call(const void* erased, long index, Turn turn) {
    if (turn.is_first) prefetch(erased, sizeof(Task));
    const Task& task = *static_cast<const Task*>(erased);
    if constexpr (std::is_invocable_v<const Task&, long, Turn>)
      task(index, turn);
    else
      task(index);
  }

  void serve(int thread) {
    KernelMode mode;
    for (uint32_t seen = 0; !closing_;) {
      posted_.wait_while(seen);
      seen = posted_.value();
      if (uint32_t done = work(thread)) finished_.add(done);
      if (thread == 1) errands_.run();
    }
  }

  // A thread takes its own share from the front, then the others' from the back, and says how many
  // tasks it did. It reads a share's `task` only once it has taken one, which keeps `run` from
  // returning.
  uint32_t work(int thread) {
    prefetch<TO_WRITE>(&shares_[thread], 1);
    uint32_t done = 0;
    for (long other = 0; other < threads(); other++) {
      Share& share = shares_[(thread + other) % threads()];
      for (Range left = share.range; left.first < left.end;) {
        Range rest = other ? Range(left.first, left.end - 1) : Range(left.first + 1, left.end);
        if (!share.range.compare_exchange_weak(left, rest)) continue;
        Turn turn{thread, !done, !other && done, !other && rest.first < rest.end};
        share.call(share.task, other ? rest.end : left.first, turn);
        done++;
        left = share.range;
      }
    }
    return done;
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::atomic<bool> closing_ = false;
  Signal posted_, finished_;
  Errands errands_;
  uint32_t left_to_workers_ = 0;  // over all runs, as `finished_` counts
};
