#pragma once

#include <filesystem>
#include <string>

#include "selftest/matrix.h"

namespace quire::test {

// The table between two marker comments of a Markdown file.
class SupportTable {
 public:
  // Throws Error if the file cannot be read and written, or lacks the markers.
  explicit SupportTable(std::filesystem::path path);

  // Replaces the rows of the tiers that `rows` has, and keeps the others.
  void write(const SupportRows& rows) const;

 private:
  std::filesystem::path path_;
  std::string before_;
  std::string table_;
  std::string after_;
};

}  // namespace quire::test
