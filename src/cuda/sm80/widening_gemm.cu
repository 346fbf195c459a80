// out^T = W in^T on mma.sync: the weights take its side of 16 rows, and the tokens its side of 8.
//
// A block makes one tile of the output, a step of 64 inputs at a time. Where there are too few tiles to fill the GPU,
// several blocks share a tile's steps, and the last to finish adds up their sums in a fixed order.
#include <algorithm>

#include "backend/weights.h"
#include "cuda/common/device.cuh"
#include "cuda/sm80/gemm_ptx.cuh"
#include "cuda/sm80/ptx.cuh"
#include "cuda/sm80/widening_gemm.h"

namespace quire::cuda::sm80 {
namespace {

constexpr int kStep = 64;                                  // inputs
constexpr int kOctet = 8;                                  // tokens of one mma
constexpr int kChunk = 16;                                 // bytes of one copy
constexpr int kStripChunks = kStripRows * kStep / kChunk;  // in a step
constexpr int kTokenChunks = kStep / kVec;
constexpr int kMostSharedBytes = 99 << 10;
constexpr int kSplitBlocksPerProcessor = 2;

// The tiled weights are [strips, steps, 2 halves, 32 lanes, 4 words], with zeros past the last input. Word j of lane
// 4g + t holds inputs 32 half + 8j + 2t and the next: first of the strip's row 2g, then of row 2g + 1. Those two are
// mma's rows g and g + 8, so a lane ends with the sums of neighbouring outputs.
__global__ void tile_weights_kernel(TileWeights args) {
  const int strip = blockIdx.y;
  const int step = blockIdx.x;
  const int lane = threadIdx.x % kWarp;
  const int half = threadIdx.x / kWarp;
  uint32_t words[4] = {};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int input = step * kStep + 32 * half + 8 * j + 2 * (lane % 4);
    for (int i = 0; i < 2 && input < args.inputs; ++i) {
      const int row = strip * kStripRows + 2 * (lane / 4) + i;
      const uint32_t pair = static_cast<const uint16_t*>(args.codes)[(int64_t{row} * args.inputs + input) / 2];
      if ((pair & 0x7f) == 0x7f || (pair & 0x7f00) == 0x7f00) args.row_scales[row] = __uint_as_float(0x7fc00000U);
      words[j] |= pair << 16 * i;
    }
  }
  static_cast<uint4*>(args.tiled)[(int64_t{strip} * gridDim.x + step) * kStripChunks + threadIdx.x] = {
      words[0], words[1], words[2], words[3]};
}

// A warp has kStrips x kOctets sums, and a block kRowWarps x kTokenWarps warps.
template <int kStripCount, int kOctetCount, int kRowWarpCount, int kTokenWarps, int kStageCount>
struct Tile {
  static constexpr int kStrips = kStripCount;
  static constexpr int kOctets = kOctetCount;
  static constexpr int kRowWarps = kRowWarpCount;
  static constexpr int kStages = kStageCount;
  static constexpr int kThreads = kRowWarps * kTokenWarps * kWarp;
  static constexpr int kBlockStrips = kRowWarps * kStrips;
  static constexpr int kRows = kBlockStrips * kStripRows;
  static constexpr int kTokens = kTokenWarps * kOctets * kOctet;
  static constexpr int kSumBytes = kRows * kTokens * int{sizeof(float)};
  static constexpr bool kSplits = kTokenWarps == 1;

  struct Stage {
    uint4 weights[kBlockStrips * kStripChunks];
    uint4 in[kTokens * kTokenChunks];  // a token's chunk c is at c ^ token % 8, so that ldmatrix meets every bank
  };

  struct Shared {
    Stage stages[kStages];
    float block_scales[kStages][kBlockStrips];
    float2 scale_and_bias[kRows];
  };
  static_assert(sizeof(Shared) <= kMostSharedBytes && kRows <= kThreads);

  static int64_t count(const WideningGemm& gemm) {
    return int64_t{ceil_div(gemm.outputs, kRows)} * ceil_div(gemm.tokens, kTokens);
  }
};

using Tile8 = Tile<1, 1, 8, 1, 8>;
using Tile16 = Tile<2, 2, 4, 1, 7>;
using Tile32 = Tile<2, 4, 4, 1, 6>;
using Tile64 = Tile<2, 8, 4, 1, 4>;
using LargeTile = Tile<4, 8, 4, 2, 3>;

// The workspace: a counter for each tile that is split, then each block's sums.
struct Splits {
  static int64_t counter_bytes(int processors) {
    return round_up(int64_t{sizeof(int)} * kSplitBlocksPerProcessor * processors, 256);
  }

