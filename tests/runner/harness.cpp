#include "runner/harness.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <future>
#include <iterator>
#include <random>

#include "app/load.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "cuda/cuda_backend.h"
#include "runner/tiny_llama.h"

namespace quire {

const std::filesystem::path& tiny_folder() {
  static const TinyLlama model;
  return model.folder();
}

std::vector<Token> random_tokens(int count, int seed) {
  std::mt19937 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % 512);
  return tokens;
}

Outcome run(Executor& executor, const ModelOptions& options, const std::vector<Request>& requests, size_t gap) {
  Outcome outcome;
  outcome.tokens.resize(requests.size());
  outcome.logits.resize(requests.size());
  outcome.logprobs.resize(requests.size());
  outcome.prompt_logprobs.resize(requests.size());
  size_t submitted = gap == 0 ? requests.size() : 1;
  size_t finished = 0;
  std::promise<void> done;
  std::optional<Engine> engine;
  const auto take = [&](const std::vector<TokenEvent>& events) {
    outcome.batches.push_back(events.size());
    for (const TokenEvent& event : events) {
      EXPECT_EQ(event.error, "");
      outcome.tokens[event.request].push_back(event.token);
      std::vector<float>& logits = outcome.logits[event.request];
      logits.insert(logits.end(), event.logits.begin(), event.logits.end());
      if (event.logprobs) outcome.logprobs[event.request].push_back(*event.logprobs);
      std::ranges::copy(event.prompt_logprobs, std::back_inserter(outcome.prompt_logprobs[event.request]));
      if (event.finish != FinishReason::none) ++finished;
    }
    if (submitted < requests.size() && (finished == submitted || outcome.batches.size() % gap == 0)) {
      engine->submit({requests[submitted++]});
    }
    if (finished == requests.size()) done.set_value();
  };
  engine.emplace(executor, EngineConfig{options.enable_prefix_caching, options.enable_chunked_prefill},
                 Engine::Sinks{.events = take});
  engine->submit(gap == 0 ? requests : std::vector{requests.front()});
  done.get_future().wait();
  outcome.stats = engine->stats();
  engine.reset();
  return outcome;
}

double log_sum_exp(std::span<const float> logits) {
  const double top = *std::ranges::max_element(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - top);
  return top + std::log(sum);
}

double total_kl(std::span<const float> expected, std::span<const float> actual, size_t vocab) {
  if (expected.empty() || expected.size() != actual.size())
    fail("{} logits came, not {}", actual.size(), expected.size());
  double total = 0;
  for (size_t start = 0; start < expected.size(); start += vocab) {
    const double expected_sum = log_sum_exp(expected.subspan(start, vocab));
    const double actual_sum = log_sum_exp(actual.subspan(start, vocab));
    for (size_t i = start; i < start + vocab; ++i) {
      const double logprob = expected[i] - expected_sum;
      total += std::exp(logprob) * (logprob - (actual[i] - actual_sum));
    }
  }
  return total;
}

void OnDevice::SetUp() {
  log::set_level(log::Level::warning);
  if (GetParam().device == Device::cpu || cuda::available()) return;
  ASSERT_EQ(std::getenv("QUIRE_REQUIRE_GPU"), nullptr) << "there is no GPU";
  GTEST_SKIP() << "there is no GPU";
}

std::unique_ptr<Runner> OnDevice::load(const ModelOptions& options, const std::filesystem::path& folder) {
  return load_runner(Checkpoint(folder), options, options.async_scheduling ? 2 : 1);
}

}  // namespace quire
