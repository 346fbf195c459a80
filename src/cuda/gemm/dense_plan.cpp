#include "cuda/gemm/dense_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/math.h"

namespace quire::cuda {
void (*g_hook)(sm90::DenseGemm&, sm90::DensePlan&);  // EXPERIMENT
bool (*g_thin)(const sm90::DenseGemm&, sm90::ThinPlan&);  // EXPERIMENT
int g_knobs[8];  // EXPERIMENT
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

constexpr int kRingBytes = 208 << 10;
constexpr int kMostStepBytes = 40 << 10;

}  // namespace

DensePlanner::Timed DensePlanner::estimate(const sm90::DenseGemm& gemm, sm90::DensePlan plan) const {
  const auto [height, width] = sm90::kDenseTiles.at(plan.tile);
  const int rows = std::min<int>(height, round_up(gemm.tokens, 8));
  const int row_bytes = gemm.inputs * size_of(gemm.type);
  while (row_bytes % kChunkBytes == 0 && plan.depth < 4 && 2 * plan.depth * (rows + width) * kChunkBytes <= kMostStepBytes) {
    plan.depth *= 2;
  }

  if (gemm.tokens <= 64) plan.window = std::max(2, (48 << 10) / (plan.depth * width * kChunkBytes));
  const int size = plan.cluster_tokens * plan.cluster_outputs;
  const int most = size == 4 ? fours_ : processors_ / size;
  const int items = ceil_div(gemm.tokens, height * plan.cluster_tokens) * ceil_div(gemm.outputs, width * plan.cluster_outputs);
  const int waves = ceil_div(items, most);
  plan.clusters = ceil_div(items, waves);  // a thin last wave could not keep the memory busy

  // What bounds a chunk. Bounds that lie close together add up in part.
  const double chunks = 1.0 * waves * ceil_div(row_bytes, kChunkBytes);
  const double fetched_rows = 1.0 * rows / plan.cluster_outputs + 1.0 * width / plan.cluster_tokens;
  double cubes = 0;
  for (const double time : {height / 64.0 * std::max(width, kLeastColumns) / kColumnRate,
                            plan.clusters * size * fetched_rows * kChunkBytes / kL2Rate,
                            (rows + width) * kChunkBytes / kProcessorRate,
                            1.0 * gemm.outputs * row_bytes / kMemoryRate / chunks}) {
    cubes += time * time * time;
  }
  return {plan, kLaunch + chunks * std::cbrt(cubes) + 1.0 * waves * height * width / kOutputRate};
}

std::optional<sm90::ThinPlan> DensePlanner::plan_thin(const sm90::DenseGemm& gemm) const {
  if (gemm.tokens > sm90::kThinTokens || !g_thin) return std::nullopt;
  const int chunks = ceil_div(gemm.inputs * size_of(gemm.type), kChunkBytes);
  sm90::ThinPlan plan{.ring_bytes = 75 << 10};
  while (plan.splits < 8 && 4 * plan.splits <= chunks && 2 * plan.splits * ceil_div(gemm.outputs, sm90::kThinRows) <= 3 * processors_) plan.splits *= 2;
  if (g_thin && !g_thin(gemm, plan)) return std::nullopt;  // EXPERIMENT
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
      if (idles_many || (tokens * outputs == 4 && fours_ == 0) || (outputs > 1 && gemm.tokens <= 8)) continue;
      const Timed timed = estimate(gemm, {.tile = tile, .ring_bytes = kRingBytes, .cluster_tokens = tokens, .cluster_outputs = outputs});
      if (timed.microseconds < best.microseconds) best = timed;
    }
  }
  if (g_hook) g_hook(const_cast<sm90::DenseGemm&>(gemm), best.plan);  // EXPERIMENT
  return best;
}

}  // namespace quire::cuda
