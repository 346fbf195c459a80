// The decode kernel, with keys and values brought by the copy engine.
#include "cuda/attention/decode.cuh"
#include "cuda/sm90/cache_map.cuh"
#include "cuda/sm90/decode_tile.cuh"
#include "cuda/sm90/ptx.cuh"

namespace quire::cuda::sm90 {
namespace {

// Each warp has a barrier for each of its stages.
template <class F>
class Feed {
 public:
  using V = sm80::Variant<F, true>;
  static constexpr int kRuns = V::kPanels > 1 ? 1 : 2;  // short rows come in pairs of runs, which share a softmax
  static constexpr int kStages = V::kPanels > 2 ? 1 : 2;

  __device__ explicit Feed(const CUtensorMap& cache) : cache_(cache) {
    __shared__ uint64_t barriers[decode::kWarps][kStages];
    barriers_ = shared_address(barriers[warp_number()]);
    if (threadIdx.x % kWarp == 0) {
      prefetch_map(cache);
      for (int stage = 0; stage < kStages; ++stage) barrier(stage).init(1);
      publish_shared();
    }
    __syncwarp();
  }

  template <int kCount = kRuns>
  __device__ void fetch(const Task& task, int first, uint32_t to, int stage) const {
    if (first >= task.item.end_key) return;
    const int runs = min(kCount, ceil_div(task.item.end_key - first, kRunKeys));
    const int own_row = key_row(task, first + threadIdx.x % kCount * kRunKeys);
    int rows[kCount];
#pragma unroll
    for (int run = 0; run < kCount; ++run) rows[run] = __shfl_sync(kAllLanes, own_row, run);
    if (elect_one()) {
      barrier(stage).arrive_expecting(runs * V::kRunBytes);
#pragma unroll
      for (int i = 0; i < kCount * 2 * V::kPanels; ++i) {
        const int run = i / (2 * V::kPanels);
        const int row = rows[run] + (i / V::kPanels % 2 << task.params.pages.block_shift);
        if (run == 0 || run < runs)
          stream_box(to + i * V::kPanelBytes, cache_, i % V::kPanels * 128, row, barrier(stage));
      }
    }
    __syncwarp();
  }

  template <int kCount = kRuns>
  __device__ void await(const Task& task, int first, uint32_t runs, int stage) {
    const int keys = task.item.end_key - first;
    if (keys <= 0) return;
    barrier(stage).wait(parities_ >> stage & 1);
    parities_ ^= 1U << stage;
    // Slots past the sequence's end may hold NaN, which a weight of zero would not remove.
    if (keys >= kCount * kRunKeys) return;
#pragma unroll 1
    for (int key = keys + threadIdx.x % kWarp / 8; key < kCount * kRunKeys; key += kWarp / 8) {
      const uint32_t value = runs + key / kRunKeys * V::kRunBytes + V::kValuesOffset + key % kRunKeys * V::kPitch;
#pragma unroll
      for (int panel = 0; panel < V::kPanels; ++panel)
        store_shared(value + panel * V::kPanelBytes + threadIdx.x % 8 * 16, {});
    }
  }

  __device__ bool stream_tile(const decode::MixedTask& task) {
    constexpr bool kWidens = F::kFp8 && F::kHeadSize == 128;
    if constexpr (kWidens) WideTile<Feed>::stream(task, *this);
    return kWidens;
  }

  __device__ static void end_item() { publish_shared(); }

 private:
  __device__ Barrier barrier(int stage) const { return {barriers_ + 8 * stage}; }

  const CUtensorMap& cache_;
  uint32_t barriers_;
  uint32_t parities_ = 0;  // a bit for each stage
};

template <class F>
__global__ void __launch_bounds__(decode::kThreads, decode_blocks(F::kHeadSize))
    decode_kernel(const __grid_constant__ AttendParams params, const __grid_constant__ CUtensorMap cache) {
  decode::work(params, Feed<F>(cache));
}

}  // namespace

void launch_decode(const AttentionDesc& layer, const AttendParams& params, bool early, cudaStream_t stream) {
  with_format(layer, [&]<class F>(F) {
    constexpr int kBytes = decode::Layout<Feed<F>>::kBytes;
    allow_shared_bytes<decode_kernel<F>, kBytes>();
    const Grid grid{dim3(params.plan.max_workers * params.plan.kv_heads), decode::kThreads, kBytes, early};
    run("launching attention", decode_kernel<F>, grid, stream, params, map_cache(params.pages, kRunKeys));
  });
}

}  // namespace quire::cuda::sm90
