#include "frontend/frontend.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <random>
#include <span>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/thread_pool.h"
#include "frontend/generation.h"
#include "frontend/output.h"
#include "frontend/request_builder.h"
#include "frontend/task_queue.h"

namespace quire {
namespace {

// A choice's id in the engine is its generation's id * kIdStride + its index.
constexpr uint64_t kIdStride = RequestBuilder::kMaxChoices;

// The exception in hand, as a client should hear of it.
Failure current_failure() {
  try {
    throw;
  } catch (const RequestError& error) {
    return {Failure::Kind::bad_request, error.what(), error.param()};
  } catch (const std::exception& error) {
    log::error("A request failed: {}", error.what());
    return {Failure::Kind::internal, error.what()};
  }
}

// All that the pool makes of a request.
struct Prepared {
  Prepared(BuiltRequests built, const Tokenizer& tokenizer, const OutputOptions& options)
      : built(std::move(built)), rules(tokenizer, options) {}

  BuiltRequests built;  // until the engine has them
  OutputRules rules;
};

struct Choice {
  Output output;
  bool counts_cached = false;  // the next event says how much of a prompt, not yet counted, the cache served
};

struct Generation {
  std::shared_ptr<Listener> listener;
  std::shared_ptr<const Prepared> prepared;  // null while the pool is at work
  std::vector<Choice> choices;
  size_t unfinished = 0;
  Usage usage;
};

}  // namespace

class Frontend::Pipeline {
 public:
  Pipeline(const Tokenizer& tokenizer, const ChatTemplate& chat_template, Executor& executor,
           const FrontendConfig& config)
      : tokenizer_(tokenizer),
        builder_(tokenizer, chat_template, executor.capacity(), config),
        seeds_(config.seed),
        engine_(
            executor, config.engine,
            {.events =
                 [this](std::vector<TokenEvent> events) {
                   output_thread_.post([this, events = std::move(events)] { deliver(events); });
                 },
             .fault = [this](const std::string& reason) { output_thread_.post([this, reason] { die(reason); }); }}) {}

  // The engine goes first of the members, so the threads that call it must have ended.
  ~Pipeline() {
    pool_.stop();
    output_thread_.stop();
  }

  GenerationId generate(GenerationRequest request, std::shared_ptr<Listener> listener) {
    const GenerationId id = ++last_id_;
    const auto generation = std::make_shared<Generation>(Generation{.listener = std::move(listener)});
    output_thread_.post([this, id, generation] {
      generations_.emplace(id, generation);
      if (refusal_) end(id, refusal_);
    });
    pool_.post([this, id, seed = draw_seed(), open = std::weak_ptr(generation), request = std::move(request)] {
      if (!open.expired()) prepare(id, request, seed);
    });
    return id;
  }

  void cancel(GenerationId id) {
    output_thread_.post([this, id] { end(id); });
  }

  void close() {
    output_thread_.post([this] { refuse_all({Failure::Kind::unavailable, "The server is shutting down."}); });
  }

  void on_fault(std::function<void(const std::string&)> handler) {
    const std::scoped_lock lock(fault_mutex_);
    on_fault_ = std::move(handler);
    if (fault_ && on_fault_) on_fault_(*fault_);
  }

  const Engine& engine() const { return engine_; }

 private:
  uint64_t draw_seed() {
    const std::scoped_lock lock(seeds_mutex_);
    return seeds_();
  }

  // On the pool.
  void prepare(GenerationId id, const GenerationRequest& request, uint64_t seed) {
    try {
      auto prepared = std::make_shared<Prepared>(builder_.build(request, seed), tokenizer_, request.output);
      output_thread_.post([this, id, prepared] { guard(id, [&](Generation& open) { start(id, open, prepared); }); });
    } catch (const std::exception&) {
      output_thread_.post([this, id, failure = current_failure()] { end(id, failure); });
    }
  }

  // The rest runs on the output thread.

  // Runs `step` if the generation is still open. What it throws ends that generation alone.
  void guard(GenerationId id, FunctionRef<void(Generation&)> step) {
    const auto found = generations_.find(id);
    if (found == generations_.end()) return;
    try {
      step(*found->second);
    } catch (const std::exception&) {
      end(id, current_failure());
    }
  }

