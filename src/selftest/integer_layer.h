#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "selftest/device.h"

namespace quire::test {

struct IntegerScheme {
  Packing packing = Packing::gptq;
  int bits = 4;
  Groups groups;  // a size of 0 is a whole channel
  Int8Input input;
};

// A made-up layer with integer weights, as a checkpoint stores it, beside the float64 matrix that it stands for.
class IntegerLayer {
 public:
  // In a layer with zero points, the second part has none.
  IntegerLayer(Random& random, DType dtype, const IntegerScheme& scheme, const std::vector<int>& heights, int inputs,
               bool gated = false);
  IntegerLayer(const IntegerLayer&) = delete;

  // Puts `times` copies of each part in its place, which makes a large layer whose product is quick to work out.
  void repeat_parts(int times);

  // With the bias, and the rounding of the input.
  Matrix product(Matrix in) const;

  LayerDesc desc;
  std::vector<WeightPart> parts;
  std::string name;

 private:
  Tensor unaligned(const void* data, DType type, int64_t rows, int64_t cols);
  Tensor unaligned(const Matrix& values, DType type);
  Tensor words(const Matrix& codes, const IntegerMatrix& matrix, bool zeros);
  void add_part(Random& random, const IntegerScheme& scheme, int outputs);

  Matrix weight_;
  int repeats_ = 1;
  std::vector<double> bias_;
  std::vector<int32_t> order_;
  std::vector<std::vector<std::byte>> files_;
};

}  // namespace quire::test
