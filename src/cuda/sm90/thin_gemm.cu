// The product for few tokens. The work is cut into many small blocks, several of which fit a multiprocessor. As the last
// of them end, blocks of the next product take their places and fetch their weights, which depend on nothing. So the
// memory stays busy through the end of one product, the small kernels after it and the start of the next.
//
// A block multiplies 64 rows of weights over its split of the inputs. The splits are a cluster, and each adds up and
// writes some of the rows.
#include <algorithm>
#include <bit>

#include "cuda/common/device.cuh"
#include "cuda/sm90/any_width.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/cursor.cuh"
#include "cuda/sm90/tensor_map.h"
#include "cuda/sm90/thin_gemm.h"

namespace quire::cuda::sm90 {
namespace {

constexpr int kWarps = 4;  // that multiply; one more fetches weights, and one tokens
constexpr int kThreads = (kWarps + 2) * kWarp;
constexpr int kPairs = kThinRows / 2;  // row r of a block goes with row r + kPairs: a gate with its multiplier
constexpr int kWeightBytes = kThinRows * kChunkBytes;

struct ThinParams {
  CUtensorMap in;
  CUtensorMap weights;
  DenseGemm gemm;
  int chunks;  // in a row
  int split_shift;
  int slots;
  int window;
};

// It follows the ring, whose slots each hold a chunk of weights and one of tokens.
template <int kTokens>
struct ThinShared {
  float sums[kThinRows][kTokens];  // the block's own pairs, from each split in turn
  Cursor::Barriers barriers;
  uint64_t summed;
};

__device__ void store_one(void* out, int64_t index, DType type, float value) {
  if (type == DType::f32) {
    static_cast<float*>(out)[index] = value;
  } else if (type == DType::e4m3) {
    static_cast<uint8_t*>(out)[index] = pack_e4m3(value, 0);
  } else {
    static_cast<uint16_t*>(out)[index] = pack_pair(value, 0, type);
  }
}

// The pair of rows that a thread finishes.
class Pair {
 public:
  __device__ Pair(const DenseGemm& gemm, int tile, int pair)
      : gemm_(gemm),
        width_(gemm.gated ? gemm.outputs / 2 : gemm.outputs),
        first_(tile * (gemm.gated ? kPairs : kThinRows) + pair) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_ + half * (gemm.gated ? width_ : kPairs), gemm.outputs - 1);
      scales_[half] = gemm.row_scales ? __ldg(gemm.row_scales + row) : 1;
      biases_[half] = gemm.bias ? __ldg(static_cast<const uint16_t*>(gemm.bias) + row) : 0;
    }
  }

  __device__ void write(int token, float token_scale, float2 sums) const {
    const float2 biases = unpack_pair(biases_[0] | biases_[1] << 16, gemm_.bias_type);
    float first = fmaf(sums.x * token_scale, scales_[0], biases.x);
    const float second = fmaf(sums.y * token_scale, scales_[1], biases.y);
    if (gemm_.gated) first = silu_of_twice(first / 2) * second * gemm_.gated_factor;
    const int64_t index = int64_t{token} * width_ + first_;
    if (first_ < width_) store_one(gemm_.out, index, gemm_.out_type, first);
    if (!gemm_.gated && first_ + kPairs < width_) store_one(gemm_.out, index + kPairs, gemm_.out_type, second);
  }

 private:
  const DenseGemm& gemm_;
  int width_;
  int first_;
  float scales_[2];
  uint32_t biases_[2];
};

