#pragma once

#include <cstdint>

#include "cuda/sm90/block_gemm_tile.cuh"

// What becomes of a tile's sums. Each warp merges and writes its own 16 rows, without waiting for the others.
namespace quire::cuda::sm90 {

// The workspace is one of these for each multiprocessor.
struct SplitSlot {
  static constexpr int kWarps = 8;
  static constexpr int kColumns = 128;

  float4 sums[kWarps][kColumns / 8][kWarp];  // of the item with this number
  unsigned arrivals[kWarp];                  // by warp, at the tile with this number; zero between launches
};

// Leaves this split's sums in the workspace. The last split to do so adds up all of them, always in the same order, and
// returns true.
template <class T>
__device__ bool merge_splits(typename T::Sums& sums, SplitSlot* slots, int splits, const GemmItem<T>& item, int warp) {
  static_assert(T::kWarps <= SplitSlot::kWarps && T::kColumns <= SplitSlot::kColumns);
  constexpr int kEights = T::kColumns / 8;
  constexpr int kBatch = SplitSlot::kColumns / T::kColumns;  // splits whose loads are in flight together
  const int lane = threadIdx.x % kWarp;
  SplitSlot* const first = slots + item.tile * splits;
#pragma unroll
  for (int i = 0; i < kEights; ++i) {
    __stcg(&first[item.split].sums[warp][i][lane], {sums[i][0], sums[i][1], sums[i][2], sums[i][3]});
    for (float& sum : sums[i]) sum = 0;
  }
  __threadfence();
  __syncwarp();
  const bool last = lane == 0 && atomicInc(&slots[item.tile].arrivals[warp], splits - 1) == splits - 1;
  if (!__any_sync(kAllLanes, last)) return false;
  __threadfence();
  __syncwarp();

#pragma unroll 1
  for (int split = 0; split < splits; split += kBatch) {
    float4 parts[kBatch][kEights] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        if (split + b < splits) parts[b][i] = __ldcg(&first[split + b].sums[warp][i][lane]);
      }
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        sums[i][0] += parts[b][i].x;
        sums[i][1] += parts[b][i].y;
        sums[i][2] += parts[b][i].z;
        sums[i][3] += parts[b][i].w;
      }
    }
  }
  return true;
}

// Applies the outputs' own scales and biases, where there are any.
template <class T>
__device__ void finish_sums(typename T::Sums& sums, const BlockGemm& gemm, const GemmItem<T>& item, int warp) {
  const auto each = [&](auto change) {
#pragma unroll
    for (int i = 0; i < T::kColumns / 8; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int output = item.first_output + T::output(warp, i, j);
        if (output < gemm.outputs) change(sums[i][j], output);
      }
    }
  };
  if (gemm.row_scales) each([&](float& sum, int output) { sum *= __ldg(gemm.row_scales + output); });
  if (gemm.bias) {
    each([&](float& sum, int output) {
      sum += unpack_pair(__ldg(static_cast<const uint16_t*>(gemm.bias) + output), gemm.out_type).x;
    });
  }
}

// Stores the warp's 16 x 16 sums in 16 bits, with rows for columns if `kTransposed`. Lane l gives the address of row
// l % 16's first 16 bytes or, from 16 on, its second.
template <bool kTransposed>
__device__ void store_square(uint32_t address, const float (&left)[4], const float (&right)[4], DType type) {
  const uint32_t top_left = pack_pair(left[0], left[1], type);
  const uint32_t bottom_left = pack_pair(left[2], left[3], type);
  const uint32_t top_right = pack_pair(right[0], right[1], type);
  const uint32_t bottom_right = pack_pair(right[2], right[3], type);
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(top_left),
                 "r"(top_right), "r"(bottom_left), "r"(bottom_right)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(top_left),
                 "r"(bottom_left), "r"(top_right), "r"(bottom_right)
                 : "memory");
  }
}

// Through the warp's patch of shared memory, so that each lane writes 16 bytes of a token's row.
template <class T>
__device__ void write_sums(const typename T::Sums& sums, const BlockGemm& gemm, const GemmItem<T>& item, int warp,
                           typename T::Patch& patch) {
  constexpr int kPieces = T::kPatchOutputs / 8;
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int column = 0; column < T::kColumns; column += T::kPatchOutputs) {
#pragma unroll
    for (int piece = 0; piece < kPieces; piece += 2) {
      store_square<T::kSwapped>(shared_address(&patch[lane % 16][piece + lane / 16]), sums[column / 8 + piece],
                                sums[column / 8 + piece + 1], gemm.out_type);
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

}  // namespace quire::cuda::sm90
