// Rules, masks and logprobs, on a real runner. Each is checked against the logits that the same run gave.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <functional>
#include <iterator>

#include "base/math.h"
#include "runner/harness.h"
#include "runner/tiny_llama.h"
#include "selftest/rules_reference.h"

namespace quire {
namespace {

constexpr int kVocab = 512;
constexpr double kSlack = 1e-3;  // the head may sum in another order for another number of rows

std::span<const float> row_of(const std::vector<float>& logits, size_t index) {
  QUIRE_CHECK((index + 1) * kVocab <= logits.size());
  return std::span(logits).subspan(index * kVocab, kVocab);
}

// The logits that output `index` of a request should be drawn from.
std::vector<double> adjusted(const Request& request, const Outcome& outcome, size_t index) {
  const LogitRules& rules = request.sampling.rules;
  const std::vector<Token>& output = outcome.tokens[request.id];
  const ThinkingBudget thinking = rules.thinking.value_or(ThinkingBudget{.tokens = -1});
  test::RuleCase c{.prompt = request.prompt,
                   .output = {output.begin(), output.begin() + static_cast<ptrdiff_t>(index)},
                   .allowed = rules.allowed,
                   .repetition = rules.repetition_penalty,
                   .frequency = rules.frequency_penalty,
                   .presence = rules.presence_penalty,
                   .bad_words = rules.bad_words,
                   .min_tokens = rules.min_tokens,
                   .stops = request.stop_tokens,
                   .budget = thinking.tokens,
                   .start = thinking.start,
                   .end = thinking.end};
  for (const TokenBias& entry : rules.bias) c.bias[entry.token] = entry.bias;
  const auto logits = row_of(outcome.logits[request.id], index);
  return test::apply_rules({logits.begin(), logits.end()}, c);
}

// `got` should describe `token`, and the `listed` tokens or else the `count` likeliest.
testing::AssertionResult describes(const Logprobs& got, std::span<const float> logits, bool normalize, Token token,
                                   int count, const std::vector<Token>& listed = {}) {
  const auto wrong = [&](const char* what) { return testing::AssertionFailure() << what << " for token " << token; };
  const double offset = normalize ? log_sum_exp(logits) : 0;
  const auto near = [&](float value, float logit) {
    return value == logit - offset || std::abs(value - (logit - offset)) < kSlack;
  };
  const auto above = [&](double bound) { return std::ranges::count_if(logits, [&](float x) { return x > bound; }); };
  if (!near(got.logprob, logits[token])) return wrong("the logprob");
  if (got.rank <= above(logits[token] + kSlack) || got.rank > 1 + above(logits[token] - kSlack))
    return wrong("the rank");
  if (std::ssize(got.top) != (listed.empty() ? count : std::ssize(listed))) return wrong("the number of entries");
  std::vector<float> sorted(logits.begin(), logits.end());
  std::ranges::sort(sorted, std::greater());
  for (size_t i = 0; i < got.top.size(); ++i) {
    const auto [id, value] = got.top[i];
    if (listed.empty() ? !near(value, sorted[i]) : id != listed[i]) return wrong("the order of the entries");
    if (!near(value, logits[id])) return wrong("an entry");
  }
  return testing::AssertionSuccess();
}

// Greedy. Every third has no rules, so that rows pass between the two kinds.
std::vector<Request> ruled_requests() {
  const std::vector<Token> few = {0, 31, 32, 100, 511};
  const ThinkingBudget thinking{.tokens = 70, .start = {10, 11}, .end = {12, 12, 13}};
  const std::vector<LogitRules> kinds = {
      {.repetition_penalty = 1.6F},
      {.frequency_penalty = 0.4F},
      {},
      {.presence_penalty = -1},
      {.allowed = few, .bad_words = {{31}, {0, 0}, {32, 511}, {100, 100, 100}, {511, 0, 32}}},
      {},
      {.bias = {{3, 100}, {4, 2}}, .min_tokens = 90},
      {.thinking = thinking},
      {},
      {.allowed = few,
       .bias = {{100, 2}, {0, -1}},
       .repetition_penalty = 1.2F,
       .frequency_penalty = 0.1F,
       .presence_penalty = 0.5F,
       .bad_words = {{12}, {32, 32}},
       .thinking = thinking},
  };
  std::vector<Request> requests;
  for (const LogitRules& rules : kinds) {
    Request request{.id = requests.size(), .sampling = {.temperature = 0, .rules = rules}, .max_tokens = 150};
    request.prompt = random_tokens(40 + 5 * static_cast<int>(request.id), 1);
    request.prompt.insert(request.prompt.end(), thinking.start.begin(), thinking.start.end());
    if (rules.min_tokens > 0) request.stop_tokens = {3};
    requests.push_back(request);
  }
  return requests;
}

class Sampling : public OnDevice {
 protected:
  static bool exact() { return GetParam().dtype == DType::f32; }

