#pragma once

#include <cstdint>

#include "base/dtype.h"

// The further instructions that the matrix product needs.
namespace quire::cuda::sm80 {

// Starts a copy of 4 bytes.
__device__ inline void copy_word_async(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// What `widen_pair` gives must be multiplied by this.
template <DType kType>
inline constexpr float kWidenedUnit = kType == DType::f16 ? 256 : 1;

// The first or the second two of four finite E4M3 codes, as 16-bit numbers, exactly.
//
// Each code is sign-extended, and its fields are shifted into those of the wider type. That reads as the value over
// 2^8 in float16, which can be made good after the sum, and over 2^120 in bfloat16, where products would underflow.
template <DType kType, int kPair>
__device__ uint32_t widen_pair(uint32_t codes) {
  uint32_t pair = 0;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "n"(kPair == 0 ? 0x9180 : 0xb3a2));
  if constexpr (kType == DType::f16) {
    return pair << 7 & 0xbf80bf80U;
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(pair << 4 & 0x87f087f0U), "r"(0x7b807b80U), "r"(0x80008000U));
    return pair;
  }
}

}  // namespace quire::cuda::sm80
