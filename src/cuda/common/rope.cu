// QK norm, RoPE, the steps that help FP8, and the cache write, in one pass over the fused projection's output.
#include <algorithm>
#include <bit>

#include "cuda/common/device.cuh"
#include "cuda/common/kernels.h"
#include "cuda/common/pages.h"

namespace quire::cuda::QUIRE_TIER {
namespace {

constexpr int kMaxPairs = 128;
constexpr int kMostThreads = 512;
constexpr int kMostTokens = 4;  // of a block

// A thread's part of a head: kVec channels from the first half, and their partners from the second.
struct Halves {
  Vec low;
  Vec high;
};

__device__ void butterfly(float& first, float& second) {
  const float sum = first + second;
  second = first - second;
  first = sum;
}

// The Hadamard transform of RopeStoreArgs, for a head of `pieces` threads. All lanes must call it together.
__device__ Halves mix(Halves x, int pieces) {
  const int run = pieces & -pieces;
  const float factor = rsqrtf(static_cast<float>(2 * kVec * run));
#pragma unroll
  for (int c = 0; c < kVec; ++c) butterfly(x.low[c] *= factor, x.high[c] *= factor);
#pragma unroll
  for (int distance = 1; distance < kVec; distance *= 2) {
#pragma unroll
    for (int c = 0; c < kVec; ++c) {
      if ((c & distance) != 0) continue;
      butterfly(x.low[c], x.low[c + distance]);
      butterfly(x.high[c], x.high[c + distance]);
    }
  }
  for (int distance = 1; distance < run; distance *= 2) {
    const float sign = (threadIdx.x & distance) != 0 ? -1 : 1;
#pragma unroll
    for (int c = 0; c < kVec; ++c) {
      x.low[c] = lane_xor(x.low[c], distance) + sign * x.low[c];
      x.high[c] = lane_xor(x.high[c], distance) + sign * x.high[c];
    }
  }
  return x;
}

// RoPE on the first 2 * `pairs` channels of one head. A channel's partner may lie with any thread, so it is read anew.
struct PartialTurn {
  // `v` has the channels from `first` on, after any norm.
  __device__ Vec operator()(Vec v, int first, const Vec& offsets) const {
#pragma unroll
    for (int c = 0; c < kVec; ++c) {
      const int channel = min(first + c, 2 * pairs - 1);
      const bool leads = channel < pairs;
      const int pair = leads ? channel : channel - pairs;
      const int partner = leads ? channel + pairs : pair;
      const float other = unpack_pair(head[partner], type).x * (norm_weights ? norm_factor * norm_weights[partner] : 1);
      const float turned = gain * (v[c] * cosines[pair] + (leads ? -other : other) * sines[pair]);
      v[c] = (first + c == channel ? turned : v[c]) - offsets[c];
    }
    return v;
  }

