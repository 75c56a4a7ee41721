// A work-stealing thread pool for numbered tasks. Its threads share their cores with the server's
// front end, so an idle thread spins only briefly. An op never waits for a sleeping thread to wake:
// the running threads steal its tasks.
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

// An atomic counter that threads can wait on.
class alignas(64) Counter {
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

// Prepares the calling thread for kernels while it is in scope. Denormal numbers are flushed to
// zero, because each costs some processors about 100 cycles.
struct ThreadSetup : MatrixUnit, FlushDenormals {};

// Tells a task which thread runs it. `is_first` is set on a thread's first task in each `run` call.
// One run_tasks call cannot take tasks from two `run` calls, because `run` waits for the workers'
// counts of finished tasks, which they report only after run_tasks returns.
struct TaskInfo {
  int thread;
  bool is_first;
  // Whether this thread ran the previous task, and whether it is likely to run the next one.
  bool ran_previous = false, expects_next = false;
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : queues_(threads) {
    for (int thread = 1; thread < threads; thread++)
      workers_.emplace_back([=, this] { worker_loop(thread); });
  }

  ~ThreadPool() {
    closing_ = true;
    posted_.add(1);
    for (auto& worker : workers_) worker.join();
  }

  long threads() const { return queues_.size(); }

  // Calls task(0) to task(count - 1) in parallel, with a TaskInfo if the task accepts one. Each
  // thread starts on a range of consecutive tasks.
  template <class Task>
  void run(long count, const Task& task) {
    if (count == 1) return call<Task>(&task, 0, {0, true});
    const Aligned<Task> aligned{task};
    for (auto& queue : queues_) prefetch<FOR_WRITE>(&queue, 1);
    prefetch<FOR_WRITE>(&posted_, 1);
    for (long thread = 0; thread < threads(); thread++) {
      Queue& queue = queues_[thread];
      queue.task = &aligned.task, queue.call = call<Task>;
      Range range(ceil_div(count * thread, threads()), ceil_div(count * (thread + 1), threads()));
      queue.range.store(range, std::memory_order_release);
    }
    posted_.add(1);
    worker_tasks_ += count - run_tasks(0);
    for (uint32_t seen; (seen = finished_.value()) != worker_tasks_;) finished_.wait_while(seen);
  }

  // Calls function(row) for every row, with `batch` rows in each task.
  void run_rows(long rows, long batch, const auto& function) {
    run(ceil_div(rows, batch), [&](long index) {
      for (long row = index * batch; row < std::min(rows, (index + 1) * batch); row++)
        function(row);
    });
  }

 private:
  struct alignas(8) Range {
    uint32_t first, end;
  };
  // One thread's queue of tasks. It is kept to one cache line, because moving a line between
  // distant cores takes about 0.25 us.
  struct alignas(CACHE_LINE) Queue {
    std::atomic<Range> range;
    const void* task;
    void (*call)(const void*, long, TaskInfo);
  };

  // A copy of a task in cache lines of its own. If the task shared a line with other stack data,
  // the caller's writes would keep invalidating it in the workers' caches.
  template <class Task>
  struct alignas(CACHE_LINE) Aligned {
    Task task;
  };

  template <class Task>
  static void call(const void* erased, long index, TaskInfo info) {
    if (info.is_first) prefetch(erased, sizeof(Task));
    const Task& task = *static_cast<const Task*>(erased);
    if constexpr (std::is_invocable_v<const Task&, long, TaskInfo>)
      task(index, info);
    else
      task(index);
  }

  void worker_loop(int thread) {
    ThreadSetup setup;
    for (uint32_t seen = 0; !closing_;) {
      posted_.wait_while(seen);
      seen = posted_.value();
      if (uint32_t done = run_tasks(thread)) finished_.add(done);
    }
  }

  // Runs tasks from the front of this thread's queue, then steals from the back of the others.
  // Returns the number of tasks that it ran. A queue's `task` is read only after a task has been
  // claimed, when `run` cannot yet have returned.
  uint32_t run_tasks(int thread) {
    prefetch<FOR_WRITE>(&queues_[thread], 1);
    uint32_t done = 0;
    for (long other = 0; other < threads(); other++) {
      Queue& queue = queues_[(thread + other) % threads()];
      for (Range range = queue.range; range.first < range.end;) {
        Range rest = other ? Range(range.first, range.end - 1) : Range(range.first + 1, range.end);
        if (!queue.range.compare_exchange_weak(range, rest)) continue;
        TaskInfo info{thread, !done, !other && done, !other && rest.first < rest.end};
        queue.call(queue.task, other ? rest.end : range.first, info);
        done++;
        range = queue.range;
      }
    }
    return done;
  }

  std::vector<Queue> queues_;
  std::vector<std::thread> workers_;
  std::atomic<bool> closing_ = false;
  Counter posted_, finished_;
  // Tasks that workers took in all runs so far; `finished_` counts up to it.
  uint32_t worker_tasks_ = 0;
};
