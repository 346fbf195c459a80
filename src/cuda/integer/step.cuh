#pragma once

#include <cstdint>

#include "cuda/integer/product.h"
#include "cuda/integer/unpack.cuh"
#include "cuda/sm80/ptx.cuh"

// A warp's work on a step that has arrived in shared memory.
namespace quire::cuda::integer {

inline constexpr int kOctet = 8;                      // tokens of one mma.sync
inline constexpr int kTokenBytes = 2 * kPiecePlaces;  // of a token in a piece
inline constexpr int kPieceOperands = kPiecePlaces / 16;
inline constexpr int kGroupOperands = 2;  // of the smallest group

// A band's weights for the step, as they lie in global memory. The groups start with that of the step's first place.
// Without `kManyGroups` the step lies in one group.
template <DType kType, int kBits, bool kManyGroups>
struct StepWeights {
  const uint4* codes;
  const uint32_t* scales;
  const uint16_t* zeros;
  bool has_zeros;
  int group_shift;
};

// Unpacks a strip's operands of a step. They must be taken in order, by numbers that are known at compile time.
template <DType kType, int kBits, bool kManyGroups>
class OperandReader {
 public:
  OperandReader() = default;
  __device__ OperandReader(const StepWeights<kType, kBits, kManyGroups>& step, int strip)
      : step_(step), strip_(strip) {}

  __device__ uint4 scaled(int number) {
    load(number);
    return unpacker_.operand(piece_, number % kPieceOperands);
  }

  __device__ uint4 unscaled(int number) {
    load(number);
    return unpacker_.differences(piece_, number % kPieceOperands);
  }

  // Of the last operand.
  __device__ float2 scales() const { return unpacker_.scales(); }

 private:
  __device__ void load(int number) {
    const uint32_t lane = threadIdx.x % kWarp;
    if (number % kPieceOperands == 0) {
      piece_ = Piece<kBits>::load(step_.codes + ((number / kPieceOperands * kBandStrips + strip_) * 8 * kBits + lane));
    }
    if (kManyGroups ? number % kGroupOperands == 0 : number == 0) {
      const uint32_t pair = (16 * number >> step_.group_shift) * kBandPairs + strip_ * kStripPairs + lane / 4;
      unpacker_ = {step_.scales[pair], step_.has_zeros ? step_.zeros[pair] : kMiddleZeros<kBits>};
    }
  }

  StepWeights<kType, kBits, kManyGroups> step_;
  int strip_;
  Piece<kBits> piece_;
  Unpacker<kType, kBits> unpacker_;
};

// A step of `kPieces` on mma.sync, for the strips from `first_strip` on.
//
// `tokens` is the address of the inputs, [pieces, tokens, kTokenBytes]. Token t has its cth 16 bytes at c ^ t % 8.
template <int kPieces, DType kType, int kBits, bool kManyGroups, int kStrips, int kOctets>
__device__ void multiply_by_warp(float (&sums)[kStrips][kOctets][4], const StepWeights<kType, kBits, kManyGroups>& step,
                                 int first_strip, uint32_t tokens) {
  constexpr bool kScalesSums = Tile{kOctets * kOctet, true}.scales_sums();
  // Operands that are held while the tokens pass. They lie in one group.
  constexpr int kRun = kScalesSums && !kManyGroups ? kPieces * kPieceOperands : kGroupOperands;
  const uint32_t lane = threadIdx.x % kWarp;
  OperandReader<kType, kBits, kManyGroups> readers[kStrips];
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) readers[strip] = {step, first_strip + strip};
#pragma unroll
  for (int first = 0; first < kPieces * kPieceOperands; first += kRun) {
    uint4 operands[kStrips][kRun];
#pragma unroll
    for (int i = 0; i < kStrips * kRun; ++i) {
      auto& reader = readers[i / kRun];
      operands[i / kRun][i % kRun] = kScalesSums ? reader.unscaled(first + i % kRun) : reader.scaled(first + i % kRun);
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      // Or the compiler loads so many tokens ahead that it runs out of registers.
      if (kOctets > 8 && octet % 4 == 3) __syncwarp();
      float parts[kStrips][4] = {};
#pragma unroll
      for (int i = first; i < first + kRun; i += 2) {
        const uint32_t row = (i / kPieceOperands * kOctets + octet) * kOctet + lane % kOctet;
        const uint32_t vector = (2 * (i % kPieceOperands) + lane / kOctet) ^ lane % kOctet;
        const uint4 in = sm80::load_matrices<false>(tokens + row * kTokenBytes + vector * 16);
#pragma unroll
        for (int j = 0; j < 2 * kStrips; ++j) {
          sm80::mma<kType>(kScalesSums ? parts[j % kStrips] : sums[j % kStrips][octet],
                           operands[j % kStrips][i - first + j / kStrips],
                           j < kStrips ? uint2{in.x, in.y} : uint2{in.z, in.w});
        }
      }
#pragma unroll
      for (int j = 0; kScalesSums && j < 4 * kStrips; ++j) {
        const float2 scales = readers[j / 4].scales();
        float& sum = sums[j / 4][octet][j % 4];
        sum = fmaf(parts[j / 4][j % 4], j % 4 < 2 ? scales.x : scales.y, sum);
      }
    }
  }
}

}  // namespace quire::cuda::integer
