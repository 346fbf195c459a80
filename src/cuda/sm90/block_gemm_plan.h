#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "base/math.h"
#include "cuda/sm90/block_gemm.h"

// How a block-scaled product is cut into items: each is a tile of the output, summed over one split of the inputs.
namespace quire::cuda::sm90 {

inline constexpr int kGroupInputs = 128;  // inputs that share a scale

struct GemmShape {
  int tokens;
  int outputs;
  int depth;    // groups in a step: small tiles need several in flight to hide the tensor cores' latency
  bool splits;  // whether the inputs may be split
};

inline constexpr std::array<GemmShape, 5> kGemmShapes{
    {{16, 64, 4, true}, {64, 64, 2, true}, {64, 128, 2, true}, {128, 128, 1, true}, {128, 256, 1, false}}};

struct GemmPlan {
  int shape = 0;  // in kGemmShapes
  int groups = 0;
  int steps = 0;
  int token_tiles = 0;
  int output_tiles = 0;
  int splits = 0;  // if several, there are no more items than multiprocessors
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
  const double reading = std::max(waves * ceil_div(plan.steps, plan.splits) * step_bytes / kProcessorRate,
                                  1.0 * gemm.outputs * gemm.inputs / kMemoryRate);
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
    const int most_splits = shape.splits ? std::max(1, std::min(processors / tiles, plan.steps)) : 1;
    for (plan.splits = 1; plan.splits <= most_splits; ++plan.splits) {
      plan.items = tiles * plan.splits;
      if (const double time = estimate(gemm, plan, processors); time < least) {
        least = time;
        best = plan;
      }
    }
  }
  return best;
}

}  // namespace quire::cuda::sm90
