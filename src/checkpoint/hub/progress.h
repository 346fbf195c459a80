#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string_view>

namespace quire::checkpoint {

// Shows a download on standard error: as a bar on a terminal, and otherwise as a few log lines. Safe on any thread.
class Progress {
 public:
  Progress(std::string_view subject, int64_t total_bytes);
  ~Progress();

  void received(int64_t bytes);
  // Bytes that were on the disk already, and so say nothing of the speed. Negative when they prove useless.
  void skipped(int64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  void show(Clock::time_point now);

  const int64_t total_;
  const bool terminal_;
  const Clock::time_point start_ = Clock::now();
  std::mutex mutex_;
  int64_t received_ = 0;
  int64_t skipped_ = 0;
  Clock::time_point shown_at_ = start_;
  int64_t shown_bytes_ = 0;
};

}  // namespace quire::checkpoint
