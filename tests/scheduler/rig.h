#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <vector>

#include "scheduler/limits.h"
#include "scheduler/scheduler.h"
#include "support/scripted_executor.h"

namespace quire {

inline std::vector<Token> counting(int count, Token first = 0) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// The engine's loop without its thread, over a scripted executor.
class Rig {
 public:
  explicit Rig(const Capacity& capacity, SchedulerConfig config = {}, ScriptedExecutor::Script script = {})
      : scheduler(capacity, config),
        capacity_(capacity),
        config_(config),
        fails_(script.fails),
        executor_(capacity, std::move(script)) {}

  void add(const Request& request) {
    check_request(request, capacity_, config_.chunked_prefill);
    requests_[request.id] = request;
    scheduler.add(request);
  }

  void cancel(RequestId id) {
    cancelled_.insert(id);
    scheduler.cancel(id);
  }

  // False if there was nothing to do.
  bool step() {
    std::optional<StepPlan> plan = scheduler.plan();
    if (!plan && scheduler.in_flight() == 0) return false;
    if (plan) {
      executor_.forward(*plan);
      executor_.sample({});
      plans.push_back(*plan);
    }
    if (plan && scheduler.in_flight() < capacity_.depth) return true;
    for (TokenEvent& event : scheduler.commit(executor_.wait())) {
      EXPECT_FALSE(cancelled_.contains(event.request));
      events[event.request].push_back(std::move(event));
    }
    return true;
  }

  // Runs until idle. Then every request must have had what it would get alone, and every block must be back.
  void finish() {
    for (int steps = 0; step(); ++steps) ASSERT_LT(steps, 100000);
    EXPECT_EQ(scheduler.running(), 0);
    EXPECT_EQ(scheduler.waiting(), 0);
    EXPECT_EQ(scheduler.used_blocks(), 0);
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

  int cached(RequestId id) { return events.at(id).back().cached_tokens; }

  Scheduler scheduler;
  std::vector<StepPlan> plans;
  std::map<RequestId, std::vector<TokenEvent>> events;

 private:
  void verify(const Request& request) {
    SCOPED_TRACE(request.id);
    const int64_t prompt = std::ssize(request.prompt);
    const int vocab = capacity_.vocab_size;
    std::vector<Token> history = request.prompt;
    int64_t next_logits = request.logits == Logits::all ? 1 : prompt;
    FinishReason finish = FinishReason::none;
    for (const TokenEvent& event : events[request.id]) {
      ASSERT_EQ(finish, FinishReason::none) << "an event came after the last";
      if (fails_ && fails_({history, 0, request.sampling})) {
        finish = FinishReason::error;
        ASSERT_EQ(event.finish, finish);
        ASSERT_EQ(event.token, kNoToken);
        continue;
      }
      std::vector<float> logits;
      for (; request.logits != Logits::none && next_logits <= std::ssize(history); ++next_logits) {
        const auto row = ScriptedExecutor::logits_after(std::span(history).first(next_logits), vocab);
        logits.insert(logits.end(), row.begin(), row.end());
      }
      ASSERT_TRUE(event.logits == logits);
      ASSERT_EQ(event.logprobs ? std::ssize(event.logprobs->top) : -1, request.sampling.logprobs);
      ASSERT_LT(event.cached_tokens, request.logits == Logits::all || !config_.prefix_caching ? 1 : prompt);

      const size_t outputs = history.size() - prompt;
      history.push_back(outputs < request.forced.size()
                            ? request.forced[outputs]
                            : ScriptedExecutor::default_token(history, request.sampling, vocab));
      const int length = static_cast<int>(history.size());
      if (std::ranges::count(request.stop_tokens, history.back()) > 0) {
        finish = FinishReason::stop;
      } else if (length - prompt == request.max_tokens || length == capacity_.model_len ||
                 length > capacity_.blocks * capacity_.groups[0].block_tokens) {
        finish = FinishReason::length;
      }
      ASSERT_EQ(event.token, history.back());
      ASSERT_EQ(event.finish, finish);
    }
    EXPECT_TRUE(finish != FinishReason::none || cancelled_.contains(request.id));
  }

  Capacity capacity_;
  SchedulerConfig config_;
  std::function<bool(const ScriptedExecutor::Context&)> fails_;
  ScriptedExecutor executor_;
  std::map<RequestId, Request> requests_;
  std::set<RequestId> cancelled_;
};

}  // namespace quire