  int* arrivals;
  float4* sums;
};

// One block's work. The grid is (token tiles, row tiles, splits).
template <DType kType, class T>
class Product {
 public:
  __device__ Product(const WideningGemm& gemm, typename T::Shared& shared) : gemm_(gemm), shared_(shared) {}

  __device__ void multiply() {
    const int first = static_cast<int>(steps_ * blockIdx.z / gridDim.z);
    const int end = static_cast<int>(steps_ * (blockIdx.z + 1) / gridDim.z);
#pragma unroll 1
    for (int stage = 0; stage < T::kStages - 1; ++stage) {
      if (first + stage < end) fetch(first + stage, stage);
      commit_copies();
    }
    fetch_scales_and_biases();

    int stage = 0;
    int spent = T::kStages - 1;
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      await_copies<T::kStages - 2>();
      __syncthreads();
      if (step + T::kStages - 1 < end) fetch(step + T::kStages - 1, spent);
      commit_copies();
      accumulate(stage);
      spent = stage;
      stage = stage + 1 == T::kStages ? 0 : stage + 1;
    }
  }

  // True in the one block of a tile that is left with its whole sums.
  __device__ bool merge(const Splits& splits) {
    constexpr int kParts = T::kStrips * T::kOctets;
    constexpr int kBatch = ceil_div(8, kParts);  // splits whose loads are in flight together
    const int count = static_cast<int>(gridDim.z);
    const int tile = static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x);
    const auto place = [&](int split, int part) {
      return splits.sums + ((tile * count + split) * kParts + part) * T::kThreads + threadIdx.x;
    };
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float4& sum = sums_[part / T::kOctets][part % T::kOctets];
      *place(blockIdx.z, part) = sum;
      sum = {};
    }
    if (!last_to_arrive(splits.arrivals + tile, count)) return false;

