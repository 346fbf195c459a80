#include "app/logits_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "base/error.h"

namespace quire {
namespace {

constexpr int kHeaderBytes = 128;

}  // namespace

LogitsFile::LogitsFile(const std::filesystem::path& path, int64_t rows, int cols)
    : name_(path.empty() ? std::filesystem::temp_directory_path() / "quire-logits-XXXXXX" : path),
      rows_(rows),
      cols_(cols) {
  descriptor_ = path.empty() ? mkstemp(name_.data()) : open(name_.c_str(), O_RDWR | O_CREAT | O_TRUNC, 0666);
  if (descriptor_ < 0) fail("cannot write logits to {}: {}", name_, std::strerror(errno));
  if (path.empty()) unlink(name_.c_str());
}

LogitsFile::~LogitsFile() { close(descriptor_); }

int64_t LogitsFile::offset(int64_t row) const { return kHeaderBytes + row * cols_ * int64_t{sizeof(float)}; }

void LogitsFile::write_bytes(int64_t at, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), at);
    if (count < 0) fail("cannot write logits to {}: {}", name_, std::strerror(errno));
    bytes = bytes.subspan(count);
    at += count;
  }
}

void LogitsFile::write(int64_t row, std::span<const float> values) { write_bytes(offset(row), std::as_bytes(values)); }

void LogitsFile::read(int64_t row, std::span<float> values) const {
  int64_t at = offset(row);
  for (auto bytes = std::as_writable_bytes(values); !bytes.empty();) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), at);
    if (count <= 0) fail("cannot read logits from {}: {}", name_, count ? std::strerror(errno) : "it was cut short");
    bytes = bytes.subspan(count);
    at += count;
  }
}

void LogitsFile::finish() {
  // Magic, version 1.0, the length of the rest in two bytes, and a Python literal padded to a newline.
  std::string header("\x93NUMPY\x01\x00", 8);
  header += {static_cast<char>(kHeaderBytes - 10), '\0'};
  header += fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}", rows_, cols_);
  header.resize(kHeaderBytes, ' ');
  header.back() = '\n';
  write_bytes(0, std::as_bytes(std::span(header)));
}

}  // namespace quire
