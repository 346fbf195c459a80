#include "app/scoring.h"

#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "app/logits_file.h"
#include "base/error.h"
#include "support/scripted_executor.h"

namespace quire {
namespace {

constexpr int kWindow = 20;

// Five whole windows and one of 7 tokens.
struct Scoring : testing::Test {
  Scoring() {
    for (int index = 0; index < 5 * kWindow + 7; ++index) tokens.push_back(index * index % 97);
    windows = cut_windows(tokens, kWindow);
  }

  // Checks every saved row, and the loss, against the executor's own function of a history.
  Score run(ScoringMode mode, int batch_size) {
    ScriptedExecutor executor(capacity, {.on_forward = [&](const StepPlan& plan) { plans.push_back(plan); }});
    LogitsFile file({}, windows.back().end_position(), capacity.vocab_size);
    const Score result = score(executor, windows, {.mode = mode, .batch_size = batch_size, .save = &file});

    int64_t position = 0;
    double loss = 0;
    std::vector<float> saved(capacity.vocab_size);
    for (size_t index = 0; index < tokens.size(); ++index) {
      const size_t seen = index % kWindow;
      if (seen == 0) continue;
      const auto logits = ScriptedExecutor::logits_after({&tokens[index - seen], seen}, capacity.vocab_size);
      file.read(position++, saved);
      EXPECT_EQ(saved, logits) << "token " << index;
      double total = 0;
      for (const double logit : logits) total += std::exp(logit);
      loss += std::log(total) - logits[tokens[index]];
    }
    EXPECT_NEAR(result.loss, loss / position, 1e-6);
    return result;
  }

  std::string refusal(ScriptedExecutor::Script script, int batch_size) {
    ScriptedExecutor executor(capacity, std::move(script));
    try {
      score(executor, windows, {.mode = ScoringMode::decode, .batch_size = batch_size});
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  Capacity capacity = ScriptedExecutor::small_capacity();
  std::vector<Token> tokens;
  std::vector<Window> windows;
  std::vector<StepPlan> plans;
};

TEST_F(Scoring, ALastWindowCountsFromTwoTokens) {
  EXPECT_TRUE(cut_windows(std::span(tokens).first(1), 4).empty());
  EXPECT_EQ(cut_windows(std::span(tokens).first(9), 4).back().end_position(), 6);
  EXPECT_EQ(cut_windows(std::span(tokens).first(10), 4).back().end_position(), 7);
}

TEST_F(Scoring, PrefillScoresEveryPositionAcrossChunks) {
  capacity.step_tokens = 7;
  for (const int batch_size : {1, 4}) run(ScoringMode::prefill, batch_size);
}

TEST_F(Scoring, EveryDecodeStepHasOneTokenForEachOfExactlyTheBatchsRows) {
  for (const int batch_size : {1, 4, 5, 8}) {
    plans.clear();
    capacity.rows = batch_size;
    capacity.blocks = batch_size * kWindow / capacity.groups[0].block_tokens;
    run(ScoringMode::decode, batch_size);
    std::set<BlockId> blocks;
    for (const StepPlan& plan : plans) {
      ASSERT_EQ(plan.work.size(), batch_size);
      for (const Work& work : plan.work) ASSERT_EQ(work.tokens, 1);
      if (!plan.admitted.empty()) blocks.clear();
      for (const BlockGrant& grant : plan.blocks) ASSERT_TRUE(blocks.insert(grant.block).second);
    }
    EXPECT_EQ(plans.back().work.back().logits, 1);
  }
}

TEST_F(Scoring, PreemptionChangesNothing) {
  capacity.blocks = 8;
  EXPECT_GT(run(ScoringMode::decode, 4).preemptions, 0);
}

TEST_F(Scoring, WhatCannotRunIsAnError) {
  EXPECT_TRUE(refusal({}, 9).starts_with("--batch-size is 9"));
  EXPECT_TRUE(refusal({.on_wait = [] { fail("the device is gone"); }}, 2).ends_with("the device is gone"));
  EXPECT_TRUE(refusal({.fails = [](const auto& row) { return row.history.size() == 9; }}, 2).starts_with("scoring"));
  capacity.blocks = 4;
  EXPECT_TRUE(refusal({}, 1).starts_with("a window of 20 tokens exceeds the KV cache"));
  capacity.model_len = kWindow - 1;
  EXPECT_TRUE(refusal({}, 1).starts_with("a window of 20 tokens exceeds the model length"));
}

}  // namespace
}  // namespace quire
