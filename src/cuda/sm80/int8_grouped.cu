// The INT8 product for weights with groups or zero points. Over each run, the sum of (w - zw) (x - zx) is that of
// w x - w zx - zw x + zw zx, and the tensor cores make the middle terms too, from operands that repeat a zero point.
#include <bit>

#include "cuda/sm80/int8_product.h"
#include "cuda/sm80/int8_tile.cuh"

namespace quire::cuda::sm80 {
namespace {

using Tile = Int8Tile<1, 4, 4, 1, 4>;

__device__ uint32_t four_of(int byte) { return (static_cast<uint32_t>(byte) & 0xff) * 0x01010101U; }

struct alignas(16) GroupPair {
  Int8Group even, odd;
};

// Runs of padding add exactly 0, and take the last group.
__global__ void __launch_bounds__(Tile::kThreads, 2)
    int8_grouped_kernel(const __grid_constant__ Int8Product product, Int8Groups all, int group_shift) {
  extern __shared__ __align__(128) uint4 stages[];
  const Tile tile(product, stages);
  const int output = tile.output(0);
  const auto load_groups = [&](int step, int run) {
    const int group = min((step * kInt8Step + run * kInt8Run) >> group_shift, all.count - 1);
    return reinterpret_cast<const GroupPair*>(all.table + int64_t{group} * product.outputs)[tile.pair_of(output)];
  };
  GroupPair groups[kInt8Runs];  // loaded a step ahead
#pragma unroll
  for (int run = 0; run < kInt8Runs; ++run) groups[run] = load_groups(0, run);
  uint32_t operand_zeros[Tile::kOctets];
  int zeros[Tile::kOctets][2];
#pragma unroll
  for (int octet = 0; octet < Tile::kOctets; ++octet) {
    operand_zeros[octet] = four_of(tile.token_zero(tile.operand_token(octet)));
    for (int j = 0; j < 2; ++j) zeros[octet][j] = tile.token_zero(tile.token(octet) + j);
  }

  float sums[Tile::kOctets][4] = {};
  tile.for_each_step(0, product.depth / kInt8Step, [&](int step, int stage) {
#pragma unroll
    for (int run = 0; run < kInt8Runs; ++run) {
      const GroupPair pair = groups[run];
      groups[run] = load_groups(step + 1, run);
      const uint32_t even = four_of(pair.even.zero);
      const uint32_t odd = four_of(pair.odd.zero);
      tile.for_each_mma(stage, run, [&](int, int octet, uint4 a, uint2 b) {
        int plain[4] = {};
        int crossed[4] = {};
        mma_int8(plain, a, b);
        mma_int8(crossed, a, {operand_zeros[octet], operand_zeros[octet]});
        mma_int8(crossed, {even, odd, even, odd}, b);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Int8Group group = i < 2 ? pair.even : pair.odd;
          const int exact = plain[i] - crossed[i] + kInt8Run * group.zero * zeros[octet][i % 2];
          sums[octet][i] = fmaf(static_cast<float>(exact), group.scale, sums[octet][i]);
        }
      });
    }
  });

  const float2 biases = tile.biases(output);
#pragma unroll
  for (int i = 0; i < 2 * Tile::kOctets; ++i) {
    const int token = tile.token(i / 2) + i % 2;
    const float scale = tile.token_scale(token);
    tile.write(token, output, {sums[i / 2][i % 2] * scale, sums[i / 2][2 + i % 2] * scale}, {1, 1}, biases);
  }
}

}  // namespace

void launch(const Int8Product& product, const Int8Groups& groups, cudaStream_t stream) {
  const int shift = std::countr_zero(std::bit_ceil(static_cast<unsigned>(groups.size)));
  allow_shared_bytes<int8_grouped_kernel, Tile::kSharedBytes>();
  run("multiplying INT8 matrices", int8_grouped_kernel, {Tile::blocks(product), Tile::kThreads, Tile::kSharedBytes},
      stream, product, groups, shift);
}

}  // namespace quire::cuda::sm80
