#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"
#include "selftest/fixture.h"

// The ops that go by token: norms, casts and matrix products.
namespace quire::test {
namespace {

constexpr ActFormat kStatic{ActFormat::fp8_static, 0.043F};
constexpr ActFormat kToken{ActFormat::fp8_token};
constexpr ActFormat kSaturating{ActFormat::fp8_static, 0.002F};
constexpr ActFormat kFormats[] = {{}, kStatic, kToken, kSaturating};

struct Size {
  int tokens;
  int width;
};

std::vector<Size> sizes(bool gpu) {
  std::vector<Size> result = {{1, 16}, {3, 80}, {37, 576}, {5, 4096}, {2, 14336}};
  if (gpu) result.insert(result.end(), {{3, 8208}, {2, 29568}, {1031, 272}});
  return result;
}

// Rows of unlike magnitudes, so that one row's scale or norm does not fit another.
Matrix activations(Random& random, int tokens, int width, DType dtype) {
  Matrix result;
  for (int token = 0; token < tokens; ++token) result.append(random.matrix(1, width, dtype, 0.3 + 0.4 * (token % 5)));
  return result;
}

std::string label(const Matrix& matrix, ActFormat format) {
  return fmt::format("{} x {} to {} (scale {})", matrix.rows, matrix.cols, describe(format), format.scale);
}

TEST_P(Ops, TakeRows) {
  for (const auto [tokens, width] : sizes(gpu())) {
    Device device(backend());
    const Matrix table = random_.matrix(11, width, dtype());
    std::vector<int32_t> indices(tokens);
    Matrix want(tokens, width);
    for (int token = 0; token < tokens; ++token) {
      indices[token] = token == 0 ? 10 : random_.below(11);
      std::ranges::copy(table[indices[token]], want[token].begin());
    }
    const Tensor out = device.output(tokens, width, dtype());
    device->take_rows({device.input(table, dtype()), device.array(indices), out});
    device.expect(label(want, {}), {.values = out}, want, 0);
  }
}

TEST_P(Ops, Quantize) {
  for (const auto [tokens, width] : sizes(gpu())) {
    Matrix in = activations(random_, tokens, width, dtype());
    in[0].back() = -9;
    if (tokens > 2) {
      std::ranges::fill(in[1], 0);
      in[2][0] = in[2][width - 3] = kNan;
    }
    for (const ActFormat format : {kStatic, kToken, kSaturating}) {
      Device device(backend());
      Activation out = device.output(tokens, width, dtype(), format);
      device.write(out.wide, in);
      device->quantize({out.wide, out});
      device.expect(label(in, format), out, in, 1e-6);
    }
  }
}

TEST_P(Ops, QuantizeF7RoundsToEvenSaturatesAndKeepsNan) {
  std::vector<double> cases = {448, 464, 480, 1e4, kInfinity, kNan};
  for (uint8_t code = 0; code < 0x7e; ++code) {
    const double low = e4m3_to_float(code);
    const double step = e4m3_to_float(code + 1) - low;
    cases.insert(cases.end(), {low, low + step * 0.4375, low + step / 2, low + step * 0.5625});
  }
  constexpr float kScale = 0.25F;
  Matrix in(std::ssize(cases), 16);
  Matrix want = in;
  for (int64_t row = 0; row < in.rows; ++row) {
    for (int col = 0; col < 16; ++col) {
      in[row][col] = rounded((col % 3 == 0 ? -kScale : kScale) * cases[row], dtype());
      want[row][col] = rounded(in[row][col] / kScale, DType::e4m3);
    }
  }
  Device device(backend());
  const Activation out = device.output(in.rows, in.cols, dtype(), {ActFormat::fp8_static, kScale});
  device->quantize({device.input(in, dtype()), out});
  expect_close("codes", device.read(out.values), want, 0);
}

TEST_P(Ops, AddNorm) {
  constexpr float kEps = 0.02F;  // large enough to show if it is left out
  for (const auto [tokens, width] : sizes(gpu())) {
    const Matrix weight = random_.matrix(1, width, DType::f32, 0.4, 1);
    const Matrix delta = activations(random_, tokens, width, dtype());
    Matrix before = activations(random_, tokens, width, dtype());
    before[0][5] = 512;  // its square is beyond float16
    if (tokens > 2) before[1][width - 1] = kNan;

    for (const bool add : {true, false}) {
      Matrix after = before;
      for (size_t i = 0; add && i < after.values.size(); ++i) after.values[i] += delta.values[i];
      round_all(after.values, dtype());
      Matrix want = after;
      for (int token = 0; token < tokens; ++token) rms_norm(want[token], weight.values, kEps);

      for (const ActFormat format : kFormats) {
        Device device(backend());
        const Tensor residual = device.output(tokens, width, dtype());
        device.write(residual, before);
        const Activation out = device.output(tokens, width, dtype(), format);
        device->add_norm({add ? device.input(delta, dtype()) : Tensor{}, residual,
                          device.input(weight, DType::f32).as<float>(), kEps, out});
        const std::string what = label(want, format) + (add ? "" : " without a delta");
        device.expect(what + " residual", {.values = residual}, after, 0);
        device.expect(what, out, want, tolerance(dtype()));
      }
    }
  }
}

TEST_P(Ops, SiluMul) {
  for (const auto [tokens, width] : sizes(gpu())) {
    Matrix in = activations(random_, tokens, 2 * width, dtype());
    in[0][1] = -200;  // exp overflows
    if (tokens > 2) {
      in[1][2] = 200;
      in[2][3] = kNan;
    }
    const Matrix want = silu_mul(in);
    for (const ActFormat format : kFormats) {
      Device device(backend());
      const Activation out = device.output(tokens, width, dtype(), format);
      device->silu_mul({device.input(in, dtype()), out});
      device.expect(label(want, format), out, want, tolerance(dtype()));
    }
  }
}

struct Scheme {
  const char* name;
  WeightFormat weights;
  ActFormat input;
  DType stored;  // in the checkpoint
};

constexpr Scheme kWide = {"wide from bfloat16", WeightFormat::wide, {}, DType::bf16};
constexpr Scheme kSchemes[] = {
    kWide,
    {"wide from float32", WeightFormat::wide, {}, DType::f32},
    {"fp8_tensor x fp8_static", WeightFormat::fp8_tensor, kStatic, DType::e4m3},
    {"fp8_tensor x fp8_token", WeightFormat::fp8_tensor, kToken, DType::e4m3},
    {"fp8_channel x fp8_static", WeightFormat::fp8_channel, kStatic, DType::e4m3},
    {"fp8_channel x fp8_token", WeightFormat::fp8_channel, kToken, DType::e4m3},
    {"fp8_channel from bfloat16 x fp8_token", WeightFormat::fp8_channel, kToken, DType::bf16},
};

struct LayerShape {
  std::vector<int> parts;
  int inputs;
  bool bias;
  std::vector<int> token_counts;
};

// A packed layer, beside the float64 matrix that it must multiply by.
class Layer {
 public:
  Layer(Backend& backend, Random& random, DType dtype, const Scheme& scheme, const LayerShape& shape, bool gated)
      : dtype_(dtype) {
    std::vector<WeightPart> parts;
    for (const int rows : shape.parts) {
      const double deviation = (0.7 + 0.45 * static_cast<double>(parts.size())) / std::sqrt(shape.inputs);
      WeightPart& part = parts.emplace_back(make_part(random, scheme, rows, shape.inputs, deviation));
      const Matrix bias = random.matrix(1, rows, DType::bf16, shape.bias ? 0.5 : 0);
      if (shape.bias) part.bias = unaligned(bias, parts.size() == 1 ? DType::bf16 : DType::f32);
      bias_.insert(bias_.end(), bias.values.begin(), bias.values.end());
    }
    packed =
        backend.pack(backend.select({weight_.rows, shape.inputs, dtype, scheme.weights, scheme.input, gated}), parts);
    files_.clear();
    name = fmt::format("{}, {} x {} in {} parts{}, kernel {}", scheme.name, weight_.rows, shape.inputs, parts.size(),
                       shape.bias ? " with bias" : "", packed.choice.kernel);
    // FP8 tensor cores keep about 13 bits in their partial sums.
    sum_error = backend.info().gpu && packed.choice.input.kind != ActFormat::wide ? 1e-3 : 0;
  }

