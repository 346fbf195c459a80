#include "selftest/device.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/math.h"

namespace quire::test {
namespace {

constexpr int64_t kGuardBytes = 256;

// NaN if the two disagree about where the NaNs are.
double relative_error(ConstRow got, ConstRow want) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    if (std::isnan(got[i]) && std::isnan(want[i])) continue;
    error += (got[i] - want[i]) * (got[i] - want[i]);
    norm += want[i] * want[i];
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

size_t worst_column(ConstRow got, ConstRow want) {
  size_t worst = 0;
  double largest = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    if (std::isnan(got[i]) != std::isnan(want[i])) return i;
    if (const double error = std::abs(got[i] - want[i]); error > largest) {
      largest = error;
      worst = i;
    }
  }
  return worst;
}

// `best` is the nearest that the output's format can come to `want`, if its error is allowed on top.
bool compare(const std::string& what, const Matrix& got, const Matrix& want, const Matrix* best, double allowed,
             int64_t width) {
  if (width == 0) width = want.cols;
  int64_t failures = 0;
  int64_t nans = 0;
  double worst = 0;
  std::string first;
  std::string last;
  for (int64_t row = 0; row < want.rows; ++row) {
    for (int64_t start = 0; start < want.cols; start += width) {
      const ConstRow a = got[row].subspan(start, width);
      const ConstRow b = want[row].subspan(start, width);
      const double limit = allowed + (best ? relative_error((*best)[row].subspan(start, width), b) : 0);
      const double error = relative_error(a, b);
      if (error <= limit) continue;
      nans += std::isnan(error) ? 1 : 0;
      worst = std::max(worst, error);
      last = width == want.cols ? fmt::format("row {}", row) : fmt::format("row {} head {}", row, start / width);
      if (failures++ > 0) continue;
      const size_t col = worst_column(a, b);
      first =
          fmt::format("{}: error {:.3g} > {:.3g}, [{}] is {:.5g} for {:.5g}", last, error, limit, col, a[col], b[col]);
    }
  }
  if (failures == 0) return true;
  report(fmt::format("{}: {} of {} wrong ({} by NaN, worst error {:.3g})\n  first {}; last {}", what, failures,
                     want.rows * (want.cols / width), nans, worst, first, last));
  return false;
}

bool has_scales(ActFormat format) { return format.kind == ActFormat::fp8_token || format.kind == ActFormat::fp8_group; }

// How many channels of a row share a scale.
int64_t run_length(ActFormat format, int64_t cols) { return format.kind == ActFormat::fp8_group ? kScaleGroup : cols; }

template <class Span>
Span run_of(Span row, ActFormat format, int64_t index) {
  const int64_t length = run_length(format, std::ssize(row));
  return row.subspan(index * length, std::min(length, std::ssize(row) - index * length));
}

// The scales that `format` gives these values: [rows, runs].
Matrix scales_for(const Matrix& values, ActFormat format) {
  Matrix scales(values.rows, ceil_div(values.cols, run_length(format, values.cols)), format.scale);
  for (int64_t row = 0; has_scales(format) && row < scales.rows; ++row) {
    for (int64_t run = 0; run < scales.cols; ++run) scales[row][run] = token_scale(run_of(values[row], format, run));
  }
  return scales;
}

Tensor scales_of(const Activation& activation) {
  const Tensor& values = activation.values;
  return {activation.scales, DType::f32, values.rows,
          ceil_div(values.cols, run_length(activation.format, values.cols))};
}

}  // namespace

double tolerance(DType type) {
  switch (type) {
    case DType::bf16: return 0x1p-7;
    case DType::f16: return 0x1p-10;
    default: return 5e-5;
  }
}

bool expect_close(const std::string& what, const Matrix& got, const Matrix& want, double allowed, int64_t width) {
  return compare(what, got, want, nullptr, allowed, width);
}

std::string describe(ActFormat format) {
  switch (format.kind) {
    case ActFormat::wide: return "wide";
    case ActFormat::fp8_static: return "fp8_static";
    case ActFormat::fp8_token: return "fp8_token";
    case ActFormat::fp8_group: return "fp8_group";
  }
  return "unknown";
}

std::vector<std::byte> encode(ConstRow values, DType type) {
  std::vector<std::byte> bytes(values.size() * size_of(type));
  from_floats(std::vector<float>(values.begin(), values.end()), type, bytes.data());
  return bytes;
}

