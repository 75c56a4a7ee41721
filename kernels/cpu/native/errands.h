// Memory that is touched before its use. A fresh huge page takes a virtual machine milliseconds.
// Within a task, that holds up every thread; between tasks, the others go on.
#pragma once

#include <sys/mman.h>

#include <atomic>

#include "vector.h"

// One thread adds them, and one other runs them.
class alignas(CACHE_LINE) Errands {
 public:
  void add(void* address) {
    if (asked_ - done_ == MOST) return;
    pages_[asked_ % MOST] = (char*)address - size_t(address) % PAGE;
    asked_++;
  }

  // It changes no byte, and only fails if the memory has been freed since, or before Linux 5.14.
  void run() {
    for (; done_ != asked_; done_++) madvise(pages_[done_ % MOST], PAGE, POPULATE_WRITE);
  }

 private:
  static constexpr size_t MOST = 256, PAGE = 4096;
  static constexpr int POPULATE_WRITE = 23;
  std::atomic<size_t> asked_ = 0, done_ = 0;
  char* pages_[MOST];
};
