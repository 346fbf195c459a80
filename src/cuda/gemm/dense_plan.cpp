#include "cuda/gemm/dense_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/math.h"

namespace quire::cuda {
namespace {

using sm90::kChunkBytes;

// Fitted to timings of every plan on an H100, for Llama-3.1-8B's matrices and 1 to 1,064 tokens. The error is 8%.
constexpr double kColumnRate = 880;       // of a warpgroup's tile, a chunk deep, each microsecond
constexpr int kLeastColumns = 62;         // narrower products take as long
constexpr double kMemoryRate = 3.2e6;     // bytes a microsecond
constexpr double kL2Rate = 7.6e6;         // likewise
constexpr double kProcessorRate = 128e3;  // likewise
constexpr double kOutputRate = 44e3;      // sums that a block writes each microsecond
constexpr double kLaunch = 2.5;           // microseconds

constexpr int kRingBytes = 216 << 10;
constexpr int kShortRingBytes = 156 << 10;
constexpr int kMostStepBytes = 40 << 10;
constexpr int kWindowBytes = 48 << 10;
constexpr int kFewTokens = 64;

int row_bytes_of(const sm90::DenseGemm& gemm) { return gemm.inputs * size_of(gemm.type); }

bool is_handful(const sm90::DenseGemm& gemm) { return gemm.tokens > 4 && gemm.tokens <= 16; }

// Whether the rings of all multiprocessors have room for the weights.
bool is_held(const sm90::DenseGemm& gemm, int processors) {
  return int64_t{gemm.outputs} * row_bytes_of(gemm) <= int64_t{processors} * kRingBytes;
}

// An item is a cluster's tiles.
int count_items(const sm90::DenseGemm& gemm, const sm90::DensePlan& plan) {
  const auto [height, width] = sm90::kDenseTiles.at(plan.tile);
  return ceil_div(gemm.tokens, height * plan.cluster_tokens) * ceil_div(gemm.outputs, width * plan.cluster_outputs);
}

}  // namespace

bool DensePlanner::suits(const sm90::DenseGemm& gemm, const sm90::DensePlan& plan) const {
  const auto [height, width] = sm90::kDenseTiles.at(plan.tile);
  const bool few = gemm.tokens <= kFewTokens;
  const int down = ceil_div(gemm.tokens, height);
  const bool idles_many = down % plan.cluster_tokens != 0 && down < 16;
  const int largest_cluster = few || fours_ == 0 ? 2 : 4;
  return !(gemm.gated && width % 32 != 0) && !(few && height > kFewTokens) && !idles_many &&
         plan.cluster_tokens * plan.cluster_outputs <= largest_cluster;
}

sm90::DensePlan DensePlanner::complete(const sm90::DenseGemm& gemm, sm90::DensePlan plan) const {
  const auto [height, width] = sm90::kDenseTiles.at(plan.tile);
  const int rows = std::min(height, gemm.tokens);
  const int row_bytes = row_bytes_of(gemm);
  while (row_bytes % kChunkBytes == 0 && plan.depth < 8 && 2 * plan.depth * kChunkBytes <= row_bytes &&
         2 * plan.depth * (rows + width) * kChunkBytes <= kMostStepBytes) {
    plan.depth *= 2;
  }
  plan.lead = 3;
  place(gemm, plan);
  return plan;
}

void DensePlanner::place(const sm90::DenseGemm& gemm, sm90::DensePlan& plan) const {
  const auto [height, width] = sm90::kDenseTiles.at(plan.tile);
  plan.ring_bytes = width > 128 ? kRingBytes - (8 << 10) : kRingBytes;  // a wide tile's output needs more room
  if (is_handful(gemm) && width <= 32 && !is_held(gemm, processors_)) plan.ring_bytes = kShortRingBytes;
  const int size = plan.cluster_tokens * plan.cluster_outputs;
  const int most = size == 4 ? fours_ : processors_ / size;
  const int items = count_items(gemm, plan);
  plan.clusters = ceil_div(items, ceil_div(items, most));  // a thin last wave could not keep the memory busy
}

void DensePlanner::adjust(const sm90::DenseGemm& gemm, sm90::DensePlan& plan) const {
  adjust_(gemm.outputs, gemm.inputs, plan);
  const auto [height, width] = sm90::kDenseTiles.at(plan.tile);
  const int step_bytes = plan.depth * (std::min(height, gemm.tokens) + width) * kChunkBytes;
  if (!suits(gemm, plan) || 3 * step_bytes > kRingBytes || (plan.depth > 1 && row_bytes_of(gemm) % kChunkBytes != 0)) {
    fail("the plan does not suit the product");
  }
  place(gemm, plan);
}

double DensePlanner::estimate(const sm90::DenseGemm& gemm, const sm90::DensePlan& plan) {
  const auto [height, width] = sm90::kDenseTiles.at(plan.tile);
  const int rows = std::min<int>(height, round_up(gemm.tokens, 8));
  const int row_bytes = row_bytes_of(gemm);
  const int waves = ceil_div(count_items(gemm, plan), plan.clusters);

  // What bounds a chunk. Bounds that lie close together add up in part.
  const double chunks = 1.0 * waves * ceil_div(row_bytes, kChunkBytes);
  const double fetched_rows = 1.0 * rows / plan.cluster_outputs + 1.0 * width / plan.cluster_tokens;
  const int blocks = plan.clusters * plan.cluster_tokens * plan.cluster_outputs;
  double cubes = 0;
  for (const double time :
       {height / 64.0 * std::max(width, kLeastColumns) / kColumnRate, blocks * fetched_rows * kChunkBytes / kL2Rate,
        (rows + width) * kChunkBytes / kProcessorRate, 1.0 * gemm.outputs * row_bytes / kMemoryRate / chunks}) {
    cubes += time * time * time;
  }
  return kLaunch + chunks * std::cbrt(cubes) + 1.0 * waves * height * width / kOutputRate;
}

// With few tokens what counts is that the memory never rests between kernels, which the model cannot see. These rules
// come from a search over whole layers (`time_layer search`) on an H100, and for 5 to 16 tokens on an H200.
sm90::DensePlan DensePlanner::plan_few(const sm90::DenseGemm& gemm) const {
  const bool held = is_held(gemm, processors_);
  const bool handful = is_handful(gemm);
  const bool many_waves = gemm.outputs > 128 * processors_;
  int width = row_bytes_of(gemm) > 8192 ? 32 : held && handful ? 64 : 48;
  if (gemm.gated) width = 64;
  if (many_waves && !(gemm.gated && handful)) width = gemm.tokens > 32 ? 128 : 32;
  const auto tile = std::ranges::find(sm90::kDenseTiles, width, &sm90::DenseTile::outputs) - sm90::kDenseTiles.begin();
  sm90::DensePlan plan = complete(gemm, {.tile = static_cast<int>(tile), .cluster_outputs = gemm.tokens > 4 ? 2 : 1});
  // A product that leaves multiprocessors free lets the next kernels onto them sooner.
  const bool fills = 4 * plan.clusters * plan.cluster_outputs > 3 * processors_;
  plan.lead = !held ? 8 : fills ? 1 : 3;
  if (handful) plan.depth = std::min(plan.depth, 4);
  if (handful) plan.lead = held ? (gemm.outputs > gemm.inputs ? 1 : 3) : gemm.gated ? 3 : 32;
  return plan;
}

DensePlanner::Timed DensePlanner::plan(const sm90::DenseGemm& gemm) const {
  Timed best{.microseconds = std::numeric_limits<double>::infinity()};
  for (int tile = 0; tile < std::ssize(sm90::kDenseTiles); ++tile) {
    for (const auto& [tokens, outputs] : {std::pair{1, 1}, {2, 1}, {1, 2}, {2, 2}, {1, 4}}) {
      const sm90::DensePlan outline{.tile = tile, .cluster_tokens = tokens, .cluster_outputs = outputs};
      if (!suits(gemm, outline)) continue;
      const sm90::DensePlan plan = complete(gemm, outline);
      if (const double time = estimate(gemm, plan); time < best.microseconds) best = {plan, time};
    }
  }
  if (gemm.tokens <= kFewTokens) {
    // The rules may fit an unusual shape badly.
    const sm90::DensePlan few = plan_few(gemm);
    if (estimate(gemm, few) < 1.3 * best.microseconds) best.plan = few;
    const int step_bytes = best.plan.depth * sm90::kDenseTiles.at(best.plan.tile).outputs * kChunkBytes;
    best.plan.window = std::max(2, kWindowBytes / step_bytes);
  }
  if (adjust_) adjust(gemm, best.plan);
  return best;
}

}  // namespace quire::cuda
