#pragma once

#include <algorithm>

#include "base/math.h"

// Which block of a product does what.
//
// A tile is a band of rows by `width` tokens. Blocks take whole tiles in rounds. Tiles too few for another round may be
// cut: their steps are laid end to end, and each block takes an equal run. It leaves its partial sums in a slot of the
// workspace, and a second kernel adds up each tile's slots in order.
namespace quire::cuda::integer {

struct Corner {
  int band, token;
};

// Steps of one tile.
struct Job {
  static constexpr int kWhole = -1;  // a `slot`

  QUIRE_HOST_DEVICE explicit operator bool() const { return begin < end; }

  int tile = 0;
  int begin = 0;
  int end = 0;
  int slot = kWhole;
};

struct Schedule {
  // A block's jobs are numbered from 0, and the first empty one ends them.
  QUIRE_HOST_DEVICE Job job(int block, int number) const {
    if (const int tile = number * blocks + block; tile < whole_tiles) return {tile, 0, steps};
    const int cut = block * quota / stride + number - rounds;
    if (cut >= cut_tiles) return {};
    const int begin = block * quota - cut * stride;
    return {whole_tiles + cut, std::max(begin, 0), std::min(begin + quota, steps), block + cut};
  }

  // Of the `cut`th tile that is cut.
  QUIRE_HOST_DEVICE int first_slot(int cut) const { return cut * stride / quota + cut; }
  QUIRE_HOST_DEVICE int last_slot(int cut) const { return (cut * stride + steps - 1) / quota + cut; }

  // Tiles are numbered down a stretch of tokens, then across the bands, so that those in flight share operands in L2.
  QUIRE_HOST_DEVICE Corner corner(int tile) const {
    constexpr int kStretch = 8;  // tiles
    if (token_tiles == 1) return {tile, 0};
    const int top = tile / (kStretch * bands) * kStretch;
    const int within = tile - top * bands;
    const int height = std::min(int{kStretch}, token_tiles - top);
    return {within / height, (top + within % height) * width};
  }

  int width = 0;
  int bands = 0;
  int token_tiles = 0;
  int steps = 0;  // of a tile
  int blocks = 0;
  int whole_tiles = 0;  // a multiple of `blocks` if any tile is cut
  int rounds = 0;       // whole_tiles / blocks
  int cut_tiles = 0;    // at most `blocks`
  int quota = 0;        // a block's run, at most `stride`
  int stride = 1;       // from one cut tile to the next: `steps`, or more so that no run crosses into another tile
};

}  // namespace quire::cuda::integer
