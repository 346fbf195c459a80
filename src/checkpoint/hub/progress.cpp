#include "checkpoint/hub/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/log.h"

namespace quire::checkpoint {
namespace {

using namespace std::chrono_literals;

constexpr int kBarWidth = 20;  // keeps the line within 80 columns

std::string bytes(int64_t count) { return log::bytes(static_cast<double>(count)); }

}  // namespace

Progress::Progress(std::string_view subject, int64_t total_bytes)
    : total_(total_bytes), terminal_(::isatty(STDERR_FILENO) != 0) {
  log::info("Downloading {} ({})", subject, bytes(total_));
}

Progress::~Progress() {
  if (terminal_) std::fputs("\33[K", stderr);
}

void Progress::received(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  received_ += bytes;
  const auto now = Clock::now();
  const int64_t done = received_ + skipped_;
  const bool due = terminal_ ? now - shown_at_ >= 100ms : now - shown_at_ >= 5s && done - shown_bytes_ >= total_ / 10;
  if (due || done == total_) show(now);
}

void Progress::skipped(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  skipped_ += bytes;
}

void Progress::show(Clock::time_point now) {
  shown_at_ = now;
  shown_bytes_ = received_ + skipped_;
  const double part = std::clamp(static_cast<double>(shown_bytes_) / static_cast<double>(total_), 0.0, 1.0);
  const double speed = static_cast<double>(received_) / std::chrono::duration<double>(now - start_).count();
  const auto left = static_cast<int64_t>(static_cast<double>(total_ - shown_bytes_) / speed);
  std::string text = fmt::format("{}% of {}, {}/s", static_cast<int>(part * 100), bytes(total_), log::bytes(speed));
  if (left > 0) text += fmt::format(", {}:{:02} left", left / 60, left % 60);
  if (!terminal_) return log::info("Downloaded {}", text);
  // The cursor goes back to the start, so that a log line replaces the bar instead of trailing it.
  const std::string bar(static_cast<size_t>(part * kBarWidth), '#');
  std::fputs(fmt::format("[{:<{}}] {}\33[K\r", bar, kBarWidth, text).c_str(), stderr);
}

}  // namespace quire::checkpoint
