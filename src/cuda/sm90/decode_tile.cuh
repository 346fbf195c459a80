#pragma once

#include <cstdint>

#include "cuda/attention/decode.cuh"
#include "cuda/sm90/ptx.cuh"

namespace quire::cuda::sm90 {

// The decode kernel's way with a tile of up to 64 rows and an FP8 cache. In registers each of the four warps would
// widen every key. Here each widens one run of four into shared memory, and they multiply as a warpgroup. The other
// blocks of the multiprocessor fill the pauses.
template <class Feed>
class WideTile {
 public:
  __device__ static void stream(const decode::MixedTask& task, Feed& feed) {
    const int warp = warp_number();
    const uint32_t queries = shared_address(decode::Layout<Feed>::ring(0));
    const uint32_t keys = queries + kTileBytes;
    const uint32_t values = keys + kTileBytes;
    const uint32_t run = values + kTileBytes + warp * V::kRunBytes;
    feed.template fetch<1>(task, task.item.first_key + warp * kRunKeys, run, 0);
    store_queries(task, queries);

    Softmax<1, DType::f16> softmax(task, 16 * warp);
    float sums[1][kChannelGroups][4] = {};
#pragma unroll 1
    for (int first = task.item.first_key; first < task.item.end_key; first += kKeys) {
      const int own = first + warp * kRunKeys;
      const bool fetched = own < task.item.end_key;
      feed.template await<1>(task, own, run, 0);
      __syncwarp();
      widen(run, keys, fetched);
      publish_shared();
      __syncthreads();  // which also means that all have finished with the last values

      float scores[1][kKeys / 8][4];
      begin_products();
#pragma unroll
      for (int step = 0; step < V::kSteps; ++step) {
        const uint32_t offset = place<kKeys>(0, 2 * step) / 16;
        multiply<DType::f16>(scores[0], describe(queries, 0) + offset, describe(keys, 0) + offset, step > 0);
      }
      commit_products();
      widen(run + V::kValuesOffset, values, fetched);
      publish_shared();
      __syncwarp();
      feed.template fetch<1>(task, own + kKeys, run, 0);
      await_products<0>();
      pin(scores[0]);

      softmax.weigh(first, scores);
      softmax.rescale(sums);
      uint4 weights[kKeys / 16];
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) {
        weights[i] = pack_weights(scores[0][ptrdiff_t{2} * i], scores[0][2 * i + 1], DType::f16);
      }
      __syncthreads();  // and this, with the keys
      pin(sums[0]);
      begin_products();
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
        multiply<DType::f16>(sums[0], weights[step],
                             describe(values, place<kKeys>(0, 8)) + place<kKeys>(16 * step, 0) / 16, true);
      }
      commit_products();
      await_products<0>();
      pin(sums[0]);
    }

    __syncthreads();
    decode::leave_partials<Feed>(task, 16 * warp, softmax, [&](int half, int i) {
      return Channels<2>{8 * i + 2 * static_cast<int>(threadIdx.x % 4),
                         {sums[0][i][ptrdiff_t{2} * half], sums[0][i][2 * half + 1]}};
    });
  }

 private:
  using V = Feed::V;
  static constexpr int kKeys = decode::kWarps * kRunKeys;
  static constexpr int kPieces = V::kHeadSize / kVec;
  static constexpr int kChannelGroups = V::kHeadSize / 8;
  static constexpr int kTileBytes = kKeys * kPieces * 16;
  static_assert(kKeys == kDecodeRows && 3 * kTileBytes + decode::kWarps * V::kRunBytes <= decode::Layout<Feed>::kBytes);

  // Rows past the item's repeat its last; padding channels are zero.
  __device__ static void store_queries(const decode::MixedTask& task, uint32_t tile) {
    constexpr int kStride = decode::kThreads / kPieces;
    const AttendParams& params = task.params;
    const int piece = threadIdx.x % kPieces;
    const int first_row = threadIdx.x / kPieces;
    uint4 bits[kDecodeRows / kStride] = {};
    if (piece * kVec < params.head_size) {
#pragma unroll
      for (int i = 0; i < kDecodeRows / kStride; ++i) {
        const int64_t index = task.offset(min(first_row + i * kStride, task.item.rows - 1)) / kVec + piece;
        if (params.q_type == DType::e4m3) {
          const uint2 codes = static_cast<const uint2*>(params.q)[index];
          bits[i] = make_uint4(codes.x, codes.y, 0, 0);
        } else {
          bits[i] = static_cast<const uint4*>(params.q)[index];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kDecodeRows / kStride; ++i) {
      store_shared(tile + place<kDecodeRows>(first_row + i * kStride, piece),
                   convert_queries<V>(bits[i], params.q_type));
    }
  }

  // A warp's run of keys or of values, into its rows of a tile. One that was not fetched may hold NaN, and gives zeros.
  __device__ static void widen(uint32_t run, uint32_t tile, bool fetched) {
    const int row = threadIdx.x % kRunKeys;
    const int tile_row = threadIdx.x / kWarp * kRunKeys + row;
#pragma unroll
    for (int i = 0; i < kPieces / 4; ++i) {
      const int piece = 2 * i + threadIdx.x % kWarp / kRunKeys;
      const uint4 codes = fetched ? load_shared<uint4>(run + place<kRunKeys>(row, piece)) : uint4{};
      store_shared(tile + place<kKeys>(tile_row, 2 * piece), widen_fp8<V::kCache>(uint2{codes.x, codes.y}));
      store_shared(tile + place<kKeys>(tile_row, 2 * piece + 1), widen_fp8<V::kCache>(uint2{codes.z, codes.w}));
    }
  }
};

}  // namespace quire::cuda::sm90