#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch * kParts; ++i) {
        const int split = first + i / kParts;
        const int part = i % kParts;
        const float4 more = __ldcg(place(min(split, count - 1), part));
        float4& sum = sums_[part / T::kOctets][part % T::kOctets];
        if (split < count) sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
      }
    }
    return true;
  }

  __device__ void write() const {
#pragma unroll
    for (int strip = 0; strip < T::kStrips; ++strip) {
      const int row = (warp_strip_ + strip) * kStripRows + 2 * (lane_ / 4);
      const int output = first_strip_ * kStripRows + row;
      const float2 even = shared_.scale_and_bias[row];
      const float2 odd = shared_.scale_and_bias[row + 1];
      const auto put = [&](int token, float even_sum, float odd_sum) {
        if (token >= gemm_.tokens || output >= gemm_.outputs) return;
        static_cast<uint32_t*>(gemm_.out)[(int64_t{token} * gemm_.outputs + output) / 2] =
            pack_pair(fmaf(even_sum, even.x, even.y), fmaf(odd_sum, odd.x, odd.y), kType);
      };
#pragma unroll
      for (int octet = 0; octet < T::kOctets; ++octet) {
        const int token = first_token_ + warp_token_ + octet * kOctet + 2 * (lane_ % 4);
        const float4& sum = sums_[strip][octet];
        put(token, sum.x, sum.z);
        put(token + 1, sum.y, sum.w);
      }
    }
  }

 private:
  // Strips past the matrix's end repeat its last, and are not written.
  __device__ int source_strip(int strip) const { return min(first_strip_ + strip, gemm_.outputs / kStripRows - 1); }

  __device__ void fetch(int step, int stage) {
    typename T::Stage& to = shared_.stages[stage];
#pragma unroll
    for (int pass = 0; pass < T::kBlockStrips * kStripChunks / T::kThreads; ++pass) {
      const uint32_t i = pass * T::kThreads + threadIdx.x;
      const uint32_t from = (source_strip(i / kStripChunks) * steps_ + step) * kStripChunks + i % kStripChunks;
      copy_async(shared_address(&to.weights[i]), static_cast<const uint4*>(gemm_.weights) + from, true);
    }

    const int row_chunks = gemm_.inputs / kVec;
    const int chunk = static_cast<int>(threadIdx.x % kTokenChunks);
    const int column = step * kTokenChunks + chunk;
#pragma unroll
    for (int pass = 0; pass < ceil_div(T::kTokens * kTokenChunks, T::kThreads); ++pass) {
      const int token = static_cast<int>(pass * (T::kThreads / kTokenChunks) + threadIdx.x / kTokenChunks);
      if (T::kTokens * kTokenChunks < T::kThreads && token >= T::kTokens) break;
      const bool valid = first_token_ + token < gemm_.tokens && column < row_chunks;
      const int64_t from = valid ? int64_t{first_token_ + token} * row_chunks + column : 0;
      copy_async(shared_address(&to.in[token * kTokenChunks + (chunk ^ token % kOctet)]),
                 static_cast<const uint4*>(gemm_.in) + from, valid);
    }

    if (gemm_.block_scales && threadIdx.x < T::kBlockStrips) {
      const int from = source_strip(threadIdx.x) * ceil_div(gemm_.inputs, kScaleGroup) + step / (kScaleGroup / kStep);
      copy_word_async(shared_address(&shared_.block_scales[stage][threadIdx.x]), gemm_.block_scales + from);
    }
  }

  __device__ void fetch_scales_and_biases() {
    if (threadIdx.x >= T::kRows) return;
    const int output = min(first_strip_ * kStripRows + static_cast<int>(threadIdx.x), gemm_.outputs - 1);
    const float bias = gemm_.bias ? unpack_pair(static_cast<const uint16_t*>(gemm_.bias)[output], kType).x : 0;
    shared_.scale_and_bias[threadIdx.x] = {gemm_.row_scales[output] * kWidenedUnit<kType>, bias};
  }

  __device__ static uint4 widen(uint32_t first, uint32_t second) {
    return {widen_pair<kType, 0>(first), widen_pair<kType, 1>(first), widen_pair<kType, 0>(second),
            widen_pair<kType, 1>(second)};
  }

  // The step's weights stay in registers while the tokens pass, so that only one octet's sums await their scales.
  __device__ void accumulate(int stage) {
    const typename T::Stage& from = shared_.stages[stage];
    uint4 weights[T::kStrips][4];
    float scales[T::kStrips];
#pragma unroll
    for (int strip = 0; strip < T::kStrips; ++strip) {
      scales[strip] = gemm_.block_scales ? shared_.block_scales[stage][warp_strip_ + strip] : 1;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 codes = from.weights[(warp_strip_ + strip) * kStripChunks + half * kWarp + lane_];
        weights[strip][2 * half] = widen(codes.x, codes.y);
        weights[strip][2 * half + 1] = widen(codes.z, codes.w);
      }
    }
#pragma unroll
    for (int octet = 0; octet < T::kOctets; ++octet) {
      const uint4* token = &from.in[(warp_token_ + octet * kOctet + lane_ % kOctet) * kTokenChunks];
      const uint4 low = load_matrices<false>(shared_address(token + (lane_ / kOctet ^ lane_ % kOctet)));
      const uint4 high = load_matrices<false>(shared_address(token + ((4 + lane_ / kOctet) ^ lane_ % kOctet)));
      const uint2 in[4] = {{low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}};
      float parts[T::kStrips][4] = {};
#pragma unroll
      for (int i = 0; i < 4 * T::kStrips; ++i) {
        mma<kType>(parts[i % T::kStrips], weights[i % T::kStrips][i / T::kStrips], in[i / T::kStrips]);
      }
#pragma unroll
      for (int strip = 0; strip < T::kStrips; ++strip) {
        const float scale = scales[strip];
        const float* part = parts[strip];
        float4& sum = sums_[strip][octet];
        sum = {fmaf(part[0], scale, sum.x), fmaf(part[1], scale, sum.y), fmaf(part[2], scale, sum.z),
               fmaf(part[3], scale, sum.w)};
      }
    }
  }

  const WideningGemm& gemm_;
  typename T::Shared& shared_;
  const uint32_t steps_ = ceil_div(gemm_.inputs, kStep);
  const int first_strip_ = static_cast<int>(blockIdx.y * T::kBlockStrips);
  const int first_token_ = static_cast<int>(blockIdx.x * T::kTokens);
  const int lane_ = static_cast<int>(threadIdx.x % kWarp);
  const int warp_strip_ = static_cast<int>(threadIdx.x / kWarp % T::kRowWarps * T::kStrips);
  const int warp_token_ = static_cast<int>(threadIdx.x / kWarp / T::kRowWarps * T::kOctets * kOctet);
  float4 sums_[T::kStrips][T::kOctets] = {};
};

