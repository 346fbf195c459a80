#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/attention/softmax.cuh"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/tensor_map.h"

// The frame of attention for many rows on Hopper. A block stays on its multiprocessor and takes task after task. One
// warpgroup produces tiles in shared memory; two consume them, 64 rows each, taking turns so that one's softmax runs
// under the other's products.
//
// A Path gives the rest: the sizes of its two rings, `load_query` and `convert_query` for 16 bytes of a query tile,
// `produce` for a task's keys and values, and `consume`.
namespace quire::cuda::sm90 {

inline constexpr int kConsumers = 2;
inline constexpr int kConsumerRows = kPrefillRows / kConsumers;
inline constexpr int kPrefillThreads = (1 + kConsumers) * kGroupThreads;

// A tile is a panel for each 128 bytes of its width, swizzled. This is where a row's `piece`th 16 bytes lie.
template <int kRows>
__device__ uint32_t place(int row, int piece) {
  return piece / 8 * (kRows * 128) + row * 128 + ((piece ^ row) & 7) * 16;
}

// Hardware barriers: one for each consumer's turn, and one within each warpgroup.
inline constexpr int kTurnBarrier = 1;
__device__ inline void sync_group() {
  sync_threads(kTurnBarrier + kConsumers + threadIdx.x / kGroupThreads, kGroupThreads);
}

template <class Path>
struct Tiles {
  static constexpr int kQueryBytes = kPrefillRows * Path::kQueryPieces * 16;
  static constexpr int kAllTileBytes = Path::kQuerySlots * kQueryBytes + Path::kCacheSlots * Path::kCacheBytes;
  static constexpr int kBarrierBytes = (Path::kQuerySlots + Path::kCacheSlots) * 16;
  static constexpr int kBytes = kAllTileBytes + kBarrierBytes + Path::kQuerySlots * sizeof(int);

  __device__ explicit Tiles(std::byte* shared)
      : queries{shared_address(shared), shared_address(shared) + kAllTileBytes},
        cache{queries.tiles + Path::kQuerySlots * kQueryBytes, queries.barriers + Path::kQuerySlots * 16},
        tasks(reinterpret_cast<int*>(shared + kAllTileBytes + kBarrierBytes)) {}

  // The number of the task whose queries these are; one past the last task ends the kernel.
  __device__ int& task(uint32_t count) const { return tasks[count % Path::kQuerySlots]; }

  Ring<Path::kQuerySlots, kQueryBytes> queries;
  Ring<Path::kCacheSlots, Path::kCacheBytes> cache;
  int* tasks;
};

// One consuming warpgroup.
template <class Path>
struct Consumer {
  __device__ void await_turn() const { sync_threads(kTurnBarrier + number, kConsumers * kGroupThreads); }
  __device__ void pass_turn() const { arrive_threads(kTurnBarrier + 1 - number, kConsumers * kGroupThreads); }

  __device__ int first_row() const { return number * kConsumerRows + threadIdx.x % kGroupThreads / kWarp * 16; }
  __device__ uint64_t queries() const {
    return describe(tiles.queries.tile(tasks_done) + place<kPrefillRows>(number * kConsumerRows, 0), 0);
  }
  __device__ void release_queries() const { tiles.queries.release(tasks_done); }

  // `sums(half, i)` gives the i-th of a row's kCount Channels in this lane.
  template <int kCount, class Sums>
  __device__ void write(const Task& task, const Softmax<1>& softmax, Sums sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      task.write_row<4, kCount>(first_row() + 8 * half + threadIdx.x % kWarp / 4, softmax.top(half),
                                softmax.weight(half), [&](int i) { return sums(half, i); });
    }
  }

  __device__ void run(const AttendParams& params) {
    const int tasks = Task::prefill_count(params);
    if (number == kConsumers - 1) pass_turn();
    for (;; ++tasks_done) {
      tiles.queries.await_full(tasks_done);
      const int task = tiles.task(tasks_done);
      if (task >= tasks) break;
      Path::consume(Task::prefill(params, task), *this);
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
      const int slab = task.block(first + row) * task.params.plan.kv_heads + task.kv_head;
      const int source = (2 * slab + (values ? 1 : 0)) * block_tokens + ((first + row) & (block_tokens - 1));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_box(to + place<kKeys>(row, 8 * panel), pages, 128 * panel, source, full);
      }
    }
  }

  // The packed rows have no single stride, so threads copy them. Rows past the item's repeat its last.
  __device__ static void copy_queries(const Task& task, uint32_t tile) {
    constexpr int kStride = kGroupThreads / Path::kQueryPieces;
    constexpr int kBatch = 4;
    const int piece = threadIdx.x % Path::kQueryPieces;
#pragma unroll 1
    for (int row = threadIdx.x / Path::kQueryPieces; row < kPrefillRows; row += kBatch * kStride) {
      uint4 q[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        q[i] = Path::load_query(task.params, task.offset(min(row + i * kStride, task.item.rows - 1)), piece);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        store_shared(tile + place<kPrefillRows>(row + i * kStride, piece), Path::convert_query(task.params, q[i]));
      }
    }
    publish_shared();
  }

  __device__ void run(const AttendParams& params) {
    const int tasks = Task::prefill_count(params);
    for (uint32_t count = 0;; ++count) {
      tiles.queries.await_empty(count);
      if (threadIdx.x == 0) {
        // Each task that runs draws once, so the counter wraps to zero with the last.
        tiles.task(count) = count == 0 ? blockIdx.x : gridDim.x + atomicInc(&params.plan.counts->taken, tasks - 1);
      }
      sync_group();
      const int number = tiles.task(count);
      if (number >= tasks) return tiles.queries.full(count).arrive();

      const Task task = Task::prefill(params, number);
      copy_queries(task, tiles.queries.tile(count));
      tiles.queries.full(count).arrive();
      Path::produce(task, *this);
      __syncwarp();
    }
  }

  const Tiles<Path>& tiles;
  // The cache as one tall matrix with a row for each key or value.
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
    tiles.queries.init(kGroupThreads, kConsumerWarps);
    tiles.cache.init(Path::kCacheArrivals, kConsumerWarps);
    publish_shared();
  }
  __syncthreads();

  // The shuffle tells the compiler that a warp agrees on it.
  const int group = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kGroupThreads, 0);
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
  const int blocks = std::min(processors, params.plan.max_prefill * params.plan.kv_heads);
  if (blocks == 0) return;
  const Pages& pages = params.pages;
  // A pass of padding alone may come without a cache.
  const CUtensorMap map = pages.base ? map_matrix(pages.base, INT32_MAX, pages.token_bytes,
                                                  std::min(1 << pages.block_shift, int{Path::kKeys}))
                                     : CUtensorMap{};
  allow_shared_bytes<prefill_kernel<Path>, Tiles<Path>::kBytes>();
  run("launching attention", prefill_kernel<Path>, {dim3(blocks), kPrefillThreads, Tiles<Path>::kBytes}, stream, params,
      map);
}

}  // namespace quire::cuda::sm90
