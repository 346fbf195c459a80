#include "app/progress.h"

#include <unistd.h>

#include <cstdio>
#include <string>

#include "base/log.h"

namespace quire {

using namespace std::chrono_literals;

Progress::Progress(size_t total)
    : total_(total), terminal_(::isatty(STDERR_FILENO) != 0), shown_at_(terminal_ ? start_ - 1s : start_) {}

Progress::~Progress() {
  if (terminal_) std::fputs("\33[K", stderr);
}

void Progress::show(size_t done) {
  constexpr size_t kWidth = 30;
  const auto now = Clock::now();
  if (now - shown_at_ < (terminal_ ? 100ms : 10s)) return;
  shown_at_ = now;
  const double rate = static_cast<double>(done) / seconds();
  std::string text = fmt::format("{} of {} requests, {:.1f} a second", done, total_, rate);
  if (done > 0) {
    const auto left = static_cast<int64_t>(static_cast<double>(total_ - done) / rate);
    text += fmt::format(", {}:{:02} left", left / 60, left % 60);
  }
  if (!terminal_) return log::info("Answered {}", text);
  // The cursor goes back to the start, so that a log line replaces the bar instead of trailing it.
  fmt::print(stderr, "[{:<{}}] {}\33[K\r", std::string(done * kWidth / total_, '#'), kWidth, text);
}

}  // namespace quire
