// Hopper's prefill with 16-bit products. An FP8 cache or query is widened on its way to shared memory.
#include "cuda/sm90/prefill.cuh"

namespace quire::cuda::sm90 {
namespace {

// An item's keys and values pass through their ring in the order of use: K0, K1, V0, K2, V1, ...
template <class F>
struct WidePath {
  static constexpr int kKeys = F::kHeadSize > 128 ? 64 : 128;  // in a tile
  static constexpr int kPieces = F::kHeadSize / kVec;
  static constexpr int kQueryPieces = kPieces;
  static constexpr int kQuerySlots = F::kHeadSize > 128 ? 1 : 2;
  static constexpr int kCacheSlots = F::kFp8 ? 4 : 5;
  static constexpr int kStagingSlots = 0;
  static constexpr int kCacheBytes = kKeys * kPieces * 16;
  static constexpr int kCacheArrivals = F::kFp8 ? kGroupThreads : 1;
  static constexpr int kProducerRegisters = F::kFp8 ? 72 : 56;
  static constexpr int kKeyGroups = kKeys / 8;
  static constexpr int kChannelGroups = F::kHeadSize / 8;

  // FP8 queries fill half of their piece, until a consumer widens them.
  __device__ static void copy_query(const AttendParams& params, uint32_t to, int64_t offset, int piece, bool valid) {
    valid &= piece * kVec < params.head_size;
    const int64_t index = valid ? offset / kVec + piece : 0;
    params.q_type == DType::e4m3 ? copy_async<8>(to, static_cast<const uint2*>(params.q) + index, valid)
                                 : copy_async<16>(to, static_cast<const uint4*>(params.q) + index, valid);
  }

  // The i-th of a task's tiles.
  struct Source {
    __device__ static int count(const Task& task) {
      return 2 * ceil_div(task.item.end_key - task.item.first_key, kKeys);
    }
    __device__ Source(const Task& task, int i)
        : values(i == count(task) - 1 || (i > 0 && i % 2 == 0)),
          first(task.item.first_key + (values ? i - 1 : i + 1) / 2 * kKeys) {}

    bool values;
    int first;
  };

  __device__ static void produce(const Task& task, Producer<WidePath>& producer) {
    const auto& ring = producer.tiles.cache;
    if constexpr (F::kFp8) {
      widen_tiles(task, producer);
    } else if (threadIdx.x == 0) {
#pragma unroll 1
      for (int i = 0; i < Source::count(task); ++i) {
        const Source source(task, i);
        const uint32_t slot = producer.passed++;
        ring.await_empty(slot);
        producer.template copy_tile<kKeys, kPieces / 8>(task, source.first, source.values, ring.tile(slot),
                                                        ring.full(slot));
      }
    }
  }

  // FP8 goes through registers. A warp takes whole runs, and loads the next tile's as soon as it has stored this one's.
  // What lies past the sequence or the head becomes zero.
  __device__ static void widen_tiles(const Task& task, Producer<WidePath>& producer) {
    constexpr int kRuns = kKeys / kRunKeys / 4;
    constexpr int kLoadRows = kWarp / kPieces;
    constexpr int kLoads = kRunKeys / kLoadRows;
    const auto& ring = producer.tiles.cache;
    const Pages& pages = task.params.pages;
    const int piece = threadIdx.x % kPieces;
    const int first_row = threadIdx.x / kWarp * kRuns * kRunKeys + threadIdx.x % kWarp / kPieces;
    uint2 codes[kRuns][kLoads];
    const auto load = [&](Source source, int run) {
      const int first = source.first + first_row + kRunKeys * run;
      const std::byte* from = task.key(first) + ((source.values ? pages.values_offset : 0) + piece * kVec);
      const auto load_rows = [&](int token_bytes, int rows) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const auto* address = reinterpret_cast<const uint2*>(from + ptrdiff_t{i} * kLoadRows * token_bytes);
          codes[run][i] = i * kLoadRows < rows ? __ldcg(address) : uint2{};
        }
      };
      // The usual tile has constant addresses and no conditions.
      pages.token_bytes == F::kHeadSize&& source.first + kKeys <= task.item.length
          ? load_rows(F::kHeadSize, kRunKeys)
          : load_rows(pages.token_bytes, piece * kVec < pages.token_bytes ? task.item.length - first : 0);
    };
#pragma unroll
    for (int run = 0; run < kRuns; ++run) load(Source(task, 0), run);
#pragma unroll 1
    for (int next = 1; next <= Source::count(task); ++next) {
      const uint32_t slot = producer.passed++;
      ring.await_empty(slot);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          // The swizzle repeats every 8 rows. Saying so saves a register for each address.
          const int row = kRunKeys * run + i * kLoadRows;
          store_shared(ring.tile(slot) + place<kKeys>(first_row + row % 8, piece) + row / 8 * 1024,
                       widen_fp8<F::kCache>(codes[run][i]));
        }
        if (run == kRuns - 1) {
          publish_shared();
          ring.full(slot).arrive();
        }
        if (next < Source::count(task)) load(Source(task, next), run);
      }
    }
  }

  // Each round starts the next keys' scores and the last keys' values together, and weighs the former under the latter.
  __device__ static void consume(const Task& task, Consumer<WidePath>& consumer) {
    const auto& ring = consumer.tiles.cache;
    uint32_t& passed = consumer.passed;
    const DType q_type = task.params.q_type;
    const uint64_t queries =
        consumer.take_queries(q_type != F::kMath, [&](uint4 bits) { return convert_queries<F>(bits, q_type); });
    Softmax<1, F::kMath> softmax(task, consumer.first_row());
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
    ring.await_full(passed);

    for (first += kKeys; first < task.item.end_key; first += kKeys, passed += 2) {
      consumer.await_turn();
      start_scores(scores[0], queries, ring.tile(passed));
      ring.await_full(passed + 1);
      start_sums(sums[0], weights, ring.tile(passed + 1));
      consumer.pass_turn();
      await_products<1>();
      pin(scores[0]);
      ring.release(passed);
      softmax.weigh(first, scores);
      pin(scores[0]);
      // The next round's tile. Its loop stands here to keep the assembler from moving the wait below up over the
      // softmax.
      ring.await_full(passed + 2);
      await_products<0>();
      pin(sums[0]);
      pin(scores[0]);
      ring.release(passed + 1);
      softmax.rescale(sums);
      pack();
    }
    consumer.release_queries();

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
