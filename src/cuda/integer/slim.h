#pragma once

#include <algorithm>

#include "base/math.h"
#include "cuda/integer/layout.h"

// Which block of a slim product does what. Its tiles are so few strips high that they fill the GPU uncut, so no kernel
// has to follow it. In return each tile reads all the inputs of its tokens, which must therefore be few.
namespace quire::cuda::integer {

struct SlimSchedule {
  static constexpr int kMostStrips = 5;  // of a tile
  static constexpr int kMostWidth = 16;

  // The kernel has one scale for a step, and fetches tokens in whole pieces.
  static bool takes(const Layout& layout) {
    return layout.group_of(kStepPlaces - 1) == 0 && layout.inputs % kPiecePlaces == 0;
  }

  SlimSchedule() = default;
  SlimSchedule(const Layout& layout, int tokens, int processors)
      : width(tokens > kMostWidth / 2 ? kMostWidth : kMostWidth / 2),
        token_tiles(ceil_div(tokens, width)),
        strips(ceil_div(layout.outputs, kStripRows)),
        blocks(std::clamp(processors / token_tiles, 1, strips)),
        rounds(ceil_div(strips, blocks * kMostStrips)),
        height(ceil_div(strips, blocks * rounds)) {}

  explicit operator bool() const { return width > 0; }

  // Counted through the bands. A tile ends where that of the next round starts.
  QUIRE_HOST_DEVICE int first_strip(int block, int round) const {
    return (block * rounds + round) * strips / (blocks * rounds);
  }

  int width = 0;  // tokens of a tile
  int token_tiles = 0;
  int strips = 0;
  int blocks = 0;  // for each tile of tokens
  int rounds = 0;  // tiles of a block
  int height = 0;  // strips of the highest tile
};

}  // namespace quire::cuda::integer
