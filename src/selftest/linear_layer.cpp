#include "selftest/linear_layer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "base/math.h"

namespace quire::test {
namespace {

constexpr double kCodeDeviation = 100;

const char* name_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::wide: return "wide";
    case WeightFormat::fp8_tensor: return "fp8_tensor";
    case WeightFormat::fp8_channel: return "fp8_channel";
    case WeightFormat::fp8_block: return "fp8_block";
    case WeightFormat::int4: return "int4";
    case WeightFormat::int8: return "int8";
  }
  return "unknown";
}

Matrix make_codes(Random& random, int rows, const LayerShape& shape) {
  Matrix codes = random.matrix(rows, shape.inputs, DType::e4m3, kCodeDeviation);
  for (int row = 0; row < rows; ++row) {
    if (shape.codes == LayerShape::some_nan && row % 3 == 0) codes[row][random.below(shape.inputs)] = kNan;
    for (int col = 0; shape.codes == LayerShape::every_finite && col < shape.inputs; ++col) {
      const double value = e4m3_to_float(static_cast<uint8_t>(row + 5 * col));
      codes[row][col] = std::isnan(value) ? 0 : value;
    }
  }
  return codes;
}

// The rows and columns that share a scale.
std::pair<int64_t, int64_t> scale_extent(WeightFormat format, const Matrix& part) {
  if (format == WeightFormat::fp8_block) return {kScaleGroup, kScaleGroup};
  return {format == WeightFormat::fp8_channel ? 1 : part.rows, part.cols};
}

}  // namespace

Matrix activations(Random& random, int tokens, int width, DType dtype) {
  Matrix result = random.matrix(tokens, width, DType::f32);
  in_parallel(tokens, [&](int64_t token) {
    for (int col = 0; col < width; ++col) {
      const auto level = static_cast<double>((token + 2 * int64_t{col / kScaleGroup}) % 5);
      result[token][col] = rounded(result[token][col] * (0.3 + 0.4 * level), dtype);
    }
  });
  return result;
}

std::vector<Scheme> all_schemes() {
  std::vector<Scheme> result = {{.stored = DType::bf16}, {.stored = DType::f32}};
  for (const WeightFormat weights : {WeightFormat::fp8_tensor, WeightFormat::fp8_channel, WeightFormat::fp8_block}) {
    for (const ActFormat input : {kStaticFormat, kTokenFormat, kGroupFormat, ActFormat{}}) {
      result.push_back({weights, input, DType::e4m3});
    }
  }
  for (const ActFormat input : {kTokenFormat, ActFormat{}}) {
    result.push_back({WeightFormat::fp8_channel, input, DType::bf16});
  }
  return result;
}

std::vector<Scheme> distinct_schemes(const Backend& backend, DType dtype) {
  std::vector<Scheme> result;
  std::set<std::tuple<WeightFormat, ActFormat::Kind>> seen;
  for (const Scheme& scheme : all_schemes()) {
    const Choice choice = backend.select(LayerDesc{256, 256, dtype, scheme.weights, scheme.input});
    if (seen.emplace(scheme.weights, choice.input.kind).second) result.push_back(scheme);
  }
  return result;
}

LinearLayer::LinearLayer(Backend& backend, Random& random, DType dtype, const Scheme& scheme, const LayerShape& shape)
    : dtype_(dtype) {
  std::vector<WeightPart> parts;
  for (const int rows : shape.parts) {
    const double deviation = (0.7 + 0.45 * static_cast<double>(parts.size())) / std::sqrt(shape.inputs);
    const double scale = shape.codes == LayerShape::every_finite ? 1 : deviation / kCodeDeviation;
    WeightPart& part = parts.emplace_back(scheme.weights == WeightFormat::wide
                                              ? wide_part(random, scheme.stored, rows, shape.inputs, deviation)
                                              : fp8_part(random, scheme, make_codes(random, rows, shape), scale));
    const Matrix bias = random.matrix(1, rows, DType::bf16, shape.bias ? 0.5 : 0);
    if (shape.bias) part.bias = unaligned(bias, parts.size() == 1 ? DType::bf16 : DType::f32);
    bias_.insert(bias_.end(), bias.values.begin(), bias.values.end());
  }
  LayerDesc layer{
      weight_.rows / std::max(shape.experts, 1), shape.inputs, dtype, scheme.weights, scheme.input, shape.gated};
  layer.experts = shape.experts;
  packed = backend.pack(backend.select(layer), parts);
  files_.clear();
  name = fmt::format("{} from {} x {}, {} x {} in {} parts{}, kernel {}", name_of(scheme.weights), scheme.stored,
                     describe(scheme.input), weight_.rows, shape.inputs, parts.size(), shape.bias ? " with bias" : "",
                     packed.choice.kernel);
  // FP8 tensor cores keep about 13 bits in their partial sums.
  allowed = tolerance(dtype) + (backend.info().gpu && packed.choice.input.kind != ActFormat::wide ? 1e-3 : 0);
}

std::pair<Activation, Matrix> LinearLayer::example(Device& device, Matrix in) const {
  const Activation input = device.input(in, dtype_, packed.choice.input);
  return {input, linear(in, weight_, bias_)};
}

std::pair<Activation, Matrix> LinearLayer::example(Device& device, Random& random, int tokens) const {
  Matrix in = activations(random, tokens, static_cast<int>(weight_.cols), dtype_);
  if (tokens > 4) in[tokens - 2][7] = kNan;
  return example(device, std::move(in));
}

Tensor LinearLayer::unaligned(const Matrix& values, DType type) {
  std::vector<std::byte>& bytes = files_.emplace_back(encode(values.values, type));
  bytes.insert(bytes.begin(), std::byte{});
  return {&bytes[1], type, values.rows, values.cols};
}

WeightPart LinearLayer::wide_part(Random& random, DType stored, int rows, int inputs, double deviation) {
  Matrix values = random.matrix(rows, inputs, stored, deviation);
  WeightPart part{.values = unaligned(values, stored)};
  round_all(values.values, dtype_);
  weight_.append(values);
  return part;
}

WeightPart LinearLayer::fp8_part(Random& random, const Scheme& scheme, const Matrix& codes, double typical_scale) {
  const auto [height, width] = scale_extent(scheme.weights, codes);
  const int64_t across = ceil_div(codes.cols, width);
  std::vector<float> scales(ceil_div(codes.rows, height) * across);
  for (float& scale : scales) scale = static_cast<float>(typical_scale * (0.7 + 0.01 * random.below(60)));

  Matrix values = codes;
  for (int64_t row = 0; row < codes.rows; ++row) {
    if (scheme.stored != DType::e4m3) values[row][random.below(static_cast<int>(codes.cols))] = -kE4m3Max;
    for (int64_t col = 0; col < codes.cols; ++col) values[row][col] *= scales[row / height * across + col / width];
  }
  WeightPart part;
  if (scheme.stored == DType::e4m3) {
    part = {.values = unaligned(codes, DType::e4m3), .scales = scales};
  } else {
    // Near what `pack` can hold, so that no near-tie leaves the reference guessing.
    round_all(values.values, scheme.stored);
    part = {.values = unaligned(values, scheme.stored)};
    for (int64_t row = 0; row < codes.rows; ++row) round_all(values[row], DType::e4m3, token_scale(values[row]));
  }
  weight_.append(values);
  return part;
}

}  // namespace quire::test
