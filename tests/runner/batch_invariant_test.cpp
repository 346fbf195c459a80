// With --batch-invariant, a request gets the same bits however it is scheduled. QUIRE_TEST_MODEL names a checkpoint
// folder for the case S6Stored, in place of the tiny one in bfloat16.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>

#include "app/load.h"
#include "base/math.h"
#include "runner/harness.h"
#include "runner/tiny_fp8.h"
#include "scheduler/scheduler.h"

namespace quire {
namespace {

struct Scale {
  int prompt;  // this and the next three are the most
  int output;
  int rows;
  int step_tokens;

  int model_len() const { return prompt + 3 * output; }
};

// A GPU's kernels change with the lengths and the batch's size, so it gets a wide range of both. An output must
// span more than two blocks, or the scheduler's spare ones prevent preemption.
constexpr Scale kOnCpu{.prompt = 64, .output = 45, .rows = 8, .step_tokens = 96};
constexpr Scale kOnGpu{.prompt = 4200, .output = 150, .rows = 320, .step_tokens = 4608};

// All that a request was told.
struct Reply {
  std::vector<Token> tokens;
  std::vector<float> numbers;

  void add(const TokenEvent& event) {
    EXPECT_EQ(event.error, "");
    tokens.push_back(event.token);
    numbers.insert(numbers.end(), event.logits.begin(), event.logits.end());
    for (const Logprobs& logprobs : event.prompt_logprobs) add(logprobs);
    if (event.logprobs) add(*event.logprobs);
  }

  void add(const Logprobs& logprobs) {
    numbers.insert(numbers.end(), {logprobs.logprob, static_cast<float>(logprobs.rank)});
    for (const auto& [token, logprob] : logprobs.top)
      numbers.insert(numbers.end(), {static_cast<float>(token), logprob});
  }

  bool operator==(const Reply& other) const {
    return tokens == other.tokens && numbers.size() == other.numbers.size() &&
           std::memcmp(numbers.data(), other.numbers.data(), numbers.size() * sizeof(float)) == 0;
  }
};

struct Batching {
  Capacity capacity;  // within the executor's
  SchedulerConfig config;
  std::multimap<int, Request> arrivals;  // by step
  int reset = -1;                        // the step before which all are preempted, and the cache is emptied
};

struct Tally {
  int replies = 0;
  int different = 0;
  int64_t steps = 0;
  int64_t preemptions = 0;
  int64_t cached_tokens = 0;
};

// The engine's loop without its thread, so that a seed fixes every plan.
std::map<RequestId, Reply> play(Executor& executor, const Batching& batching, Tally& tally) {
  Scheduler scheduler(batching.capacity, batching.config);
  std::map<RequestId, Reply> replies;
  auto next = batching.arrivals.begin();
  const auto commit = [&] {
    for (const TokenEvent& event : scheduler.commit(executor.wait())) replies[event.request].add(event);
  };
  for (int step = 0; next != batching.arrivals.end() || scheduler.running() + scheduler.waiting() > 0; ++step) {
    for (; next != batching.arrivals.end() && next->first == step; ++next) scheduler.add(next->second);
    if (step == batching.reset) {
      while (scheduler.in_flight() > 0) commit();
      scheduler.reset_prefix_cache(/*reset_running=*/true);
    }
    const std::optional<StepPlan> plan = scheduler.plan();
    if (plan) {
      executor.forward(*plan);
      executor.sample({});
    }
    if (scheduler.in_flight() >= (plan ? batching.capacity.depth : 1)) commit();
  }
  while (scheduler.in_flight() > 0) commit();
  tally.steps += scheduler.counts().steps;
  tally.preemptions += scheduler.counts().preemptions;
  tally.cached_tokens += scheduler.counts().cached_tokens;
  return replies;
}

// Some requests, what each gets alone, and random company for them.
class Trial {
 public:
  Trial(const Checkpoint& checkpoint, ModelOptions options, const Scale& scale) : scale_(scale) {
    options.max_model_len = scale.model_len();
    options.allow_long_max_model_len = options.enable_chunked_prefill = true;
    options.num_gpu_blocks_override = 2 * scale.rows + scale.model_len() / 4;
    options.max_num_seqs = scale.rows;
    options.max_num_batched_tokens = scale.step_tokens;
    for (const bool eager : {true, false}) {
      options.enforce_eager = eager;
      runners_.push_back(load_runner(checkpoint, options, 2));
    }

    // Prompts are starts of one text, so they share prefixes. Each has a next turn, whose prompt holds its reply.
    for (const int length : {1, 2, 16, 17, 33, scale.prompt / 4 - 3, scale.prompt / 2 - 5, scale.prompt}) {
      std::vector<Token> prompt = random_tokens(length, 0);
      add_subject(prompt);
      prompt.insert(prompt.end(), alone_.back().tokens.begin(), alone_.back().tokens.end());
      prompt.push_back(7);
      add_subject(prompt);
    }
  }

  Tally run(int batchings) {
    Tally tally;
    for (int seed = 0; seed < batchings; ++seed) {
      random_.seed(seed);
      const Batching batching = draw_batching();
      for (const auto& [id, reply] : play(*runners_[seed % 4 == 0 ? 0 : 1], batching, tally)) {
        if (id >= subjects_.size()) continue;
        ++tally.replies;
        if (reply == alone_[id] || tally.different++ > 0) continue;
        fmt::print("The first to differ: a prompt of {} tokens, in batching {}, with {} rows and {} tokens a step\n",
                   subjects_[id].prompt.size(), seed, batching.capacity.rows, batching.capacity.step_tokens);
      }
    }
    EXPECT_GT(runners_[1]->counts().replays, 0);
    fmt::print("{} of {} replies differ in {} batchings, with {} steps, {} preemptions and {} cached tokens\n",
               tally.different, tally.replies, batchings, tally.steps, tally.preemptions, tally.cached_tokens);
    return tally;
  }

