// Attention for up to 16 rows, which memory bounds. The warps deal the keys out among themselves and stream them with
// no barrier between them. Their results are merged, and then those of the sequence's splits.
#include "cuda/sm80/tile.cuh"

namespace quire::cuda::sm80 {
namespace {

// Shared memory: a ring of runs for each warp, which its Partials replace at the end.
template <class V>
struct Layout {
  static constexpr int kStages = V::kTokenBytes > 128 ? 2 : V::kTokenBytes > 64 ? 3 : 4;
  static constexpr int kWarpBytes = kStages * V::kRunBytes;
  static_assert(kWarpBytes >= kDecodeRows * sizeof(Partial));
};

// Four channels of a Partial.
struct Piece {
  __device__ void merge(const Piece& other) {
    const float higher = fmaxf(top, other.top);
    const float mine = fast_exp2(top - higher);
    const float theirs = fast_exp2(other.top - higher);
    values = {values.x * mine + other.values.x * theirs, values.y * mine + other.values.y * theirs,
              values.z * mine + other.values.z * theirs, values.w * mine + other.values.w * theirs};
    weight = weight * mine + other.weight * theirs;
    top = higher;
  }

  float4 values{};
  float top = kNoScore;
  float weight = 0;
};

// Runs this warp's share of the keys, and leaves a Partial for each row at `ring`.
template <class V>
__device__ void stream_keys(const Task& task, std::byte* ring) {
  constexpr int kStages = Layout<V>::kStages;
  constexpr int kStride = kWarps * kRunKeys;
  const int end = task.item.end_key;
  const int begin = task.item.first_key + threadIdx.x / kWarp * kRunKeys;
  const auto fetch = [&](int first, int stage) {
    if (first < end) fetch_run<V>(task, first, shared_address(ring) + stage * V::kRunBytes);
    commit_copies();
  };
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) fetch(begin + stage * kStride, stage);

  uint4 queries[V::kSteps];
  load_queries<V>(task, 0, queries);
  Sums<V, 1> sums(task, 0);
  for (int first = begin, stage = 0; first < end; first += kStride, stage = stage + 1 == kStages ? 0 : stage + 1) {
    await_copies<kStages - 1>();
    __syncwarp();
    sums.template add<1>([&](int, int step) { return queries[step]; }, shared_address(ring) + stage * V::kRunBytes,
                         first);
    __syncwarp();
    fetch(first + kStages * kStride, stage);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float weight = sums.softmax.weight(half);
    const int row = 8 * half + threadIdx.x % kWarp / 4;
    if (row >= task.item.rows) continue;
    Partial& partial = reinterpret_cast<Partial*>(ring)[row];
    if (threadIdx.x % 4 == 0) {
      partial.top = sums.softmax.top(half);
      partial.weight = weight;
    }
#pragma unroll
    for (int j = 0; j < 2 * V::kSteps; ++j) {
      *reinterpret_cast<float2*>(&partial.values[V::channel(j / 2, j % 2)]) = sums.values(half, j / 2, j % 2);
    }
  }
}

template <class V>
__device__ void run_item(const Task& task) {
  extern __shared__ uint4 shared[];
  const AttendParams& params = task.params;
  const Item& item = task.item;
  const auto ring = [&](int warp) { return reinterpret_cast<std::byte*>(shared) + warp * Layout<V>::kWarpBytes; };
  stream_keys<V>(task, ring(threadIdx.x / kWarp));
  __syncthreads();

  const auto for_each_piece = [&](auto handle) {
    for (int i = 4 * threadIdx.x; i < item.rows * V::kHeadSize; i += 4 * kThreads) {
      handle(i / V::kHeadSize, i % V::kHeadSize);
    }
  };
  const auto finish = [&](int row, int channel, const Piece& piece) {
    const float factor = params.out_scale / piece.weight;
    const int64_t offset = task.offset(row) + channel;
    task.write_pair(offset, piece.values.x * factor, piece.values.y * factor);
    task.write_pair(offset + 2, piece.values.z * factor, piece.values.w * factor);
  };
  const auto split_index = [&](int split) { return (item.first_partial + split) * params.kv_heads + task.kv_head; };
  const auto of_split = [&](int split, int row) -> Partial& {
    return params.plan.partials[split_index(split) * kDecodeRows + row];
  };

  for_each_piece([&](int row, int channel) {
    Piece piece;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const Partial& partial = reinterpret_cast<const Partial*>(ring(warp))[row];
      piece.merge({*reinterpret_cast<const float4*>(&partial.values[channel]), partial.top, partial.weight});
    }
    if (item.splits == 1) return finish(row, channel, piece);
    Partial& partial = of_split(item.split, row);
    *reinterpret_cast<float4*>(&partial.values[channel]) = piece.values;
    if (channel == 0) {
      partial.top = piece.top;
      partial.weight = piece.weight;
    }
  });

  // Whichever split ends last merges them all, in their own order, so the result does not depend on which it is.
  if (item.splits == 1 || !last_to_arrive(params.plan.arrivals + split_index(0), item.splits)) return;
  for_each_piece([&](int row, int channel) {
    Piece piece;
#pragma unroll 8
    for (int split = 0; split < item.splits; ++split) {
      const Partial& partial = of_split(split, row);
      piece.merge({__ldcg(reinterpret_cast<const float4*>(&partial.values[channel])), __ldcg(&partial.top),
                   __ldcg(&partial.weight)});
    }
    finish(row, channel, piece);
  });
}

template <class V>
__global__ void __launch_bounds__(kThreads, 3) decode_kernel(const __grid_constant__ AttendParams params) {
  Task task(params, params.plan.decode, blockIdx.x);
  if (task.index >= params.plan.counts->workers) return;
  while (true) {
    run_item<V>(task);
    if (task.item.next == 0) return;
    task.item = params.plan.decode[task.item.next];
    __syncthreads();  // all have read the Partials that the next keys replace
  }
}

}  // namespace

void launch_decode(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream) {
  with_format(layer, [&]<class F>(F) {
    using V = Variant<F>;
    run_items<decode_kernel<V>, kWarps * Layout<V>::kWarpBytes>(params, params.plan.max_workers, stream);
  });
}

}  // namespace quire::cuda::sm80
