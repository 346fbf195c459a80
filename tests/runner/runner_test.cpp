// How work is scheduled must not change what a real executor computes. QUIRE_TEST_MODEL names a checkpoint folder to
// use in place of the tiny one; QUIRE_REQUIRE_GPU makes a missing GPU a failure.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <span>

#include "app/load.h"
#include "base/error.h"
#include "base/math.h"
#include "checkpoint/checkpoint.h"
#include "runner/harness.h"

namespace quire {
namespace {

constexpr int kRows = 12;
constexpr double kFp8CacheKl = 0.04;  // from a wide cache

// Ids count from 0. Lengths lie around block edges, and two sequences grow past 512 and 1,024, where kernels may
// change.
std::vector<Request> workload() {
  constexpr int kPrompts[kRows] = {1, 15, 16, 17, 140, 192, 192, 64, 33, 170, 500, 1010};
  std::vector<Request> requests(kRows);
  for (int i = 0; i < kRows; ++i) {
    Request& request = requests[i];
    request = {.id = static_cast<RequestId>(i), .prompt = random_tokens(kPrompts[i], i), .max_tokens = 250 - 15 * i};
    if (kPrompts[i] > 130) std::ranges::copy(random_tokens(130, 100), request.prompt.begin());
    request.sampling = {.temperature = i % 2 == 0 ? 0 : 0.8F,
                        .top_k = i % 3 == 0 ? 40 : 0,
                        .top_p = i % 4 == 1 ? 0.9F : 1,
                        .seed = request.id};
  }
  requests[6].prompt = requests[5].prompt;
  return requests;
}

class Invariance : public OnDevice {
 protected:
  struct Baseline {
    Capacity capacity;
    Outcome outcome;
  };

  static std::unique_ptr<Runner> load(const ModelOptions& options) {
    const char* folder = std::getenv("QUIRE_TEST_MODEL");
    return OnDevice::load(options, folder != nullptr ? folder : tiny_folder());
  }

  static const Baseline& baseline() {
    static std::map<std::string, Baseline> known;
    if (!known.contains(GetParam().name)) {
      std::vector<Request> requests = workload();
      for (Request& request : requests) request.logits = Logits::outputs;
      const auto executor = load(plain());
      known[GetParam().name] = {executor->capacity(), run(*executor, plain(), requests)};
    }
    return known[GetParam().name];
  }

  static ModelOptions batched() {
    ModelOptions options = plain();
    options.max_num_seqs = kRows;
    return options;
  }

  // Room for the longest sequence and no more.
  static int few_blocks() { return ceil_div(kModelLen, baseline().capacity.groups.at(0).block_tokens); }

  // Runs the workload freely, then forced along the baseline's tokens for its logits. Returns the second run.
  static Outcome expect_as_baseline(std::string_view what, const ModelOptions& options, size_t gap = 0) {
    const Outcome& expected = baseline().outcome;
    const size_t vocab = baseline().capacity.vocab_size;
    const auto executor = load(options);
    std::vector<Request> requests = workload();
    const Outcome free = run(*executor, options, requests, gap);
    for (Request& request : requests) {
      const std::vector<Token>& tokens = expected.tokens[request.id];
      if (GetParam().dtype == DType::f32) {
        EXPECT_EQ(free.tokens[request.id], tokens) << "request " << request.id;
      } else if (request.sampling.temperature == 0) {
        expect_same_up_to_a_close_call(tokens, free.tokens[request.id], expected.logits[request.id]);
      }
      request.forced = tokens;
      request.logits = Logits::outputs;
    }

    Outcome forced = run(*executor, options, requests, gap);
    EXPECT_EQ(forced.tokens, expected.tokens);
    double total = 0;
    for (int i = 0; i < kRows; ++i) total += total_kl(expected.logits[i], forced.logits[i], vocab);
    EXPECT_LE(report(what, total / static_cast<double>(expected.stats.output_tokens)), GetParam().max_kl);

    const StepCounts& counts = executor->counts();
    EXPECT_EQ(counts.replays > 0, !options.enforce_eager) << what;
    EXPECT_EQ(counts.eager_decodes > 0, options.enforce_eager) << what;
    EXPECT_EQ(counts.overlapped > counts.steps / 2, options.async_scheduling) << what;
    return forced;
  }

