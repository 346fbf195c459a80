// What `sample` reports in each mode, and `score`.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <vector>

#include "selftest/fixture.h"

namespace quire::test {
namespace {

using Tokens = std::vector<int32_t>;

// On a grid, so that there are ties, and dividing by a temperature in float32 makes no new ones.
Matrix random_logits(Random& random, int64_t rows, int vocabulary) {
  Matrix logits = random.matrix(rows, vocabulary, DType::f32, 3, 1);
  for (double& logit : logits.values) logit = random.below(8) == 0 ? -kInfinity : std::round(logit * 64) / 64;
  return logits;
}

// What is wrong with a report of `values`, or nothing.
std::string judge(ConstRow values, bool normalize, const Sampled& got, std::span<const TopLogprob> top,
                  const Tokens& listed) {
  const std::vector<double> want = normalize ? log_softmax(values) : std::vector(values.begin(), values.end());
  const auto rank = 1 + std::ranges::count_if(values, [&](double x) { return x > values[got.token]; });
  if (got.rank != rank) return fmt::format("rank {} for {}", got.rank, rank);

  Tokens order(values.size());
  std::iota(order.begin(), order.end(), 0);
  const auto last = order.begin() + (listed.empty() ? std::ssize(top) : 0);
  std::nth_element(order.begin(), last, order.end(),
                   [&](int32_t a, int32_t b) { return values[a] != values[b] ? values[a] > values[b] : a < b; });
  std::set<int32_t> missing(order.begin(), last);
  for (size_t i = 0; i < top.size(); ++i) {
    if (listed.empty() ? missing.erase(top[i].token) == 0 : top[i].token != listed[i]) {
      return fmt::format("entry {} is wrongly token {}", i, top[i].token);
    }
  }
  std::vector<TopLogprob> entries(top.begin(), top.end());
  entries.push_back({got.token, got.logprob});
  for (const auto [id, value] : entries) {
    if (value != want[id] && !(std::abs(value - want[id]) < 1e-4))
      return fmt::format("token {} has {} for {}", id, value, want[id]);
  }
  return "";
}

// In float32 a filter's edge may fall either way, so each edge within a small slack is tried.
std::string judge_processed(ConstRow logits, const RowSampling& sampling,
                            FunctionRef<std::string(ConstRow)> judge_values) {
  if (sampling.temperature == 0) return judge_values(logits);
  const Tokens order = by_logit(logits);
  std::set<double> edges;
  const size_t most = count_kept(logits, order, sampling, 1e-4);
  for (size_t kept = count_kept(logits, order, sampling, -1e-4); kept <= most; ++kept)
    edges.insert(logits[order[kept - 1]]);
  std::string fault;
  for (const double edge : edges) {
    std::vector<double> values(logits.begin(), logits.end());
    for (double& value : values) value = value < edge ? -kInfinity : value / sampling.temperature;
    fault = judge_values(values);
    if (fault.empty()) break;
  }
  return fault;
}

struct Ask {
  const char* name;
  RowSampling sampling;
  Tokens listed;
};

void expect_reports(Backend& backend, int vocabulary, const std::vector<Ask>& asks, bool with_raw) {
  constexpr int32_t kKnownToken = 17;
  Device device(backend);
  Random random;
  const int64_t count = std::ssize(asks);
  const Matrix logits = random_logits(random, count, vocabulary);
  const Matrix raw = with_raw ? random_logits(random, count, vocabulary) : logits;
  const Tokens rows = random.permutation(static_cast<int>(count));
  std::vector<RowSampling> sampling(count);
  std::vector<RowRules> rules(count);
  SampleArgs args{.logits = device.input(logits, DType::f32), .rows = device.array(rows), .any_filter = false};
  for (int64_t i = 0; i < count; ++i) {
    const auto& [name, s, listed] = asks[i];
    sampling[rows[i]] = s;
    rules[rows[i]].logprob_tokens = {5, static_cast<int32_t>(listed.size())};
    std::ranges::copy(listed, rules[rows[i]].words + 5);
    args.max_top = std::max({args.max_top, s.logprobs, static_cast<int>(listed.size())});
    args.any_filter |= s.top_k > 0 || s.top_p < 1 || s.min_p > 0;
  }
  args.tables = {.tokens = device.array(Tokens(2 * count, kKnownToken)),
                 .lengths = device.array(Tokens(count, 1)),
                 .sampling = device.array(sampling),
                 .max_len = 2,
                 .rules = device.array(rules)};
  args.workspace = device.filled(backend.sample_workspace(static_cast<int>(count)), 0);
  if (with_raw) args.raw = device.input(raw, DType::f32);

  Tokens first_draws;
  for (const auto& [mode, mode_name] : {std::pair{LogprobsMode::raw_logprobs, "raw_logprobs"},
                                        {LogprobsMode::raw_logits, "raw_logits"},
                                        {LogprobsMode::processed_logprobs, "processed_logprobs"},
                                        {LogprobsMode::processed_logits, "processed_logits"}}) {
    args.mode = mode;
    args.out = static_cast<Sampled*>(device.host(count * int64_t{sizeof(Sampled)}));
    args.top = static_cast<TopLogprob*>(device.host(count * args.max_top * int64_t{sizeof(TopLogprob)}));
    backend.sample(args);
    device.finish();
    for (int64_t i = 0; i < count; ++i) {
      const Ask& ask = asks[i];
      const Sampled& got = args.out[i];
      if (mode == LogprobsMode::raw_logprobs) first_draws.push_back(got.token);
      const auto judge_values = [&, normalize = std::string_view(mode_name).ends_with("logprobs")](ConstRow values) {
        const size_t entries = ask.listed.empty() ? ask.sampling.logprobs : ask.listed.size();
        return judge(values, normalize, got, {args.top + i * args.max_top, entries}, ask.listed);
      };
      const int32_t expected = ask.sampling.known > 1 ? kKnownToken
                               : ask.sampling.temperature == 0
                                   ? static_cast<int32_t>(std::ranges::max_element(logits[i]) - logits[i].begin())
                                   : first_draws[i];
      std::string fault;
      if (got.token != expected || got.token < 0 || got.token >= vocabulary) {
        fault = fmt::format("drew {} for {}", got.token, expected);
      } else if (ask.sampling.logprobs >= 0) {
        fault = std::string_view(mode_name).starts_with("raw") ? judge_values(raw[i])
                                                               : judge_processed(logits[i], ask.sampling, judge_values);
      }
      if (!fault.empty()) {
        report(fmt::format("{}, '{}', vocabulary {}{}: {}", mode_name, ask.name, vocabulary,
                           with_raw ? ", with raw" : "", fault));
      }
    }
  }
}

TEST_P(UntypedOps, LogprobsInEveryMode) {
  for (const int vocabulary : {50, 1003, gpu() ? 152064 : 8003}) {
    Tokens many(256);
    for (int32_t& token : many) token = random_.below(vocabulary);
    const std::vector<Ask> asks = {
        {"greedy ignores filters", {.temperature = 0, .top_k = 2, .logprobs = 5}},
        {"temperature", {.temperature = 0.7F, .logprobs = 20}},
        {"no report", {.top_k = 3}},
        {"chosen alone", {.temperature = 2, .min_p = 0.1F, .logprobs = 0}},
        {"more entries than top_k keeps", {.temperature = 1.5F, .top_k = 3, .logprobs = 12}},
        {"all filters", {.temperature = 2, .top_k = 30, .top_p = 0.7F, .min_p = 0.02F, .logprobs = 40}},
        {"known token, filtered out", {.top_k = 1, .logprobs = 2, .known = 2}},
        {"listed", {.temperature = 0.8F, .top_p = 0.9F, .logprobs = 0}, {vocabulary - 1, 0, 9, 9, 4}},
        {"fewer listed than logprobs", {.temperature = 0, .logprobs = 6}, {3}},
        {"256 listed", {.logprobs = 1}, many},
    };
    expect_reports(backend(), vocabulary, asks, true);
    if (vocabulary < 2000) expect_reports(backend(), vocabulary, asks, false);
    expect_reports(
        backend(), vocabulary,
        {{"whole vocabulary", {.temperature = 0.5F, .logprobs = vocabulary}}, {"beside it", {.logprobs = 1}}}, false);
  }
}

TEST_P(UntypedOps, LogprobsF7FailOnANanThatTheRulesHid) {
  Device device(backend());
  const Matrix logits = random_logits(random_, 2, 50);
  Matrix raw = logits;
  raw[1][3] = kNan;
  const SampleArgs args{.logits = device.input(logits, DType::f32),
                        .rows = device.array(Tokens{0, 1}),
                        .tables = {.tokens = device.array(Tokens(4)),
                                   .lengths = device.array(Tokens{1, 1}),
                                   .sampling = device.array(std::vector<RowSampling>(2, {.logprobs = 0})),
                                   .max_len = 2},
                        .workspace = device.filled(backend().sample_workspace(2), 0),
                        .out = static_cast<Sampled*>(device.host(2 * sizeof(Sampled))),
                        .raw = device.input(raw, DType::f32)};
  backend().sample(args);
  device.finish();
  EXPECT_GE(args.out[0].token, 0);
  EXPECT_EQ(args.out[1].token, -1);
}

TEST_P(UntypedOps, LogprobsOfKnownTokensByScore) {
  for (const auto& [count, vocabulary, top_count] :
       {std::tuple{130, 50, 50}, {40, 1003, 0}, {9, 32001, 1}, {5, 152064, 20}}) {
    Device device(backend());
    Matrix logits = random_logits(random_, count, vocabulary);
    logits[1][vocabulary - 1] = kNan;
    logits[2][0] = kInfinity;
    Tokens tokens(20000);
    for (int32_t& token : tokens) token = random_.below(vocabulary);
    Tokens positions(count);
    std::iota(positions.begin(), positions.end(), 19999 - count);
    ScoreArgs args{.logits = device.input(logits, DType::f32),
                   .tokens = device.array(tokens),
                   .positions = device.array(positions),
                   .top_count = top_count};
    for (const bool normalize : {true, false}) {
      args.normalize = normalize;
      args.out = static_cast<Sampled*>(device.host(count * int64_t{sizeof(Sampled)}));
      args.top = static_cast<TopLogprob*>(device.host(int64_t{count} * top_count * int64_t{sizeof(TopLogprob)}));
      backend().score(args);
      device.finish();
      for (int64_t i = 0; i < count; ++i) {
        const int32_t token = i == 1 || i == 2 ? -1 : tokens[positions[i] + 1];
        std::string fault = args.out[i].token == token ? "" : fmt::format("token {} for {}", args.out[i].token, token);
        if (fault.empty() && token >= 0) {
          fault = judge(logits[i], normalize, args.out[i], std::span(args.top + i * top_count, top_count), {});
        }
        if (!fault.empty()) {
          report(fmt::format("row {} of {} x {}, top {}, normalize {}: {}", i, count, vocabulary, top_count, normalize,
                             fault));
        }
      }
    }
    EXPECT_TRUE(device.read(args.tokens, std::ssize(tokens)) == tokens) << "the token table changed";
  }
}

}  // namespace
}  // namespace quire::test
