#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "backend/backend.h"

namespace quire::test {

// False once a kernel's fault has broken the device for this process.
bool responds(Backend& backend);

// Prints a line at once, so that it survives a crash.
void say(const std::string& line);

// Names a case that has run for long, since a kernel that hangs says nothing itself.
class Watchdog {
 public:
  Watchdog();

  void begin(std::string name);

 private:
  std::mutex mutex_;
  std::condition_variable_any sleep_;
  std::string name_;
  int seconds_ = 0;
  std::jthread thread_;
};

}  // namespace quire::test