template <DType kType, int kTokens>
__global__ void __launch_bounds__(kThreads) thin_gemm_kernel(const __grid_constant__ ThinParams params) {
  constexpr int kSlotBytes = kWeightBytes + kTokens * kChunkBytes;
  extern __shared__ __align__(1024) std::byte bytes[];
  let_next_start();
  const DenseGemm& gemm = params.gemm;
  auto& shared = *reinterpret_cast<ThinShared<kTokens>*>(bytes + params.slots * kSlotBytes);
  const Barrier summed{shared_address(&shared.summed)};
  const int splits = 1 << params.split_shift;
  const int split = blockIdx.x & (splits - 1);
  const int tile = blockIdx.x >> params.split_shift;
  const int first = split * params.chunks >> params.split_shift;
  const int chunks = ((split + 1) * params.chunks >> params.split_shift) - first;
  const int warp = warp_number();
  Cursor cursor{shared_address(shared.barriers)};
  if (warp == 0) {
    if (threadIdx.x == 0) {
      prefetch_map(params.weights);
      prefetch_map(params.in);
      summed.init(1);
      summed.arrive_expecting(sizeof shared.sums);
    }
    cursor.init(kWarps);
  }
  __syncthreads();
  if (splits > 1) arrive_cluster();

  if (warp >= kWarps) {
    if (!elect_one()) return;
    const bool weights = warp == kWarps;
    const uint64_t policy = cache_policy(weights);
    Cursor landed = cursor;
    if (!weights) await_previous();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, cursor.advance(params.slots)) {
      if (weights && chunk >= params.window) landed.pass_weights(params.slots);
      cursor.claim(weights, weights ? kWeightBytes : kSlotBytes - kWeightBytes);
      share_box(shared_address(bytes) + cursor.slot * kSlotBytes + (weights ? 0 : kWeightBytes),
                weights ? params.weights : params.in, (first + chunk) * kChunkBytes,
                weights ? tile * (gemm.gated ? kPairs : kThinRows) : 0, 0, cursor.full(weights), 0, policy);
    }
    return;
  }

  const int own_pairs = kPairs >> params.split_shift;
  const int own = threadIdx.x & (own_pairs - 1);
  const Pair pair(gemm, tile, split * own_pairs + own);
  await_previous();
  const int lane = threadIdx.x % kWarp;
  const float lane_scale = gemm.token_scales && lane < gemm.tokens ? __ldcg(gemm.token_scales + lane) : 1;

  float sums[kTokens / 8][4] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk, cursor.advance(params.slots)) {
    const uint32_t weights = ((shared_address(bytes) & 0x3ffff) + cursor.slot * kSlotBytes) / 16;
    float products[kTokens / 8][4] = {};
    pin(products);
    cursor.await_full();
    begin_products();
#pragma unroll
    for (int unit = 0; unit < kChunkBytes / 16; unit += 2) {
      multiply_rows<kType>(products, weights + unit, weights + kWeightBytes / 16 + unit);
    }
    commit_products();
    await_products<0>();
    pin(products);
    arrive_at(cursor.empty(), split, lane == 0);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) sums[i / 4][i % 4] += products[i / 4][i % 4];
  }

  if (splits > 1) await_cluster();
  const int pair_shift = 5 - params.split_shift;
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) {
    const int row = 16 * warp + lane / 4 + 8 * (i % 2);
    float* to = &shared.sums[(2 * split + row / kPairs) * own_pairs + (row & (own_pairs - 1))][i / 2 * 8 + lane % 4 * 2];
    const float2 two{sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
    if (splits > 1) {
      send(shared_address(to), two, summed, row % kPairs >> pair_shift);
    } else {
      *reinterpret_cast<float2*>(to) = two;
    }
  }
  splits > 1 ? summed.wait(0) : sync_threads(1, kGroupThreads);

#pragma unroll 1
  for (int start = 0; start < gemm.tokens; start += kGroupThreads >> pair_shift) {
    const int token = start + (threadIdx.x >> pair_shift);
    const float token_scale = __shfl_sync(kAllLanes, lane_scale, token);
    if (token >= gemm.tokens) continue;
    float2 total{};
    for (int from = own; from < kThinRows; from += 2 * own_pairs) {
      total = {total.x + shared.sums[from][token], total.y + shared.sums[from + own_pairs][token]};
    }
    pair.write(token, token_scale, total);
  }
}

template <DType kType, int kTokens>
void launch_as(const DenseGemm& gemm, const ThinPlan& plan, cudaStream_t stream) {
  constexpr int kSlotBytes = kWeightBytes + kTokens * kChunkBytes;
  const int row_bytes = gemm.inputs * size_of(kType);
  const int chunks = ceil_div(row_bytes, kChunkBytes);
  ThinParams params{.in = map_chunks(gemm.in, gemm.tokens, row_bytes, 1, kTokens, 1),
                          .weights = map_chunks(gemm.weights, gemm.outputs, row_bytes, gemm.gated ? 2 : 1, kThinRows, 1),
                          .gemm = gemm,
                          .chunks = chunks,
                          .split_shift = std::countr_zero(static_cast<unsigned>(plan.splits)),
                          .slots = std::min<int>({(plan.ring_bytes - int{sizeof(ThinShared<kTokens>)}) / kSlotBytes, Cursor::kMaxSlots, ceil_div(chunks, plan.splits)})};
  params.window = std::min(plan.window, params.slots);
  allow_shared_bytes<thin_gemm_kernel<kType, kTokens>, 227 * 1024>();
  const Grid grid{dim3(ceil_div(gemm.outputs, kThinRows) * plan.splits), kThreads,
                  params.slots * kSlotBytes + sizeof(ThinShared<kTokens>), true, plan.splits};
  run("launching a product", thin_gemm_kernel<kType, kTokens>, grid, stream, params);
}

template <DType kType>
void launch_type(const DenseGemm& gemm, const ThinPlan& plan, cudaStream_t stream) {
  if (gemm.tokens <= 8) return launch_as<kType, 8>(gemm, plan, stream);
  if (gemm.tokens <= 16) return launch_as<kType, 16>(gemm, plan, stream);
  launch_as<kType, kThinTokens>(gemm, plan, stream);
}

}  // namespace

void launch(const DenseGemm& gemm, const ThinPlan& plan, cudaStream_t stream) {
  if (gemm.type == DType::e4m3) return launch_type<DType::e4m3>(gemm, plan, stream);
  if (gemm.type == DType::bf16) return launch_type<DType::bf16>(gemm, plan, stream);
  launch_type<DType::f16>(gemm, plan, stream);
}

}  // namespace quire::cuda::sm90
