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

  // Calls task(0) to task(count - 1). Each thread starts on a run of neighbouring tasks.
  template <class Task>
  void run(long count, const Task& task) {
    if (count == 1) return task(0);
    task_ = &task;
    call_ = [](const void* task, long index) { (*static_cast<const Task*>(task))(index); };
    uint32_t target = finished_.value() + count;
    long threads = shares_.size();
    for (long thread = 0; thread < threads; thread++) {
      Range range(ceil_div(count * thread, threads), ceil_div(count * (thread + 1), threads));
      shares_[thread].range.store(range, std::memory_order_release);
    }
    posted_.add(1);
    work(0);
    for (uint32_t seen; (seen = finished_.value()) != target;) finished_.wait_while(seen);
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
  struct alignas(64) Share {
    std::atomic<Range> range;
  };

  void serve(int thread) {
    KernelMode mode;
    for (uint32_t seen = 0; !closing_;) {
      posted_.wait_while(seen);
      seen = posted_.value();
      work(thread);
    }
  }

  // A thread takes its own share from the front, then the others' from the back. It reads `task_`
  // only while it holds a task, which keeps `run` from returning.
  void work(int thread) {
    uint32_t done = 0;
    for (size_t turn = 0; turn < shares_.size(); turn++) {
      auto& share = shares_[(thread + turn) % shares_.size()].range;
      for (Range left = share; left.first < left.end;) {
        Range rest = turn ? Range(left.first, left.end - 1) : Range(left.first + 1, left.end);
        if (!share.compare_exchange_weak(left, rest)) continue;
        call_(task_, turn ? rest.end : left.first);
        done++;
        left = share;
      }
    }
    if (done) finished_.add(done);
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* task_;
  void (*call_)(const void*, long);
  std::atomic<bool> closing_ = false;
  Signal posted_, finished_;
};
