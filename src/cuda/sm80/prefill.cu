// Attention for many rows, which the tensor cores bound. Each warp takes 32 rows, and all share the keys.
#include "cuda/sm80/tile.cuh"

namespace quire::cuda::sm80 {
namespace {

constexpr int kWarpRows = kPrefillRows / kWarps;
constexpr int kTiles = kWarpRows / 16;

// Shared memory: the queries, which registers have no room for, then two stages of keys and values.
template <class V>
struct Layout {
  static constexpr int kRuns = V::kHeadSize > 64 ? 3 : 4;  // in a stage; warp w fetches the w-th
  static constexpr int kStageBytes = kRuns * V::kRunBytes;
  static constexpr int kQueryBytes = kPrefillRows * V::kHeadSize * 2;
  static constexpr int kBytes = kQueryBytes + 2 * kStageBytes;
};

template <class V>
__global__ void __launch_bounds__(kThreads, 2) prefill_kernel(const __grid_constant__ AttendParams params) {
  using L = Layout<V>;
  constexpr int kStageKeys = L::kRuns * kRunKeys;
  extern __shared__ uint4 shared[];
  const Task task(params, params.plan.prefill, blockIdx.x);
  if (task.index >= params.plan.counts->prefill) return;
  const int warp = threadIdx.x / kWarp;
  const int first_row = warp * kWarpRows;

  const auto stage = [&](int round) { return shared_address(shared) + L::kQueryBytes + round % 2 * L::kStageBytes; };
  const auto fetch = [&](int round) {
    if (warp < L::kRuns) fetch_run<V>(task, round * kStageKeys + warp * kRunKeys, stage(round) + warp * V::kRunBytes);
    commit_copies();
  };
  fetch(0);

  // A thread reads back only the operands that it stored.
  const auto query = [&](int tile, int step) -> uint4& {
    return shared[(tile * V::kSteps + step) * kThreads + threadIdx.x];
  };
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    uint4 queries[V::kSteps];
    load_queries<V>(task, first_row + 16 * tile, queries);
#pragma unroll
    for (int step = 0; step < V::kSteps; ++step) query(tile, step) = queries[step];
  }

  Sums<V, kTiles> sums(task, first_row);
  const int last_key = first_row < task.item.rows ? task.last_key(first_row + kWarpRows - 1) : -1;
  const int rounds = ceil_div(task.item.end_key, kStageKeys);
  for (int round = 0; round < rounds; ++round) {
    await_copies<0>();
    __syncthreads();  // this stage has arrived, and all have left the other
    if (round + 1 < rounds) fetch(round + 1);
    if (round * kStageKeys <= last_key) sums.template add<L::kRuns>(query, stage(round), round * kStageKeys);
  }

#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const float factor = params.out_scale / sums.softmax.weight(i);
    const int row = first_row + 8 * i + threadIdx.x % kWarp / 4;
    if (row >= task.item.rows) continue;
    const int64_t offset = task.offset(row);
#pragma unroll
    for (int j = 0; j < 2 * V::kSteps; ++j) {
      const float2 pair = sums.values(i, j / 2, j % 2);
      task.write_pair(offset + V::channel(j / 2, j % 2), pair.x * factor, pair.y * factor);
    }
  }
}

}  // namespace

void launch_prefill(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream) {
  with_format(layer, [&]<class F>(F) {
    using V = Variant<F>;
    run_items<prefill_kernel<V>, Layout<V>::kBytes>(params, params.plan.max_prefill, stream);
  });
}

}  // namespace quire::cuda::sm80
