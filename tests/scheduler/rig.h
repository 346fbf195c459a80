#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <map>
#include <numeric>
#include <set>
#include <vector>

#include "engine/grammars.h"
#include "scheduler/limits.h"
#include "scheduler/scheduler.h"
#include "support/fake_matcher.h"
#include "support/scripted_executor.h"

namespace quire {

inline std::vector<Token> counting(int count, Token first = 0) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

inline bool ends_in_pattern(std::span<const Token> output, const RepetitionLimit& limit) {
  for (int size = limit.min_size; size <= limit.max_size && size <= std::ssize(output) / limit.count; ++size) {
    const auto tail = output.last(static_cast<size_t>(size) * limit.count);
    if (std::equal(tail.begin() + size, tail.end(), tail.begin())) return true;
  }
  return false;
}

// The engine's loop without its thread, over a scripted executor.
class Rig {
 public:
  explicit Rig(const Capacity& capacity, SchedulerConfig config = {}, ScriptedExecutor::Script script = {})
      : scheduler(capacity, config),
        capacity_(capacity),
        config_(config),
        fails_(script.fails),
        executor_(capacity, std::move(script)),
        grammars_(scheduler, capacity.vocab_size, 1) {}

  void add(const Request& request) {
    check_request(request, capacity_, config_.chunked_prefill);
    requests_[request.id] = request;
    grammars_.add(request);
    scheduler.add(request);
  }

  void add(Request request, const Grammar& grammar) {
    request.grammar = std::make_shared<GrammarMatcher>(std::make_shared<Grammar>(grammar));
    constraints_[request.id] = grammar;
    add(request);
  }

  bool reset(bool running) {
    while (scheduler.in_flight() > 0) commit();
    return scheduler.reset_prefix_cache(running);
  }

  void cancel(RequestId id) {
    cancelled_.insert(id);
    grammars_.cancel(id);
    scheduler.cancel(id);
  }

  // False if there was nothing to do.
  bool step() {
    std::optional<StepPlan> plan = scheduler.plan(time_of(plans.size()));
    if (!plan && scheduler.in_flight() == 0) return false;
    if (plan) {
      peak_blocks = std::max(peak_blocks, scheduler.used_blocks());
      executor_.forward(*plan);
      while (scheduler.masks_await_tokens()) commit();
      std::vector<TokenEvent> failures;
      executor_.sample(grammars_.masks(failures));
      take(std::move(failures));
      plans.push_back(*plan);
    }
    if (!plan || scheduler.in_flight() == capacity_.depth) commit();
    return true;
  }

  // Runs until idle. Then every request must have had what it would get alone, and every block must be back.
  void finish() {
    for (int steps = 0; step(); ++steps) ASSERT_LT(steps, 100000);
    EXPECT_EQ(scheduler.running(), 0);
    EXPECT_EQ(scheduler.waiting(), 0);
    EXPECT_EQ(scheduler.used_blocks(), 0);
    EXPECT_EQ(grammars_.size(), 0U);
    for (const auto& entry : requests_) verify(entry.second);
  }

  // The token counts of each plan's work.
  std::vector<std::vector<int>> shapes() const {
    std::vector<std::vector<int>> shapes;
    for (const StepPlan& plan : plans) {
      shapes.emplace_back();
      for (const Work& work : plan.work) shapes.back().push_back(work.tokens);
    }
    return shapes;
  }

  // The first token of each row, in order of admission.
  std::vector<Token> admitted() const {
    std::vector<Token> tokens;
    for (const StepPlan& plan : plans) {
      for (const RowInit& init : plan.admitted) tokens.push_back(init.tokens[0]);
    }
    return tokens;
  }

  static std::chrono::steady_clock::time_point time_of(size_t plan) {
    return std::chrono::steady_clock::time_point(std::chrono::seconds(plan + 1));
  }

  int cached(RequestId id) { return events.at(id).back().cached_tokens; }

  Scheduler scheduler;
  std::vector<StepPlan> plans;
  int peak_blocks = 0;
  std::map<RequestId, std::vector<TokenEvent>> events;

 private:
  void commit() {
    std::vector<TokenEvent> committed = scheduler.commit(executor_.wait());
    grammars_.accept(committed);
    take(std::move(committed));
  }

  void take(std::vector<TokenEvent> taken) {
    for (TokenEvent& event : taken) {
      EXPECT_FALSE(cancelled_.contains(event.request));
      events[event.request].push_back(std::move(event));
    }
  }