  // A random input and the product that it must give. One token holds a NaN, as padding may.
  std::pair<Activation, Matrix> example(Device& device, Random& random, int tokens) const {
    Matrix in = activations(random, tokens, static_cast<int>(weight_.cols), dtype_);
    if (tokens > 4) in[tokens - 2][7] = kNan;
    const Activation input = device.input(in, dtype_, packed.choice.input);
    return {input, linear(in, weight_, bias_)};
  }

  PackedWeight packed;
  std::string name;
  double sum_error = 0;

 private:
  Tensor unaligned(const Matrix& values, DType type) {
    std::vector<std::byte>& bytes = files_.emplace_back(encode(values.values, type));
    bytes.insert(bytes.begin(), std::byte{});
    return {&bytes[1], type, values.rows, values.cols};
  }

  WeightPart make_part(Random& random, const Scheme& scheme, int rows, int inputs, double deviation) {
    if (scheme.weights == WeightFormat::wide) {
      Matrix values = random.matrix(rows, inputs, scheme.stored, deviation);
      WeightPart part{.values = unaligned(values, scheme.stored)};
      round_all(values.values, dtype_);
      weight_.append(values);
      return part;
    }

    const Matrix codes = random.matrix(rows, inputs, DType::e4m3, 100);
    Matrix values = codes;
    std::vector<float> scales(scheme.weights == WeightFormat::fp8_channel ? rows : 1);
    for (float& scale : scales) scale = static_cast<float>(deviation * (70 + random.below(60)) / 1e4);
    for (int row = 0; row < rows; ++row) {
      if (scheme.stored != DType::e4m3) values[row][random.below(inputs)] = -kE4m3Max;
      for (double& value : values[row]) value *= scales[row % scales.size()];
    }
    WeightPart part{.values = unaligned(codes, DType::e4m3), .scales = scales};
    if (scheme.stored != DType::e4m3) {
      // Near what `pack` can hold, so that no near-tie leaves the reference guessing.
      round_all(values.values, scheme.stored);
      part = {.values = unaligned(values, scheme.stored)};
      for (int row = 0; row < rows; ++row) round_all(values[row], DType::e4m3, token_scale(values[row]));
    }
    weight_.append(values);
    return part;
  }

