// Hopper's prefill with FP8 products. The tensor cores keep only about 14 bits of an FP8 sum, which a long context
// would swamp, so each tile's sums start from zero there and are then added up in float32 registers.
#include "cuda/sm90/prefill.cuh"

namespace quire::cuda::sm90 {
namespace {

#ifndef X_TURN
#define X_TURN 1
#endif

// A slot of the ring is a tile of keys, then their values transposed, since an FP8 product reads both sides along the
// dimension that it sums over. Any order of keys and channels will do, so the cheapest ones are taken:
// - A run's keys lie in the order in which lanes hold their weights: 0, 1, 8, 9, 2, 3, 10, 11, ...
// - Row 32 c + w holds channel 4 w + c, so that neighbouring lanes of the producer write neighbouring rows.
template <DType kCache, bool kShortSums>
struct Fp8Path {
  static constexpr int kKeys = 128;
  static constexpr int kHeadSize = 128;
  static constexpr int kQueryPieces = kHeadSize / 16;
  static constexpr int kQuerySlots = 2;
  static constexpr int kCacheSlots = 4;
  static constexpr int kTileBytes = kKeys * kHeadSize;
  static constexpr int kCacheBytes = 2 * kTileBytes;
  static constexpr int kCacheArrivals = kGroupThreads + 1;
  static constexpr int kProducerRegisters = 88;
  static constexpr int kGroups = 16;  // of 8 keys, or channels

  __device__ static uint4 load_query(const AttendParams& params, int64_t offset, int piece) {
    return piece * 16 < params.head_size ? __ldg(static_cast<const uint4*>(params.q) + offset / 16 + piece) : uint4{};
  }
  __device__ static uint4 convert_query(const AttendParams& /*params*/, uint4 bits) { return bits; }

  // A warp takes two runs of values, and a lane four channels of them.
  __device__ static void produce(const Task& task, Producer<Fp8Path>& producer) {
    const auto& ring = producer.tiles.cache;
    const Pages& pages = task.params.pages;
    const int lane = threadIdx.x % kWarp;
    const int first_run = threadIdx.x / kWarp * 2;
#pragma unroll 1
    for (int first = task.item.first_key; first < task.item.end_key; first += kKeys) {
      const int keys = 4 * lane < pages.token_bytes ? task.item.length - first - first_run * kRunKeys : 0;
      uint32_t words[2][kRunKeys];
      const auto load = [&](int token_bytes, bool whole) {
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          const std::byte* from = task.key(first + (first_run + run) * kRunKeys) + (pages.values_offset + 4 * lane);
#pragma unroll
          for (int key = 0; key < kRunKeys; ++key) {
            const auto* address = reinterpret_cast<const uint32_t*>(from + ptrdiff_t{key} * token_bytes);
            words[run][key] = whole || run * kRunKeys + key < keys ? __ldcg(address) : 0;
          }
        }
      };
      // The usual tile has constant addresses and no conditions.
      pages.token_bytes == kHeadSize&& first + kKeys <= task.item.length ? load(kHeadSize, true)
                                                                         : load(pages.token_bytes, false);

      const uint32_t slot = producer.passed++;
      ring.await_empty(slot);
      if (threadIdx.x == 0) producer.template copy_tile<kKeys, 1>(task, first, false, ring.tile(slot), ring.full(slot));
      __syncwarp();
#pragma unroll
      for (int run = 0; run < 2; ++run) store_transposed(words[run], ring.tile(slot) + kTileBytes, first_run + run);
      publish_shared();
      ring.full(slot).arrive();
    }
  }

