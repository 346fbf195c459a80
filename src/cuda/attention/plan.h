#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/ops.h"
#include "cuda/common/pages.h"

// How a step's attention is shared out among thread blocks.
//
// The query heads that share a KV head are packed into the rows of one matrix, so that keys are read once for all of
// them: row r is head r % group of the sequence's token r / group. A sequence with many rows goes to the prefill
// kernel, a block for each tile of them. The keys of all the others are laid end to end and dealt in equal shares to
// the decode kernel's workers, which just fill the GPU; a sequence that crosses from one share into the next is split.
// The lists are made on the device, so one captured graph serves every mix of lengths.
namespace quire::cuda {

inline constexpr int kDecodeRows = 16;
inline constexpr int kPrefillRows = 128;
inline constexpr int kMaxHeadSize = 128;

// Some rows of one sequence against some of its keys. One thread block runs it for each KV head.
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
  int next;  // the same worker's next item, or 0
};

// What one split found for one row: sums weighted by 2^(score - top).
struct alignas(16) Partial {
  float values[kMaxHeadSize];
  float top;
  float weight;
};

// The workspace. Only the two lists depend on the batch's bounds, so they come last.
struct Plan {
  struct Counts {
    int workers;
    int prefill;
    unsigned taken;  // how many of them a persistent kernel has begun; zero between launches
  };

  Plan(const AttentionDesc& layer, const Batch& batch, int processors, void* workspace);

  int group;
  int max_workers;  // each is a thread block for each KV head
  int max_prefill;  // items
  int64_t bytes = 0;
  Counts* counts;
  // At most a worker's first and last items are splits.
  int* arrivals;      // [2 * max_workers, kv_heads], zero between launches
  Partial* partials;  // [2 * max_workers, kv_heads, kDecodeRows]
  Item* decode;       // each worker's first item, then the others
  Item* prefill;
};

struct AttendParams {
  Plan plan;
  Pages pages;
  const int32_t* block_tables;
  int max_blocks;
  int heads;
  int kv_heads;
  int head_size;
  const void* q;
  DType q_type;
  void* out;
  DType out_type;
  float score_scale;  // from q . stored key to a base-2 exponent
  float out_scale;    // from stored value to stored output
};

void launch_plan(const Plan& plan, const Batch& batch, cudaStream_t stream);

// Each tier's kernels. sm90 has only one for prefill, since decode is bound by memory on any.
namespace sm80 {
void launch_decode(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream);
void launch_prefill(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream);
}  // namespace sm80

namespace sm90 {
void launch_prefill(const AttentionDesc& layer, const AttendParams& params, int processors, cudaStream_t stream);
}  // namespace sm90

}  // namespace quire::cuda
