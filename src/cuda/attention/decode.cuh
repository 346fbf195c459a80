#pragma once

#include <algorithm>

#include "cuda/sm80/tile.cuh"

// Attention for a few rows, which memory bounds. The warps deal the keys out among themselves and stream them. Up to 16
// rows, there is no barrier between them; with more, a team of warps shares its keys and each takes 16 rows. The teams'
// results are merged, and then those of the sequence's splits, shared or not.
//
// A tier's Feed brings the runs: it has a Variant `V`, the `kStages` of a warp's ring, each of `kRuns`, `fetch` and
// `await` for a stage, and `end_item`. Its `stream_tile` may do the work of `stream_keys` for a team of all the warps,
// and says whether it has.
namespace quire::cuda::decode {

inline constexpr int kWarps = kDecodeRows / 16;
inline constexpr int kThreads = kWarps * kWarp;
inline constexpr int kPrefetchBytes = 18 << 20;  // for all blocks together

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

// A Task whose rows may belong to several sequences.
struct MixedTask : Task {
  // The same, for finding or writing this one row.
  __device__ Task of_row(int row) const {
    Task task = *this;
    if (item.members > 1) {
      const int member = min(row, item.rows - 1) / params.plan.group;
      task.item.first_token = params.plan.members[item.counter + member].token - member;
    }
    return task;
  }
  __device__ int64_t offset(int row) const { return of_row(row).offset(row); }
};

// A lane's share of a Partial: four channels of each 128.
template <int kHeadSize>
struct Piece {
  static constexpr int kLanes = kHeadSize > 64 ? kWarp : kWarp / 2;  // for a row
  static constexpr int kCount = kHeadSize / 4 / kLanes;

  __device__ static int channel(int i) { return 4 * (i * kLanes + static_cast<int>(threadIdx.x) % kLanes); }

  // `read` fetches a float or a float4 from its address.
  template <class Read>
  __device__ static Piece load(const Partial<kHeadSize>& from, Read read) {
    Piece piece{.top = read(&from.top), .weight = read(&from.weight)};
#pragma unroll
    for (int i = 0; i < kCount; ++i) piece.values[i] = read(reinterpret_cast<const float4*>(&from.values[channel(i)]));
    return piece;
  }

  // The roundings are spelled out, so that every row gets the same ones however a loop over rows is compiled.
  __device__ void merge(const Piece& other) {
    const float higher = fmaxf(top, other.top);
    const float mine = fast_exp2(top - higher);
    const float theirs = fast_exp2(other.top - higher);
    const auto mix = [&](float a, float b) { return fmaf(a, mine, b * theirs); };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float4 a = values[i];
      const float4 b = other.values[i];
      values[i] = {mix(a.x, b.x), mix(a.y, b.y), mix(a.z, b.z), mix(a.w, b.w)};
    }
    weight = mix(weight, other.weight);
    top = higher;
  }

  // All the splits of one of a member's rows, in their own order. It reads several before it waits for any.
  __device__ static Piece gather(const Partial<kHeadSize>* partials, const Member& member, int row) {
    constexpr int kAtOnce = 8;
    const int count = member.shared.count + member.own.count;
    Piece sum;
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce) {
      Piece pieces[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int split = first + i;
        const int own = split - member.shared.count;
        const int at =
            own < 0 ? member.shared.first + split * member.shared.stride : member.own.first + own * member.own.stride;
        if (split < count) pieces[i] = load(partials[at + row], [](auto* from) { return __ldcg(from); });
      }
#pragma unroll
      for (const Piece& piece : pieces) sum.merge(piece);  // an empty one changes nothing
    }
    return sum;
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

// Has L2 fetch the first keys and values of a worker's first item.
__device__ inline void prefetch_keys(const Task& task) {
  const AttendParams& params = task.params;
  const int run_bytes = kRunKeys * params.pages.token_bytes;
  const int first = task.item.first_key + threadIdx.x / 2 * kRunKeys;
  const int64_t before = int64_t{threadIdx.x} * run_bytes * params.plan.counts->workers * params.plan.kv_heads;
  if (before >= kPrefetchBytes || first >= task.item.end_key) return;
  prefetch(task.key(first) + (threadIdx.x % 2 == 0 ? 0 : params.pages.values_offset), run_bytes);
}

// Writes a Partial for each of this warp's rows into its ring. `pair(half, i)` gives a lane's i-th two channels.
template <class Feed, class Pair>
__device__ void leave_partials(const Task& task, int first_row, const Softmax<1, Feed::V::kMath>& softmax, Pair pair) {
  auto* partials = reinterpret_cast<typename Layout<Feed>::Row*>(Layout<Feed>::ring(warp_number()));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float weight = softmax.weight(half);
    const int row = 8 * half + threadIdx.x % kWarp / 4;
    if (first_row + row >= task.item.rows) continue;
    auto& partial = partials[row];
    if (threadIdx.x % 4 == 0) {
      partial.top = softmax.top(half);
      partial.weight = weight;
    }
#pragma unroll
    for (int i = 0; i < 2 * Feed::V::kSteps; ++i) {
      const Channels<2> two = pair(half, i);
      *reinterpret_cast<float2*>(&partial.values[two.first]) = {two.values[0], two.values[1]};
    }
  }
}

