// A work-stealing thread pool for numbered tasks. Its threads share their cores with the server's
// front end, so an idle thread spins only briefly. An op never waits for a sleeping thread to wake:
// the running threads steal its tasks.
//
// A worker steals only from the threads 1, 2, 4, ... places after it. So a `run` call moves about
// T log T cache lines between T threads, and no queue has more than log T thieves. The calling
// thread looks at every queue.
#pragma once

#include "counter.h"
#include "task_log.h"

// Prepares the calling thread for kernels while it is in scope. Denormal numbers are flushed to
// zero, because each costs some processors about 100 cycles.
struct ThreadSetup : MatrixUnit, FlushDenormals {};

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

  // The number of threads that ops split their work for.
  long threads() const { return task_log.threads ? task_log.threads : queues_.size(); }

  // Calls task(0) to task(count - 1) in parallel, with a TaskInfo if the task accepts one. Each
  // thread starts on a range of consecutive tasks. A task may call `run` only if it is the only
  // one.
  template <class Task>
  void run(long count, const Task& task) {
    if (count == 1) return call<Task>(&task, 0, {0, true});
    const Aligned<Task> aligned{task};
    if (count)
      task_log.threads ? task_log.run(count, call<Task>, &task) : post(count, call<Task>, &aligned);
  }

  // Calls function(row) for every row, with `batch` rows in each task.
  void run_rows(long rows, long batch, const auto& function) {
    run(ceil_div(rows, batch), [&](long index) {
      for (long row = index * batch; row < std::min(rows, (index + 1) * batch); row++)
        function(row);
    });
  }

  TaskLog task_log;

 private:
  using Call = void (*)(const void*, long, TaskInfo);
  struct alignas(8) Range {
    uint32_t first, end;
  };
  // One thread's queue of tasks. It is kept to one cache line, because moving a line between
  // distant cores takes about 0.25 us.
  struct alignas(CACHE_LINE) Queue {
    std::atomic<Range> range;
    const void* task;
    Call call;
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

  void post(long count, Call call, const void* task) {
    long active = std::min<long>(count, queues_.size());
    prefetch<FOR_WRITE>(queues_.data(), active * sizeof(Queue));
    prefetch<FOR_WRITE>(&posted_, 1);
    for (long thread = 0; thread < active; thread++) {
      Queue& queue = queues_[thread];
      queue.task = task, queue.call = call;
      Range range(first_task(thread, active, count), first_task(thread + 1, active, count));
      queue.range.store(range, std::memory_order_release);
    }
    active_.store(active, std::memory_order_relaxed);
    posted_.add(1);
    worker_tasks_ += count - run_tasks(0, active);
    for (uint32_t seen; (seen = finished_.value()) != worker_tasks_;) finished_.wait_while(seen);
  }

  void worker_loop(int thread) {
    ThreadSetup setup;
    for (uint32_t seen = 0; !closing_;) {
      posted_.wait_while(seen);
      seen = posted_.value();
      // A late worker may read the next run's `active_`. That is safe: the caller empties all
      // queues.
      long active = active_.load(std::memory_order_relaxed);
      if (uint32_t done = thread < active ? run_tasks(thread, active) : 0) finished_.add(done);
    }
  }

  // Runs tasks from the front of this thread's queue, then steals from the back of others. Returns
  // the number of tasks that it ran.
  //
  // A queue's `task` is read only after a task has been claimed, when `post` cannot have returned.
  // All the tasks are of one run, because `post` waits for the number that this function returns.
  uint32_t run_tasks(int thread, long active) {
    auto next_offset = [=](long offset) { return thread && offset ? 2 * offset : offset + 1; };
    auto queue_at = [=, this](long offset) -> Queue& {
      return queues_[thread + offset - (thread + offset < active ? 0 : active)];
    };
    prefetch<FOR_WRITE>(&queues_[thread], 1);
    uint32_t done = 0;
    for (long offset = 0; offset < active; offset = next_offset(offset)) {
      for (long later = 2; offset == 1 && later < active; later = next_offset(later))
        prefetch(&queue_at(later), 1);
      Queue& queue = queue_at(offset);
      for (Range range = queue.range; range.first < range.end;) {
        Range rest = offset ? Range(range.first, range.end - 1) : Range(range.first + 1, range.end);
        if (!queue.range.compare_exchange_weak(range, rest)) continue;
        TaskInfo info{thread, !done, !offset && done, !offset && rest.first < rest.end};
        queue.call(queue.task, offset ? rest.end : range.first, info);
        done++;
        range = queue.range;
      }
    }
    return done;
  }

  std::vector<Queue> queues_;
  std::vector<std::thread> workers_;
  std::atomic<bool> closing_ = false;
  alignas(CACHE_LINE) Counter posted_;
  std::atomic<uint32_t> active_ = 0;  // the threads that have tasks; it shares the line of posted_
  alignas(CACHE_LINE) Counter finished_;
  // Tasks that workers took in all runs so far; `finished_` counts up to it.
  alignas(CACHE_LINE) uint32_t worker_tasks_ = 0;
};
