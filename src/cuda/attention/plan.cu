#include "cuda/attention/plan.h"
#include "cuda/common/device.cuh"

namespace quire::cuda {
namespace {

// Decode work is counted in rounds, of one run of keys for each warp.
constexpr int kRoundKeys = 64;
constexpr int kStartRounds = 2;  // what starting an item costs
constexpr int kMinShare = 12;    // below this, merging costs more than splitting saves

constexpr int64_t kSharedKeyBytes = 16 << 20;  // of keys and values that stay in L2 while all blocks read them

// The start of the run or block that holds the first key seen from `position`.
__device__ int window_start(const Plan& plan, int position, int multiple) {
  return max(0, position - plan.window + 1) / multiple * multiple;
}

// A sequence of the batch. It has prefill tiles, or decode tiles that each need all its keys.
struct Sequence {
  __device__ Sequence(const Plan& plan, const Batch& batch, int seq)
      : tokens(batch.starts[seq + 1] - batch.starts[seq]),
        length(batch.lengths[seq]),
        rows(tokens * plan.group),
        decode_tiles(tokens <= kDecodeTokens ? ceil_div(rows, kDecodeRows) : 0),
        first_key(window_start(plan, length - tokens, kRunKeys)),
        cost(kStartRounds + ceil_div(length - first_key, kRoundKeys)),
        item{.table_row = batch.rows[seq],
             .first_token = batch.starts[seq],
             .cached = length - tokens,
             .length = length,
             .splits = 1} {}

  int tokens;
  int length;
  int rows;
  int decode_tiles;
  int first_key;
  int cost;   // of a decode tile
  Item item;  // what all its items have in common
};

// Items take their places in any order, which changes no result.
__device__ void list_prefill(const Plan& plan, const Sequence& sequence, int block_tokens, int& listed) {
  const int tiles = ceil_div(sequence.rows, kPrefillRows);
  Item* list = plan.prefill + atomicAdd(&listed, tiles);
  Item item = sequence.item;
  for (int i = 0; i < tiles; ++i) {
    item.first_row = (tiles - 1 - i) * kPrefillRows;  // the last rows see the most keys, so they start first
    item.rows = min(kPrefillRows, sequence.rows - item.first_row);
    item.first_key = window_start(plan, item.cached + item.first_row / plan.group, block_tokens);
    item.end_key = item.cached + (item.first_row + item.rows - 1) / plan.group + 1;
    list[i] = item;
  }
}

// Where a decode tile lies on the line of all rounds, of which worker w has those from w * share.
struct Place {
  int tile;  // among all decode tiles
  int begin;
  int end;
  int share;
  int total;
};

__device__ void list_decode(const Plan& plan, const Sequence& sequence, int first_row, Place place, int& partials) {
  const int first_round = place.begin + kStartRounds;
  const int first_worker = first_round / place.share;
  Item item = sequence.item;
  item.first_row = first_row;
  item.rows = min(kDecodeRows, sequence.rows - first_row);
  item.splits = (place.begin + sequence.cost - 1) / place.share - first_worker + 1;
  if (item.splits > 1) item.first_partial = atomicAdd(&partials, item.splits);

  for (item.split = 0; item.split < item.splits; ++item.split) {
    const int worker = first_worker + item.split;
    item.first_key = sequence.first_key + max(0, worker * place.share - first_round) * kRoundKeys;
    item.end_key = min(sequence.length, sequence.first_key + ((worker + 1) * place.share - first_round) * kRoundKeys);
    const bool follows = place.begin > worker * place.share;
    const bool is_followed = place.end < place.total && (place.end + kStartRounds) / place.share == worker;
    item.next = is_followed ? plan.max_workers + place.tile + 1 : 0;
    plan.decode[follows ? plan.max_workers + place.tile : worker] = item;
  }
}

// One block. Each thread takes a run of sequences.
__global__ void __launch_bounds__(kMaxThreads) plan_kernel(Plan plan, Batch batch, Pages pages) {
  __shared__ int prefill_items;
  __shared__ int partials;
  __shared__ int most_keys;  // of a prefill sequence
  if (threadIdx.x == 0) prefill_items = partials = most_keys = 0;
  const int run = ceil_div(batch.seqs, kMaxThreads);
  const auto for_each = [&](auto handle) {
    const int first = threadIdx.x * run;
    for (int seq = first; seq < min(first + run, batch.seqs); ++seq) handle(Sequence(plan, batch, seq));
  };
  // Counts tiles in the high half and rounds in the low, with each tile's cost rounded up to a multiple.
  const auto count = [&](int multiple) {
    Count sum = 0;
    for_each([&](const Sequence& s) { sum += s.decode_tiles * (Count{1} << 32 | round_up(s.cost, multiple)); });
    return block_scan(sum);
  };
  const auto rounds = [](Count sum) { return static_cast<int>(static_cast<uint32_t>(sum)); };

  const Scan packed = count(1);
  const int share = max(ceil_div(rounds(packed.total), plan.max_workers), kMinShare);
  // With workers to spare, each tile starts on a new one, and a short sequence is never split.
  const Scan spaced = count(share);
  const bool spare = rounds(spaced.total) <= plan.max_workers * share;
  const Scan line = spare ? spaced : packed;

  Place place{.tile = static_cast<int>(line.before >> 32),
              .begin = rounds(line.before),
              .share = share,
              .total = rounds(line.total)};
  for_each([&](const Sequence& sequence) {
    if (sequence.tokens > kDecodeTokens) {
      list_prefill(plan, sequence, 1 << pages.block_shift, prefill_items);
      atomicMax(&most_keys, sequence.length - sequence.first_key);
    }
    for (int tile = 0; tile < sequence.decode_tiles; ++tile, ++place.tile, place.begin = place.end) {
      place.end = place.begin + (spare ? round_up(sequence.cost, share) : sequence.cost);
      list_decode(plan, sequence, tile * kDecodeRows, place, partials);
    }
  });
  __syncthreads();
  if (threadIdx.x != 0) return;
  int heads = plan.kv_heads;
  const int64_t head_bytes = int64_t{2} * most_keys * pages.token_bytes;
  while (heads > 1 && (heads * head_bytes > kSharedKeyBytes || plan.kv_heads % heads != 0)) --heads;
  *plan.counts = {.workers = ceil_div(place.total, share), .prefill = prefill_items, .heads_together = heads};
}

}  // namespace

void launch_plan(const Plan& plan, const Batch& batch, const Pages& pages, cudaStream_t stream) {
  run("launching plan_attention", plan_kernel, {dim3(1), kMaxThreads}, stream, plan, batch, pages);
}

}  // namespace quire::cuda
