#pragma once

#include <cstdint>

#include "cuda/common/device.cuh"
#include "cuda/int8/product.h"
#include "cuda/sm80/ptx.cuh"

// A block's tile of out^T = W in^T on mma.sync: the weights take its side of 16 rows, and the tokens its side of 8.
namespace quire::cuda::sm80 {

inline constexpr int kInt8Run = 32;  // terms of one mma
inline constexpr int kInt8Runs = kInt8Step / kInt8Run;

// sum[16 x 8] += a[16 x 32] b[32 x 8], of signed bytes.
__device__ inline void mma_int8(int (&sum)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// A warp has kStrips of 16 outputs by kOctets of 8 tokens, and a block kRowWarps x kTokenWarps warps. The grid starts
// with (token tiles, row tiles).
//
// A stage of shared memory has a step of each row of weights, then of each token. Chunk c of row r is at c ^ r % 8, so
// that ldmatrix meets every bank. Rows g and g + 8 of a strip hold its outputs 2g and 2g + 1. So of a lane's four sums,
// number 2i + j is of output `output(strip) + i` and token `token(octet) + j`.
template <int kStripCount, int kOctetCount, int kRowWarps, int kTokenWarps, int kStages>
class Int8Tile {
 public:
  static constexpr int kStrips = kStripCount;
  static constexpr int kOctets = kOctetCount;
  static constexpr int kThreads = kRowWarps * kTokenWarps * kWarp;
  static constexpr int kRows = kRowWarps * kStrips * 16;
  static constexpr int kTokens = kTokenWarps * kOctets * 8;
  static constexpr int kStageBytes = (kRows + kTokens) * kInt8Step;
  static constexpr int kSharedBytes = kStages * kStageBytes;
  static_assert(kSharedBytes < 99 << 10 && kOctets % 2 == 0);

  static dim3 blocks(const Int8Product& product) {
    return dim3(ceil_div(product.tokens, kTokens), ceil_div(product.outputs, kRows));
  }

  __device__ Int8Tile(const Int8Product& product, const void* shared)
      : product_(product), shared_(shared_address(shared)) {}

  __device__ int output(int strip) const { return first_output() + warp_row_ + strip * 16 + lane_ / 4 * 2; }
  __device__ int token(int octet) const { return first_token() + warp_token_ + octet * 8 + lane_ % 4 * 2; }
  // The token whose codes this lane holds.
  __device__ int operand_token(int octet) const { return first_token() + warp_token_ + octet * 8 + lane_ / 4; }

  // Calls `use(step, stage)` for each step from `first` to before `end`. The whole block calls it, once.
  template <class Use>
  __device__ void for_each_step(int first, int end, Use use) const {
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      if (first + stage < end) fetch(first + stage, stage);
      commit_copies();
    }
    int stage = 0;
    int spent = kStages - 1;
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      await_copies<kStages - 2>();
      __syncthreads();
      if (step + kStages - 1 < end) fetch(step + kStages - 1, spent);
      commit_copies();
      use(step, stage);
      spent = stage;
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
  }

  // Calls `use(strip, octet, a, b)` with the operands of each of the warp's mmas over one run of a stage.
  template <class Use>
  __device__ void for_each_mma(int stage, int run, Use use) const {
    uint4 weights[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      weights[strip] = load_matrices<false>(place(stage, warp_row_ + strip * 16 + lane_ % 16, 2 * run + lane_ / 16));
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += 2) {
      const int row = kRows + warp_token_ + (octet + lane_ / 16) * 8 + lane_ % 8;
      const uint4 in = load_matrices<false>(place(stage, row, 2 * run + lane_ / 8 % 2));
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        use(strip, octet, weights[strip], uint2{in.x, in.y});
        use(strip, octet + 1, weights[strip], uint2{in.z, in.w});
      }
    }
  }

  // Writes a token's outputs `output` and the next, if they exist, from sums that have the token's scale.
  __device__ void write(int token, int output, float2 sums, float2 scales, float2 biases) const {
    if (token >= product_.tokens || output >= product_.outputs) return;
    const int64_t pair = (int64_t{token} * product_.outputs + output) / 2;
    const float2 values{fmaf(sums.x, scales.x, biases.x), fmaf(sums.y, scales.y, biases.y)};
    if (product_.out_type == DType::f32) {
      static_cast<float2*>(product_.out)[pair] = values;
    } else {
      static_cast<uint32_t*>(product_.out)[pair] = pack_pair(values.x, values.y, product_.out_type);
    }
  }

  // These read the last token or pair of outputs in place of any past it.
  __device__ int pair_of(int output) const { return min(output, product_.outputs - 2) / 2; }
  __device__ float2 biases(int output) const {
    const auto* pairs = static_cast<const uint32_t*>(product_.bias);
    return pairs ? unpack_pair(__ldg(pairs + pair_of(output)), product_.bias_type) : float2{};
  }
  __device__ float token_scale(int token) const {
    return __ldg(product_.token_scales + min(token, product_.tokens - 1));
  }
  __device__ int token_zero(int token) const {
    return product_.token_zeros ? __ldg(product_.token_zeros + min(token, product_.tokens - 1)) : 0;
  }

 private:
  static constexpr int kChunk = 16;  // bytes of one copy
  static constexpr int kChunks = kInt8Step / kChunk;
  static constexpr int kPassRows = kThreads / kChunks;
  static_assert(kPassRows % 16 == 0 && kRows % kPassRows == 0 && kTokens % kPassRows == 0);

  static __device__ int first_token() { return static_cast<int>(blockIdx.x * kTokens); }
  static __device__ int first_output() { return static_cast<int>(blockIdx.y * kRows); }

  __device__ uint32_t place(uint32_t stage, uint32_t row, uint32_t chunk) const {
    return shared_ + stage * kStageBytes + row * kInt8Step + (chunk ^ row % 8) * kChunk;
  }

  // Rows past the end of either matrix are zeros.
  __device__ void fetch(int step, int stage) const {
    const int row = static_cast<int>(threadIdx.x / kChunks);
    const int chunk = static_cast<int>(threadIdx.x % kChunks);
    const uint32_t to = place(stage, row, chunk);
    const auto copy = [&](int to_row, const int8_t* matrix, int from_row, int rows) {
      const uint32_t from = min(from_row, rows - 1) * (static_cast<uint32_t>(product_.depth) / kChunk);
      copy_async(to + to_row * kInt8Step, reinterpret_cast<const uint4*>(matrix) + (from + step * kChunks + chunk),
                 from_row < rows);
    };
    const int output = first_output() + row / 16 * 16 + row % 8 * 2 + row / 8 % 2;
#pragma unroll
    for (int i = 0; i < kRows; i += kPassRows) copy(i, product_.weights, output + i, product_.outputs);
#pragma unroll
    for (int i = 0; i < kTokens; i += kPassRows) copy(kRows + i, product_.in, first_token() + row + i, product_.tokens);
  }

  const Int8Product& product_;
  uint32_t shared_;
  int lane_ = static_cast<int>(threadIdx.x % kWarp);
  int warp_row_ = static_cast<int>(threadIdx.x / kWarp % kRowWarps * kStrips * 16);
  int warp_token_ = static_cast<int>(threadIdx.x / kWarp / kRowWarps * kOctets * 8);
};

}  // namespace quire::cuda::sm80
