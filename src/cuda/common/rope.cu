// QK norm, RoPE, and the cache write, in one pass over the fused projection's output.
#include "cuda/common/device.cuh"
#include "cuda/common/kernels.h"
#include "cuda/common/pages.h"

namespace quire::cuda::QUIRE_TIER {
namespace {

constexpr int kMaxPairs = 128;

// A block for each token. A thread takes kVec channels from the first half of a head and their partners from the
// second, so a head has head_size / 16 lanes: a power of two.
__global__ void __launch_bounds__(512) rope_store_kernel(RopeStoreArgs args, Pages pages) {
  __shared__ __align__(16) float cosines[kMaxPairs];
  __shared__ __align__(16) float sines[kMaxPairs];
  const AttentionDesc& layer = args.layer;
  const int64_t token = blockIdx.x;
  const int lanes = layer.head_size / (2 * kVec);
  const int all_heads = layer.heads + 2 * layer.kv_heads;
  const int piece = threadIdx.x % lanes;
  const int64_t slot = args.batch.slots[token];

  for (int first_head = 0; first_head < all_heads; first_head += blockDim.x / lanes) {
    // Spare threads repeat the last head, since the shuffles and the barrier need them.
    const int wanted = first_head + threadIdx.x / lanes;
    const int head = min(wanted, all_heads - 1);
    const int64_t from = (token * all_heads + head) * 2 * lanes + piece;
    Vec low = load(args.qkv.data, from, layer.dtype);
    Vec high = load(args.qkv.data, from + lanes, layer.dtype);

    if (first_head == 0) {  // here, so that the loads above are under way
      const auto position = static_cast<float>(args.batch.positions[token]);
      for (int i = threadIdx.x; i < layer.head_size / 2; i += blockDim.x) {
        sincosf(position * args.frequencies[i], &sines[i], &cosines[i]);
      }
      __syncthreads();
    }

    const bool is_query = head < layer.heads;
    const bool is_value = head >= layer.heads + layer.kv_heads;
    if (args.q_norm) {
      const float squares = lane_reduce(sum_of_squares(low) + sum_of_squares(high), Sum(), lanes);
      if (!is_value) {
        const float factor = rsqrtf(squares / static_cast<float>(layer.head_size) + args.eps);
        const float* weights = is_query ? args.q_norm : args.k_norm;
        const Vec low_weights = load(weights, piece);
        const Vec high_weights = load(weights, piece + lanes);
        for (int c = 0; c < kVec; ++c) {
          low[c] *= factor * low_weights[c];
          high[c] *= factor * high_weights[c];
        }
      }
    }
    if (!is_value) {
      const Vec cosine = load(cosines, piece);
      const Vec sine = load(sines, piece);
      for (int c = 0; c < kVec; ++c) {
        const float turned = low[c] * cosine[c] - high[c] * sine[c];
        high[c] = high[c] * cosine[c] + low[c] * sine[c];
        low[c] = turned;
      }
    }

    if (wanted >= all_heads) continue;
    if (is_query) {
      const int64_t to = (token * layer.heads + head) * 2 * lanes + piece;
      store(args.q.data, to, layer.dtype, low);
      store(args.q.data, to + lanes, layer.dtype, high);
    } else if (slot >= 0) {
      const int kv_head = head - layer.heads - (is_value ? layer.kv_heads : 0);
      std::byte* to = pages.key(slot >> pages.block_shift, kv_head, static_cast<int>(slot));
      if (is_value) to += pages.values_offset;
      const float factor = 1 / (is_value ? args.cache.v_scale : args.cache.k_scale);
      store(to, piece, layer.cache_dtype, low, factor);
      store(to, piece + lanes, layer.cache_dtype, high, factor);
    }
  }
}

}  // namespace

void launch(const RopeStoreArgs& args, cudaStream_t stream) {
  const AttentionDesc& layer = args.layer;
  const int64_t work = int64_t{layer.heads + 2 * layer.kv_heads} * layer.head_size / (int64_t{2} * kVec);
  run("launching rope_store", rope_store_kernel, {dim3(args.qkv.rows), threads_for(work, 512)}, stream, args,
      Pages(layer, args.cache.pages));
}

}  // namespace quire::cuda::QUIRE_TIER
