#pragma once

#include <chrono>
#include <cstddef>

namespace quire {

// Counts answered requests: on a terminal as a bar, and otherwise in a log line now and then.
class Progress {
 public:
  explicit Progress(size_t total);
  ~Progress();

  void show(size_t done);
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  size_t total_;
  bool terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_at_;
};

}  // namespace quire
