#include "selftest/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "backend/random.h"
#include "base/thread_pool.h"

namespace quire::test {
namespace {

double dot(ConstRow a, ConstRow b) { return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0); }

void softmax(Row scores) {
  const double largest = *std::ranges::max_element(scores);
  double sum = 0;
  for (double& score : scores) sum += score = std::exp(score - largest);
  for (double& score : scores) score /= sum;
}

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

void Matrix::resize(int64_t row_count, int64_t col_count) {
  rows = row_count;
  cols = col_count;
  values.resize(rows * cols);
}

double bell(uint64_t seed, int64_t index) {
  const uint64_t x = mix_bits(seed + index * kGoldenGamma);
  const auto sum = static_cast<double>((x & 0xffff) + (x >> 16 & 0xffff) + (x >> 32 & 0xffff) + (x >> 48));
  return (sum / 0xffff - 2) * std::sqrt(3.0);
}

uint64_t Random::bits() { return mix_bits(state_ += kGoldenGamma); }

Matrix Random::matrix(int64_t rows, int64_t cols, DType type, double deviation, double mean) {
  Matrix result(rows, cols);
  const uint64_t seed = bits();
  in_parallel(rows, [&](int64_t row) {
    for (int64_t col = 0; col < cols; ++col) {
      result[row][col] = rounded(mean + bell(seed, row * cols + col) * deviation, type);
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

void mix(Row head) {
  // As a matrix, where the kernels have butterflies.
  const size_t half = head.size() / 2;
  const size_t run = size_t{1} << std::countr_zero(half);
  const std::vector<double> in(head.begin(), head.end());
  for (size_t i = 0; i < head.size(); ++i) {
    const size_t start = i % half / run * run;
    double sum = 0;
    for (size_t j = 0; j < run; ++j) {
      const double pair = i < half ? in[start + j] + in[half + start + j] : in[start + j] - in[half + start + j];
      sum += std::popcount(i % run & j) % 2 == 0 ? pair : -pair;
    }
    head[i] = sum / std::sqrt(2 * run);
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

Matrix attend(const AttentionDesc& layer, const Scoring& scoring, const Matrix& q, std::span<const Place> places,
              const Matrix& keys, const Matrix& values) {
  Matrix out(q.rows, q.cols);
  const int64_t size = layer.head_size;
  const int64_t group = layer.heads / layer.kv_heads;
  // The heads that share keys go together, so that a long context is read once for all of them.
  in_parallel(q.rows * layer.kv_heads, [&](int64_t index) {
    const int64_t token = index % q.rows;
    const int64_t kv_head = index / q.rows;
    const auto [first_key, position] = places[token];
    const int64_t seen = layer.window > 0 ? std::min(layer.window, position + 1) : position + 1;
    const int64_t first = first_key + position + 1 - seen;
    const ConstRow queries = q[token].subspan(kv_head * group * size);
    const Row results = out[token].subspan(kv_head * group * size);

    Matrix weights(group, seen + 1);  // the last is the sink's
    for (int64_t p = 0; p < seen; ++p) {
      const ConstRow key = keys[first + p].subspan(kv_head * size, size);
      for (int64_t head = 0; head < group; ++head) {
        const double score = scoring.scale * dot(key, queries.subspan(head * size, size));
        weights[head][p] = scoring.soft_cap == 0 ? score : scoring.soft_cap * std::tanh(score / scoring.soft_cap);
      }
    }
    for (int64_t head = 0; head < group; ++head) {
      weights[head][seen] = scoring.sinks.empty() ? -kInfinity : scoring.sinks[kv_head * group + head];
      softmax(weights[head]);
    }
    for (int64_t p = 0; p < seen; ++p) {
      const double* value = &values[first + p][kv_head * size];
      for (int64_t head = 0; head < group; ++head) {
        const double weight = weights[head][p];
        double* result = &results[head * size];
        for (int64_t i = 0; i < size; ++i) result[i] += weight * value[i];
      }
    }
  });
  return out;
}

void lean(Row query, ConstRow key, int position) {
  const double share = 0.5 * std::log(position + 1) / std::sqrt(query.size());
  for (size_t i = 0; i < query.size(); ++i) query[i] += share * key[i];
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