void Device::finish() const {
  const auto fence = backend_.make_fence();
  fence->record();
  fence->wait();
}

void* Device::filled(int64_t bytes, uint8_t value) {
  bytes = std::max<int64_t>(bytes, 1);
  void* data = buffers_.emplace_back(backend_.allocate(bytes)).data();
  backend_.fill(data, value, bytes);
  return data;
}

void* Device::host(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  return std::memset(buffers_.emplace_back(backend_.allocate_host(bytes)).data(), 0x7f, bytes);
}

Tensor Device::input(const Matrix& values, DType type) {
  return {array(encode(values.values, type)), type, values.rows, values.cols};
}

Activation Device::input(Matrix& values, DType type, ActFormat format) {
  if (format.kind == ActFormat::wide) return {.values = input(values, type)};
  Matrix stored = values;
  const Matrix scales = scales_for(values, format);
  in_parallel(values.rows, [&](int64_t row) {
    for (int64_t run = 0; run < scales.cols; ++run) {
      const double scale = scales[row][run];
      const Row real = run_of(values[row], format, run);
      round_all(real, DType::e4m3, scale);
      std::ranges::transform(real, run_of(stored[row], format, run).begin(), [&](double x) { return x / scale; });
    }
  });
  return {.values = input(stored, DType::e4m3),
          .scales = has_scales(format) ? input(scales, DType::f32).as<float>() : nullptr,
          .wide = output(values.rows, values.cols, type),
          .format = format};
}

void Device::write(const Tensor& tensor, const Matrix& values) const {
  write(tensor.as<std::byte>(), encode(values.values, tensor.dtype));
}

Matrix Device::read(const Tensor& tensor) const {
  const std::vector<std::byte> bytes = read(tensor.as<std::byte>(), tensor.bytes());
  Matrix result(tensor.rows, tensor.cols);
  in_parallel(tensor.rows, [&](int64_t row) {
    std::vector<float> floats(tensor.cols);
    to_floats(bytes.data() + row * tensor.row_bytes(), tensor.dtype, floats);
    std::ranges::copy(floats, result[row].begin());
  });
  return result;
}

Tensor Device::output(int64_t rows, int64_t cols, DType type) {
  return {filled(rows * cols * size_of(type) + kGuardBytes), type, rows, cols};
}

Activation Device::output(int64_t rows, int64_t cols, DType type, ActFormat format) {
  if (format.kind == ActFormat::wide) return {.values = output(rows, cols, type)};
  Activation result{.values = output(rows, cols, DType::e4m3), .wide = output(rows, cols, type), .format = format};
  if (has_scales(format)) result.scales = output(rows, scales_of(result).cols, DType::f32).as<float>();
  return result;
}

void Device::expect_guard(const std::string& what, const Tensor& tensor) const {
  if (tensor && std::ranges::count(read(tensor.as<uint8_t>() + tensor.bytes(), kGuardBytes), kPoison) != kGuardBytes) {
    report(
        fmt::format("{}: wrote past the end of its {} x {} {} output", what, tensor.rows, tensor.cols, tensor.dtype));
  }
}

bool Device::expect(const std::string& what, const Activation& got, const Matrix& want, double allowed,
                    int64_t width) const {
  const Tensor device_scales = scales_of(got);
  for (const Tensor& tensor : {got.values, got.wide, device_scales}) expect_guard(what, tensor);
  Matrix values = read(got.values.slice(0, want.rows));
  if (got.format.kind == ActFormat::wide) return expect_close(what, values, want, allowed, width);

  Matrix scales = scales_for(want, got.format);
  bool scales_right = true;
  if (has_scales(got.format)) {
    const Matrix chosen = read(device_scales.slice(0, want.rows));
    scales_right = expect_close(what + " scales", chosen, scales, 2 * allowed);
    scales = chosen;
  }
  Matrix saturated = want;
  Matrix best = want;
  in_parallel(want.rows, [&](int64_t row) {
    for (int64_t run = 0; run < scales.cols; ++run) {
      const double scale = scales[row][run];
      const double limit = kE4m3Max * std::abs(scale);
      for (double& value : run_of(values[row], got.format, run)) value *= scale;
      for (double& value : run_of(saturated[row], got.format, run)) value = std::clamp(value, -limit, limit);
      round_all(run_of(best[row], got.format, run), DType::e4m3, scale);
    }
  });
  return compare(what, values, saturated, &best, allowed, width) && scales_right;
}

}  // namespace quire::test