// Runs this warp's rows against its team's share of the keys, and leaves a Partial for each row in its ring. A team has
// 1, 2 or 4 warps, each of which fetches one stage a round.
template <class Feed>
__device__ void stream_keys(const MixedTask& task, Feed& feed, int team_warps) {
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
  leave_partials<Feed>(task, first_row, sums.softmax, [&](int half, int i) { return sums.pair(half, i); });
}

// Counts this item in with each sequence that it has rows of, as `last_to_arrive` does, and returns whether it was the
// last for any. Those are left in `ended`, and the others as empty Members. A tile without members counts as one.
__device__ inline bool arrive(const Task& task, Member* ended) {
  const Plan& plan = task.params.plan;
  const Item& item = task.item;
  const int self = threadIdx.x;
  bool last = false;
  __syncthreads();
  if (self < max(item.members, 1)) {
    Member member{.own = {item.first_partial, item.splits, item.rows}};
    if (item.members > 0) member = plan.members[item.counter + self];
    int& arrivals = plan.arrivals[(item.counter + self) * plan.kv_heads + task.kv_head];
    last = count_in(&arrivals) == member.shared.count + member.own.count - 1;
    if (last) arrivals = 0;
    ended[self] = last ? member : Member();
  }
  return __syncthreads_or(last) != 0;
}

template <class Feed>
__device__ void run_item(const MixedTask& task, Feed& feed) {
  using L = Layout<Feed>;
  using Row = typename L::Row;
  using P = Piece<Feed::V::kHeadSize>;
  const Plan& plan = task.params.plan;
  const Item& item = task.item;
  const int team_warps = item.rows <= 16 ? 1 : item.rows <= 32 ? 2 : 4;
  if (team_warps < kWarps || !feed.stream_tile(task)) stream_keys(task, feed, team_warps);
  __syncthreads();

  // Whole warps go round together, so half of one may be a row past the last, and repeat that one's reads.
  const auto for_each_row = [&](auto handle) {
    constexpr int kWarpRows = kWarp / P::kLanes;
    for (int first = threadIdx.x / kWarp * kWarpRows; first < item.rows; first += kWarps * kWarpRows) {
      const int row = first + threadIdx.x % kWarp / P::kLanes;
      handle(row, min(row, item.rows - 1));
    }
  };
  Row* partials = reinterpret_cast<Row*>(plan.partials) + ptrdiff_t{task.kv_head} * plan.max_partials;
  const bool whole = item.splits == 1 && item.members == 0;
  for_each_row([&](int row, int source) {
    P piece;
    for (int warp = source / 16; warp < kWarps; warp += team_warps) {
      piece.merge(P::load(reinterpret_cast<const Row*>(L::ring(warp))[source % 16], [](auto* from) { return *from; }));
    }
    if (whole) return piece.finish(task, row);
    if (row == source) piece.save(partials[item.first_partial + item.split * item.rows + row]);
  });

  // Whichever split ends last merges them all, in their own order, so the result does not depend on which it is.
  auto* ended = reinterpret_cast<Member*>(L::ring(0));
  if (whole || !arrive(task, ended)) return;
  const int member_rows = item.members > 1 ? plan.group : item.rows;
  for_each_row([&](int row, int source) {
    const Member member = ended[source / member_rows];
    const bool wanted = member.own.count > 0;
    if (!__any_sync(kAllLanes, wanted)) return;
    P::gather(partials, member, source % member_rows).finish(task.of_row(row), wanted ? row : item.rows);
  });
}

// The kernel's body.
template <class Feed>
__device__ void work(const AttendParams& params, Feed feed) {
  const Plan& plan = params.plan;
  const int worker = blockIdx.x / plan.kv_heads;
  MixedTask task{{params, static_cast<int>(blockIdx.x % plan.kv_heads), plan.decode[worker]}};
  if (worker >= plan.counts->workers) {
    // One block must wait, so that the end of this kernel still implies the end of those before it.
    let_next_start();
    if (blockIdx.x == 0) await_previous();
    return;
  }
  // Of the kernels before, only the queries and the newest keys are needed, and a prefetch cannot make those stale.
  prefetch_keys(task);
  await_previous();
  let_next_start();
  while (true) {
    run_item(task, feed);
    if (task.item.next == 0) return;
    task.item = plan.decode[task.item.next];
    feed.end_item();
    __syncthreads();  // all have read the Partials that the next keys replace
  }
}

}  // namespace quire::cuda::decode
