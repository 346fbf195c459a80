#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "backend/ops.h"
#include "base/function_ref.h"

// What each op promises, in plain float64 on the host.
namespace quire::test {

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

using Row = std::span<double>;
using ConstRow = std::span<const double>;

struct Matrix {
  Matrix() = default;
  Matrix(int64_t row_count, int64_t col_count, double value = 0)
      : rows(row_count), cols(col_count), values(rows * cols, value) {}

  Row operator[](int64_t row) { return Row(values).subspan(row * cols, cols); }
  ConstRow operator[](int64_t row) const { return ConstRow(values).subspan(row * cols, cols); }
  void append(const Matrix& more);
  // Keeps its memory and, if the width stays, its rows.
  void resize(int64_t row_count, int64_t col_count);

  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<double> values;
};

void in_parallel(int64_t count, FunctionRef<void(int64_t)> task);

// Number `index` of a bell-shaped series with mean 0 and deviation 1, and none beyond 3.5.
double bell(uint64_t seed, int64_t index);

// The same numbers with every standard library, so that a failure repeats.
class Random {
 public:
  uint64_t bits();
  int below(int bound) { return static_cast<int>(bits() % bound); }
  // Bell-shaped and within 3.5 deviations of the mean, rounded to `type`.
  Matrix matrix(int64_t rows, int64_t cols, DType type, double deviation = 1, double mean = 0);
  std::vector<int32_t> permutation(int count);

 private:
  uint64_t state_ = 0;
};

// What is read back after storing value / scale in `type`.
double rounded(double value, DType type, double scale = 1);
void round_all(Row values, DType type, double scale = 1);
float token_scale(ConstRow row);

// Returns what it divided by. An empty `weight` means no norm.
double rms_norm(Row row, ConstRow weight, double eps);
void undo_rms_norm(Row row, ConstRow weight, double divisor);
void rotate(Row head, std::span<const float> frequencies, int position);
// The Hadamard transform of RopeStoreArgs::mix, which is its own inverse.
void mix(Row head);

Matrix linear(const Matrix& in, const Matrix& weight, ConstRow bias);
Matrix silu_mul(const Matrix& in);

struct Scoring {
  float scale = 1;
  float soft_cap = 0;
  std::vector<float> sinks;  // one for each head, or none
};

// Where a query stands.
struct Place {
  int64_t first_key = 0;  // the row of its sequence's position 0 in the keys and values
  int position = 0;
};

// `places` has an entry for each row of `q`.
Matrix attend(const AttentionDesc& layer, const Scoring& scoring, const Matrix& q, std::span<const Place> places,
              const Matrix& keys, const Matrix& values);
// Adds enough of its own key to a query that this key counts however long the sequence is.
void lean(Row query, ConstRow key, int position);

std::vector<double> log_softmax(ConstRow logits);
// Tokens from the largest logit down, the lowest id first among equals.
std::vector<int32_t> by_logit(ConstRow logits);
// How many of `order` the filters keep. `slack` loosens min-p and top-p by that fraction, or tightens them.
size_t count_kept(ConstRow logits, std::span<const int32_t> order, const RowSampling& sampling, double slack);

}  // namespace quire::test
