#pragma once

#include <cstdint>

#include "cuda/experts/items.cuh"
#include "cuda/experts/plan.h"
#include "cuda/sm90/any_width.cuh"
#include "cuda/sm90/dense_pipeline.cuh"

// A tile of the dense product with its operands changed over: the weights are the tensor cores' rows, and the picks
// their columns. So the work follows the number of picks in steps of 16, where the other tiles pay for 128 at a time.
// It is for FP8 inputs with a static scale.
namespace quire::cuda::sm90 {

struct TurnedShape {
  static constexpr int kTokens = kExpertDenseTiles[kTurnedTile].tokens;
  static constexpr int kWidth = kExpertDenseTiles[kTurnedTile].outputs;
  static constexpr int kConsumers = 2 * kGroupThreads;
  static constexpr bool kTradesRegisters = true;
  static constexpr int kThreads = kConsumers + kGroupThreads;

  struct Shared {  // after the ring
    Cursor::Barriers barriers;
  };
};

// Stores the two codes in `pair` 8 places apart. A branch would keep the work for one store from overlapping the
// next's.
template <class Code>
__device__ void store_apart(Code* to, uint32_t pair, bool wanted) {
  if constexpr (sizeof(Code) == 1) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.b8 [%0], %1; @p st.global.b8 [%0+8], %2; }" ::"l"(to),
        "r"(pair), "r"(pair >> 8), "r"(wanted ? 1 : 0)
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.b16 [%0], %1; @p st.global.b16 [%0+16], %2; }" ::"l"(to),
        "r"(pair), "r"(pair >> 16), "r"(wanted ? 1 : 0)
        : "memory");
  }
}

// A warpgroup's part: 64 rows of each half of the tile's weights, which are gates and their multipliers if the product
// is gated.
class TurnedTile {
 public:
  // The item's `column` is its first output, or gated pair.
  __device__ TurnedTile(const DenseGemm& gemm, const ExpertItem& item, int warp)
      : gemm_(gemm),
        first_row_(item.first_row),
        rows_(warp_uniform(item.end_row - item.first_row)),
        output_(item.column + 16 * warp + static_cast<int>(threadIdx.x % kWarp / 4)),
        own_units_(warp / 4 * dense::kGroupTokens * dense::kChunkUnits) {
    const float* scales = gemm.row_scales + int64_t{item.expert} * gemm.outputs;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = output_ + 8 * i + half * (gemm.gated ? gemm.outputs / 2 : kHalfRows);
        scales_[half][i] = __ldg(scales + min(row, gemm.outputs - 1));
      }
    }
  }

  // `add_chunks(sums, begin, end, multiply)` is as `dense::multiply_chunks`.
  __device__ void run(int chunks, auto add_chunks) const {
    run_least<4, 8, 12, 14, 16, 18, TurnedShape::kTokens / 8>(chunks, add_chunks);
  }

 private:
  static constexpr int kHalfRows = TurnedShape::kWidth / 2;
  static constexpr int kShortChunks = kShortSum / kChunkBytes;

  // With the first of these numbers of octets that holds the picks.
  template <int kOctets, int... kWider>
  __device__ void run_least(int chunks, auto add_chunks) const {
    if constexpr (sizeof...(kWider) > 0) {
      if (rows_ > 8 * kOctets) return run_least<kWider...>(chunks, add_chunks);
    }
    float sums[2 * kOctets][4] = {};  // one half's, then the other's
    const auto multiply = [&](uint32_t tokens, uint32_t weights) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_rows<DType::e4m3>(reinterpret_cast<float(&)[kOctets][4]>(sums[half * kOctets]),
                                   weights + own_units_ + half * kHalfRows * dense::kChunkUnits, tokens);
      }
    };
    // As in the dense product, the upper half of each sum is set aside after every kShortSum terms. Here that goes to
    // local memory, since the sums fill the registers.
    volatile uint32_t aside[4 * kOctets];
    const auto each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) visit(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1], aside[i]);
    };
#pragma unroll 1
    for (int begin = 0;; begin += kShortChunks) {
      const int end = min(begin + kShortChunks, chunks);
      add_chunks(sums, begin, end, multiply);
      if (begin > 0) {
        each([](float& first, float& second, uint32_t word) {
          first += __uint_as_float(word);
          second += __uint_as_float(word << 16);
        });
      }
      if (end == chunks) break;
      each([](float& first, float& second, volatile uint32_t& kept) {
        const uint32_t word = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x3276);
        kept = word;
        first -= __uint_as_float(word);
        second -= __uint_as_float(word << 16);
      });
    }
    await_previous();
    write<kOctets>(sums);
  }

  template <int kOctets>
  __device__ void write(const float (&sums)[2 * kOctets][4]) const {
    const auto scaled = [&](int half, int octet, int i, float factor) {
      return sums[half * kOctets + octet][i] * (scales_[half][i / 2] * factor);
    };
    const auto activated = [&](int octet, int i) {
      return silu_of_twice(scaled(0, octet, i, 0.5F)) * scaled(1, octet, i, gemm_.gated_factor);
    };
    if (gemm_.out_type == DType::e4m3) return write_half<kOctets, uint8_t>(0, activated);
    if (gemm_.gated) return write_half<kOctets, uint16_t>(0, activated);
    write_half<kOctets, uint16_t>(0, [&](int octet, int i) { return scaled(0, octet, i, 1); });
    write_half<kOctets, uint16_t>(1, [&](int octet, int i) { return scaled(1, octet, i, 1); });
  }

  // Of `value(octet, i)`, i / 2 counts this lane's two outputs and i % 2 its two picks. Widths are multiples of 16, so
  // a warp's outputs lie all inside or all outside.
  template <int kOctets, class Code>
  __device__ void write_half(int half, auto value) const {
    const int width = gemm_.gated ? gemm_.outputs / 2 : gemm_.outputs;
    const int output = output_ + half * kHalfRows;
    const int own_row = static_cast<int>(threadIdx.x % 4 * 2);
    const int rows = output < width ? rows_ - own_row : 0;
    Code* to = static_cast<Code*>(gemm_.out) + int64_t{first_row_ + own_row} * width + output;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
      for (int pick = 0; pick < 2; ++pick) {
        const float first = value(octet, pick);
        const float second = value(octet, 2 + pick);
        const uint32_t pair = sizeof(Code) == 1 ? pack_e4m3(first, second) : pack_pair(first, second, gemm_.out_type);
        store_apart(to, pair, 8 * octet + pick < rows);
        to += pick == 0 ? width : 7 * width;
      }
    }
  }

  const DenseGemm& gemm_;
  int first_row_;
  int rows_;    // none in a pair's second block, if the first has them all
  int output_;  // this lane's first
  uint32_t own_units_;
  float scales_[2][2];  // by half, of the lane's two outputs
};

}  // namespace quire::cuda::sm90
