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
namespace quire::cuda {

inline constexpr int kDecodeTokens = 8;  // a sequence with more goes to the prefill kernel
inline constexpr int kDecodeRows = 64;
inline constexpr int kPrefillRows = 128;
inline constexpr int kRunKeys = 16;  // a run: keys that always lie in one page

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
template <int kHeadSize>
struct alignas(16) Partial {
  float values[kHeadSize];
  float top;
  float weight;
};

// The workspace. Only the two lists depend on the batch's bounds, so they come last.
struct Plan {
  struct Counts {
    int workers;
    int prefill;
    int heads_together;  // prefill runs all items for this many KV heads, whose keys fit in L2, before it goes on
    unsigned taken;      // how many tasks a persistent prefill kernel has drawn; zero between launches
  };

  static constexpr int kNoWindow = 1 << 30;

  Plan(const AttentionDesc& layer, const Batch& batch, int processors, void* workspace);

  int group;
  int kv_heads;
  int window;       // kNoWindow for none
  int decode_rows;  // the most that an item has
  int max_workers;  // each is a thread block for each KV head
  int max_prefill;  // items
  int64_t bytes = 0;
  Counts* counts;
  // At most a worker's first and last items are splits.
  int* arrivals;        // [2 * max_workers, kv_heads], zero between launches
  std::byte* partials;  // Partial [2 * max_workers, kv_heads, decode_rows]
  Item* decode;         // each worker's first item, then the others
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

void launch_plan(const Plan& plan, const Batch& batch, const Pages& pages, cudaStream_t stream);

// Each tier's kernels.
namespace sm80 {
void launch_decode(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream);
void launch_prefill(const AttentionDesc& layer, const AttendParams& params, cudaStream_t stream);
}  // namespace sm80

namespace sm90 {
// With `early` it may start, and read the plan, before the kernel ahead of it has ended.
void launch_decode(const AttentionDesc& layer, const AttendParams& params, bool early, cudaStream_t stream);
void launch_prefill(const AttentionDesc& layer, const AttendParams& params, int processors, cudaStream_t stream);
// For FP8 queries and an FP8 cache, with a padded size of 128. For `short_sums`, see Options.
void launch_fp8_prefill(const AttentionDesc& layer, const AttendParams& params, int processors, bool short_sums,
                        cudaStream_t stream);
}  // namespace sm90

}  // namespace quire::cuda
