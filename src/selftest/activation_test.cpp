#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "selftest/fixture.h"
#include "selftest/linear_layer.h"

// The ops that go by token: norms and casts.
namespace quire::test {
namespace {

constexpr ActFormat kSaturating{ActFormat::fp8_static, 0.002F};
constexpr ActFormat kFormats[] = {{}, kStaticFormat, kTokenFormat, kGroupFormat, kSaturating};

struct Size {
  int tokens;
  int width;
};

std::vector<Size> sizes(bool gpu) {
  std::vector<Size> result = {{1, 16}, {3, 80}, {37, 576}, {5, 4096}, {2, 14336}};
  if (gpu) result.insert(result.end(), {{3, 8208}, {2, 29568}, {1031, 272}});
  return result;
}

std::string label(const Matrix& matrix, ActFormat format) {
  return fmt::format("{} x {} to {} (scale {})", matrix.rows, matrix.cols, describe(format), format.scale);
}

TEST_P(Ops, TakeRows) {
  std::vector<Size> with_narrow = sizes(gpu());
  with_narrow.insert(with_narrow.end(), {{5, 2}, {7, 6}});
  for (const auto [tokens, width] : with_narrow) {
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
      if (width > kScaleGroup) std::ranges::fill(in[0].first(kScaleGroup), 0);
    }
    for (const ActFormat format : {kStaticFormat, kTokenFormat, kGroupFormat, kSaturating}) {
      Device device(backend());
      Activation out = device.output(tokens, width, dtype(), format);
      device.write(out.wide, in);
      device->quantize({out.wide, out});
      device.expect(label(in, format), out, in, 1e-6);
    }
  }
}

// A row's error would hide what becomes of its small groups.
TEST_P(Ops, QuantizeScalesEachGroupAlone) {
  constexpr int kGroups = 5;
  constexpr double kSizes[kGroups] = {1e-3, 9000, 0, 0.5, 0.02};
  Matrix in = random_.matrix(kGroups, kGroups * kScaleGroup - 48, DType::f32);
  for (int row = 0; row < in.rows; ++row) {
    for (int col = 0; col < in.cols; ++col) in[row][col] *= kSizes[(row + col / kScaleGroup) % kGroups];
  }
  round_all(in.values, dtype());
  std::ranges::fill(in[1].subspan(kScaleGroup, kScaleGroup), kNan);

  Device device(backend());
  const Activation out = device.output(in.rows, in.cols, dtype(), kGroupFormat);
  device->quantize({device.input(in, dtype()), out});
  device.expect("values", out, in, 1e-6, 16);
  Matrix scales(in.rows, kGroups);
  for (int row = 0; row < in.rows; ++row) {
    for (int64_t first = 0; first < in.cols; first += kScaleGroup) {
      const int64_t length = std::min<int64_t>(kScaleGroup, in.cols - first);
      scales[row][first / kScaleGroup] = token_scale(in[row].subspan(first, length));
    }
  }
  expect_close("scales", device.read(Tensor{out.scales, DType::f32, in.rows, kGroups}), scales, 1e-6, 1);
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
    if (tokens > 2) {
      before[1][width - 1] = kNan;
      std::ranges::fill(before[2], 0);
    }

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

struct NormCase {
  bool add = true;
  bool layer_norm = false;
  bool delta_norm = false;
};

void expect_norm(Backend& backend, Random& random, DType dtype, Size size, NormCase kind) {
  constexpr float kEps = 0.02F;
  const auto [tokens, width] = size;
  const Matrix weight = random.matrix(1, width, DType::f32, 0.4, 1);
  const Matrix bias = random.matrix(1, width, DType::f32, 0.4);
  const Matrix delta_weight = random.matrix(1, width, DType::f32, 0.4, 2);
  // A LayerNorm gets a mean that is large beside the deviation, and a delta's norm a size at which eps shows.
  const Matrix delta = random.matrix(tokens, width, dtype, 0.2, kind.delta_norm ? 0 : 3);
  Matrix before =
      kind.layer_norm ? random.matrix(tokens, width, dtype, 0.3, 2) : activations(random, tokens, width, dtype);
  if (tokens > 2) before[1][width - 1] = kNan;

  Matrix after = kind.add ? delta : Matrix(tokens, width);
  for (int token = 0; kind.delta_norm && token < tokens; ++token) rms_norm(after[token], delta_weight.values, kEps);
  for (size_t i = 0; i < after.values.size(); ++i) after.values[i] += before.values[i];
  if (!kind.delta_norm) round_all(after.values, dtype);

  for (const ActFormat format : kFormats) {
    Device device(backend);
    const auto floats = [&](const Matrix& values) { return device.input(values, DType::f32).as<float>(); };
    const Tensor residual = device.output(tokens, width, dtype);
    device.write(residual, before);
    const Activation out = device.output(tokens, width, dtype, format);
    device->add_norm({.delta = kind.add ? device.input(delta, dtype) : Tensor{},
                      .residual = residual,
                      .weight = floats(weight),
                      .eps = kEps,
                      .out = out,
                      .bias = kind.layer_norm ? floats(bias) : nullptr,
                      .delta_weight = kind.delta_norm ? floats(delta_weight) : nullptr});
    const std::string what = fmt::format("{}, delta {}, LayerNorm {}, norm on the delta {}", label(after, format),
                                         kind.add, kind.layer_norm, kind.delta_norm);
    device.expect(what + ": residual", {.values = residual}, after, kind.delta_norm ? tolerance(dtype) : 0);

    Matrix want = device.read(residual);
    for (int token = 0; token < tokens; ++token) {
      const Row row = want[token];
      const double mean = kind.layer_norm ? std::reduce(row.begin(), row.end()) / width : 0;
      for (double& value : row) value -= mean;
      rms_norm(row, weight.values, kEps);
      for (int i = 0; kind.layer_norm && i < width; ++i) row[i] += bias.values[i];
    }
    device.expect(what, out, want, tolerance(dtype));
  }
}

TEST_P(Ops, AddNormAsLayerNorm) {
  backend().require(Feature::layer_norm);
  for (const Size size : sizes(gpu())) expect_norm(backend(), random_, dtype(), size, {.layer_norm = true});
  expect_norm(backend(), random_, dtype(), {3, 784}, {.add = false, .layer_norm = true});
}

TEST_P(Ops, AddNormNormalizesTheDelta) {
  backend().require(Feature::delta_norm);
  for (const Size size : sizes(gpu())) expect_norm(backend(), random_, dtype(), size, {.delta_norm = true});
  expect_norm(backend(), random_, dtype(), {3, 784}, {.add = false, .delta_norm = true});
  expect_norm(backend(), random_, dtype(), {3, 784}, {.layer_norm = true, .delta_norm = true});
}

double apply(Nonlinearity function, double x) {
  switch (function) {
    case Nonlinearity::silu: return x / (1 + std::exp(-x));
    case Nonlinearity::relu: return x < 0 ? 0 : x;
    case Nonlinearity::gelu: return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    default: return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
  }
}

TEST_P(Ops, Activate) {
  backend().require(Feature::activate);
  constexpr int kTokens = 4;
  for (const bool gated : {false, true}) {
    using enum Nonlinearity;
    for (const Nonlinearity function : {silu, relu, gelu, gelu_tanh}) {
      // On a GPU the longer row takes several blocks, or several rounds of one.
      const int width = function == gelu_tanh ? 8208 : 200;
      Matrix in = random_.matrix(kTokens, gated ? 2 * width : width, dtype(), 2);
      in[0][1] = -200;  // exp overflows
      in[1][2] = 200;
      in[2][3] = kNan;
      Matrix want(kTokens, width);
      for (int token = 0; token < kTokens; ++token) {
        for (int i = 0; i < width; ++i)
          want[token][i] = apply(function, in[token][i]) * (gated ? in[token][width + i] : 1);
      }
      for (const ActFormat format : kFormats) {
        Device device(backend());
        const Activation out = device.output(kTokens, width, dtype(), format);
        device->activate({device.input(in, dtype()), function, gated, out});
        device.expect(fmt::format("function {}, gated {}: {}", static_cast<int>(function), gated, label(want, format)),
                      out, want, tolerance(dtype()));
      }
    }
  }
}

TEST_P(UntypedOps, CapLogits) {
  backend().require(Feature::cap_logits);
  constexpr float kCap = 30;
  Matrix logits = random_.matrix(3, 1503, DType::f32, 20);
  logits[0][0] = -1e30;
  logits[1][258] = kNan;
  Device device(backend());
  const Tensor out = device.output(logits.rows, logits.cols, DType::f32);
  device.write(out, logits);
  device->cap_logits({out, kCap});
  for (double& value : logits.values) value = kCap * std::tanh(value / kCap);
  device.expect("capped", {.values = out}, logits, tolerance(DType::f32), 1);
}

TEST_P(Ops, SiluMul) {
  for (const auto [tokens, width] : sizes(gpu())) {
    Matrix in = activations(random_, tokens, 2 * width, dtype());
    in[0][1] = -200;  // exp overflows
    if (tokens > 2) {
      in[1][2] = 200;
      in[2][3] = kNan;
    }
    if (tokens > 3) std::ranges::fill(in[3], 0);
    const Matrix want = silu_mul(in);
    for (const ActFormat format : kFormats) {
      Device device(backend());
      const Activation out = device.output(tokens, width, dtype(), format);
      device->silu_mul({device.input(in, dtype()), out});
      device.expect(label(want, format), out, want, tolerance(dtype()));
    }
  }
}

}  // namespace
}  // namespace quire::test