  // In 16 bits greedy outputs may part, but only where the baseline found both tokens about as likely.
  static void expect_same_up_to_a_close_call(const std::vector<Token>& expected, const std::vector<Token>& actual,
                                             std::span<const float> logits) {
    ASSERT_EQ(actual.size(), expected.size());
    const auto [ours, theirs] = std::ranges::mismatch(expected, actual);
    if (ours == expected.end()) return;
    const auto row = logits.subspan((ours - expected.begin()) * (logits.size() / expected.size()));
    EXPECT_LT(row[*ours] - row[*theirs], 1) << "output " << ours - expected.begin();
  }
};

INSTANTIATE_TEST_SUITE_P(, Invariance, testing::Values(kCpu, kCpuFp8, kCuda, kCudaFp8),
                         testing::PrintToStringParamName());

// Or the tests below could not fail.
TEST_P(Invariance, OneWrongBlockWouldBreakTheBound) {
  Request request = workload()[7];
  request.forced = baseline().outcome.tokens[7];
  request.logits = Logits::outputs;
  request.id = 0;
  std::ranges::copy(random_tokens(16, 200), request.prompt.begin() + 32);
  const Outcome outcome = run(*load(plain()), plain(), {request});
  const double total = total_kl(baseline().outcome.logits[7], outcome.logits[0], baseline().capacity.vocab_size);
  EXPECT_GT(report("16 other tokens", total / request.max_tokens), GetParam().max_kl);
}

TEST_P(Invariance, ChunkSize) {
  for (const int tokens : {13, 200}) {
    ModelOptions options = batched();
    options.enable_chunked_prefill = true;
    options.max_num_batched_tokens = tokens;
    expect_as_baseline(fmt::format("steps of {} tokens", tokens), options);
  }
}

TEST_P(Invariance, S2PrefixHits) {
  ModelOptions options = batched();
  options.enable_prefix_caching = true;
  EXPECT_GE(expect_as_baseline("hits in the writer's step", options).stats.cached_tokens, 5 * 128);
  options.max_num_seqs = 1;
  EXPECT_GE(expect_as_baseline("hits on finished requests", options).stats.cached_tokens, 5 * 128);
}

TEST_P(Invariance, S3Preemption) {
  ModelOptions options = batched();
  options.num_gpu_blocks_override = few_blocks();
  EXPECT_GT(expect_as_baseline("preemption", options).stats.preemptions, 0);
}

TEST_P(Invariance, A5A6GraphsAsTheBatchGrowsAndShrinks) {
  ModelOptions options = batched();
  options.enforce_eager = false;
  const std::vector<size_t> batches = expect_as_baseline("graphs", options, 4).batches;
  const auto peak = std::find(batches.begin(), batches.end(), kRows);
  for (size_t size = 1; size < kRows; ++size) {
    EXPECT_GE(std::count(batches.begin(), peak, size), 2) << size;
    EXPECT_GE(std::count(peak, batches.end(), size), 2) << size;
  }
}

TEST_P(Invariance, Overlap) {
  ModelOptions options = batched();
  options.async_scheduling = true;
  expect_as_baseline("overlap", options, 3);
}

TEST_P(Invariance, A6AllAtOnceWithTheCacheFull) {
  ModelOptions options = batched();
  options.num_gpu_blocks_override = few_blocks();
  options.max_num_batched_tokens = 96;
  options.enable_prefix_caching = options.enable_chunked_prefill = options.async_scheduling = true;
  options.enforce_eager = false;
  const EngineStats stats = expect_as_baseline("all at once", options).stats;
  EXPECT_GT(stats.preemptions, 0);
  EXPECT_GT(stats.cached_tokens, 0);
}

class Fp8Cache : public OnDevice {};

INSTANTIATE_TEST_SUITE_P(, Fp8Cache, testing::Values(kCpuFp8, kCudaFp8), testing::PrintToStringParamName());

TEST_P(Fp8Cache, F1EveryPathAppliesTheCheckpointsScales) {
  constexpr int kLength = 200;
  constexpr int kScored = 48;  // the last positions
  const Checkpoint checkpoint(tiny_folder());
  const size_t vocab = checkpoint.config().vocab_size;
  const std::vector<Token> text = random_tokens(kLength, 0);
  const auto scored_logits = [&](const ModelOptions& options, const std::vector<Request>& requests) {
    const Outcome outcome = run(*load_executor(checkpoint, options), options, requests);
    EXPECT_EQ(outcome.stats.cached_tokens >= int64_t{kScored} * 128, options.enable_prefix_caching);
    std::vector<float> rows;
    for (const std::vector<float>& logits : outcome.logits) rows.insert(rows.end(), logits.begin(), logits.end());
    QUIRE_CHECK(rows.size() >= kScored * vocab);
    return std::vector(rows.end() - static_cast<ptrdiff_t>(kScored * vocab), rows.end());
  };

  const Request whole{.prompt = text, .logits = Logits::all};
  const Request stepwise{.prompt = {text.front()},
                         .max_tokens = kLength,
                         .forced = {text.begin() + 1, text.end()},
                         .logits = Logits::outputs};
  std::vector<Request> repeats{{.prompt = text}};
  for (int length = kLength - kScored + 1; length <= kLength; ++length) {
    repeats.push_back(
        {.id = repeats.size(), .prompt = {text.begin(), text.begin() + length}, .logits = Logits::outputs});
  }
  ModelOptions wide = plain();
  wide.kv_cache_dtype.reset();
  ModelOptions chunked = plain();
  chunked.enable_chunked_prefill = true;
  chunked.max_num_batched_tokens = 24;
  ModelOptions serving = plain();
  serving.enforce_eager = false;
  ModelOptions caching = plain();
  caching.enable_prefix_caching = true;

  const std::vector<float> reference = scored_logits(wide, {whole});
  const std::vector<float> fresh = scored_logits(plain(), {whole});
  const double cost = report("fresh prefill from a wide cache", total_kl(reference, fresh, vocab) / kScored);
  EXPECT_GT(cost, 0);
  EXPECT_LE(cost, kFp8CacheKl);
  for (const auto& [path, logits] : {std::pair{"later chunks", scored_logits(chunked, {whole})},
                                     {"cache hits", scored_logits(caching, repeats)},
                                     {"decode", scored_logits(serving, {stepwise})}}) {
    EXPECT_LE(report(fmt::format("{} from fresh prefill", path), total_kl(fresh, logits, vocab) / kScored),
              GetParam().max_kl);
    EXPECT_LE(total_kl(reference, logits, vocab) / kScored, kFp8CacheKl) << path;
  }
}

}  // namespace
}  // namespace quire
