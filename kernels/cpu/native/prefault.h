// Faults memory in before its first use. In a virtual machine, faulting a huge page takes
// milliseconds. A fault inside a task delays the whole op, so one worker takes the faults between
// tasks, while the other threads continue.
#pragma once

#include <sys/mman.h>

#include <atomic>

#include "vector.h"

// A queue of addresses to fault in, with one producer thread and one consumer thread.
class alignas(CACHE_LINE) PrefaultQueue {
 public:
  void add(void* address) {
    if (added_ - done_ == CAPACITY) return;
    pages_[added_ % CAPACITY] = (char*)address - size_t(address) % PAGE;
    added_++;
  }

  // Faults the queued pages in without changing their contents. Errors are ignored: madvise only
  // fails if the memory has been freed, or before Linux 5.14.
  void run() {
    for (; done_ != added_; done_++) madvise(pages_[done_ % CAPACITY], PAGE, POPULATE_WRITE);
  }

 private:
  static constexpr size_t CAPACITY = 256, PAGE = 4096;
  static constexpr int POPULATE_WRITE = 23;
  std::atomic<size_t> added_ = 0, done_ = 0;
  char* pages_[CAPACITY];
};
