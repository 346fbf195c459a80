#include "app/bench/offline.h"

#include <fmt/ranges.h>

#include <condition_variable>
#include <memory>
#include <mutex>

#include "app/bench/draws.h"
#include "app/bench/result_file.h"
#include "app/bench/statistics.h"
#include "app/progress.h"
#include "base/error.h"
#include "server/json_text.h"

namespace quire::bench {
namespace {

using namespace std::chrono_literals;

struct Totals {
  double seconds = 0;
  int64_t prompt_tokens = 0;
  int64_t output_tokens = 0;
};

// Listens to all the requests of one run.
class Tally final : public Listener {
 public:
  void on_start(const std::vector<PromptInfo>& /*prompts*/) override {}

  void on_delta(const Delta& /*delta*/, const Usage& usage, bool last) override {
    if (!last) return;
    const std::lock_guard lock(mutex_);
    totals_.prompt_tokens += usage.prompt_tokens;
    totals_.output_tokens += usage.completion_tokens;
    ++ended_;
    changed_.notify_one();
  }

  void on_failure(const Failure& failure) override {
    const std::lock_guard lock(mutex_);
    failure_ = failure_.value_or(failure.message);
    changed_.notify_one();
  }

  Totals wait(size_t requests, Progress& progress) {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, 100ms, [&] { return failure_ || ended_ == requests; })) progress.show(ended_);
    if (failure_) fail("a request failed: {}", *failure_);
    totals_.seconds = progress.seconds();
    return totals_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Totals totals_;
  size_t ended_ = 0;
  std::optional<std::string> failure_;
};

GenerationRequest make_request(Prompt prompt, int output_len, int choices) {
  return {.prompts = {std::move(prompt)},
          .n = choices,
          .max_tokens = output_len,
          .temperature = 1,
          .top_p = 1,
          .output = {.ignore_eos = true}};
}

Totals generate(Frontend& frontend, std::vector<GenerationRequest> requests) {
  int64_t wanted = 0;
  for (const GenerationRequest& request : requests) wanted += int64_t{request.n} * *request.max_tokens;
  const auto tally = std::make_shared<Tally>();
  Progress progress(requests.size());
  for (GenerationRequest& request : requests) frontend.generate(std::move(request), tally);
  const Totals totals = tally->wait(requests.size(), progress);
  if (totals.output_tokens != wanted) {
    fail("the model made {} of {} tokens: --max-model-len or the generation config cut outputs short",
         totals.output_tokens, wanted);
  }
  return totals;
}

}  // namespace

void run(const LatencyOptions& options) {
  constexpr int kHighestId = 9999;
  const ResultFile file(options.output_json);
  std::vector<double> latencies;
  with_frontend(without_queue_limits(options.serve), [&](Frontend& frontend) {
    const int highest = std::min(kHighestId, frontend.engine().capacity().vocab_size - 1);
    NumpyDraws draws(options.serve.frontend.seed);
    std::vector<GenerationRequest> batch;
    for (int row = 0; row < options.batch_size; ++row) {
      std::vector<Token> prompt(options.input_len);
      for (Token& token : prompt) token = static_cast<Token>(draws.between(0, highest));
      batch.push_back(make_request(std::move(prompt), options.output_len, options.choices));
    }
    for (int round = -options.warmups; round < options.iterations; ++round) {
      const Totals totals = generate(frontend, batch);
      if (round >= 0) latencies.push_back(totals.seconds);
    }
  });

  const Statistics statistics(latencies);
  fmt::print("Avg latency: {} seconds\n", statistics.mean());
  std::string percentiles;
  for (const int percent : {10, 25, 50, 75, 90, 99}) {
    fmt::print("{}% percentile latency: {} seconds\n", percent, statistics.percentile(percent));
    next_item(percentiles) += fmt::format(R"("{}":{})", percent, statistics.percentile(percent));
  }
  file.write(fmt::format(R"({{"model_id":{},"avg_latency":{},"latencies":[{}],"percentiles":{{{}}}}})",
                         json_string(options.serve.source.model), statistics.mean(), fmt::join(latencies, ","),
                         percentiles));
}

void run(const ThroughputOptions& options) {
  const ResultFile file(options.output_json);
  const ServeOptions serve = without_queue_limits(options.serve);
  check_frontend_config(serve.frontend);
  const ModelFolders folders = locate(serve.source);
  const auto make_requests = [&](int count, uint64_t seed) {
    DatasetOptions dataset = options.dataset;
    dataset.prompts = count;
    dataset.seed = seed;
    std::vector<GenerationRequest> requests;
    for (Sample& sample : make_samples(dataset, folders.tokenizer)) {
      requests.push_back(make_request(std::move(sample.prompt), sample.output_len, options.choices));
    }
    return requests;
  };
  std::vector<GenerationRequest> requests = make_requests(options.dataset.prompts, serve.frontend.seed);
  const size_t count = requests.size();
  Totals totals;
  with_frontend(serve, folders, [&](Frontend& frontend) {
    if (options.warmups > 0) generate(frontend, make_requests(options.warmups, serve.frontend.seed + 1));
    totals = generate(frontend, std::move(requests));
  });

  const int64_t tokens = totals.prompt_tokens + totals.output_tokens;
  const auto rate = [&](auto amount) { return static_cast<double>(amount) / totals.seconds; };
  fmt::print("Throughput: {:.2f} requests/s, {:.2f} total tokens/s, {:.2f} output tokens/s\n", rate(count),
             rate(tokens), rate(totals.output_tokens));
  fmt::print("Total num prompt tokens:  {}\nTotal num output tokens:  {}\n", totals.prompt_tokens,
             totals.output_tokens);
  file.write(fmt::format(R"({{"model_id":{},"elapsed_time":{},"num_requests":{},"total_num_tokens":{},)"
                         R"("requests_per_second":{},"tokens_per_second":{}}})",
                         json_string(serve.source.model), totals.seconds, count, tokens, rate(count), rate(tokens)));
}

}  // namespace quire::bench
