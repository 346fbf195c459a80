#pragma once

#include <cstdint>

#include "cuda/sm90/ptx.cuh"

// The warpgroup's product at every width that is a multiple of 16. An instruction names each register of its sums, so
// the lists for a width are those of the last and eight more.
namespace quire::cuda::sm90 {

#define QUIRE_LIST_16 "%2, %3, %4, %5, %6, %7, %8, %9"
#define QUIRE_LIST_32 QUIRE_LIST_16 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define QUIRE_LIST_48 QUIRE_LIST_32 ", %18, %19, %20, %21, %22, %23, %24, %25"
#define QUIRE_LIST_64 QUIRE_LIST_48 ", %26, %27, %28, %29, %30, %31, %32, %33"
#define QUIRE_LIST_80 QUIRE_LIST_64 ", %34, %35, %36, %37, %38, %39, %40, %41"
#define QUIRE_LIST_96 QUIRE_LIST_80 ", %42, %43, %44, %45, %46, %47, %48, %49"
#define QUIRE_LIST_112 QUIRE_LIST_96 ", %50, %51, %52, %53, %54, %55, %56, %57"
#define QUIRE_LIST_128 QUIRE_LIST_112 ", %58, %59, %60, %61, %62, %63, %64, %65"
#define QUIRE_LIST_144 QUIRE_LIST_128 ", %66, %67, %68, %69, %70, %71, %72, %73"
#define QUIRE_LIST_160 QUIRE_LIST_144 ", %74, %75, %76, %77, %78, %79, %80, %81"
#define QUIRE_LIST_176 QUIRE_LIST_160 ", %82, %83, %84, %85, %86, %87, %88, %89"
#define QUIRE_LIST_192 QUIRE_LIST_176 ", %90, %91, %92, %93, %94, %95, %96, %97"
#define QUIRE_LIST_208 QUIRE_LIST_192 ", %98, %99, %100, %101, %102, %103, %104, %105"
#define QUIRE_LIST_224 QUIRE_LIST_208 ", %106, %107, %108, %109, %110, %111, %112, %113"
#define QUIRE_LIST_240 QUIRE_LIST_224 ", %114, %115, %116, %117, %118, %119, %120, %121"
#define QUIRE_LIST_256 QUIRE_LIST_240 ", %122, %123, %124, %125, %126, %127, %128, %129"
#define QUIRE_ROW_16 QUIRE_SUMS_8(0)
#define QUIRE_ROW_32 QUIRE_ROW_16, QUIRE_SUMS_8(2)
#define QUIRE_ROW_48 QUIRE_ROW_32, QUIRE_SUMS_8(4)
#define QUIRE_ROW_64 QUIRE_ROW_48, QUIRE_SUMS_8(6)
#define QUIRE_ROW_80 QUIRE_ROW_64, QUIRE_SUMS_8(8)
#define QUIRE_ROW_96 QUIRE_ROW_80, QUIRE_SUMS_8(10)
#define QUIRE_ROW_112 QUIRE_ROW_96, QUIRE_SUMS_8(12)
#define QUIRE_ROW_128 QUIRE_ROW_112, QUIRE_SUMS_8(14)
#define QUIRE_ROW_144 QUIRE_ROW_128, QUIRE_SUMS_8(16)
#define QUIRE_ROW_160 QUIRE_ROW_144, QUIRE_SUMS_8(18)
#define QUIRE_ROW_176 QUIRE_ROW_160, QUIRE_SUMS_8(20)
#define QUIRE_ROW_192 QUIRE_ROW_176, QUIRE_SUMS_8(22)
#define QUIRE_ROW_208 QUIRE_ROW_192, QUIRE_SUMS_8(24)
#define QUIRE_ROW_224 QUIRE_ROW_208, QUIRE_SUMS_8(26)
#define QUIRE_ROW_240 QUIRE_ROW_224, QUIRE_SUMS_8(28)
#define QUIRE_ROW_256 QUIRE_ROW_240, QUIRE_SUMS_8(30)
#define QUIRE_AT_WIDTH(n, kind, tail)                                                                 \
  if constexpr (8 * kGroups == (n)) {                                                                 \
    asm volatile(                                                                                     \
        "{ .reg .b64 a, b; mov.b64 a, {%0, 0x40000040}; mov.b64 b, {%1, 0x40000040}; "                \
        "wgmma.mma_async.sync.aligned.m64n" #n kind " {" QUIRE_LIST_##n "}, a, b, 1, 1, 1" tail "; }" \
        : "+r"(a), "+r"(b), QUIRE_ROW_##n);                                                           \
  }
#define QUIRE_AT_ANY_WIDTH(...)    \
  QUIRE_AT_WIDTH(16, __VA_ARGS__)  \
  QUIRE_AT_WIDTH(32, __VA_ARGS__)  \
  QUIRE_AT_WIDTH(48, __VA_ARGS__)  \
  QUIRE_AT_WIDTH(64, __VA_ARGS__)  \
  QUIRE_AT_WIDTH(80, __VA_ARGS__)  \
  QUIRE_AT_WIDTH(96, __VA_ARGS__)  \
  QUIRE_AT_WIDTH(112, __VA_ARGS__) \
  QUIRE_AT_WIDTH(128, __VA_ARGS__) \
  QUIRE_AT_WIDTH(144, __VA_ARGS__) \
  QUIRE_AT_WIDTH(160, __VA_ARGS__) \
  QUIRE_AT_WIDTH(176, __VA_ARGS__) \
  QUIRE_AT_WIDTH(192, __VA_ARGS__) \
  QUIRE_AT_WIDTH(208, __VA_ARGS__) \
  QUIRE_AT_WIDTH(224, __VA_ARGS__) \
  QUIRE_AT_WIDTH(240, __VA_ARGS__) \
  QUIRE_AT_WIDTH(256, __VA_ARGS__)

// d[64 x 8 kGroups] += a b^T, over 32 bytes of each row of the two operands in shared memory. They lie as `describe`
// says, and their addresses count units of 16 bytes.
template <DType kType, int kGroups>
__device__ void multiply_rows(float (&d)[kGroups][4], uint32_t a, uint32_t b) {
  static_assert(kGroups % 2 == 0 && kGroups <= 32);
  if constexpr (kType == DType::e4m3) {
    QUIRE_AT_ANY_WIDTH("k32.f32.e4m3.e4m3", "")
  } else if constexpr (kType == DType::bf16) {
    QUIRE_AT_ANY_WIDTH("k16.f32.bf16.bf16", ", 0, 0")
  } else {
    QUIRE_AT_ANY_WIDTH("k16.f32.f16.f16", ", 0, 0")
  }
}

}  // namespace quire::cuda::sm90