  // Graphs, overlap, chunks, the prefix cache, and too little room for all rows at once.
  static ModelOptions crowded(int step_tokens) {
    ModelOptions options = plain();
    options.max_num_seqs = 6;
    options.max_num_batched_tokens = step_tokens;
    options.max_model_len = 384;
    options.num_gpu_blocks_override = 8;
    options.enable_prefix_caching = options.enable_chunked_prefill = options.async_scheduling = true;
    options.enforce_eager = false;
    return options;
  }
};

INSTANTIATE_TEST_SUITE_P(, Sampling, testing::Values(kCpu, kCpuFp8, kCuda), testing::PrintToStringParamName());

TEST_P(Sampling, RulesSurvivePreemptionAndOverlap) {
  std::vector<Request> requests = ruled_requests();
  const Outcome alone = run(*load(plain()), plain(), requests);
  const auto runner = load(crowded(48));
  const Outcome free = run(*runner, crowded(48), requests);
  EXPECT_GT(free.stats.preemptions, 0);
  EXPECT_GT(runner->counts().overlapped, runner->counts().steps / 2);

  for (Request& request : requests) request.logits = Logits::outputs;
  const Outcome watched = run(*runner, crowded(48), requests);
  EXPECT_GT(watched.stats.preemptions, 0);
  for (const Request& request : requests) {
    const std::vector<Token>& tokens = watched.tokens[request.id];
    const int length =
        request.sampling.rules.min_tokens > 0 ? request.sampling.rules.min_tokens + 1 : request.max_tokens;
    EXPECT_EQ(std::ssize(tokens), length) << "request " << request.id;
    EXPECT_EQ(std::ssize(free.tokens[request.id]), length) << "request " << request.id;
    int wrong = 0;
    int changed = 0;
    for (size_t i = 0; i < tokens.size(); ++i) {
      const std::vector<double> want = adjusted(request, watched, i);
      const auto logits = row_of(watched.logits[request.id], i);
      wrong += want[tokens[i]] < std::ranges::max(want) - kSlack;
      changed += logits[tokens[i]] < std::ranges::max(logits);
    }
    EXPECT_EQ(wrong, 0) << "request " << request.id;
    EXPECT_EQ(changed > 0, request.id % 3 != 2) << "request " << request.id;
  }
  if (!exact()) return;
  EXPECT_EQ(free.tokens, alone.tokens);
  EXPECT_EQ(watched.tokens, alone.tokens);
}

TEST_P(Sampling, L2PromptLogprobsAcrossChunksAndRepeats) {
  // Long prompts take several slices. Requests 2 and 5 only generate, between the others.
  constexpr std::pair<int, int> kLengthAndTop[] = {{300, 3},  {33, 0},  {70, -1}, {1, 2},
                                                   {129, 20}, {64, -1}, {2, 1},   {130, 1}};
  std::vector<Request> requests;
  for (const auto& [length, top] : kLengthAndTop) {
    requests.push_back({.id = requests.size(),
                        .prompt = random_tokens(length, length % 3),
                        .sampling = {.temperature = 0, .logprobs = 2, .prompt_logprobs = top},
                        .max_tokens = 80,
                        .logits = Logits::all});
  }
  std::vector<Request> unwatched = requests;
  for (Request& request : unwatched) request.logits = Logits::none;

  for (const int step_tokens : {13, 200, 384}) {
    const ModelOptions options = crowded(step_tokens);
    const auto runner = load(options);
    const Outcome outcome = run(*runner, options, requests);
    EXPECT_GT(outcome.stats.preemptions, 0) << "steps of " << step_tokens;
    // The second of each pair finds its prompt in the prefix cache.
    std::vector<Request> twice = unwatched;
    for (Request request : unwatched) {
      request.id = twice.size();
      twice.push_back(request);
    }
    const Outcome repeated = run(*runner, options, twice);

    for (const Request& request : requests) {
      SCOPED_TRACE(fmt::format("steps of {}, request {}", step_tokens, request.id));
      const int top = request.sampling.prompt_logprobs;
      const std::vector<Logprobs>& scores = outcome.prompt_logprobs[request.id];
      const std::vector<float>& logits = outcome.logits[request.id];
      ASSERT_EQ(scores.size(), top < 0 ? 0 : request.prompt.size() - 1);
      for (size_t i = 0; i < scores.size(); ++i) {
        ASSERT_TRUE(describes(scores[i], row_of(logits, i), true, request.prompt[i + 1], top)) << "position " << i;
      }
      EXPECT_TRUE(describes(outcome.logprobs[request.id].at(0), row_of(logits, request.prompt.size() - 1), true,
                            outcome.tokens[request.id][0], 2));
      for (const size_t id : {request.id, request.id + requests.size()}) {
        const std::vector<Logprobs>& again = repeated.prompt_logprobs[id];
        ASSERT_EQ(again.size(), scores.size());
        double error = 0;
        for (size_t i = 0; i < scores.size(); ++i) error += std::abs(again[i].logprob - scores[i].logprob);
        EXPECT_LE(error, static_cast<double>(scores.size()) * (exact() ? 1e-4 : 0.1));
      }
    }
  }
}

TEST_P(Sampling, EachLogprobsModeUpToTheWholeVocabulary) {
  const LogitRules rules{.bias = {{5, 3}}, .repetition_penalty = 1.5F, .bad_words = {{6}}};
  std::vector<Request> requests;
  for (const SamplingParams& sampling : std::vector<SamplingParams>{
           {.temperature = 0.5F, .top_k = 4, .logprobs = 6, .prompt_logprobs = 1, .rules = rules},
           {.temperature = 0},
           {.temperature = 2, .logprobs = 0, .logprob_tokens = {9, 6, 5}, .rules = rules},
           {.temperature = 0, .logprobs = kVocab, .prompt_logprobs = kVocab}}) {
    requests.push_back({.id = requests.size(),
                        .prompt = random_tokens(20, 0),
                        .sampling = sampling,
                        .max_tokens = 6,
                        .logits = Logits::all});
  }
  for (const LogprobsMode mode : {LogprobsMode::raw_logprobs, LogprobsMode::raw_logits,
                                  LogprobsMode::processed_logprobs, LogprobsMode::processed_logits}) {
    const bool raw = mode == LogprobsMode::raw_logprobs || mode == LogprobsMode::raw_logits;
    const bool normalize = mode == LogprobsMode::raw_logprobs || mode == LogprobsMode::processed_logprobs;
    ModelOptions options = crowded(48);
    options.max_logprobs = -1;
    options.logprobs_mode = mode;
    Outcome outcome = run(*load(options), options, requests);
    for (const Request& request : requests) {
      SCOPED_TRACE(fmt::format("mode {}, request {}", static_cast<int>(mode), request.id));
      const SamplingParams& sampling = request.sampling;
      std::vector<float>& logits = outcome.logits[request.id];
      if (sampling.prompt_logprobs >= 0) {
        EXPECT_TRUE(describes(outcome.prompt_logprobs[request.id].at(18), row_of(logits, 18), normalize,
                              request.prompt[19], sampling.prompt_logprobs));
      }
      logits.erase(logits.begin(), logits.begin() + ptrdiff_t{19} * kVocab);
      ASSERT_EQ(outcome.logprobs[request.id].size(), sampling.logprobs < 0 ? 0 : 6);
      for (size_t i = 0; i < outcome.logprobs[request.id].size(); ++i) {
        const std::vector<double> drawn_from = adjusted(request, outcome, i);
        std::vector<float> processed(drawn_from.begin(), drawn_from.end());
        std::vector<float> sorted = processed;
        std::ranges::sort(sorted, std::greater());
        for (float& value : processed) {
          if (sampling.top_k > 0 && value < sorted[sampling.top_k - 1]) value = -INFINITY;
          if (sampling.temperature > 0) value /= sampling.temperature;
        }
        EXPECT_TRUE(describes(outcome.logprobs[request.id][i], raw ? row_of(logits, i) : processed, normalize,
                              outcome.tokens[request.id][i], sampling.logprobs, sampling.logprob_tokens));
      }
    }
  }
}

TEST_P(Sampling, MasksReachTheirOwnRowsInTheirOwnSteps) {
  const auto runner = load(crowded(48));
  const auto masks = [](const std::vector<std::pair<Row, std::vector<Token>>>& allowed) {
    TokenMasks result;
    for (const auto& [row, tokens] : allowed) {
      result.rows.push_back(row);
      result.bits.resize(result.bits.size() + kVocab / 32);
      for (const Token token : tokens) result.bits.end()[token / 32 - kVocab / 32] |= 1U << token % 32;
    }
    return result;
  };
  // Row 4 comes first and does not sample yet. Row 1 has rules, and row 2 has no mask.
  StepPlan plan;
  for (const Row row : {4, 1, 2, 0}) {
    plan.admitted.push_back({.row = row,
                             .tokens = random_tokens(row == 4 ? 4 : 3, 0),
                             .sampling = {.temperature = 0, .logprobs = 0},
                             .prompt_length = 3});
    plan.blocks.push_back({.row = row, .index = 0, .block = row});
    plan.work.push_back({.row = row, .tokens = 3, .length_bound = 3, .sample = row != 4});
  }
  plan.admitted[1].sampling.rules.bad_words = {{7}};
  StepPlan decode{.work = plan.work};
  for (Work& work : decode.work) work = {.row = work.row, .tokens = 1, .length_bound = 5, .sample = true};

  runner->forward(plan);
  runner->sample(masks({{0, {511}}, {1, {7, 40}}}));
  runner->forward(decode);
  runner->sample(masks({{1, {7}}, {2, {33}}, {4, {0}}}));
  const std::vector<RowResult> first = runner->wait().rows;
  const std::vector<RowResult> second = runner->wait().rows;
  const auto logprob = [](const RowResult& row) { return row.logprobs.at(0).logprob; };
  EXPECT_TRUE(first[0].tokens.empty());
  EXPECT_EQ(first[1].tokens, std::vector{40});
  EXPECT_LT(logprob(first[1]), 0) << "raw logprobs come before the rules";
  EXPECT_LT(logprob(first[2]), -0.01);
  EXPECT_EQ(first[3].tokens, std::vector{511});
  EXPECT_NEAR(logprob(first[3]), 0, 1e-6) << "raw logprobs come after the mask";
  EXPECT_EQ(second[0].tokens, std::vector{0});
  EXPECT_TRUE(second[1].failed) << "every token was ruled out";
  EXPECT_EQ(second[2].tokens, std::vector{33});
  EXPECT_LT(logprob(second[3]), -0.01) << "a mask outlived its step";
}

TEST_P(Sampling, RefusesTooLargeAVocabulary) {
  const TinyLlama model;
  std::ifstream in(model.folder() / "config.json");
  std::string config(std::istreambuf_iterator<char>(in), {});
  std::ofstream(model.folder() / "config.json") << config.replace(config.find("512"), 3, "368641");
  try {
    load(plain(), model.folder());
    ADD_FAILURE();
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("vocabulary of 368641 tokens"), std::string::npos) << error.what();
  }
}

}  // namespace
}  // namespace quire
