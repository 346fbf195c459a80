#include "base/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <utility>

#include "base/error.h"
#include "base/math.h"

namespace quire {
namespace {

// Returns once `value` is no longer `old`.
template <class T>
void await_change(const std::atomic<T>& value, T old) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (value.load() == old) {
    if (std::chrono::steady_clock::now() > deadline) value.wait(old);
  }
}

// Cores' worth of time that the cgroup allows, or 0 for no limit.
int64_t quota_cores() {
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream v2("/sys/fs/cgroup/cpu.max"); v2) {
    v2 >> quota >> period;
  } else {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : 0;
}

}  // namespace

int available_cores() {
  cpu_set_t mask;
  int64_t cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : 0;
  if (cores == 0) cores = std::max(1U, std::thread::hardware_concurrency());
  const int64_t quota = quota_cores();
  return static_cast<int>(quota > 0 ? std::min(cores, quota) : cores);
}

int ThreadPool::Share::claim(bool first) {
  for (Run old = run.load(); old.begin < old.end;) {
    if (run.compare_exchange_weak(old, first ? Run{old.begin + 1, old.end} : Run{old.begin, old.end - 1})) {
      return first ? old.begin : old.end - 1;
    }
  }
  return -1;
}

ThreadPool::ThreadPool(int size) : shares_(std::max(size, 1)) {
  for (int worker = 1; worker < size; ++worker) threads_.emplace_back([this, worker] { serve(worker); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
}

void ThreadPool::for_each(int64_t count, Task task) {
  if (count <= 1 || threads_.empty()) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  QUIRE_CHECK(std::in_range<int32_t>(count));
  task_ = &task;
  unfinished_ = static_cast<int>(count);
  const auto start = [&](int worker) { return static_cast<int32_t>(ceil_div(count * worker, size())); };
  for (int worker = 0; worker < size(); ++worker) {
    shares_[worker].run.store({start(worker), start(worker + 1)}, std::memory_order_release);
  }
  ++generation_;
  generation_.notify_all();
  take_tasks(0);
  for (int left = unfinished_; left != 0; left = unfinished_) await_change(unfinished_, left);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::serve(int worker) {
  for (uint32_t seen = 0;;) {
    await_change(generation_, seen);
    seen = generation_;
    if (stopping_) return;
    take_tasks(worker);
  }
}

void ThreadPool::take_tasks(int worker) {
  int finished = 0;
  for (int turn = 0; turn < size(); ++turn) {
    Share& share = shares_[(worker + turn) % size()];
    for (int index = share.claim(turn == 0); index >= 0; index = share.claim(turn == 0), ++finished) {
      try {
        (*task_)(index, worker);
      } catch (...) {
        const std::scoped_lock lock(error_mutex_);
        if (!error_) error_ = std::current_exception();
      }
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

}  // namespace quire
