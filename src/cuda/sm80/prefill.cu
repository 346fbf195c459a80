// Attention for many rows, which the tensor cores bound. Each warp takes some rows, and all share the keys.
#include "cuda/sm80/tile.cuh"

namespace quire::cuda::sm80 {
namespace {

// Shared memory: the queries, which registers have no room for, then two stages of keys and values.
template <class V>
struct Layout {
  static constexpr int kTiles = V::kHeadSize > 128 ? 1 : 2;  // of 16 rows, for a warp
  static constexpr int kThreads = kPrefillRows / 16 / kTiles * kWarp;
  // In a stage; warp w fetches the w-th.
  static constexpr int kRuns = V::kHeadSize > 128 ? 512 / V::kTokenBytes : V::kHeadSize > 64 ? 3 : 4;
  static constexpr int kStageBytes = kRuns * V::kRunBytes;
  static constexpr int kQueryBytes = kPrefillRows * V::kHeadSize * 2;
  static constexpr int kBytes = kQueryBytes + 2 * kStageBytes;
};

template <class V>
__global__ void __launch_bounds__(Layout<V>::kThreads, 256 / Layout<V>::kThreads)
    prefill_kernel(const __grid_constant__ AttendParams params) {
  using L = Layout<V>;
  constexpr int kTiles = L::kTiles;
  constexpr int kWarpRows = 16 * kTiles;
  constexpr int kStageKeys = L::kRuns * kRunKeys;
  static_assert(kPrefillKeys % kStageKeys == 0);
  extern __shared__ uint4 shared[];
  if (blockIdx.x >= Task::prefill_count(params)) return;
  const Task task = Task::prefill(params, blockIdx.x);
  const int warp = threadIdx.x / kWarp;
  const int first_row = warp * kWarpRows;

  const auto stage = [&](int round) { return shared_address(shared) + L::kQueryBytes + round % 2 * L::kStageBytes; };
  const auto first_key = [&](int round) { return task.item.first_key + round * kStageKeys; };
  const auto fetch = [&](int round) {
    if (warp < L::kRuns) fetch_run<V>(task, first_key(round) + warp * kRunKeys, stage(round) + warp * V::kRunBytes);
    commit_copies();
  };
  fetch(0);

  // A thread reads back only the operands that it stored.
  const auto query = [&](int tile, int step) -> uint4& {
    return shared[(tile * V::kSteps + step) * L::kThreads + threadIdx.x];
  };
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    uint4 queries[V::kSteps];
    load_queries<V>(task, first_row + 16 * tile, queries);
#pragma unroll
    for (int step = 0; step < V::kSteps; ++step) query(tile, step) = queries[step];
  }

  Sums<V, kTiles> sums(task, first_row);
  const int last_key = first_row < task.item.rows ? task.position(first_row + kWarpRows - 1) : -1;
  const int rounds = ceil_div(task.item.end_key - task.item.first_key, kStageKeys);
  for (int round = 0; round < rounds; ++round) {
    await_copies<0>();
    __syncthreads();  // this stage has arrived, and all have left the other
    if (round + 1 < rounds) fetch(round + 1);
    if (first_key(round) <= last_key) sums.template add<L::kRuns>(query, stage(round), first_key(round));
  }

#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    task.write_row<4, 2 * V::kSteps>(first_row + 8 * i + threadIdx.x % kWarp / 4, sums.softmax.top(i),
                                     sums.softmax.weight(i), [&](int j) { return sums.pair(i, j); });
  }
}

}  // namespace

void launch_prefill(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream) {
  with_format(layer, [&]<class F>(F) {
    using V = Variant<F>;
    run_items<prefill_kernel<V>, Layout<V>::kThreads, Layout<V>::kBytes>(params, params.plan.max_prefill, stream);
  });
}

}  // namespace quire::cuda::sm80
