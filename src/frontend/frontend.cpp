#include "frontend/frontend.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <limits>
#include <mutex>
#include <random>
#include <span>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/thread_pool.h"
#include "frontend/choices.h"
#include "frontend/ranges.h"
#include "frontend/request_builder.h"
#include "frontend/request_log.h"
#include "frontend/task_queue.h"
#include "text/tokenizer.h"

namespace quire {
namespace {

using Clock = std::chrono::steady_clock;

// A choice's id in the engine is its generation's id * kIdStride + its index.
constexpr uint64_t kIdStride = RequestBuilder::kMaxChoices;

constexpr const char* kShuttingDown = "The server is shutting down.";

// The exception in hand, as a client should hear of it.
Failure current_failure() {
  try {
    throw;
  } catch (const RequestError& error) {
    return {Failure::Kind::bad_request, error.what(), error.param()};
  } catch (const Overloaded& error) {
    return {Failure::Kind::unavailable, error.what()};
  } catch (const std::exception& error) {
    log::error("A request failed: {:?}", std::string_view(error.what()));
    return {Failure::Kind::internal, error.what()};
  }
}

// Two at least, so that one long task blocks no other.
int pool_threads() { return std::clamp(available_cores() / 2, 2, 8); }

// Bounds the work that waits for a pool or is on it.
class Backlog {
 public:
  using Place = std::shared_ptr<void>;  // given up with its last copy

  Backlog(int most_requests, size_t most_bytes) : most_requests_(most_requests), most_bytes_(most_bytes) {}

  // Throws Overloaded.
  Place enter(size_t bytes) {
    {
      const std::scoped_lock lock(mutex_);
      if (requests_ >= most_requests_ || bytes_ >= most_bytes_) {
        throw Overloaded("Too many requests are waiting to be prepared. Try again later.");
      }
      ++requests_;
      bytes_ += bytes;
    }
    return {this, [bytes](Backlog* self) {
              const std::scoped_lock lock(self->mutex_);
              --self->requests_;
              self->bytes_ -= bytes;
            }};
  }

 private:
  const int most_requests_;
  const size_t most_bytes_;
  std::mutex mutex_;
  int requests_ = 0;
  size_t bytes_ = 0;
};

size_t request_bytes(const GenerationRequest& request) {
  size_t bytes = request.grammar ? request.grammar->text.size() : 0;
  for (const Prompt& prompt : request.prompts) bytes += prompt_bytes(prompt);
  for (const std::string& stop : request.output.stop) bytes += sizeof(std::string) + stop.size();
  for (const std::string& word : request.bad_words) bytes += sizeof(std::string) + word.size();
  return bytes;
}

size_t request_bytes(const BuiltRequests& built) {
  size_t bytes = 0;
  for (const Request& choice : built.choices) bytes += sizeof(Request) + choice.prompt.size() * sizeof(Token);
  return bytes;
}

// Whether preparing it takes less time than waking a thread for that.
bool is_ready_made(const GenerationRequest& request) {
  constexpr size_t kMostTokens = 32768;
  const auto* tokens = request.prompts.size() == 1 ? std::get_if<std::vector<Token>>(request.prompts.data()) : nullptr;
  return tokens != nullptr && tokens->size() <= kMostTokens && request.n == 1 && request.bad_words.empty() &&
         !request.grammar && !request.echo && !request.return_prompt_text && !request.thinking_token_budget;
}

struct Generation {
  std::shared_ptr<Listener> listener;
  Clock::time_point arrival = Clock::now();
  std::optional<OutputLog> log;
  std::optional<Choices> choices;  // once the engine has them
};

// A generation on its way through the pools.
struct Preparation {
  Frontend::GenerationId id = 0;
  std::weak_ptr<Generation> open;  // a generation that has ended is not worked on
  Backlog::Place place;
};

}  // namespace

class Frontend::Pipeline {
 public:
  Pipeline(const Tokenizer& tokenizer, const ChatTemplate& chat_template, Executor& executor,
           const FrontendConfig& config)
      : tokenizer_(tokenizer),
        config_(config),
        builder_(tokenizer, chat_template, executor.capacity(), config),
        backlog_(config.max_pending_requests, config.max_pending_bytes),
        grammar_backlog_(config.max_pending_requests, config.max_pending_bytes),
        seeds_(config.seed),
        engine_(
            executor, config.engine,
            {.events =
                 [this](std::vector<TokenEvent> events) {
                   output_thread_.post(
                       [this, events = std::move(events), now = Clock::now()] { deliver(events, now); });
                 },
             .fault = [this](const std::string& reason) { output_thread_.post([this, reason] { die(reason); }); }}) {}

  // The engine goes first of the members, so the threads that call it must have ended.
  ~Pipeline() {
    pool_.stop();
    grammar_pool_.stop();
    output_thread_.stop();
  }

