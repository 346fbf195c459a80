#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace quire {

// A float32 matrix on disk, in NumPy's .npy format. Any thread may write or read any row.
class LogitsFile {
 public:
  // An empty path makes a nameless file in the temporary folder, which goes with the process.
  LogitsFile(const std::filesystem::path& path, int64_t rows, int cols);
  LogitsFile(const LogitsFile&) = delete;
  LogitsFile& operator=(const LogitsFile&) = delete;
  ~LogitsFile();

  void write(int64_t row, std::span<const float> values);
  void read(int64_t row, std::span<float> values) const;

  // Writes the header. Until then NumPy refuses the file, so a run that failed cannot pass for a whole one.
  void finish();

 private:
  int64_t offset(int64_t row) const;
  void write_bytes(int64_t at, std::span<const std::byte> bytes);

  std::string name_;
  int64_t rows_;
  int cols_;
  int descriptor_ = -1;
};

}  // namespace quire
