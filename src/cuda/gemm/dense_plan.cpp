#include "cuda/gemm/dense_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/math.h"

namespace quire::cuda {
void (*g_hook)(const sm90::DenseGemm&, sm90::DensePlan&);  // EXPERIMENT
int g_knobs[8] = {18, 18};  // EXPERIMENT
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
constexpr int kMostStepBytes = 40 << 10;
constexpr int kWindowBytes = 48 << 10;
constexpr int kFewTokens = 16;

int row_bytes_of(const sm90::DenseGemm& gemm) { return gemm.inputs * size_of(gemm.type); }

}  // namespace

sm90::DensePlan DensePlanner::complete(const sm90::DenseGemm& gemm, sm90::DensePlan plan) const {
  const auto [height, width] = sm90::kDenseTiles.at(plan.tile);
  const int rows = std::min(height, gemm.tokens);
  const int row_bytes = row_bytes_of(gemm);
  while (row_bytes % kChunkBytes == 0 && plan.depth < 8 && 2 * plan.depth * kChunkBytes <= row_bytes &&
         2 * plan.depth * (rows + width) * kChunkBytes <= kMostStepBytes) {
    plan.depth *= 2;
  }
  plan.ring_bytes = width > 128 && height > 64 ? 208 << 10 : kRingBytes;
  if (gemm.tokens <= 64) plan.window = std::max(2, kWindowBytes / (plan.depth * width * kChunkBytes));
  plan.lead = 3;
  const int size = plan.cluster_tokens * plan.cluster_outputs;
  const int most = size == 4 ? fours_ : processors_ / size;
  const int items = ceil_div(gemm.tokens, height * plan.cluster_tokens) * ceil_div(gemm.outputs, width * plan.cluster_outputs);
  plan.clusters = ceil_div(items, ceil_div(items, most));  // a thin last wave could not keep the memory busy
  return plan;
}

double DensePlanner::estimate(const sm90::DenseGemm& gemm, const sm90::DensePlan& plan) {
  const auto [height, width] = sm90::kDenseTiles.at(plan.tile);
  const int rows = std::min<int>(height, round_up(gemm.tokens, 8));
  const int row_bytes = row_bytes_of(gemm);
  const int items = ceil_div(gemm.tokens, height * plan.cluster_tokens) * ceil_div(gemm.outputs, width * plan.cluster_outputs);
  const int waves = ceil_div(items, plan.clusters);

  // What bounds a chunk. Bounds that lie close together add up in part.
  const double chunks = 1.0 * waves * ceil_div(row_bytes, kChunkBytes);
  const double fetched_rows = 1.0 * rows / plan.cluster_outputs + 1.0 * width / plan.cluster_tokens;
  const int blocks = plan.clusters * plan.cluster_tokens * plan.cluster_outputs;
  double cubes = 0;
  for (const double time : {height / 64.0 * std::max(width, kLeastColumns) / kColumnRate,
                            blocks * fetched_rows * kChunkBytes / kL2Rate,
                            (rows + width) * kChunkBytes / kProcessorRate,
                            1.0 * gemm.outputs * row_bytes / kMemoryRate / chunks}) {
    cubes += time * time * time;
  }
  return kLaunch + chunks * std::cbrt(cubes) + 1.0 * waves * height * width / kOutputRate;
}

// With few tokens, what counts is that the memory never rests between kernels. A matrix that the rings can hold leaves
// a quarter of the multiprocessors free, so that the kernels on either side of it find room.
sm90::DensePlan DensePlanner::plan_few(const sm90::DenseGemm& gemm) const {
  const bool held = int64_t{gemm.outputs} * row_bytes_of(gemm) <= int64_t{processors_} * kRingBytes;
  int tile = 1;
  while (held && tile < 3 && (4 * ceil_div(gemm.outputs, sm90::kDenseTiles.at(tile).outputs) > 3 * processors_ || (gemm.gated && tile == 2))) ++tile;
  sm90::DensePlan plan = complete(gemm, {.tile = tile});
  plan.lead = held ? 3 : 8;
  return plan;
}

DensePlanner::Timed DensePlanner::plan(const sm90::DenseGemm& gemm) const {
  Timed best{.microseconds = std::numeric_limits<double>::infinity()};
  for (int tile = 0; tile < std::ssize(sm90::kDenseTiles); ++tile) {
    const auto [height, width] = sm90::kDenseTiles.at(tile);
    if ((gemm.gated && width % 32 != 0) || (height > 64 && gemm.tokens <= 64)) continue;
    const int down = ceil_div(gemm.tokens, height);
    for (const auto& [tokens, outputs] : {std::pair{1, 1}, {2, 1}, {1, 2}, {2, 2}, {1, 4}}) {
      const bool idles_many = down % tokens != 0 && down < 16;
      if (idles_many || (tokens * outputs == 4 && (fours_ == 0 || gemm.tokens <= 64))) continue;
      const sm90::DensePlan plan = complete(gemm, {.tile = tile, .cluster_tokens = tokens, .cluster_outputs = outputs});
      if (const double time = estimate(gemm, plan); time < best.microseconds) best = {plan, time};
    }
  }
  if (gemm.tokens <= kFewTokens) best.plan = plan_few(gemm);
  if (g_hook) g_hook(gemm, best.plan);  // EXPERIMENT
  return best;
}

}  // namespace quire::cuda
