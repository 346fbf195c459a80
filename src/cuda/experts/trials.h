#pragma once

#include <fmt/format.h>

#include <string>
#include <vector>

#include "cuda/experts/plan.h"

// For the op suite and the search for better plans: every plan that a product can have.
namespace quire::cuda {

inline std::vector<ProductPlan> list_plans(const ExpertsProblem& problem, const Choice& product) {
  using enum ExpertsKernel;
  std::vector<ProductPlan> plans;
  if (problem.can_be_lone()) plans.push_back({lone});
  if (!is_banded(product, problem.tier)) {
    plans.insert(
        plans.end(),
        {{dense, 0, 8}, {dense, 0, 16}, {dense, 0, 32}, {dense, 1, 8}, {dense, 1, 16}, {dense, 1, 32}, {dense, 1, 64}});
    for (const int tile : {1, 2, 3, kTurnedTile}) {
      if (tile == kTurnedTile && product.input.kind != ActFormat::fp8_static) continue;
      const int height = kExpertDenseTiles.at(tile).tokens;
      if (tile > 1) plans.push_back({dense, tile, height});
      plans.push_back({dense, tile, height, Pairing::outputs});
      if (tile > 1) plans.push_back({dense, tile, 2 * height, Pairing::tokens});
    }
    return plans;
  }
  for (int tile = 0; tile < std::ssize(kNarrowTiles); ++tile) {
    plans.push_back({narrow, tile, kNarrowTiles.at(tile).height});
  }
  if (problem.tier == KernelTier::sm90) plans.back() = {broad, 0, kBroadHeight};
  return plans;
}

inline std::string describe(const ProductPlan& plan) {
  switch (plan.kernel) {
    case ExpertsKernel::lone: return "lone";
    case ExpertsKernel::broad: return "broad";
    case ExpertsKernel::narrow: return fmt::format("narrow {}x{}", plan.height, 32 * kNarrowTiles.at(plan.tile).warps);
    case ExpertsKernel::dense: break;
  }
  const sm90::DenseTile tile = kExpertDenseTiles.at(plan.tile);
  return fmt::format("{} {}x{}{}", plan.tile == kTurnedTile ? "turned" : "dense", std::min(plan.height, tile.tokens),
                     tile.outputs,
                     plan.pairing == Pairing::none     ? ""
                     : plan.pairing == Pairing::tokens ? " down"
                                                       : " across");
}

}  // namespace quire::cuda
