#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/attention/softmax.cuh"
#include "cuda/sm90/cache_map.cuh"
#include "cuda/sm90/ring.cuh"

// The frame of attention for many rows on Hopper. A block stays on its multiprocessor and takes task after task. One
// warpgroup produces tiles in shared memory; two consume them, 64 rows each, taking turns so that one's softmax runs
// under the other's products.
//
// A Path gives the rest: the sizes of its rings, `copy_query` for one piece of a query tile, `produce` for a task's
// keys and values, and `consume`.
namespace quire::cuda::sm90 {

inline constexpr int kConsumers = 2;
inline constexpr int kConsumerRows = kPrefillRows / kConsumers;
inline constexpr int kPrefillThreads = (1 + kConsumers) * kGroupThreads;

// Hardware barriers: one for each consumer's turn, and one within each warpgroup.
inline constexpr int kTurnBarrier = 1;
__device__ inline void sync_group() {
  sync_threads(kTurnBarrier + kConsumers + threadIdx.x / kGroupThreads, kGroupThreads);
}

// A task, as the producer hands it on with its queries.
struct Order {
  Item item;
  int kv_head;  // negative ends the kernel
};

template <class Path>
struct Tiles {
  static constexpr int kQueryBytes = kPrefillRows * Path::kQueryPieces * 16;
  static constexpr int kStagingBytes = Path::kCacheBytes / 2;
  static constexpr int kAllTileBytes =
      Path::kQuerySlots * kQueryBytes + Path::kCacheSlots * Path::kCacheBytes + Path::kStagingSlots * kStagingBytes;
  static constexpr int kBarrierBytes = (Path::kQuerySlots + Path::kCacheSlots + Path::kStagingSlots) * 16;
  static constexpr int kBytes = kAllTileBytes + kBarrierBytes + Path::kQuerySlots * sizeof(Order);

  __device__ explicit Tiles(std::byte* shared)
      : queries{shared_address(shared), shared_address(shared) + kAllTileBytes},
        cache{queries.tiles + Path::kQuerySlots * kQueryBytes, queries.barriers + Path::kQuerySlots * 16},
        staging{cache.tiles + Path::kCacheSlots * Path::kCacheBytes, cache.barriers + Path::kCacheSlots * 16},
        orders(reinterpret_cast<Order*>(shared + kAllTileBytes + kBarrierBytes)) {}

  __device__ Order& order(uint32_t count) const { return orders[count % Path::kQuerySlots]; }

  Ring<Path::kQuerySlots, kQueryBytes> queries;
  Ring<Path::kCacheSlots, Path::kCacheBytes> cache;
  Ring<Path::kStagingSlots, kStagingBytes> staging;  // the producer's own; only `full` is used
  Order* orders;
};

// One consuming warpgroup.
template <class Path>
struct Consumer {
  __device__ void await_turn() const { sync_threads(kTurnBarrier + number, kConsumers * kGroupThreads); }
  __device__ void pass_turn() const { arrive_threads(kTurnBarrier + 1 - number, kConsumers * kGroupThreads); }

  __device__ int first_row() const { return number * kConsumerRows + threadIdx.x % kGroupThreads / kWarp * 16; }
  // Returns the descriptor of this warpgroup's queries, once `convert` has been applied to each piece if `needed`.
  template <class Convert>
  __device__ uint64_t take_queries(bool needed, Convert convert) const {
    const uint32_t tile = tiles.queries.tile(tasks_done) + place<kPrefillRows>(number * kConsumerRows, 0);
    if (needed) {
#pragma unroll
      for (int i = 0; i < Path::kQueryPieces / 2; ++i) {
        const uint32_t piece = tile + place<kPrefillRows>(i % 4 * 16, i / 4 * 8) + threadIdx.x % kGroupThreads * 16;
        store_shared(piece, convert(load_shared<uint4>(piece)));
      }
    }
    publish_shared();
    if (needed) sync_group();
    return describe(tile, 0);
  }
  // Every thread has read the Order, so every thread arrives.
  __device__ void release_queries() const { tiles.queries.empty(tasks_done).arrive(); }

  // `sums(half, i)` gives the i-th of a row's kCount Channels in this lane.
  template <int kCount, DType kMath, class Sums>
  __device__ void write(const Task& task, const Softmax<1, kMath>& softmax, Sums sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      task.write_row<4, kCount>(first_row() + 8 * half + threadIdx.x % kWarp / 4, softmax.top(half),
                                softmax.weight(half), [&](int i) { return sums(half, i); });
    }
  }

  __device__ void run(const AttendParams& params) {
    if (number == kConsumers - 1) pass_turn();
    for (;; ++tasks_done) {
      tiles.queries.await_full(tasks_done);
      const Order order = tiles.order(tasks_done);
      if (order.kv_head < 0) break;
      Path::consume({params, order.kv_head, order.item}, *this);
    }
    if (number == 0) await_turn();  // takes up the last pass
  }

