#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "base/math.h"
#include "cuda/sm90/block_gemm.h"

// How a block-scaled product is cut into items, which the multiprocessors take in waves. An item is a tile of the
// output. Where the last wave would leave many idle, its tiles are each split along the inputs into several items.
namespace quire::cuda::sm90 {

inline constexpr int kGroupInputs = 128;  // inputs that share a scale

struct GemmShape {
  int tokens;
  int outputs;
  int depth;  // groups in a step: small tiles need several in flight to hide the tensor cores' latency
};

inline constexpr std::array<GemmShape, 5> kGemmShapes{
    {{16, 64, 4}, {64, 64, 2}, {64, 128, 2}, {128, 128, 1}, {128, 256, 1}}};

struct GemmPlan {
  int shape = 0;  // in kGemmShapes
  int groups = 0;
  int steps = 0;
  int token_tiles = 0;
  int output_tiles = 0;
  int whole_tiles = 0;  // those before the last wave
  int splits = 0;       // of each of the rest
  int items = 0;
};

// Roughly, in microseconds. Every shape is bound by the bytes that a multiprocessor moves, or by the weights' reading.
inline double estimate(const BlockGemm& gemm, const GemmPlan& plan, int processors) {
  constexpr double kProcessorRate = 50e3;  // bytes a microsecond
  constexpr double kMemoryRate = 4e6;
  constexpr double kMergeLatency = 1.5;
  const GemmShape& shape = kGemmShapes.at(plan.shape);
  const double waves = ceil_div(plan.items, processors);
  const double step_bytes = 1.0 * shape.depth * kGroupInputs * (shape.tokens + shape.outputs);
  const double sums = 1.0 * shape.tokens * shape.outputs;
  const double steps = (waves - 1) * plan.steps + ceil_div(plan.steps, plan.splits);
  const double reading = std::max(steps * step_bytes / kProcessorRate, 1.0 * gemm.outputs * gemm.inputs / kMemoryRate);
  const double merging = plan.splits > 1 ? kMergeLatency + (plan.splits + 1) * sums * 4 / kProcessorRate : 0;
  return reading + merging + waves * sums * 2 / kProcessorRate;
}

inline GemmPlan plan_gemm(const BlockGemm& gemm, int processors) {
  GemmPlan best;
  double least = std::numeric_limits<double>::infinity();
  for (GemmPlan plan{.groups = ceil_div(gemm.inputs, kGroupInputs)}; plan.shape < std::ssize(kGemmShapes);
       ++plan.shape) {
    const GemmShape& shape = kGemmShapes.at(plan.shape);
    plan.steps = ceil_div(plan.groups, shape.depth);
    plan.token_tiles = ceil_div(gemm.tokens, shape.tokens);
    plan.output_tiles = ceil_div(gemm.outputs, shape.outputs);
    const int tiles = plan.token_tiles * plan.output_tiles;
    plan.whole_tiles = (tiles - 1) / processors * processors;
    const int rest = tiles - plan.whole_tiles;
    const int most_splits = gemm.whole_sums ? 1 : std::min(processors / rest, plan.steps);
    for (plan.splits = 1; plan.splits <= most_splits; ++plan.splits) {
      plan.items = plan.whole_tiles + rest * plan.splits;
      if (const double time = estimate(gemm, plan, processors); time < least) {
        least = time;
        best = plan;
      }
    }
  }
  return best;
}

}  // namespace quire::cuda::sm90
