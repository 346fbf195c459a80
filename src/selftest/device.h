#pragma once

#include <string>
#include <vector>

#include "backend/backend.h"
#include "selftest/reference.h"

namespace quire::test {

inline constexpr uint8_t kPoison = 0xff;  // NaN in every floating-point type, and -1 as an integer

// Fails the running test and lets it go on.
void report(const std::string& message);

// Relative L2 error allowed in a result stored as `type`: two roundings, or a long float32 sum.
double tolerance(DType type);

// Compares each run of `width` columns (0: each row) by relative L2 error. NaNs must be in the same places.
bool expect_close(const std::string& what, const Matrix& got, const Matrix& want, double allowed, int64_t width = 0);

std::string describe(ActFormat format);
std::vector<std::byte> encode(ConstRow values, DType type);

// Moves a test's data to and from a back end, and owns the memory for it.
class Device {
 public:
  explicit Device(Backend& backend) : backend_(backend) {}

  Backend* operator->() const { return &backend_; }
  void finish() const;

  // Exactly as long as asked for, so that a memory checker sees a stray read.
  void* filled(int64_t bytes, uint8_t value = kPoison);
  void* host(int64_t bytes);

  template <class T>
  T* array(const std::vector<T>& values) {
    auto* data = static_cast<T*>(filled(std::ssize(values) * sizeof(T)));
    write(data, values);
    return data;
  }
  template <class T>
  void write(T* data, const std::vector<T>& values) const {
    backend_.upload(data, values.data(), std::ssize(values) * sizeof(T));
  }
  template <class T>
  std::vector<T> read(const T* data, int64_t count) const {
    std::vector<T> values(count);
    backend_.download(values.data(), data, count * sizeof(T));
    return values;
  }

  Tensor input(const Matrix& values, DType type);
  // Quantizes `values` on the host, and leaves in it what the device then holds.
  Activation input(Matrix& values, DType type, ActFormat format);
  void write(const Tensor& tensor, const Matrix& values) const;
  Matrix read(const Tensor& tensor) const;

  // Poisoned, and followed by a guard that `expect` checks.
  Tensor output(int64_t rows, int64_t cols, DType type);
  Activation output(int64_t rows, int64_t cols, DType type, ActFormat format);
  void poison(const Tensor& tensor) const { backend_.fill(tensor.data, kPoison, tensor.bytes()); }

  // As `expect_close`, for the first rows of an output. FP8 is also allowed what a perfect cast would lose.
  bool expect(const std::string& what, const Activation& got, const Matrix& want, double allowed,
              int64_t width = 0) const;

 private:
  void expect_guard(const std::string& what, const Tensor& tensor) const;

  Backend& backend_;
  std::vector<Buffer> buffers_;
};

}  // namespace quire::test
