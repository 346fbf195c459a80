#pragma once

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "cpu/cpu_backend.h"

namespace quire::cpu {

// Runs on each instruction set, with a back end of one thread and one of three.
class CpuFixture : public testing::TestWithParam<std::string> {
 protected:
  Tensor tensor(DType type, int64_t rows, int64_t cols) {
    const Buffer& buffer = buffers_.emplace_back(alone_->allocate(rows * cols * size_of(type)));
    alone_->fill(buffer.data(), 0xff, buffer.bytes());
    return buffer.view(type, rows, cols);
  }

  Tensor tensor(DType type, int64_t rows, const std::vector<float>& values) {
    const Tensor result = tensor(type, rows, std::ssize(values) / rows);
    from_floats(values, type, result.data);
    return result;
  }

  Tensor random(DType type, int64_t rows, int64_t cols) {
    std::vector<float> values(rows * cols);
    for (float& value : values) value = static_cast<float>(bits_()) * 0x1p-29F - 2;
    return tensor(type, rows, values);
  }

  static std::vector<float> floats(const Tensor& tensor) {
    std::vector<float> values(tensor.count());
    to_floats(tensor.data, tensor.dtype, values);
    return values;
  }

  std::unique_ptr<Backend> alone_ = make_backend({1, GetParam()});
  std::unique_ptr<Backend> threaded_ = make_backend({3, GetParam()});
  std::vector<Buffer> buffers_;
  std::minstd_rand bits_;
};

}  // namespace quire::cpu
