// Hopper's prefill with 16-bit products. An FP8 cache or query is widened on its way to shared memory.
#include "cuda/sm90/prefill.cuh"

namespace quire::cuda::sm90 {
namespace {

#ifndef X_SLOTS
#define X_SLOTS 4
#endif

// An item's keys and values pass through their ring in the order of use: K0, K1, V0, K2, V1, ...
template <class F>
struct WidePath {
  static constexpr int kKeys = F::kHeadSize > 128 ? 64 : 128;  // in a tile
  static constexpr int kPieces = F::kHeadSize / kVec;
  static constexpr int kQueryPieces = kPieces;
  static constexpr int kQuerySlots = F::kHeadSize > 128 ? 1 : 2;
  static constexpr int kCacheSlots = F::kFp8 ? 4 : X_SLOTS;
  static constexpr int kCacheBytes = kKeys * kPieces * 16;
  static constexpr int kCacheArrivals = F::kFp8 ? kGroupThreads : 1;
  static constexpr int kProducerRegisters = F::kFp8 ? 72 : 56;
  static constexpr int kKeyGroups = kKeys / 8;
  static constexpr int kChannelGroups = F::kHeadSize / 8;

  __device__ static uint4 load_query(const AttendParams& params, int64_t offset, int piece) {
    if (piece * kVec >= params.head_size) return {};
    if (params.q_type != DType::e4m3) return __ldg(static_cast<const uint4*>(params.q) + offset / kVec + piece);
    const uint2 codes = __ldg(static_cast<const uint2*>(params.q) + offset / kVec + piece);
    return {codes.x, codes.y};
  }
  __device__ static uint4 convert_query(const AttendParams& params, uint4 bits) {
    return convert_queries<F>(bits, params.q_type);
  }

  __device__ static void produce(const Task& task, Producer<WidePath>& producer) {
    if (!F::kFp8 && threadIdx.x != 0) return;
    const auto& ring = producer.tiles.cache;
    const int rounds = ceil_div(task.item.end_key - task.item.first_key, kKeys);
#pragma unroll 1
    for (int i = 0; i < 2 * rounds; ++i) {
      const bool values = i == 2 * rounds - 1 || (i > 0 && i % 2 == 0);
      const int first = task.item.first_key + (values ? (i - 1) / 2 : (i + 1) / 2) * kKeys;
      const uint32_t slot = producer.passed++;
      if constexpr (F::kFp8) {
        widen_tile(task, first, values, ring, slot);
      } else {
        ring.await_empty(slot);
        producer.template copy_tile<kKeys, kPieces / 8>(task, first, values, ring.tile(slot), ring.full(slot));
      }
    }
  }

