#include "selftest/watchdog.h"

#include <chrono>
#include <cstdio>
#include <utility>

#include "base/error.h"

namespace quire::test {

bool responds(Backend& backend) {
  try {
    const auto fence = backend.make_fence();
    fence->record();
    fence->wait();
    return true;
  } catch (const Error&) {
    return false;
  }
}

void say(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

Watchdog::Watchdog()
    : thread_([this](const std::stop_token& stop) {
        constexpr int kPatience = 15;
        std::unique_lock lock(mutex_);
        while (!sleep_.wait_for(lock, stop, std::chrono::seconds(1), [&] { return stop.stop_requested(); })) {
          if (++seconds_ == kPatience) say(fmt::format("still running after {} s: {}", kPatience, name_));
        }
      }) {}

void Watchdog::begin(std::string name) {
  const std::scoped_lock lock(mutex_);
  name_ = std::move(name);
  seconds_ = 0;
}

}  // namespace quire::test
