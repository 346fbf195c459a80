#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <string>

#include "backend/backend.h"
#include "cuda/integer/layout.h"
#include "cuda/integer/schedule.h"
#include "cuda/integer/slim.h"

// The ways in which a product of integer weights can be laid out on the GPU, and the choice among them. It needs no
// CUDA, so that any build can test it.
namespace quire::cuda::integer {

struct Tile {
  // Whether a group's scale goes on its sums, which for few tokens takes fewer instructions. Otherwise it goes on the
  // weights, which are then rounded to the model's type.
  constexpr bool scales_sums() const { return warpwise && width <= 32; }

  int width;      // tokens
  bool warpwise;  // on mma.sync, not wgmma
};

inline constexpr int kMaxWidth = 128;
inline constexpr auto kSm80Tiles = std::to_array<Tile>({{8, true}, {16, true}, {32, true}, {64, true}, {128, true}});
inline constexpr auto kSm90Tiles =
    std::to_array<Tile>({{8, true}, {16, true}, {16, false}, {32, false}, {64, false}, {96, false}, {128, false}});

struct Plan {
  int tile = 0;  // in the tier's list
  Schedule schedule;
  // On sm90:
  int ring_bytes = 216 << 10;
  int window = 3;     // steps of weights in flight while the ring first fills
  SlimSchedule slim;  // if there is one, it replaces all of the above
};

// What becomes of the tiles that do not fill a round. See schedule.h.
enum class Cut : uint8_t {
  none,
  within,  // a block's run lies within one tile
  across,  // every block has a run, which may cross into a second tile
};

class Planner {
 public:
  // With `whole_sums`, all plans add in the same order, so a token's result depends on nothing but that token.
  Planner(KernelTier tier, int processors, bool whole_sums)
      : tier_(tier == KernelTier::sm90 ? kHopper : kAmpere), processors_(processors), whole_sums_(whole_sums) {}

  std::span<const Tile> tiles() const { return tier_.tiles; }

  // For the partial sums of any plan. A slot's number is that of its block plus that of its tile.
  int64_t workspace_bytes() const {
    return whole_sums_ ? 0 : int64_t{2} * processors_ * kMaxWidth * kBandRows * int64_t{sizeof(float)};
  }

  std::string describe(const Plan& plan) const {
    if (const SlimSchedule& slim = plan.slim) {
      return fmt::format("{} wide and slim: {} x {} blocks, {} rounds of up to {} strips", slim.width, slim.blocks,
                         slim.token_tiles, slim.rounds, slim.height);
    }
    const Schedule& schedule = plan.schedule;
    return fmt::format("{} wide on {}: {} blocks, {} whole tiles of {} steps, {} cut into runs of {}", schedule.width,
                       tiles()[plan.tile].warpwise ? "mma.sync" : "wgmma", schedule.blocks, schedule.whole_tiles,
                       schedule.steps, schedule.cut_tiles, schedule.quota);
  }

  Plan choose(const Layout& layout, int tokens) const {
    return prefers_slim(layout, tokens) ? make_slim(layout, tokens) : choose_banded(layout, tokens);
  }

  bool allows_slim(const Layout& layout) const { return tier_.slim && !whole_sums_ && SlimSchedule::takes(layout); }
  Plan make_slim(const Layout& layout, int tokens) const { return {.slim = {layout, tokens, processors_}}; }

  // Among the tiles that are a band high.
  Plan choose_banded(const Layout& layout, int tokens) const {
    Plan best;
    double least = std::numeric_limits<double>::infinity();
    for (int tile = 0; tile < std::ssize(tiles()); ++tile) {
      if (tiles()[tile].width < std::min(tokens, int{kLeastRepeatedWidth})) continue;
      if (whole_sums_ && tiles()[tile].scales_sums()) continue;  // it would round otherwise than the wide tiles
      for (const Cut cut : {Cut::none, Cut::within, Cut::across}) {
        const Plan plan = make(layout, tokens, tile, whole_sums_ ? Cut::none : cut);
        if (const double time = estimate(layout, tokens, plan.schedule); time < least) {
          best = plan;
          least = time;
        }
      }
      if (tiles()[tile].width >= tokens) break;
    }
    return best;
  }

