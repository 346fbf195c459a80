// Attention for a few rows, which memory bounds. The warps deal the keys out among themselves and stream them. Up to 16
// rows, there is no barrier between them; with more, a team of warps shares its keys and each takes 16 rows. The teams'
// results are merged, and then those of the sequence's splits.
#include "cuda/sm80/tile.cuh"

namespace quire::cuda::QUIRE_TIER {
namespace {

constexpr int kWarps = kDecodeRows / 16;
constexpr int kThreads = kWarps * kWarp;

#ifndef X_STAGES8
#define X_STAGES8 3
#endif
#ifndef X_STAGES16
#define X_STAGES16 2
#endif
#ifndef X_COPY
#define X_COPY stream_async
#endif

// Shared memory: a ring of runs for each warp, which its Partials replace at the end.
template <class V>
struct Layout {
  using Row = Partial<V::kHeadSize>;
  static constexpr int kStages = V::kTokenBytes > 256   ? 1
                                 : V::kTokenBytes > 128 ? X_STAGES16
                                 : V::kTokenBytes > 64  ? X_STAGES8
                                                        : 4;
  static constexpr int kWarpBytes = kStages * V::kRunBytes;
  static_assert(kWarpBytes >= 16 * sizeof(Row));

  __device__ static std::byte* ring(int warp) {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<std::byte*>(shared) + ptrdiff_t{warp} * kWarpBytes;
  }
};

// A lane's share of a Partial: four channels of each 128.
template <int kHeadSize>
struct Piece {
  static constexpr int kLanes = kHeadSize > 64 ? kWarp : kWarp / 2;  // for a row
  static constexpr int kCount = kHeadSize / 4 / kLanes;

  __device__ static int channel(int i) { return 4 * (i * kLanes + static_cast<int>(threadIdx.x) % kLanes); }

  // `read` fetches a float or a float4 from its address.
  template <class Read>
  __device__ void merge(const Partial<kHeadSize>& other, Read read) {
    const float other_top = read(&other.top);
    const float higher = fmaxf(top, other_top);
    const float mine = fast_exp2(top - higher);
    const float theirs = fast_exp2(other_top - higher);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float4 a = values[i];
      const float4 b = read(reinterpret_cast<const float4*>(&other.values[channel(i)]));
      values[i] = {a.x * mine + b.x * theirs, a.y * mine + b.y * theirs, a.z * mine + b.z * theirs,
                   a.w * mine + b.w * theirs};
    }
    weight = weight * mine + read(&other.weight) * theirs;
    top = higher;
  }

  __device__ void save(Partial<kHeadSize>& to) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) *reinterpret_cast<float4*>(&to.values[channel(i)]) = values[i];
    if (channel(0) != 0) return;
    to.top = top;
    to.weight = weight;
  }

  __device__ void finish(const Task& task, int row) const {
    task.write_row<kLanes, kCount>(row, top, weight, [&](int i) {
      return Channels<4>{channel(i), {values[i].x, values[i].y, values[i].z, values[i].w}};
    });
  }

  float4 values[kCount] = {};
  float top = kNoScore;
  float weight = 0;
};

