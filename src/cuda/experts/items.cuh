#pragma once

#include "cuda/common/device.cuh"
#include "cuda/experts/banded.h"
#include "cuda/experts/routing.h"

// A product's items: `columns` for each tile. They are numbered down an expert's tiles and then across its outputs, so
// that those in flight share their weights in L2.
namespace quire::cuda {

__device__ inline Share load_share(const TileList& tiles, int columns, int item) {
  const int4 bits = __ldcg(reinterpret_cast<const int4*>(tiles.shares + static_cast<uint32_t>(item) / columns));
  return {bits.x, bits.y, bits.z, bits.w};
}

struct ExpertItem {
  // The share has rows.
  __device__ ExpertItem(const Share& share, int height, int columns, int item)
      : expert(share.expert), only_tile(share.rows <= height) {
    column = item - share.first_tile * columns;
    if (!only_tile) {
      const int tiles = ceil_div(share.rows, height);
      first_rank = column % tiles * height;
      column /= tiles;
    }
    first_row = share.first_row + first_rank;
    end_row = min(first_row + height, share.first_row + share.rows);
  }

  int expert;
  bool only_tile;  // no other reads these weights
  int column;
  int first_rank = 0;
  int first_row;
  int end_row;
};

// Where the inputs of the item's rows `first`, `first` + `stride` and so on begin. Those past its end repeat its last,
// so that no branch keeps the loads from being in flight together.
template <int kCount>
__device__ void find_inputs(const BandedProduct& product, const ExpertItem& item, int first, int stride,
                            const uint4* (&starts)[kCount]) {
  int sources[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) sources[i] = min(item.first_row + first + i * stride, item.end_row - 1);
  if (product.members) {
    const int shift = item.expert * product.tokens + item.first_rank - item.first_row;
#pragma unroll
    for (int& source : sources) source = __ldcg(product.members + (shift + source));
  }
  const int vecs = product.weights.layout.inputs / kVec;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    starts[i] = static_cast<const uint4*>(product.in) + int64_t{sources[i]} * vecs;
    asm("" : "+l"(starts[i]));  // or the compiler works it out again for each copy
  }
}

// The items of a block that stays on its multiprocessor, or of a cluster of such.
class ItemWalk {
 public:
  // `count` is that of the tiles. Only as many workers take part as need the same number of waves, since a thin last
  // wave could not keep the memory busy.
  __device__ ItemWalk(const TileList& tiles, int count, int columns, int worker, int workers)
      : tiles_(tiles), columns_(columns), items_(count * columns) {
    stride_ = max(1, ceil_div(items_, max(1, ceil_div(items_, workers))));
    next_ = worker < stride_ ? worker : items_;
    look_ahead();
  }

  __device__ bool done() const { return next_ >= items_; }
  __device__ int left() const { return done() ? 0 : ceil_div(items_ - next_, stride_); }

  __device__ ExpertItem take() {
    const ExpertItem item(share_, tiles_.height, columns_, next_);
    next_ += stride_;
    look_ahead();
    return item;
  }

 private:
  __device__ void look_ahead() {
    if (!done()) share_ = load_share(tiles_, columns_, next_);
  }

  const TileList& tiles_;
  int columns_;
  int items_;
  int stride_;
  int next_;
  Share share_{};
};

}  // namespace quire::cuda
