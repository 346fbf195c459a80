#include "selftest/attention_data.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>

#include "selftest/device.h"

namespace quire::test {
namespace {

// One wrong head would vanish in a long sequence's error, so each is also held to this many times the bound.
constexpr double kHeadAllowance = 4;

// Each code's value. The matrix decodes some 20 billion of them.
std::vector<float> decode_all(DType type) {
  std::vector<float> values(size_t{1} << 8 * size_of(type));
  for (size_t code = 0; code < values.size(); ++code) to_floats(&code, type, {&values[code], 1});
  return values;
}

// One token's values, times their scales.
void decode(const Output& output, int64_t token, Row row) {
  const Tensor values = output.values.slice(token, 1);
  if (output.format.kind == ActFormat::wide) {
    static const std::vector<float> f16 = decode_all(DType::f16);
    static const std::vector<float> bf16 = decode_all(DType::bf16);
    const float* table = values.dtype == DType::f16 ? f16.data() : bf16.data();
    for (int64_t i = 0; i < values.cols; ++i) row[i] = table[values.as<uint16_t>()[i]];
    return;
  }
  static const std::vector<float> e4m3 = decode_all(DType::e4m3);
  const int64_t run = output.format.kind == ActFormat::fp8_group ? kScaleGroup : values.cols;
  const int64_t runs = ceil_div(values.cols, run);
  for (int64_t at = 0; at < runs; ++at) {
    const double scale = output.scales ? output.scales[token * runs + at] : output.format.scale;
    const int64_t end = std::min(values.cols, (at + 1) * run);
    for (int64_t i = at * run; i < end; ++i) row[i] = e4m3[values.as<uint8_t>()[i]] * scale;
  }
}

double relative(double squared_error, double squared_norm) {
  return std::isnan(squared_error) ? kInfinity : std::sqrt(squared_error / squared_norm);
}

}  // namespace

struct AttentionData::TokenError {
  double squared_error = 0;
  double squared_norm = 0;
  int wrong_heads = 0;
  int nan_heads = 0;
  // The worst head, and the worst channel in it.
  double worst = 0;
  int head = 0;
  int channel = 0;
  double got = 0;
  double want = 0;
};

void AttentionData::make(const Problem& problem) {
  problem_ = problem;
  const AttentionDesc& layer = problem.layer;
  scoring_ = {static_cast<float>(kSharpness / std::sqrt(layer.head_size)), problem.soft_cap};
  for (int head = 0; problem.sinks && head < layer.heads; ++head) {
    scoring_.sinks.push_back(static_cast<float>(4 + bell(3, head)));
  }

  std::vector<Place> places;  // of each row of qkv
  std::vector<Place> fresh;
  std::vector<Place> checked;
  rows_.clear();
  int64_t first_key = 0;
  for (const auto [cached, query] : problem.shapes) {
    const int step = problem.chunk > 0 ? problem.chunk : query;
    for (int position = 0; position < cached; ++position) places.push_back({first_key, position});
    for (int index = 0; index < query; ++index) {
      const bool check = index % problem.stride == 0 || (index + 1) % step <= 1 || index + 1 == query;
      rows_.push_back(check ? static_cast<int>(checked.size()) : -1);
      fresh.push_back({first_key, cached + index});
      if (check) checked.push_back(fresh.back());
    }
    first_key += cached + query;
  }
  cached_tokens_ = static_cast<int>(places.size());
  places.insert(places.end(), fresh.begin(), fresh.end());

  queries_.resize(std::ssize(checked), int64_t{layer.heads} * layer.head_size);
  keys_.resize(first_key, int64_t{layer.kv_heads} * layer.head_size);
  values_.resize(first_key, keys_.cols);
  const int64_t row_bytes = (queries_.cols + 2 * keys_.cols) * size_of(layer.dtype);
  qkv_.resize((first_key + kPadding) * row_bytes);
  std::memset(&qkv_[first_key * row_bytes], kPoison, kPadding * row_bytes);
  in_parallel(first_key, [&](int64_t row) {
    const bool has_query = row >= cached_tokens_;
    const int kept = has_query ? rows_[row - cached_tokens_] : -1;
    make_token(places[row], has_query, kept < 0 ? Row() : queries_[kept], &qkv_[row * row_bytes]);
  });
  want_ = attend(layer, scoring_, queries_, checked, keys_, values_);
}

void AttentionData::make_token(const Place& place, bool has_query, Row kept_query, std::byte* out) {
  const AttentionDesc& layer = problem_.layer;
  const int64_t row = place.first_key + place.position;
  const auto draw = [&](Row values, uint64_t seed, double mean) {
    const int64_t count = std::ssize(values);
    for (int64_t i = 0; i < count; ++i) values[i] = mean + bell(seed, row * count + i);
  };
  // Rounding an FP8 value times its scale to 16 bits moves it too little to change its code.
  const auto emit = [&](Row values, DType type, float scale) {
    round_all(values, type, is_fp8(type) ? scale : 1);
    const std::vector<std::byte> bytes = encode(values, layer.dtype);
    std::ranges::copy(bytes, out);
    out += bytes.size();
  };

  draw(keys_[row], 0, 0);
  draw(values_[row], 1, problem_.value_mean);
  if (has_query) {
    std::vector<double> query(queries_.cols);
    draw(query, 2, 0);
    for (int64_t head = 0; head < layer.heads; ++head) {
      lean(Row(query).subspan(head * layer.head_size, layer.head_size),
           keys_[row].subspan(head / (layer.heads / layer.kv_heads) * layer.head_size), place.position);
    }
    emit(query, layer.query_dtype(), kCacheScales.q_scale);
    if (!kept_query.empty()) std::ranges::copy(query, kept_query.begin());
  } else {
    out = std::fill_n(out, queries_.cols * size_of(layer.dtype), std::byte{0});
  }
  emit(keys_[row], layer.cache_dtype, kCacheScales.k_scale);
  emit(values_[row], layer.cache_dtype, kCacheScales.v_scale);
}

AttentionData::TokenError AttentionData::measure(const Output& output, int token, double allowed) const {
  thread_local std::vector<double> got;
  got.resize(want_.cols);
  decode(output, token, got);
  // A token without a reference is compared with itself, which still finds what is not finite.
  const bool checked = rows_[token] >= 0;
  const ConstRow want = checked ? want_[rows_[token]] : ConstRow(got);

  TokenError result;
  const int64_t size = problem_.layer.head_size;
  for (int head = 0; head < problem_.layer.heads; ++head) {
    double squared_error = 0;
    double squared_norm = 0;
    for (int64_t i = head * size; i < (head + 1) * size; ++i) {
      squared_error += (got[i] - want[i]) * (got[i] - want[i]);
      squared_norm += want[i] * want[i];
    }
    result.squared_error += squared_error;
    result.squared_norm += checked ? squared_norm : 0;
    const double error = relative(squared_error, squared_norm);
    result.wrong_heads += error > kHeadAllowance * allowed ? 1 : 0;
    result.nan_heads += std::isnan(squared_error) ? 1 : 0;
    if (error > result.worst) std::tie(result.worst, result.head) = std::pair(error, head);
  }

  double largest = -1;
  for (int64_t i = result.head * size; i < (result.head + 1) * size; ++i) {
    const double error = std::isnan(got[i]) ? kInfinity : std::abs(got[i] - want[i]);
    if (error <= largest) continue;
    largest = error;
    result.channel = static_cast<int>(i % size);
    result.got = got[i];
    result.want = checked ? want[i] : kNan;
  }
  return result;
}

Verdict AttentionData::conclude(std::span<const TokenError> errors, double allowed) const {
  Verdict verdict;
  for (const auto [cached, query] : problem_.shapes) {
    const auto own = errors.first(query);
    errors = errors.subspan(query);
    TokenError sum;
    int first_wrong = -1;
    int last_wrong = -1;
    for (int token = 0; token < query; ++token) {
      sum.squared_error += own[token].squared_error;
      sum.squared_norm += own[token].squared_norm;
      sum.wrong_heads += own[token].wrong_heads;
      sum.nan_heads += own[token].nan_heads;
      if (own[token].wrong_heads > 0 && first_wrong < 0) first_wrong = token;
      if (own[token].wrong_heads > 0) last_wrong = token;
    }
    const double error = relative(sum.squared_error, sum.squared_norm);
    verdict.error = std::max(verdict.error, error);
    if (error <= allowed && sum.wrong_heads == 0) continue;

    const auto worst = std::ranges::max_element(own, {}, &TokenError::worst);
    verdict.failure += fmt::format("\n  sequence {}+{}: error {:.3g} of {} allowed", cached, query, error, allowed);
    if (sum.wrong_heads > 0) {
      verdict.failure += fmt::format("; {} of {} heads far off ({} NaN) in tokens {}-{}", sum.wrong_heads,
                                     query * problem_.layer.heads, sum.nan_heads, first_wrong, last_wrong);
    }
    verdict.failure += fmt::format("; worst token {} head {}: {:.3g}, [{}] is {:.4g} for {:.4g}", worst - own.begin(),
                                   worst->head, worst->worst, worst->channel, worst->got, worst->want);
  }
  return verdict;
}

std::vector<Verdict> AttentionData::judge(std::span<const Output> outputs, std::span<const double> allowed) const {
  const int64_t tokens = new_tokens();
  std::vector<TokenError> errors(outputs.size() * tokens);
  in_parallel(std::ssize(errors), [&](int64_t index) {
    errors[index] = measure(outputs[index / tokens], static_cast<int>(index % tokens), allowed[index / tokens]);
  });
  std::vector<Verdict> verdicts(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) verdicts[i] = conclude({&errors[i * tokens], rows_.size()}, allowed[i]);
  return verdicts;
}

}  // namespace quire::test