  void start(GenerationId id, Generation& generation, const std::shared_ptr<Prepared>& prepared) {
    BuiltRequests built = std::move(prepared->built);
    const size_t n = built.choices.size() / built.prompts.size();
    for (size_t i = 0; i < built.choices.size(); ++i) built.choices[i].id = id * kIdStride + i;
    engine_.submit(std::move(built.choices));

    generation.prepared = prepared;
    for (const std::vector<Token>& prompt : built.prompts) {
      generation.usage.prompt_tokens += std::ssize(prompt);
      const Output output(prepared->rules, prompt);
      for (size_t i = 0; i < n; ++i) generation.choices.push_back({.output = output, .counts_cached = i == 0});
    }
    generation.unfinished = generation.choices.size();
    std::vector<PromptInfo> prompts;
    for (std::vector<Token>& prompt : built.prompts) prompts.push_back({.tokens = std::move(prompt)});
    generation.listener->on_start(prompts);
  }

  void deliver(std::span<const TokenEvent> events) {
    while (!events.empty()) {
      const RequestId request = events.front().request;
      const auto count =
          std::ranges::find_if(events, [&](const auto& next) { return next.request != request; }) - events.begin();
      guard(request / kIdStride, [&](Generation& generation) { advance(generation, events.first(count)); });
      events = events.subspan(count);
    }
  }

  // `events` are one step's, of one choice.
  void advance(Generation& generation, std::span<const TokenEvent> events) {
    const TokenEvent& newest = events.back();
    const GenerationId id = newest.request / kIdStride;
    const auto index = static_cast<int>(newest.request % kIdStride);
    Choice& choice = generation.choices[index];
    if (choice.output.finished()) return;

    Delta delta = choice.output.add(events);
    delta.choice = index;
    generation.usage.completion_tokens += std::ssize(delta.tokens);
    if (std::exchange(choice.counts_cached, false)) generation.usage.cached_tokens += newest.cached_tokens;
    if (choice.output.finished()) {
      --generation.unfinished;
      if (newest.finish == FinishReason::none) engine_.cancel(newest.request);
    }

    const bool last = generation.unfinished == 0;
    if (!delta.tokens.empty()) generation.listener->on_delta(delta, generation.usage, last);
    if (last) {
      end(id);
    } else if (newest.finish == FinishReason::error && !choice.output.finished()) {
      end(id, Failure{Failure::Kind::internal, newest.error});
    }
  }

  void end(GenerationId id, const std::optional<Failure>& failure = {}) {
    const auto node = generations_.extract(id);
    if (!node) return;
    const Generation& generation = *node.mapped();
    for (size_t i = 0; i < generation.choices.size(); ++i) {
      if (!generation.choices[i].output.finished()) engine_.cancel(id * kIdStride + i);
    }
    if (failure) generation.listener->on_failure(*failure);
  }

  void refuse_all(Failure failure) {
    if (!refusal_) refusal_ = std::move(failure);
    while (!generations_.empty()) end(generations_.begin()->first, refusal_);
  }

  void die(const std::string& reason) {
    refuse_all({Failure::Kind::internal, "The engine has stopped: " + reason});
    const std::scoped_lock lock(fault_mutex_);
    fault_ = reason;
    if (on_fault_) on_fault_(reason);
  }

  const Tokenizer& tokenizer_;
  const RequestBuilder builder_;
  std::atomic<GenerationId> last_id_{0};

  std::mutex seeds_mutex_;
  std::mt19937_64 seeds_;

  std::mutex fault_mutex_;  // held during the handler, so that replacing one waits for it
  std::optional<std::string> fault_;
  std::function<void(const std::string&)> on_fault_;

  // The output thread's own.
  std::unordered_map<GenerationId, std::shared_ptr<Generation>> generations_;
  std::optional<Failure> refusal_;  // what every new generation gets

  TaskQueue output_thread_{1};
  TaskQueue pool_{std::clamp(available_cores() / 2, 2, 8)};  // two at least, so that one long prompt blocks no other
  Engine engine_;
};

Frontend::Frontend(const Tokenizer& tokenizer, const ChatTemplate& chat_template, Executor& executor,
                   const FrontendConfig& config)
    : pipeline_(std::make_unique<Pipeline>(tokenizer, chat_template, executor, config)) {}

Frontend::~Frontend() = default;

Frontend::GenerationId Frontend::generate(GenerationRequest request, std::shared_ptr<Listener> listener) {
  return pipeline_->generate(std::move(request), std::move(listener));
}

void Frontend::cancel(GenerationId id) { pipeline_->cancel(id); }

void Frontend::close() { pipeline_->close(); }

void Frontend::on_fault(std::function<void(const std::string&)> handler) { pipeline_->on_fault(std::move(handler)); }

const Engine& Frontend::engine() const { return pipeline_->engine(); }

}  // namespace quire
