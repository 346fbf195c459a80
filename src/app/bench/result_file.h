#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <optional>
#include <string>

#include "checkpoint/files.h"

namespace quire::bench {

// Opened before a run and emptied after it, so that a failure of either costs no time and no earlier results.
class ResultFile {
 public:
  // Without a path nothing is written.
  explicit ResultFile(const std::string& path, bool append = false) : append_(append) {
    if (!path.empty()) file_.emplace(path, O_WRONLY | O_CREAT | O_APPEND);
  }

  void write(const std::string& json) const {
    if (!file_) return;
    if (!append_ && file_->size() > 0 && ::ftruncate(file_->descriptor(), 0) != 0) file_->fail_to("empty");
    file_->write(file_->size() > 0 ? "\n" + json : json);
  }

 private:
  bool append_;
  std::optional<checkpoint::File> file_;
};

}  // namespace quire::bench
