#pragma once

#include <algorithm>

#include "cuda/sm80/tile.cuh"

// Attention for a few rows, which memory bounds. The warps deal the keys out among themselves and stream them. Up to 16
// rows, there is no barrier between them; with more, a team of warps shares its keys and each takes 16 rows. The teams'
// results are merged, and then those of the sequence's splits.
//
// A tier's Feed brings the runs: it has a Variant `V`, the `kStages` of a warp's ring, each of `kRuns`, `fetch` and
// `await` for a stage, and `end_item`.
namespace quire::cuda::decode {

inline constexpr int kWarps = kDecodeRows / 16;
inline constexpr int kThreads = kWarps * kWarp;
inline constexpr int kPrefetchBytes = 48 << 10;  // for a block

// Shared memory: a ring of runs for each warp, which its Partials replace at the end.
template <class Feed>
struct Layout {
  using Row = Partial<Feed::V::kHeadSize>;
  static constexpr int kStageBytes = Feed::kRuns * Feed::V::kRunBytes;
  static constexpr int kWarpBytes = std::max<int>(Feed::kStages * kStageBytes, round_up(16 * sizeof(Row), 1024));
  static constexpr int kBytes = kWarps * kWarpBytes;

  __device__ static std::byte* ring(int warp) {
    extern __shared__ __align__(1024) std::byte rings[];
    return rings + ptrdiff_t{warp} * kWarpBytes;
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
// 1, 2 or 4 warps, each of which fetches one stage a round.
template <class Feed>
__device__ void stream_keys(const Task& task, Feed& feed, int team_warps) {
  using V = typename Feed::V;
  using L = Layout<Feed>;
  constexpr int kStageKeys = Feed::kRuns * kRunKeys;
  constexpr int kStride = kWarps * kStageKeys;
  const int warp = warp_number();
  const int leader = warp & -team_warps;
  const int first_row = 16 * (warp - leader);
  const int end = task.item.end_key;
  const auto run = [&](int of_warp, int stage) { return shared_address(L::ring(of_warp)) + stage * L::kStageBytes; };
  const auto fetch = [&](int first, int stage) {
    feed.fetch(task, first + warp * kStageKeys, run(warp, stage), stage);
  };
  const auto sync = [&] { team_warps == 1 ? __syncwarp() : __syncthreads(); };
#pragma unroll 1
  for (int stage = 0; stage < Feed::kStages; ++stage) fetch(task.item.first_key + stage * kStride, stage);

  uint4 queries[V::kSteps];
  sm80::load_queries<V>(task, first_row, queries);
  sm80::Sums<V, 1> sums(task, first_row);
  int stage = 0;
  for (int first = task.item.first_key; first < end; first += kStride) {
    feed.await(task, first + warp * kStageKeys, run(warp, stage), stage);
    sync();
#pragma unroll 1
    for (int mate = leader; mate < leader + team_warps && first + mate * kStageKeys < end; ++mate) {
      sums.template add<Feed::kRuns>([&](int, int step) { return queries[step]; }, run(mate, stage),
                                     first + mate * kStageKeys);
    }
    sync();
    fetch(first + Feed::kStages * kStride, stage);
    stage = stage + 1 == Feed::kStages ? 0 : stage + 1;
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

template <class Feed>
__device__ void run_item(const Task& task, Feed& feed) {
  using Row = typename Layout<Feed>::Row;
  using P = Piece<Feed::V::kHeadSize>;
  const Plan& plan = task.params.plan;
  const Item& item = task.item;
  const int team_warps = item.rows <= 16 ? 1 : item.rows <= 32 ? 2 : 4;
  stream_keys(task, feed, team_warps);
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
      piece.merge(reinterpret_cast<const Row*>(Layout<Feed>::ring(warp))[source % 16],
                  [](auto* from) { return *from; });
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

// The kernel's body.
template <class Feed>
__device__ void work(const AttendParams& params, Feed feed) {
  const Plan& plan = params.plan;
  const int worker = blockIdx.x / plan.kv_heads;
  Task task{params, static_cast<int>(blockIdx.x % plan.kv_heads), plan.decode[worker]};
  const bool has_work = worker < plan.counts->workers;
  // Of the kernel before, only the queries and the newest keys are needed, and a prefetch cannot make those stale.
  const int run_bytes = kRunKeys * params.pages.token_bytes;
  if (has_work && threadIdx.x * run_bytes < kPrefetchBytes) {
    const int first = task.item.first_key + threadIdx.x / 2 * kRunKeys;
    const int offset = threadIdx.x % 2 == 0 ? 0 : params.pages.values_offset;
    if (first < task.item.end_key) prefetch(task.key(first) + offset, run_bytes);
  }
  await_previous();
  let_next_start();
  if (!has_work) return;
  while (true) {
    run_item(task, feed);
    if (task.item.next == 0) return;
    task.item = plan.decode[task.item.next];
    feed.end_item();
    __syncthreads();  // all have read the Partials that the next keys replace
  }
}

}  // namespace quire::cuda::decode
