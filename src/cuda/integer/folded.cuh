#pragma once

#include <cstdint>

#include "cuda/integer/unpack.cuh"

namespace quire::cuda::integer {

// Unpacks a pair of rows of 4-bit codes with their zero points left in, which saves two instructions of five. Whoever
// multiplies by them takes the zero point times the sum of the group's inputs off the group's sums.
//
// What is added to a code costs the float32 sums that many bits. Beside bfloat16's 8 they can spare the 7 of 128 +
// code, but beside float16's 11 not the 10 of 1024 + code. So in float16 a code stands alone, as a subnormal number.
template <DType kType>
class FoldedUnpacker {
 public:
  // Two ones, for the operand that adds up the inputs.
  static constexpr uint32_t kOnes = kType == DType::f16 ? 0x3c003c00U : 0x3f803f80U;
  // What the sums of the even and the odd row are too small by.
  static constexpr float kEvenFactor = kType == DType::f16 ? 0x1p24F : 1;
  static constexpr float kOddFactor = kType == DType::f16 ? 0x1p20F : 1;

  FoldedUnpacker() = default;

  // The pair's entries in `scales` and `zeros`.
  __device__ FoldedUnpacker(uint32_t scales, uint32_t zeros) : scales_(scales), zeros_(zeros) {}

  // For the piece's places from 16 * `index` on. `index` must be known at compile time.
  __device__ static uint4 codes(const Piece<4>& piece, int index) {
    const uint32_t word = piece.word(index);
    if constexpr (kType == DType::f16) {
      return {word & kLow, word & kLow << 4, word >> 8 & kLow, word >> 8 & kLow << 4};
    } else {
      return {above_base(word), above_base(word >> 4), above_base(word >> 8), above_base(word >> 12)};
    }
  }

  // Of the even and the odd row, as `codes` would give them.
  __device__ float2 zeros() const {
    return widen(kType == DType::f16 ? zeros_ * 0x1001U & 0x00f0000fU : above_base(zeros_ * 0x101U));
  }

  __device__ float2 scales() const { return widen(scales_); }

 private:
  static constexpr uint32_t kLow = 0x000f000fU;

  // In float16, `unpack_pair` takes two more instructions.
  __device__ static float2 widen(uint32_t word) {
    return kType == DType::f16 ? __half22float2(reinterpret_cast<const __half2&>(word)) : unpack_pair(word, kType);
  }

  // The compiler would take two instructions for two constants.
  __device__ static uint32_t above_base(uint32_t word) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(kLow), "r"(0x43004300U));
    return word;
  }

  uint32_t scales_;
  uint32_t zeros_;
};

}  // namespace quire::cuda::integer