  __device__ static void store_transposed(const uint32_t (&words)[kRunKeys], uint32_t tile, int run) {
    uint32_t rows[4][4];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
#pragma unroll
      for (int c = 0; c < 4; c += 2) {
        const uint32_t two_channels = c == 0 ? 0x5140 : 0x7362;
        const uint32_t early = __byte_perm(words[ptrdiff_t{2} * t], words[2 * t + 1], two_channels);
        const uint32_t late = __byte_perm(words[2 * t + 8], words[2 * t + 9], two_channels);
        rows[c][t] = __byte_perm(early, late, 0x5410);
        rows[c + 1][t] = __byte_perm(early, late, 0x7632);
      }
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      store_shared(tile + place<kHeadSize>(32 * c + threadIdx.x % kWarp, run),
                   {rows[c][0], rows[c][1], rows[c][2], rows[c][3]});
    }
  }

  // The exponentials bound this path, so they are what the consumers take turns at.
  __device__ static void consume(const Task& task, Consumer<Fp8Path>& consumer) {
    const auto& ring = consumer.tiles.cache;
    const uint64_t queries = consumer.queries();
    Softmax<1> softmax(task, consumer.first_row());
    float sums[1][kGroups][4] = {};

    for (int first = task.item.first_key; first < task.item.end_key; first += kKeys) {
      const uint32_t slot = consumer.passed++;
      const uint64_t keys = describe(ring.tile(slot), 0);
      const uint64_t values = keys + kTileBytes / 16;
      float tile[1][kGroups][4];  // the scores, and later their sums
      ring.await_full(slot);
      begin_products();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        multiply_fp8<DType::e4m3, kCache>(tile[0], queries + uint64_t{2} * step, keys + uint64_t{2} * step, step > 0);
      }
      commit_products();
      if (X_TURN == 1) consumer.await_turn();
      await_products<0>();
      pin(tile[0]);

#if X_TURN == 2
      softmax.find_tops(first, tile);
      consumer.await_turn();
      pin(tile[0]);
      softmax.exponentiate(tile);
#else
      softmax.weigh(first, tile);
#endif
      uint4 weights[4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const auto four = [&](int group, int at) {
          const auto& s = tile[0];
          return __byte_perm(pack_e4m3(s[group][at], s[group][at + 1]),
                             pack_e4m3(s[group + 1][at], s[group + 1][at + 1]), 0x5410);
        };
        weights[step] = {four(4 * step, 0), four(4 * step, 2), four(4 * step + 2, 0), four(4 * step + 2, 2)};
      }
      if constexpr (kShortSums) softmax.rescale(sums);
      auto& target = kShortSums ? sums[0] : tile[0];
      pin(target);
      begin_products();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        multiply_fp8<DType::e4m3, kCache>(target, weights[step], values + uint64_t{2} * step, kShortSums || step > 0);
      }
      commit_products();
      if (X_TURN != 0) consumer.pass_turn();
      await_products<0>();
      pin(target);
      ring.release(slot);
      if constexpr (!kShortSums) {
#pragma unroll
        for (int i = 0; i < 4 * kGroups; ++i) {
          float& sum = sums[0][i / 4][i % 4];
          sum = sum * softmax.decay(i % 4 / 2) + tile[0][i / 4][i % 4];
        }
      }
    }
    consumer.release_queries();

    consumer.template write<4>(task, softmax, [&](int half, int i) {
      Channels<8> channels{32 * i + 8 * static_cast<int>(threadIdx.x % 4)};
#pragma unroll
      for (int c = 0; c < 8; ++c) channels.values[c] = sums[0][c % 4 * 4 + i][2 * half + c / 4];
      return channels;
    });
  }
};

}  // namespace

void launch_fp8_prefill(const AttentionDesc& layer, const AttendParams& params, int processors, bool short_sums,
                        cudaStream_t stream) {
  if constexpr (is_compiled(128, DType::e5m2)) {
    if (layer.cache_dtype == DType::e5m2) return run_prefill<Fp8Path<DType::e5m2, false>>(params, processors, stream);
    if (short_sums) return run_prefill<Fp8Path<DType::e4m3, true>>(params, processors, stream);
  }
  run_prefill<Fp8Path<DType::e4m3, false>>(params, processors, stream);
}

}  // namespace quire::cuda::sm90
