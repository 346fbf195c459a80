#include "engine/engine.h"

#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "support/fake_matcher.h"
#include "support/scripted_executor.h"

namespace quire {
namespace {

using namespace std::chrono_literals;

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

Capacity with_depth(int depth) {
  Capacity capacity = ScriptedExecutor::small_capacity();
  capacity.depth = depth;
  return capacity;
}

std::vector<Token> output_alone(const Request& request) {
  std::vector<Token> history = request.prompt;
  for (int i = 0; i < request.max_tokens; ++i) {
    history.push_back(ScriptedExecutor::default_token(history, request.sampling, 100));
  }
  return {history.end() - request.max_tokens, history.end()};
}

Request constrained(RequestId id, const Grammar& grammar) {
  return {.id = id,
          .prompt = {1},
          .max_tokens = 9,
          .grammar = std::make_shared<GrammarMatcher>(std::make_shared<Grammar>(grammar))};
}

Request with_rules(LogitRules rules) { return {.prompt = {1}, .sampling = {.rules = std::move(rules)}}; }

// Hangs in every step, until it is released.
ScriptedExecutor::Script hanging() {
  return {.hangs = [](const StepPlan&) { return true; }};
}

struct Reply {
  std::vector<Token> tokens;
  FinishReason finish = FinishReason::none;
  std::string error;
};

// An engine, and what its sinks were told.
class Client {
  std::mutex mutex_;
  std::map<RequestId, Reply> replies_;

 public:
  explicit Client(Capacity capacity, ScriptedExecutor::Script script = {}, EngineConfig config = {})
      : executor(std::move(capacity), std::move(script)),
        engine(executor, config,
               {.events = [this](const std::vector<TokenEvent>& events) { take(events); },
                .fault = [this](const std::string&) { ++faults; }}) {}

  Reply so_far(RequestId id) {
    const std::lock_guard lock(mutex_);
    return replies_[id];
  }

  Reply await(RequestId id) {
    EXPECT_TRUE(eventually([&] { return so_far(id).finish != FinishReason::none; })) << id;
    return so_far(id);
  }

  bool reset(bool running) {
    const auto answer = std::make_shared<std::promise<bool>>();
    engine.reset_prefix_cache(running, [answer](bool success) { answer->set_value(success); });
    return answer->get_future().get();
  }

  bool drains() {
    return eventually([&] {
      const EngineStats stats = engine.stats();
      return stats.running == 0 && stats.waiting == 0 && stats.used_blocks == 0;
    });
  }

  std::function<void(const TokenEvent&)> on_event;  // set before the first submit
  std::atomic<int> faults = 0;
  ScriptedExecutor executor;
  Engine engine;

