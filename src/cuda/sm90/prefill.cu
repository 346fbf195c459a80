// Attention for many rows on Hopper. A block stays on its multiprocessor and takes task after task. One warpgroup
// produces tiles; two consume them, 64 rows each, taking turns at the tensor cores so that one's softmax runs under the
// other's products.
#include <cudaTypedefs.h>

#include <algorithm>

#include "cuda/attention/softmax.cuh"
#include "cuda/sm90/tiles.cuh"

namespace quire::cuda::sm90 {
namespace {

constexpr int kConsumers = 2;
constexpr int kThreads = (1 + kConsumers) * kGroupThreads;
constexpr int kConsumerRows = kTileRows / kConsumers;

// Hardware barriers: one for each consumer's turn, and one within each warpgroup.
constexpr int kTurnBarrier = 1;
constexpr int kGroupBarrier = kTurnBarrier + kConsumers;

__device__ int task_count(const AttendParams& params) { return params.plan.counts->prefill * params.kv_heads; }
__device__ void sync_group() { sync_threads(kGroupBarrier + threadIdx.x / kGroupThreads, kGroupThreads); }

template <class F>
class Producer {
 public:
  __device__ Producer(const AttendParams& params, const CUtensorMap& pages, const Tiles<F>& tiles)
      : params_(params), pages_(pages), tiles_(tiles) {}

  __device__ void run() {
    const int tasks = task_count(params_);
    for (uint32_t count = 0;; ++count) {
      tiles_.queries.await_empty(count);
      if (threadIdx.x == 0) {
        // Each task that runs draws once, so the counter wraps to zero with the last.
        tiles_.task(count) = count == 0 ? blockIdx.x : gridDim.x + atomicInc(&params_.plan.counts->taken, tasks - 1);
      }
      sync_group();
      const int number = tiles_.task(count);
      if (number >= tasks) return tiles_.queries.full(count).arrive();

      const Task task(params_, params_.plan.prefill, number);
      copy_queries(task, tiles_.queries.tile(count));
      tiles_.queries.full(count).arrive();
      if (F::kFp8 || threadIdx.x == 0) {
        const int rounds = ceil_div(task.item.end_key, kTileRows);
#pragma unroll 1
        for (int i = 0; i < 2 * rounds; ++i) {
          const bool values = i == 2 * rounds - 1 || (i > 0 && i % 2 == 0);
          const int first = (values ? (i - 1) / 2 : (i + 1) / 2) * kTileRows;
          const int offset = values ? params_.pages.values_offset : 0;
          F::kFp8 ? widen_tile(task, first, offset) : copy_tile(task, first, offset);
          ++passed_;
        }
      }
      __syncwarp();
    }
  }

 private:
  // The packed rows have no single stride, so threads copy them. Rows past the item's repeat its last.
  __device__ void copy_queries(const Task& task, uint32_t tile) const {
    constexpr int kPieces = F::kHeadSize / kVec;
    constexpr int kStride = kGroupThreads / kPieces;
    constexpr int kBatch = 4;
    const int piece = threadIdx.x % kPieces;
#pragma unroll 1
    for (int row = threadIdx.x / kPieces; row < kTileRows; row += kBatch * kStride) {
      uint4 q[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        q[i] = __ldg(static_cast<const uint4*>(params_.q) +
                     task.offset(min(row + i * kStride, task.item.rows - 1)) / kVec + piece);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        store_shared(tile + place(row + i * kStride, piece),
                     F::kFp8 && params_.q_type == DType::bf16 ? bf16_to_f16(q[i]) : q[i]);
      }
    }
    publish_shared();
  }

  // One thread has the copy engine fetch each page's part of each panel.
  __device__ void copy_tile(const Task& task, int first, int offset) const {
    const Barrier full = tiles_.cache.full(passed_);
    tiles_.cache.await_empty(passed_);
    full.arrive_expecting(Tiles<F>::kTileBytes);
#pragma unroll 1
    for (int row = 0; row < kTileRows; row += 1 << params_.pages.block_shift) {
      const auto source = static_cast<int>((task.key(first + row) + offset - params_.pages.base) / (2 * F::kHeadSize));
#pragma unroll
      for (int channel = 0; channel < F::kHeadSize; channel += kPanelChannels) {
        copy_box(tiles_.cache.tile(passed_) + place(row, channel / kVec), pages_, channel, source, full);
      }
    }
  }

