#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/common/vendor.cuh"
#include "cuda/integer/layout.h"

// From the codes of layout.h to left operands of mma.sync and wgmma, on either tier.
namespace quire::cuda::integer {

// A lane's codes of a strip's piece.
template <int kBits>
struct Piece {
  // `first` is the lane's first vector, in global or shared memory.
  __device__ static Piece load(const uint4* first) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i) piece.vectors[i] = first[ptrdiff_t{i} * kWarp];
    return piece;
  }

  __device__ uint32_t word(int i) const {
    const uint4& vector = vectors[i / 4];
    return i % 4 == 0 ? vector.x : i % 4 == 1 ? vector.y : i % 4 == 2 ? vector.z : vector.w;
  }

  uint4 vectors[kBits / 4];
};

// What stands for an entry of `zeros` in a symmetric layer.
template <int kBits>
inline constexpr uint32_t kMiddleZeros = 0x0101U << (kBits - 1);

// Unpacks a pair of rows in one group.
//
// A code that is put into the mantissa of a power of two, whose last place is 1 there, reads as their sum.
template <DType kType, int kBits>
class Unpacker {
 public:
  Unpacker() = default;

  // The pair's entries in `scales` and `zeros`.
  __device__ Unpacker(uint32_t scales, uint32_t zeros) : scales_(as_pair(scales)) {
    const uint32_t spread = __byte_perm(zeros, 0, 0x4140);
    if constexpr (kType == DType::bf16 && kBits == 8) {
      offsets_ = __hneg2(less_middle(spread));
    } else if constexpr (kType == DType::f16 && kBits == 4) {
      offsets_ = as_pair((spread & 0xfU) | (spread & 0xf0000U) << 4 | 0xd400e400U);  // -1024 - zero, -64 - zero
    } else {
      offsets_ = as_pair(spread | kBase | 0x80008000U);
    }
  }

  // code - zero, exactly, for the piece's places from 16 * `index` on. `index` must be known at compile time.
  __device__ uint4 differences(const Piece<kBits>& piece, int index) const {
    const uint32_t low = piece.word(index * kBits / 4);
    const uint32_t high = kBits == 4 ? low >> 8 : piece.word(index * kBits / 4 + kBits / 8);
    return {difference<0>(low), difference<1>(low), difference<0>(high), difference<1>(high)};
  }

  // The same times the scales, rounded once.
  __device__ uint4 operand(const Piece<kBits>& piece, int index) const {
    const uint4 exact = differences(piece, index);
    return {scaled<0>(exact.x), scaled<1>(exact.y), scaled<0>(exact.z), scaled<1>(exact.w)};
  }

  // Of the even and the odd row.
  __device__ float2 scales() const { return unpack_pair(as_word(scales_), kType); }

 private:
  using Pair = std::conditional_t<kType == DType::f16, __half2, __nv_bfloat162>;
  static constexpr uint32_t kBase = kType == DType::f16 ? 0x64006400U : 0x43004300U;  // 1024 or 128

  __device__ static Pair as_pair(uint32_t word) { return reinterpret_cast<const Pair&>(word); }
  __device__ static uint32_t as_word(const Pair& pair) { return reinterpret_cast<const uint32_t&>(pair); }

  // (word & mask) ^ base. The compiler would take two instructions for two constants.
  __device__ static Pair insert(uint32_t word, uint32_t mask, uint32_t base) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(base));
    return as_pair(word);
  }

  // Bytes 0 and 2, less 128. bfloat16 has room for seven bits, so the eighth chooses between -256 and -128.
  __device__ static Pair less_middle(uint32_t word) {
    return __hadd2(insert(word, 0x007f007fU, kBase), insert(word, 0x00800080U, 0xc380c380U));
  }

  template <int kRow>
  __device__ static Pair of_row(const Pair& both) {
    return kRow == 0 ? Pair(both.x, both.x) : Pair(both.y, both.y);
  }

  template <int kRow>
  __device__ uint32_t difference(uint32_t word) const {
    Pair codes;
    if constexpr (kType == DType::bf16 && kBits == 8) {
      codes = less_middle(word >> 8 * kRow);
    } else if constexpr (kBits == 8) {
      codes = as_pair(__byte_perm(word, kBase, kRow == 0 ? 0x5250 : 0x5351));
    } else if constexpr (kType == DType::f16 && kRow == 1) {
      codes = insert(word, 0x00f000f0U, 0x54005400U);  // 64, whose last place is 1 / 16: this saves a shift
    } else {
      codes = insert(word >> 4 * kRow, 0x000f000fU, kBase);
    }
    return as_word(__hadd2(codes, of_row<kRow>(offsets_)));
  }

  template <int kRow>
  __device__ uint32_t scaled(uint32_t word) const {
    return as_word(__hmul2(as_pair(word), of_row<kRow>(scales_)));
  }

  Pair scales_;
  Pair offsets_;  // what turns `codes` into code - zero
};

}  // namespace quire::cuda::integer
