// Hopper's prefill with FP8 products. The tensor cores keep only about 14 bits of an FP8 sum, which a long context
// would swamp, so each tile's sums start from zero there and are then added up in float32 registers.
#include "cuda/sm90/prefill.cuh"

namespace quire::cuda::sm90 {
namespace {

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
  static constexpr int kStagingSlots = 3;  // values, before they are transposed
  static constexpr int kTileBytes = kKeys * kHeadSize;
  static constexpr int kCacheBytes = 2 * kTileBytes;
  static constexpr int kCacheArrivals = kGroupThreads + 1;
  static constexpr int kProducerRegisters = 88;
  static constexpr int kGroups = 16;  // of 8 keys, or channels

  __device__ static void copy_query(const AttendParams& params, uint32_t to, int64_t offset, int piece, bool valid) {
    valid &= piece * 16 < params.head_size;
    copy_async<16>(to, static_cast<const uint4*>(params.q) + (valid ? offset / 16 + piece : 0), valid);
  }

  // A warp takes two runs of values, and a lane four channels of them.
  __device__ static void produce(const Task& task, Producer<Fp8Path>& producer) {
    const auto& ring = producer.tiles.cache;
    const auto& staging = producer.tiles.staging;
    const int lane = threadIdx.x % kWarp;
    const int first_run = threadIdx.x / kWarp * 2;
    const auto stage = [&](int first, uint32_t slot) {
      if (threadIdx.x == 0 && first < task.item.end_key) {
        producer.template copy_tile<kKeys, 1>(task, first, true, staging.tile(slot), staging.full(slot));
      }
      __syncwarp();
    };
#pragma unroll 1
    for (int i = 0; i < kStagingSlots; ++i) stage(task.item.first_key + i * kKeys, producer.passed + i);

#pragma unroll 1
    for (int first = task.item.first_key; first < task.item.end_key; first += kKeys) {
      const uint32_t slot = producer.passed++;
      const uint32_t from = staging.tile(slot) + place<kKeys>(first_run * kRunKeys, 0) + lane % 4 * 4;
      uint32_t words[2][kRunKeys];
      staging.await_full(slot);
#pragma unroll
      for (int key = 0; key < 2 * kRunKeys; ++key) {
        words[key / kRunKeys][key % kRunKeys] = load_shared<uint32_t>(from + place<kKeys>(key, lane / 4));
      }
      // Slots past the sequence's end may hold NaN, which a weight of zero would not remove.
      if (const int keys = task.item.length - first - first_run * kRunKeys; keys < 2 * kRunKeys) {
#pragma unroll
        for (int key = 0; key < 2 * kRunKeys; ++key) {
          if (key >= keys) words[key / kRunKeys][key % kRunKeys] = 0;
        }
      }
      sync_group();
      stage(first + kStagingSlots * kKeys, slot);

      ring.await_empty(slot);
      if (threadIdx.x == kWarp)
        producer.template copy_tile<kKeys, 1>(task, first, false, ring.tile(slot), ring.full(slot));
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
    const uint64_t queries = consumer.take_queries(false, [](uint4 bits) { return bits; });
    Softmax<1, DType::e4m3> softmax(task, consumer.first_row());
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
      await_products<0>();
      pin(tile[0]);

      consumer.await_turn();
      softmax.weigh(first, tile);
      uint4 weights[4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const auto four = [&](int group, int at) {
          const auto& s = tile[0];
          return pack_e4m3(s[group][at], s[group][at + 1], s[group + 1][at], s[group + 1][at + 1]);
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
      consumer.pass_turn();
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