  // kNoToken if the request must fail here.
  Token next_token(const Request& request, const Grammar& grammar, std::span<const Token> history) const {
    const auto output = history.subspan(request.prompt.size());
    if (fails_ && fails_({history, 0, request.sampling})) return kNoToken;
    if (std::ssize(output) == grammar.throws_at || std::ssize(output) == grammar.rejects_at) return kNoToken;
    if (output.size() < request.forced.size()) {
      return grammar.allows(output, request.forced[output.size()]) ? request.forced[output.size()] : kNoToken;
    }
    const bool too_short = std::ssize(output) < request.sampling.rules.min_tokens;
    Token token = ScriptedExecutor::default_token(history, request.sampling, capacity_.vocab_size);
    while (!grammar.allows(output, token) || (too_short && std::ranges::count(request.stop_tokens, token) > 0)) {
      token = (token + 1) % capacity_.vocab_size;
    }
    return token;
  }

  FinishReason finish_of(const Request& request, const Grammar& grammar, std::span<const Token> history) const {
    const auto output = history.subspan(request.prompt.size());
    const int length = static_cast<int>(history.size());
    if (std::ranges::count(request.stop_tokens, history.back()) > 0 || std::ssize(output) == grammar.length) {
      return FinishReason::stop;
    }
    if (std::ssize(output) == request.max_tokens || length == capacity_.model_len ||
        length > context_tokens(capacity_.groups, capacity_.blocks, capacity_.step_tokens)) {
      return FinishReason::length;
    }
    const bool repeats =
        std::ssize(output) >= request.sampling.rules.min_tokens && ends_in_pattern(output, request.repetition);
    return repeats ? FinishReason::repetition : FinishReason::none;
  }

  void verify_scores(const Request& request, const TokenEvent& event, bool first) const {
    const int count = request.sampling.prompt_logprobs;
    ASSERT_EQ(event.prompt_logprobs.size(), first && count >= 0 ? request.prompt.size() - 1 : 0);
    for (size_t i = 0; i < event.prompt_logprobs.size(); ++i) {
      const Logprobs score =
          ScriptedExecutor::score_of(std::span(request.prompt).first(i + 2), count, capacity_.vocab_size);
      ASSERT_EQ(event.prompt_logprobs[i].logprob, score.logprob) << i;
      ASSERT_EQ(std::ssize(event.prompt_logprobs[i].top), count);
    }
  }

  void verify(const Request& request) {
    SCOPED_TRACE(request.id);
    const int64_t prompt = std::ssize(request.prompt);
    const Grammar grammar = request.grammar ? constraints_.at(request.id) : Grammar{.free = INT_MAX};
    const bool reads_cache =
        config_.prefix_caching && request.logits != Logits::all && request.sampling.prompt_logprobs < 0;
    std::vector<Token> history = request.prompt;
    int64_t next_logits = request.logits == Logits::all ? 1 : prompt;
    FinishReason finish = FinishReason::none;
    for (const TokenEvent& event : events[request.id]) {
      ASSERT_EQ(finish, FinishReason::none) << "an event came after the last";
      const bool first = std::ssize(history) == prompt;
      ASSERT_EQ(event.scheduled >= time_of(0), first);
      ASSERT_EQ(event.token, next_token(request, grammar, history));
      if (event.token == kNoToken) {
        finish = FinishReason::error;
        ASSERT_EQ(event.finish, finish);
        continue;
      }
      std::vector<float> logits;
      for (; request.logits != Logits::none && next_logits <= std::ssize(history); ++next_logits) {
        const auto row = ScriptedExecutor::logits_after(std::span(history).first(next_logits), capacity_.vocab_size);
        logits.insert(logits.end(), row.begin(), row.end());
      }
      ASSERT_TRUE(event.logits == logits);
      ASSERT_EQ(event.logprobs ? std::ssize(event.logprobs->top) : -1, request.sampling.logprobs);
      ASSERT_LT(event.cached_tokens, reads_cache ? prompt : 1);
      verify_scores(request, event, first);
      history.push_back(event.token);
      finish = finish_of(request, grammar, history);
      ASSERT_EQ(event.finish, finish);
    }
    EXPECT_TRUE(finish != FinishReason::none || cancelled_.contains(request.id));
  }

  Capacity capacity_;
  SchedulerConfig config_;
  std::function<bool(const ScriptedExecutor::Context&)> fails_;
  ScriptedExecutor executor_;
  Grammars grammars_;
  std::map<RequestId, Grammar> constraints_;
  std::map<RequestId, Request> requests_;
  std::set<RequestId> cancelled_;
};

}  // namespace quire