  const uint16_t* head;
  DType type;
  const float* norm_weights;  // or null
  float norm_factor;
  int pairs;
  const float* cosines;
  const float* sines;
  float gain;
};

// `store`, for E5M2 too.
__device__ void store_any(void* base, int index, DType type, const Vec& v, float fp8_factor) {
  if (type != DType::e5m2) return store(base, index, type, v, fp8_factor);
  const auto two = [&](int i) { return pack_e5m2(v[i] * fp8_factor, v[i + 1] * fp8_factor); };
  static_cast<uint2*>(base)[index] = {two(0) | two(2) << 16, two(4) | two(6) << 16};
}

// A block takes a run of heads, for `block_tokens` tokens in turn. A head has `lanes` lanes, a power of two, of which
// head_size / 16 have work.
template <bool kPartial>
__global__ void __launch_bounds__(kMostThreads, kPartial ? 1 : 2)
    rope_store_kernel(RopeStoreArgs args, Pages pages, int lane_shift, int block_tokens) {
  __shared__ __align__(16) float cosines[kMostTokens][kMaxPairs];
  __shared__ __align__(16) float sines[kMostTokens][kMaxPairs];
  __shared__ int64_t slots[kMostTokens];
  let_next_start();
  const AttentionDesc& layer = args.layer;
  const int64_t first_token = int64_t{blockIdx.x} * block_tokens;
  const int tokens = min(block_tokens, static_cast<int>(args.qkv.rows - first_token));
  const int lanes = 1 << lane_shift;
  const int pieces = layer.head_size / (2 * kVec);
  const int all_heads = layer.heads + 2 * layer.kv_heads;
  // Spare threads repeat the last piece or head, since the shuffles need them.
  const bool spare_lane = (threadIdx.x & (lanes - 1)) >= pieces;
  const int piece = spare_lane ? pieces - 1 : threadIdx.x & (lanes - 1);

  // The angles are made while the kernel before ends or, if that is past, while the rows are on their way to L2.
  if (block_tokens > 1 && threadIdx.x == 0 && blockIdx.y == 0) {
    const int row_pieces = all_heads * 2 * pieces;
    prefetch(static_cast<const uint4*>(args.qkv.data) + first_token * row_pieces, tokens * row_pieces * 16);
  }
  const int pair_shift = lane_shift + 3;
  for (int i = threadIdx.x; i < tokens << pair_shift; i += blockDim.x) {
    const int turn = i >> pair_shift;
    const int pair = i - (turn << pair_shift);
    if (pair >= (kPartial ? args.rotated : layer.head_size) / 2) continue;
    if (pair == 0) slots[turn] = args.batch.slots[first_token + turn];
    const auto position = static_cast<float>(args.batch.positions[first_token + turn]);
    sincosf(position * args.frequencies[pair], &sines[turn][pair], &cosines[turn][pair]);
  }
  __syncthreads();

  const int wanted = static_cast<int>((blockIdx.y * blockDim.x + threadIdx.x) >> lane_shift);
#pragma unroll 1
  for (int turn = 0; turn < tokens; ++turn) {
    const int64_t token = first_token + turn;
    const int64_t slot = slots[turn];
    const int head = min(wanted, all_heads - 1);
    const bool is_query = head < layer.heads;
    const bool is_value = head >= layer.heads + layer.kv_heads;
    const int kv_head = head - layer.heads - (is_value ? layer.kv_heads : 0);
    const int64_t from = (token * all_heads + head) * 2 * pieces + piece;
    Halves offsets{};
    if (args.key_offsets && !is_query && !is_value) {
      const int index = kv_head * 2 * pieces + piece;
      offsets = {load(args.key_offsets, index), load(args.key_offsets, index + pieces)};
    }
    await_previous();
    Halves x{load(args.qkv.data, from, layer.dtype), load(args.qkv.data, from + pieces, layer.dtype)};

    float norm_factor = 1;
    if (args.q_norm) {
      const float squares = lane_reduce(spare_lane ? 0 : sum_of_squares(x.low) + sum_of_squares(x.high), Sum(), lanes);
      if (!is_value) {
        norm_factor = rsqrtf(squares / static_cast<float>(layer.head_size) + args.eps);
        const float* weights = is_query ? args.q_norm : args.k_norm;
        const Vec low_weights = load(weights, piece);
        const Vec high_weights = load(weights, piece + pieces);
        for (int c = 0; c < kVec; ++c) {
          x.low[c] *= norm_factor * low_weights[c];
          x.high[c] *= norm_factor * high_weights[c];
        }
      }
    }
    if (kPartial && !is_value) {
      const PartialTurn turned{.head = static_cast<const uint16_t*>(args.qkv.data) + (from - piece) * kVec,
                               .type = layer.dtype,
                               .norm_weights = is_query ? args.q_norm : args.k_norm,
                               .norm_factor = norm_factor,
                               .pairs = args.rotated / 2,
                               .cosines = cosines[turn],
                               .sines = sines[turn],
                               .gain = is_query ? args.q_gain : 1};
      x = {turned(x.low, piece * kVec, offsets.low), turned(x.high, (piece + pieces) * kVec, offsets.high)};
    } else if (!is_value) {
      const Vec cosine = load(cosines[turn], piece);
      const Vec sine = load(sines[turn], piece);
      for (int c = 0; c < kVec; ++c) {
        const float turned = x.low[c] * cosine[c] - x.high[c] * sine[c] - offsets.low[c];
        x.high[c] = x.high[c] * cosine[c] + x.low[c] * sine[c] - offsets.high[c];
        x.low[c] = turned;
      }
    }
    if (args.mix && !__all_sync(kAllLanes, is_value)) {
      const Halves mixed = mix(x, pieces);
      if (!is_value) x = mixed;
    }

    if (spare_lane || wanted >= all_heads || (!is_query && slot < 0)) continue;
    const DType type = is_query ? args.q.dtype : layer.cache_dtype;
    const float factor = 1 / (is_query ? args.cache.q_scale : is_value ? args.cache.v_scale : args.cache.k_scale);
    std::byte* to =
        is_query ? static_cast<std::byte*>(args.q.data) + (token * layer.heads + head) * layer.head_size * size_of(type)
                 : pages.key(slot >> pages.block_shift, kv_head, static_cast<int>(slot));
    if (is_value) to += pages.values_offset;
    store_any(to, piece, type, x.low, factor);
    store_any(to, piece + pieces, type, x.high, factor);
  }
}

}  // namespace

void launch(const RopeStoreArgs& args, bool inputs_done, cudaStream_t stream) {
  const AttentionDesc& layer = args.layer;
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(layer.head_size / (2 * kVec))));
  const int64_t work = int64_t{layer.heads + 2 * layer.kv_heads} * lanes;
  const int64_t block_tokens = std::clamp<int64_t>(ceil_div(args.qkv.rows, 256), 1, kMostTokens);
  const int64_t runs = ceil_div(work, kMostThreads);
  const Grid grid{dim3(ceil_div(args.qkv.rows, block_tokens), runs), round_up(ceil_div(work, runs), kWarp), 0,
                  kStartsEarly && inputs_done};
  const auto kernel = args.rotated != 0 ? rope_store_kernel<true> : rope_store_kernel<false>;
  run("launching rope_store", kernel, grid, stream, args, Pages(layer, args.cache.pages),
      std::countr_zero(static_cast<unsigned>(lanes)), static_cast<int>(block_tokens));
}

}  // namespace quire::cuda::QUIRE_TIER