// Runs this warp's rows against its team's share of the keys, and leaves a Partial for each row in its ring. A team has
// 1, 2 or 4 warps, each of which fetches one run a round.
template <class V>
__device__ void stream_keys(const Task& task, int team_warps) {
  using L = Layout<V>;
  constexpr int kStride = kWarps * kRunKeys;
  const int warp = threadIdx.x / kWarp;
  const int leader = warp & -team_warps;
  const int first_row = 16 * (warp - leader);
  const int end = task.item.end_key;
  const auto run = [&](int of_warp, int stage) { return shared_address(L::ring(of_warp)) + stage * V::kRunBytes; };
  const auto fetch = [&](int round_first, int stage) {
    const int first = round_first + warp * kRunKeys;
    if (first < end) sm80::fetch_run<V, sm80::X_COPY>(task, first, run(warp, stage));
    sm80::commit_copies();
  };
  const auto sync = [&] { team_warps == 1 ? __syncwarp() : __syncthreads(); };
#pragma unroll 1
  for (int stage = 0; stage < L::kStages; ++stage) fetch(task.item.first_key + stage * kStride, stage);

  uint4 queries[V::kSteps];
  sm80::load_queries<V>(task, first_row, queries);
  sm80::Sums<V, 1> sums(task, first_row);
  int stage = 0;
  for (int first = task.item.first_key; first < end; first += kStride) {
    sm80::await_copies<L::kStages - 1>();
    sync();
#pragma unroll 1
    for (int mate = leader; mate < leader + team_warps && first + mate * kRunKeys < end; ++mate) {
      sums.template add<1>([&](int, int step) { return queries[step]; }, run(mate, stage), first + mate * kRunKeys);
    }
    sync();
    fetch(first + L::kStages * kStride, stage);
    stage = stage + 1 == L::kStages ? 0 : stage + 1;
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float weight = sums.softmax.weight(half);
    const int row = 8 * half + threadIdx.x % kWarp / 4;
    if (first_row + row >= task.item.rows) continue;
    auto& partial = reinterpret_cast<typename L::Row*>(L::ring(warp))[row];
    if (threadIdx.x % 4 == 0) {
      partial.top = sums.softmax.top(half);
      partial.weight = weight;
    }
#pragma unroll
    for (int i = 0; i < 2 * V::kSteps; ++i) {
      const Channels<2> pair = sums.pair(half, i);
      *reinterpret_cast<float2*>(&partial.values[pair.first]) = {pair.values[0], pair.values[1]};
    }
  }
}

template <class V>
__device__ void run_item(const Task& task) {
  using Row = typename Layout<V>::Row;
  using P = Piece<V::kHeadSize>;
  const Plan& plan = task.params.plan;
  const Item& item = task.item;
  const int team_warps = item.rows <= 16 ? 1 : item.rows <= 32 ? 2 : 4;
  stream_keys<V>(task, team_warps);
  __syncthreads();

  // Whole warps go round together, so half of one may be a row past the last, and repeat that one's reads.
  const auto for_each_row = [&](auto handle) {
    constexpr int kWarpRows = kWarp / P::kLanes;
    for (int first = threadIdx.x / kWarp * kWarpRows; first < item.rows; first += kWarps * kWarpRows) {
      const int row = first + threadIdx.x % kWarp / P::kLanes;
      handle(row, min(row, item.rows - 1));
    }
  };
  const auto split_index = [&](int split) { return (item.first_partial + split) * plan.kv_heads + task.kv_head; };
  const auto of_split = [&](int split, int row) -> Row& {
    return reinterpret_cast<Row*>(plan.partials)[split_index(split) * plan.decode_rows + row];
  };

  for_each_row([&](int row, int source) {
    P piece;
    for (int warp = source / 16; warp < kWarps; warp += team_warps) {
      piece.merge(reinterpret_cast<const Row*>(Layout<V>::ring(warp))[source % 16], [](auto* from) { return *from; });
    }
    if (item.splits == 1) return piece.finish(task, row);
    if (row == source) piece.save(of_split(item.split, row));
  });

  // Whichever split ends last merges them all, in their own order, so the result does not depend on which it is.
  if (item.splits == 1 || !last_to_arrive(plan.arrivals + split_index(0), item.splits)) return;
  for_each_row([&](int row, int source) {
    P piece;
#pragma unroll 8
    for (int split = 0; split < item.splits; ++split) {
      piece.merge(of_split(split, source), [](auto* from) { return __ldcg(from); });
    }
    piece.finish(task, row);
  });
}

template <class V>
__global__ void __launch_bounds__(kThreads, decode_blocks(V::kHeadSize))
    decode_kernel(const __grid_constant__ AttendParams params) {
  const int worker = blockIdx.x / params.plan.kv_heads;
  Task task{params, static_cast<int>(blockIdx.x % params.plan.kv_heads), params.plan.decode[worker]};
  if (worker >= params.plan.counts->workers) return;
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
    using V = sm80::Variant<F>;
    sm80::run_items<decode_kernel<V>, kThreads, kWarps * Layout<V>::kWarpBytes>(params, params.plan.max_workers,
                                                                                stream);
  });
}

}  // namespace quire::cuda::QUIRE_TIER