  const Tiles<Path>& tiles;
  int number;
  uint32_t tasks_done = 0;
  uint32_t passed = 0;  // slots of the cache's ring
};

template <class Path>
struct Producer {
  // Has the copy engine fetch a tile of kKeys keys or values from `first`: each page's part of each panel.
  template <int kKeys, int kPanels>
  __device__ void copy_tile(const Task& task, int first, bool values, uint32_t to, Barrier full) const {
    const int block_tokens = 1 << task.params.pages.block_shift;
    full.arrive_expecting(kKeys * kPanels * 128);
#pragma unroll 1
    for (int row = 0; row < kKeys; row += block_tokens) {
      const int source = key_row(task, first + row) + (values ? block_tokens : 0);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_box(to + place<kKeys>(row, 8 * panel), pages, 128 * panel, source, full);
      }
    }
  }

  // The packed rows have no single stride, so threads copy them. Rows past the item's become zeros.
  __device__ static void copy_queries(const Task& task, uint32_t tile) {
    constexpr int kStride = kGroupThreads / Path::kQueryPieces;
    const AttendParams& params = task.params;
    const int group = params.plan.group;
    const int piece = threadIdx.x % Path::kQueryPieces;
    const int first_row = threadIdx.x / Path::kQueryPieces;
    // From one row to this thread's next, and what leaving the group of heads adds to that.
    const int step = (kStride / group * params.heads + kStride % group) * params.head_size;
    const int wrap = (params.heads - group) * params.head_size;
    int64_t offset = task.offset(first_row);
    int head = (task.item.first_row + first_row) % group;
#pragma unroll 4
    for (int row = first_row; row < kPrefillRows; row += kStride) {
      Path::copy_query(params, tile + place<kPrefillRows>(row, piece), offset, piece, row < task.item.rows);
      head += kStride % group;
      offset += head < group ? step : step + wrap;
      head -= head < group ? 0 : group;
    }
  }

  __device__ void run(const AttendParams& params) {
    const int tasks = Task::prefill_count(params);
    for (uint32_t count = 0;; ++count) {
      Order order{.kv_head = -1};
      if (threadIdx.x == 0) {
        // Each task that runs draws once, so the counter wraps to zero with the last.
        const int number = count == 0 ? blockIdx.x : gridDim.x + atomicInc(&params.plan.counts->taken, tasks - 1);
        if (number < tasks) {
          const Task task = Task::prefill(params, number);
          order = {task.item, task.kv_head};
        }
      }
      tiles.queries.await_empty(count);
      if (threadIdx.x == 0) tiles.order(count) = order;
      sync_group();
      order = tiles.order(count);
      const Barrier full = tiles.queries.full(count);
      if (order.kv_head < 0) return full.arrive();

      const Task task{params, order.kv_head, order.item};
      copy_queries(task, tiles.queries.tile(count));
      full.expect_copies();
      full.arrive();
      Path::produce(task, *this);
      __syncwarp();
    }
  }

  const Tiles<Path>& tiles;
  const CUtensorMap& pages;
  uint32_t passed = 0;  // slots of the cache's ring
};

template <class Path>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    prefill_kernel(const __grid_constant__ AttendParams params, const __grid_constant__ CUtensorMap pages) {
  extern __shared__ __align__(1024) std::byte shared[];
  const Tiles<Path> tiles(shared);
  if (threadIdx.x == 0) {
    constexpr int kConsumerWarps = kConsumers * kGroupThreads / kWarp;
    tiles.queries.init(kGroupThreads, kConsumers * kGroupThreads);
    tiles.cache.init(Path::kCacheArrivals, kConsumerWarps);
    if constexpr (Path::kStagingSlots > 0) tiles.staging.init(1, 1);
    publish_shared();
  }
  __syncthreads();
  await_previous();
  let_next_start();  // the decode kernel's idle blocks then come and go as the first of these end

  const int group = warp_number() / (kGroupThreads / kWarp);
  if (group == 0) {
    give_registers<Path::kProducerRegisters>();
    Producer<Path>{tiles, pages}.run(params);
  } else {
    take_registers<(504 - Path::kProducerRegisters) / kConsumers>();
    Consumer<Path>{tiles, group - 1}.run(params);
  }
}

template <class Path>
void run_prefill(const AttendParams& params, int processors, cudaStream_t stream) {
  static_assert(kPrefillKeys % Path::kKeys == 0);
  const int blocks = std::min(processors, params.plan.max_prefill * params.plan.kv_heads);
  if (blocks == 0) return;
  const CUtensorMap map = map_cache(params.pages, std::min(1 << params.pages.block_shift, int{Path::kKeys}));
  allow_shared_bytes<prefill_kernel<Path>, Tiles<Path>::kBytes>();
  run("launching attention", prefill_kernel<Path>, {dim3(blocks), kPrefillThreads, Tiles<Path>::kBytes, true}, stream,
      params, map);
}

}  // namespace quire::cuda::sm90
