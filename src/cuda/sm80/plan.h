#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "backend/ops.h"
#include "cuda/common/pages.h"

// How a step's attention is shared out among thread blocks.
//
// The query heads that share a KV head are packed into the rows of one matrix, so that keys are read once for all of
// them: row r is head r % group of the sequence's token r / group. A sequence with few rows goes to the decode kernel,
// which may split its keys among blocks; any other goes to the prefill kernel. The lists are made on the device, so
// one captured graph serves every mix of lengths.
namespace quire::cuda::sm80 {

inline constexpr int kDecodeRows = 16;
inline constexpr int kPrefillRows = 128;
inline constexpr int kMaxHeadSize = 128;

// Some rows of one sequence against some of its keys. One thread block runs it for each KV head.
struct alignas(16) Item {
  int table_row;
  int first_token;  // the sequence's, in the batch
  int cached;       // the position of that token
  int first_row;
  int rows;
  int first_key;
  int end_key;
  int split;  // of `splits`, whose partial results lie together from `first_partial`
  int splits;
  int first_partial;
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
    int decode;
    int prefill;
  };

  Plan(const AttentionDesc& layer, const Batch& batch, int processors, void* workspace);

  int group;
  int max_splits;  // in a whole step: enough to fill the GPU
  int max_decode;  // items
  int max_prefill;
  int64_t bytes = 0;
  Counts* counts;
  int* arrivals;      // [max_splits, kv_heads], zero between launches
  Partial* partials;  // [max_splits, kv_heads, kDecodeRows]
  Item* decode;
  Item* prefill;
};

struct AttendParams {
  Plan plan;
  Pages pages;
  const int32_t* block_tables;
  int max_blocks;
  int heads;
  int kv_heads;
  const void* q;
  DType q_type;
  void* out;
  DType out_type;
  float score_scale;  // from q . stored key to a base-2 exponent
  float out_scale;    // from stored value to stored output
};

void launch_plan(const Plan& plan, const Batch& batch, cudaStream_t stream);
void launch_decode(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream);
void launch_prefill(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream);

}  // namespace quire::cuda::sm80
