// Times an op's tasks one by one, as they would be split for some number of threads. balance.py
// works out from the log how evenly that many threads would share them.
#pragma once

#include "tasks.h"

struct TaskLog {
  long threads = 0;  // 0 unless an op is being logged
  // For each `run` call: its number of tasks, the mean setup time of a thread, and each task's
  // time without setup. Times are in nanoseconds.
  std::vector<long> entries;

  // Runs all tasks on the calling thread, each with the TaskInfo that it gets if none is stolen.
  [[gnu::noinline]] void run(long count, void (*call)(const void*, long, TaskInfo),
                             const void* task) {
    long active = std::min(threads, count), header = entries.size();
    entries.resize(header + 2 + count);
    Clock::duration setup{};
    Clock::time_point began = Clock::now();
    for (int thread = 0; thread < active; thread++) {
      long first = first_task(thread, active, count), end = first_task(thread + 1, active, count);
      for (long index = first; index < end; index++) {
        Clock::time_point setup_end = began;
        call(task, index, {thread, index == first, index > first, index + 1 < end, &setup_end});
        setup += setup_end - began;
        began = Clock::now();
        entries[header + 2 + index] = (began - setup_end) / std::chrono::nanoseconds(1);
      }
    }
    entries[header] = count, entries[header + 1] = setup / std::chrono::nanoseconds(active);
  }
};
