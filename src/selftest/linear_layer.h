#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "selftest/device.h"

// Made-up linear layers in every format, and their inputs.
namespace quire::test {

inline constexpr ActFormat kStaticFormat{ActFormat::fp8_static, 0.043F};
inline constexpr ActFormat kTokenFormat{ActFormat::fp8_token};
inline constexpr ActFormat kGroupFormat{ActFormat::fp8_group};

// Rows and groups of unlike magnitudes, so that the scale or norm of one does not fit another.
Matrix activations(Random& random, int tokens, int width, DType dtype);

struct Scheme {
  WeightFormat weights = WeightFormat::wide;
  ActFormat input;
  DType stored = DType::bf16;  // in the checkpoint
};

// Each weight format with each input format that a checkpoint can ask for.
std::vector<Scheme> all_schemes();
// Without those that `backend` runs just as it does an earlier one.
std::vector<Scheme> distinct_schemes(const Backend& backend, DType dtype);

struct LayerShape {
  enum Codes : uint8_t {
    random,
    every_finite,  // each in every column, given 256 rows, and with scales near 1
    some_nan,
  };
  std::vector<int> parts;
  int inputs = 0;
  bool bias = false;
  std::vector<int> token_counts;
  bool gated = false;
  Codes codes = random;  // of E4M3 weights
  int experts = 0;       // which share out the parts; `example` gives the products of all side by side
};

// A packed layer, beside the float64 matrix that it must multiply by.
class LinearLayer {
 public:
  LinearLayer(Backend& backend, Random& random, DType dtype, const Scheme& scheme, const LayerShape& shape);

  // `in` on the device in the format that the kernel takes, and the product that it must give.
  std::pair<Activation, Matrix> example(Device& device, Matrix in) const;
  // The same for a random input. One token holds a NaN, as padding may.
  std::pair<Activation, Matrix> example(Device& device, Random& random, int tokens) const;

  PackedWeight packed;
  std::string name;
  double allowed = 0;  // the relative error of a product in the model's type

 private:
  Tensor unaligned(const Matrix& values, DType type);
  WeightPart wide_part(Random& random, DType stored, int rows, int inputs, double deviation);
  WeightPart fp8_part(Random& random, const Scheme& scheme, const Matrix& codes, double typical_scale);

  DType dtype_;
  Matrix weight_;
  std::vector<double> bias_;
  std::vector<std::vector<std::byte>> files_;
};

}  // namespace quire::test
