#include "selftest/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/random.h"
#include "base/thread_pool.h"

namespace quire::test {
namespace {

double dot(ConstRow a, ConstRow b) { return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0); }

}  // namespace

void in_parallel(int64_t count, FunctionRef<void(int64_t)> task) {
  static ThreadPool pool(available_cores());
  pool.for_each(count, [&](int64_t index, int) { task(index); });
}

void Matrix::append(const Matrix& more) {
  rows += more.rows;
  cols = more.cols;
  values.insert(values.end(), more.values.begin(), more.values.end());
}

uint64_t Random::bits() { return mix_bits(state_ += kGoldenGamma); }

Matrix Random::matrix(int64_t rows, int64_t cols, DType type, double deviation, double mean) {
  Matrix result(rows, cols);
  const uint64_t seed = bits();
  in_parallel(rows, [&](int64_t row) {
    for (int64_t col = 0; col < cols; ++col) {
      const uint64_t x = mix_bits(seed + (row * cols + col) * kGoldenGamma);
      const auto sum = static_cast<double>((x & 0xffff) + (x >> 16 & 0xffff) + (x >> 32 & 0xffff) + (x >> 48));
      result[row][col] = rounded(mean + (sum / 0xffff - 2) * std::sqrt(3.0) * deviation, type);
    }
  });
  return result;
}

std::vector<int32_t> Random::permutation(int count) {
  std::vector<int32_t> result(count);
  std::iota(result.begin(), result.end(), 0);
  for (int i = count - 1; i > 0; --i) std::swap(result[i], result[below(i + 1)]);
  return result;
}

double rounded(double value, DType type, double scale) {
  const auto stored = static_cast<float>(value / scale);
  switch (type) {
    case DType::f16: return f16_to_float(float_to_f16(stored)) * scale;
    case DType::bf16: return bf16_to_float(float_to_bf16(stored)) * scale;
    case DType::e4m3: return e4m3_to_float(float_to_e4m3(stored)) * scale;
    case DType::e5m2: return e5m2_to_float(float_to_e5m2(stored)) * scale;
    default: return stored * scale;
  }
}

void round_all(Row values, DType type, double scale) {
  for (double& value : values) value = rounded(value, type, scale);
}

float token_scale(ConstRow row) {
  double largest = kMinAmax;
  for (const double value : row) largest = std::abs(value) > largest ? std::abs(value) : largest;
  return static_cast<float>(largest / kE4m3Max);
}

double rms_norm(Row row, ConstRow weight, double eps) {
  if (weight.empty()) return 1;
  const double divisor = std::sqrt(dot(row, row) / static_cast<double>(row.size()) + eps);
  for (size_t i = 0; i < row.size(); ++i) row[i] *= weight[i] / divisor;
  return divisor;
}

void undo_rms_norm(Row row, ConstRow weight, double divisor) {
  for (size_t i = 0; i < weight.size(); ++i) row[i] *= divisor / weight[i];
}

void rotate(Row head, std::span<const float> frequencies, int position) {
  const size_t half = frequencies.size();
  for (size_t i = 0; i < half; ++i) {
    const double angle = static_cast<float>(position) * frequencies[i];
    if (angle == 0) continue;
    const double x = head[i];
    const double y = head[i + half];
    head[i] = x * std::cos(angle) - y * std::sin(angle);
    head[i + half] = y * std::cos(angle) + x * std::sin(angle);
  }
}

Matrix linear(const Matrix& in, const Matrix& weight, ConstRow bias) {
  Matrix out(in.rows, weight.rows);
  in_parallel(in.rows, [&](int64_t token) {
    for (int64_t i = 0; i < weight.rows; ++i) out[token][i] = dot(in[token], weight[i]) + bias[i];
  });
  return out;
}

Matrix silu_mul(const Matrix& in) {
  Matrix out(in.rows, in.cols / 2);
  for (int64_t token = 0; token < in.rows; ++token) {
    const ConstRow row = in[token];
    for (int64_t i = 0; i < out.cols; ++i) out[token][i] = row[i] / (1 + std::exp(-row[i])) * row[out.cols + i];
  }
  return out;
}

Matrix attend(const AttentionDesc& layer, const Matrix& q, const Matrix& keys, const Matrix& values, double scale) {
  Matrix out(q.rows, q.cols);
  const int64_t size = layer.head_size;
  in_parallel(q.rows * layer.heads, [&](int64_t index) {
    const int64_t token = index / layer.heads;
    const int64_t head = index % layer.heads;
    const int64_t kv_start = head / (layer.heads / layer.kv_heads) * size;
    std::vector<double> scores(keys.rows - q.rows + token + 1);
    const auto seen = std::ssize(scores);
    for (int64_t p = 0; p < seen; ++p) {
      scores[p] = scale * dot(q[token].subspan(head * size, size), keys[p].subspan(kv_start, size));
    }
    scores = log_softmax(scores);
    const Row result = out[token].subspan(head * size, size);
    for (int64_t p = 0; p < seen; ++p) {
      const double weight = std::exp(scores[p]);
      const ConstRow value = values[p].subspan(kv_start, size);
      for (int64_t i = 0; i < size; ++i) result[i] += weight * value[i];
    }
  });
  return out;
}

std::vector<double> log_softmax(ConstRow logits) {
  const double largest = *std::ranges::max_element(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - largest);
  const double normalizer = largest + std::log(sum);
  std::vector<double> result(logits.begin(), logits.end());
  for (double& value : result) value -= normalizer;
  return result;
}

std::vector<int32_t> by_logit(ConstRow logits) {
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
  return order;
}

size_t count_kept(ConstRow logits, std::span<const int32_t> order, const RowSampling& sampling, double slack) {
  const auto weight = [&](size_t i) { return std::exp((logits[order[i]] - logits[order[0]]) / sampling.temperature); };
  const auto with_ties = [&](size_t count) {
    while (count < order.size() && logits[order[count]] == logits[order[count - 1]]) ++count;
    return count;
  };

  size_t kept = 1;
  while (kept < order.size() && weight(kept) >= sampling.min_p * (1 - slack)) ++kept;
  kept = with_ties(kept);
  if (sampling.top_k > 0) kept = with_ties(std::min<size_t>(kept, sampling.top_k));
  if (sampling.top_p >= 1) return kept;

  double total = 0;
  for (size_t i = 0; i < kept; ++i) total += weight(i);
  size_t nucleus = 1;
  for (double mass = 1; nucleus < kept && mass < sampling.top_p * (1 + slack) * total;) mass += weight(nucleus++);
  return with_ties(nucleus);
}

}  // namespace quire::test
