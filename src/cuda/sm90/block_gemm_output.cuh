#pragma once

#include <cstdint>

#include "cuda/sm90/block_gemm_tile.cuh"

// What becomes of a tile's sums. Each warp merges and writes its own 16 rows, without waiting for the others.
namespace quire::cuda::sm90 {

// The workspace is one of these for each item of the last wave.
struct SplitSlot {
  static constexpr int kWarps = 8;
  static constexpr int kColumns = 256;

  float4 sums[kWarps][kColumns / 8][kWarp];
  unsigned arrivals[kWarp];  // by warp, counted in a tile's first slot; zero between launches
};

// Leaves this split's sums in the workspace. The last split to do so adds up all of them, always in the same order, and
// returns true.
template <class T>
__device__ bool merge_splits(typename T::Sums& sums, SplitSlot* slots, const GemmItem<T>& item, int warp) {
  static_assert(T::kWarps <= SplitSlot::kWarps && T::kColumns <= SplitSlot::kColumns);
  const int lane = threadIdx.x % kWarp;
  SplitSlot* const first = slots + (item.slot - item.split);
#pragma unroll
  for (int i = 0; i < T::kColumns / 8; ++i) {
    first[item.split].sums[warp][i][lane] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    for (float& sum : sums[i]) sum = 0;
  }
  __threadfence();
  __syncwarp();
  const bool last = lane == 0 && atomicInc(&first->arrivals[warp], item.splits - 1) == item.splits - 1;
  if (!__any_sync(kAllLanes, last)) return false;
  __threadfence();
  __syncwarp();

  // Sixteen loads are in flight at a time, from several splits if the tile is narrow.
  constexpr int kLoads = T::kWidth / 8;
  constexpr int kBatch = 16 / kLoads;
#pragma unroll
  for (int from = 0; from < T::kColumns / 8; from += kLoads) {
#pragma unroll 1
    for (uint32_t split = 0; split < item.splits; split += kBatch) {
      float4 parts[kBatch * kLoads] = {};
#pragma unroll
      for (int i = 0; i < kBatch * kLoads; ++i) {
        const uint32_t other = split + i / kLoads;
        if (other < item.splits) parts[i] = __ldcg(&first[other].sums[warp][from + i % kLoads][lane]);
      }
#pragma unroll
      for (int i = 0; i < kBatch * kLoads; ++i) {
        float(&four)[4] = sums[from + i % kLoads];
        four[0] += parts[i].x;
        four[1] += parts[i].y;
        four[2] += parts[i].z;
        four[3] += parts[i].w;
      }
    }
  }
  return true;
}

// With the output's own scale and bias, where there are any.
__device__ inline float adjusted(float sum, const BlockGemm& gemm, int output) {
  const bool inside = output < gemm.outputs;
  const float scale = inside && gemm.row_scales ? __ldg(gemm.row_scales + output) : 1;
  const uint32_t bias = inside && gemm.bias ? __ldg(static_cast<const uint16_t*>(gemm.bias) + output) : 0;
  return sum * scale + unpack_pair(bias, gemm.out_type).x;
}

// Stores the warp's 16 x 16 numbers, with rows for columns if `kTransposed`. Lane l gives the address of row l % 16's
// first 16 bytes or, from 16 on, its second.
template <bool kTransposed>
__device__ void store_square(uint32_t address, uint32_t top_left, uint32_t bottom_left, uint32_t top_right,
                             uint32_t bottom_right) {
  store_matrices<kTransposed>(
      address, {top_left, kTransposed ? top_right : bottom_left, kTransposed ? bottom_left : top_right, bottom_right});
}

// Through the warp's patch of shared memory, so that each lane writes 16 bytes of a token's row. `pair(i, j)` gives
// sums[i][j] and the next in 16 bits.
template <class T>
__device__ void write_pairs(const BlockGemm& gemm, const GemmItem<T>& item, int warp, typename T::Patch& patch,
                            auto pair) {
  constexpr int kPieces = T::kPatchOutputs / 8;
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int column = 0; column < T::kColumns; column += T::kPatchOutputs) {
#pragma unroll
    for (int piece = 0; piece < kPieces; piece += 2) {
      const int i = column / 8 + piece;
      store_square<T::kSwapped>(shared_address(&patch[lane % 16][piece + lane / 16]), pair(i, 0), pair(i, 2),
                                pair(i + 1, 0), pair(i + 1, 2));
    }
    __syncwarp();
    const int first_token = item.first_token + (T::kSwapped ? column : warp * kWarpRows);
    const int output = item.first_output + (T::kSwapped ? warp * kWarpRows : column) + lane % kPieces * 8;
#pragma unroll
    for (int i = 0; i < kWarpRows * kPieces / kWarp; ++i) {
      const int row = i * (kWarp / kPieces) + lane / kPieces;
      const uint4 piece = patch[row][lane % kPieces];
      if (first_token + row < gemm.tokens && output < gemm.outputs) {
        *reinterpret_cast<uint4*>(static_cast<uint16_t*>(gemm.out) + int64_t{first_token + row} * gemm.outputs +
                                  output) = piece;
      }
    }
    __syncwarp();
  }
}

// The tensor cores idle meanwhile, so the usual case has a short path of its own.
template <class T>
__device__ void write_sums(const typename T::Sums& sums, const BlockGemm& gemm, const GemmItem<T>& item, int warp,
                           typename T::Patch& patch) {
  if (gemm.row_scales || gemm.bias) {
    write_pairs(gemm, item, warp, patch, [&](int i, int j) {
      return pack_pair(adjusted(sums[i][j], gemm, item.first_output + T::output(warp, i, j)),
                       adjusted(sums[i][j + 1], gemm, item.first_output + T::output(warp, i, j + 1)), gemm.out_type);
    });
  } else {
    write_pairs(gemm, item, warp, patch,
                [&](int i, int j) { return pack_pair(sums[i][j], sums[i][j + 1], gemm.out_type); });
  }
}

}  // namespace quire::cuda::sm90
