#include "selftest/experts_clear_values.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/math.h"

namespace quire::test {
namespace {

constexpr int kInputs = 7;  // shares no factor with any tile
constexpr int kLargestCode = 7;
constexpr int kMostDraws = 1 << 20;

double draw_code(Random& random) { return random.below(2 * kLargestCode + 1) - kLargestCode; }

struct Gated {
  double value() const { return gate / (1 + std::exp(-gate)) * multiplier; }

  // How far a correct kernel may be off. It may round both sums and the value to the model's type, and its tanh may
  // have 11 bits. SiLU multiplies the gate's relative error by less than 2, or than 2 - gate for a negative one.
  double doubt(DType dtype) const {
    const double rounding = tolerance(dtype) / 2;
    return std::abs(value()) * rounding * (4 + std::max(0.0, -gate)) + std::abs(gate * multiplier) * 0x1p-11;
  }

  double gate = 0;
  double multiplier = 0;
};

// Draws codes in the channels of input `number` again until none of its values is in doubt.
void clear_ties(Random& random, ConstRow in, int number, DType dtype, ActFormat next, ClearWeights& weights) {
  const int64_t width = weights.codes.rows / 2;
  const auto term = [&](int64_t row, int64_t col) { return in[col] * weights.codes[row][col] * weights.scales[row]; };
  std::vector<Gated> pairs(width);
  std::vector<double> values(width);
  for (int64_t row = 0; row < width; ++row) {
    for (int64_t col = number; col < std::ssize(in); col += kInputs) {
      pairs[row].gate += term(row, col);
      pairs[row].multiplier += term(width + row, col);
    }
    values[row] = std::abs(pairs[row].value());
  }

  const int channels = static_cast<int>(ceil_div(std::ssize(in) - number, kInputs));
  const auto redraw = [&](int64_t row, double& sum) {
    const int col = number + kInputs * random.below(channels);
    sum -= term(row, col);
    weights.codes[row][col] = draw_code(random);
    sum += term(row, col);
  };

  // A scale of the values' own comes from the largest, which so gets the largest code and passes its doubt on.
  const bool own_scale = next.kind != ActFormat::fp8_static;
  const int64_t run = next.kind == ActFormat::fp8_group ? kScaleGroup : width;
  for (int64_t first = 0; first < width; first += run) {
    const ConstRow sharing = ConstRow(values).subspan(first, std::min(run, width - first));
    const int64_t peak = own_scale ? first + (std::ranges::max_element(sharing) - sharing.begin()) : -1;
    const double scale = own_scale ? token_scale(sharing) : next.scale;
    const double scale_doubt = own_scale ? pairs[peak].doubt(dtype) / values[peak] : 0;
    const auto is_clear = [&](const Gated& pair) {
      const double value = std::abs(pair.value());
      const double doubt = pair.doubt(dtype) + value * scale_doubt;
      return (!own_scale || value + doubt < values[peak]) &&
             rounded(value - doubt, DType::e4m3, scale) == rounded(value + doubt, DType::e4m3, scale);
    };
    for (int64_t row = first; row < first + std::ssize(sharing); ++row) {
      for (int draws = 0; row != peak && !is_clear(pairs[row]); ++draws) {
        QUIRE_CHECK(draws < kMostDraws);
        redraw(row, pairs[row].gate);
        redraw(width + row, pairs[row].multiplier);
      }
    }
  }
}

}  // namespace

Matrix disjoint_inputs(Random& random, int width, DType dtype) {
  Matrix in(kInputs, width);
  for (int col = 0; col < width; ++col) {
    // Rows differ in size, so that the scale of one does not fit another.
    const int code = (random.below(2) == 0 ? 1 : -1) * (4 << col % kInputs % 2 << random.below(3));
    in[col % kInputs][col] = rounded(code * kStaticFormat.scale, dtype);
  }
  return in;
}

ClearWeights::ClearWeights(Random& random, const Matrix& in, int width, WeightFormat format, DType dtype,
                           ActFormat next)
    : codes(int64_t{2} * width, in.cols), scales(codes.rows) {
  QUIRE_CHECK(format != WeightFormat::wide);
  for (double& code : codes.values) code = draw_code(random);
  const double typical = 1 / std::sqrt(in.cols);  // for sums of about 1
  for (int row = 0; row < codes.rows; ++row) {
    const bool fresh = format == WeightFormat::fp8_channel || row % width == 0;
    scales[row] = fresh ? static_cast<float>(typical * (0.7 + 0.01 * random.below(60))) : scales[row - 1];
    // A kernel may round a block's weights to 16 bits with their scale.
    if (format == WeightFormat::fp8_block) scales[row] = std::exp2(std::round(std::log2(scales[row])));
  }
  for (int number = 0; number < kInputs; ++number) clear_ties(random, in[number], number, dtype, next, *this);
}

}  // namespace quire::test
