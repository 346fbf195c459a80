// A block makes one tile of the output. Where there are too few tiles to fill the GPU, several blocks share a tile's
// steps. Their sums are integers, so they can be added in any order.
#include <algorithm>

#include "cuda/sm80/int8_product.h"
#include "cuda/sm80/int8_tile.cuh"

namespace quire::cuda::sm80 {
namespace {

using Tile16 = Int8Tile<1, 2, 4, 1, 4>;
using Tile32 = Int8Tile<1, 4, 4, 1, 4>;
using Tile64 = Int8Tile<2, 4, 4, 2, 4>;
using LargeTile = Int8Tile<4, 8, 4, 2, 2>;

template <class T>
constexpr bool kSplits = T::kTokens <= Tile64::kTokens;

// The workspace: a counter for each tile that is split, then its sums. All are zero between launches. Tiles are split
// only if there are no more of them than multiprocessors.
struct Splits {
  static int64_t counter_bytes(int processors) { return round_up(int64_t{sizeof(int)} * processors, 256); }

  int* arrivals;
  int* sums;
};

// True in the one block of a tile that is left with its whole sums.
template <class T>
__device__ bool merge(int (&sums)[T::kStrips][T::kOctets][4], const Splits& splits) {
  const int tile = static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x);
  int* const totals = splits.sums + (tile * T::kRows * T::kTokens + threadIdx.x);
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < T::kStrips * T::kOctets * 4; ++i) {
      visit(sums[i / 4 / T::kOctets][i / 4 % T::kOctets][i % 4], totals + i * T::kThreads);
    }
  };
  each([](int sum, int* total) { atomicAdd(total, sum); });
  if (!last_to_arrive(splits.arrivals + tile, static_cast<int>(gridDim.z))) return false;
  each([](int& sum, int* total) { sum = atomicExch(total, 0); });
  return true;
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, kSplits<T> ? 2 : 1)
    int8_kernel(const __grid_constant__ Int8Product product, Splits splits) {
  extern __shared__ __align__(128) uint4 stages[];
  const T tile(product, stages);
  const uint32_t steps = product.depth / kInt8Step;
  int sums[T::kStrips][T::kOctets][4] = {};
  tile.for_each_step(steps * blockIdx.z / gridDim.z, steps * (blockIdx.z + 1) / gridDim.z, [&](int, int stage) {
#pragma unroll
    for (int run = 0; run < kInt8Runs; ++run) {
      tile.for_each_mma(stage, run,
                        [&](int strip, int octet, uint4 a, uint2 b) { mma_int8(sums[strip][octet], a, b); });
    }
  });
  if constexpr (kSplits<T>) {
    if (gridDim.z > 1 && !merge<T>(sums, splits)) return;
  }

#pragma unroll
  for (int strip = 0; strip < T::kStrips; ++strip) {
    const int output = tile.output(strip);
    const float2 scales = __ldg(reinterpret_cast<const float2*>(product.row_scales) + tile.pair_of(output));
    const int2 row_sums = __ldg(reinterpret_cast<const int2*>(product.row_sums) + tile.pair_of(output));
    const float2 biases = tile.biases(output);
#pragma unroll
    for (int i = 0; i < 2 * T::kOctets; ++i) {
      const int token = tile.token(i / 2) + i % 2;
      const int zero = tile.token_zero(token);
      const float scale = tile.token_scale(token);
      const int(&four)[4] = sums[strip][i / 2];
      const float2 scaled{static_cast<float>(four[i % 2] - zero * row_sums.x) * scale,
                          static_cast<float>(four[2 + i % 2] - zero * row_sums.y) * scale};
      tile.write(token, output, scaled, scales, biases);
    }
  }
}

// As many as give each multiprocessor two blocks, but none with so few steps that merging would take longer.
int count_splits(int tiles, int steps, int processors) {
  constexpr int kLeastSteps = 4;
  return std::max(1, std::min(2 * processors / tiles, steps / kLeastSteps));
}

template <class T>
int count_tiles(const Int8Product& product) {
  const dim3 blocks = T::blocks(product);
  return static_cast<int>(blocks.x * blocks.y);
}

template <class T>
void launch_tiles(const Int8Product& product, void* workspace, int processors, cudaStream_t stream) {
  static_assert(!kSplits<T> || T::kRows * T::kTokens <= Tile64::kRows * Tile64::kTokens);
  dim3 blocks = T::blocks(product);
  if (kSplits<T>) blocks.z = count_splits(count_tiles<T>(product), product.depth / kInt8Step, processors);
  auto* sums = static_cast<std::byte*>(workspace) + Splits::counter_bytes(processors);
  allow_shared_bytes<int8_kernel<T>, T::kSharedBytes>();
  run("multiplying INT8 matrices", int8_kernel<T>, {blocks, T::kThreads, T::kSharedBytes}, stream, product,
      Splits{static_cast<int*>(workspace), reinterpret_cast<int*>(sums)});
}

}  // namespace

int64_t int8_workspace(int processors) {
  return Splits::counter_bytes(processors) + int64_t{sizeof(int)} * processors * Tile64::kRows * Tile64::kTokens;
}

void launch(const Int8Product& product, void* workspace, int processors, cudaStream_t stream) {
  if (product.tokens <= Tile16::kTokens) return launch_tiles<Tile16>(product, workspace, processors, stream);
  if (product.tokens <= Tile32::kTokens) return launch_tiles<Tile32>(product, workspace, processors, stream);
  // A large tile is four of the others, with half their traffic. It is taken to cost as much as three.
  const bool large = product.tokens > Tile64::kTokens && 3 * ceil_div(count_tiles<LargeTile>(product), processors) <=
                                                             ceil_div(count_tiles<Tile64>(product), processors);
  if (large) return launch_tiles<LargeTile>(product, workspace, processors, stream);
  launch_tiles<Tile64>(product, workspace, processors, stream);
}

}  // namespace quire::cuda::sm80
