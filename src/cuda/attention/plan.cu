#include "cuda/attention/line.cuh"
#include "cuda/attention/plan.h"
#include "cuda/attention/sharing.cuh"

namespace quire::cuda {
namespace {

constexpr int64_t kSharedKeyBytes = 16 << 20;  // of keys and values that stay in L2 while all blocks read them

// The first key seen from `position`, rounded down to a multiple.
__device__ int window_start(const Plan& plan, int position, int multiple) {
  return max(0, position - plan.window + 1) / multiple * multiple;
}

// A sequence of the batch, as one item with all its rows and keys.
__device__ Item whole_sequence(const Plan& plan, const Batch& batch, int seq) {
  const int tokens = batch.starts[seq + 1] - batch.starts[seq];
  const int length = batch.lengths[seq];
  return {.table_row = batch.rows[seq],
          .first_token = batch.starts[seq],
          .cached = length - tokens,
          .length = length,
          .rows = tokens * plan.group,
          .first_key = window_start(plan, length - tokens, kRunKeys),
          .end_key = length,
          .splits = 1};
}

__device__ bool is_prefill(const Plan& plan, const RowTables& tables, const Item& sequence) {
  if (sequence.rows == 0 || plan.max_prefill == 0) return false;
  if (sequence.length - sequence.cached > kDecodeTokens) return true;
  return plan.invariant && tables.rules && sequence.cached < tables.rules[sequence.table_row].prompt_length;
}

// Items take their places in any order, which changes no result.
__device__ void list_prefill(const Plan& plan, const Item& sequence, int& listed) {
  const int tiles = ceil_div(sequence.rows, kPrefillRows);
  Item* list = plan.prefill + atomicAdd(&listed, tiles);
  Item item = sequence;
  for (int i = 0; i < tiles; ++i) {
    item.first_row = (tiles - 1 - i) * kPrefillRows;  // the last rows see the most keys, so they start first
    item.rows = min(kPrefillRows, sequence.rows - item.first_row);
    item.first_key = window_start(plan, item.cached + item.first_row / plan.group, plan.prefill_step);
    item.end_key = item.cached + (item.first_row + item.rows - 1) / plan.group + 1;
    list[i] = item;
  }
}

template <class Handle>
__device__ void for_each_tile(Item tile, Handle handle) {
  for (const int rows = tile.rows; tile.first_row < rows; tile.first_row += kDecodeRows) {
    tile.rows = min(kDecodeRows, rows - tile.first_row);
    handle(tile);
  }
}

// These two list the decode work, and return the number of workers. `sequences(handle)` hands out a thread's own.

// Each token is treated as if it were alone.
template <class Sequences>
__device__ int list_invariant(const Plan& plan, Sequences sequences) {
  return list_fixed(plan, [&](auto handle) {
    sequences([&](int /*seq*/, const Item& sequence) {
      Item token = sequence;
      token.rows = plan.group;
      for (; token.cached < sequence.length; ++token.cached, ++token.first_token) {
        token.length = token.end_key = token.cached + 1;
        token.first_key = window_start(plan, token.cached, kRunKeys);
        for_each_tile(token, handle);
      }
    });
  });
}

// Shared keys come first for every worker. A member's own keys then tend to end last, which spreads the merging.
template <class Sequences>
__device__ int list_balanced(const Plan& plan, const Batch& batch, const RowTables& tables, int block_shift,
                             Sequences sequences) {
  __shared__ Sharing sharing;
  __shared__ int partials;
  if (threadIdx.x == 0) partials = 0;
  bool shares = false;
  const auto own_tiles = [&](auto handle) {
    sequences([&](int seq, Item sequence) {
      if (shares && seq < kMaxMembers && sharing.keys(sharing.place(seq)) > 0) {
        sequence.counter = sharing.place(seq);
        sequence.members = 1;
        sequence.first_key = sharing.keys(sequence.counter);
      }
      for_each_tile(sequence, handle);
    });
  };
  const auto shared_tiles = [&](auto handle) {
    const int place = threadIdx.x;
    if (place >= plan.max_members || sharing.members(place) == 0) return;
    const int keys = sharing.keys(place);
    handle(Item{.table_row = batch.rows[sharing.seq(place)],
                .cached = keys,
                .length = keys,
                .rows = sharing.members(place) * plan.group,
                .end_key = keys,
                .counter = place,
                .members = sharing.members(place)});
  };

  Line own = Line::measure(plan, own_tiles);
  shares = plan.max_members > 1 && own.work > plan.min_saving && sharing.find(plan, batch, tables, block_shift);
  if (shares) {
    own = Line::measure(plan, own_tiles);
    Line shared = Line::measure(plan, shared_tiles);
    shared.precede(own);
    shared_tiles([&](const Item& tile) {
      Parts parts = shared.list(plan, tile, partials);
      for (int i = 0; i < tile.members; ++i, parts.first += plan.group) plan.members[tile.counter + i].shared = parts;
    });
  }
  own_tiles([&](const Item& tile) {
    const Parts parts = own.list(plan, tile, partials);
    if (tile.members == 0) return;
    plan.members[tile.counter].token = tile.first_token;
    plan.members[tile.counter].own = parts;
  });
  return max(own.workers(), own.earlier_workers);
}

// One block. Each thread takes a run of sequences.
__global__ void __launch_bounds__(kMaxThreads) plan_kernel(Plan plan, Batch batch, RowTables tables, Pages pages) {
  __shared__ int prefill_items;
  __shared__ int most_keys;  // of a prefill sequence
  if (threadIdx.x == 0) prefill_items = most_keys = 0;
  const int run = ceil_div(batch.seqs, kMaxThreads);
  const auto for_each = [&](bool prefill, auto handle) {
    const int first = threadIdx.x * run;
    for (int seq = first; seq < min(first + run, batch.seqs); ++seq) {
      const Item sequence = whole_sequence(plan, batch, seq);
      if (is_prefill(plan, tables, sequence) == prefill) handle(seq, sequence);
    }
  };
  const auto decodes = [&](auto handle) { for_each(false, handle); };
  const int workers =
      plan.invariant ? list_invariant(plan, decodes) : list_balanced(plan, batch, tables, pages.block_shift, decodes);
  for_each(true, [&](int /*seq*/, const Item& sequence) {
    list_prefill(plan, sequence, prefill_items);
    atomicMax(&most_keys, sequence.length - sequence.first_key);
  });
  __syncthreads();
  if (threadIdx.x != 0) return;
  int heads = plan.kv_heads;
  const int64_t head_bytes = int64_t{2} * most_keys * pages.token_bytes;
  while (heads > 1 && (heads * head_bytes > kSharedKeyBytes || plan.kv_heads % heads != 0)) --heads;
  *plan.counts = {.workers = workers, .prefill = prefill_items, .heads_together = heads};
}

}  // namespace

void launch_plan(const Plan& plan, const Batch& batch, const RowTables& tables, const Pages& pages,
                 cudaStream_t stream) {
  run("launching plan_attention", plan_kernel, {dim3(1), kMaxThreads}, stream, plan, batch, tables, pages);
}

}  // namespace quire::cuda