 private:
  void take(const std::vector<TokenEvent>& events) {
    for (const TokenEvent& event : events) {
      if (on_event) on_event(event);
      const std::lock_guard lock(mutex_);
      Reply& reply = replies_[event.request];
      EXPECT_EQ(reply.finish, FinishReason::none) << "an event came after the last";
      if (event.token != kNoToken) reply.tokens.push_back(event.token);
      reply.finish = event.finish;
      reply.error = event.error;
    }
  }
};

class EngineAtDepth : public testing::TestWithParam<int> {};

INSTANTIATE_TEST_SUITE_P(Depth, EngineAtDepth, testing::Values(1, 2), testing::PrintToStringParamName());

TEST_P(EngineAtDepth, KeepsTheDeviceFedAndHandsOverEachTokenBeforeTheNextWait) {
  std::string calls;
  Client client(with_depth(GetParam()),
                {.on_forward = [&](const StepPlan&) { calls += 'F'; }, .on_wait = [&] { calls += 'w'; }});
  client.on_event = [&](const TokenEvent&) { calls += '!'; };
  const Request request{.id = 1, .prompt = {1, 2, 3}, .max_tokens = 4};
  client.engine.submit({request});
  EXPECT_EQ(client.await(1).tokens, output_alone(request));
  EXPECT_EQ(calls, GetParam() == 1 ? "Fw!Fw!Fw!Fw!" : "FFw!Fw!Fw!w!");

  const EngineStats stats = client.engine.stats();
  EXPECT_EQ(stats.steps, 4);
  EXPECT_EQ(stats.prompt_tokens, 3);
  EXPECT_EQ(stats.output_tokens, 4);
  EXPECT_EQ(stats.prefix_queries, 3);
  EXPECT_EQ(stats.step_tokens.sum, 6);
  EXPECT_EQ(stats.step_tokens.counts, (decltype(StepHistogram::counts){3, 1}));
  EXPECT_EQ(stats.running + stats.waiting + stats.used_blocks, 0);
}

TEST_P(EngineAtDepth, RequestsThatArriveDuringAWaitAreInTheNextPlan) {
  std::string calls;
  Engine* engine = nullptr;
  Client client(with_depth(GetParam()),
                {.on_forward = [&](const StepPlan& plan) { calls += std::to_string(plan.admitted.size()); },
                 .on_wait =
                     [&] {
                       if (engine) std::exchange(engine, nullptr)->submit({{2, {2}}, {3, {3}}});
                       calls += 'w';
                     }});
  engine = &client.engine;
  client.engine.submit({{.id = 1, .prompt = {1}, .max_tokens = 9}});
  client.await(1);
  EXPECT_TRUE(calls.starts_with(GetParam() == 1 ? "1w2" : "10w2")) << calls;
}

TEST_P(EngineAtDepth, H2ACancelFromTheSinkStopsTheWorkWithinAStep) {
  Client client(with_depth(GetParam()));
  client.on_event = [&](const TokenEvent& event) { client.engine.cancel(event.request); };
  client.engine.submit({{.id = 1, .prompt = {1}, .max_tokens = 400}});
  ASSERT_TRUE(eventually([&] { return !client.so_far(1).tokens.empty(); }));
  EXPECT_TRUE(client.drains());
  EXPECT_EQ(client.engine.stats().steps, GetParam());
  EXPECT_EQ(client.so_far(1).tokens.size(), 1U);
  EXPECT_EQ(client.so_far(1).finish, FinishReason::none);
}

TEST_P(EngineAtDepth, F7AFailedRowFailsAlone) {
  Client client(with_depth(GetParam()),
                {.fails = [](const auto& row) { return row.history[0] == 13 && row.history.size() == 3; }});
  const Request good{.id = 2, .prompt = {1}, .max_tokens = 9};
  client.engine.submit({{.id = 1, .prompt = {13}, .max_tokens = 9}, good});
  const Reply failed = client.await(1);
  EXPECT_EQ(failed.finish, FinishReason::error);
  EXPECT_EQ(failed.tokens.size(), 2U);
  EXPECT_NE(failed.error.find("NaN"), std::string::npos);
  EXPECT_EQ(client.await(2).tokens, output_alone(good));
  EXPECT_TRUE(client.engine.healthy());
}

TEST_P(EngineAtDepth, AnExecutorThatThrowsFailsEveryRequestThenAndLater) {
  for (const bool in_wait : {false, true}) {
    int calls = 0;
    const auto third_call_throws = [&](auto&&...) {
      if (++calls >= 3) fail("the device is lost");
    };
    using Script = ScriptedExecutor::Script;
    Client client(with_depth(GetParam()),
                  in_wait ? Script{.on_wait = third_call_throws} : Script{.on_forward = third_call_throws});
    std::vector<Request> requests(12);  // more than there are rows
    for (RequestId id = 0; id < 12; ++id) requests[id] = {.id = id, .prompt = {1}, .max_tokens = 50};
    client.engine.submit(requests);
    ASSERT_TRUE(eventually([&] { return client.faults > 0; }));
    EXPECT_FALSE(client.engine.healthy());
    for (const Request& request : requests) EXPECT_EQ(client.so_far(request.id).finish, FinishReason::error);

    client.engine.submit({{.id = 12, .prompt = {1}}});
    EXPECT_NE(client.await(12).error.find("the device is lost"), std::string::npos);
    EXPECT_EQ(client.faults, 1);
    EXPECT_EQ(calls, 3);
  }
}

TEST_P(EngineAtDepth, S5ThreadsSubmitAndCancelUnderMemoryPressure) {
  Capacity capacity = with_depth(GetParam());
  capacity.blocks = 24;
  Client client(capacity);
  const auto traffic = [&](RequestId first) {
    for (RequestId id = first; id < first + 200; id += 10) {
      std::vector<Request> requests(10);
      for (int i = 0; i < 10; ++i) {
        requests[i] = {.id = id + i,
                       .prompt = std::vector<Token>(1 + (id + i) % 13, i % 3),
                       .sampling = {.top_k = i, .seed = id},
                       .max_tokens = 5 + 4 * i};
      }
      client.engine.submit(requests);
      for (int i = 0; i < 8; ++i) {
        EXPECT_EQ(client.await(id + i).tokens, output_alone(requests[i]));
        if (i == 2 || i == 6) client.engine.cancel(id + (i == 2 ? 8 : 9));
      }
    }
  };
  {
    const std::jthread one(traffic, 0);
    const std::jthread two(traffic, 1000);
  }
  EXPECT_TRUE(client.drains());
  EXPECT_TRUE(client.engine.healthy());
  EXPECT_GT(client.engine.stats().preemptions, 0);
}

TEST_P(EngineAtDepth, AMaskIsFilledAfterTheLastTokenAndWhileTheNextPassRuns) {
  std::string calls;
  Client client(with_depth(GetParam()),
                {.on_forward = [&](const StepPlan&) { calls += 'F'; }, .on_wait = [&] { calls += 'w'; }});
  client.engine.submit({constrained(1, {.length = 3, .on_fill = [&] { calls += 'm'; }})});
  const Reply reply = client.await(1);
  EXPECT_EQ(reply.finish, FinishReason::stop);
  EXPECT_EQ(reply.tokens.size(), 3U);
  ASSERT_TRUE(client.drains());
  EXPECT_EQ(calls, GetParam() == 1 ? "FmwFmwFmw" : "FmFwmFwmFww");
}

TEST_P(EngineAtDepth, AMatcherThatThrowsOrRejectsFailsItsRequestAlone) {
  Client client(with_depth(GetParam()));
  const Request plain{.id = 4, .prompt = {1}, .max_tokens = 9};
  client.engine.submit(
      {constrained(1, {.throws_at = 2}), constrained(2, {.rejects_at = 4}), constrained(3, {}), plain});
  EXPECT_EQ(client.await(1).error, "Structured output failed: a dead end");
  EXPECT_EQ(client.await(1).tokens.size(), 2U);
  EXPECT_NE(client.await(2).error.find("does not allow token"), std::string::npos);
  EXPECT_EQ(client.await(2).tokens.size(), 4U);
  EXPECT_EQ(client.await(3).finish, FinishReason::length);
  EXPECT_EQ(client.await(4).tokens, output_alone(plain));
  EXPECT_TRUE(client.drains());
  EXPECT_TRUE(client.engine.healthy());
}

TEST_P(EngineAtDepth, AResetEmptiesThePrefixCacheAndChangesNoOutput) {
  Client client(with_depth(GetParam()));
  std::vector<bool> answers;
  client.on_event = [&](const TokenEvent& event) {
    if (event.request != 1 || !client.so_far(1).tokens.empty()) return;
    for (const bool running : {false, true}) {
      client.engine.reset_prefix_cache(running, [&](bool success) { answers.push_back(success); });
    }
  };
  Request request{.id = 1, .prompt = std::vector<Token>(9), .max_tokens = 9};
  client.engine.submit({request});
  EXPECT_EQ(client.await(1).tokens, output_alone(request));
  EXPECT_EQ(answers, (std::vector{false, true}));
  EXPECT_EQ(client.engine.stats().preemptions, 1);
  for (const bool reset : {false, true}) {
    EXPECT_TRUE(!reset || client.reset(false));
    ++request.id;
    client.engine.submit({request});
    client.await(request.id);
    EXPECT_EQ(client.engine.stats().cached_tokens, 8);
  }
}

TEST_P(EngineAtDepth, H3AHangFailsEveryRequestWhileTheStepIsStillStuck) {
  Client client(with_depth(GetParam()), hanging(), {.step_timeout = 300ms});
  std::this_thread::sleep_for(400ms);
  EXPECT_TRUE(client.engine.healthy()) << "an idle engine has not hung";
  client.engine.submit({{.id = 1, .prompt = {1}, .max_tokens = 9}});
  EXPECT_NE(client.await(1).error.find("hung for more than 0.3 s"), std::string::npos);
  EXPECT_FALSE(client.engine.healthy());
  EXPECT_FALSE(client.reset(true));
  client.executor.release();
  client.engine.submit({{.id = 2, .prompt = {1}}});
  EXPECT_EQ(client.await(2).finish, FinishReason::error);
  EXPECT_EQ(client.faults, 1);
  EXPECT_TRUE(client.drains());
}

TEST(Engine, H3ALongRequestOfShortStepsIsNoHang) {
  Client client(with_depth(2), {.duration = [](const StepPlan&) { return 10ms; }}, {.step_timeout = 1s});
  client.engine.submit({{.id = 1, .prompt = {1}, .max_tokens = 120}});
  EXPECT_EQ(client.await(1).finish, FinishReason::length);
}

TEST(EngineDeathTest, H3TheProcessExitsThoughTheStepNeverEnds) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto hang = [] {
    Client client(with_depth(2), hanging(), {.step_timeout = 300ms});
    client.engine.submit({{.id = 1, .prompt = {1}}});
    client.await(1);
  };
  EXPECT_EXIT(hang(), testing::ExitedWithCode(1), "still hangs");
}

TEST(Engine, TheQueueCountsRunningRequestsAndRefusesAWholeBatch) {
  Client client(with_depth(2), hanging(), {.max_num_queued_reqs = 3});
  client.engine.submit({{1, {1}}, {2, {2}}});
  EXPECT_TRUE(eventually([&] { return client.engine.stats().running == 2; }));
  EXPECT_THROW(client.engine.submit({{3, {3}}, {4, {4}}}), Overloaded);
  client.engine.submit({{5, {5}}});
  EXPECT_EQ(client.engine.stats().waiting, 1);
  EXPECT_THROW(client.engine.check_room(1), Overloaded);
  EXPECT_TRUE(client.engine.healthy());
  client.engine.cancel(5);
  client.executor.release();
  EXPECT_TRUE(client.drains());
  client.engine.submit({{6, {6}}, {7, {7}}, {8, {8}}});
  client.await(8);
  EXPECT_TRUE(client.so_far(3).tokens.empty());
}

TEST(Engine, APromptIsQueuedTokensUntilItsFirstOutput) {
  Client client(with_depth(2), hanging(), {.max_num_queued_tokens = 10});
  const auto start = std::chrono::steady_clock::now();
  client.on_event = [&](const TokenEvent& event) {
    if (event.request != 1 || !client.so_far(1).tokens.empty()) return;
    EXPECT_LE(client.engine.stats().queued_tokens, 4);
    EXPECT_TRUE(event.scheduled >= start && event.scheduled <= std::chrono::steady_clock::now());
  };
  client.engine.submit({{.id = 1, .prompt = std::vector<Token>(9), .max_tokens = 50}});
  client.engine.submit({{.id = 2, .prompt = std::vector<Token>(4)}});
  EXPECT_EQ(client.engine.stats().queued_tokens, 13);
  EXPECT_THROW(client.engine.submit({{3, {3}}}), Overloaded);
  client.executor.release();
  EXPECT_TRUE(client.drains());
  EXPECT_EQ(client.engine.stats().queued_tokens, 0);
}

TEST(Engine, H1ABadRequestIsRefusedByNameWithItsWholeBatch) {
  Client client(with_depth(2));
  const std::vector<std::pair<std::string, Request>> cases{
      {"prompt", {}},
      {"prompt", {.prompt = {100}}},
      {"prompt", {.prompt = {-1}}},
      {"input_tokens", {.prompt = std::vector<Token>(512)}},
      {"max_tokens", {.prompt = {1}, .max_tokens = 0}},
      {"stop_token_ids", {.prompt = {1}, .stop_tokens = {9999999}}},
      {"forced", {.prompt = {1}, .forced = {-2}}},
      {"temperature", {.prompt = {1}, .sampling = {.temperature = NAN}}},
      {"temperature", {.prompt = {1}, .sampling = {.temperature = INFINITY}}},
      {"temperature", {.prompt = {1}, .sampling = {.temperature = -1}}},
      {"top_k", {.prompt = {1}, .sampling = {.top_k = -2}}},
      {"top_p", {.prompt = {1}, .sampling = {.top_p = 0}}},
      {"top_p", {.prompt = {1}, .sampling = {.top_p = NAN}}},
      {"min_p", {.prompt = {1}, .sampling = {.min_p = 1.5}}},
      {"min_p", {.prompt = {1}, .sampling = {.min_p = NAN}}},
      {"logprobs", {.prompt = {1}, .sampling = {.logprobs = 21}}},
      {"logprobs", {.prompt = {1}, .sampling = {.logprobs = -2}}},
      {"prompt_logprobs", {.prompt = {1}, .sampling = {.prompt_logprobs = 21}}},
      {"logprob_token_ids", {.prompt = {1}, .sampling = {.logprob_tokens = {1}}}},
      {"logprob_token_ids", {.prompt = {1}, .sampling = {.logprobs = 0, .logprob_tokens = {100}}}},
      {"logprob_token_ids", {.prompt = {1}, .sampling = {.logprobs = 0, .logprob_tokens = std::vector<Token>(257)}}},
      {"allowed_token_ids", with_rules({.allowed = {100}})},
      {"allowed_token_ids", with_rules({.allowed = std::vector<Token>(1025)})},
      {"logit_bias", with_rules({.bias = {{9999999, 1}}})},
      {"logit_bias", with_rules({.bias = {{1, NAN}}})},
      {"logit_bias", with_rules({.bias = {{1, 1}, {2, 1}, {1, 2}}})},
      {"min_tokens", with_rules({.min_tokens = -1})},
      {"min_tokens", with_rules({.min_tokens = 2})},
      {"stop_token_ids",
       {.prompt = {1}, .sampling = {.rules = {.min_tokens = 1}}, .stop_tokens = std::vector<Token>(257)}},
      {"repetition_penalty", with_rules({.repetition_penalty = 0})},
      {"repetition_penalty", with_rules({.repetition_penalty = INFINITY})},
      {"frequency_penalty", with_rules({.frequency_penalty = NAN})},
      {"presence_penalty", with_rules({.presence_penalty = -2.5})},
      {"bad_words", with_rules({.bad_words = {{1}, {}}})},
      {"bad_words", with_rules({.bad_words = {{1, -1}}})},
      {"bad_words", with_rules({.bad_words = std::vector(257, std::vector<Token>(1))})},
      {"bad_words", with_rules({.bad_words = std::vector(2, std::vector<Token>(2049))})},
      {"thinking_token_budget", with_rules({.thinking = ThinkingBudget{-1, {1}, {2}}})},
      {"thinking_token_budget", with_rules({.thinking = ThinkingBudget{1, {1}, {}}})},
      {"thinking_token_budget", with_rules({.thinking = ThinkingBudget{1, {100}, {2}}})},
      {"thinking_token_budget", with_rules({.thinking = ThinkingBudget{1, std::vector<Token>(65), {2}}})},
      {"repetition_detection", {.prompt = {1}, .repetition = {.max_size = 2, .count = 0}}},
      {"repetition_detection", {.prompt = {1}, .repetition = {.min_size = 3, .max_size = 2, .count = 2}}},
      {"repetition_detection", {.prompt = {1}, .repetition = {.max_size = -1}}}};
  for (const auto& [param, request] : cases) {
    try {
      client.engine.submit({{.id = 1, .prompt = {1}}, request});
      ADD_FAILURE() << param;
    } catch (const RequestError& error) {
      EXPECT_EQ(error.param(), param);
      const std::string cause = param == "input_tokens" ? "maximum context length is 512" : param;
      EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
    }
  }
  client.engine.submit({{.id = 2, .prompt = std::vector<Token>(511), .max_tokens = 7}});
  EXPECT_EQ(client.await(2).tokens.size(), 1U);
  EXPECT_TRUE(client.so_far(1).tokens.empty());
}

TEST(Engine, ASinkThatThrowsIsAFault) {
  Client client(with_depth(2));
  client.on_event = [](const TokenEvent&) { fail("the sink is broken"); };
  client.engine.submit({{.id = 1, .prompt = {1}, .max_tokens = 9}});
  EXPECT_TRUE(eventually([&] { return client.faults == 1; }));
  EXPECT_FALSE(client.engine.healthy());
}

TEST(Engine, StoppingMidRequestLeavesTheExecutorIdle) {
  ScriptedExecutor executor(with_depth(2), {.duration = [](const StepPlan&) { return 5ms; }});
  {
    Engine engine(executor, {}, {.events = [](const std::vector<TokenEvent>&) {}});
    engine.submit({{.id = 1, .prompt = {1}, .max_tokens = 500}});
    ASSERT_TRUE(eventually([&] { return engine.stats().steps > 0; }));
  }
  EXPECT_EQ(executor.in_flight(), 0);
}

TEST(ScriptedExecutor, CatchesPlansThatADeviceWouldRunWrongly) {
  const std::vector<Token> tokens{1, 2, 3, 4, 5};
  const StepPlan first{{{0, tokens}}, {{0, 0, 0, 0}, {0, 0, 1, 1}}, {{0, 5, 5, true}}};
  const std::vector<Token> many(65);
  std::vector<BlockGrant> for_many(17);
  for (int index = 0; index < 17; ++index) for_many[index] = {1, 0, index, index + 2};
  const std::vector<std::pair<std::string, StepPlan>> cases{
      {"empty or failed row", {{}, {}, {{1, 1, 1}}}},
      {"twice", {{}, {}, {{0, 1, 6}, {0, 1, 7}}}},
      {"has no block", {{{1, tokens}}, {{1, 0, 0, 2}}, {{1, 5, 5}}}},
      {"token budget", {{{1, many}}, for_many, {{1, 65, 65}}}},
      {"went to another", {{{1, {7}}}, {{1, 0, 0, 0}}, {{0, 1, 6}, {1, 1, 1}}}},
      {"went to another", {{{1, tokens, 4}}, {{1, 0, 0, 0}, {1, 0, 1, 1}}, {{1, 1, 5}, {0, 1, 6}}}},
      {"history", {{{1, {9, 2, 3, 4, 5}, 4}}, {{1, 0, 0, 0}, {1, 0, 1, 2}}, {{1, 1, 5}}}}};
  for (const auto& [fault, plan] : cases) {
    ScriptedExecutor executor;
    executor.forward(first);
    executor.sample({});
    executor.wait();
    try {
      executor.forward(plan);
      executor.sample({});
      ADD_FAILURE() << fault;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find(fault), std::string::npos) << error.what();
    }
  }
}

}  // namespace
}  // namespace quire