  GenerationId generate(GenerationRequest request, std::shared_ptr<Listener> listener) {
    const GenerationId id = ++last_id_;
    const auto generation = std::make_shared<Generation>(Generation{.listener = std::move(listener)});
    if (config_.log_outputs) generation->log.emplace(request.id, config_.max_log_len);
    ++open_;
    output_thread_.post([this, id, generation] {
      generations_.emplace(id, generation);
      if (refusal_) end(id, refusal_);
    });
    attempt(id, [&] {
      if (draining_) throw Overloaded(kShuttingDown);
      const Preparation work{id, generation, backlog_.enter(request_bytes(request))};
      if (is_ready_made(request) && !config_.log_requests) return prepare(work, request, draw_seed());
      pool_.post([this, work, seed = draw_seed(), request = std::move(request)] {
        if (!work.open.expired()) attempt(work.id, [&] { prepare(work, request, seed); });
      });
    });
    return id;
  }

  // Runs `work` on the pool, and gives `done` its result or its failure.
  template <class Work, class T>
  void run_on_pool(size_t bytes, Work work, const std::function<void(Outcome<T>)>& done) {
    try {
      pool_.post([place = backlog_.enter(bytes), work = std::move(work), done] {
        Outcome<T> outcome;
        try {
          outcome = work();
        } catch (const std::exception&) {
          outcome = current_failure();
        }
        done(std::move(outcome));
      });
    } catch (const Overloaded&) {
      done(current_failure());
    }
  }

  void cancel(GenerationId id) {
    output_thread_.post([this, id] { end(id); });
  }

  void drain() { draining_ = true; }

  void close() {
    output_thread_.post([this] { refuse_all({Failure::Kind::unavailable, kShuttingDown}); });
  }

  void on_fault(std::function<void(const std::string&)> handler) {
    const std::scoped_lock lock(fault_mutex_);
    on_fault_ = std::move(handler);
    if (fault_ && on_fault_) on_fault_(*fault_);
  }

  void observe(std::shared_ptr<Observer> observer) {
    output_thread_.post([this, observer = std::move(observer)] { observer_ = observer; });
  }

