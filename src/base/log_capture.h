#pragma once

#include <string>
#include <vector>

#include "base/log.h"

namespace quire::log {

// While it lives, the lines from `info` up to `highest` come here in place of the log, whatever the log's level is and
// whichever thread writes them. Of several, the newest gets them, and they must end in reverse order.
class Capture {
 public:
  explicit Capture(Level highest);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  std::vector<std::string> lines() const;

 private:
  friend void write(Level level, std::string_view message);

  Level highest_;
  Capture* outer_;
  std::vector<std::string> lines_;
};

}  // namespace quire::log
