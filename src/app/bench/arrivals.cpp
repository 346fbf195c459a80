#include "app/bench/arrivals.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <random>
#include <system_error>
#include <thread>

#include "app/progress.h"
#include "base/error.h"

namespace quire::bench {
namespace {

// A request holds its thread until it ends. Threads are made as they are needed, and used again.
class Senders {
 public:
  Senders(size_t most, FunctionRef<void(size_t, double)> send) : most_(most), send_(send) {}

  ~Senders() {
    {
      const std::lock_guard lock(mutex_);
      closed_ = true;
    }
    work_.notify_all();
  }

  void release() {
    std::unique_lock lock(mutex_);
    arrived_.push_back(now());
    const size_t open = arrived_.size() - ended_;
    lock.unlock();
    work_.notify_one();
    try {
      if (threads_.size() < std::min(open, most_)) threads_.emplace_back([this] { serve(); });
    } catch (const std::system_error& error) {
      fail("cannot keep {} requests open ({}); --max-concurrency sets a bound", open, error.what());
    }
  }

  // Waits until `total` have ended or the time is up, and returns how many have.
  size_t wait(size_t total, double seconds) {
    std::unique_lock lock(mutex_);
    done_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return ended_ == total; });
    return ended_;
  }

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);; ++ended_, done_.notify_one()) {
      work_.wait(lock, [&] { return closed_ || started_ < arrived_.size(); });
      if (closed_) return;
      const size_t index = started_++;
      const double arrived = arrived_[index];
      lock.unlock();
      send_(index, arrived);
      lock.lock();
    }
  }

  size_t most_;
  FunctionRef<void(size_t, double)> send_;
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  std::vector<double> arrived_;
  size_t started_ = 0;
  size_t ended_ = 0;
  bool closed_ = false;
  std::vector<std::jthread> threads_;  // last, so that they end before the rest
};

}  // namespace

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

std::vector<double> arrival_times(size_t count, double rate, double burstiness, uint64_t seed) {
  std::vector<double> times(count, 1);
  if (std::isfinite(burstiness)) {
    std::mt19937_64 random(seed);
    std::gamma_distribution<double> gap(burstiness);
    for (double& time : times) time = gap(random);
  }
  std::partial_sum(times.begin(), times.end(), times.begin());
  const double last = times.empty() ? 0 : times.back();
  for (double& time : times) time = (last > 0 ? time / last : 1) * count / rate;
  return times;
}

double send_all(std::span<const double> arrivals, size_t most, bool show_progress,
                FunctionRef<void(size_t, double)> send) {
  constexpr double kRedrawSeconds = 0.1;
  Senders senders(most, send);
  Progress progress(arrivals.size());
  for (size_t next = 0, ended = 0; ended < arrivals.size();) {
    for (; next < arrivals.size() && arrivals[next] <= progress.seconds(); ++next) senders.release();
    const double until_next = next < arrivals.size() ? arrivals[next] - progress.seconds() : kRedrawSeconds;
    ended = senders.wait(arrivals.size(), std::min(until_next, kRedrawSeconds));
    if (show_progress) progress.show(ended);
  }
  return progress.seconds();
}

}  // namespace quire::bench
