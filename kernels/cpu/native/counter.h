// An atomic counter that threads can wait on.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <thread>

#include "vector.h"

// All accesses are sequentially consistent. So `add` publishes the caller's earlier writes, and
// either `add` sees a sleeper or the sleeper sees the new value, also on ARM.
class Counter {
 public:
  uint32_t value() const { return value_; }

  void add(uint32_t amount) {
    value_ += amount;
    if (sleepers_) syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

  // Waits until the value differs from `old`. It spins for 100 us (the gap between ops), yields for
  // 3 ms (the gap between steps), and then sleeps.
  void wait_while(uint32_t old) {
    using namespace std::chrono;
    auto began = steady_clock::now();
    for (int spins = 1; value_ == old; spins++) {
      spin_pause();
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
