// How an op's work is numbered as tasks, and what a task is told about its thread.
#pragma once

#include <chrono>
#include <utility>
#include <vector>

#include "vector.h"

// An op that can choose its tasks' size makes at least this many for each thread, so that stealing
// can even them out.
constexpr long TASKS_PER_THREAD = 4;

using Clock = std::chrono::steady_clock;

struct TaskInfo {
  int thread;
  bool is_first;  // whether this is the thread's first task in this `run` call
  // Whether this thread ran the previous task, and whether it is likely to run the next one.
  bool ran_previous = false, expects_next = false;
  Clock::time_point* setup_end = nullptr;  // only set while tasks are logged

  // Marks the task's work so far as setup, which every thread repeats.
  void end_setup() const {
    if (setup_end) *setup_end = Clock::now();
  }
};

// Returns the first of the consecutive tasks that a thread starts with.
constexpr long first_task(long thread, long threads, long count) {
  return ceil_div(count * thread, threads);
}

// Returns how many bands of rows a product has. Each band and panel is a task. A band's operands
// take at most `band_bytes`. A narrow layer has more bands if the threads need more tasks, but
// since each band reads the weights again, those are at least a few tiles tall.
inline long count_bands(long threads, long tiles, long panels, long operand_bytes,
                        long band_bytes) {
  constexpr long MIN_TILES = 4;
  long for_threads = std::min(tiles / MIN_TILES, ceil_div(2 * TASKS_PER_THREAD * threads, panels));
  return std::min(tiles, std::max(ceil_div(operand_bytes, band_bytes), for_threads));
}

// Numbers the tasks of several items, which may each have any number of them.
class RaggedTasks {
 public:
  RaggedTasks(const auto& items, auto count_of) {
    starts_.reserve(items.size() + 1);
    starts_.push_back(0);
    for (const auto& item : items) starts_.push_back(starts_.back() + count_of(item));
  }

  long count() const { return starts_.back(); }
  long first_of(long item) const { return starts_[item]; }

  // Returns a task's item, and its index among that item's tasks.
  std::pair<long, long> locate(long task) const {
    long item = std::upper_bound(starts_.begin(), starts_.end(), task) - starts_.begin() - 1;
    return {item, task - starts_[item]};
  }

 private:
  std::vector<long> starts_;
};
