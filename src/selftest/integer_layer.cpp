#include "selftest/integer_layer.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/math.h"

namespace quire::test {
namespace {

Matrix transposed(const Matrix& matrix) {
  Matrix result(matrix.cols, matrix.rows);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t col = 0; col < matrix.cols; ++col) result[col][row] = matrix[row][col];
  }
  return result;
}

Matrix uniform(Random& random, int64_t rows, int64_t cols, int bound) {
  Matrix result(rows, cols);
  for (double& value : result.values) value = random.below(bound);
  return result;
}

// Each row's codes as words.
Matrix pack_rows(const Matrix& codes, int bits, bool interleaved = false) {
  constexpr std::array kAwqPlaces{0, 4, 1, 5, 2, 6, 3, 7};
  const int per_word = 32 / bits;
  Matrix result(codes.rows, ceil_div(codes.cols, per_word));
  for (int64_t row = 0; row < codes.rows; ++row) {
    for (int col = 0; col < codes.cols; ++col) {
      result[row][col / per_word] +=
          std::ldexp(codes[row][col], bits * (interleaved ? kAwqPlaces[col % 8] : col % per_word));
    }
  }
  return result;
}

// The quotient is taken in float32, so that a near-tie falls as it does in a kernel.
void round_to_int8(Row row, Int8Input input) {
  float low = 0;
  float high = 0;
  for (const double value : row) {
    low = std::fmin(low, static_cast<float>(value));
    high = std::fmax(high, static_cast<float>(value));
  }
  if (input.kind == Int8Input::token) input.scale = std::max({high, -low, kMinAmax}) / 127;
  if (input.kind == Int8Input::token_range) {
    input.scale = std::max(high - low, kMinAmax) / 255;
    input.zero = static_cast<int>(std::nearbyint(-128 - low / input.scale));
  }
  for (double& value : row) {
    const double code = std::nearbyint(static_cast<float>(value) / input.scale) + static_cast<float>(input.zero);
    value = (std::clamp(code, -128.0, 127.0) - input.zero) * input.scale;
  }
}

}  // namespace

IntegerLayer::IntegerLayer(Random& random, DType dtype, const IntegerScheme& scheme, const std::vector<int>& heights,
                           int inputs, bool gated)
    : desc{.inputs = inputs,
           .dtype = dtype,
           .weights = scheme.bits == 4 ? WeightFormat::int4 : WeightFormat::int8,
           .gated = gated,
           .groups = scheme.groups,
           .int8_input = scheme.input} {
  if (desc.groups.size == 0) desc.groups.size = inputs;
  if (desc.groups.reordered) order_ = random.permutation(inputs);
  for (const int outputs : heights) add_part(random, scheme, outputs);
  desc.outputs = weight_.rows;
  name = fmt::format("int{} in packing {}, {} x {} in groups of {}, zeros {}, reordered {}, input rounding {}",
                     scheme.bits, static_cast<int>(scheme.packing), desc.outputs, inputs, desc.groups.size,
                     desc.groups.zeros, desc.groups.reordered, static_cast<int>(scheme.input.kind));
}

void IntegerLayer::add_part(Random& random, const IntegerScheme& scheme, int outputs) {
  const int middle = 1 << (scheme.bits - 1);
  const int64_t groups = ceil_div(desc.inputs, desc.groups.size);
  const bool symmetric = !desc.groups.zeros || parts.size() == 1;
  const Matrix codes = uniform(random, outputs, desc.inputs, 2 * middle);
  const Matrix zeros = symmetric ? Matrix(outputs, groups, middle) : uniform(random, outputs, groups, 2 * middle);
  const Matrix scales = random.matrix(outputs, groups, desc.groups.scale_type, 1 / (middle * std::sqrt(desc.inputs)));
  const Matrix bias = random.matrix(1, outputs, DType::bf16, 0.5);

  Matrix values(outputs, desc.inputs);
  for (int output = 0; output < outputs; ++output) {
    for (int64_t place = 0; place < desc.inputs; ++place) {
      const int64_t input = order_.empty() ? place : order_[place];
      const int64_t group = place / desc.groups.size;
      values[output][input] = (codes[output][input] - zeros[output][group]) * scales[output][group];
    }
  }
  weight_.append(values);
  bias_.insert(bias_.end(), bias.values.begin(), bias.values.end());

  IntegerMatrix matrix{.packing = scheme.packing, .bits = scheme.bits, .outputs = outputs, .order = order_};
  matrix.codes = words(codes, matrix, false);
  if (!symmetric) matrix.zeros = words(zeros, matrix, true);
  matrix.scales = unaligned(matrix.by_rows() ? scales : transposed(scales), desc.groups.scale_type);
  parts.push_back({.bias = unaligned(bias, DType::bf16), .integers = matrix});
}

// `codes` has a row for each output.
Tensor IntegerLayer::words(const Matrix& codes, const IntegerMatrix& matrix, bool zeros) {
  const bool awq = matrix.packing == Packing::awq;
  const bool along_outputs = zeros || awq;
  Matrix packed = pack_rows(along_outputs ? transposed(codes) : codes, matrix.bits, awq);
  if (along_outputs == matrix.by_rows()) packed = transposed(packed);
  std::vector<uint32_t> stored(packed.values.begin(), packed.values.end());
  for (uint32_t& word : stored) {
    if (matrix.packing == Packing::bytes) word ^= 0x80808080U;
    if (matrix.packing == Packing::gptq_v1 && zeros) word -= matrix.ones();
  }
  return unaligned(stored.data(), DType::i32, packed.rows, packed.cols);
}

Tensor IntegerLayer::unaligned(const void* data, DType type, int64_t rows, int64_t cols) {
  std::vector<std::byte>& bytes = files_.emplace_back(1 + rows * cols * size_of(type));
  std::memcpy(&bytes[1], data, bytes.size() - 1);
  return {&bytes[1], type, rows, cols};
}

Tensor IntegerLayer::unaligned(const Matrix& values, DType type) {
  return unaligned(encode(values.values, type).data(), type, values.rows, values.cols);
}

void IntegerLayer::repeat_parts(int times) {
  std::vector<WeightPart> repeated;
  for (const WeightPart& part : parts) repeated.insert(repeated.end(), times, part);
  parts = std::move(repeated);
  repeats_ *= times;
  desc.outputs *= times;
  name += fmt::format(", repeated to {} outputs", desc.outputs);
}

Matrix IntegerLayer::product(Matrix in) const {
  for (int64_t row = 0; desc.int8_input.kind != Int8Input::none && row < in.rows; ++row) {
    round_to_int8(in[row], desc.int8_input);
  }
  const Matrix distinct = linear(in, weight_, bias_);
  Matrix out(in.rows, desc.outputs);
  for (int64_t row = 0; row < in.rows; ++row) {
    auto to = out[row].begin();
    for (int64_t part = 0, first = 0; part < std::ssize(parts); ++part) {
      to = std::copy_n(&distinct[row][first], parts[part].outputs(), to);
      if ((part + 1) % repeats_ == 0) first += parts[part].outputs();
    }
  }
  return out;
}

}  // namespace quire::test