  DType dtype_;
  Matrix weight_;
  std::vector<double> bias_;
  std::vector<std::vector<std::byte>> files_;
};

TEST_P(Ops, LinearF5EachPartKeepsItsScale) {
  std::vector<LayerShape> shapes = {{{16}, 16, false, {1, 3}},
                                    {{80, 16, 48}, 144, true, {1, 2, 7, 33}},
                                    {{48}, 1040, true, {1, 5}},
                                    {{32, 16}, 80, false, {4, 131}}};
  if (gpu()) shapes.push_back({{576, 192, 192}, 576, false, {1, 8, 17, 64, 259}});
  if (gpu()) shapes.push_back({{272}, 4096, false, {1, 31}});
  for (const Scheme& scheme : kSchemes) {
    for (const LayerShape& shape : shapes) {
      const Layer layer(backend(), random_, dtype(), scheme, shape, false);
      for (const int tokens : shape.token_counts) {
        Device device(backend());
        const auto [in, want] = layer.example(device, random_, tokens);
        const Tensor out = device.output(tokens, want.cols, dtype());
        device->linear({in, &layer.packed, out});
        device.expect(fmt::format("{}, {} tokens", layer.name, tokens), {.values = out}, want,
                      tolerance(dtype()) + layer.sum_error);
      }
    }
  }
}

TEST_P(Ops, LinearGivesFloat32LogitsForAnyVocabulary) {
  for (const int vocabulary : {50, 256, 1003}) {
    const Layer layer(backend(), random_, dtype(), kWide, {{vocabulary}, 192, false}, false);
    for (const int tokens : {1, 3, 19}) {
      Device device(backend());
      const auto [in, want] = layer.example(device, random_, tokens);
      const Tensor out = device.output(tokens, vocabulary, DType::f32);
      device->linear({in, &layer.packed, out});
      device.expect(fmt::format("{}, {} tokens", layer.name, tokens), {.values = out}, want, tolerance(DType::f32));
    }
  }
}

TEST_P(Ops, GatedLinear) {
  std::vector<LayerShape> shapes = {{{48, 48}, 80, true, {1, 21}}, {{112, 112}, 64, false, {6}}};
  if (gpu()) shapes.push_back({{528, 528}, 320, false, {1, 67}});
  for (const Scheme& scheme : kSchemes) {
    for (const LayerShape& shape : shapes) {
      const Layer layer(backend(), random_, dtype(), scheme, shape, true);
      for (const int tokens : shape.token_counts) {
        Device device(backend());
        const auto [in, product] = layer.example(device, random_, tokens);
        const Matrix want = silu_mul(product);
        for (const ActFormat format : {ActFormat{}, kStatic, kToken}) {
          const Activation out = device.output(tokens, want.cols, dtype(), format);
          device->gated_linear({in, &layer.packed, device.output(tokens, product.cols, dtype()), out});
          // The gate and its multiplier may each be rounded on the way.
          device.expect(fmt::format("{}, {}", layer.name, label(want, format)), out, want,
                        2 * (tolerance(dtype()) + layer.sum_error));
        }
      }
    }
  }
}

TEST_P(Ops, LinearReplaysFromAGraph) {
  for (const Scheme& scheme : kSchemes) {
    const Layer layer(backend(), random_, dtype(), scheme, {{64, 32}, 128, true}, false);
    Device device(backend());
    const auto example = layer.example(device, random_, 3);
    const Tensor out = device.output(3, 96, dtype());
    const Graph graph = device->capture([&] { device->linear({example.first, &layer.packed, out}); });
    device.expect(layer.name + ", before any replay", {.values = out}, Matrix(3, 96, kNan), 0);
    for (int replay = 0; replay < 2; ++replay) {
      device.poison(out);
      graph();
      device.expect(layer.name, {.values = out}, example.second, tolerance(dtype()) + layer.sum_error);
    }
  }
}

TEST_P(Ops, LinearRefusesAtLoadWhatItCannotRun) {
  EXPECT_THROW(backend().select(LayerDesc{64, 35, dtype()}), Error);
  if (!gpu()) return;
  EXPECT_THROW(backend().select(LayerDesc{64, 64, DType::f32}), Error);
  EXPECT_THROW(backend().select(LayerDesc{64, 40, dtype(), WeightFormat::fp8_channel, kToken}), Error);
}

}  // namespace
}  // namespace quire::test
