#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace quire {

// A view of a dense row-major matrix, on the host or on a device. It owns nothing. A vector has one row.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t cols = 0;

  explicit operator bool() const { return data != nullptr; }
  int64_t count() const { return rows * cols; }
  int64_t row_bytes() const { return cols * size_of(dtype); }
  int64_t bytes() const { return rows * row_bytes(); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  Tensor slice(int64_t first_row, int64_t row_count) const {
    return {as<std::byte>() + first_row * row_bytes(), dtype, row_count, cols};
  }
};

}  // namespace quire
