#pragma once

#include <algorithm>
#include <utility>

#include "cuda/common/carveout.cuh"
#include "cuda/common/kernels.h"
#include "cuda/experts/feed.cuh"
#include "cuda/experts/items.cuh"

// The grouped product of banded weights on mma.sync: the weights take its side of 16 rows, and the picks its side of 8.
// A block makes one item. Several share a multiprocessor, so that the memory works while one starts or ends. No sum is
// split. Each tier compiles this once.
namespace quire::cuda::QUIRE_TIER {
namespace {

template <class Format, int kTile>
struct Narrow {
  using F = Format;
  static constexpr int kHeight = kNarrowTiles[kTile].height;
  static constexpr int kWarps = kNarrowTiles[kTile].warps;
  static constexpr int kStages = kNarrowTiles[kTile].stages;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kStrips = 2;  // of a warp
  static constexpr int kRows = kWarps * kStrips * integer::kStripRows;
  static constexpr int kPieces = F::kBits == 4 && kHeight <= 16 ? 2 : 1;
  static constexpr int kRowVecs = kPieces * kPieceVecs;  // of inputs, in a step
  using Weights = Feed<F, kStrips, kPieces>;

  struct Stage {
    uint4 in[kHeight][kRowVecs];  // a pick's vector v is at v ^ pick % 8, so that ldmatrix meets every bank
    Weights::Stage weights[kWarps];
  };
  static constexpr int kSharedBytes = kStages * sizeof(Stage);
  // On a multiprocessor: what the largest shared memory allows, if that leaves enough registers.
  static constexpr int kBlocks = std::min((228 << 10) / (kSharedBytes + 1024), kHeight > 16 ? 2 : 768 / kThreads);
  static_assert(kSharedBytes <= 99 << 10);
};

// A thread's part in copying a tile's inputs. Rows past the tile's end keep what they held, and their sums are not
// used.
template <class T>
class NarrowInputs {
 public:
  __device__ NarrowInputs(const BandedProduct& product, const ExpertItem& item)
      : rows_(item.end_row - item.first_row), vecs_(product.weights.layout.inputs / kVec) {
    find_inputs(product, item, row(0), kPassRows, starts_);
  }

  __device__ void fetch(int step, T::Stage& to) const {
    const int own = static_cast<int>(threadIdx.x % T::kRowVecs);
    const int vec = step * T::kRowVecs + own;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (row(pass) >= rows_) continue;
      sm80::copy_async(shared_address(&to.in[row(pass)][own ^ row(pass) % kOctet]), starts_[pass] + min(vec, vecs_ - 1),
                       vec < vecs_);
    }
  }

 private:
  static constexpr int kPassRows = T::kThreads / T::kRowVecs;
  static constexpr int kPasses = ceil_div(T::kHeight, kPassRows);

  static __device__ int row(int pass) { return pass * kPassRows + static_cast<int>(threadIdx.x / T::kRowVecs); }

  int rows_;
  int vecs_;
  const uint4* starts_[kPasses];
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocks)
    narrow_kernel(const __grid_constant__ BandedProduct product, int columns) {
  extern __shared__ __align__(128) uint4 narrow_shared[];
  auto* stages = reinterpret_cast<T::Stage*>(narrow_shared);
  if (product.members) await_previous();
  let_next_start();
  const Share share = load_share(product.tiles, columns, blockIdx.x);
  if (share.rows == 0) return await_previous();

  const ExpertItem item(share, T::kHeight, columns, blockIdx.x);
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int first_strip = (item.column * T::kWarps + warp) * T::kStrips;
  const int steps = T::Weights::steps(product.weights.layout);
  const typename T::Weights weights(product.weights, item.expert, first_strip);
#pragma unroll
  for (int step = 0; step < T::kStages - 1; ++step) {
    if (step < steps) weights.fetch(step, stages[step].weights[warp]);
  }
  const NarrowInputs<T> inputs(product, item);
  await_previous();
#pragma unroll
  for (int step = 0; step < T::kStages - 1; ++step) {
    if (step < steps) inputs.fetch(step, stages[step]);
    sm80::commit_copies();
  }
  RowTerms terms[T::kStrips];
#pragma unroll
  for (int strip = 0; strip < T::kStrips; ++strip) terms[strip] = {product.weights, item.expert, first_strip + strip};

  float sums[T::kStrips][T::kHeight / kOctet][4] = {};
  int stage = 0;
  int spent = T::kStages - 1;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    sm80::await_copies<T::kStages - 2>();
    __syncthreads();
    if (const int later = step + T::kStages - 1; later < steps) {
      weights.fetch(later, stages[spent].weights[warp]);
      inputs.fetch(later, stages[spent]);
    }
    sm80::commit_copies();
    const auto& from = stages[stage];
    weights.multiply(from.weights[warp], sums, [&](int octet, int run) {
      const int row = lane % kOctet;
      return sm80::load_matrices<false>(
          shared_address(&from.in[octet * kOctet + row][(4 * run + lane / kOctet) ^ row]));
    });
    spent = stage;
    stage = stage + 1 == T::kStages ? 0 : stage + 1;
  }
#pragma unroll
  for (int strip = 0; strip < T::kStrips; ++strip) {
    write_strip<T::F::kType>(product, terms[strip], sums[strip], item.first_row, item.end_row - item.first_row);
  }
}

template <class T>
void launch_narrow_tiles(const BandedProduct& product, cudaStream_t stream) {
  const int columns = ceil_div(product.weights.layout.outputs, T::kRows);
  prefer_shared_bytes<narrow_kernel<T>, T::kSharedBytes>();
  run("multiplying by the experts' weights", narrow_kernel<T>,
      {dim3(product.tiles.most * columns), T::kThreads, T::kSharedBytes, kStartsEarly}, stream, product, columns);
}

template <class F, size_t... kTiles>
constexpr auto narrow_launchers(std::index_sequence<kTiles...>) {
  return std::array{&launch_narrow_tiles<Narrow<F, kTiles>>...};
}

}  // namespace

void launch_narrow(const BandedProduct& product, int tile, cudaStream_t stream) {
  constexpr bool kHopper = kStartsEarly;
  with_format<!kHopper>(product.weights, [&]<class F>(F) {
    narrow_launchers<F>(std::make_index_sequence<kNarrowTiles.size() - (kHopper ? 1 : 0)>()).at(tile)(product, stream);
  });
}

}  // namespace quire::cuda::QUIRE_TIER
