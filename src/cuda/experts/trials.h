#pragma once

#include <fmt/format.h>

#include <optional>
#include <string>
#include <vector>

#include "cuda/experts/plan.h"

// For the op suite and the search for better plans: every plan that a product can have, and a way to insist on one.
namespace quire::cuda {

// While it lives, the mixtures that this thread runs use these plans. An empty one is left to the planner.
class ForcedPlans {
 public:
  ForcedPlans(std::optional<ProductPlan> up, std::optional<ProductPlan> down) : up_(up), down_(down) { current = this; }
  ForcedPlans(const ForcedPlans&) = delete;
  ~ForcedPlans() { current = nullptr; }

  static ExpertsPlan apply(const ExpertsPlan& plan) {
    return current ? ExpertsPlan{current->up_.value_or(plan.up), current->down_.value_or(plan.down)} : plan;
  }

 private:
  static inline thread_local const ForcedPlans* current = nullptr;

  std::optional<ProductPlan> up_;
  std::optional<ProductPlan> down_;
};

inline std::vector<ProductPlan> list_plans(const ExpertsProblem& problem, const Choice& product) {
  using enum ExpertsKernel;
  if (!is_banded(product, problem.tier)) {
    return {{dense, 0, 8},
            {dense, 0, 16},
            {dense, 0, 32},
            {dense, 1, 8},
            {dense, 1, 32},
            {dense, 1, 64},
            {dense, 1, 64, Pairing::outputs},
            {dense, 2, 128},
            {dense, 2, 128, Pairing::outputs},
            {dense, 2, 256, Pairing::tokens},
            {dense, 3, 128},
            {dense, 3, 128, Pairing::outputs},
            {dense, 3, 256, Pairing::tokens}};
  }
  std::vector<ProductPlan> plans;
  if (problem.can_be_lone()) plans.push_back({lone});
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
  return fmt::format("dense {}x{}{}", std::min(plan.height, tile.tokens), tile.outputs,
                     plan.pairing == Pairing::none     ? ""
                     : plan.pairing == Pairing::tokens ? " down"
                                                       : " across");
}

}  // namespace quire::cuda
