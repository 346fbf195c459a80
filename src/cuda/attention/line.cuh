#pragma once

#include <cstdint>

#include "cuda/attention/plan.h"
#include "cuda/common/device.cuh"

// Deals decode tiles to workers. A tile is an Item that still has all its keys. Its cost is counted in rounds, and all
// tiles lie end to end on a line of them, of which worker w has those from w * share.
//
// All threads of the plan's block call these functions together. `tiles(handle)` hands out a thread's own tiles.
namespace quire::cuda {

inline constexpr int kStartRounds = 2;  // what starting an item costs
inline constexpr int kMinShare = 12;    // of a worker that may have parts of two tiles, and merge both
inline constexpr int kWholeRounds = 9;  // up to this cost, merging a tile takes longer than splitting it saves

// The keys that a round's time is enough for. Memory bounds up to 16 rows, and arithmetic more.
__device__ inline int round_keys(int rows) { return (rows <= 16 ? 4 : rows <= 32 ? 3 : 2) * kRunKeys; }
__device__ inline int cost(int rows, int keys) { return kStartRounds + ceil_div(keys, round_keys(rows)); }
__device__ inline int cost(const Item& tile) { return cost(tile.rows, tile.end_key - tile.first_key); }

// A place on a line, or a length. Both fields are summed in one scan.
struct Extent {
  __device__ static Count pack(int tiles, int rounds) { return static_cast<Count>(tiles) << 32 | rounds; }
  __device__ static Extent unpack(Count sum) {
    return {static_cast<int>(sum >> 32), static_cast<int>(static_cast<uint32_t>(sum))};
  }

  int tiles;
  int rounds;
};

// A line whose tiles are split where they cross from one share into the next.
struct Line {
  template <class Tiles>
  __device__ static Line measure(const Plan& plan, Tiles tiles) {
    const auto count = [&](int multiple) {
      Count sum = 0;
      tiles([&](const Item& tile) { sum += Extent::pack(1, round_up(cost(tile), multiple)); });
      return block_scan(sum);
    };
    const Scan packed = count(1);
    const int work = Extent::unpack(packed.total).rounds;
    const int even = ceil_div(work, plan.max_workers);
    const int most = max(even, kMinShare);
    bool any_long = false;
    tiles([&](const Item& tile) { any_long |= cost(tile) > kWholeRounds; });
    // With workers to spare, each tile starts on a new one. Then the step lasts as long as a share, so the smallest
    // that fits is the best, down to the 4 rounds that a block has in flight at once.
#pragma unroll 1
    for (int share = __syncthreads_or(any_long) != 0 ? max(even, 4) : most; share <= most; ++share) {
      if (share > 8) share = most;  // the ones between save less than their merging costs
      const Scan spaced = count(share);
      if (Extent::unpack(spaced.total).rounds > plan.max_workers * share) continue;
      return {work, share, share, Extent::unpack(spaced.before), Extent::unpack(spaced.total)};
    }
    return {work, most, 1, Extent::unpack(packed.before), Extent::unpack(packed.total)};
  }

  __device__ int workers() const { return ceil_div(total.rounds, share); }

  // Lists this thread's next tile, and returns where its partial results will lie. `partials` counts those.
  __device__ Parts list(const Plan& plan, const Item& tile, int& partials) {
    const int begin = at.rounds;
    const int end = at.rounds += round_up(cost(tile), multiple);
    const int slot = 2 * plan.max_workers + earlier_tiles + at.tiles++;
    const int first_round = begin + kStartRounds;
    const int first_worker = first_round / share;
    const int keys = round_keys(tile.rows);
    Item item = tile;
    item.splits = (begin + cost(tile) - 1) / share - first_worker + 1;
    if (item.splits > 1 || item.members > 0) item.first_partial = atomicAdd(&partials, item.splits * item.rows);
    if (item.members == 0) item.counter = kMaxMembers + first_worker;  // only a worker's last tile goes on

    for (item.split = 0; item.split < item.splits; ++item.split) {
      const int worker = first_worker + item.split;
      const int resumed = plan.max_workers + worker;
      item.first_key = tile.first_key + max(0, worker * share - first_round) * keys;
      item.end_key = min(tile.end_key, tile.first_key + ((worker + 1) * share - first_round) * keys);
      const bool follows = begin > worker * share;
      const bool is_followed = end < total.rounds && (end + kStartRounds) / share == worker;
      item.next = is_followed ? slot + 1 : worker < later_workers ? resumed : 0;
      plan.decode[follows ? slot : worker < earlier_workers ? resumed : worker] = item;
    }
    return {item.first_partial, item.splits, item.rows};
  }