  Plan make(const Layout& layout, int tokens, int tile, Cut cut) const {
    const int width = tiles()[tile].width;
    Schedule schedule{.width = width,
                      .bands = layout.bands,
                      .token_tiles = ceil_div(tokens, width),
                      .steps = layout.pieces * kPiecePlaces / tier_.step_places};
    const int all = schedule.bands * schedule.token_tiles;
    const int rest = all % processors_;
    int quota = schedule.steps;
    if (cut == Cut::within && rest > 0) quota = ceil_div(schedule.steps, processors_ / rest);
    if (cut == Cut::across && rest > 0) quota = ceil_div(rest * schedule.steps, processors_);

    if (quota == schedule.steps) {
      schedule.whole_tiles = all;
      schedule.blocks = ceil_div(all, ceil_div(all, processors_));  // a thin last round could not keep the memory busy
    } else {
      schedule.whole_tiles = all - rest;
      schedule.cut_tiles = rest;
      schedule.quota = quota;
      schedule.stride = cut == Cut::within ? round_up(schedule.steps, quota) : schedule.steps;
      schedule.blocks = all > rest ? processors_ : ceil_div(rest * schedule.stride, quota);
    }
    schedule.rounds = schedule.whole_tiles / schedule.blocks;
    return {.tile = tile, .schedule = schedule};
  }

 private:
  // Hopper's steps are fitted to timings of an H200. Ampere's come from counts of instructions and a data sheet.
  struct Tier {
    std::span<const Tile> tiles;
    bool slim;  // it has that kernel
    int step_places;
    double least_step;  // microseconds: what unpacking takes
    double base_step;   // the part of that which the tensor cores' time does not hide
    double token_step;  // microseconds of the tensor cores for each token of a tile's width
    double memory;      // bytes a microsecond
    double merge;       // microseconds for the second kernel, without its bytes
    double crossing;    // likewise, for a run's second job
  };

  static constexpr Tier kHopper{kSm90Tiles, true, kStepPlaces, 0.57, 0.5, 0.0072, 4.2e6, 2, 0.8};
  static constexpr Tier kAmpere{kSm80Tiles, false, kPiecePlaces, 0.33, 0.165, 0.014, 1.5e6, 4, 0};
  static constexpr double kStoreRate = 30e3;      // bytes a microsecond that a block writes to L2
  static constexpr double kMergeRate = 3e6;       // likewise, that the GPU reads from there
  static constexpr int kLeastRepeatedWidth = 64;  // of several tiles of tokens, which each unpack the weights

  // A slim tile reads all its tokens' inputs from L2, and with many tokens that costs more than a second kernel.
  bool prefers_slim(const Layout& layout, int tokens) const {
    constexpr int kFewTokens = 4;
    constexpr int64_t kMostProducts = 300'000'000;  // of a weight and an input, with more tokens
    if (!allows_slim(layout) || tokens > kLeastRepeatedWidth) return false;
    return tokens <= kFewTokens || int64_t{layout.outputs} * layout.inputs * tokens <= kMostProducts;
  }

  // In microseconds.
  double estimate(const Layout& layout, int tokens, const Schedule& schedule) const {
    const int rounds = ceil_div(schedule.whole_tiles, schedule.blocks);
    const double tensor_step = tier_.token_step * schedule.width + tier_.base_step;
    const double working = (rounds * schedule.steps + schedule.quota) * std::max(tier_.least_step, tensor_step);
    const double reading = 1.0 * layout.bands * kBandRows * layout.inputs * layout.bits / 8 / tier_.memory;
    const double sum_bytes = 1.0 * std::min(tokens, schedule.width) * kBandRows * sizeof(float);
    // Bounds that lie close together add up in part.
    const double time =
        std::cbrt(working * working * working + reading * reading * reading) + rounds * sum_bytes / 2 / kStoreRate;
    if (schedule.cut_tiles == 0) return time;

    const bool crosses = schedule.stride % schedule.quota != 0;
    const int slots =
        ceil_div(schedule.cut_tiles * schedule.stride, schedule.quota) + (crosses ? schedule.cut_tiles : 0);
    const double storing = (crosses ? 2 : 1) * sum_bytes / kStoreRate + (crosses ? tier_.crossing : 0);
    return time + storing + tier_.merge + slots * sum_bytes / kMergeRate;
  }

  Tier tier_;
  int processors_;
  bool whole_sums_;
};

}  // namespace quire::cuda::integer