  // FP8 goes through registers. A warp takes whole runs. What lies past the sequence or the head becomes zero.
  template <class CacheRing>
  __device__ static void widen_tile(const Task& task, int first, bool values, const CacheRing& ring, uint32_t slot) {
    constexpr int kRuns = kKeys / kRunKeys / 4;
    constexpr int kLoadRows = kWarp / kPieces;
    constexpr int kLoads = kRunKeys / kLoadRows;
    const Pages& pages = task.params.pages;
    const int piece = threadIdx.x % kPieces;
    const int first_row = threadIdx.x / kWarp * kRuns * kRunKeys + threadIdx.x % kWarp / kPieces;
    const int rows = piece * kVec < pages.token_bytes ? task.item.length - first - first_row : 0;
    uint2 codes[kRuns * kLoads];
    const auto load = [&](int token_bytes, bool whole) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const std::byte* from =
            task.key(first + first_row + kRunKeys * run) + ((values ? pages.values_offset : 0) + piece * kVec);
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const auto* address = reinterpret_cast<const uint2*>(from + ptrdiff_t{i} * kLoadRows * token_bytes);
          codes[run * kLoads + i] = whole || kRunKeys * run + i * kLoadRows < rows ? __ldcg(address) : uint2{};
        }
      }
    };
    // The usual tile has constant addresses and no conditions.
    pages.token_bytes == F::kHeadSize&& first + kKeys <= task.item.length ? load(F::kHeadSize, true)
                                                                          : load(pages.token_bytes, false);
    ring.await_empty(slot);
#pragma unroll
    for (int i = 0; i < kRuns * kLoads; ++i) {
      store_shared(ring.tile(slot) + place<kKeys>(first_row + i * kLoadRows, piece), widen_fp8<F::kCache>(codes[i]));
    }
    publish_shared();
    ring.full(slot).arrive();
  }

  // Each round starts the next keys' scores and the last keys' values together, and weighs the former under the latter.
  __device__ static void consume(const Task& task, Consumer<WidePath>& consumer) {
    const auto& ring = consumer.tiles.cache;
    uint32_t& passed = consumer.passed;
    const uint64_t queries = consumer.queries();
    Softmax<1> softmax(task, consumer.first_row());
    float sums[1][kChannelGroups][4] = {};
    float scores[1][kKeyGroups][4];
    uint4 weights[kKeyGroups / 2];
    const auto pack = [&] {
#pragma unroll
      for (int i = 0; i < kKeyGroups / 2; ++i) {
        weights[i] = pack_weights(scores[0][ptrdiff_t{2} * i], scores[0][2 * i + 1], F::kMath);
      }
    };

    int first = task.item.first_key;
    ring.await_full(passed);
    consumer.await_turn();
    start_scores(scores[0], queries, ring.tile(passed));
    consumer.pass_turn();
    await_products<0>();
    pin(scores[0]);
    ring.release(passed++);
    softmax.weigh(first, scores);
    pack();

    for (first += kKeys; first < task.item.end_key; first += kKeys, passed += 2) {
      ring.await_full(passed);
      consumer.await_turn();
      start_scores(scores[0], queries, ring.tile(passed));
#ifdef X_LATE
      softmax.rescale(sums);
#endif
      ring.await_full(passed + 1);
      start_sums(sums[0], weights, ring.tile(passed + 1));
      consumer.pass_turn();
      await_products<1>();
      pin(scores[0]);
      ring.release(passed);
      softmax.weigh(first, scores);
      await_products<0>();
      pin(sums[0]);
      pin(scores[0]);
      ring.release(passed + 1);
#ifndef X_LATE
      softmax.rescale(sums);
#endif
      pack();
    }
    consumer.release_queries();
#ifdef X_LATE
    softmax.rescale(sums);
#endif

    ring.await_full(passed);
    // The second consumer's turn comes after this.
    if (!F::kFp8 && consumer.number == 0 && first > task.item.length) {
      clear_tail(ring.tile(passed), task.item.length - (first - kKeys));
    }
    consumer.await_turn();
    start_sums(sums[0], weights, ring.tile(passed));
    consumer.pass_turn();
    await_products<0>();
    pin(sums[0]);
    ring.release(passed++);

    consumer.template write<kChannelGroups>(task, softmax, [&](int half, int i) {
      return Channels<2>{8 * i + 2 * static_cast<int>(threadIdx.x % 4),
                         {sums[0][i][ptrdiff_t{2} * half], sums[0][i][2 * half + 1]}};
    });
  }

  __device__ static void start_scores(float (&scores)[kKeyGroups][4], uint64_t queries, uint32_t keys) {
    const uint64_t b = describe(keys, 0);
    begin_products();
#pragma unroll
    for (int step = 0; step < F::kHeadSize / 16; ++step) {
      multiply<F::kMath>(scores, queries + place<kPrefillRows>(0, 2 * step) / 16, b + place<kKeys>(0, 2 * step) / 16,
                         step > 0);
    }
    commit_products();
  }

  __device__ static void start_sums(float (&sums)[kChannelGroups][4], const uint4 (&weights)[kKeyGroups / 2],
                                    uint32_t values) {
    constexpr int kAtOnce = kChannelGroups < 16 ? kChannelGroups : 16;
    const uint64_t b = describe(values, place<kKeys>(0, 8));
    pin(sums);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int group = 0; group < kChannelGroups; group += kAtOnce) {
        multiply<F::kMath>(reinterpret_cast<float(&)[kAtOnce][4]>(sums[group]), weights[step],
                           b + place<kKeys>(16 * step, group) / 16, true);
      }
    }
    commit_products();
  }

  // Whole pages are fetched, and slots past the sequence's end may hold NaN, which a weight of zero would not remove.
  __device__ static void clear_tail(uint32_t values, int first_row) {
    for (int i = first_row * kPieces + threadIdx.x % kGroupThreads; i < kKeys * kPieces; i += kGroupThreads) {
      store_shared(values + place<kKeys>(i / kPieces, i % kPieces), {});
    }
    publish_shared();
    sync_group();
  }
};

}  // namespace

void launch_prefill(const AttentionDesc& layer, const AttendParams& params, int processors, cudaStream_t stream) {
  with_format(layer, [&]<class F>(F) { run_prefill<WidePath<F>>(params, processors, stream); });
}

}  // namespace quire::cuda::sm90
