#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/function_ref.h"

namespace quire {

// The cores that this process may use: its affinity mask, cut down to its container's CPU quota.
int available_cores();

// Fork and join for loops. Idle workers spin briefly, since a model's ops follow each other within microseconds, and
// then sleep.
class ThreadPool {
 public:
  using Task = FunctionRef<void(int64_t index, int worker)>;

  // The caller of `for_each` counts as one of the `size` workers.
  explicit ThreadPool(int size);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Runs `task` for every index below `count`, and returns when all have ended; rethrows the first exception. No two
  // running tasks share a `worker` number. One caller at a time, and not from inside a task.
  //
  // Each worker goes in order through its own run of indices, so what a task prefetches for the next index usually
  // lands in the right core. Then it helps the others, from the ends of their runs.
  void for_each(int64_t count, Task task);

 private:
  // A worker's unclaimed indices, in a cache line of their own.
  struct alignas(64) Share {
    struct alignas(8) Run {
      int32_t begin;
      int32_t end;
    };
    std::atomic<Run> run;

    int claim(bool first);  // the first index or the last; -1 if none is left
  };

  void serve(int worker);
  void take_tasks(int worker);

  // The loop in hand. The caller waits for tasks, never for workers, so one that the system has put aside delays
  // nobody. A worker reads `task_` only after it has claimed an index, which keeps the loop from ending.
  const Task* task_ = nullptr;
  std::vector<Share> shares_;
  std::atomic<int> unfinished_{0};
  std::atomic<uint32_t> generation_{0};
  std::atomic<bool> stopping_{false};
  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::vector<std::jthread> threads_;
};

}  // namespace quire
