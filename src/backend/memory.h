#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "base/tensor.h"

namespace quire {

// Memory from a back end, aligned to 256 bytes. It must not outlive that back end.
class Buffer {
 public:
  Buffer() = default;
  Buffer(void* data, int64_t bytes, std::function<void(void*)> release)
      : data_(data, std::move(release)), bytes_(bytes) {}

  void* data() const { return data_.get(); }
  int64_t bytes() const { return data_ ? bytes_ : 0; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data());
  }

  Tensor view(DType dtype, int64_t rows, int64_t cols) const { return {data(), dtype, rows, cols}; }

 private:
  std::unique_ptr<void, std::function<void(void*)>> data_;
  int64_t bytes_ = 0;
};

struct MemoryUse {
  int64_t total = 0;
  int64_t free = 0;       // what nobody uses, in this process or another
  int64_t allocated = 0;  // in this back end's live Buffers
  int64_t runtime = 0;    // allowance for what the driver and libraries take for this process
};

}  // namespace quire