  // FP8 goes through registers, to be widened. A warp takes two runs of 16 keys, each of which lies in one page.
  __device__ void widen_tile(const Task& task, int first, int offset) const {
    constexpr int kPieces = F::kHeadSize / kVec;
    constexpr int kLoads = 16 * kPieces / kWarp;
    const int lane = threadIdx.x % kWarp;
    const int first_row = threadIdx.x / kWarp * 32;
    uint2 codes[2][kLoads];
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto* from = reinterpret_cast<const uint2*>(task.key(first + first_row + 16 * run) + offset) + lane;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) codes[run][i] = __ldcg(from + ptrdiff_t{i} * kWarp);
    }
    tiles_.cache.await_empty(passed_);
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      const uint2 low = widen_e4m3(codes[i / kLoads][i % kLoads].x);
      const uint2 high = widen_e4m3(codes[i / kLoads][i % kLoads].y);
      const int row = first_row + i * (kWarp / kPieces) + lane / kPieces;
      store_shared(tiles_.cache.tile(passed_) + place(row, lane % kPieces), {low.x, low.y, high.x, high.y});
    }
    publish_shared();
    tiles_.cache.full(passed_).arrive();
  }

  const AttendParams& params_;
  const CUtensorMap& pages_;
  const Tiles<F>& tiles_;
  uint32_t passed_ = 0;  // tiles of the cache
};

template <class F>
class Consumer {
 public:
  __device__ Consumer(const AttendParams& params, const Tiles<F>& tiles, int number)
      : params_(params), tiles_(tiles), number_(number) {}

  __device__ void run() {
    const int tasks = task_count(params_);
    if (number_ == kConsumers - 1) pass_turn();
    for (uint32_t count = 0;; ++count) {
      tiles_.queries.await_full(count);
      const int number = tiles_.task(count);
      if (number >= tasks) break;
      attend(Task(params_, params_.plan.prefill, number), count);
    }
    if (number_ == 0) await_turn();  // takes up the last pass
  }

 private:
  static constexpr int kKeyGroups = kTileRows / 8;
  static constexpr int kChannelGroups = F::kHeadSize / 8;

  __device__ void await_turn() const { sync_threads(kTurnBarrier + number_, kConsumers * kGroupThreads); }
  __device__ void pass_turn() const { arrive_threads(kTurnBarrier + 1 - number_, kConsumers * kGroupThreads); }