 private:
  int between(int least, int most) { return least + static_cast<int>(random_() % (most - least + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }
  // From 1 to `most`, with each power of two about as likely.
  int any_size(int most) { return between(1, std::max(1, most >> between(0, std::bit_width(1U * most) - 2))); }

  void add_subject(const std::vector<Token>& prompt) {
    const RequestId id = subjects_.size();
    Request request{.id = id, .prompt = prompt, .max_tokens = id % 2 == 0 ? scale_.output : scale_.output / 3};
    request.sampling = {.temperature = id % 3 == 0 ? 0 : 0.9F, .top_p = id % 3 == 1 ? 0.9F : 1, .seed = id};
    request.sampling.logprobs = 3;
    request.sampling.prompt_logprobs = id == 8 ? 2 : -1;
    // With a real vocabulary, a long output's logits take too long to fetch, and its logprobs stand in for them.
    if (request.max_tokens * runners_[0]->capacity().vocab_size < 8'000'000) request.logits = Logits::outputs;
    if (id == 1) request.logits = Logits::all;
    subjects_.push_back(request);

    Tally unused;
    Executor& eager = *runners_[0];
    alone_.push_back(play(eager, {.capacity = eager.capacity(), .arrivals = {{0, request}}}, unused).at(id));
  }

  Batching draw_batching() {
    Batching batching{.capacity = runners_[0]->capacity(), .config = {.prefix_caching = !one_in(4)}};
    if (one_in(3)) batching.config.policy = SchedulingPolicy::priority;
    const int span = one_in(2) ? 0 : scale_.output;
    int longest = 0;
    const auto add = [&](Request request, int step) {
      request.priority = between(0, 3);
      longest = std::max(longest, static_cast<int>(request.prompt.size()) + request.max_tokens);
      batching.arrivals.emplace(step + between(0, span), std::move(request));
    };

    const int pairs = static_cast<int>(subjects_.size()) / 2;
    const int first = between(0, pairs - 1);
    const int companions = any_size(scale_.rows);
    for (int i = 0; i < companions; ++i) {
      const int length = any_size(i < 4 ? scale_.prompt : kOnCpu.prompt);
      Request companion{.id = subjects_.size() + i,
                        .prompt = random_tokens(length, one_in(3) ? 0 : between(1, 1000)),
                        .max_tokens = between(1, scale_.output)};
      if (i == 0 && one_in(4)) companion.sampling.prompt_logprobs = 0;
      add(companion, 0);
    }
    for (const int pair : {first, (first + between(1, pairs - 1)) % pairs}) {
      add(subjects_[size_t{2} * pair], 0);
      add(subjects_[size_t{2} * pair + 1], one_in(3) ? 0 : 2 * scale_.output);
    }

    Capacity& capacity = batching.capacity;
    capacity.depth = between(1, 2);
    if (one_in(4)) capacity.rows = between(companions / 2 + 1, scale_.rows);
    capacity.step_tokens = std::max({any_size(scale_.step_tokens), longest / 64, companions / 2});
    if (one_in(2))
      capacity.blocks = ceil_div(longest, capacity.groups[0].block_tokens) + between(companions / 2, companions + 2);
    if (one_in(4)) batching.reset = between(1, scale_.output);
    return batching;
  }

  Scale scale_;
  std::vector<std::unique_ptr<Runner>> runners_;  // without graphs, and with
  std::vector<Request> subjects_;                 // by id
  std::vector<Reply> alone_;
  std::mt19937 random_;
};

class BatchInvariant : public OnDevice {
 protected:
  static void expect_invariant(const Checkpoint& checkpoint, ModelOptions options, int batchings = 50) {
    const bool gpu = options.device == Device::cuda;
    const Scale& scale = gpu ? kOnGpu : kOnCpu;
    if (!gpu) options.block_size = 16;
    options.batch_invariant = true;
    const Tally tally = Trial(checkpoint, options, scale).run(batchings);
    EXPECT_EQ(tally.different, 0);
    EXPECT_EQ(tally.replies, 4 * batchings);
    EXPECT_GT(tally.preemptions, batchings / 4);
    EXPECT_GT(tally.cached_tokens, 16 * batchings);
    if (!gpu) return;

    fmt::print("Without --batch-invariant:\n");
    options.batch_invariant = false;
    EXPECT_GT(Trial(checkpoint, options, scale).run(5).different, 0) << "so this test could not fail";
  }
};

TEST_P(BatchInvariant, S6Stored) {
  const char* folder = std::getenv("QUIRE_TEST_MODEL");
  expect_invariant(Checkpoint(folder != nullptr ? folder : tiny_folder()), plain(), 200);
}

TEST_P(BatchInvariant, S6Fp8WithStaticScales) { expect_invariant(tiny_fp8(WeightFormat::fp8_tensor), plain()); }

TEST_P(BatchInvariant, S6Fp8ByBlock) { expect_invariant(tiny_fp8(WeightFormat::fp8_block), plain()); }

TEST_P(BatchInvariant, S6Fp8ByTokenWithFp8QueriesIfTheCacheIs) {
  ModelOptions options = plain();
  options.quantization = "fp8";
  options.fp8_queries = options.kv_cache_dtype.has_value();
  expect_invariant(Checkpoint(tiny_folder()), options);
}

INSTANTIATE_TEST_SUITE_P(, BatchInvariant,
                         testing::Values(Variant{"cpu_bfloat16", Device::cpu, DType::bf16}, kCpuFp8, kCuda, kCudaFp8),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace quire
