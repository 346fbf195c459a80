#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "backend/random.h"
#include "selftest/fixture.h"

namespace quire::test {
namespace {

constexpr int kMaxLength = 40;
constexpr int kMaxTop = 20;
constexpr int32_t kGivenToken = 17;  // what the token table holds before sampling

struct Draw {
  Sampled sampled;
  int position;
  std::vector<TopLogprob> top;
};

// Samples all of `logits`, after two other batches have used the workspace.
std::vector<Draw> sample(Backend& backend, const Matrix& logits, const std::vector<RowSampling>& sampling) {
  Device device(backend);
  const int count = static_cast<int>(logits.rows);
  std::vector<int32_t> rows = Random().permutation(count + 1);
  std::vector<RowSampling> by_row(rows.size());
  std::vector<int32_t> lengths(rows.size());
  std::vector<int32_t> tokens(rows.size() * kMaxLength, kGivenToken);
  rows.pop_back();

  SampleArgs args{.logits = device.input(logits, DType::f32), .any_filter = false, .any_logprobs = false};
  for (int i = 0; i < count; ++i) {
    by_row[rows[i]] = sampling[i];
    lengths[rows[i]] = 1 + i % (kMaxLength - 1);
    args.any_filter |= sampling[i].top_k > 0 || sampling[i].top_p < 1 || sampling[i].min_p > 0;
    args.any_logprobs |= sampling[i].logprobs >= 0;
  }
  args.rows = device.array(rows);
  args.tables = {.tokens = device.array(tokens),
                 .lengths = device.array(lengths),
                 .sampling = device.array(by_row),
                 .max_len = kMaxLength};
  args.workspace = device.filled(backend.sample_workspace(count), 0);
  args.max_top = kMaxTop;
  for (const int rows_now : {count, 1 + count / 9, count}) {
    args.logits.rows = rows_now;
    args.out = static_cast<Sampled*>(device.host(logits.rows * sizeof(Sampled)));
    args.top = static_cast<TopLogprob*>(device.host(logits.rows * kMaxTop * sizeof(TopLogprob)));
    backend.sample(args);
  }
  device.finish();

  std::vector<Draw> draws;
  for (int64_t i = 0; i < count; ++i) {
    const TopLogprob* top = args.top + i * kMaxTop;
    draws.push_back({args.out[i], lengths[rows[i]], {top, top + std::max(0, sampling[i].logprobs)}});
    tokens[rows[i] * kMaxLength + lengths[rows[i]]] = std::max(0, args.out[i].token);
  }
  EXPECT_TRUE(device.read(args.tables.tokens, std::ssize(tokens)) == tokens) << "the token table is wrong";
  EXPECT_TRUE(device.read(args.tables.lengths, std::ssize(lengths)) == lengths) << "the lengths changed";
  EXPECT_TRUE(device.read(args.logits.as<std::byte>(), args.logits.bytes()) == encode(logits.values, DType::f32))
      << "the logits changed";
  return draws;
}

// These two return what is wrong, or nothing.
std::string judge_token(ConstRow logits, std::span<const int32_t> order, const RowSampling& sampling,
                        const Draw& draw) {
  const int32_t token = draw.sampled.token;
  const auto unless = [&](int32_t want) { return token == want ? "" : fmt::format("token {} for {}", token, want); };
  if (draw.position < sampling.known) return unless(kGivenToken);
  if (sampling.temperature == 0) return unless(order[0]);

  // In float32 a filter's edge, or the order of two close scores, may fall either way.
  constexpr double kSlack = 1e-4;
  const uint64_t key = noise_key(sampling.seed, draw.position);
  const auto score = [&](int32_t id) { return logits[id] / sampling.temperature + gumbel_noise(key, id); };
  const int32_t best = std::ranges::max(order.first(count_kept(logits, order, sampling, -kSlack)), {}, score);
  const size_t kept = count_kept(logits, order, sampling, kSlack);
  const size_t place = std::ranges::find(order, token) - order.begin();
  if (place >= kept) return fmt::format("{}: in place {}, and the filters keep {}", unless(best), place, kept);
  return score(token) >= score(best) - kSlack
             ? ""
             : fmt::format("{}: scores {} and {}", unless(best), score(token), score(best));
}

std::string judge_logprobs(ConstRow logits, std::span<const int32_t> order, const Draw& draw) {
  const std::vector<double> logprobs = log_softmax(logits);
  const auto [token, rank, logprob] = draw.sampled;
  const auto want_rank = 1 + std::ranges::count_if(logits, [&, id = token](double x) { return x > logits[id]; });
  if (rank != want_rank) return fmt::format("rank {} for {}", rank, want_rank);

  std::set<int32_t> missing(order.begin(), order.begin() + std::ssize(draw.top));
  for (const TopLogprob& entry : draw.top) {
    if (missing.erase(entry.token) == 0) return fmt::format("token {} is wrongly among the top", entry.token);
  }
  std::vector<TopLogprob> entries = draw.top;
  entries.push_back({token, logprob});
  for (const auto [id, value] : entries) {
    if (value != logprobs[id] && !(std::abs(value - logprobs[id]) < 1e-4)) {
      return fmt::format("token {} has logprob {} for {}", id, value, logprobs[id]);
    }
  }
  return "";
}

std::string judge(ConstRow logits, const RowSampling& sampling, const Draw& draw) {
  if (std::ranges::any_of(logits, [](double x) { return !(x < kInfinity); }) ||
      std::ranges::max(logits) == -kInfinity) {
    return draw.sampled.token == -1 ? "" : fmt::format("token {} from unusable logits", draw.sampled.token);
  }
  const std::vector<int32_t> order = by_logit(logits);
  const std::string fault = judge_token(logits, order, sampling, draw);
  return fault.empty() && sampling.logprobs >= 0 ? judge_logprobs(logits, order, draw) : fault;
}

std::vector<Draw> expect_draws(Backend& backend, const std::string& what, const Matrix& logits,
                               std::vector<RowSampling> sampling) {
  // The settings repeat down the rows, each time with another seed.
  const size_t period = sampling.size();
  sampling.resize(logits.rows);
  for (size_t i = 0; i < sampling.size(); ++i) {
    sampling[i] = sampling[i % period];
    sampling[i].seed = mix_bits(i / 8);
  }
  std::vector<Draw> draws = sample(backend, logits, sampling);
  int faults = 0;
  for (int64_t i = 0; i < logits.rows && faults < 2; ++i) {
    const RowSampling& s = sampling[i];
    const std::string fault = judge(logits[i], s, draws[i]);
    if (fault.empty()) continue;
    ++faults;
    report(fmt::format("{}, row {} of {} x {} (temperature {}, top_k {}, top_p {}, min_p {}, logprobs {}): {}", what, i,
                       logits.rows, logits.cols, s.temperature, s.top_k, s.top_p, s.min_p, s.logprobs, fault));
  }
  return draws;
}

std::vector<RowSampling> every_kind() {
  return {{.temperature = 0, .top_k = 5, .logprobs = kMaxTop},
          {.temperature = 0.7F, .logprobs = 0},
          {.temperature = 2, .top_k = 1},
          {.temperature = 3, .top_k = 40, .logprobs = 5},
          {.temperature = 1.3F, .top_k = 3000},
          {.top_k = 1 << 30},
          {.temperature = 0.8F, .top_p = 0.9F, .logprobs = 1},
          {.temperature = 4, .top_p = 0.3F},
          {.top_p = 1e-6F},
          {.temperature = 1.5F, .min_p = 0.1F},
          {.min_p = 1},
          {.temperature = 0.01F, .top_p = 0.95F},
          {.temperature = 2, .top_k = 30, .top_p = 0.7F, .min_p = 0.02F, .logprobs = 3},
          {.top_k = 2, .logprobs = 4, .known = kMaxLength}};
}

Matrix repeated(const Matrix& row, int count) {
  Matrix result;
  for (int i = 0; i < count; ++i) result.append(row);
  return result;
}

TEST_P(UntypedOps, SampleGreedyTakesTheLowestOfTheLargest) {
  for (const int vocabulary : {50, 1003, 152064}) {
    Matrix logits = random_.matrix(5, vocabulary, DType::f32, 2, -20);
    logits[1][0] = logits[2][vocabulary - 1] = 3;
    for (int i = 0; i < 6; ++i) logits[3][random_.below(vocabulary)] = 1;
    std::ranges::fill(logits[4], -3);
    expect_draws(backend(), "greedy", logits, {{.temperature = 0}});
  }
}

TEST_P(UntypedOps, SampleAgreesWithTheReferenceDraw) {
  for (const auto& [rows, vocabulary] : {std::pair{700, 50}, {140, 1003}, {14, 32001}, {gpu() ? 28 : 7, 152064}}) {
    const Matrix logits = random_.matrix(rows, vocabulary, DType::f32, 3, 1);
    expect_draws(backend(), "mixed", logits, every_kind());
    if (vocabulary < 50000) expect_draws(backend(), "no filter", logits, {{.temperature = 0.6F}, {.temperature = 0}});
  }
  const Matrix logits = random_.matrix(1, 128256, DType::f32, 3);
  expect_draws(backend(), "alone", logits, {{}});
  expect_draws(backend(), "alone", logits, {{.top_k = 50, .top_p = 0.9F, .logprobs = 2}});
}

TEST_P(UntypedOps, SampleKeepsTies) {
  for (const auto& [rows, vocabulary] : {std::pair{420, 61}, {14, 49152}}) {
    Matrix logits = random_.matrix(rows, vocabulary, DType::f32, 1.5);
    // Small negative values become -0, which ties with +0.
    for (double& logit : logits.values) logit = std::round(logit);
    expect_draws(backend(), "whole numbers", logits, every_kind());
    for (double& logit : logits.values) logit = std::min(logit, 0.0);
    expect_draws(backend(), "zeros on top", logits, every_kind());
  }
}

TEST_P(UntypedOps, SampleFiltersInOrder) {
  Matrix row(1, 50, -kInfinity);
  const std::vector<std::pair<int, double>> shares = {{31, 0.3}, {4, 0.2},  {49, 0.15},
                                                      {0, 0.15}, {8, 0.12}, {20, 0.08}};
  for (const auto& [token, share] : shares) row[0][token] = rounded(std::log(share), DType::f32);
  const std::vector<std::pair<RowSampling, std::set<int>>> cases = {
      {{.top_k = 3}, {31, 4, 49, 0}},
      {{.top_p = 0.45F}, {31, 4}},
      {{.top_p = 0.55F}, {31, 4, 49, 0}},
      {{.min_p = 0.35F}, {31, 4, 49, 0, 8}},
      {{.temperature = 0.5F, .min_p = 0.35F}, {31, 4}},
      {{.top_k = 2, .top_p = 0.55F}, {31}},
      {{.top_p = 0.6F, .min_p = 0.45F}, {31, 4}},
      {{.top_k = 3, .top_p = 0.6F}, {31, 4}},
  };
  for (size_t i = 0; i < cases.size(); ++i) {
    std::set<int> seen;
    for (const Draw& draw : expect_draws(backend(), "order", repeated(row, 200), {cases[i].first})) {
      seen.insert(draw.sampled.token);
    }
    EXPECT_EQ(seen, cases[i].second) << "case " << i;
  }
}

TEST_P(UntypedOps, SampleFollowsTheDistribution) {
  constexpr int kDraws = 8000;
  Matrix row = random_.matrix(1, 50, DType::f32, 0.7);
  std::vector<double> counts(50);
  for (const Draw& draw : expect_draws(backend(), "chi-square", repeated(row, kDraws), {{.temperature = 0.8F}})) {
    ++counts.at(draw.sampled.token);
  }
  for (double& logit : row.values) logit /= 0.8;
  const std::vector<double> logprobs = log_softmax(row.values);
  double chi_square = 0;
  for (size_t token = 0; token < counts.size(); ++token) {
    const double expected = kDraws * std::exp(logprobs[token]);
    chi_square += (counts[token] - expected) * (counts[token] - expected) / expected;
  }
  EXPECT_LT(chi_square, 85.4);  // passed by chance once in 1,000, with 49 degrees of freedom
}

TEST_P(UntypedOps, SampleTakesKnownTokens) {
  // Positions run from 1 to 39, so they fall on both sides of `known`.
  const Matrix logits = random_.matrix(39, 1003, DType::f32, 3);
  expect_draws(backend(), "known", logits, {{.known = 20}});
  expect_draws(backend(), "known", logits, {{.temperature = 0, .logprobs = 2, .known = 20}});
}

TEST_P(UntypedOps, SampleNeverDrawsMinusInfinity) {
  for (const int vocabulary : {50, 20011}) {
    for (const int finite : {1, 6, 30}) {
      Matrix logits(14, vocabulary, -kInfinity);
      for (int64_t row = 0; row < logits.rows; ++row) {
        for (const double logit : random_.matrix(1, finite, DType::f32).values) {
          logits[row][random_.below(vocabulary)] = logit;
        }
      }
      expect_draws(backend(), fmt::format("{} finite", finite), logits, every_kind());
    }
  }
}

TEST_P(UntypedOps, SampleF7BadRowsFailAlone) {
  for (const int vocabulary : {50, 32001}) {
    Matrix logits = random_.matrix(10, vocabulary, DType::f32, 3);
    logits[0][vocabulary - 1] = kNan;
    logits[2][0] = -kNan;
    logits[3][vocabulary / 2] = kInfinity;
    std::ranges::fill(logits[6], -kInfinity);
    std::ranges::fill(logits[7], kNan);
    expect_draws(backend(), "mixed", logits, every_kind());
    expect_draws(backend(), "greedy", logits, {{.temperature = 0}});
    expect_draws(backend(), "no filter", logits, {{}});
  }
}

}  // namespace
}  // namespace quire::test