  // Each round starts the next keys' scores and the last keys' values together, and weighs the former under the latter.
  __device__ void attend(const Task& task, uint32_t count) {
    const int first_row = number_ * kConsumerRows + threadIdx.x % kGroupThreads / kWarp * 16;
    const uint32_t queries = tiles_.queries.tile(count) + place(number_ * kConsumerRows, 0);
    Softmax<1> softmax(task, first_row);
    float sums[1][kChannelGroups][4] = {};
    float scores[1][kKeyGroups][4];
    uint4 weights[kKeyGroups / 2];
    const auto pack = [&] {
#pragma unroll
      for (int i = 0; i < kKeyGroups / 2; ++i)
        weights[i] = pack_weights(scores[0][ptrdiff_t{2} * i], scores[0][2 * i + 1], F::kMath);
    };

    tiles_.cache.await_full(passed_);
    await_turn();
    start_scores(scores[0], queries, tiles_.cache.tile(passed_));
    pass_turn();
    await_products<0>();
    pin(scores[0]);
    tiles_.cache.release(passed_++);
    softmax.weigh(0, scores);
    pack();

    int first = kTileRows;
    for (; first < task.item.end_key; first += kTileRows, passed_ += 2) {
      tiles_.cache.await_full(passed_);
      await_turn();
      start_scores(scores[0], queries, tiles_.cache.tile(passed_));
      tiles_.cache.await_full(passed_ + 1);
      start_sums(sums[0], weights, tiles_.cache.tile(passed_ + 1));
      pass_turn();
      await_products<1>();
      pin(scores[0]);
      tiles_.cache.release(passed_);
      softmax.weigh(first, scores);
      await_products<0>();
      pin(sums[0]);
      pin(scores[0]);
      tiles_.cache.release(passed_ + 1);
      softmax.rescale(sums);
      pack();
    }
    tiles_.queries.release(count);

    tiles_.cache.await_full(passed_);
    if (first > task.item.length) clear_tail(tiles_.cache.tile(passed_), task.item.length - (first - kTileRows));
    start_sums(sums[0], weights, tiles_.cache.tile(passed_));
    await_products<0>();
    pin(sums[0]);
    tiles_.cache.release(passed_++);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = params_.out_scale / softmax.weight(half);
      const int row = first_row + 8 * half + threadIdx.x % kWarp / 4;
      if (row >= task.item.rows) continue;
      const int64_t offset = task.offset(row) + int64_t{2} * (threadIdx.x % 4);
#pragma unroll
      for (int i = 0; i < kChannelGroups; ++i) {
        task.write_pair(offset + int64_t{8} * i, sums[0][i][2 * half] * factor, sums[0][i][2 * half + 1] * factor);
      }
    }
  }

  static __device__ void start_scores(float (&scores)[kKeyGroups][4], uint32_t queries, uint32_t keys) {
    const uint64_t a = describe(queries, 0);
    const uint64_t b = describe(keys, 0);
    begin_products();
#pragma unroll
    for (int step = 0; step < F::kHeadSize / 16; ++step) {
      const uint32_t offset = place(0, 2 * step) / 16;
      multiply_transposed<F::kMath>(scores, a + offset, b + offset, step > 0);
    }
    commit_products();
  }

  static __device__ void start_sums(float (&sums)[kChannelGroups][4], const uint4 (&weights)[kKeyGroups / 2],
                                    uint32_t values) {
    const uint64_t b = describe(values, kPanelBytes);
    pin(sums);
    begin_products();
#pragma unroll
    for (int step = 0; step < kTileRows / 16; ++step)
      multiply_add<F::kMath>(sums, weights[step], b + place(16 * step, 0) / 16);
    commit_products();
  }

  // Whole pages are fetched, and slots past the sequence's end may hold NaN, which a weight of zero would not remove.
  // Both consumers write the same zeros, so that neither waits for the other.
  static __device__ void clear_tail(uint32_t values, int first_row) {
    constexpr int kPieces = F::kHeadSize / kVec;
    for (int i = first_row * kPieces + threadIdx.x % kGroupThreads; i < kTileRows * kPieces; i += kGroupThreads) {
      store_shared(values + place(i / kPieces, i % kPieces), {});
    }
    publish_shared();
    sync_group();
  }

  const AttendParams& params_;
  const Tiles<F>& tiles_;
  int number_;
  uint32_t passed_ = 0;  // tiles of the cache
};

template <class F>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_kernel(const __grid_constant__ AttendParams params, const __grid_constant__ CUtensorMap pages) {
  extern __shared__ __align__(1024) std::byte shared[];
  const Tiles<F> tiles(shared);
  if (threadIdx.x == 0) {
    constexpr int kConsumerWarps = kConsumers * kGroupThreads / kWarp;
    tiles.queries.init(kGroupThreads, kConsumerWarps);
    tiles.cache.init(F::kFp8 ? kGroupThreads : 1, kConsumerWarps);
    publish_shared();
  }
  __syncthreads();

  // The shuffle tells the compiler that a warp agrees on it.
  const int group = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kGroupThreads, 0);
  if (group == 0) {
    give_registers<72>();
    Producer<F>(params, pages, tiles).run();
  } else {
    take_registers<216>();
    Consumer<F>(params, tiles, group - 1).run();
  }
}

// A 16-bit cache as one tall matrix with a row for each key or value. A box is one page's part of a panel.
CUtensorMap map_pages(const AttentionDesc& layer, void* base) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "opening the driver");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t size[] = {static_cast<cuuint64_t>(layer.head_size), INT32_MAX};
  const cuuint64_t row_bytes = 2 * size[0];
  const cuuint32_t box[] = {kPanelChannels, static_cast<cuuint32_t>(layer.block_tokens)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, base, size, &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(static_cast<cudaError_t>(status), "describing the cache to the copy engine");
  return map;
}

}  // namespace

void launch_prefill(const AttentionDesc& layer, const AttendParams& params, int processors, cudaStream_t stream) {
  const int blocks = std::min(processors, params.plan.max_prefill * params.kv_heads);
  if (blocks == 0) return;
  with_format(layer, [&]<class F>(F) {
    // A pass of padding alone may come without a cache.
    const CUtensorMap pages = F::kFp8 || !params.pages.base ? CUtensorMap{} : map_pages(layer, params.pages.base);
    allow_shared_bytes<prefill_kernel<F>, Tiles<F>::kBytes>();
    run("launching attention", prefill_kernel<F>, {dim3(blocks), kThreads, Tiles<F>::kBytes}, stream, params, pages);
  });
}

}  // namespace quire::cuda::sm90