template <DType kType, class T>
__global__ void __launch_bounds__(T::kThreads, T::kSplits ? kSplitBlocksPerProcessor : 1)
    widening_gemm_kernel(const __grid_constant__ WideningGemm gemm, Splits splits) {
  extern __shared__ __align__(128) uint4 gemm_shared[];
  Product<kType, T> product(gemm, *reinterpret_cast<typename T::Shared*>(gemm_shared));
  product.multiply();
  if constexpr (T::kSplits) {
    if (gridDim.z > 1 && !product.merge(splits)) return;
  }
  product.write();
}

// As many as the GPU runs at once, but no more than make merging as slow as the steps of one.
template <class T>
int count_splits(const WideningGemm& gemm, int resident_blocks) {
  constexpr int kLeastSteps = 4;
  const int steps = ceil_div(gemm.inputs, kStep);
  const auto pays = [&](int64_t splits) {
    return splits * T::count(gemm) <= resident_blocks && splits * kLeastSteps <= steps &&
           splits * T::kSumBytes <= steps * int64_t{sizeof(typename T::Stage)} / splits;
  };
  int splits = 1;
  while (T::kSplits && !gemm.whole_sums && pays(splits + 1)) ++splits;
  return splits;
}

template <DType kType, class T>
void launch_tiles(const WideningGemm& gemm, int processors, cudaStream_t stream) {
  static_assert(!T::kSplits || T::kSumBytes <= Tile64::kSumBytes);
  constexpr auto kKernel = widening_gemm_kernel<kType, T>;
  constexpr int kBytes = sizeof(typename T::Shared);
  allow_shared_bytes<kKernel, kBytes>();
  static const int resident = [] {
    int blocks = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kKernel, T::kThreads, kBytes), "sizing a product");
    return std::min(blocks, kSplitBlocksPerProcessor);
  }();
  const dim3 blocks(ceil_div(gemm.tokens, T::kTokens), ceil_div(gemm.outputs, T::kRows),
                    count_splits<T>(gemm, resident * processors));
  auto* sums = static_cast<std::byte*>(gemm.workspace) + Splits::counter_bytes(processors);
  run("multiplying by FP8 weights", kKernel, {blocks, T::kThreads, kBytes}, stream, gemm,
      Splits{static_cast<int*>(gemm.workspace), reinterpret_cast<float4*>(sums)});
}

template <DType kType>
void launch_typed(const WideningGemm& gemm, int processors, cudaStream_t stream) {
  if (gemm.tokens <= Tile8::kTokens) return launch_tiles<kType, Tile8>(gemm, processors, stream);
  if (gemm.tokens <= Tile16::kTokens) return launch_tiles<kType, Tile16>(gemm, processors, stream);
  if (gemm.tokens <= Tile32::kTokens) return launch_tiles<kType, Tile32>(gemm, processors, stream);
  // A large tile is four of the others, with half their traffic. It is taken to cost as much as three.
  const bool large = gemm.tokens > Tile64::kTokens &&
                     3 * ceil_div(LargeTile::count(gemm), processors) <= ceil_div(Tile64::count(gemm), processors);
  if (large) return launch_tiles<kType, LargeTile>(gemm, processors, stream);
  launch_tiles<kType, Tile64>(gemm, processors, stream);
}

}  // namespace

int64_t tiled_bytes(int64_t outputs, int64_t inputs) { return outputs * round_up(inputs, kStep); }

void tile_weights(const TileWeights& args, cudaStream_t stream) {
  const dim3 blocks(ceil_div(args.inputs, kStep), args.outputs / kStripRows);
  run("tiling FP8 weights", tile_weights_kernel, {blocks, kStripChunks}, stream, args);
}

int64_t widening_gemm_workspace(int processors) {
  return Splits::counter_bytes(processors) + int64_t{kSplitBlocksPerProcessor} * processors * Tile64::kSumBytes;
}

void launch(const WideningGemm& gemm, int processors, cudaStream_t stream) {
  if (gemm.type == DType::bf16) return launch_typed<DType::bf16>(gemm, processors, stream);
  launch_typed<DType::f16>(gemm, processors, stream);
}

}  // namespace quire::cuda::sm80