  // Has each worker go on from its share of this line to its share of `later`.
  __device__ void precede(Line& later) {
    later_workers = later.workers();
    later.earlier_workers = workers();
    later.earlier_tiles = total.tiles;
  }

  int work;  // the sum of the costs
  int share;
  int multiple;  // that each tile's length is rounded up to
  Extent at;     // where this thread's next tile starts
  Extent total;
  int earlier_tiles = 0;
  int earlier_workers = 0;
  int later_workers = 0;
};

// How batch-invariant mode splits a tile: by its own keys alone.
struct FixedSplits {
  static constexpr int kUsualKeys = 768;  // the most in a split, until there are `max_splits`
  static constexpr int kMultiple = 128;   // the most that a block takes at once

  __device__ FixedSplits(const Plan& plan, const Item& tile) {
    const int all = tile.end_key - tile.first_key;
    keys = round_up(ceil_div(all, min(ceil_div(all, kUsualKeys), plan.max_splits)), kMultiple);
    count = ceil_div(all, keys);
    rounds = cost(tile.rows, keys);
  }

  int keys;
  int count;
  int rounds;  // of each
};

// Lists FixedSplits, each whole for the worker in whose share it starts. Returns the number of workers.
//
// Each worker has two places for a tile's partial results: one for the tiles that it runs alone, one after another, and
// one for the tile that it starts and others go on with.
template <class Tiles>
__device__ int list_fixed(const Plan& plan, Tiles tiles) {
  Count sum = 0;
  int largest = 1;
  tiles([&](const Item& tile) {
    const FixedSplits splits(plan, tile);
    sum += Extent::pack(splits.count, splits.count * splits.rounds);
    largest = max(largest, splits.rounds);
  });
  const Scan scan = block_scan(sum);
  largest = block_reduce(largest, Max(), 1);
  const Extent total = Extent::unpack(scan.total);
  Extent at = Extent::unpack(scan.before);
  const bool spare = total.tiles <= plan.max_workers;  // then each split counts as one round, and has its own worker
  const int share = spare ? 1 : max(ceil_div(total.rounds, plan.max_workers), largest);  // no worker is passed over
  if (spare) at.rounds = at.tiles;

  int workers = 0;
  tiles([&](const Item& tile) {
    const FixedSplits splits(plan, tile);
    const int rounds = spare ? 1 : splits.rounds;
    const int first_worker = at.rounds / share;
    const bool goes_on = (at.rounds + (splits.count - 1) * rounds) / share != first_worker;
    Item item = tile;
    item.splits = splits.count;
    item.counter = 2 * first_worker + (goes_on ? 1 : 0);
    item.first_partial = item.counter * plan.max_splits * plan.decode_rows;
    for (item.split = 0; item.split < item.splits; ++item.split, ++at.tiles, at.rounds += rounds) {
      const int worker = at.rounds / share;
      const int slot = plan.max_workers + at.tiles;
      const bool is_last = at.tiles + 1 == total.tiles;
      const bool is_followed = !is_last && (at.rounds + rounds) / share == worker;
      item.first_key = tile.first_key + item.split * splits.keys;
      item.end_key = min(tile.end_key, item.first_key + splits.keys);
      item.next = is_followed ? slot + 1 : 0;
      plan.decode[slot] = item;
      if (!is_followed && !is_last) plan.decode[worker + 1].next = slot + 1;  // until that item is copied there
      workers = worker + 1;
    }
  });
  workers = block_reduce(workers, Max(), 0);
  for (int worker = threadIdx.x; worker < workers; worker += kMaxThreads) {
    plan.decode[worker] = plan.decode[worker == 0 ? plan.max_workers : plan.decode[worker].next];
  }
  return workers;
}

}  // namespace quire::cuda
