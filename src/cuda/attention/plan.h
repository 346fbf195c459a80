#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/ops.h"
#include "cuda/common/pages.h"

// How a step's attention is shared out among thread blocks.
//
// The query heads that share a KV head are packed into the rows of one matrix, so that keys are read once for all of
// them: row r is head r % group of the sequence's token r / group. A sequence with many tokens goes to the prefill
// kernel, a block for each tile of them. The keys of all the others are laid end to end and dealt in equal shares to
// the decode kernel's workers, which just fill the GPU; a sequence that crosses from one share into the next is split.
// The lists are made on the device, so one captured graph serves every mix of lengths.
//
// Sequences of one token whose first blocks are the same can be the members of a shared tile, which has the rows of
// them all and reads those blocks once. Each member runs the rest of its keys by itself.
//
// In batch-invariant mode nothing is shared, all of a prompt goes to the prefill kernel, and any other token is split
// by its own position alone.
namespace quire::cuda {

inline constexpr int kDecodeTokens = 8;  // a sequence with more goes to the prefill kernel
inline constexpr int kDecodeRows = 64;
inline constexpr int kPrefillRows = 128;
inline constexpr int kRunKeys = 16;       // a run: keys that always lie in one page
inline constexpr int kMaxMembers = 1024;  // only so many of a batch's first sequences can share keys

// The kernels are compiled for heads of 64, 128 and 256, and pad smaller ones with zeros.
constexpr int padded_size(int head_size) { return head_size <= 64 ? 64 : head_size <= 128 ? 128 : 256; }

constexpr bool is_compiled([[maybe_unused]] int padded_size, [[maybe_unused]] DType cache) {
#ifdef QUIRE_ONE_VARIANT
  return padded_size == 128 && cache == DType::e4m3;
#else
  return true;
#endif
}

// On a multiprocessor; what registers and shared memory allow.
constexpr int decode_blocks(int head_size) { return head_size <= 128 ? 3 : 2; }

// Some rows of one sequence, or of a shared tile, against some of its keys. One thread block runs it for each KV head.
struct alignas(16) Item {
  int table_row;
  int first_token;  // the sequence's, in the batch
  int cached;       // the position of that token
  int length;
  int first_row;
  int rows;
  int first_key;
  int end_key;
  int split;  // of `splits`, whose partial results lie together from `first_partial`
  int splits;
  int first_partial;
  int next;     // the same worker's next item, or 0
  int counter;  // in `arrivals`; with members, also the first of those
  int members;  // 1 for a member's own keys, more for a shared tile, else 0
};

// Where the partial results for some rows lie: row r of split s at first + s * stride + r.
struct Parts {
  int first;
  int count;
  int stride;
};

struct alignas(16) Member {
  int token;  // in the batch
  Parts shared;
  Parts own;
};

// What one split found for one row: sums weighted by 2^(score - top).
template <int kHeadSize>
struct alignas(16) Partial {
  float values[kHeadSize];
  float top;
  float weight;
};

// What a back end's plans have in common.
struct PlanRules {
  int processors;
  int prefill_keys;  // a multiple of the keys that the tier's prefill kernels take at once
  bool invariant;
  bool always_share;  // see Options
};

// The workspace. What must stay zero between launches comes first, where the batch's bounds do not move it.
struct Plan {
  struct Counts {
    int workers;
    int prefill;
    int heads_together;  // prefill runs all items for this many KV heads, whose keys fit in L2, before it goes on
    unsigned taken;      // how many tasks a persistent prefill kernel has drawn; zero between launches
  };

  static constexpr int kNoWindow = 1 << 30;

  Plan(const AttentionDesc& layer, const Batch& batch, const PlanRules& rules, void* workspace);

  int group;
  int kv_heads;
  int window;  // kNoWindow for none
  bool invariant;
  int decode_rows;  // the most that an item has, unless it is shared
  int max_workers;  // each is a thread block for each KV head
  int max_splits;   // of a token, if invariant
  int max_members;
  int min_saving;    // in rounds: what sharing keys must save to be worth its start
  int max_prefill;   // items
  int prefill_step;  // a prefill item's first key is a multiple of this
  int max_partials;
  int64_t bytes = 0;
  Counts* counts;
  int* arrivals;        // [kMaxMembers + 2 * max_workers, kv_heads], zero between launches
  std::byte* partials;  // Partial [kv_heads, max_partials]
  Member* members;
  Item* decode;  // each worker's first item, then the others
  Item* prefill;
};

struct AttendParams {
  Plan plan;
  Pages pages;
  const int32_t* block_tables;
  int max_blocks;
  int heads;
  int head_size;
  const void* q;
  DType q_type;
  void* out;
  DType out_type;
  float* out_scales;  // for fp8_group; else null
  const float* sinks;
  float cap_scale;    // if not 0, a product of stored query and key first becomes the tanh of this times it
  float score_scale;  // from that to a base-2 exponent
  float out_scale;    // from stored value to stored output
};

void launch_plan(const Plan& plan, const Batch& batch, const RowTables& tables, const Pages& pages,
                 cudaStream_t stream);

// Each tier's kernels.
namespace sm80 {
inline constexpr int kPrefillKeys = 192;  // see PlanRules
void launch_decode(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream);
void launch_prefill(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream);
}  // namespace sm80

namespace sm90 {
inline constexpr int kPrefillKeys = 128;
// With `early` it may start, and read the plan, before the kernel ahead of it has ended.
void launch_decode(const AttentionDesc& layer, const AttendParams& params, bool early, cudaStream_t stream);
void launch_prefill(const AttentionDesc& layer, const AttendParams& params, int processors, cudaStream_t stream);
// For FP8 queries and an FP8 cache, with a padded size of 128. For `short_sums`, see Options.
void launch_fp8_prefill(const AttentionDesc& layer, const AttendParams& params, int processors, bool short_sums,
                        cudaStream_t stream);
}  // namespace sm90

}  // namespace quire::cuda
