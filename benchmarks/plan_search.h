#pragma once

#include <fmt/format.h>

#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "base/error.h"
#include "cuda/sm90/dense_tiles.h"

namespace quire {

// Looks for better plans of Hopper's dense products, by changing one choice of one matrix at a time.
class PlanSearch {
 public:
  // For the back end that `run` times. Outside `run` it changes nothing.
  cuda::sm90::PlanAdjuster adjuster() {
    return [this](int outputs, int inputs, Plan& plan) {
      if (running_) plan = plans_.try_emplace({outputs, inputs}, plan).first->second;
    };
  }

  // Prints the planner's plans, and the best that it finds.
  void run(const std::function<double()>& time) {
    constexpr double kNoise = 0.25;  // microseconds
    std::vector<int> tiles(cuda::sm90::kDenseTiles.size());
    std::iota(tiles.begin(), tiles.end(), 0);
    const std::vector<std::pair<int Plan::*, std::vector<int>>> choices{{&Plan::tile, tiles},
                                                                        {&Plan::depth, {1, 2, 4, 8}},
                                                                        {&Plan::window, {1, 2, 3, 4, 6, 32}},
                                                                        {&Plan::lead, {0, 1, 3, 8, 32}},
                                                                        {&Plan::cluster_outputs, {1, 2, 4}}};
    plans_.clear();
    running_ = true;
    double best = time();
    print(best);
    for (int pass = 0; pass < 2; ++pass) {
      for (const auto& [choice, values] : choices) {
        for (auto& [matrix, plan] : plans_) {
          for (const int value : values) {
            const Plan before = plan;
            if (std::exchange(plan.*choice, value) == value) continue;
            if (choice == &Plan::tile) keep_step_size(before, plan);
            const double changed = time_if_possible(time);
            if (changed < best - kNoise) {
              best = changed;
            } else {
              plan = before;
            }
          }
        }
      }
      best = time();
    }
    print(best);
    running_ = false;
  }

 private:
  using Plan = cuda::sm90::DensePlan;

  static cuda::sm90::DenseTile tile_of(const Plan& plan) { return cuda::sm90::kDenseTiles.at(plan.tile); }

  // So that a wider tile is not judged with too few steps in its ring.
  static void keep_step_size(const Plan& before, Plan& plan) {
    while (plan.depth > 1 && 2 * plan.depth * tile_of(plan).outputs > 3 * before.depth * tile_of(before).outputs) {
      plan.depth /= 2;
    }
  }

  static double time_if_possible(const std::function<double()>& time) {
    try {
      return time();
    } catch (const Error&) {
      return INFINITY;  // if the device has failed, the pass's last timing says so
    }
  }

  void print(double time) const {
    fmt::println("  {:.1f} with", time);
    for (const auto& [matrix, plan] : plans_) {
      fmt::println("    {:5} x {:5}: tile {} x {}, cluster {} x {}, depth {}, window {}, lead {}", matrix.first,
                   matrix.second, tile_of(plan).tokens, tile_of(plan).outputs, plan.cluster_tokens,
                   plan.cluster_outputs, plan.depth, plan.window, plan.lead);
    }
  }

  bool running_ = false;
  std::map<std::pair<int, int>, Plan> plans_;  // by outputs and inputs
};

}  // namespace quire
