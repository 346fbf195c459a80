// The decode kernel, with keys and values copied by the threads.
#include "cuda/attention/decode.cuh"

namespace quire::cuda::sm80 {
namespace {

template <class F>
struct Feed {
  using V = Variant<F>;
  static constexpr int kRuns = 1;
  static constexpr int kStages = V::kTokenBytes > 256 ? 1 : V::kTokenBytes > 128 ? 2 : V::kTokenBytes > 64 ? 3 : 4;

  __device__ static void fetch(const Task& task, int first, uint32_t run, int /*stage*/) {
    if (first < task.item.end_key) fetch_run<V>(task, first, run);
    commit_copies();
  }
  __device__ static void await(const Task& /*task*/, int /*first*/, uint32_t /*run*/, int /*stage*/) {
    await_copies<kStages - 1>();
  }
  __device__ static bool stream_tile(const Task& /*task*/) { return false; }
  __device__ static void end_item() {}
};

template <class F>
__global__ void __launch_bounds__(decode::kThreads, decode_blocks(F::kHeadSize))
    decode_kernel(const __grid_constant__ AttendParams params) {
  decode::work(params, Feed<F>());
}

}  // namespace

void launch_decode(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream) {
  with_format(layer, [&]<class F>(F) {
    run_items<decode_kernel<F>, decode::kThreads, decode::Layout<Feed<F>>::kBytes>(params, params.plan.max_workers,
                                                                                   stream);
  });
}

}  // namespace quire::cuda::sm80
