#include "cuda/common/device.cuh"
#include "cuda/sm80/plan.h"

namespace quire::cuda::sm80 {
namespace {

constexpr int kMinSplitKeys = 192;  // below this, merging costs more than splitting saves
constexpr int kSplitMultiple = 64;  // one round of the decode kernel's warps
constexpr int kMaxSplitsOfOne = 64;

__device__ bool is_decode(int tokens, int group) { return tokens == 1 || tokens * group <= kDecodeRows; }

// One block, with a thread for each sequence. Items take their places in any order, which changes no result.
__global__ void __launch_bounds__(kMaxThreads) plan_kernel(Plan plan, Batch batch) {
  __shared__ Plan::Counts counts;
  __shared__ int partials;
  if (threadIdx.x == 0) counts.decode = counts.prefill = partials = 0;

  // No split is shorter than an equal share of all the keys, so there are at most `max_splits` of them.
  long long keys = 0;
  for (int seq = threadIdx.x; seq < batch.seqs; seq += blockDim.x) {
    const int tokens = batch.starts[seq + 1] - batch.starts[seq];
    if (is_decode(tokens, plan.group)) keys += 1LL * batch.lengths[seq] * ceil_div(tokens * plan.group, kDecodeRows);
  }
  const long long share = max(ceil_div(block_reduce(keys, Sum(), 0LL), plan.max_splits), 1LL * kMinSplitKeys);

  for (int seq = threadIdx.x; seq < batch.seqs; seq += blockDim.x) {
    const int tokens = batch.starts[seq + 1] - batch.starts[seq];
    if (tokens == 0) continue;
    const int length = batch.lengths[seq];
    const int rows = tokens * plan.group;
    Item item{.table_row = batch.rows[seq], .first_token = batch.starts[seq], .cached = length - tokens, .splits = 1};

    if (!is_decode(tokens, plan.group)) {
      const int tiles = ceil_div(rows, kPrefillRows);
      Item* list = plan.prefill + atomicAdd(&counts.prefill, tiles);
      for (int i = 0; i < tiles; ++i) {
        item.first_row = (tiles - 1 - i) * kPrefillRows;  // the last rows see the most keys, so they start first
        item.rows = min(kPrefillRows, rows - item.first_row);
        item.end_key = item.cached + (item.first_row + item.rows - 1) / plan.group + 1;
        list[i] = item;
      }
      continue;
    }

    const int wanted = min(max(static_cast<int>(length / share), 1), kMaxSplitsOfOne);
    const int split_keys = round_up(ceil_div(length, wanted), kSplitMultiple);
    item.splits = ceil_div(length, split_keys);
    for (item.first_row = 0; item.first_row < rows; item.first_row += kDecodeRows) {
      item.rows = min(kDecodeRows, rows - item.first_row);
      if (item.splits > 1) item.first_partial = atomicAdd(&partials, item.splits);
      Item* list = plan.decode + atomicAdd(&counts.decode, item.splits);
      for (item.split = 0; item.split < item.splits; ++item.split) {
        item.first_key = item.split * split_keys;
        item.end_key = min(length, item.first_key + split_keys);
        list[item.split] = item;
      }
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) *plan.counts = counts;
}

}  // namespace

void launch_plan(const Plan& plan, const Batch& batch, cudaStream_t stream) {
  run("launching plan_attention", plan_kernel, {dim3(1), threads_for(batch.seqs + 1)}, stream, plan, batch);
}

}  // namespace quire::cuda::sm80
