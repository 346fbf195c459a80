#include "selftest/matrix.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <fstream>
#include <set>
#include <sstream>

#include "base/error.h"
#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"
#include "selftest/selftest.h"
#include "selftest/support_table.h"

namespace quire::test {
namespace {

// The dimensions of the full product, then soft cap and sinks.
using Values = std::array<int, 10>;
constexpr Values kCounts = {3, 3, 5, 6, 4, 2, 4, 2, 2, 2};

std::vector<Values> values_of(const std::vector<Trial>& trials) {
  std::vector<Values> result;
  for (const Trial& trial : trials) {
    const AttentionDesc& layer = trial.problem.layer;
    for (const int block_size : trial.block_sizes) {
      for (const Variant& variant : trial.variants) {
        result.push_back({static_cast<int>(layer.query_dtype()),
                          is_fp8(layer.cache_dtype) ? static_cast<int>(layer.cache_dtype) : 0, layer.head_size,
                          layer.heads * 100 + layer.kv_heads, block_size, layer.window > 0, variant.output.kind,
                          variant.graph, trial.problem.soft_cap != 0, trial.problem.sinks});
      }
    }
  }
  return result;
}

void expect_all_pairs(const std::vector<Values>& cases, const Values& counts) {
  for (size_t a = 0; a < counts.size(); ++a) {
    for (size_t b = a + 1; b < counts.size(); ++b) {
      std::set<std::pair<int, int>> pairs;
      for (const Values& values : cases) pairs.emplace(values[a], values[b]);
      EXPECT_EQ(pairs.size(), counts[a] * counts[b]) << "dimensions " << a << " and " << b;
    }
  }
}

TEST(Matrix, TheProductHasEachCombinationOnce) {
  std::vector<Values> cases = values_of(full_product(true));
  expect_all_pairs(cases, kCounts);
  for (Values& values : cases) values[8] = values[9] = 0;
  EXPECT_EQ(cases.size(), 3 * 3 * 5 * 6 * 4 * 2 * 4 * 2);
  EXPECT_EQ(std::set(cases.begin(), cases.end()).size(), cases.size());
}

TEST(Matrix, TheCoverHasEveryPairWithAndWithoutFp8Queries) {
  std::vector<Values> cases = values_of(pairwise_cover(true));
  EXPECT_LE(cases.size(), 60);
  expect_all_pairs(cases, kCounts);
  std::erase_if(cases, [](const Values& values) { return values[0] == static_cast<int>(DType::e4m3); });
  Values counts = kCounts;
  --counts[0];
  expect_all_pairs(cases, counts);
}

TEST(Matrix, TheCoverPassesOnTheCpu) { EXPECT_TRUE(run_selftest({.gpu = false, .ops = false})); }

TEST(Matrix, ChunksAndFarPagesPassOnTheCpu) {
  const auto backend = cpu::make_backend({.threads = 2});
  const AttentionDesc layer = {4, 2, 80, DType::f16, DType::e5m2};
  const std::vector<Variant> variants = {{kOutputFormats[0], false}, {kOutputFormats[3], true}};
  AttentionMatrix matrix({backend.get()});
  matrix.run(
      std::vector<Trial>{{"chunks", {.layer = layer, .shapes = {{0, 75}}, .chunk = 32, .stride = 7}, {16}, variants},
                         {"far", {.layer = layer, .shapes = {{9, 3}, {40, 1}}}, {32}, variants, int64_t{1} << 32}},
      false);
  EXPECT_EQ(matrix.total().run, 4);
  EXPECT_EQ(matrix.total().failed, 0);
}

TEST(Matrix, ARefusalIsAFailure) {
  const auto backend = cpu::make_backend({.threads = 1});
  AttentionMatrix matrix({backend.get()});
  matrix.run(std::vector<Trial>{{"meant to fail", {.layer = {2, 1, 64}, .shapes = {{0, 1}}}, {48}, {{}}}}, false);
  EXPECT_EQ(matrix.total().failed, 1);
}

// A right result for one problem is a wrong one for its neighbours, even at the looser bound.
TEST(Matrix, TheJudgeNoticesEachOption) {
  const auto backend = cpu::make_backend({.threads = 1});
  const Problem problem = {.layer = {.heads = 4, .kv_heads = 2, .head_size = 64, .window = 75},
                           .soft_cap = 2.5F,
                           .sinks = true,
                           .shapes = {{119, 18}, {20, 1}}};
  AttentionData data;
  data.make(problem);
  AttentionRig rig(*backend, true);
  rig.load(data);
  rig.place(backend->select(problem.layer));
  const Output output = rig.run({}, false);
  const auto failure = [&](const Problem& other) {
    data.make(other);
    return data.judge(std::array{output}, std::array{0.05})[0].failure;
  };
  EXPECT_EQ(failure(problem), "");
  std::vector<Problem> others(4, problem);
  --others[0].layer.window;
  ++others[1].layer.window;
  others[2].soft_cap = 0;
  others[3].sinks = false;
  for (const Problem& other : others) EXPECT_NE(failure(other), "");

  output.values.slice(5, 1).as<uint16_t>()[2 * 64 + 9] = float_to_bf16(NAN);
  const std::string text = failure(problem);
  EXPECT_TRUE(text.starts_with("\n  sequence 119+18: error inf")) << text;
  EXPECT_NE(text.find("(1 NaN) in tokens 5-5; worst token 5 head 2: inf, [9] is nan"), std::string::npos) << text;
}

TEST(Reference, MixFollowsItsButterflies) {
  for (const int size : kHeadSizes) {
    const Matrix input = Random().matrix(1, size, DType::f32);
    std::vector<double> want = input.values;
    const auto butterflies = [&](int distance) {
      for (int i = 0; i < size; ++i) {
        if (i / distance % 2 == 1) continue;
        const double other = want[i + distance];
        want[i + distance] = (want[i] - other) / std::sqrt(2);
        want[i] = (want[i] + other) / std::sqrt(2);
      }
    };
    for (int distance = 1; size / 2 % (2 * distance) == 0; distance *= 2) butterflies(distance);
    butterflies(size / 2);

    std::vector<double> got = input.values;
    mix(got);
    for (int i = 0; i < size; ++i) EXPECT_NEAR(got[i], want[i], 1e-12);
    mix(got);
    for (int i = 0; i < size; ++i) EXPECT_NEAR(got[i], input.values[i], 1e-12);
  }
}

TEST(SupportTable, KeepsOtherTiersAndTheTextAround) {
  const std::filesystem::path path = fmt::format("{}quire_support_{}.md", testing::TempDir(), getpid());
  std::ofstream(path) << "no markers\n";
  EXPECT_THROW(SupportTable{path}, Error);
  std::ofstream(path) << "before\n<!-- support table: begin -->\n<!-- support table: end -->\nafter\n";

  const SupportRow row = {.device = "Card",
                          .cases = {8, 1},
                          .wide_error = 0.0031,
                          .fp8_error = 0.027,
                          .head_sizes = {{64, {4, 0}}, {80, {4, 1}}},
                          .block_sizes = {{16, {2, 0}}, {32, {2, 0}}, {64, {4, 1}}}};
  SupportTable(path).write({{{"sm90", "FP8", "E4M3"}, row}, {{"sm80", "BF16", "E5M2"}, row}});
  SupportTable(path).write({{{"sm80", "FP8", "E4M3"}, {.device = "Old", .refusal = "no FP8"}}});
  const std::string text = (std::ostringstream() << std::ifstream(path).rdbuf()).str();
  std::filesystem::remove(path);
  EXPECT_TRUE(text.starts_with("before\n<!-- support table: begin -->\n\n| Tier |")) << text;
  EXPECT_TRUE(
      text.ends_with("---|\n"
                     "| sm80 | FP8 | E4M3 | none |  |  |  |  | no FP8 | Old |\n"
                     "| sm90 | FP8 | E4M3 | 7 of 8 | 0.31% | 2.70% | 64 | 16, 32 |  | Card |\n"
                     "\n<!-- support table: end -->\nafter\n"))
      << text;
  EXPECT_THROW(SupportTable{path}, Error);
}

TEST(Selftest, FailsOnWhatItCannotRun) {
  EXPECT_FALSE(run_selftest({.gpu = false, .tier = KernelTier::sm80, .ops = false}));
  EXPECT_FALSE(run_selftest({.gpu = false, .ops = false, .matrix = SelftestOptions::Matrix::none}));
  if (!cuda::available()) {
    EXPECT_FALSE(run_selftest({.ops = false}));
  }
}

}  // namespace
}  // namespace quire::test
