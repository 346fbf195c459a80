#pragma once

#include <cstdint>

#include "cuda/sm90/any_width.cuh"

// The further instructions that the product of integer weights needs.
namespace quire::cuda::sm90 {

// Starts copying a multiple of 16 bytes. `policy` is from `cache_policy`.
__device__ inline void copy_run(uint32_t to, const void* from, int bytes, Barrier done, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(done.address), "l"(policy)
      : "memory");
}

// Keeps the compiler from making these registers after this point.
template <int kCount>
__device__ void pin(uint4 (&operands)[kCount]) {
#pragma unroll
  for (uint4& a : operands) asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

// The lists of sums start at %2, so the descriptor's two words go before them, and `a` after.
#define QUIRE_FED_AT_WIDTH(n, a_names, types)                                                               \
  if constexpr (8 * kGroups == (n)) {                                                                       \
    asm volatile("{ .reg .b64 b; mov.b64 b, {%0, %1}; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32" types \
                 " {" QUIRE_LIST_##n "}, {" a_names "}, b, 1, 1, 1, 0; }"                                   \
                 : "+r"(b), "+r"(form), QUIRE_ROW_##n                                                       \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));                                                 \
  }
#define QUIRE_FED(types)                              \
  QUIRE_FED_AT_WIDTH(16, "%10, %11, %12, %13", types) \
  QUIRE_FED_AT_WIDTH(32, "%18, %19, %20, %21", types) \
  QUIRE_FED_AT_WIDTH(64, "%34, %35, %36, %37", types) \
  QUIRE_FED_AT_WIDTH(96, "%50, %51, %52, %53", types) \
  QUIRE_FED_AT_WIDTH(128, "%66, %67, %68, %69", types)

// As `multiply_rows`, but with `a` in registers.
template <DType kType, int kGroups>
__device__ void multiply_registers(float (&d)[kGroups][4], uint4 a, uint32_t b) {
  static_assert(kGroups == 2 || (kGroups % 4 == 0 && kGroups <= 16));
  uint32_t form = 0x40000040;  // the high word of `describe`
  if constexpr (kType == DType::bf16) {
    QUIRE_FED(".bf16.bf16")
  } else {
    QUIRE_FED(".f16.f16")
  }
}

}  // namespace quire::cuda::sm90
