#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "cpu/cpu_backend.h"
#include "profile/clock_tracer.h"
#include "profile/noting_backend.h"
#include "profile/report.h"

namespace quire::profile {
namespace {

constexpr Rates kRates{1e9, 1e9, 2e9, "a test's"};  // a byte or a flop in a nanosecond
constexpr Kind kSingle{.seqs = 1, .tokens = 1};

// An op, then a graph of three ops, which launch two kernels, none and one.
Step step_after(int64_t id) {
  const auto graph = std::make_shared<std::vector<Op>>(
      std::vector<Op>{{.name = {"pair"}, .bytes = 10, .flops = 60, .fp8 = true, .launches = 2},
                      {.name = {"empty"}},
                      {.name = {"attend"}, .key_bytes = 2, .pair_flops = 1, .launches = 1}});
  return {.after_id = id,
          .work = {{.tokens = 1, .length_bound = 7}},
          .calls = {{.last_id = id + 2, .op = {.name = {"first"}}}, {.last_id = id + 5, .graph = graph}}};
}

// Out of order. `b` and `d` follow gaps of 5, and `c` starts early.
std::vector<Span> spans_after(int64_t id, int64_t at) {
  return {{id + 4, at + 75, at + 100, "d"},
          {id + 4, at + 20, at + 70, "c"},
          {id + 1, at, at + 10, "a"},
          {id + 4, at + 15, at + 40, "b"}};
}

void expect_cost(const Cost& cost, const Cost& wanted) {
  EXPECT_EQ(cost.time, wanted.time);
  EXPECT_EQ(cost.gap, wanted.gap);
  EXPECT_DOUBLE_EQ(cost.floor, wanted.floor);
}

TEST(Profile, RecordsOfTheLoadAreNeverLate) {
  Timeline timeline(kRates);
  for (int64_t step = 2; step < 200; ++step)
    timeline.add({step_after(5 * step)}, spans_after(5 * step, 130 * step), false);
  timeline.add({}, std::vector<Span>{{3, 1, 2, "warm-up"}, {11, 3, 4, "of the first step"}}, true);
  EXPECT_EQ(timeline.summary().late_spans, 1);
}

TEST(Profile, OverlappingKernelsShareOutTheStep) {
  Timeline timeline(kRates);
  timeline.add({step_after(10)}, std::vector<Span>{{3, 1, 2, "warm-up"}}, false);
  timeline.add({step_after(15)}, spans_after(15, 1130), false);
  timeline.add({step_after(20)}, spans_after(20, Timeline::kPause + 1231), false);
  timeline.add({}, spans_after(10, 1000), true);

  const Summary& summary = timeline.summary();
  const KindSum& kind = summary.kinds.at(kSingle);
  EXPECT_EQ(std::tie(kind.steps, kind.idle), std::tuple(3, 30));
  EXPECT_EQ(std::tie(summary.pauses, summary.lost_steps, summary.late_spans), std::tuple(1, 0, 0));
  expect_cost(kind.cost, {300, 30, 132});
  ASSERT_EQ(kind.ops.size(), 4);
  expect_cost(kind.ops[0].cost, {30, 0, 0});
  expect_cost(kind.ops[1].cost, {180, 15, 90});
  expect_cost(kind.ops[2].cost, {0, 0, 0});
  expect_cost(kind.ops[3].cost, {90, 15, 42});
  EXPECT_NE(report(summary, "device", kRates).find("\n  c  "), std::string::npos);

  std::map<std::string, int> lanes;
  const auto json = nlohmann::json::parse(trace(summary));
  for (const auto& event : json["traceEvents"]) lanes[event["name"]] = event["tid"];
  EXPECT_NE(lanes.at("b"), lanes.at("c"));
}

TEST(Profile, MissingRecordsAreNotGuessedAt) {
  Timeline timeline(kRates);
  std::vector<Span> spans = spans_after(0, 1000);
  spans.pop_back();
  timeline.add({step_after(0), step_after(5)}, spans, true);
  std::string names;
  for (const OpSum& op : timeline.summary().kinds.at(kSingle).ops) names += format_as(op.name) + " ";
  EXPECT_EQ(names, "first c d ");
  EXPECT_NE(report(timeline.summary(), "device", kRates).find("1 more steps left no record"), std::string::npos);
}

TEST(Profile, ALongRunKeepsLittle) {
  Timeline timeline(kRates);
  constexpr int64_t kSteps = 1000;
  for (int64_t i = 0; i < kSteps; ++i) timeline.add({step_after(5 * i)}, spans_after(5 * i, 100 * i), false);
  const KindSum& kind = timeline.summary().kinds.at(kSingle);
  EXPECT_EQ(kind.steps, kSteps - Timeline::kLag);
  EXPECT_EQ(kind.samples.size(), Timeline::kSamples);

  timeline.add(std::vector(Timeline::kMostPending + 7, step_after(5 * kSteps)), {}, false);
  EXPECT_EQ(timeline.summary().lost_steps, 7);
}

TEST(Profile, AttentionWorkIsWhatEachTokenSees) {
  for (const int window : {0, 1, 4, 9, 50}) {
    const Work work{.tokens = 5, .length_bound = 11};
    const auto first_seen = [&](int position) { return window == 0 ? 0 : std::max(position + 1 - window, 0); };
    int pairs = 0;
    for (int position = 6; position < 11; ++position) pairs += position + 1 - first_seen(position);
    const AttentionWork sum = attention_work(std::array{work, work}, window);
    EXPECT_EQ(sum.pairs, 2 * pairs) << window;
    EXPECT_EQ(sum.keys, 2 * (11 - first_seen(6))) << window;
  }
}

TEST(Profile, AGpusGraphIsOneCallThatListsItsOps) {
  std::unique_ptr<Backend> cpu = cpu::make_backend();
  const_cast<DeviceInfo&>(cpu->info()).gpu = true;
  Notes notes{.tracer = make_clock_tracer(cpu->info())};
  const std::unique_ptr<Backend> backend = make_noting_backend(std::move(cpu), notes);
  const Buffer in = backend->zeroed(512);
  const Buffer out = backend->zeroed(256);
  const Graph graph = backend->capture(
      [&] { backend->silu_mul({.in = in.view(DType::f32, 2, 64), .out = {.values = out.view(DType::f32, 2, 32)}}); });

  std::vector<Call> calls;
  notes.calls = &calls;
  graph();
  ASSERT_TRUE(!calls.empty() && calls.back().graph);
  ASSERT_EQ(calls.back().graph->size(), 1);
  const Op& op = calls.back().graph->front();
  EXPECT_EQ(op.name.op, "silu_mul");
  EXPECT_EQ(std::tie(op.bytes, op.launches), std::tuple(768, 1));
}

}  // namespace
}  // namespace quire::profile