  int open_generations() const { return open_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  const RequestBuilder& builder() const { return builder_; }
  Engine& engine() { return engine_; }

 private:
  uint64_t draw_seed() {
    const std::scoped_lock lock(seeds_mutex_);
    return seeds_();
  }

  // Off the output thread. What `step` throws ends the generation.
  void attempt(GenerationId id, FunctionRef<void()> step) {
    try {
      step();
    } catch (const std::exception&) {
      output_thread_.post([this, id, failure = current_failure()] { end(id, failure); });
    }
  }

  // On the pool, or for a ready-made request on the caller's thread.
  void prepare(const Preparation& work, const GenerationRequest& request, uint64_t seed) {
    engine_.check_room(1);
    const auto built = std::make_shared<BuiltRequests>(builder_.build(request, seed));
    for (size_t i = 0; i < built->choices.size(); i += request.n) engine_.check(built->choices[i]);
    if (config_.log_requests) log_request(request.id, *built, tokenizer_, config_.max_log_len);
    if (!built->grammar) return hand_over(work, built);

    // Grammars have threads and a bound of their own, so that slow ones hold up no other kind of request.
    const size_t bytes = request_bytes(*built) + built->grammar->spec.text.size();
    grammar_pool_.post([this, built, next = Preparation{work.id, work.open, grammar_backlog_.enter(bytes)}] {
      if (next.open.expired()) return;
      attempt(next.id, [&] {
        builder_.compile_grammar(*built);
        hand_over(next, built);
      });
    });
  }

  void hand_over(const Preparation& work, const std::shared_ptr<BuiltRequests>& built) {
    output_thread_.post(
        [this, work, built] { guard(work.id, [&](Generation& open) { start(work.id, open, *built); }); });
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

  void start(GenerationId id, Generation& generation, BuiltRequests& built) {
    Choices choices(built, generation.arrival);
    for (size_t i = 0; i < built.choices.size(); ++i) built.choices[i].id = id * kIdStride + i;
    engine_.submit(std::move(built.choices));
    generation.listener->on_start(generation.choices.emplace(std::move(choices)).prompts());
  }

  void deliver(std::span<const TokenEvent> events, Clock::time_point now) {
    while (!events.empty()) {
      const RequestId request = events.front().request;
      const auto count =
          std::ranges::find_if(events, [&](const auto& next) { return next.request != request; }) - events.begin();
      guard(request / kIdStride, [&](Generation& generation) { advance(generation, events.first(count), now); });
      events = events.subspan(count);
    }
  }

  // `events` are one step's, of one choice.
  void advance(Generation& generation, std::span<const TokenEvent> events, Clock::time_point now) {
    const TokenEvent& newest = events.back();
    const GenerationId id = newest.request / kIdStride;
    const auto index = static_cast<int>(newest.request % kIdStride);
    if (!generation.choices || !generation.choices->is_open(index)) return;
    Choices& choices = *generation.choices;

    if (const std::optional<Delta> delta = choices.add(index, events, now, observer_.get())) {
      if (!choices.is_open(index) && newest.finish == FinishReason::none) engine_.cancel(newest.request);
      if (generation.log) generation.log->add(*delta);
      generation.listener->on_delta(*delta, choices.usage(), choices.all_ended());
    }
    if (choices.all_ended()) {
      end(id);
    } else if (newest.finish == FinishReason::error && choices.is_open(index)) {
      end(id, Failure{Failure::Kind::internal, newest.error});
    }
  }

  void end(GenerationId id, const std::optional<Failure>& failure = {}) {
    const auto node = generations_.extract(id);
    if (!node) return;
    Generation& generation = *node.mapped();
    const bool fault = failure && failure->kind == Failure::Kind::internal;
    for (int i = 0; generation.choices && i < generation.choices->size(); ++i) {
      if (!generation.choices->is_open(i)) continue;
      engine_.cancel(id * kIdStride + i);
      generation.choices->end(i, fault ? ChoiceRecord::End::error : ChoiceRecord::End::abort, observer_.get());
    }
    if (failure) generation.listener->on_failure(*failure);
    --open_;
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
  const FrontendConfig config_;
  const RequestBuilder builder_;
  Backlog backlog_;  // before the queues, whose tasks hold places
  Backlog grammar_backlog_;
  std::atomic<GenerationId> last_id_{0};
  std::atomic<int> open_{0};
  std::atomic<bool> draining_{false};

  std::mutex seeds_mutex_;
  std::mt19937_64 seeds_;

  std::mutex fault_mutex_;  // held during the handler, so that replacing one waits for it
  std::optional<std::string> fault_;
  std::function<void(const std::string&)> on_fault_;

  // The output thread's own.
  std::unordered_map<GenerationId, std::shared_ptr<Generation>> generations_;
  std::optional<Failure> refusal_;  // what every new generation gets
  std::shared_ptr<Observer> observer_;

  TaskQueue output_thread_{1};
  TaskQueue pool_{pool_threads()};
  TaskQueue grammar_pool_{pool_threads()};
  Engine engine_;
};

Frontend::Frontend(const Tokenizer& tokenizer, const ChatTemplate& chat_template, Executor& executor,
                   const FrontendConfig& config)
    : pipeline_(std::make_unique<Pipeline>(tokenizer, chat_template, executor, config)) {}

Frontend::~Frontend() = default;

Frontend::GenerationId Frontend::generate(GenerationRequest request, std::shared_ptr<Listener> listener) {
  return pipeline_->generate(std::move(request), std::move(listener));
}

void Frontend::tokenize(Prompt prompt, std::optional<bool> add_special_tokens,
                        const std::function<void(Outcome<std::vector<Token>>)>& done) {
  const size_t bytes = prompt_bytes(prompt);
  auto work = [&builder = pipeline_->builder(), prompt = std::move(prompt), add_special_tokens] {
    return builder.encode(prompt, add_special_tokens).tokens;
  };
  pipeline_->run_on_pool(bytes, std::move(work), done);
}

void Frontend::detokenize(std::vector<Token> tokens, const std::function<void(Outcome<std::string>)>& done) {
  const size_t bytes = tokens.size() * sizeof(Token);
  const int ids = std::max(tokenizer().vocab_size(), engine().capacity().vocab_size);
  auto work = [&tokenizer = tokenizer(), tokens = std::move(tokens), ids] {
    require_ids("tokens", tokens, std::numeric_limits<size_t>::max(), ids);
    return tokenizer.decode(tokens, false);
  };
  pipeline_->run_on_pool(bytes, std::move(work), done);
}

void Frontend::cancel(GenerationId id) { pipeline_->cancel(id); }

int Frontend::open_generations() const { return pipeline_->open_generations(); }

void Frontend::drain() { pipeline_->drain(); }

void Frontend::close() { pipeline_->close(); }

void Frontend::on_fault(std::function<void(const std::string&)> handler) { pipeline_->on_fault(std::move(handler)); }

void Frontend::observe(std::shared_ptr<Observer> observer) { pipeline_->observe(std::move(observer)); }

const Tokenizer& Frontend::tokenizer() const { return pipeline_->tokenizer(); }

const Engine& Frontend::engine() const { return pipeline_->engine(); }

Engine& Frontend::engine() { return pipeline_->engine(); }

}  // namespace quire
